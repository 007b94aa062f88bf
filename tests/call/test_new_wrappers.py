"""A new wrapper traces its function again, and finds its compiled code by the traced program."""

import gc
import subprocess
import sys
import textwrap
import warnings
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, compiles, halvings, normal, rows
from jax import lax
from jax.interpreters import batching

import parajax

X, TABLE = rows(40), normal(40, 3)
MAPS = {
    "vmap": parajax.vmap,
    "parallelize": lambda row, **options: parajax.parallelize(jax.vmap(row), **options),
    "vectorize": parajax.vectorize,
}
ENGINES = ["auto", "xla", "simd", "row"]


@pytest.mark.parametrize("engine", ["simd", "row"])
@pytest.mark.parametrize("out_axes", [0, "mean"])
def test_a_first_call_on_an_engine_runs_the_function_once_and_never_batches_it(engine, out_axes):
    shapes = []

    def row(x):
        shapes.append(x.shape)
        return lax.cond(x[0] > 0, jnp.sin, jnp.cos, x) + halvings(x[1])

    with mock.patch.dict(batching.fancy_primitive_batchers, clear=True):  # nothing can be batched
        with pytest.raises(NotImplementedError):
            jax.vmap(lambda x: lax.sin(x))(X)
        result = parajax.vmap(row, out_axes=out_axes, engine=engine)(TABLE)
    assert shapes == [(3,)]
    expected = jax.vmap(row)(TABLE)
    assert_same(result, expected.mean(0) if out_axes else expected)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("how", MAPS)
@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_a_loop_over_changing_arrays_compiles_in_its_first_pass(how, engine, array):
    def row(w, x):
        return lax.fori_loop(0, 9, lambda _, y: jnp.sin(y) + (x / w).sum(), x)

    for i, w in enumerate(map(array, 2 + abs(TABLE[:3]))):
        with compiles() as seen:
            result = MAPS[how](lambda x, w=w: row(w, x), engine=engine)(X)
        assert bool(seen) == (i == 0)
        assert_same(result, jax.vmap(row, (None, 0))(w, X))


@pytest.mark.parametrize("engine", ["xla", "simd"])
def test_a_gradient_in_a_loop_compiles_in_its_first_pass(engine):
    def loss(vmap, w):
        return vmap(lambda x: jax.nn.relu(x @ w) ** 2)(TABLE).sum()

    for i, w in enumerate(TABLE[:3]):
        with compiles() as seen:
            result = jax.grad(loss, 1)(lambda f: parajax.vmap(f, engine=engine), w)
        assert bool(seen) == (i == 0)
        assert_same(result, jax.grad(loss, 1)(jax.vmap, w), 1e-4)


def _with_slope(slope):
    func = jax.custom_jvp(lambda x: 2 * x)
    func.defjvp(lambda xs, ts: (func(*xs), slope * ts[0]))
    return func


@pytest.mark.parametrize("engine", ["xla", "simd"])
@pytest.mark.parametrize("how", MAPS)
def test_equal_programs_keep_their_own_derivatives(how, engine):
    for slope in (3.0, 5.0):
        func = MAPS[how](_with_slope(slope), engine=engine)
        assert_same(func(X), 2 * X)
        for outer in (lambda f: f, jax.jit):
            assert_same(outer(jax.grad(lambda x, f=func: f(x).sum()))(X), jnp.full(40, slope))


def _jitted_over(array):
    return jax.jit(lambda x: x + jnp.asarray(array).sum())


@pytest.mark.parametrize("engine", ["xla", "simd"])
@pytest.mark.parametrize(
    ("make", "values"),
    [
        (lambda c: lambda x: x * c, [2.0, 3.0, 3, True]),
        (lambda c: lambda x: 1 / (x * c), [0.0, -0.0]),
        (lambda c: lambda x: x**c, [2, 3]),
        (lambda c: lambda x: (x + TABLE[0])[c], [np.array([0, 2]), np.array([2, 1])]),
        (lambda c: lambda x: jnp.where(c, x, 0), [np.arange(3) < 1, np.arange(3) < 2]),
        (lambda c: lambda x: x + jax.random.normal(c), list(map(jax.random.key, (0, 1)))),
        (lambda c: lambda x: jnp.roll(x + TABLE[0], c), [1, 2]),
        (lambda c: lambda x: {c: x}, ["a", "b"]),
        (
            lambda c: lambda x: lax.fori_loop(0, 3, lambda _, y: c @ y + x, TABLE[0]),
            [np.eye(3, dtype="f4"), np.eye(3, k=1, dtype="f4"), np.ones((3, 3), "f4")],
        ),
        (_jitted_over, [np.ones(3, "f4"), np.zeros(3, "f4")]),
        (_jitted_over, [np.ones(1 << 19, "f4"), np.zeros(1 << 19, "f4")]),
    ],
)
def test_a_new_wrapper_sees_what_has_changed(make, values, engine):
    for value in values:
        assert_same(parajax.vmap(make(value), engine=engine)(X), jax.vmap(make(value))(X))


def test_functions_with_the_same_code_keep_their_own_defaults():
    for scale in (2.0, 3.0):
        func = parajax.parallelize(lambda x, c=scale, y=0.0: c * x + y, in_axes=(0, None, None))
        assert_same(func(X, y=1.0), scale * X + 1)


@pytest.mark.parametrize("engine", ["xla", "simd"])
@pytest.mark.parametrize("how", MAPS)
def test_compiled_code_keeps_no_function_and_no_array_alive(how, engine):
    def make(w):
        return (lambda x: lax.mul(x, w[0])), w

    row, w = make(jnp.ones(1 << 19))
    MAPS[how](row, engine=engine)(X)
    references = [weakref.ref(row), weakref.ref(w)]
    del row, w
    gc.collect()
    assert [x() for x in references] == [None, None]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (
            lambda i: parajax.vmap(lambda x: x * (i + 0.5))(X),
            r"8 times, because a Python number changes, from 6.5 to 7.5, at .*i \+ 0.5.*as an arg",
        ),
        (lambda i: parajax.vectorize(lambda x: x * (i + 0.5))(X), "a Python number changes"),
        (lambda i: parajax.stream(lambda x: x * (i + 0.5))(X), "a Python number changes"),
        (lambda i: parajax.vmap(_jitted_over(X + i))(X), "inside a jitted function"),
        (lambda i: parajax.vmap(lambda x: jax.debug.callback(lambda _: i, x))(X), "callback.*new"),
        (lambda i: parajax.vmap(lambda x: (x + X)[np.array([0, i])])(X), "program: indices"),
        (lambda i: parajax.vmap(lambda y: y + 1)(np.ones((2, i + 1))), "16 times.*shape.*of `y`"),
        (
            lambda i: parajax.vmap(lambda x, n: x * n, (0, None), static_argnames="n")(X, i),
            "the static argument `n` changes",
        ),
    ],
)
def test_a_line_that_keeps_compiling_gets_one_warning(call, words):
    with pytest.warns(UserWarning, match=words) as caught:
        list(map(call, range(18)))
    assert [x.filename for x in caught] == [__file__]


def test_no_other_line_gets_one():
    with warnings.catch_warnings(action="error"):
        for i in range(1, 18):
            parajax.vmap(lambda x, w=TABLE[i]: x * w)(np.ones(i, "f4"))
            parajax.vmap(lambda x, c=i % 3: x * c)(X)


def test_jax_s_tables_stay_as_they_are():
    code = """
        import jax, numpy as np
        from jax.interpreters import ad, batching, mlir

        tables = batching.fancy_primitive_batchers, ad.primitive_jvps, ad.primitive_transposes
        before = list(map(dict, tables))
        import parajax

        for engine in ("xla", "simd"):
            parajax.vmap(lambda x: jax.debug.callback(abs, x) or x, engine=engine)(np.ones(99))
        for table, old in zip(tables, before):
            assert old and all(table[key] is rule for key, rule in old.items())
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(code)], check=True)
