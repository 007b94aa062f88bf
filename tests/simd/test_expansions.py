"""Operations that the engine writes in terms of others, and the words for those that it lacks."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, check_simd, normal, on_simd
from jax import lax

import parajax
from parajax._compiler._runtime import _lapack

pytestmark = pytest.mark.usefixtures("each_engine")

ALGORITHMS = lax.RandomAlgorithm


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [((2, 2), (2, 2), "VALID"), ((3, 3), (2, 1), "SAME"), ((1, 7), (1, 1), "VALID")],
)
def test_the_gradient_of_pooling(window, strides, padding):
    def pooled(x):
        largest = lax.reduce_window(x, -np.inf, lax.max, window, strides, padding)
        smallest = lax.reduce_window(x, np.inf, lax.min, window, strides, padding)
        return ((largest - 3 * smallest) * np.arange(largest.size).reshape(largest.shape)).sum()

    x = np.round(2 * normal(9, 6, 7))  # with ties
    x[1], x[2, 2, 3], x[3, 1:3, 2] = 0, np.inf, np.nan
    check_simd(jax.grad(pooled), x, rtol=0, atol=0)


def test_approximate_extremes_are_exact():
    def row(x):
        return lax.approx_max_k(x, 3), lax.approx_min_k(x, 2, reduction_dimension=0)

    x = normal(9, 4, 30)
    x[1, 2, 5], x[2, 0, 0] = np.inf, -np.inf
    check_simd(row, x, rtol=0, atol=0)
    x = np.round(x)
    x[3, 1, 7] = np.nan
    assert_same(on_simd(row, x)[0], lax.top_k(x, 3))


@pytest.mark.parametrize("algorithm", [ALGORITHMS.RNG_THREE_FRY, ALGORITHMS.RNG_DEFAULT], ids=str)
def test_random_bits_from_a_shared_key(algorithm):
    def row(key, x):
        draws = []
        for shape, dtype in [
            ((), "uint32"),
            ((3, 5), "uint8"),
            ((3, 4), "uint32"),
            ((5,), "uint64"),
        ]:
            key, bits = lax.rng_bit_generator(key, shape, dtype, algorithm)
            draws.append(bits ^ x.astype(dtype))
        return draws, key + x

    key = np.array([7, 2**31 + 5, 2**32 - 3, 2**32 - 1], np.uint32)  # its counter overflows
    with jax.enable_x64():
        check_simd(row, key, np.arange(3, dtype=np.uint32), in_axes=(None, 0))


def test_random_bits_from_each_row_s_key():
    def row(key):
        return lax.rng_bit_generator(key, (6,), "uint32")[1]

    keys = np.arange(36, dtype=np.uint32).reshape(9, 4)
    in_turn = parajax.parallelize(lambda keys: lax.map(row, keys), engine="simd")
    assert_same(in_turn(keys), lax.map(row, keys))
    with pytest.raises(ValueError, match="independent"):  # `vmap` draws from the first key alone
        parajax.vmap(row, engine="simd")(keys)


def test_complex_logarithms_and_powers_of_two():
    z = np.append(3 * normal(20) + 3j * normal(20, seed=1), [1, -8, 1j]).astype(np.complex64)
    actual = on_simd(lambda z: (jnp.log2(z), jnp.exp2(z)), z)
    assert_same(actual, (np.log2(z), np.exp2(z)))
    assert np.isneginf(on_simd(jnp.log2, np.zeros(2, np.complex64)).real).all()


def test_sorting_complex_numbers():
    z = (np.round(normal(9, 12)) + 1j * normal(9, 12, seed=1)).astype(np.complex64)
    assert_same(on_simd(jnp.sort, z), np.sort(z), 0, 0)
    check_simd(lambda z: lax.sort((z.imag, z), num_keys=1), z)


def test_a_refusal_names_everything_in_the_user_s_words(monkeypatch):
    monkeypatch.setattr(_lapack, "targets", frozenset)

    def row(a):
        values = jnp.linalg.eigvals(a)
        form = jax.scipy.linalg.schur(a)[0]
        small = a.astype(jnp.float8_e4m3fn) * 2
        return values, form, small, jax.pure_callback(abs, a, a, vmap_method="expand_dims")

    with pytest.raises(ValueError, match="cannot compile") as caught:
        on_simd(row, normal(4, 3, 3))
    first = row.__code__.co_firstlineno
    for line, words in enumerate(["`eig`", "`schur`", "float8_e4m3fn", "`pure_callback`)"], 1):
        place = rf" at \S*test_expansions.py:{first + line} \("
        assert len(re.findall(re.escape(words) + place, str(caught.value))) == 1
    assert "lapack" not in str(caught.value)
