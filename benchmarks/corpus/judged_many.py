"""Programs with several rows, on which the cost model is judged and was not fitted."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from workloads import normal

from .losses import integers
from .program import Program, gradient_of_mean, in_float64, mapped


def absorption() -> Program:
    """The spectrum of 200 lines, in each layer of an atmosphere."""
    waves, centres = jnp.linspace(0, 100, 1500), 50 + 20 * normal(210, 200)
    strengths = jnp.exp(normal(211, 200))

    def row(pressure):
        gaps = (waves[:, None] - centres) / (0.1 + pressure)
        shapes = pressure / (1 + gaps**2) + (1 - pressure) * jnp.exp(-(gaps**2))
        return jnp.exp(-shapes @ strengths)

    return mapped(row, jnp.linspace(0.01, 1, 30))


def catchment() -> Program:
    """Snow, soil and ground water through five years, for each set of parameters."""
    rain = jnp.maximum(5 * normal(212, 1825), 0)
    warmth = 8 + 12 * jnp.sin(jnp.arange(1825) / 58) + 3 * normal(213, 1825)

    def row(logs):
        melting, capacity, shape, outflow = jnp.array([3, 200, 2, 0.05]) * jnp.exp(logs)

        def day(stores, weather):
            (snow, soil, ground), (rain, warmth) = stores, weather
            melt = jnp.clip(melting * warmth, 0, snow)
            water, wet = melt + rain * (warmth > 0), jnp.minimum(soil / capacity, 1) ** shape
            snow, soil = snow + rain * (warmth <= 0) - melt, 0.98 * soil + water * (1 - wet)
            return (snow, soil, (1 - outflow) * ground + water * wet), outflow * ground

        return lax.scan(day, (0.0, 50.0, 0.0), (rain, warmth))[1].std()

    return mapped(row, 0.2 * normal(214, 400, 4))


def claims() -> Program:
    """Panjer's recursion for the total of a year's claims."""
    sizes = jnp.arange(1, 101)
    chances = jax.nn.softmax(-sizes / 15)

    def row(rate):
        def step(earlier, total):
            new = rate / total * (sizes * chances) @ earlier
            return jnp.roll(earlier, 1).at[0].set(new), new

        first = jnp.zeros(100).at[0].set(jnp.exp(-rate))
        return jnp.cumsum(lax.scan(step, first, jnp.arange(1, 600))[1])

    return mapped(row, jnp.linspace(1, 20, 200))


def phylogeny() -> Program:
    """Felsenstein's pruning, for 16 species and 800 sites."""
    tips, rates = jax.nn.one_hot(integers(5, 4, 16, 800), 4), (1 - 4 * jnp.eye(4)) / 3

    def row(lengths):
        values, vectors = jnp.linalg.eigh(rates)
        changes = jnp.einsum("ik,bk,jk->bij", vectors, jnp.exp(lengths[:, None] * values), vectors)
        partial_, first = tips, 0
        while len(partial_) > 1:
            above = partial_ @ changes[first : first + len(partial_)]
            partial_, first = above[::2] * above[1::2], first + len(partial_)
        return jnp.log(partial_[0].mean(1)).sum()

    return mapped(row, 0.3 * jnp.exp(0.3 * normal(215, 64, 30)))


def regulator() -> Program:
    """Riccati's iteration, and the poles of the loop that it closes."""
    plant, drive = jnp.eye(6) + 0.1 * normal(216, 6, 6), normal(217, 6, 2)

    def row(effort):
        def gain(p):
            return jnp.linalg.solve(effort * jnp.eye(2) + drive.T @ p @ drive, drive.T @ p @ plant)

        def step(_, p):
            p = jnp.eye(6) + plant.T @ p @ (plant - drive @ gain(p))
            return (p + p.T) / 2

        closed = plant - drive @ gain(lax.fori_loop(0, 40, step, jnp.eye(6)))
        return jnp.abs(jnp.linalg.eigvals(closed)).max()

    return mapped(row, jnp.geomspace(0.1, 10, 150))


def reflections() -> Program:
    """The structure factors of a crystal with 300 atoms."""
    atoms, electrons = normal(218, 300, 3) % 1, 6.0 + integers(6, 3, 300)

    def row(miller):
        total = jnp.sum(electrons * jnp.exp(2j * jnp.pi * (atoms @ miller)))
        return jnp.abs(total) * jnp.exp(-miller @ miller / 200)

    return mapped(row, integers(7, 12, 4000, 3).astype(float))


def superposition() -> Program:
    """Kabsch's rotation of each frame of a molecule onto the first."""
    target = 5 * normal(219, 60, 3)
    target -= target.mean(0)

    def row(frame):
        frame -= frame.mean(0)
        u, _, vt = jnp.linalg.svd(frame.T @ target)
        u = u.at[:, -1].multiply(jnp.sign(jnp.linalg.det(u @ vt)))
        return jnp.sqrt(jnp.mean((frame @ u @ vt - target) ** 2))

    return mapped(row, target + normal(220, 2000, 60, 3))


def equalizer() -> Program:
    """Four recursive filters in a row, on each of two channels of sound."""
    feedback = jnp.array([[-1.6, 0.7], [-1.0, 0.5], [0.2, 0.6], [1.1, 0.4]])

    def row(sound):
        def step(states, x):
            new = []
            for (first, second), (a, b) in zip(states, feedback, strict=True):
                y = 0.3 * x + first
                new, x = [*new, jnp.stack([0.2 * x - a * y + second, 0.1 * x - b * y])], y
            return jnp.stack(new), x

        return lax.scan(step, jnp.zeros((4, 2)), sound)[1]

    return mapped(row, normal(221, 2, 44_100))


def decoding() -> Program:
    """Belief propagation for a parity-check code of 600 bits."""
    bits = np.random.default_rng(2).permutation(np.repeat(np.arange(600), 3)).reshape(300, 6)

    def row(noise):
        heard = 2.5 + 2.2 * noise

        def step(_, messages):
            halves = jnp.tanh((heard.at[bits].add(messages)[bits] - messages) / 2)
            others = [jnp.delete(halves, k, 1).prod(1) for k in range(6)]
            return 2 * jnp.arctanh(0.99 * jnp.stack(others, 1))

        return heard.at[bits].add(lax.fori_loop(0, 8, step, jnp.zeros((300, 6))))

    return mapped(row, normal(222, 48, 600), tolerance=1e-2)


def checksums() -> Program:
    """CRC-32 of each packet."""
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = table >> 1 ^ (table & 1) * np.uint32(0xEDB88320)

    def row(packet):
        def step(total, byte):
            return jnp.asarray(table)[(total ^ byte) & 255] ^ total >> 8, None

        return ~lax.scan(step, ~jnp.uint32(0), packet)[0]

    return mapped(row, integers(8, 256, 2000, 1000).astype("uint8"), tolerance=0)


def coating() -> Program:
    """The reflectance of 40 thin layers, at each wavelength."""
    indices = jnp.tile(jnp.array([2.3 + 0.001j, 1.45]), 20)

    def row(wavelength):
        def layer(total, index):
            phase = jnp.pi / 2 * 550 / wavelength * index / index.real
            cosine, sine = jnp.cos(phase), -1j * jnp.sin(phase)
            return total @ jnp.array([[cosine, sine / index], [sine * index, cosine]]), None

        b, c = lax.scan(layer, jnp.eye(2) + 0j, indices)[0] @ jnp.array([1, 1.52])
        return jnp.abs((b - c) / (b + c)) ** 2

    return mapped(row, jnp.linspace(400.0, 800.0, 2000))


def orbitals() -> Program:
    """The charges of a chain of 36 atoms, by a self-consistent Hückel model."""
    bonds = jnp.diag(-1 - 0.2 * (-1) ** jnp.arange(35), 1)

    def row(energies):
        def step(_, charges):
            states = jnp.linalg.eigh(bonds + bonds.T + jnp.diag(energies + charges / 2))[1]
            return (charges + 2 * jnp.sum(states[:, :18] ** 2, 1) - 1) / 2

        return lax.fori_loop(0, 5, step, jnp.zeros(36))

    return mapped(row, 0.1 * normal(223, 24, 36))


def traffic() -> Program:
    """Nagel and Schreckenberg's automaton, for 150 cars on a ring."""
    dawdling = normal(224, 500, 150) > 0.8

    def row(length):
        def step(state, dawdles):
            x, v = state
            v = jnp.minimum(jnp.minimum(v + 1, 5), (jnp.roll(x, -1) - x - 1) % length)
            v = jnp.maximum(v - dawdles, 0)
            return ((x + v) % length, v), v.sum()

        return lax.scan(step, (jnp.arange(150), jnp.zeros(150, int)), dawdling)[1]

    return mapped(row, 200 + 40 * jnp.arange(30))


def consensus() -> Program:
    """A homography from each four matches, and its score on all 500."""
    source = normal(225, 500, 2)
    target = source @ jnp.array([[1.0, 0.2], [-0.1, 0.9]]) + 0.01 * normal(226, 500, 2)

    def row(picked):
        points, seen = jnp.pad(source[picked], ((0, 0), (0, 1)), constant_values=1), target[picked]
        blocks = [
            [points, 0 * points, -seen[:, :1] * points],
            [0 * points, points, -seen[:, 1:] * points],
        ]
        system = jnp.block(blocks)
        entries = jnp.linalg.eigh(system.T @ system)[1][:, 0].reshape(3, 3)
        moved = source @ entries[:, :2].T + entries[:, 2]
        return jnp.mean(1 / (1 + jnp.sum((moved[:, :2] / moved[:, 2:] - target) ** 2, 1)))

    picks = (integers(9, 500, 600, 1) + jnp.array([0, 7, 101, 260])) % 500
    return mapped(row, picks)


def herds() -> Program:
    """The growth rate of a population with 12 ages, and its course when food is short."""
    survival = jnp.linspace(0.9, 0.5, 11)

    def row(births):
        leslie = jnp.diag(survival, -1).at[0].set(births)

        def year(ages, _):
            return leslie @ ages / (1 + ages.sum() / 1000), ages.sum()

        return jnp.linalg.eigvals(leslie).real.max(), lax.scan(year, jnp.ones(12), length=100)[1]

    return mapped(row, 0.3 * jnp.exp(0.3 * normal(227, 300, 12)))


def ratings() -> Program:
    """The gradient of a model with a vector for each of 3,000 users and 1,000 films."""

    def row(weights, rating):
        user, film, stars = rating
        return (weights[0][user] @ weights[1][film] + weights[2][film] - stars) ** 2

    weights = normal(228, 3000, 24) / 5, normal(229, 1000, 24) / 5, jnp.full(1000, 3.0)
    batch = integers(10, 3000, 50_000), integers(11, 1000, 50_000), 1 + integers(12, 5, 50_000)
    return gradient_of_mean(row, weights, batch)


def waiting() -> Program:
    """Quantiles of the waits of 3,000 customers in a queue."""

    def row(key, load):
        gaps, services = jax.random.exponential(key, (2, 3000))
        walk = jnp.cumsum(load * services - gaps)
        return jnp.quantile(walk - lax.cummin(jnp.minimum(walk, 0)), jnp.array([0.5, 0.9, 0.99]))

    keys = jax.random.split(jax.random.key(41), 50)
    return mapped(row, keys, jnp.linspace(0.6, 0.95, 50), tolerance=1e-2)


def topics() -> Program:
    """The variational step of latent Dirichlet allocation, for each document."""
    chances = jax.nn.softmax(2 * normal(230, 5000, 20), 0)

    def row(words):
        own = chances[words]

        def step(_, shares):
            weights = jnp.exp(jax.scipy.special.digamma(shares))
            return 0.1 + weights * ((1 / (own @ weights)) @ own)

        return lax.fori_loop(0, 20, step, jnp.ones(20))

    return mapped(row, integers(13, 5000, 200, 120))


def distances() -> Program:
    """Vincenty's iteration for the arc between two points on the ellipsoid."""

    def row(given):
        (s, t), (c, d), apart = jnp.sin(given[:2]), jnp.cos(given[:2]), given[2]

        def step(state):
            old = state[1]
            sine = jnp.hypot(d * jnp.sin(old), c * t - s * d * jnp.cos(old))
            arc = jnp.arctan2(sine, s * t + c * d * jnp.cos(old))
            return old, apart + c * d * jnp.sin(old) / sine * arc / 298.257, arc

        def goes_on(state):
            return jnp.abs(state[0] - state[1]) > 1e-12

        return lax.while_loop(goes_on, step, (apart + 1, apart, 0.0))[2]

    return mapped(row, 0.5 * normal(231, 20_000, 3).astype(float))


def speech() -> Program:
    """Mel spectrograms of one second each."""
    frames = 160 * np.arange(98)[:, None] + np.arange(400)
    centres = np.geomspace(2, 250, 40)
    bank = np.maximum(1 - np.abs(np.arange(257)[:, None] - centres) / (1 + centres / 8), 0)

    def row(sound):
        power = jnp.abs(jnp.fft.rfft(sound[frames] * jnp.hanning(400), 512)) ** 2
        return jnp.log(power @ bank + 1e-6)

    return mapped(row, normal(232, 32, 16_000))


PROGRAMS = {
    "absorption": absorption,
    "catchment": catchment,
    "claims": claims,
    "phylogeny": phylogeny,
    "regulator": regulator,
    "reflections": reflections,
    "superposition": superposition,
    "equalizer": equalizer,
    "decoding": decoding,
    "checksums": checksums,
    "coating": coating,
    "orbitals": orbitals,
    "traffic": traffic,
    "herds": herds,
    "ratings": ratings,
    "waiting": waiting,
    "topics": topics,
    "speech": speech,
    "consensus, float64": partial(in_float64, consensus),
    "distances, float64": partial(in_float64, distances),
}
