"""float16 and bfloat16, against XLA and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, check_simd, normal, on_simd, on_xla
from jax import lax

import parajax

pytestmark = pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
on_each_engine = pytest.mark.usefixtures("each_engine")


def all_numbers(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def bits_of(x):
    """All NaNs count as one."""
    return np.where(x == x, x.view(f"u{x.dtype.itemsize}").astype(np.int64), -1)


def assert_same_bits(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_array_equal(*(bits_of(np.asarray(x)) for x in (a, b)))


def check_bits(row, *args):
    assert_same_bits(on_simd(row, *args), on_xla(row, *args))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@on_each_engine
def test_every_number_and_every_tie_converts(dtype):
    x = all_numbers(dtype)
    wide = x.astype(np.float32)
    assert_same_bits(on_simd(lambda x: x.astype("float32"), x), wide)
    ties = (wide[:-1] / 2 + wide[1:] / 2).view(np.uint32)
    near = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    near = np.append(near, np.array([65519.9, 65520, 1e30, -3.4e38, 1e-30], np.float32))
    assert_same_bits(on_simd(lambda x: x.astype(dtype), near), near.astype(dtype))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@on_each_engine
def test_arithmetic_has_xla_s_bits(dtype):
    def row(x, y):
        rounded = x + y, x * y, x / 3, x / y, jnp.sqrt(x), jnp.maximum(x, y), (x - y).astype("f4")
        exact = -x, jnp.floor(x), jnp.where(x < y, x, y), x.astype("int8"), jnp.nextafter(x, y)
        return rounded, exact, lax.reduce_precision(x, 5, 3), lax.reduce_precision(x, 3, 2)

    x = all_numbers(dtype)
    x = x[~(np.abs(x.astype(np.float32)) < 1e-30) | (x == 0)]  # XLA flushes only some of the rest
    check_bits(row, x, np.random.default_rng(0).permutation(x))


@on_each_engine
def test_functions_and_products(dtype):
    def row(w, x):
        hidden = jax.nn.gelu(x @ w)
        return jnp.exp(x), jax.scipy.special.erf(x), jax.nn.softmax(hidden), jnp.convolve(x, w[0])

    eps = float(jnp.finfo(dtype).eps)
    w, x = normal(20, 6).astype(dtype), normal(19, 20).astype(dtype)
    check_simd(row, w, x, in_axes=(None, 0), rtol=4 * eps, atol=eps)


@on_each_engine
def test_moving_and_sorting_and_control(dtype):
    table = np.append(normal(200), [np.inf, np.nan]).astype(dtype)

    def row(x, i):
        halved = lax.while_loop(lambda x: x.max() > 0.1, lambda x: x / 2, x)
        moved = (
            jnp.pad(x, 2, constant_values=1.5)[::-1],
            x.at[i % 30].add(x[0]),
            jnp.asarray(table)[i],
        )
        return halved, moved, jnp.sort(x), x[jnp.argmax(x)], jnp.arange(30, dtype=dtype) * x

    check_bits(row, normal(19, 30).astype(dtype), np.arange(183, 202))


@on_each_engine
def test_random_numbers(dtype):
    keys = jax.random.split(jax.random.key(0), 19)
    check_bits(lambda key: jax.random.uniform(key, (5,), dtype), keys)


@on_each_engine
def test_a_long_sum_does_not_stall(dtype):
    def row(x):
        return lax.reduce(x, dtype(0), lax.add, (0,)), jnp.cumsum(x)[-1]

    assert_same(on_simd(row, np.ones((3, 8192), dtype)), (np.full(3, 8192, dtype),) * 2)


def test_the_gradient_of_a_shared_weight(dtype):
    def row(w, x):
        return lax.fori_loop(0, 40, lambda _, y: jnp.sin(y) + w * x, x).astype("float32")

    def gradient(func):
        return jax.grad(lambda w: func(w, x).sum())(jnp.asarray(0.5, dtype))

    x = np.linspace(1, 2, 500).astype(dtype)
    expected = jax.jit(lambda: gradient(jax.vmap(row, (None, 0))))()
    assert_same(gradient(parajax.vmap(row, (None, 0))), expected, rtol=0.05)
