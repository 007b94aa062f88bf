"""Gradients of maps and in maps, and maps inside a program's own `jit` and `scan`."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from workloads import normal

from .program import Program, gradient_of_mean, in_float64, mapped, under_jit


def image_gradients() -> Program:
    """The gradient for each image, of a network with two convolutions."""
    weights = normal(140, 8, 1, 3, 3) / 3, normal(141, 16, 8, 3, 3) / 8, normal(142, 16)

    def loss(weights, image):
        x = image[None, None]
        for kernel in weights[:2]:
            x = jnp.tanh(lax.conv(x, kernel, (1, 1), "SAME"))
        return jax.nn.softplus(x.mean((0, 2, 3)) @ weights[2])

    return mapped(jax.grad(loss), weights, normal(143, 96, 28, 28), in_axes=(None, 0))


def logistic_gradient() -> Program:
    def row(weights, example):
        return jax.nn.softplus(-jnp.sign(example[0]) * (example[1:] @ weights))

    return gradient_of_mean(row, normal(144, 30) / 5, normal(145, 200_000, 31))


def pendulum_gradient() -> Program:
    """Through 200 steps of each of 500 pendulums, by their shared stiffness and friction."""

    def row(constants, angle):
        def step(state, _):
            angle, speed = state
            speed -= 0.02 * (constants[0] * jnp.sin(angle) + constants[1] * speed)
            return (angle + 0.02 * speed, speed), angle**2

        return lax.scan(step, (angle, 0 * angle), length=200)[1].mean()

    return gradient_of_mean(row, jnp.array([2.0, 0.1]), jnp.linspace(0.1, 2.0, 500))


def hessians() -> Program:
    def rosenbrock(x):
        return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    return mapped(jax.hessian(rosenbrock), normal(146, 30_000, 10))


def walkers() -> Program:
    """Sixteen walkers take Langevin steps, and only the force on each is mapped."""

    def log_density(x):
        return -jnp.sum(x**2 / 2 + jnp.log1p(x**2))

    def outer(forces, start, kicks):
        return lax.scan(lambda x, kick: (x + 0.02 * forces(x) + 0.2 * kick, None), start, kicks)[0]

    return under_jit(outer, jax.grad(log_density), normal(147, 16, 5), normal(148, 30_000, 16, 5))


def particles(count: int, steps: int) -> Program:
    """Importance sampling of a volatility that drifts. Each step maps over the particles."""

    def move(key, level, seen):
        level = 0.95 * level + 0.2 * jax.random.normal(key)
        return level, -(level + seen**2 * jnp.exp(-level)) / 2

    def outer(move_all, key, series):
        def step(levels, given):
            levels, weights = move_all(jax.random.split(given[0], count), levels, given[1])
            return levels, jax.nn.logsumexp(weights)

        return lax.scan(step, jnp.zeros(count), (jax.random.split(key, steps), series))

    return under_jit(outer, move, jax.random.key(13), normal(149, steps), in_axes=(0, 0, None))


def evolution() -> Program:
    """An evolution strategy, in which each generation maps a rollout over 64 controllers."""

    def cost(gains):
        def step(state, _):
            push = jnp.tanh(gains @ state)
            return state + 0.05 * jnp.stack([state[1], push - jnp.sin(state[0])]), state @ state

        return lax.scan(step, jnp.array([1.0, 0.0]), length=300)[1].mean()

    def outer(costs, start, trials):
        def generation(gains, trial):
            found = costs(gains + 0.1 * trial)
            return gains - (found - found.mean()) @ trial / len(trial), found.mean()

        return lax.scan(generation, start, trials)

    return under_jit(outer, cost, jnp.zeros(2), normal(150, 20, 64, 2))


def mixture_weights() -> Program:
    """A cheap map between two other steps, into which XLA can fuse it."""
    centres = normal(151, 6, 2)

    def outer(shares, points):
        return shares(points - points.mean(0)).mean(0)

    return under_jit(
        outer, lambda x: jax.nn.softmax(-jnp.sum((x - centres) ** 2, 1)), normal(152, 200_000, 2)
    )


PROGRAMS = {
    "image gradients": image_gradients,
    "logistic gradient": logistic_gradient,
    "pendulum gradient, float64": partial(in_float64, pendulum_gradient),
    "Hessians": hessians,
    "scan of 16 walkers": walkers,
    "scan of 256 particles": partial(particles, 256, 500),
    "scan of 4,096 particles": partial(particles, 4096, 100),
    "scan of rollouts": evolution,
    "mixture under jit": mixture_weights,
}
