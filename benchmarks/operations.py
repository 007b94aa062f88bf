"""Transforms, complex matrices and tridiagonal systems, against their best rival."""

import functools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from rivals import pad_and_shard_map
from timing import check_agreement, milliseconds, print_table, race, ratio
from workloads import Workload, normal

import parajax

# With a device on every core, `shard_map` hangs on batched LAPACK in some versions of JAX.
SHARDED_LAPACK_HANGS = (0, 10) <= jax.__version_info__ < (0, 11, 2)


def power_spectra(length: int) -> Workload:
    window = np.hanning(length).astype(np.float32)

    def row(signal):
        return jnp.abs(jnp.fft.rfft((signal - signal.mean()) * window)) ** 2

    return Workload(row, normal(40, 10_000, length))


def quantum_steps() -> Workload:
    def row(parts):
        a = lax.complex(*parts)
        return jnp.abs(jax.scipy.linalg.expm(-0.5j * (a + a.conj().T))[:, 0]) ** 2

    return Workload(row, normal(41, 1000, 2, 8, 8))


def crank_nicolson() -> Workload:
    start = jnp.exp(-(jnp.linspace(-4, 4, 128) ** 2))

    def row(rate):
        side = jnp.full(start.shape, -rate / 2)

        def step(_, u):
            padded = jnp.pad(u, 1)
            explicit = u + rate / 2 * (padded[2:] - 2 * u + padded[:-2])
            return lax.linalg.tridiagonal_solve(side, 1 - 2 * side, side, explicit[:, None])[:, 0]

        return lax.fori_loop(0, 100, step, start)

    return Workload(row, jnp.linspace(0.1, 2.0, 1000))


# Each with whether XLA calls LAPACK for it.
WORKLOADS = {
    "10,000 FFTs of 64 points": (functools.partial(power_spectra, 64), False),
    "10,000 FFTs of 1,000 points": (functools.partial(power_spectra, 1000), False),
    "1,000 complex expm of 8 x 8": (quantum_steps, True),
    "1,000 Crank-Nicolson solves": (crank_nicolson, True),
}


def main():
    table = []
    for name, (make, lapack) in WORKLOADS.items():
        row, batch, *_ = make()
        rivals = {"jit(vmap)": jax.jit(jax.vmap(row))}
        for size in (32, 256):
            rivals[f"lax.map {size}"] = jax.jit(functools.partial(lax.map, row, batch_size=size))
        if not (lapack and SHARDED_LAPACK_HANGS):
            rivals["shard_map"] = pad_and_shard_map(jax.vmap(row))
        funcs = {"parajax": parajax.vmap(row), **rivals}
        expected = rivals["jit(vmap)"](batch)
        for contender, func in funcs.items():
            check_agreement(f"{contender} on {name}", func(batch), expected, 1e-3)
        times = race({k: functools.partial(func, batch) for k, func in funcs.items()}, budget=2)
        best = min(rivals, key=lambda k, times=times: statistics.median(times[k]))
        engine, gain = funcs["parajax"].plan(batch).engine, ratio(times, best, "parajax")
        ours, theirs = (milliseconds(times[k]) for k in ("parajax", best))
        table.append([name, engine, ours, best, theirs, gain])
    print_table(["Job", "Engine", "ms", "Best rival", "ms", "Speed-up"], table)
    print(f"Geometric mean: {statistics.geometric_mean(x[-1] for x in table):.2f}")
