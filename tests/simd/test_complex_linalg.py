"""Complex matrices and tridiagonal systems, against XLA's LAPACK calls and SciPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from helpers import assert_same, check_simd, normal, on_simd, on_xla
from jax import lax

from parajax._compiler._frontend._stablehlo import lower
from parajax._compiler._pipeline import read_program

pytestmark = pytest.mark.usefixtures("each_engine")

ROWS = 11
sides = pytest.mark.parametrize("side", [1, 2, 7])


def matrices(*shape, seed=0, dtype=np.float32):
    real, imaginary = (normal(ROWS, *shape, seed=seed + x, dtype=dtype) for x in (0, 50))
    return real + 1j * imaginary


def adjoint(a):
    return a.conj().mT


def check(row, *args):
    """Matrices with two rows come as a function of a batch."""
    check_simd(row, *args, rtol=1e-4, atol=1e-4, batched=args[0].shape[1:2] == (2,))


@sides
def test_factorizations(side):
    def row(a, b):
        positive = a @ adjoint(a) + jnp.eye(side)
        return (
            lax.linalg.lu(jnp.hstack([a, b])),
            jnp.linalg.solve(a, b),
            jnp.linalg.cholesky(positive),
            tuple(jnp.linalg.qr(jnp.vstack([a, b.T]), "complete")),
            tuple(jnp.linalg.qr(a)),
        )

    check(row, matrices(side, side), matrices(side, 2, seed=1))


def test_triangular_solves():
    def row(a, b):
        names = "left_side", "lower", "transpose_a", "conjugate_a"
        return [
            lax.linalg.triangular_solve(
                a, b if flags[0] else b.T, **dict(zip(names, flags, strict=True))
            )
            for flags in itertools.product([False, True], repeat=4)
        ]

    check(row, matrices(3, 3) + 3 * np.eye(3, dtype="f4"), matrices(3, 2, seed=1))


@pytest.mark.skipif(not hasattr(lax.linalg, "ormqr"), reason="this JAX has no ormqr")
def test_multiplying_by_q():
    def row(a, c):
        h, taus = jnp.linalg.qr(a, "raw")
        return [
            lax.linalg.ormqr(h.T, taus, c if left else c.T, left=left, transpose=transpose)
            for left, transpose in itertools.product([False, True], repeat=2)
        ]

    check(row, matrices(7, 3), matrices(7, 2, seed=1))


@sides
def test_eigh_and_svd(side):
    def row(a):
        values, vectors = jnp.linalg.eigh(a[:, :side])
        upper = jnp.linalg.eigvalsh(a[:, :side] * 1e20, "U", symmetrize_input=False) / 1e20
        u, singular, vt = jnp.linalg.svd(a, full_matrices=False)
        unitary = [x @ adjoint(x) for x in (vectors, u, vt)]
        return (
            values,
            upper,
            vectors * values @ adjoint(vectors),
            singular,
            u * singular @ vt,
            unitary,
        )

    a = matrices(side, side + 1)
    a[1], a[2], a[3] = 0, 1j, np.eye(side, side + 1) * (1 + 1j)
    check(row, a)


def test_singular_and_extreme_matrices():
    a = matrices(4, 4)
    a[0], a[1], a[2], a[3, 1, 2] = 0, 3 + 1j, np.diag([1j, 0, 2, 4]), np.nan

    def row(a):
        broken = jnp.linalg.solve(a, a[0] + 1), jnp.linalg.cholesky(a - 9 * jnp.eye(4))
        spectra = jnp.linalg.eigvalsh(a), jnp.linalg.svdvals(a)
        scaled = [
            (jnp.linalg.inv(a * s + s * jnp.eye(4)) * s, jnp.linalg.qr(a * s).R[0, 0] / s)
            for s in (1e-30, 1e30)
        ]
        return [jnp.isfinite(x).all() for x in broken], spectra, jnp.linalg.det(a), scaled

    check(row, a)


def test_the_evolution_of_a_quantum_state():
    with jax.enable_x64():
        a = matrices(5, 5, dtype=np.float64) * np.geomspace(1e-3, 30, ROWS)[:, None, None]
        generator = -1j * (a + adjoint(a))
        actual = on_simd(jax.scipy.linalg.expm, generator)
        assert_same(actual, scipy.linalg.expm(generator), 0, 1e-12)


@pytest.mark.parametrize("size", [1, 2, 30])
@pytest.mark.parametrize("kind", [np.real, np.asarray], ids=["real", "complex"])
def test_tridiagonal_systems(size, kind):
    bands, b = kind(matrices(3, size, dtype=np.float64)), kind(matrices(size, 2, dtype=np.float64))
    bands[:, 0, 0] = bands[:, 2, -1] = np.nan  # which lie outside the matrix
    bands[1], bands[2, 1, -1], bands[3, 1, : size - 1] = 0, np.nan, 0
    with jax.enable_x64():

        def row(bands, b):
            return lax.linalg.tridiagonal_solve(*bands, b)

        actual = np.asarray(on_simd(row, bands, b))
        assert_same(actual, on_xla(row, bands, b), 1e-9, 1e-9)
    assert np.isnan(actual[1:3]).all()
    below, diagonal, above = bands[0]
    dense = np.diag(below[1:], -1) + np.diag(diagonal) + np.diag(above[:-1], 1)
    assert_same(actual[0], np.linalg.solve(dense, b[0]), 1e-9, 1e-9)


def implicit_steps(rate, u):
    side = jnp.full(u.shape, -rate)

    def step(_, u):
        return lax.linalg.tridiagonal_solve(side, 1 - 2 * side, side, u[:, None])[:, 0]

    return lax.fori_loop(0, 50, step, u)


def test_the_gradient_of_implicit_steps():
    gradient = jax.grad(lambda *x: (implicit_steps(*x) ** 2).sum(), (0, 1))
    check(gradient, np.linspace(0.01, 0.5, ROWS, dtype="f4"), normal(ROWS, 20))


def test_implicit_steps_with_a_shared_matrix():
    check(lambda u: implicit_steps(0.1, u), normal(ROWS, 20))


def test_a_loop_factorizes_its_matrix_once():
    types = [jax.ShapeDtypeStruct(*x) for x in (((), "f4"), ((20,), "f4"))]
    graph = read_program(lower(lambda *x: [implicit_steps(*x)], types), [True] * 2, [True]).graph
    assert [op.name for op in graph.ops if op.name in ("gttrf", "gttrs", "while")] == [
        "gttrf",
        "while",
    ]
