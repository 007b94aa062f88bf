"""Sorts and running folds of long lines. A sort's bits must be XLA's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import check_simd, normal, on_simd, on_xla
from jax import lax

pytestmark = pytest.mark.usefixtures("each_engine")


def awkward(*shape, dtype=np.float32):
    """Many ties, and in the first row also both zeros, infinities and NaNs of both signs."""
    x = np.round(3 * normal(*shape, dtype=dtype), 1) + 0.0
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, np.finfo(dtype).max]
    places = np.random.default_rng(1).random(shape[1:]) < 0.3
    x[0][places] = np.random.default_rng(2).choice(special, places.sum())
    return x


def check_bits(row, *args):
    expected, found = jax.tree.leaves(on_xla(row, *args)), jax.tree.leaves(on_simd(row, *args))
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_array_equal(
            *(np.asarray(x).view(f"u{x.dtype.itemsize}") for x in (ours, theirs))
        )


@pytest.mark.parametrize("length", [7, 17, 64, 65, 777, 4096, 20_011])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats(length, dtype):
    with jax.enable_x64(dtype == np.float64):
        check_bits(lambda x: (jnp.sort(x), jnp.argsort(x)), awkward(2, length, dtype=dtype))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers(dtype):
    limits, random = np.iinfo(dtype), np.random.default_rng(0)
    x = random.integers(limits.min, limits.max, (2, 150), dtype, endpoint=True)
    x[:, ::7], x[:, 1::9] = limits.max, limits.min
    with jax.enable_x64():
        check_bits(lambda x: (jnp.sort(x), jnp.argsort(x, descending=True), lax.top_k(x, 5)), x)


@pytest.mark.parametrize("shape", [(3, 90), (90, 3), (21, 9), (9, 21), (2, 30, 11)])
def test_several_lines(shape):
    def row(x):
        return [(jnp.sort(x, axis), jnp.argsort(x, axis)) for axis in (-1, -2)]

    check_bits(row, awkward(2, *shape))


def test_several_keys_and_other_dtypes():
    def row(x):
        whole, finite = (
            jnp.nan_to_num(x).clip(-3, 3).astype(int),
            jnp.nan_to_num(x, posinf=1).clip(-9, 9),
        )
        pair = lax.complex(whole.astype(float), finite)
        halves = jnp.sort(finite.astype("bfloat16"))
        return (
            jnp.lexsort((x, whole)),
            jnp.argsort(x > 0),
            jnp.argsort(pair),
            halves,
            lax.sort((x, whole > 0), num_keys=1),
        )

    check_bits(row, awkward(2, 333))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_only_the_first_few(dtype):
    def row(x):
        wide = x.reshape(2, 300)
        rising = jnp.arange(600.0) + x[-1:].clip(0, 1)
        firsts = jnp.sort(x)[2:9:3], jnp.argsort(wide.T, 0)[:4], jnp.lexsort((x, x > 0))[:3]
        return lax.top_k(x, 1), lax.top_k(wide, 32), lax.top_k(rising, 6), firsts

    x = awkward(3, 600, dtype=dtype)
    x[:, -1] = 0.5
    with jax.enable_x64(dtype == np.float64):
        check_bits(row, x)


@pytest.mark.parametrize("length", [64, 79, 1000, 5003])
def test_running_folds(length):
    def row(x):
        whole, backwards = (9 * x).astype(int), {"reverse": True}
        return {
            "sum": (jnp.cumsum(x), lax.cumsum(whole, **backwards), jnp.cumsum(x * (1 + 1j))),
            "lines": jnp.cumsum(jnp.stack([x, -x]), 1),
            "product": (jnp.cumprod(1 + x / 100), jnp.cumprod(1 + 1j * x / 100)),
            "extrema": (lax.cummax(x.at[-9].set(jnp.nan)), lax.cummin(whole, **backwards)),
            "logarithms": lax.cumlogsumexp(x.at[:20].set(-jnp.inf), **backwards),
        }

    check_simd(row, normal(2, length), rtol=1e-4, atol=1e-4)
