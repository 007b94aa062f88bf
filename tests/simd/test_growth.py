"""Work and code grow as XLA's do: an update costs its part, and data is not code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, check_simd, normal
from jax import lax

import parajax
from parajax._compiler._cost._instructions import region_cost
from parajax._compiler._frontend._stablehlo import lower
from parajax._compiler._pipeline import read_program
from parajax._compiler._runtime import _cache

STEPS = {
    "gather": lambda t, i, pair: t.at[i].set(jnp.tanh(t[pair].sum(0))),
    "slices": lambda t, i, pair: t.at[i].add(jnp.tanh(t[pair[0]] * t[pair[1]] + t[0])),
    "flat": lambda t, i, pair: t.ravel().at[5 * i].add(t[pair[0], 1] / 2).reshape(t.shape),
    "window": lambda t, i, pair: lax.dynamic_update_slice(
        t, jnp.sin(lax.dynamic_slice(t, (pair[0], 1), (2, 3))), (i, 0)
    ),
}


def gradient(name, length):
    places = np.random.default_rng(0).integers(0, np.arange(2, length)[:, None], (length - 2, 2))

    def total(t):
        steps = jnp.arange(2, length), places
        return lax.scan(lambda t, x: (STEPS[name](t, *x), None), t, steps)[0].sum().real

    return jax.grad(total)


def test_the_gradients_of_updates_in_a_loop(each_engine):
    x = normal(3, 40, 5) / 3
    check_simd(lambda t: [gradient(name, 40)(t) for name in STEPS], x, rtol=1e-4, atol=1e-4)
    check_simd(gradient("gather", 40), x * np.complex64(1 + 0.1j), rtol=1e-4, atol=1e-4)


def test_an_update_through_a_reshape_leaves_what_is_read_later(each_engine):
    def step(i, state):
        y, total = state
        grid = y.reshape(-1, 4)
        new = lax.cond(y[i] > 0, lambda: grid.at[i // 4, 1].add(y[i - 1]).ravel(), lambda: y)
        newer = new.reshape(2, -1).at[1, i // 2].set(total / 9)
        return newer.ravel(), total + y[i] + grid[i // 4, 1] + new[(new[i] > 0) + 40 + i // 2]

    def row(y):
        fixed = lax.fori_loop(1, 70, step, (y, 0.0))
        return fixed, lax.fori_loop(1, 30 + 9 * (y[0] > 0), step, (y, 0.0)), y

    check_simd(row, normal(19, 80), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "dtype"), [*((x, "float32") for x in STEPS), ("gather", "c8"), ("gather", "bfloat16")]
)
def test_such_a_gradient_takes_linear_work(name, dtype):
    def graph(length):
        types = [jax.ShapeDtypeStruct((length, 5), jnp.dtype(dtype))]
        func = gradient(name, length)
        return read_program(lower(lambda t: [func(t)], types), [True], [True]).graph

    small = graph(100)
    assert region_cost(graph(1000)) < 11 * region_cost(small)
    loops = [op for op in small.ops if op.name == "while"]
    assert all(x.replaces is not None for op in loops for x in op.outputs if x.size == 500)


def test_a_large_constant_is_copied_whole(each_engine):
    table = np.arange(3 * 1_500_001, dtype="i4").reshape(-1, 3).T  # enough for two threads
    func, places = (
        parajax.vmap(lambda i: jnp.asarray(table)[:, i], engine=each_engine),
        table[0] // 3,
    )
    expected = table.T.copy()
    assert_same(func(places), expected)
    table[...] = 0
    assert_same(func(expected[:, 0] // 3), expected)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_large_constants_are_not_kept_with_the_code(wrap, each_engine):
    def mapped(seed):
        large = normal(400_000, seed=seed)
        mask, many = large[:, None].repeat(3, 1) > 0, np.split(normal(600_000, seed=seed + 1), 6)

        def row(i):
            return (
                jnp.asarray(large)[i]
                + jnp.asarray(mask)[i].sum()
                + jnp.asarray(many[5])[i] * sum(jnp.asarray(x)[i] for x in many)
            )

        expected = jax.vmap(row)(places)
        func = parajax.vmap(wrap(row), engine=each_engine)
        assert_same(func(places), expected)
        large[:] = 0  # which the function has read already
        assert_same((func(places[::-1]), jax.jit(func)(places)), (expected[::-1], expected))

    places = np.arange(0, 100_000, 999)
    mapped(seed=0)
    assert _cache.recent.cache_info().weight < 1_200_000
    mapped(seed=2)


def test_a_function_of_a_batch_has_one_copy_of_its_data():
    data, x = normal(300_000), np.arange(0, 300_000, 5000)
    func = parajax.parallelize(lambda i: jnp.asarray(data)[i], engine="xla")
    assert_same(func(x), jnp.asarray(data[x]))
    assert len(func.lower(x).as_text()) < 100_000
