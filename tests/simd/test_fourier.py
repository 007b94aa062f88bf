"""Fourier transforms, against NumPy's in double precision and against XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, check_simd, normal, on_simd

from parajax._compiler._cost._instructions import region_cost
from parajax._compiler._frontend._stablehlo import lower
from parajax._compiler._pipeline import read_program

pytestmark = pytest.mark.usefixtures("each_engine")

ROWS = 3


def signals(*shape, dtype=np.float32):
    return normal(ROWS, *shape, dtype=dtype) + 1j * normal(ROWS, *shape, seed=1, dtype=dtype)


def assert_accurate(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        allowed = 12 * np.finfo(ours.dtype).eps * np.abs(theirs).max()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=allowed)


def check_transforms(row, z, **options):
    actual = on_simd(lambda z: row(jnp.fft, z), z, **options)
    assert_accurate(actual, row(np.fft, z.astype(complex)))


def four_kinds(fft, z):
    return fft.fft(z), fft.ifft(z), fft.rfft(z.real), fft.irfft(z, z.shape[-1])


@pytest.mark.parametrize("length", [1, 2, 3, 12, 16, 29, 64, 77, 194, 1000])
def test_each_kind_of_transform(length):
    check_transforms(four_kinds, signals(length))


@pytest.mark.parametrize("length", [45, 1009])
def test_double_precision(length):
    with jax.enable_x64():
        check_transforms(four_kinds, signals(length, dtype=np.float64))


@pytest.mark.parametrize(("shape", "batched"), [((2, 6, 5), False), ((3, 1, 18), True)], ids=str)
def test_several_axes(shape, batched):
    def row(fft, z):
        axes = (-3, -2, -1)
        return (
            fft.fftn(z, axes=axes),
            fft.ifft(z, axis=-3),
            fft.rfft2(z.real),
            fft.irfftn(z, shape, axes),
        )

    check_transforms(row, signals(*shape), batched=batched)


def test_a_real_signal_s_ends_have_xla_s_phase():
    def row(x):
        return jnp.angle(jnp.fft.rfft(x)[::10]), jnp.angle(jnp.fft.rfft(x[:19])[0])

    check_simd(row, normal(9, 20), atol=1e-5)


def test_a_value_that_is_not_finite_spoils_its_own_row():
    x = normal(5, 40)
    x[1, 3], x[3, 8] = np.nan, np.inf
    actual, expected = np.asarray(on_simd(jnp.fft.rfft, x)), jnp.fft.rfft(x)
    assert not np.isfinite(actual[1::2]).any()
    assert_same(actual[::2], expected[::2], atol=1e-5)


def test_transforms_in_a_loop_with_a_shared_filter_and_their_gradient():
    def row(taps, x):
        def step(_, x):
            return jnp.tanh(jnp.fft.irfft(jnp.fft.rfft(x) * jnp.fft.rfft(taps, 24)))

        return jax.lax.fori_loop(0, 20, step, x).sum()

    taps = np.array([0.6, 0.3, 0.1], np.float32)
    check_simd(jax.grad(row, 1), taps, normal(9, 24), in_axes=(None, 0), rtol=1e-4, atol=1e-5)


def test_work_grows_like_n_log_n_and_halves_for_real_signals():
    def cost(transform, length, dtype):
        types = [jax.ShapeDtypeStruct((length,), dtype)]
        return region_cost(
            read_program(lower(lambda x: [transform(x)], types), [True], [True]).graph
        )

    assert cost(jnp.fft.fft, 10007, "c8") < 20 * cost(jnp.fft.fft, 1009, "c8")
    assert cost(jnp.fft.rfft, 4096, "f4") < 0.7 * cost(jnp.fft.fft, 4096, "c8")
