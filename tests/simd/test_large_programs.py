"""The fuzzer's mode for large sizes passes right programs, and reports drift and quadratic work."""

import types

import numpy as np
import pytest
from programs import large

MEAN = large.LargeProgram(
    20_000, 2, "float32", "mapped", "np.full(shape, 0.1)", ("x * jnp.exp(1j * x)", "x.mean()")
)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """XLA's time is the length, and ours is a power of it."""
    clock = types.SimpleNamespace(power=1)

    def time(run):
        run.seconds = 1e-12 * np.array([run.length**clock.power, run.length])

    monkeypatch.setattr(large._Run, "time", time)
    return clock


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_large_programs(seed, engines):
    program = large.random_program(seed)._replace(length=100_000, rows=1)
    for engine in engines:
        assert large.check(program, engine) is None, large.script(program, engine)


def test_a_sum_that_drifts_is_reported(monkeypatch):
    def one_by_one(_, args, engine):
        terms = args[0] * np.exp(1j * args[0]).astype("c8")
        return [np.cumsum(terms, 1)[:, -1] / np.float32(terms.shape[1])]

    assert large.check(MEAN, "row") is None
    monkeypatch.setattr(large, "call_on_engine", one_by_one)
    assert large.check(MEAN, "row").kind == "inaccurate"


def test_quadratic_time_is_reported(clock):
    clock.power = 2
    assert large.check(MEAN, "row").kind == "superlinear"
