"""Solve 1,001 Van der Pol oscillators with `jax.vmap`, and again with `@parallelize` on top."""

import statistics
import timeit

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

from parajax import parallelize, use_cpu_devices

use_cpu_devices()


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


@parallelize
@jax.vmap
def sweep(mu):
    return solve(mu)


def median_seconds(func):
    return statistics.median(
        timeit.repeat(lambda: func(mus).block_until_ready(), number=1, repeat=11)
    )


mus = jnp.geomspace(0.1, 100.0, 1001)
plain = jax.jit(jax.vmap(solve))

result, expected = sweep(mus), plain(mus)
# An adaptive solver turns a difference in rounding into other steps.
np.testing.assert_allclose(result, expected, rtol=1e-2, atol=1e-2)
print(
    f"{len(mus)} solves match jax.vmap (largest difference {abs(result - expected).max():.1e}).\n"
)
print(sweep.plan(mus))

slow, fast = median_seconds(plain), median_seconds(sweep)
print(f"\njit(vmap):   {slow * 1e3:6.1f} ms\nparallelize: {fast * 1e3:6.1f} ms")
print(f"speed-up:    {slow / fast:6.1f}x")
