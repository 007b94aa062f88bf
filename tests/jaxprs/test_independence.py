"""Under the default options the result is the function's own, and only mixing gives a warning."""

import dataclasses
import operator
import pickle
import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray
from helpers import always_divided, assert_same, halvings, rows, seeds  # noqa: F401
from jax import lax
from jax.experimental import io_callback, sparse

import parajax
from parajax import RowMixingWarning, parallelize, stream, vectorize

KEY, W, X = jax.random.key(0), rows(200, seed=1), jnp.arange(1.0, 9.0)
GRID = jnp.linspace(0.4, 1.6, 9)


def check(func, x):
    assert_same(parallelize(func)(x), jax.jit(func)(x))


def ids(x):
    return x.astype(int) % 2


def running_sum(x):
    total = jax.new_ref(jnp.float32(0))

    def step(value):
        total[...] += value
        return total[...]

    return lax.map(step, x)


def with_first_cleared(x):
    ref = jax.new_ref(x)
    ref[0] = jnp.zeros_like(x[0])
    return ref[...]


def cleared_if_any_is_large(x):
    ref = jax.new_ref(x)
    lax.cond((x > 7).any(), lambda: ref.__setitem__(..., 0 * x), lambda: None)
    return ref[...]


MIXING = {
    "keys by length": lambda x: jax.vmap(jax.random.uniform)(jax.random.split(KEY, len(x))),
    "keys by shape": lambda x: jax.vmap(jax.random.uniform)(jax.random.split(KEY, x.shape[0])),
    "rbg": lambda x: jax.vmap(
        lambda v: jax.random.uniform(jax.random.key(v.astype(int), impl="rbg"))
    )(x),
    "first row": lambda x: x.at[0].set(0),
    "linspace": lambda x: x * jnp.linspace(0, 1, len(x)),
    "NumPy's linspace": lambda x: x * np.linspace(0, 1, len(x)),
    "slice of a table": lambda x: x + W[: len(x)],
    "table by position": lambda x: x + W[jnp.arange(x.shape[0])],
    "counting scan": lambda x: lax.scan(lambda n, v: (n + 1, v * n), 0, x)[1],
    "loop as long as the batch": lambda x: lax.fori_loop(0, len(x), lambda _, v: v + 1, x),
    "reciprocal": lambda x: x * (1 / len(x)),
    "power": lambda x: x ** (len(x) // 4),
    "branch on length": lambda x: x + 1 if len(x) == 8 else x,
    "sum of ones": lambda x: x + jnp.ones_like(x).sum(),
    "segment_sum": lambda x: jax.ops.segment_sum(x, ids(x), 2)[ids(x)],
    "scatter": lambda x: jnp.zeros_like(x).at[ids(x)].add(x),
    "neighbour": lambda x: x[(jnp.arange(len(x)) + 1) % len(x)],
    "shift": lambda x: lax.pad(x, 0.0, [(1, -1, 0)]),
    "isin": lambda x: jnp.isin(x + 4, x),
    "searchsorted": lambda x: jnp.searchsorted(x, x + 2.5),
    "bincount": lambda x: jnp.bincount(ids(x), length=2)[ids(x)],
    "qr": lambda x: jnp.linalg.qr(x[:, None]).Q,
    "cond": lambda x: lax.cond((x > 4).all(), jnp.sin, jnp.cos, x),
    "while": lambda x: lax.while_loop(lambda v: (v > 1).any(), lambda v: v / 2, x),
    "other mask": lambda x: lax.while_loop(
        lambda v: (v > 1).any(), lambda v: jnp.where(v > 0.1, v / 2, v), x
    ),
    "psum": jax.vmap(lambda v: v / lax.psum(v, "i"), axis_name="i"),
    "axis_index": jax.vmap(lambda v: v + lax.axis_index("i"), axis_name="i"),
    "vmap over columns": lambda x: jax.vmap(lambda c: c - c.max(), 1, 1)(jnp.outer(x, W[:3])),
    "pairs": lambda x: (x.reshape(-1, 2) - x.mean()).ravel(),
    "swapped pairs": lambda x: x.reshape(-1, 2)[:, ::-1].ravel(),
    "reshape for transpose": lambda x: jnp.outer(W[:3], x).reshape(-1, 3),
    "enumerate": lambda x: jnp.stack([v * i for i, v in enumerate(x)]),
    "running sum in a ref": running_sum,
    "first row of a ref": lambda x: jax.vmap(with_first_cleared, 1, 1)(jnp.outer(x, W[:3])),
    "write under a mixed cond": cleared_if_any_is_large,
    "batch groups": lambda x: jnp.repeat(
        lax.conv_general_dilated(
            x[:, None, None], W[:2, None, None], (1,), "SAME", batch_group_count=2
        ).sum((1, 2)),
        2,
    ),
    "svd": lambda x: abs(jnp.linalg.svd(jnp.sin(jnp.outer(x, 9 * W[:6])), full_matrices=False)[0]),
    "svd of few rows": lambda x: abs(
        jnp.linalg.svd(jnp.sin(jnp.outer(x, 30 * W[:9])), full_matrices=False)[0]
    ),
    "reversed": lambda x: jnp.stack([v + 1 for v in x][::-1]),
}


@pytest.mark.parametrize("name", MIXING)
def test_a_function_that_mixes_rows_runs_whole(name):
    with pytest.warns(RowMixingWarning, match="runs whole"):
        check(MIXING[name], X)


def attention(x):
    weights = jax.nn.softmax(jnp.einsum("bik,bjk->bij", x, x))
    return jax.nn.dot_product_attention(*[(weights @ x)[:, :, None]] * 3)


INDEPENDENT = {
    "dense": lambda x: jax.nn.gelu(x @ W[:12].reshape(4, 3) + W[:3]),
    "convolution": lambda x: lax.conv(x, W[:24].reshape(2, 4, 3), (1,), "SAME"),
    "own kernels": jax.vmap(lambda x: jnp.convolve(x[0], x[1])),
    "pooling": lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2), (1, 2, 2), "VALID"),
    "attention": attention,
    "layer norm": lambda x: jax.nn.standardize(x, (1, 2)),
    "take_along_axis": lambda x: jnp.take_along_axis(x, x.argsort(1), 1),
    "labels": lambda x: x[jnp.arange(len(x)), x[:, 0].argmax(1)],
    "labels by shape": lambda x: x.at[jnp.arange(x.shape[0]), x[:, 0].argmax(1), 1].add(1.0),
    "columns": lambda x: (
        x.at[:, 1].set(x[:, 0, ::-1]).at[:, jnp.array([0, 2]), 1:].mul(2.0)[:, 1::2]
    ),
    "merged": lambda x: jnp.tanh(x.reshape(-1, 4) @ W[:4]).reshape(len(x), 4),
    "merged behind": lambda x: jnp.sin(x.swapaxes(0, 1).reshape(-1, 4)).reshape(4, -1, 4).sum(0),
    "fft": lambda x: jnp.fft.irfft2(jnp.fft.rfft2(x) ** 2),
    "linalg": lambda x: (
        jnp.linalg.inv(x),
        jnp.linalg.det(x),
        jnp.linalg.qr(x).R,
        jnp.linalg.svdvals(x),
    ),
    "cholesky": lambda x: jnp.linalg.solve(jnp.linalg.cholesky(x @ x.mT + jnp.eye(4)), x),
    "scan over time": lambda x: lax.scan(
        lambda s, v: (s * v + 1, s), jnp.zeros((len(x), 4)), x.swapaxes(0, 1)
    )[1].swapaxes(0, 1),
    "embedding": lambda x: W[(x * 50).astype(int)] + jax.nn.one_hot(x.argmax(2), 4),
    "joined": lambda x: jnp.concatenate(
        [jnp.pad(x, [(0, 0), (1, 0), (0, 0)]), jnp.ones_like(x)], 1
    ),
    "wide": lambda x: jnp.cumsum(x[:, 0, :1] * jnp.ones(3127), 1)[:, -1],
    "branch on shape": lambda x: x + 1 if x.shape[0] > 4 else x,
    "shared cond": lambda x: lax.cond(W[0] > 1, jnp.sin, jnp.cos, x),
    "interp": lambda x: jnp.interp(x, GRID, W[:9]),
    "digitize": lambda x: (jnp.digitize(x, GRID), jnp.searchsorted(GRID, x)),
    "tridiagonal_solve": jax.vmap(
        lambda b: lax.linalg.tridiagonal_solve(W[:4].at[0].set(0), 4 + W[:4], W[:4].at[3].set(0), b)
    ),
    "batch groups": jax.vmap(
        lambda x: lax.conv_general_dilated(
            x.reshape(2, 2, 4), W[:12].reshape(2, 2, 3), (1,), "SAME", batch_group_count=2
        )
    ),
    "local ref": lambda x: with_first_cleared(x.T).T,
    "ldexp": lambda x: jnp.ldexp(*jnp.frexp(x)),
    "squeeze": lambda x: x[:, :1].squeeze()[:, 0],
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_code_stays_on_all_devices(name):
    func, x = INDEPENDENT[name], rows(9, 4, 4)
    expected, variants = jax.jit(func)(x), [parallelize(func, chunk_size=n) for n in ("auto", 1, 2)]
    assert parallelize(func, engine="xla").plan(x).devices == 4
    for parallel in variants:
        assert_same(parallel(x), expected, 1e-3, 1e-4)


KEEPS = [
    lambda x: jnp.tanh(x) + W[:3],
    lambda x: x - x.mean(1, keepdims=True),
    lambda x: jnp.sort(x, 1) * x[:, ::-1],
    lambda x: x @ W[:9].reshape(3, 3) / 3,
    lambda x: jnp.cumsum(x.T, 0).T / 2,
    lambda x: x + x[jnp.arange(len(x)), x.argmax(1)][:, None],
    lambda x: (2 * x.ravel()).reshape(x.shape),
    lambda x: x + jax.vmap(halvings)(9 * abs(x[:, 0]))[:, None],
    lambda x: lax.map(jnp.flip, x),
    lambda x: lax.fori_loop(0, 2, lambda i, v: v.at[:, i].add(v[:, 2]), x),
]
MIXES = [
    lambda x: x - x.mean(0),
    lambda x: jnp.roll(x, 1, 0),
    lambda x: jnp.sort(x, 0),
    lambda x: x.at[-1].set(1.0),
    lambda x: x / len(x),
    lambda x: x + jnp.arange(x.shape[0])[:, None],
    lambda x: x + jax.random.normal(KEY, x.shape),
    lambda x: jnp.where((x > 1.4).any(), x, -x),
    lambda x: x.T.reshape(x.shape),
    lambda x: x[x.argmax(1)],
]
WRAPPERS = [
    lambda f: f,
    jax.jit,
    jax.checkpoint,
    lambda f: lambda x: lax.fori_loop(0, 2, lambda _, v: f(v), x),
]


@pytest.mark.parametrize("seed", seeds(range(60), quick=10))
def test_random_compositions(seed):
    draw = random.Random(seed)
    steps = draw.choices(KEEPS, k=draw.randint(1, 4)) + draw.choices(MIXES, k=seed % 2)
    steps = [draw.choice(WRAPPERS)(step) for step in draw.sample(steps, len(steps))]

    def func(x):
        for step in steps:
            x = step(x)
        return x

    x = rows(draw.choice([5, 8, 53]), 3)
    expected = jax.jit(func)(x)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same(parallelize(func)(x), expected, 1e-4, 1e-4)
    assert any(w.category is RowMixingWarning for w in caught) == seed % 2
    if not seed % 2:
        assert_same(parallelize(func, chunk_size=2)(x), expected, 1e-4, 1e-4)


def centre(x):
    return x - x.mean(0)


def test_where_it_cannot_run_whole_it_says_so():
    halves = jnp.concatenate([centre(X[:4]), centre(X[4:])])
    with pytest.warns(RowMixingWarning, match="only its own rows"):
        assert_same(parallelize(centre, chunk_size=None, max_devices=2)(X), halves)
    with pytest.warns(RowMixingWarning, match="only its own rows"):
        assert_same(stream(centre, block_size=4, max_devices=1)(X).collect(), halves)
    wide = parallelize(lambda x: jnp.sort(centre(x)[:, None] * rows(1000))[:, 9], max_memory="50kB")
    with pytest.warns(RowMixingWarning, match="max_memory"):
        assert wide.plan(rows(100)).chunk_size < 100


def test_the_derivative_of_a_function_that_mixes_rows():
    with pytest.warns(RowMixingWarning):
        gradient = jax.jit(jax.grad(lambda x: (parallelize(centre)(x) ** 3).sum()))(X)
    assert_same(gradient, jax.grad(lambda x: (centre(x) ** 3).sum())(X))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Counted:
    values: jax.Array
    count: int = dataclasses.field(metadata={"static": True})


def test_static_fields_hold_the_true_number_of_rows():
    def diagonal(v):
        return sparse.BCOO.fromdense(v * jnp.eye(3), nse=3)

    for mapped in (parallelize(jax.vmap(diagonal)), vectorize(diagonal), parajax.vmap(diagonal)):
        for x in (X, X[:5]):
            assert_same(mapped(x).todense(), x[:, None, None] * jnp.eye(3))
    for count in (len, lambda x: x.shape[0]):
        check(lambda x, count=count: Counted(2 * x, count(x)), X)


def with_backward(rule):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (rule(g),))
    return identity


RULES = {
    "clipped shared": lambda w, x: with_backward(lambda g: jnp.clip(g, -1, 1))(w) * x,
    "clipped under vmap": jax.vmap(
        lambda w, x: with_backward(lambda g: jnp.clip(g, -1, 1))(w) * x, (None, 0)
    ),
    "divides": jax.vmap(lambda w, x: with_backward(lambda g: g / abs(g))(w * x), (None, 0)),
    "adds": lambda w, x: with_backward(lambda g: g + 1)(w * x),
    "norm of the batch": lambda w, x: with_backward(lambda g: g / jnp.linalg.norm(g))(w * x),
}


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(
    "options", [{}, {"chunk_size": 2}, {"out_axes": "sum", "max_devices": 1, "chunk_size": 4}]
)
@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_backward_rules_see_what_they_would_without_us(name, options, outer):
    def gradient(func):
        return jax.grad(lambda w, x: func(w, x).sum(), (0, 1))

    expected = gradient(RULES[name])(2.0, X[:7])
    assert_same(
        outer(gradient(parallelize(RULES[name], in_axes=(None, 0), **options)))(2.0, X[:7]),
        expected,
    )
    closing = gradient(lambda w, x: parallelize(lambda x: RULES[name](w, x), **options)(x))
    assert_same(outer(closing)(2.0, X[:7]), expected)


def test_disable_jit_finds_the_rows():
    func = parallelize(jax.vmap(lambda v: v * jnp.arange(2.0)), out_axes=1)
    expected = func(X[:2])
    with jax.disable_jit():
        assert_same(func(X[:2]), expected)


def test_named_axes_must_line_up():
    a, b = (xarray.DataArray(np.arange(3.0), dims=name) for name in "ab")
    with pytest.raises(ValueError, match=r"xarray\.broadcast"):
        vectorize(jnp.add)(a, b)
    assert_same(vectorize(jnp.add)(*xarray.broadcast(a, b)), jnp.asarray((a + b).values))


@pytest.mark.parametrize("run", [lambda f: f, jax.jit, jax.jacrev])
def test_an_output_that_depends_on_no_row(run):
    def func(w, x):
        return w * x, jnp.sin(w)

    options = {"in_axes": (None, 0), "out_axes": (0, None)}
    assert_same(run(parallelize(func, **options))(2.0, X), run(func)(2.0, X))
    assert_same(stream(func, **options)(2.0, X).collect(), func(2.0, X))


def test_a_mutable_array_that_is_closed_over():
    ref = jax.new_ref(jnp.float32(2))
    func = parallelize(lambda x: x * ref[...])
    assert_same(func(X), 2 * X)
    ref[...] = 3.0
    assert_same((func(X), jax.jit(func)(X)), (3 * X, 3 * X))
    with pytest.raises(ValueError, match="writes to a mutable array"):
        parallelize(lambda x: ref.__setitem__(..., 1.0) or x)(X)


def test_unusual_contexts():
    func = parallelize(jnp.sin)
    pinned = jax.device_put(
        X, jax.sharding.SingleDeviceSharding(jax.devices()[0], memory_kind="pinned_host")
    )
    for options in ({}, {"chunk_size": 1}, {"max_devices": 1}, {"engine": "simd"}):
        np.testing.assert_allclose(parallelize(jnp.sin, **options)(pinned), np.sin(X), 1e-6)
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), "float32")
    assert_same(jax.export.export(jax.jit(func))(any_batch).call(X), jnp.sin(X))

    def noisy(x):
        return lax.while_loop(lambda v: v > 1, lambda v: io_callback(lambda v: v / 2, v, v), x)

    for mapped in (parallelize(jax.vmap(noisy)), parajax.vmap(noisy)):
        with pytest.raises(ValueError, match=r"io_callback.*loop whose length depends on the row"):
            mapped(X)


def test_vectorize_can_be_pickled():
    assert_same(
        pickle.loads(pickle.dumps(vectorize(operator.matmul, ndim=1)))(rows(4, 2), W[:2]),
        rows(4, 2) @ W[:2],
    )


def test_a_table_goes_in_as_a_dict_of_columns():
    table = pd.DataFrame({"r": np.arange(8.0), "n": np.arange(8)})
    func = parajax.vmap(lambda row: row["r"] * row["n"])
    with pytest.raises(TypeError, match="dict of columns"):
        func(table)
    assert_same(func(dict(table)), jnp.arange(8.0) ** 2)


def test_names_the_operation_and_the_line():
    jnp.cumsum(rows(53))  # leaves a trace with another line in JAX's cache

    def running_total(x):
        return jnp.cumsum(x)

    with pytest.warns(RowMixingWarning) as caught:
        parallelize(running_total)(rows(8))
    line = running_total.__code__.co_firstlineno + 1
    assert f"`cumsum` at {__file__}:{line} (return jnp.cumsum(x))" in str(caught[0].message)
    assert caught[0].filename == __file__
    assert issubclass(RowMixingWarning, UserWarning)


@pytest.mark.parametrize(
    "func",
    [
        lambda x: x - x.mean(0),
        lambda x: x / x.max(),
        lambda x: x.astype(int) - x.astype(int).sum(0),
        lambda x: jax.nn.softmax(x, axis=0),
        lambda x: jnp.sort(x, axis=0),
        lambda x: jnp.cumsum(x.ravel()).reshape(x.shape),
        lambda x: x[::-1],
        lambda x: jnp.roll(x, 1, axis=0),
        lambda x: x - x[0],
        lambda x: jnp.concatenate([x[:1], x[1:] - x[:-1]]),
        lambda x: x - parallelize(jnp.sin, out_axes="mean")(x),
        lambda x: x[jnp.argmax(x, axis=1)],
        lambda x: x @ (x.T @ x),
        lambda x: jnp.fft.fft(x, axis=0),
        lambda x: jnp.convolve(x[:, 0], jnp.ones(2), "same"),
        lambda x: lax.scan(lambda s, r: (s + r, s), jnp.zeros(3), x)[1],
        lambda x: lax.fori_loop(0, 2, lambda _, x: x - x.mean(0), x),
        lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
        lambda x: x[:, 0] + jnp.arange(len(x)),
        jax.grad(lambda x: jnp.mean(x**2)),
    ],
)
def test_mixing_warns(func):
    with pytest.warns(RowMixingWarning, match="test_independence.py"):
        parallelize(func).plan(rows(8, 3))


def many_operations(x):
    i = jnp.argmax(x)
    matrix = jnp.outer(x, x) + jnp.eye(3)
    return (
        jnp.sort(x),
        x[i],
        x.at[i].add(1.0),
        lax.dynamic_slice_in_dim(x, i, 1),
        lax.top_k(x, 2),
        jax.nn.softmax(x),
        jnp.linalg.solve(matrix, x),
        jnp.linalg.eigh(matrix)[0],
        jnp.interp(1.0, jnp.sort(x), x),
        jnp.convolve(x, x),
        jnp.fft.rfft(x),
        jax.grad(lambda x: jnp.median(x) + jnp.cumprod(x)[i])(x),
        jax.random.gamma(jax.random.key(i), x),
        lax.switch(i, [jnp.sin, jnp.cos], x),
        halvings(8 * x[0]),
        x.mean() / 53.0 + jnp.linspace(0, 1, 106).sum(),
    )


@pytest.mark.parametrize(
    "func",
    [
        jax.vmap(many_operations),
        jax.grad(lambda x: jnp.sum(x**2)),
        lambda x: lax.map(jnp.sum, x),
        lambda x: lax.map(jnp.sum, x, batch_size=2),
        parallelize(jnp.sin, chunk_size=2),
        lambda x: jnp.stack([row.sum() for row in x]),
        lambda x: x[jnp.arange(len(x)), jnp.argmax(x, axis=1)],
        lambda x: lax.while_loop(lambda x: jnp.any(x > 1), lambda x: jnp.where(x > 1, x / 2, x), x),
        lambda x: (x.sum(0), x)[1],
    ],
)
def test_independent_rows_do_not_warn(func):
    check(func, rows(9, 3))  # the warning is an error in these tests
