"""Four more workloads with few rows. Nothing in the engines was chosen for them."""

import jax
import jax.numpy as jnp
from few_rows import Long, with_steps
from jax import lax
from workloads import normal


def fibre() -> Long:
    """Optics: a pulse of 1,024 points in a nonlinear fibre, by split steps, for each power."""
    times, dz = jnp.linspace(-20, 20, 1024, endpoint=False), 0.001
    frequencies = 2 * jnp.pi * jnp.fft.fftfreq(1024, 40 / 1024)
    dispersion = jnp.exp(-0.5j * frequencies**2 * dz)

    def row(steps, power):
        def step(field, _):
            field = jnp.fft.ifft(dispersion * jnp.fft.fft(field))
            intensity = jnp.abs(field) ** 2
            return field * jnp.exp(1j * intensity * dz), intensity.max()

        start = jnp.sqrt(power) / jnp.cosh(times) + 0j
        field, peaks = lax.scan(step, start, length=steps)
        return jnp.abs(field) ** 2, peaks

    return Long(with_steps(row), jnp.linspace(0.5, 4.0, 12), 2000, 200)


def haplotypes() -> Long:
    """Genetics: the likelihood of a haplotype as a mosaic of 400 others, after Li and Stephens."""
    panel = normal(60, 20_000, 400) > 0.5
    switches = 0.01 * jnp.exp(0.5 * normal(61, 20_000))

    def row(steps, haplotype):
        def step(copying, site):
            alleles, allele, switch = site
            copying = (1 - switch) * copying + switch / len(copying)
            copying = copying * jnp.where(alleles == allele, 0.99, 0.01)
            total = copying.sum()
            return copying / total, jnp.log(total)

        sites = panel[:steps], haplotype[:steps], switches[:steps]
        return lax.scan(step, jnp.full(400, 1 / 400), sites)[1].sum()

    return Long(with_steps(row), normal(62, 12, 20_000) > 0.5, 20_000, 20_000)


def matching() -> Long:
    """Economics: Sinkhorn's iteration matches 150 kinds of worker to 100 kinds of job."""
    surplus = normal(63, 150, 3) @ normal(64, 3, 100)
    workers, jobs = jax.nn.log_softmax(normal(65, 150)), jax.nn.log_softmax(normal(66, 100))

    def row(steps, temperature):
        scores = surplus / temperature

        def step(_, potentials):
            u = workers - jax.nn.logsumexp(scores + potentials[1], axis=1)
            return u, jobs - jax.nn.logsumexp(scores + u[:, None], axis=0)

        u, v = lax.fori_loop(0, steps, step, (jnp.zeros(150), jnp.zeros(100)))
        return jnp.sum(jnp.exp(scores + u[:, None] + v) * surplus)

    return Long(with_steps(row), jnp.geomspace(0.1, 1.0, 12), 400, 400)


def cortex() -> Long:
    """Neuroscience: 68 noisy regions of Wilson and Cowan, coupled with delays."""
    links = jnp.abs(normal(67, 68, 68)) / 68
    delays = jax.random.randint(jax.random.key(30), (68, 68), 1, 32)

    def row(steps, coupling):
        def step(state, t):
            history, excited, inhibited = state
            history = history.at[t % 32].set(excited)
            arriving = jnp.sum(links * history[(t - delays) % 32, jnp.arange(68)], axis=1)
            noise = 0.05 * jax.random.normal(jax.random.fold_in(jax.random.key(31), t), (68,))
            drive = 16 * excited - 12 * inhibited + coupling * arriving + noise
            excited, inhibited = (
                excited + 0.04 * (jax.nn.sigmoid(1.5 * (drive - 2)) - excited),
                inhibited + 0.03 * (jax.nn.sigmoid(22 * excited - 4 * inhibited - 4.5) - inhibited),
            )
            return (history, excited, inhibited), excited.mean()

        start = jnp.zeros((32, 68)), jnp.full(68, 0.1), jnp.full(68, 0.1)
        return lax.scan(step, start, jnp.arange(steps))[1]

    return Long(with_steps(row), jnp.linspace(0.5, 4.0, 12), 3000, 100)


MORE_ROWS = {"fibre": fibre, "haplotypes": haplotypes, "matching": matching, "cortex": cortex}
