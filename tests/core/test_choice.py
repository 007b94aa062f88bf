"""The cost model, and what it makes auto choose."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, rows
from jax import lax

import parajax
from parajax._compiler import Compiler
from parajax._compiler._cost import _fitted
from parajax._core import _choice


def batch(*shape, dtype="f4"):
    return jax.ShapeDtypeStruct(shape, dtype)


def orbit(rate, steps):
    return lax.fori_loop(0, steps, lambda _, x: rate * x * (1 - x), 0.3)


def test_a_loop_of_unknown_length_is_never_cheap():
    plan = parajax.vmap(orbit, (0, None)).plan(batch(64), 10**7)
    assert (plan.engine, plan.threads > 1) == ("simd", True)
    assert parajax.vmap(orbit, (0, None), engine="xla").plan(batch(4096), 10**7).devices == 4
    assert "so cheap" in parajax.vmap(lambda x: orbit(x, 3)).plan(batch(64)).reason


def test_jit_vmap_is_a_candidate_though_there_are_devices():
    func, x, matrix = parajax.vmap(jnp.matmul, (0, None)), rows(100, 700), rows(700, 300)
    plan = func.plan(x, matrix)
    assert (plan.engine, plan.devices, plan.chunk_size) == ("xla", 1, 100)
    assert "while" not in func.lower(x, matrix).as_text()
    assert_same(func(x, matrix), x @ matrix, 1e-4)


def test_lax_map_is_a_candidate():
    def row(scale):
        return jnp.linalg.cholesky(jnp.eye(400) + jnp.exp(-scale * jnp.tri(400))).sum()

    assert parajax.vmap(row, engine="xla", max_devices=1).plan(batch(64)).chunk_size <= 2


def test_a_count_that_overturns_the_estimate_makes_auto_choose_again(monkeypatch):
    def plan():
        return parajax.vmap(lambda x: orbit(x, 1000)).plan(batch(5000))

    assert plan().engine == "simd"
    monkeypatch.setitem(_fitted.NANOSECONDS["written"], "float", 1e3)
    assert plan().engine == "xla"


def test_the_count_holds_where_the_estimate_is_far_off():
    assert _choice.combined(1.0, 1.0) == 1
    assert 1 < _choice.combined(1.0, 1.3) < _choice.combined(1.0, 1e3) < 1.3
    assert 0.8 < _choice.combined(1.0, 1e-3) < 1


def test_the_count_follows_the_trips_and_the_bytes():
    def count(steps, length, kind):
        def row(x):
            return (lax.fori_loop(0, steps, lambda _, v: jnp.roll(v, 1) * v + 1, x),)

        kernel = Compiler(row, [batch(length)], [True], [True]).kernel("row", 8, None, threads=1)
        return kernel.tally.group.get(kind, 0) + kernel.tally.spread.get(kind, 0)

    assert count(1000, 4096, "float") == pytest.approx(10 * count(100, 4096, "float"), rel=0.05)
    assert count(100, 4096, "float") == pytest.approx(2 * count(100, 2048, "float"), rel=0.1)
    assert count(100, 1 << 24, "memory") > 100 * 2**26 > 100 * count(100, 4096, "memory")


def test_a_plan_never_runs_or_times_a_kernel(monkeypatch):
    monkeypatch.setattr(parajax._compiler.Kernel, "compile", None)
    plans = [str(parajax.vmap(lambda x: orbit(x, 1000)).plan(batch(5000))) for _ in range(2)]
    assert plans[0] == plans[1]
    assert plans[0].startswith("engine:          simd")


@pytest.mark.parametrize(
    "row",
    [
        lambda x: jax.scipy.special.gammainc(x, 2.0),
        lambda x: jax.random.gamma(jax.random.key(x.astype(int)), 2.0),
        lambda x: jnp.linalg.eigvals(x * np.arange(9.0).reshape(3, 3)),
        lambda x: lax.associative_scan(
            lambda a, b: jnp.linalg.inv(a + b), x + jnp.ones((64, 1, 1)) * jnp.eye(4)
        ),
    ],
    ids=["gammainc", "gamma", "eig", "inverses"],
)
def test_work_that_looks_light_in_the_jaxpr_is_not_called_cheap(row):
    assert "so cheap" not in parajax.vmap(row).plan(batch(2000)).reason


def test_one_row_goes_to_an_engine_if_xla_is_slow_at_it():
    assert parajax.vmap(jnp.argsort).plan(batch(1, 300_000)).engine == "row"
    assert parajax.vmap(jnp.cumsum).plan(batch(1, 10**6)).engine == "row"


def test_a_callback_does_not_make_a_cheap_function_worth_compiling():
    func = parajax.vmap(lambda x: jax.debug.print("{}", x) or x)
    assert func.plan(batch(10)).engine == "xla"
