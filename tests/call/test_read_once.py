"""A function, and all that it closes over, is read once. No result depends on earlier calls."""

import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, compiles, halvings, normal, rows
from jax import lax

import parajax
from parajax import parallelize, stream

X = rows(300)
MAPS = {
    "vmap": parajax.vmap,
    "parallelize": lambda row, **options: parallelize(jax.vmap(row), **options),
    "parallelize of jit": lambda row, **options: parallelize(jax.jit(lambda x: row(x)), **options),
}
CHANGES = {
    "number": ({"c": 2.0}, lambda s: s.update(c=3.0), lambda s, x: s["c"] * x**2),
    "array": (
        {"c": np.full(1, 2, "f4")},
        lambda s: s["c"].fill(3),
        lambda s, x: (s["c"] * x[..., None] ** 2).sum(-1),
    ),
    "scalar array": (
        {"c": np.full((), 2, "f4")},
        lambda s: s["c"].fill(3),
        lambda s, x: s["c"] * x**2,
    ),
    "steps": ({"n": 2}, lambda s: s.update(n=3), lambda s, x: 2 * x ** s["n"]),
}


@pytest.mark.filterwarnings("ignore:the function, or a value")
@pytest.mark.parametrize("engine", ["xla", "simd"])
@pytest.mark.parametrize(
    ("how", "what"),
    [
        (how, what)
        for how in MAPS
        for what in CHANGES
        if (how, what) != ("parallelize of jit", "steps")
    ],
)
def test_a_later_change_reaches_no_derivative_and_no_batch_size(how, what, engine):
    start, change, row = CHANGES[what]
    state = jax.tree.map(lambda x: x.copy() if hasattr(x, "copy") else x, start)
    func = MAPS[how](lambda x: row(state, x), engine=engine)
    assert_same(func(X[:10]), 2 * X[:10] ** 2)
    change(state)
    for x in (X[:10], X[:7], X):
        value, gradient = jax.value_and_grad(lambda x: func(x).sum())(x)
        assert_same((value, gradient), (2 * (x**2).sum(), 4 * x))
    assert_same(jax.jit(func)(X[:20]), 2 * X[:20] ** 2)


def test_a_batch_function_that_has_changed_says_so():
    scale = [2.0]
    func = parallelize(lambda x: scale[0] * x)
    func(X[:10])
    scale[0] = 3.0
    with pytest.warns(UserWarning, match="has changed since it was first traced.*clear_cache"):
        assert_same(func(X[:20]), 2 * X[:20])
    func.clear_cache()
    assert_same(func(X[:20]), 3 * X[:20])


def test_a_function_of_one_row_runs_once():
    runs = []
    func = parajax.vmap(lambda x: runs.append(x.shape) or halvings(x) * x)
    for size in (3, 50, 300):
        jax.grad(lambda x: func(x).sum())(X[:size])
        jax.jit(func)(X[:size])
    func(rows(100_000))
    assert runs == [()]


@pytest.mark.filterwarnings("ignore:the function, or a value")
@pytest.mark.parametrize("how", ["vmap", "parallelize"])
def test_a_checkpoint_holds_the_rows_of_one_function(how, tmp_path):
    scale = [2.0]
    row = lambda x: scale[0] * x  # noqa: E731
    func = stream(parajax.vmap(row) if how == "vmap" else row, chunk_size=64, checkpoint=tmp_path)
    func(X[:10]).collect()
    scale[0] = 3.0
    assert_same(func(X).collect(), 2 * X)


@pytest.mark.parametrize("engine", ["xla", "simd"])
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_a_run_keeps_the_arrays_that_it_closes_over(engine, inner):
    table = np.arange(3, dtype="f4")
    run = stream(inner(lambda x: x[:, None] * table), engine=engine)(X)
    table[:] = 7
    assert_same(run.collect(), X[:, None] * jnp.arange(3))


W = normal(32, 32) / 4
ROWS = {
    "products": lambda x: jnp.tanh(W @ jnp.sin(W @ x)).sum(),
    "loop": lambda x: lax.fori_loop(0, 9, lambda _, v: jnp.sin(W[:4, :4] @ v) + x[4], x[:4]).sum(),
}


@pytest.mark.usefixtures("optimized_xla")
@pytest.mark.parametrize("seed", range(6))
def test_no_history_changes_a_bit(seed):
    draw, x = random.Random(seed), jnp.asarray(normal(3000, 32))
    how, row = MAPS[draw.choice(["vmap", "parallelize"])], ROWS[draw.choice(list(ROWS))]
    options = {"engine": ["auto", "xla"][seed % 2], "out_axes": draw.choice([0, 0, "sum"])}
    uses = [
        lambda f, x: f(x),
        lambda f, x: f(x),
        lambda f, x: jax.jit(f)(x),
        lambda f, x: jax.grad(lambda x: f(x).sum())(x),
        lambda f, x: stream(f)(x).collect(),
    ]
    steps = [
        (
            draw.choice(uses[: 5 if how is parajax.vmap else 4]),
            draw.choice([7, 50, 333, 1100, 3000]),
        )
        for _ in range(5)
    ]
    used = how(row, **options)
    with warnings.catch_warnings(action="error"):
        for use, size in steps[:3]:
            use(used, x[:size])
        for use, size in [(uses[0], 50), *steps[3:]]:
            fresh = how(row, **options)
            assert used.plan(x[:size]) == fresh.plan(x[:size])
            assert_same(use(used, x[:size]), use(fresh, x[:size]), 0, 0)


@pytest.mark.parametrize("size", [5, 50, 333, 1000, 4100])
def test_the_plan_is_what_runs(size):
    """After other sizes, too. The callback sees each chunk, and all that was padded."""
    chunks, x = [], np.arange(size, dtype="f4")
    look = lambda chunk: chunks.append(len(chunk)) or chunk  # noqa: E731
    func = parallelize(lambda x: jax.pure_callback(look, x, x))
    func(x[:3])
    chunks.clear()
    plan = func.plan(x)
    assert_same(func(x), x)
    assert set(chunks) == {plan.chunk_size}
    assert size <= sum(chunks) <= size + plan.padding == plan.devices * plan.rows_per_device
    with compiles() as seen:
        func.lower(x)
    assert not seen
    chunks.clear()
    assert_same(func.lower(x).compile()(x), x)
    assert set(chunks) == {plan.chunk_size}
