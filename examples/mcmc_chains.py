"""Sample a banana-shaped density with seven NUTS chains."""

import blackjax
import jax
import jax.numpy as jnp
from matplotlib.figure import Figure

import parajax


def log_density(point):
    x, y = point
    return -(x**2) / 2 - 2 * (y - x**2 / 2) ** 2


@parajax.vmap
def chain(key):
    nuts = blackjax.nuts(log_density, step_size=0.2, inverse_mass_matrix=jnp.ones(2))

    def step(state, key):
        state, _ = nuts.step(key, state)
        return state, state.position

    return jax.lax.scan(step, nuts.init(jnp.zeros(2)), jax.random.split(key, 1000))[1]


samples = chain(jax.random.split(jax.random.key(0), 7))  # one key for each chain
assert jnp.allclose(samples.mean((0, 1)), jnp.array([0.0, 0.5]), atol=0.15)

figure = Figure(figsize=(7.5, 3.4), layout="constrained")
left, right = figure.subplots(1, 2)
for points in samples:
    left.plot(*points.T, ".", markersize=2)
    right.plot(jnp.cumsum(points[:, 1]) / jnp.arange(1, len(points) + 1), linewidth=1)
left.set(xlabel="x", ylabel="y", title="Samples, coloured by chain")
right.axhline(0.5, color="black", linestyle="--", linewidth=1)
right.set(xlabel="step", ylabel="mean of y so far", title="The true mean is 0.5")
figure.savefig("mcmc_chains.png", dpi=110)
