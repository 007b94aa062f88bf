"""Seven workloads from as many fields, which with the eight main ones make the fifteen."""

import jax
import jax.numpy as jnp
from jax import lax
from workloads import MAIN, Workload, normal


def kepler() -> Workload:
    """Astronomy: Newton's method for the eccentric anomaly."""

    def row(orbit):
        mean, eccentricity = orbit

        def residual(anomaly):
            return anomaly - eccentricity * jnp.sin(anomaly) - mean

        def step(state):
            anomaly, count = state
            return anomaly - residual(anomaly) / (1 - eccentricity * jnp.cos(anomaly)), count + 1

        def unsolved(state):
            return (jnp.abs(residual(state[0])) > 1e-5) & (state[1] < 50)

        return lax.while_loop(unsolved, step, (jnp.pi + 0 * mean, 0))[0]

    uniform = jax.random.uniform(jax.random.key(1), (500_001, 2))
    return Workload(row, uniform * jnp.array([2 * jnp.pi, 0.95]))


def asian_option() -> Workload:
    """Finance: 512 price paths of 64 steps for each strike."""
    shocks = normal(10, 512, 64)

    def row(contract):
        strike, volatility = contract
        paths = jnp.exp(jnp.cumsum(volatility / 8 * shocks - volatility**2 / 128, axis=1))
        return jnp.maximum(paths.mean(1) - strike, 0).mean()

    return Workload(row, jnp.stack([jnp.linspace(0.8, 1.2, 2001), jnp.linspace(0.1, 0.5, 2001)], 1))


def epidemic() -> Workload:
    """Epidemiology: Gillespie's algorithm for an outbreak, which may die out at once."""

    def row(key, bias=None):
        def event(state):
            key, healthy, ill = state
            key, draw = jax.random.split(key)
            chance = 1.3 * healthy / (1.3 * healthy + 1000)
            spreads = jax.random.uniform(draw) < (chance if bias is None else chance + bias)
            return key, healthy - spreads, ill + 2 * spreads - 1

        return lax.while_loop(lambda state: state[2] > 0, event, (key, 999, 1))[1]

    def is_clear(key):
        return row(key, -3e-7) == row(key, 3e-7)

    return Workload(row, jax.random.split(jax.random.key(2), 4001), is_clear=is_clear)


def spectra() -> Workload:
    """Signal processing: Welch's estimate of a power spectrum."""

    def row(signal):
        frames = signal.reshape(16, 256) * jnp.hanning(256)
        return (jnp.abs(jnp.fft.rfft(frames)) ** 2).mean(0)

    return Workload(row, normal(11, 5001, 4096))


def gaussian_process() -> Workload:
    """Statistics: a marginal likelihood on 64 points, for each length scale."""
    x, y = jnp.linspace(0, 5, 64), normal(12, 64)

    def row(scale):
        covariance = jnp.exp(-(((x[:, None] - x) / scale) ** 2)) + 0.5 * jnp.eye(64)
        factor = jnp.linalg.cholesky(covariance)
        whitened = jax.scipy.linalg.solve_triangular(factor, y, lower=True)
        return whitened @ whitened / 2 + jnp.log(jnp.diag(factor)).sum()

    return Workload(row, jnp.geomspace(0.1, 3.0, 3001))


def molecules() -> Workload:
    """Chemistry: forces in a cluster of 64 atoms with a Morse potential."""

    def energy(atoms):
        distance = jnp.sqrt(jnp.sum((atoms[:, None] - atoms) ** 2, -1) + jnp.eye(64))
        return jnp.sum((1 - jnp.exp(1 - distance)) ** 2)

    return Workload(jax.grad(energy), 3 * normal(13, 3001, 64, 3))


def heat() -> Workload:
    """Engineering: 100 steps of the heat equation on a 32 x 32 plate."""
    plate = normal(14, 32, 32)

    def row(conductivity):
        def step(_, u):
            around = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
            return u + conductivity * (around - 4 * u)

        return lax.fori_loop(0, 100, step, plate).var()

    return Workload(row, jnp.linspace(0.01, 0.2, 2001))


FIELDS = {
    "Kepler's equation": kepler,
    "Asian option": asian_option,
    "epidemic": epidemic,
    "power spectra": spectra,
    "Gaussian process": gaussian_process,
    "molecular forces": molecules,
    "heat equation": heat,
}
FIFTEEN = {**MAIN, **FIELDS}
