"""`jnp.nonzero` and its relatives, and sums of counts that only look like it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import check_simd, normal, together
from jax import lax

pytestmark = pytest.mark.usefixtures("each_engine")

LEVELS = np.float32([-9, -1, 0, 0.5, 1, 1.5, 2, 2.5, 9, 0.1, 1.2])


@pytest.mark.parametrize("length", [32, 33, 64, 65, 96, 127, 1000])
def test_any_number_of_flags_and_of_places(length):
    rows = {
        size: lambda x, level, size=size: jnp.nonzero(x > level, size=size)[0]
        for size in (2, 17, length + 5)
    }
    check_simd(together(rows), normal(11, length), LEVELS)


@pytest.mark.parametrize("x64", [False, True])
def test_its_relatives(x64):
    rows = {
        "a filler": lambda x, level: jnp.flatnonzero(x > level, size=30, fill_value=-1),
        "two axes": lambda x, level: jnp.argwhere(level < x.reshape(10, 15).T, size=30),
        "shifted": lambda x, level: jnp.where(jnp.roll(x, 7) - x > level, size=30),
        "unique": lambda x, level: jnp.unique(jnp.round(x * level), size=9, return_counts=True),
    }
    with jax.enable_x64(x64):
        check_simd(together(rows), normal(11, 150, dtype=float if x64 else "f4"), LEVELS)


def test_own_and_shared_flags_in_an_uneven_loop():
    def row(x, level, shared):
        def step(state):
            i, total = state
            own, same = (jnp.nonzero(y > i / 4, size=12)[0] for y in (x, shared))
            return i + 1, 2 * total + own - same

        return lax.while_loop(lambda s: s[0] < 2 * level, step, (0, jnp.zeros(12, int)))

    check_simd(row, normal(11, 77), LEVELS, normal(77, seed=1), in_axes=(0, 0, None))


def test_sums_of_counts_that_are_something_else():
    def count(places, start=0, each=1):
        return jnp.full(20, start).at[places].add(each, mode="drop")

    rows = {
        "backwards": lambda x: count(lax.cumsum(1 * (x > 0), reverse=True)).cumsum(),
        "summed backwards": lambda x: lax.cumsum(count(jnp.cumsum(x > 0)), reverse=True),
        "no flags": lambda x: count(jnp.cumsum(x.astype(int))).cumsum(),
        "bytes": lambda x: count(jnp.cumsum(x > -1, dtype="u1").astype(int)).cumsum(),
        "through bytes": lambda x: count(jnp.cumsum(x > -1).astype("u1").astype(int)).cumsum(),
        "from one": lambda x: count(jnp.cumsum(x > 0), start=1).cumsum(),
        "twos": lambda x: count(jnp.cumsum(x > 0), each=2).cumsum(),
        "at least three": lambda x: count(jnp.maximum(jnp.cumsum(x > 0), 3)).cumsum(),
        "clipped": lambda x: jnp.zeros(20, int).at[jnp.cumsum(x > 0)].add(1, mode="clip").cumsum(),
        "the most": lambda x: lax.cummax(count(jnp.cumsum(x > 0))),
        "set": lambda x: jnp.zeros(20, int).at[jnp.cumsum(x > 0)].set(1).cumsum(),
    }
    check_simd(together(rows), normal(5, 400))
