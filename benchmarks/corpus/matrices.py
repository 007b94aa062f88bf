"""Matrix products and factorizations, from sizes that suit lanes to those that suit LAPACK."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from workloads import normal

from .program import Program, in_float64, mapped


def shared_product(rows: int, size: int) -> Program:
    return mapped(jnp.matmul, normal(120, rows, size), normal(121, size, size), in_axes=(0, None))


def own_products() -> Program:
    return mapped(jnp.matmul, *normal(122, 2, 8, 384, 384))


def reservoir() -> Program:
    """64 series pass through a shared 500 x 500 matrix."""
    matrix, feed = normal(123, 500, 500) * 0.8 / 500**0.5, normal(124, 500)

    def row(series):
        return lax.scan(lambda h, x: (jnp.tanh(matrix @ h + feed * x), None), 0 * feed, series)[0]

    return mapped(row, normal(125, 64, 50))


def attention() -> Program:
    def row(queries, keys, values):
        return jax.nn.softmax(queries @ keys.T / 8, where=jnp.tri(128, dtype=bool)) @ values

    return mapped(row, *normal(126, 3, 64, 128, 64))


def tall_qr() -> Program:
    return mapped(jnp.linalg.qr, normal(127, 300, 256, 32), tolerance=1e-2)


def propagators() -> Program:
    def row(parts):
        a = lax.complex(*parts)
        return jax.scipy.linalg.expm(-0.5j * (a + a.conj().T))

    return mapped(row, normal(128, 128, 2, 8, 8))


def solve(rows: int, size: int) -> Program:
    matrices = normal(129, rows, size, size) + 4 * size**0.5 * jnp.eye(size)
    return mapped(jnp.linalg.solve, matrices, normal(130, rows, size))


def log_determinants() -> Program:
    x = jnp.linspace(0, 50, 512)

    def row(scale):
        factor = jnp.linalg.cholesky(jnp.exp(-jnp.abs(x[:, None] - x) / scale) + jnp.eye(512))
        return 2 * jnp.log(jnp.diag(factor)).sum()

    return mapped(row, jnp.linspace(0.5, 3.0, 6))


def spectrum(rows: int, size: int) -> Program:
    return mapped(lambda a: jnp.linalg.eigvalsh(a + a.T), normal(131, rows, size, size))


def singular_values() -> Program:
    return mapped(jnp.linalg.svdvals, normal(132, 400, 24, 16))


PROGRAMS = {
    "shared matrix of 512": partial(shared_product, 256, 512),
    "shared matrix of 2,048": partial(shared_product, 4, 2048),
    "products of 384": own_products,
    "reservoir": reservoir,
    "attention": attention,
    "QR of 256 x 32": tall_qr,
    "complex expm of 8": propagators,
    "solve of 4": partial(solve, 30_000, 4),
    "solve of 160": partial(solve, 40, 160),
    "Cholesky of 512, float64": partial(in_float64, log_determinants),
    "eigenvalues of 3": partial(spectrum, 10_000, 3),
    "eigenvalues of 96": partial(spectrum, 16, 96),
    "singular values of 24 x 16": singular_values,
}
