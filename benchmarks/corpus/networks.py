"""Networks whose weights all rows share, from narrow ones on many rows to wide ones on few."""

from functools import partial

import jax.numpy as jnp
from jax import lax
from workloads import normal

from .program import Program, gradient_of_mean, mapped


def _weights(width: int):
    return [normal(160 + i, width, width) / width**0.5 for i in range(3)]


def _layers(weights, x):
    for matrix in weights:
        x = jnp.tanh(x @ matrix)
    return (x**2).sum()


def _recurrence(weights, series):
    def step(state, x):
        return jnp.tanh(state @ weights[0] + x * weights[1][0]), None

    return (lax.scan(step, weights[2][0], series)[0] ** 2).sum()


def layers(rows: int, width: int) -> Program:
    return mapped(_layers, _weights(width), normal(163, rows, width), in_axes=(None, 0))


def layers_gradient(rows: int, width: int) -> Program:
    return gradient_of_mean(_layers, _weights(width), normal(163, rows, width))


def recurrence_gradient(rows: int, width: int) -> Program:
    return gradient_of_mean(_recurrence, _weights(width), normal(164, rows, 40))


PROGRAMS = {
    "layers of 512, 32 rows": partial(layers, 32, 512),
    "layers of 128": partial(layers, 2000, 128),
    "gradient of layers of 16": partial(layers_gradient, 20_000, 16),
    "gradient of layers of 512, 32 rows": partial(layers_gradient, 32, 512),
    "gradient of layers of 1,024, 8 rows": partial(layers_gradient, 8, 1024),
    "gradient of a recurrence of 8": partial(recurrence_gradient, 2000, 8),
    "gradient of a recurrence of 32": partial(recurrence_gradient, 256, 32),
    "gradient of a recurrence of 128": partial(recurrence_gradient, 64, 128),
}
