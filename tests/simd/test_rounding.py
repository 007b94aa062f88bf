"""A value has one rounding: all of its users see the same bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import check_simd, normal, on_simd
from jax import lax

pytestmark = pytest.mark.usefixtures("each_engine")

ROWS = 40
VIEWS = {
    "gather": lambda p: p[np.array([0, 2, 5])],
    "dynamic slice": lambda p: lax.dynamic_slice(p, [jnp.argmax(p) % 3], [4]),
    "times one": lambda p: p * np.ones(len(p), np.float32),
    "pad": lambda p: jnp.pad(p, 1, constant_values=-99.0),
    "concatenation": lambda p: jnp.concatenate([p, p[::-1]]),
    "transpose": lambda p: p.reshape(2, -1).T,
}


@pytest.mark.parametrize("size", [6, 40, 300])
@pytest.mark.parametrize("view", VIEWS)
def test_nothing_exceeds_its_own_maximum(view, size):
    def row(a, b):
        p = VIEWS[view](a * b)
        return (p.max() - p).min()

    assert not on_simd(row, normal(ROWS, size), normal(ROWS, size, seed=1)).any()


@pytest.mark.parametrize("size", [3, 200])
def test_the_gradient_of_a_maximum(size):
    divisors = np.array([3.0, 7.0, 41.0])
    check_simd(jax.grad(lambda x: (x / divisors).max(1).sum()), normal(ROWS, size, 3))

    def joined(a, b, x):
        return (jnp.concatenate([a * b, a]) + x).max()

    a, b = normal(2, ROWS, size)
    check_simd(jax.grad(joined), a, b, normal(ROWS, 2 * size, seed=1))


def test_unrolling_keeps_a_division():
    def row(x):
        return lax.scan(lambda i, _: (i + 1, jnp.floor(x / i)), 41.0, length=3)[1]

    np.testing.assert_array_equal(on_simd(row, np.full(ROWS, 41, np.float32)), [[1, 0, 0]] * ROWS)


@pytest.mark.parametrize("size", [3, 6, 20])
def test_bits_do_not_depend_on_the_batch(size):
    divisors, m, v = 3 + normal(size, size) / 4, normal(400, size, size), normal(400, size, seed=1)

    def row(m, v):
        return (m / divisors) @ v

    np.testing.assert_array_equal(on_simd(row, m[:8], v[:8]), on_simd(row, m, v)[:8])


def test_a_barrier_rounds_a_product():
    x = normal(ROWS)
    exact = on_simd(lambda x, y: lax.optimization_barrier(x * x) - y, x, x * x)
    assert not exact.any()


@pytest.mark.parametrize("exponent", [-2.5, -2, -1.5, -1, -0.5, 0.5, 1, 1.5, 2, 2.5, 3, 4])
def test_constant_powers(exponent):
    edges = [0.0, -0.0, np.inf, -np.inf, np.nan, -1.0, -2.5, 3e-26, 6e-16, 1e25, 3e38, 2e-38]
    x = np.concatenate([edges, np.exp(4 * normal(300))]).astype(np.float32)
    with np.errstate(all="ignore"):
        expected = np.power(x.astype(float), np.full(len(x), float(exponent))).astype(np.float32)
    actual = on_simd(lambda x: lax.pow(x, np.float32(exponent)), x)
    np.testing.assert_allclose(actual, expected, rtol=4e-7, atol=1.2e-38)
