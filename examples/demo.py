"""Solve 1,001 Van der Pol oscillators with `jax.vmap`, and with `parajax.vmap` on each engine."""

import statistics
import timeit

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import parajax

parajax.use_cpu_devices()


def field(t, y, mu):
    position, velocity = y
    return jnp.stack([velocity, mu * (1 - position**2) * velocity - position])


def solve(mu):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Tsit5(),
        t0=0.0,
        t1=20.0,
        dt0=None,
        y0=jnp.array([2.0, 0.0]),
        args=mu,
        stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-5),
    )
    return solution.ys[0]


def median_seconds(func):
    return statistics.median(
        timeit.repeat(lambda: func(mus).block_until_ready(), number=1, repeat=11)
    )


mus = jnp.geomspace(0.1, 100.0, 1001)
ways = {
    "jit(vmap)": jax.jit(jax.vmap(solve)),
    "XLA in chunks": parajax.vmap(solve, engine="xla"),
    "SIMD engine": parajax.vmap(solve),
}
print(ways["SIMD engine"].plan(mus), end="\n\n")
assert ways["SIMD engine"].plan(mus).engine == "simd"

expected = ways["jit(vmap)"](mus)
for func in ways.values():
    # An adaptive solver turns a difference in rounding into other steps.
    np.testing.assert_allclose(func(mus), expected, rtol=1e-2, atol=1e-2)
print(f"All {len(mus):,} solves match jax.vmap.\n")

times = {name: median_seconds(func) for name, func in ways.items()}
for name, seconds in times.items():
    print(f"{name:14}{seconds * 1e3:7.1f} ms   speed-up {times['jit(vmap)'] / seconds:5.1f}x")
