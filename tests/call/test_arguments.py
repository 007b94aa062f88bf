import dataclasses
import enum
import functools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import always_divided, assert_same, check, rows  # noqa: F401

from parajax import parallelize

GRID = np.arange(60.0).reshape(10, 6)


@pytest.mark.parametrize(
    "x",
    [
        np.asfortranarray(GRID),
        GRID[::-1, ::2],
        GRID.astype(">f4"),
        GRID.astype(">i8"),
        GRID.astype(np.longdouble),
        GRID.astype(np.uint8),
        GRID.astype(complex),
        GRID.astype(object),
        GRID.astype(jnp.bfloat16),
        GRID > 20,
        np.broadcast_to(1.5, (20_001, 3)),
        pd.Series(GRID[:, 0], index=range(5, 15)),
        pd.Series(range(10), dtype="Int64"),
        pd.DataFrame(GRID),
    ],
    ids=lambda x: f"{type(x).__name__}-{np.asarray(x).dtype}",
)
def test_array_likes(x):
    result = parallelize(lambda x: x)(x)
    np.testing.assert_array_equal(np.asarray(result).astype(complex), np.asarray(x).astype(complex))


def test_arrays_that_do_not_hold_numbers():
    func = parallelize(lambda data: data)
    with pytest.raises(TypeError, match=r"`data`.*astype"):
        func(np.array(["a", "b"]))
    with pytest.raises(ValueError, match=r"`data`.*filled"):
        func(np.ma.masked_greater(GRID, 3))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_keys_go_in_and_come_out(impl):
    keys = jax.random.split(jax.random.key(0, impl=impl), 7)
    check(lambda keys, one: (keys, jnp.stack([one] * len(keys))), keys, keys[0], in_axes=(0, None))


def test_random_numbers_match():
    keys = jax.random.split(jax.random.key(0), 7)
    check(jax.vmap(lambda key: (jax.random.normal(key, (3,)), jax.random.split(key))), keys)


@pytest.mark.parametrize(
    "in_axes",
    [(1, {"a": None, "b": -1}), [-1, {"a": None, "b": 1}], {"x": 1, "p": {"a": None, "b": 1}}],
)
def test_in_axes_by_position_or_keyword(in_axes):
    plain = jax.vmap(lambda x, p: x * p["a"] + p["b"], (1, {"a": None, "b": 1}))
    x, p = rows(3, 7), {"a": rows(3, seed=1), "b": rows(3, 7, seed=2)}
    func = parallelize(plain, in_axes=in_axes)
    for result in (func(x, p), func(x, p=p), func(p=p, x=x)):
        assert_same(result, plain(x, p))


def test_defaults_and_variadic_parameters():
    x = rows(7)
    plain = jax.vmap(lambda x, scale=2.0: x * scale, (0, None))
    assert_same(parallelize(plain, in_axes=(0, None))(x), 2 * x)

    @parallelize(in_axes={"xs": 0, "extra": 0})
    def func(scale, *xs, shift, **more):
        return scale * sum(xs) + shift + more["extra"] + more["other"]

    assert_same(func(2, x, x, shift=1.0, extra=x, other=3), 5 * x + 4)


def test_bad_in_axes():
    def func(x, y):
        return x

    for options in ({"in_axes": {"z": 0}}, {"static_argnames": "z"}):
        with pytest.raises(ValueError, match=r"unknown parameter.*'z'"):
            parallelize(func, **options)
    with pytest.raises(ValueError, match="3 entries"):
        parallelize(func, in_axes=(0, 0, 0))
    for in_axes, words in [
        ((0,), "1 entries"),
        ((0, [0, 0]), "`y`.*prefix"),
        ((0, 2), "`y`.*no axis 2"),
        (None, "no arguments to map over"),
    ]:
        with pytest.raises(ValueError, match=words):
            parallelize(func, in_axes=in_axes)(rows(4), rows(4))


class Mode(enum.IntEnum):
    FAST = 1


def test_static_leaves_pass_through():
    statics = {"s": "text", "b": True, "e": Mode.FAST, "d": np.dtype("f2"), "t": np.int8, "f": abs}

    @parallelize
    def func(x, statics):
        return {**statics, "y": statics["f"](x).astype(statics["d"])}

    result = func(-rows(5), statics)
    assert_same(result.pop("y"), rows(5).astype("f2"))
    assert all(result[name] is value for name, value in statics.items())


@dataclasses.dataclass(frozen=True)
class Config:
    value: object


def test_static_argnames():
    x = rows(5)
    with pytest.raises(TypeError, match=r'`config`.*static_argnames="config"'):
        parallelize(lambda x, config: x)(x, Config(1))
    with pytest.raises(TypeError, match=r"`n`.*static_argnames=\('n',\)"):
        parallelize(lambda x, n: sum(x for _ in range(n)), in_axes=(0, None))(x, 3)
    with pytest.raises(TypeError, match=r"`n`.*not\s+hashable"):
        parallelize(lambda x, n: x, static_argnames="n")(x, x)
    repeat = parallelize(lambda x, n: sum(x for _ in range(n)), static_argnames="n")
    assert_same((repeat(x, 3), repeat(x, n=2)), (3 * x, 2 * x))


@pytest.mark.parametrize("wrap", [lambda v: v, lambda v: (v,), Config, lambda v: frozenset([v])])
def test_equal_values_of_other_types_do_not_share_a_program(wrap):
    func = parallelize(lambda x, v: (x, repr(v)), static_argnames="v")
    for value in (1, 1.0, True, 0.0, -0.0):
        assert func(rows(4), wrap(value))[1] == repr(wrap(value))


def test_shared_numbers_keep_their_weak_type():
    func = parallelize(lambda x, v: x * v, in_axes=(0, None))
    x = jnp.arange(5, dtype=jnp.int8)
    for value in (1, 1.0, True):
        assert_same(func(x, value), x * value)
    with pytest.raises(OverflowError, match="`v`"):
        func(x, 2**40)


class Plain:
    scale = 3.0

    @parallelize
    def times(self, x):
        return self.scale * x

    @parallelize(in_axes=(0, None))
    def shifted(self, x, shift):
        return self.scale * x + shift


class Layer(eqx.Module):
    weight: jax.Array

    @parallelize(in_axes={"x": 0})
    @functools.partial(jax.vmap, in_axes=(None, 0))
    def __call__(self, x):
        return self.weight @ x


def test_methods():
    x, other = rows(7, 3), Plain()
    other.scale = 5.0
    assert_same(
        (Plain().times(x), other.times(x), other.shifted(x, 1.0)), (3 * x, 5 * x, 5 * x + 1)
    )
    assert other.times.plan(x).devices == 4
    assert_same(pickle.loads(pickle.dumps(other.times))(x), 5 * x)
    assert_same(Layer(rows(2, 3))(x), x @ rows(2, 3).T)


@pytest.mark.parametrize("out_axes", [1, -1])
def test_out_axes_say_where_the_rows_are(out_axes):
    x = rows(7, 3)
    check(jax.vmap(jnp.sin, out_axes=out_axes), x, out_axes=out_axes)
    assert_same(parallelize(jnp.sin, out_axes=out_axes)(x), jnp.sin(x).T)


@pytest.mark.parametrize("dtype", ["float32", "int8", "bool", "complex64", "uint8"])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_reductions(dtype, transform):
    x = (jnp.arange(30).reshape(10, 3) * 4).astype(dtype)
    func = parallelize(
        lambda x: (x, {"a": x, "b": x}, x), out_axes=(0, "sum", "mean"), chunk_size=2
    )
    assert_same(transform(func)(x), (x, {"a": x.sum(0), "b": x.sum(0)}, x.mean(0)))


def test_reductions_never_count_padding():
    total = parallelize(lambda x: x, out_axes="sum")
    assert total(jnp.arange(10)) == 45
    assert total(jnp.arange(-3.0, 4.0)) == 0
    assert total(jnp.array([1, 2, 3, 4, jnp.inf])) == jnp.inf
    assert total(jnp.zeros(0)) == 0
    assert (
        parallelize(lambda x: x, out_axes="mean", remainder_strategy="drop")(jnp.arange(9)) == 3.5
    )


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_accumulates_in_float32(dtype):
    x = jnp.full(20_001, 100, dtype)
    assert_same(parallelize(lambda x: x, out_axes="mean", chunk_size=1)(x), x[0])
    func = parallelize(lambda w, x: w * x, in_axes=(None, 0), chunk_size=1)
    gradient = jax.grad(lambda w: func(w, jnp.ones(4097, dtype)).astype("f4").sum())(x[0])
    assert gradient == 4096


def test_long_sums_stay_accurate():
    total = parallelize(lambda x: x, out_axes="sum", chunk_size=1)(jnp.full(1_000_001, 0.1, "f4"))
    np.testing.assert_allclose(total, 100_000.1, rtol=2e-5)


def test_bad_out_axes():
    keys = jax.random.split(jax.random.key(0), 4)
    for out_axes, x, words in [
        ((0, 0), rows(4), "prefix"),
        (2, rows(4), "out_axes is 2"),
        (None, rows(4), "out_axes is None"),
        ("sum", keys, "PRNG keys"),
    ]:
        with pytest.raises(ValueError, match=words):
            parallelize(lambda x: x, out_axes=out_axes)(x)
