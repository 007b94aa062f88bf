"""Small dense linear algebra on the SIMD engine, against XLA's LAPACK calls."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import check_simd, normal, on_simd
from jax import lax

import parajax

pytestmark = pytest.mark.usefixtures("each_engine")

sides = pytest.mark.parametrize("side", [1, 3, 9])


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param


def check(row, *args):
    """One size and dtype of each test comes as a function of a batch."""
    tolerance = 2e-3 if args[0].dtype == np.float32 else 1e-9
    batched = args[0].shape[1:] == (3, 3) and args[0].dtype == np.float64
    check_simd(row, *args, rtol=tolerance, atol=tolerance, batched=batched)


def positive(side, dtype):
    a = normal(19, side, side, dtype=dtype)
    return a @ a.mT + np.eye(side, dtype=dtype)


@sides
def test_lu_and_what_is_built_on_it(side, dtype):
    def row(a, b):
        linalg = jnp.linalg
        wide = lax.linalg.lu(jnp.hstack([a, b])), lax.linalg.lu(jnp.vstack([a, b.T]))
        return wide, linalg.solve(a, b), linalg.inv(a), linalg.det(a), tuple(linalg.slogdet(a))

    check(row, normal(19, side, side, dtype=dtype), normal(19, side, 2, seed=1, dtype=dtype))


@sides
def test_cholesky(side, dtype):
    a = positive(side, dtype)
    a[1], a[2], a[3, -1, -1] = -a[1], 0, -1  # which give NaN
    check(lambda a: (jnp.linalg.cholesky(a), jax.scipy.linalg.cholesky(jnp.stack([a, 2 * a]))), a)


@sides
def test_triangular_solves(side, dtype):
    def row(a, b):
        names = "left_side", "lower", "transpose_a", "unit_diagonal"
        return [
            lax.linalg.triangular_solve(
                a, b if flags[0] else b.T, **dict(zip(names, flags, strict=True))
            )
            for flags in itertools.product([False, True], repeat=4)
        ]

    check(row, positive(side, dtype) / side, normal(19, side, 2, dtype=dtype))


@pytest.mark.parametrize("shape", [(1, 1), (3, 3), (12, 5), (4, 7)], ids=str)
def test_qr(shape, dtype):
    a = normal(19, *shape, dtype=dtype)
    a[1], a[2], a[3, :, 0] = 0, np.eye(*shape), 0

    def row(a):
        scaled = [jnp.linalg.qr(a * scale).R / scale for scale in (1e-30, 1e30)]
        return [tuple(jnp.linalg.qr(a, mode)) for mode in ("reduced", "complete")], scaled

    check(row, a)


@pytest.mark.skipif(not hasattr(lax.linalg, "ormqr"), reason="this JAX has no ormqr")
def test_multiplying_by_q(dtype):
    def row(a, c):
        h, taus = jnp.linalg.qr(a, "raw")
        return [
            lax.linalg.ormqr(h.T, taus, c if left else c.T, left=left, transpose=transpose)
            for left, transpose in itertools.product([False, True], repeat=2)
        ]

    check(row, normal(19, 7, 3, dtype=dtype), normal(19, 7, 2, dtype=dtype))


def test_singular_matrices(dtype):
    a = np.array(
        [np.zeros((4, 4)), np.ones((4, 4)), np.diag([1, 0, 2, 4]), np.full((4, 4), np.nan)], dtype
    )
    check(lambda a: (jnp.linalg.det(a), jnp.linalg.slogdet(a)[1]), a)
    check(lambda a: jnp.linalg.slogdet(a)[0], a[:3])  # among NaNs, each BLAS finds its own pivot
    check(lax.linalg.lu, a[:3])
    check(lambda a: jnp.isfinite(jnp.linalg.solve(a, jnp.ones(4, dtype))).all(), a)
    check(lambda a: (jnp.linalg.eigvalsh(a), jnp.linalg.svdvals(a)), a)


@sides
def test_eigh(side, dtype):
    a = normal(19, side, side, dtype=dtype)
    a[1], a[2] = 0, np.eye(side)

    def row(a):
        values, vectors = jnp.linalg.eigh(a)
        upper = jnp.linalg.eigvalsh(a * 1e20, "U", symmetrize_input=False) / 1e20
        return values, upper, vectors * values @ vectors.T, vectors.T @ vectors

    check(row, a)


@pytest.mark.parametrize("shape", [(1, 1), (3, 3), (9, 4), (2, 6)], ids=str)
def test_svd(shape, dtype):
    a = normal(19, *shape, dtype=dtype)
    a[1], a[2] = 0, 1

    def row(a):
        u, values, vt = jnp.linalg.svd(a, full_matrices=False)
        whole = jnp.linalg.svd(a)
        return (
            values,
            u * values @ vt,
            whole.U.T @ whole.U,
            whole.Vh @ whole.Vh.T,
            jnp.linalg.pinv(a),
        )

    check(row, a)


def test_auto_lays_lanes_across_small_matrices_only():
    def engine(row, side):
        return parajax.vmap(row).plan(jax.ShapeDtypeStruct((5000, side, side), "f4")).engine

    assert engine(jnp.linalg.inv, 6) == engine(jnp.linalg.eigvalsh, 4) == "simd"
    assert engine(jnp.linalg.cholesky, 300) != "simd"


def test_a_large_matrix_still_compiles():
    a = positive(70, "float32")
    factor = np.asarray(on_simd(jnp.linalg.cholesky, a))
    np.testing.assert_allclose(factor @ factor.mT, a, atol=1e-3)
