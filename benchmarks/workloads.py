"""The eight main workloads, and two that measure the overhead of a call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class Workload(NamedTuple):
    """A function of one row, and the batch to map it over."""

    row: Callable[..., Any]
    batch: jax.Array
    # Adaptive solvers and chaotic maps amplify rounding, which varies with the chunk size.
    tolerance: float = 1e-3
    x64: bool = False
    # Where rounding changes all rows in the end: the same program, ended before it has. That must
    # agree in every row, and the full run in its distribution.
    short_row: Callable[..., Any] | None = None
    # Where it changes a few: whether a row keeps clear of each threshold that it is tested against.
    is_clear: Callable[..., Any] | None = None
    # If given, `row` takes them first, and what is timed is the gradient of its mean.
    weights: Any = None

    def checked_rows(self) -> np.ndarray | None:
        """Flags for the rows whose results rounding cannot decide, or `None` for all."""
        return np.asarray(jax.jit(jax.vmap(self.is_clear))(self.batch)) if self.is_clear else None


def normal(seed: int, *shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), float)


def first_rows(batch: Any, rows: int) -> Any:
    return jax.tree.map(lambda x: x[:rows], batch)


def fixed_loop() -> Workload:
    def row(x):
        return lax.fori_loop(0, 1000, lambda _, x: jnp.sin(x) + jnp.cos(x) + jnp.sqrt(x), x)

    return Workload(row, jnp.arange(10_001, dtype=jnp.float32))


def lorenz() -> Workload:
    def row(rho):
        def field(u):
            x, y, z = u
            return jnp.stack([10 * (y - x), x * (rho - z) - y, x * y - 8 / 3 * z])

        def step(u, _):
            h = 0.002
            k1 = field(u)
            k2 = field(u + h / 2 * k1)
            k3 = field(u + h / 2 * k2)
            k4 = field(u + h * k3)
            return u + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4), None

        return lax.scan(step, jnp.array([1.0, 0.0, 0.0]), length=100)[0]

    return Workload(row, jnp.linspace(0.0, 21.0, 100_003))


def metropolis() -> Workload:
    def step(x, key):
        move, accept = jax.random.split(key)
        y = x + 0.5 * jax.random.normal(move, x.shape)
        gain = (jnp.sum(x**2) - jnp.sum(y**2)) / 2
        level = jnp.log(jax.random.uniform(accept))
        return jnp.where(level < gain, y, x), level - gain

    def row(key):
        keys = jax.random.split(key, 500)
        return lax.scan(lambda x, key: (step(x, key)[0], None), jnp.zeros(16), keys)[0]

    def is_clear(key):
        margins = lax.scan(step, jnp.zeros(16), jax.random.split(key, 500))[1]
        return jnp.abs(margins).min() > 3e-5

    return Workload(row, jax.random.split(jax.random.key(0), 501), is_clear=is_clear)


def kernel_density() -> Workload:
    points = normal(1, 4096, 8)

    def row(x):
        return jax.nn.logsumexp(-jnp.sum((x - points) ** 2, axis=1) / 2)

    return Workload(row, normal(2, 10_001, 8))


def mandelbrot() -> Workload:
    def row(c):
        def inside(state):
            x, y, steps = state
            return (x * x + y * y <= 4) & (steps < 1000)

        def step(state):
            x, y, steps = state
            return x * x - y * y + c[0], 2 * x * y + c[1], steps + 1

        return lax.while_loop(inside, step, (0.0, 0.0, 0))[2]

    def is_clear(c):
        """Carries a bound on how far another rounding can be from `z`."""
        point, eps = lax.complex(*c), jnp.finfo(c.dtype).eps

        def inside(state):
            z, error, steps = state
            return (abs(z) + error < 2) & (steps < 1000)

        def step(state):
            z, error, steps = state
            rounding = 4 * eps * (abs(z) ** 2 + abs(point))
            return z * z + point, (2 * abs(z) + error) * error + rounding, steps + 1

        z, error, steps = lax.while_loop(inside, step, (0 * point, 0 * c[0], 0))
        return (steps == 1000) | (abs(z) - error > 2)

    grid = np.meshgrid(np.linspace(-2, 0.6, 501), np.linspace(0, 1.3, 401), indexing="ij")
    points = jnp.asarray(np.stack(grid, -1).reshape(-1, 2), jnp.float32)
    return Workload(row, points, is_clear=is_clear)


def van_der_pol() -> Workload:
    def field(t, y, mu):
        return jnp.stack([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])

    def row(mu):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            diffrax.Tsit5(),
            t0=0.0,
            t1=20.0,
            dt0=None,
            y0=jnp.array([2.0, 0.0]),
            args=mu,
            stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-5),
        ).ys[0]

    return Workload(row, jnp.geomspace(0.1, 100.0, 1001), tolerance=1e-2)


def gradient_norms() -> Workload:
    sizes = [(64, 128), (128, 128), (128, 1)]
    layers = [(normal(i, m, n) / m**0.5, jnp.zeros(n)) for i, (m, n) in enumerate(sizes)]

    def network(layers, x):
        for weight, bias in layers[:-1]:
            x = jnp.tanh(x @ weight + bias)
        weight, bias = layers[-1]
        return (x @ weight + bias)[0]

    def row(x):
        gradient = jax.grad(network)(layers, x)
        return jnp.sqrt(sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(gradient)))

    return Workload(row, normal(3, 10_001, 64))


def heavy_tail() -> Workload:
    matrix = normal(4, 32, 32) * 0.8 / 32**0.5
    steps = np.minimum(8 * np.random.default_rng(5).pareto(1.1, 20_001) + 1, 3000)

    def row(item):  # the last column holds the number of steps
        count = item[32].astype(jnp.int32)
        return lax.fori_loop(0, count, lambda _, x: jnp.tanh(matrix @ x + 0.1), item[:32])

    return Workload(row, jnp.column_stack([normal(6, 20_001, 32), steps.astype(np.float32)]))


def square(rows: int) -> Workload:
    return Workload(lambda x: x**2, jnp.linspace(0.0, 1.0, rows))


MAIN = {
    "fixed loop": fixed_loop,
    "Lorenz": lorenz,
    "Metropolis": metropolis,
    "kernel density": kernel_density,
    "Mandelbrot": mandelbrot,
    "Van der Pol": van_der_pol,
    "gradient norms": gradient_norms,
    "heavy tail": heavy_tail,
}
OVERHEAD = {
    "x**2, 12,345 rows": lambda: square(12_345),
    "x**2, 20,000,001 rows": lambda: square(20_000_001),
}
