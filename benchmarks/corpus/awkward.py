"""Programs on which XLA is hard to beat, or the right engine is hard to see."""

from functools import partial

import diffrax
import jax
import jax.numpy as jnp
from jax import lax
from workloads import normal

from .program import Program, mapped


def transform(rows: int, length: int) -> Program:
    return mapped(jnp.fft.fft, lax.complex(*normal(170, 2, rows, length)))


def knapsack() -> Program:
    def row(weights):
        def step(best, weight):
            taken = jnp.maximum(best, jnp.roll(best, weight) + weight % 7)
            return jnp.where(jnp.arange(1001) >= weight, taken, best), None

        return lax.scan(step, jnp.zeros(1001, int), weights)[0][-1]

    return mapped(row, jax.random.randint(jax.random.key(17), (300, 50), 1, 100))


def viterbi() -> Program:
    moves = normal(171, 27, 27)

    def row(evidence):
        def step(best, seen):
            scores = best[:, None] + moves
            return scores.max(0) + seen, scores.argmax(0)

        return lax.scan(step, jnp.zeros(27), evidence)

    return mapped(row, normal(172, 12, 365, 27))


def joint_histogram() -> Program:
    def row(points):
        return jnp.histogram2d(*points.T, 27, [[-3, 3], [-3, 3]])[0]

    return mapped(row, normal(173, 24, 10_000, 2))


def nearest_centre() -> Program:
    return mapped(lambda distances: distances.argmin(1), normal(174, 400, 1000, 10))


def saved_solutions() -> Program:
    def change(_, y, rate):
        new = rate * y[0] * y[2]
        return jnp.array([-new, new - 0.2 * y[1], 0.2 * y[1] - 0.1 * y[2]])

    def row(rate):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(change),
            diffrax.Tsit5(),
            *(0, 365, 0.1, jnp.array([0.99, 0, 0.01]), rate),
            saveat=diffrax.SaveAt(ts=jnp.linspace(0, 365, 50)),
            stepsize_controller=diffrax.PIDController(1e-5, 1e-7),
        ).ys

    return mapped(row, jnp.linspace(0.15, 0.6, 500), tolerance=1e-2)


PROGRAMS = {
    "complex FFT of 365": partial(transform, 2000, 365),
    "complex FFT of 1,000": partial(transform, 1000, 1000),
    "complex FFT of 1,009": partial(transform, 500, 1009),
    "knapsack": knapsack,
    "Viterbi": viterbi,
    "joint histogram": joint_histogram,
    "nearest centre": nearest_centre,
    "ODE with 50 saves": saved_solutions,
}
