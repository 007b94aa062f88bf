"""Passes over memory, transforms, sorts, gathers, scatters and convolutions."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from workloads import normal

from .program import Program, in_float64, mapped


def cosines() -> Program:
    return mapped(jnp.cos, jnp.linspace(0.0, 100.0, 10_000_000))


def blend() -> Program:
    """Six images of a million pixels, with too little arithmetic to hide the memory."""
    return mapped(lambda a, b: 0.3 * a + 0.7 * b, *normal(100, 2, 6, 1024, 1024))


def moments() -> Program:
    return mapped(lambda x: (x.mean(), x.max()), normal(101, 200, 40_000))


def layer_norm() -> Program:
    def row(x, scale):
        return scale * (x - x.mean()) * lax.rsqrt(x.var() + 1e-5)

    return mapped(row, normal(102, 4096, 768), normal(103, 768), in_axes=(0, None))


def call_prices() -> Program:
    """The formula of Black and Scholes, for a million contracts."""

    def row(strike, volatility):
        upper = (0.03 - jnp.log(strike)) / volatility + volatility / 2
        cdf = jax.scipy.stats.norm.cdf
        return cdf(upper) - strike * jnp.exp(-0.03) * cdf(upper - volatility)

    return mapped(row, jnp.linspace(0.5, 1.5, 10**6), 0.3 * jnp.exp(0.2 * normal(104, 10**6)))


def matched_filter(rows: int, length: int) -> Program:
    template = jnp.fft.rfft(normal(105, length)).conj()
    return mapped(
        lambda x: jnp.fft.irfft(jnp.fft.rfft(x) * template, length).max(), normal(106, rows, length)
    )


def diffraction() -> Program:
    """A complex field of 128 x 128 points passes through ten screens."""
    frequencies = jnp.fft.fftfreq(128)
    spread = jnp.exp(-20j * (frequencies[:, None] ** 2 + frequencies**2))

    def row(screen):
        def step(_, field):
            return jnp.fft.ifft2(spread * jnp.fft.fft2(field * jnp.exp(0.1j * screen)))

        return lax.fori_loop(0, 10, step, jnp.ones_like(spread))

    return mapped(row, normal(107, 6, 128, 128))


def gini(rows: int, length: int) -> Program:
    def row(incomes):
        return 1 - 2 * (jnp.cumsum(jnp.sort(incomes)) / incomes.sum()).mean()

    return mapped(row, jnp.exp(normal(108, rows, length)))


def neighbours() -> Program:
    """The mean value of the 8 nearest of 2,000 points."""
    points, values = normal(109, 2000, 3), normal(110, 2000)

    def row(x):
        return values[lax.top_k(-jnp.sum((points - x) ** 2, 1), 8)[1]].mean()

    return mapped(row, normal(111, 500, 3))


def embeddings() -> Program:
    """The mean of 40 lines from a table that is larger than the caches."""
    words = jax.random.randint(jax.random.key(10), (2000, 40), 0, 50_000)
    return mapped(
        lambda table, words: table[words].mean(0), normal(112, 50_000, 64), words, in_axes=(None, 0)
    )


def histograms() -> Program:
    pixels = jax.random.randint(jax.random.key(11), (300, 10_000), 0, 256)
    return mapped(partial(jnp.bincount, length=256), pixels)


def page_rank() -> Program:
    """Twenty steps on a shared graph of 30,000 edges, for each damping factor."""
    sources, targets = jax.random.randint(jax.random.key(12), (2, 30_000), 0, 3000)
    share = 1 / jnp.bincount(sources, length=3000)[sources]

    def row(damping):
        def step(_, rank):
            return 1 - damping + damping * jax.ops.segment_sum(rank[sources] * share, targets, 3000)

        return lax.fori_loop(0, 20, step, jnp.ones(3000))

    return mapped(row, jnp.linspace(0.5, 0.95, 16))


def blur() -> Program:
    window = jnp.outer(jnp.hanning(7), jnp.hanning(7))
    return mapped(
        lambda image: jax.scipy.signal.convolve2d(image, window, mode="same"),
        normal(113, 24, 128, 128),
    )


def sparse_product(in_order: bool) -> Program:
    """One vector times a matrix with a million entries."""
    rows, columns = np.random.default_rng(0).integers(0, 10**5, (2, 10**6), np.int32)

    def row(x, entries, rows, columns):
        return jax.ops.segment_sum(entries * x[columns], rows, len(x))

    matrix = map(jnp.asarray, (normal(198, 10**6), np.sort(rows) if in_order else rows, columns))
    return mapped(row, normal(199, 1, 10**5), *matrix, in_axes=(0, None, None, None))


PROGRAMS = {
    "cosines": cosines,
    "blend": blend,
    "moments": moments,
    "layer norm": layer_norm,
    "call prices, float64": partial(in_float64, call_prices),
    "FFT of 32": partial(matched_filter, 50_000, 32),
    "FFT of 65,536": partial(matched_filter, 16, 65_536),
    "diffraction": diffraction,
    "sort of 12": partial(gini, 30_000, 12),
    "sort of 20,000": partial(gini, 6, 20_000),
    "neighbours": neighbours,
    "embeddings": embeddings,
    "histograms": histograms,
    "page rank": page_rank,
    "blur": blur,
    "sparse product in CSR order": partial(sparse_product, True),
    "sparse product in random order": partial(sparse_product, False),
}
