"""Long folds of every kind keep their accuracy. The references are NumPy's, in more precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import check_simd, normal, on_simd
from jax import lax

pytestmark = pytest.mark.usefixtures("each_engine")

LENGTH = 300_007


def assert_within(actual, exact, units):
    for ours, theirs in zip(actual, exact, strict=True):
        ours = np.asarray(ours)
        allowed = units * float(jnp.finfo(ours.dtype).eps) * np.abs(theirs).max()
        assert ours.shape == theirs.shape
        assert np.abs(ours.astype(theirs.dtype) - theirs).max() <= allowed


def fold(x, start, combine):
    return lax.reduce(x, x.dtype.type(start), combine, [0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_equal_terms_do_not_drift(dtype):
    def row(value):
        x = jnp.full(LENGTH, value)
        z, zero = lax.complex(x, 2 * x), x.dtype.type(0)
        pair = lax.reduce((x, x), (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), [0])
        folds = z.sum(), pair[1], fold(x, 0, jnp.hypot), z.reshape(1, -1, 1).sum((0, 1))[0]
        return *folds, x.cumsum(), lax.cumsum(z, reverse=True), lax.cumlogsumexp(x)

    values = np.array([0.1, 0.7, 1 / 3], dtype)
    with jax.enable_x64(dtype == "float64"):
        actual = on_simd(row, values)
    x, counts = values.astype(np.longdouble), np.arange(1, LENGTH + 1, dtype=np.longdouble)
    total, sums = x * LENGTH, np.outer(x, counts)
    folds = total * (1 + 2j), total, x * counts[-1] ** 0.5, total * (1 + 2j)
    assert_within(actual, (*folds, sums, sums[:, ::-1] * (1 + 2j), x[:, None] + np.log(counts)), 8)


def test_dot_products_of_equal_terms_do_not_drift():
    def row(value):
        x = jnp.full((2, 30_011), value)
        return (x[0] @ x[1]) / value**2, jnp.einsum("ij,ij->i", x, x) / value**2

    actual = on_simd(row, np.random.default_rng(0).uniform(0.05, 1, 200).astype("f4"))
    assert_within(actual, (np.full(200, 30_011.0), np.full((200, 2), 30_011.0)), 9)


def test_products_of_factors_near_one():
    x = 1 + 1e-5 * normal(2, LENGTH)
    z = np.exp(1e-3j * normal(2, LENGTH)).astype(np.complex64)
    actual = on_simd(lambda x, z: (x.prod(), z.prod(), x.cumprod(), z.cumprod()), x, z)
    x, z = x.astype(float), z.astype(complex)
    assert_within(actual, (x.prod(1), z.prod(1), x.cumprod(1), z.cumprod(1)), 2)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_does_not_stall(dtype):
    actual = on_simd(
        lambda x: (lax.cumlogsumexp(x), fold(x + 1, 0, jnp.hypot)), np.zeros((2, 4096), dtype)
    )
    assert_within(actual, (np.log(np.arange(1, 4097)) + np.zeros((2, 1)), np.full(2, 64.0)), 1)


def test_tall_factorizations():
    t = np.linspace(0, 1, LENGTH, dtype="f4")
    y = np.stack([2 + 3 * t, 1 - t])

    def row(y):
        return abs(jnp.linalg.qr(jnp.stack([y, y * y], 1)).R), jnp.polyfit(t, y, 1)

    wide = y.astype(float)
    exact = abs(np.linalg.qr(np.stack([wide, wide * wide], 2)).R), np.array([[3.0, 2], [-1, 1]])
    assert_within(on_simd(row, y), exact, 16)


@pytest.mark.parametrize("length", [129, 1000])
def test_regrouping_keeps_the_order(length):
    """No reducer here commutes. XLA does not regroup the last, which is not even associative."""

    def latest(a, b):
        return jnp.where(b != 0, b, a)

    def row(x):
        decayed = lax.reduce((x, x), (0.0, 0.0), lambda a, b: (a[0] / 2 + b[0], a[1] + a[0]), [0])
        return fold(x, 0, latest), decayed

    def windows(x):
        paddings = (length - 1, 0), (0, length - 1)
        return [lax.reduce_window(x, 0.0, latest, [length], [1], [own]) for own in paddings]

    x = np.round(normal(3, length))
    check_simd(row, x, rtol=1e-4, atol=1e-3)
    places = np.maximum.accumulate(np.where(x != 0, np.arange(length), 0), 1)
    forwards, backwards = on_simd(windows, x)
    np.testing.assert_array_equal(forwards, np.take_along_axis(x, places, 1))
    np.testing.assert_array_equal(
        backwards, forwards[:, -1:] * (np.arange(length) <= places[:, -1:])
    )
