"""Fit a decay to each of many noisy curves on a shared grid."""

import jax
import jax.numpy as jnp
import optimistix as optx
from matplotlib.figure import Figure

import parajax


def decay(parameters, times):
    height, rate = parameters
    return height * jnp.exp(-rate * times)


def fit(curve, times):
    solver = optx.LevenbergMarquardt(rtol=1e-3, atol=1e-3)
    return optx.least_squares(lambda p, _: decay(p, times) - curve, solver, jnp.ones(2)).value


times = jnp.linspace(0.0, 3.0, 40)
truth = jax.random.uniform(jax.random.key(0), (2000, 2), minval=0.5, maxval=2.0)
curves = jax.vmap(decay, (0, None))(truth, times)
curves += 0.04 * jax.random.normal(jax.random.key(1), curves.shape)

fitted = parajax.vmap(fit, in_axes=(0, None))(curves, times)
assert jnp.abs(fitted - truth).mean() < 0.05

figure = Figure(figsize=(7.5, 3.4), layout="constrained")
left, right = figure.subplots(1, 2)
for i in range(4):
    left.plot(times, curves[i], ".", color=f"C{i}")
    left.plot(times, decay(fitted[i], times), color=f"C{i}")
left.set(xlabel="time", ylabel="signal", title="Four of the curves")
right.plot(truth[:, 1], fitted[:, 1], ".", markersize=2)
right.set(xlabel="true rate", ylabel="fitted rate", title=f"All {len(curves):,} fits")
figure.savefig("curve_fits.png", dpi=110)
