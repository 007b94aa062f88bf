"""The logger gives one line for each new plan."""

import logging
import re

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same, compiles, halvings, rows

import parajax

X = rows(300)
LINE = (
    r"function=(\w+) rows=(\d+) engine=(\w+) threads=(\d+) compile_seconds=([\d.]+) "
    r"cached=(True|False) reason=(.+)"
)


def wave(x):
    return jnp.sin(x) * halvings(x)


@pytest.fixture
def lines(caplog):
    """Gives the fields of the lines since it was last called."""
    caplog.set_level(logging.DEBUG, "parajax")

    def take():
        records = [x for x in caplog.records if x.name == "parajax"]
        caplog.clear()
        assert all(x.levelno == logging.DEBUG for x in records)
        return [re.fullmatch(LINE, x.getMessage()).groups() for x in records]

    return take


@pytest.mark.parametrize("engine", ["xla", "simd"])
def test_a_new_plan_gets_a_line(lines, engine):
    func = parajax.vmap(wave, engine=engine)
    plan = func.plan(X)
    with compiles() as seen:
        results = [func(X) for _ in range(3)]
    assert seen == [engine]
    assert_same(results, [jax.vmap(wave)(X)] * 3)
    ((*facts, seconds, cached, reason),) = lines()
    assert facts == ["wave", "300", engine, str(plan.threads)]
    assert (float(seconds) > 0, cached, reason) == (True, "False", plan.reason.replace("\n", "; "))
    func(X[:299])
    assert [(x[1], x[5]) for x in lines()] == [("299", "True")]
    parajax.vmap(wave, engine=engine)(X)
    assert [(x[1], x[5]) for x in lines()] == [("300", "True")]


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit])
def test_each_pass_of_a_gradient_gets_one(lines, outer):
    func = parajax.vmap(jnp.sin, out_axes="sum", engine="simd")
    for _ in range(2):
        assert_same(outer(jax.value_and_grad(func))(X)[1], jnp.cos(X))
    assert [x[:3] for x in lines()] == [(x, "300", "simd") for x in ("sin", "transpose_jvp_sin")]


def test_stream_and_vectorize_name_the_function(lines):
    parajax.stream(parajax.vmap(wave, engine="row"))(X).collect()
    parajax.vectorize(wave, engine="xla")(X)
    assert [x[:3] for x in lines()] == [("wave", "300", "row"), ("wave", "300", "xla")]
