"""`parajax.vmap` against `jax.vmap`."""

import random

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import always_divided, assert_same, halvings, rows, seeds  # noqa: F401
from jax import lax

import parajax
from parajax import RowMixingWarning

X = rows(9, 3)


def check(func, *args, axes=(), options=None, **kwargs):
    expected = jax.jit(jax.vmap(func, *axes))(*args, **kwargs)
    assert_same(parajax.vmap(func, *axes, **options or {})(*args, **kwargs), expected)


@jax.custom_jvp
def steep(x):
    return jnp.tanh(x)


steep.defjvp(lambda p, t: (steep(p[0]), 3 * jnp.cos(p[0]) * t[0]))


@jax.custom_vjp
def scaled(w, x):
    return w * x


scaled.defvjp(lambda w, x: (scaled(w, x), (w, x)), lambda r, g: (2 * r[1] * g, r[0] * g))


@pytest.mark.parametrize("seed", seeds(range(24), quick=4))
def test_random_axes_and_derivatives(seed):
    draw = random.Random(seed)
    size = draw.choice([1, 3, 7])
    in_axes = draw.choice([0, 1, -1]), {name: draw.choice([None, 0, -1]) for name in "ab"}
    out_axes = draw.choice([0, -1]), draw.choice([0, 1]), None

    def array(axis, seed):
        return (
            rows(3, seed=seed) if axis is None else jnp.moveaxis(rows(size, 3, seed=seed), 0, axis)
        )

    args = array(in_axes[0], 0), {name: array(axis, ord(name)) for name, axis in in_axes[1].items()}

    def func(x, p):
        branch = lax.cond(x[0] > 1, lambda: steep(x * p["a"]), lambda: scaled(p["b"], x) ** 2)
        return branch, jnp.outer(jnp.sin(x), p["b"]), jnp.ones(2)

    def derivatives(mapped):
        gradient = jax.grad(lambda *xs: sum((y**2).sum() for y in mapped(*xs)), (0, 1))
        second = jax.grad(lambda *xs: sum(g.sum() for g in jax.tree.leaves(gradient(*xs))), (0, 1))
        return mapped(*args), gradient(*args), second(*args)

    options = draw.choice([{}, {"chunk_size": 1}, {"chunk_size": 2}, {"engine": "simd"}])
    expected = jax.jit(lambda: derivatives(jax.vmap(func, in_axes, out_axes)))()
    assert_same(derivatives(parajax.vmap(func, in_axes, out_axes, **options)), expected, 1e-4, 1e-4)


def test_keywords_are_mapped_along_their_first_axis():
    check(lambda x, y: x * y, X.T, y=X, axes=(1,))
    check(lambda x, y=2.0, *, z: x * y + z, X[0], z=X, axes=(None,))
    assert_same(parajax.vmap(lambda x, y: x * y, {"y": 0})(y=X, x=2.0), 2 * X)


def test_numbers_flags_and_sizes():
    check(lambda x, flag: (1.0, True, jnp.where(~flag, x, 0)), X, True, axes=((0, None),))
    check(lambda w: 2 * w, X[0], axes=(None, 0, None, 5))
    check(lambda: jnp.ones(2), axes=(0, 1, None, 5))
    check(lambda x: x, X[:0])
    with pytest.raises(ValueError, match="`axis_size` has 5 rows, `x` has 9"):
        parajax.vmap(lambda x: x, axis_size=5)(X)
    with pytest.raises(ValueError, match="out_axes"):
        parajax.vmap(lambda x: x, out_axes=None)(X)


def test_a_flag_that_is_named_static_is_python_s():
    def row(x, flag):
        return x * (0.5 * flag) + (flag is True)

    x, func = X.astype("float16"), parajax.vmap(row, (0, None), static_argnames="flag")
    assert_same(func(x, True), jax.vmap(row, (0, None))(x, True), rtol=1e-3)


def test_nesting():
    expected = jax.vmap(jax.vmap(jnp.dot, (0, None)), (None, 0))(X, X)
    for inner, outer in [
        (parajax.vmap, parajax.vmap),
        (jax.vmap, parajax.vmap),
        (parajax.vmap, jax.vmap),
    ]:
        assert_same(outer(inner(jnp.dot, (0, None)), (None, 0))(X, X), expected)


@pytest.mark.parametrize("options", [{}, {"chunk_size": 1}])
def test_rules_that_only_vmap_applies(options):
    special = jax.custom_batching.custom_vmap(lambda x: x)
    special.def_vmap(lambda size, batched, x: (x + 100, True))
    check(special, X, options=options)
    for method in ("sequential", "expand_dims"):

        def func(x, method=method):
            return jax.pure_callback(lambda v: np.asarray(v) + np.ndim(v), x, x, vmap_method=method)

        check(func, X, options=options)


def test_a_collective_runs_whole():
    def func(x):
        return x / lax.psum(x, "i") + lax.axis_index("i") + lax.axis_size("i"), lax.pmax(x, "i")

    with pytest.warns(RowMixingWarning):
        check(func, X, axes=(0, (0, None), "i"))
    check(jnp.sin, X, axes=(0, 0, "unused"))


COLLECTIVES = {
    "all_gather": (lambda x: lax.all_gather(x, "i"), None),
    "all_gather for each": (lambda x: lax.all_gather(x, "i") * x, 0),
    "tiled": (lambda x: lax.all_gather(x, "i", tiled=True), None),
    "psum_scatter": (lambda x: lax.psum_scatter(jnp.tile(x, 3) * x[0], "i"), 0),
    "ppermute": (lambda x: lax.ppermute(x, "i", [(k, (k + 1) % 9) for k in range(9)]), 0),
    "size": (lambda x: x * lax.axis_size("i"), 0),
}


@pytest.mark.parametrize("name", COLLECTIVES)
@pytest.mark.parametrize("options", [{}, {"chunk_size": 2}])
def test_collectives_and_their_gradients(name, options):
    func, out_axes = COLLECTIVES[name]

    def both(mapped):
        return mapped(X), jax.jit(jax.grad(lambda x: (mapped(x) ** 2).sum()))(X)

    with pytest.warns(RowMixingWarning, match="a collective over the axis 'i'"):
        results = both(parajax.vmap(func, 0, out_axes, "i", **options))
    assert_same(results, both(jax.vmap(func, 0, out_axes, "i")))


@pytest.mark.parametrize("options", [{}, {"chunk_size": 2}])
def test_the_gradient_through_an_outer_maps_axis(options):
    def gradient(inner):
        outer = jax.vmap(inner(lambda x: jnp.sin(x) / lax.psum(x, "j")), axis_name="j")
        return jax.value_and_grad(lambda x: (outer(x) ** 2).sum())(X)

    assert_same(gradient(lambda f: parajax.vmap(f, **options)), gradient(jax.vmap))


def test_an_outer_axis_of_the_same_name_is_hidden():
    def nest(inner):
        return jax.vmap(inner(lambda x: x / lax.psum(x, "i"), axis_name="i"), axis_name="i")(X)

    with pytest.warns(RowMixingWarning):
        assert_same(nest(parajax.vmap), nest(jax.vmap))


def test_only_a_few_operations_of_one_row_can_mix_rows():
    inner = parajax.vmap(jnp.sin, engine="simd")
    check(lambda x: inner(x) * 2, X)
    assert parajax.vmap(inner, engine="xla").plan(X).devices == 4
    draw = lambda x: jax.random.uniform(jax.random.key(x.astype(int), impl="rbg"))  # noqa: E731
    for func in (draw, lambda x: x + eqx.internal.unvmap_max(x.astype(int))):
        with pytest.warns(RowMixingWarning):
            check(func, 9 * X[:, 0])


def test_the_decorator_form_and_remainders():
    @parajax.vmap(in_axes=(None, 0), out_axes=1, remainder_strategy="drop")
    def scale(w, x):
        return w * x

    assert_same(scale(2.0, X), 2 * X[:8].T)
    assert scale.__name__ == "scale"
    with pytest.raises(ValueError, match="strict"):
        parajax.vmap(jnp.sin, remainder_strategy="strict")(X)


def test_sums_static_arguments_and_the_usual_methods():
    func = parajax.vmap(
        lambda x, n: (x**n, x), out_axes=("sum", "mean"), static_argnames="n", max_devices=2
    )
    assert_same(func(X, n=2), ((X**2).sum(0), X.mean(0)))
    assert func.plan(X, 2).devices == 2
    assert func.eval_shape(X, 2)[0].shape == (3,)
    assert_same(func.lower(X, 2).compile()(X, 2), func(X, 2))


def rarely(x):
    def costly():
        return lax.fori_loop(0, 50, lambda _, v: jnp.cos(v), x * jnp.arange(200.0)).mean()

    return lax.cond(x > 0, costly, lambda: x)


def test_a_costly_branch_stays_a_branch():
    x = rows(2000) - 1.49
    on_xla = parajax.vmap(rarely, engine="xla")
    assert "skips the branches" in on_xla.plan(x).reason
    assert "stablehlo.case" in on_xla.lower(x).as_text()
    assert parajax.vmap(rarely).plan(x).engine != "xla"
    for func in (on_xla, parajax.vmap(rarely)):
        assert_same(func(x), jax.vmap(rarely)(x))


def test_stream_and_tune_take_its_axes():
    func, x = parajax.vmap(lambda w, x: (halvings(w * x[0]), x), (None, 1), (0, "sum")), X.T
    assert_same(parajax.stream(func, block_size=4)(9.0, x).collect(), func(9.0, x))
    assert_same(parajax.tune(func, repeats=1)(9.0, x), func(9.0, x))


@pytest.mark.parametrize("engine", ["simd", "row"])
def test_a_named_engine_within_a_named_engine(engine):
    inner = parajax.vmap(jnp.cumsum, engine=engine)
    x = rows(5, 4, 3)
    assert_same(parajax.vmap(inner, engine=engine)(x), x.cumsum(-1))


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit])
def test_a_shared_number_stays_weak_without_rows(outer):
    func = parajax.vmap(lambda x, c: (x * c, 2 * c), (0, None), (0, None))
    for _ in range(3):
        result = outer(lambda x: func(x, 1.5))(rows(3))[1]
        assert (result, result.weak_type) == (3, True)
