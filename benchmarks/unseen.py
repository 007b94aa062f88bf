"""Six workloads from further fields, some with wide state or few rows."""

import jax
import jax.numpy as jnp
from jax import lax
from workloads import Workload, normal


def neurons() -> Workload:
    """Neuroscience: spikes of a Hodgkin-Huxley cell, for 40 input currents."""

    def row(current):
        def step(state, _):
            v, gates = state
            rise = jnp.stack([0.1 * (v + 40), 0.01 * (v + 55)]) / -jnp.expm1(
                -(v + jnp.array([40, 55])) / 10
            )
            opening = jnp.append(rise, 0.07 * jnp.exp(-(v + 65) / 20))
            fall = jnp.array([4, 0.125]) * jnp.exp(-(v + 65) / jnp.array([18, 80]))
            closing = jnp.append(fall, jax.nn.sigmoid((v + 35) / 10))
            m, n, h = gates
            flow = current - 120 * m**3 * h * (v - 50) - 36 * n**4 * (v + 77) - 0.3 * (v + 54.4)
            gates = gates + 0.01 * (opening * (1 - gates) - closing * gates)
            return (v + 0.01 * flow, gates), (v < 0) & (v + 0.01 * flow >= 0)

        return lax.scan(step, (-65.0, jnp.array([0.05, 0.32, 0.6])), length=20_000)[1].sum()

    return Workload(row, jnp.linspace(7.0, 30.0, 40), tolerance=0.1)


def weather() -> Workload:
    """Meteorology: an ensemble of 8 runs of Lorenz's 1996 model with 400 variables."""

    def field(x):
        return (jnp.roll(x, -1) - jnp.roll(x, 2)) * jnp.roll(x, 1) - x + 0.8

    def row(x):
        return lax.fori_loop(0, 3000, lambda _, x: x + 0.01 * field(x + 0.005 * field(x)), x)

    return Workload(row, normal(40, 8, 400))


def alignment() -> Workload:
    """Genomics: the edit distance of each read of 60 bases from one reference."""
    reference = jax.random.randint(jax.random.key(6), 60, 0, 4)

    def row(read):
        def advance(above, base):
            diagonal = jnp.minimum(above[:-1] + (reference != base), above[1:] + 1)
            steps = jnp.arange(61)
            return lax.cummin(jnp.append(above[0] + 1, diagonal) - steps) + steps, None

        return lax.scan(advance, jnp.arange(61), read)[0][-1]

    return Workload(row, jax.random.randint(jax.random.key(7), (20_001, 60), 0, 4))


def rays() -> Workload:
    """Graphics: marching rays through a scene of 12 spheres."""
    centres = normal(41, 12, 3) + jnp.array([0, 0, 5])

    def row(pixel, near=1e-3, far=20):
        direction = jnp.append(pixel, 1) / jnp.sqrt(1 + pixel @ pixel)

        def step(state):
            travelled, _, count = state
            gap = jnp.linalg.norm(travelled * direction - centres, axis=1).min() - 0.5
            return travelled + gap, gap, count + 1

        return lax.while_loop(
            lambda s: (s[1] > near) & (s[0] < far) & (s[2] < 200), step, (0.0, 1.0, 0)
        )[0]

    def is_clear(pixel):
        """A grazing ray may hit or miss, and one that leaves may take a long step more."""
        return jnp.abs(row(pixel, 1.02e-3, 19.98) - row(pixel, 0.98e-3, 20.02)) < 2e-3

    side = jnp.linspace(-0.6, 0.6, 401)
    pixels = jnp.stack(jnp.meshgrid(side, side), -1).reshape(-1, 2)
    return Workload(row, pixels, is_clear=is_clear)


def savings() -> Workload:
    """Economics: value iteration on a grid of 128 levels of wealth, for 48 discount factors."""
    wealth = jnp.linspace(0.1, 10, 128)

    def row(discount):
        utility = jnp.log(jnp.maximum(1.03 * wealth[:, None] + 1 - wealth, 1e-6))

        def improve(state):
            better = (utility + discount * state[0]).max(1)
            return better, jnp.abs(better - state[0]).max()

        return lax.while_loop(lambda state: state[1] > 1e-3, improve, (jnp.zeros(128), 1.0))[0]

    return Workload(row, jnp.linspace(0.85, 0.98, 48), tolerance=1e-2)


def qubits() -> Workload:
    """Quantum control: a driven chain of three spins, for each frequency of the drive."""
    hopping = normal(42, 8, 8) + 1j * normal(43, 8, 8)
    drift, drive = (hopping + hopping.conj().T) / 4, jnp.diag(jnp.arange(8.0) - 3.5)

    def row(frequency):
        def step(state, t):
            energy = drift + jnp.cos(frequency * t) * drive
            state = state - 0.01j * energy @ (state - 0.005j * energy @ state)
            return state / jnp.linalg.norm(state), None

        return jnp.abs(lax.scan(step, jnp.eye(8)[0] + 0j, 0.01 * jnp.arange(500))[0]) ** 2

    return Workload(row, jnp.linspace(0.1, 5.0, 1001))


UNSEEN = {
    "neurons, 40 rows": neurons,
    "weather, 8 rows": weather,
    "alignment": alignment,
    "ray marching": rays,
    "savings, 48 rows": savings,
    "qubits": qubits,
}
