import concurrent.futures
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import always_divided, assert_same, check, rows  # noqa: F401
from jax import lax
from jax.experimental import checkify, io_callback

from parajax import parallelize, stream, tune, vectorize

W, X = rows(3, seed=1), rows(7, 3)


def plain(w, x):
    return jnp.tanh(x * w).sum(1) ** 2


parallel = parallelize(plain, in_axes=(None, 0), chunk_size=1)
padded = parallelize(plain, in_axes=(None, 0))


def total(f):
    return lambda w, x: (f(w, x) * jnp.arange(7)).sum()


def looped(f):
    return lambda w, x: lax.scan(lambda w, _: (w * f(w, x).mean() / 5, None), w, length=2)[0].sum()


TRANSFORMATIONS = {
    "call": lambda f: f,
    "grad": lambda f: jax.value_and_grad(total(f), (0, 1)),
    "grad of jit": lambda f: jax.grad(jax.jit(total(f)), (0, 1)),
    "jvp": lambda f: lambda w, x: jax.jvp(f, (w, x), (w, x)),
    "vjp": lambda f: lambda w, x: jax.vjp(f, w, x)[1](jnp.arange(7.0)),
    "linearize": lambda f: lambda w, x: jax.jit(jax.linearize(f, w, x)[1])(w, x),
    "jacfwd": lambda f: jax.jacfwd(f, (0, 1)),
    "jacrev": lambda f: jax.jacrev(f, (0, 1)),
    "hessian": lambda f: jax.hessian(total(f), (0, 1)),
    "reverse twice": lambda f: jax.jacrev(jax.grad(total(f))),
    "reverse over forward": lambda f: jax.jacrev(jax.jacfwd(total(f))),
    "vmap shared": lambda f: lambda w, x: jax.vmap(f, (0, None))(jnp.stack([w, 2 * w]), x),
    "vmap mapped": lambda f: lambda w, x: jax.vmap(f, (None, 2))(w, jnp.stack([x, 2 * x], 2)),
    "grad of vmap": lambda f: jax.grad(lambda w, x: jax.vmap(f, (0, None))(x, x).sum(), 1),
    "grad of jit of vmap": lambda f: jax.jacrev(
        jax.jit(lambda w, x: jax.vmap(f, (0, None))(x, x)), 1
    ),
    "remat": lambda f: jax.grad(jax.checkpoint(total(f))),
    "scan": lambda f: jax.grad(looped(f), (0, 1)),
    "scan, reverse twice": lambda f: jax.jacrev(jax.grad(looped(f))),
    "while_loop": lambda f: (
        lambda w, x: lax.while_loop(lambda w: f(w, x).sum() > 9, lambda w: w / 2, w)
    ),
    "cond": lambda f: jax.grad(lambda w, x: lax.cond(w[0] > 0, total(f), lambda w, x: 0.0, w, x)),
}


@functools.cache
def plain_result(name):
    return jax.jit(TRANSFORMATIONS[name](plain))(W, X)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.parametrize(
    ("func", "outer"), [(padded, lambda f: f), (parallel, jax.jit)], ids=["eager", "jit"]
)
def test_transformations(name, func, outer):
    transform = TRANSFORMATIONS[name]
    assert_same(outer(transform(func))(W, X), plain_result(name), 1e-4, 1e-5)


@pytest.mark.parametrize("name", ["grad", "grad of jit", "jvp", "hessian", "scan", "vmap shared"])
def test_closed_over_values(name):
    def closing(w, x):
        return parallelize(lambda x: plain(w, x))(x)

    transform = TRANSFORMATIONS[name]
    with jax.checking_leaks():
        result = transform(closing)(W, X)
    assert_same(result, plain_result(name), 1e-4, 1e-5)


def test_closed_over_keys_and_large_arrays():
    table = rows(300_000)

    def func(key, i, decorate):
        return decorate(
            jax.vmap(lambda i: jax.random.normal(jax.random.fold_in(key, i)) + table[i])
        )(i)

    run = functools.partial(jax.jit(func, static_argnums=2), jax.random.key(0), jnp.arange(7))
    assert_same(run(parallelize), run(jax.jit))


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit])
def test_derivatives_of_reductions(outer):
    func = parallelize(
        lambda w, x: (plain(w, x), x.astype(int)), in_axes=(None, 0), out_axes=("mean", 0)
    )
    for transform in (jax.grad, jax.jacfwd, jax.hessian):
        expected = jax.jit(transform(lambda w, x: plain(w, x).mean(), (0, 1)))(W, X)
        assert_same(outer(transform(lambda w, x: func(w, x)[0], (0, 1)))(W, X), expected, 1e-4)


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit])
def test_linear_transpose(outer):
    func = parallelize(lambda x: x @ W, chunk_size=1)
    assert_same(outer(lambda y: jax.linear_transpose(func, X)(y))(X[:, 0]), (X[:, :1] * W,))


def test_eval_shape():
    assert jax.eval_shape(parallel, W, X).shape == (7,)


@pytest.mark.parametrize("out_axes", [0, "sum"])
def test_padding_carries_no_derivative(out_axes):
    x = jnp.array([5.0, 4, 3, 2, 1, 0])
    func = parallelize(lambda w, x: jnp.sqrt(x + w), in_axes=(None, 0), out_axes=out_axes)
    for transform in (jax.grad, jax.jacfwd):
        assert transform(lambda w: func(w, x).sum())(0.0) == jnp.inf
    assert_same(jax.grad(lambda x: func(0.0, x).sum())(x), 0.5 / jnp.sqrt(x))


def test_custom_derivatives_inside():
    @jax.custom_vjp
    def signed(x):
        return x

    signed.defvjp(lambda x: (x, None), lambda _, g: (jnp.sign(g),))

    @jax.custom_jvp
    def steep(x):
        return x

    steep.defjvp(lambda p, t: (p[0], 10 * t[0]))

    def func(w, x):
        return (3 * signed(x * w) + steep(x * w)).sum(1)

    gradient = TRANSFORMATIONS["grad"]
    assert_same(gradient(parallelize(func, in_axes=(None, 0)))(W, X), gradient(func)(W, X))


def test_an_outer_named_axis():
    def func(x):
        return x / lax.psum(x, "outer")

    x = rows(2, 7)
    for outer in (lambda f: f, jax.jit):
        assert_same(outer(jax.vmap(parallelize(func), axis_name="outer"))(x), x / x.sum(0))


def test_callbacks():
    def row(x):
        doubled = jax.pure_callback(lambda x: 2 * np.asarray(x), x, x, vmap_method="sequential")
        return io_callback(lambda x: np.asarray(x) + 1, x, doubled)

    check(jax.vmap(row), X)


@pytest.mark.parametrize("ordered", [False, True])
def test_debug_print(ordered, capsys):
    @parallelize
    @jax.vmap
    def func(x):
        jax.debug.print("{}", x, ordered=ordered)
        return x**2

    x = jnp.arange(8.0)
    func(x)
    jax.effects_barrier()
    printed = [float(line) for line in capsys.readouterr().out.split()]
    assert (printed if ordered else sorted(printed)) == x.tolist()
    assert_same(jax.jit(jax.grad(lambda x: func(x).sum()))(x), 2 * x)
    assert_same(jax.jit(lambda x: jax.jvp(func, (x,), (x,))[1])(x), 2 * x**2)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        lambda f: jax.grad(lambda x: f(x).sum()),
        lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    ],
)
def test_checkify(transform):
    def row(x):
        checkify.check(x < 6, "too large: {}", x)
        return x**2

    checked = checkify.checkify(transform(parallelize(jax.vmap(row), chunk_size=1)))
    assert checked(jnp.arange(6.0))[0].get() is None
    assert "too large: 6" in checked(jnp.arange(7.0))[0].get()


def test_checkify_finds_nans_and_no_false_ones():
    checked = checkify.checkify(parallelize(jnp.log, chunk_size=2), checkify.all_checks)
    assert checked(rows(11))[0].get() is None
    assert "nan generated by primitive: log" in checked(rows(11).at[9].set(-1))[0].get()


def test_debug_nans():
    func = parallelize(jnp.log, chunk_size=2)
    with jax.debug_nans():
        assert_same(jax.grad(lambda x: func(x).sum())(rows(11)), 1 / rows(11))
        with pytest.raises(FloatingPointError, match=r"nan.* in log"):
            func(rows(11) - 1)


def test_disable_jit_runs_the_function_itself():
    @parallelize(in_axes=(0, None), out_axes=(0, "mean"), remainder_strategy="drop")
    def func(x, n):
        return (x * n, x) if x[0] > 0 else (x, x)

    with jax.disable_jit():
        assert_same(func(rows(9), 2), (2 * rows(9)[:8], rows(9)[:8].mean()))


def test_settings_are_part_of_the_cache_key():
    func, x = parallelize(lambda x: x + jnp.ones(())), np.arange(5, dtype=np.int32)
    assert func(x).dtype == jnp.float32
    with jax.enable_x64():
        assert func(x).dtype == jnp.float64
        assert func(np.full(5, 1e-12))[4] == 1 + 1e-12


def test_strict_promotion():
    func = parallelize(lambda w, x: w[None] * x, in_axes=(None, 0), out_axes="mean", chunk_size=2)
    w, x = W.astype(jnp.float16), X.astype(jnp.float16)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        gradient = jax.grad(lambda w: func(w, x).sum())(w)
    assert_same(gradient, x.mean(0), 1e-2)


@pytest.mark.parametrize("inner", [padded, jax.jit(padded)])
def test_nesting(inner):
    inner(W, X)  # leaves a program for all devices in the caches
    nested = parallelize(jax.vmap(inner, (0, None)), in_axes=(0, None))
    expected = jax.vmap(plain, (0, None))
    assert_same(nested(X, X), expected(X, X))
    assert_same(
        jax.grad(lambda x: nested(x, x).sum())(X), jax.grad(lambda x: expected(x, x).sum())(X)
    )


def test_threads():
    func = parallelize(jnp.sin, chunk_size=2)
    inputs = [rows(9 + i % 3, seed=i) for i in range(60)]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert_same(list(pool.map(func, inputs)), list(map(jnp.sin, inputs)))


row_gradient = jax.grad(lambda pair: (pair[0] ** 2 * pair[1]).sum(), allow_int=True)
gradients = jax.vmap(row_gradient)
PAIR = X, jnp.arange(21).reshape(7, 3)


@pytest.mark.parametrize(
    "mapped",
    [
        parallelize(gradients),
        jax.jit(parallelize(gradients)),
        vectorize(row_gradient, ndim=1),
        tune(parallelize(gradients), repeats=1),
        lambda pair: stream(gradients)(pair).collect(),
    ],
)
def test_results_may_hold_derivatives_of_integers(mapped):
    real, integer = mapped(PAIR)
    assert_same(real, gradients(PAIR)[0])
    assert (integer.shape, integer.dtype) == ((7, 3), jax.dtypes.float0)


def test_derivatives_of_integers_are_reduced_but_not_taken_in():
    assert parallelize(gradients).eval_shape(PAIR) == jax.eval_shape(gradients, PAIR)
    integer = parallelize(gradients, out_axes="mean")(PAIR)[1]
    assert (integer.shape, integer.dtype) == ((3,), jax.dtypes.float0)
    with pytest.raises(TypeError, match=r"`pair\[1\]` has dtype float0.*Pass None"):
        parallelize(lambda pair: pair[0])(gradients(PAIR))
