"""Eight workloads on real libraries, each written as its library's manual would."""

import blackjax
import diffrax
import jax
import jax.numpy as jnp
import optimistix as optx
from jax import lax
from workloads import Workload, normal


def stiff_kinetics() -> Workload:
    def robertson(t, y, k):
        slow, fast, mixed = k * y[0], 3e7 * y[1] ** 2, 1e4 * y[1] * y[2]
        return jnp.stack([mixed - slow, slow - fast - mixed, fast])

    def row(k):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(robertson),
            diffrax.Kvaerno5(),
            t0=0.0,
            t1=100.0,
            dt0=0.0002,
            y0=jnp.array([1.0, 0.0, 0.0]),
            args=k,
            stepsize_controller=diffrax.PIDController(rtol=1e-8, atol=1e-8),
        ).ys[0]

    with jax.enable_x64():
        return Workload(row, jnp.linspace(0.02, 0.08, 1001), x64=True)


def peak_fits() -> Workload:
    grid = jnp.linspace(-3.0, 3.0, 50)

    def peak(parameters):
        height, centre, width, baseline = parameters
        return height * jnp.exp(-(((grid - centre) / width) ** 2) / 2) + baseline

    def row(spectrum):
        solver = optx.LevenbergMarquardt(rtol=1e-4, atol=1e-4)
        start = jnp.array([1.0, 0.0, 1.0, 0.0])
        return optx.least_squares(
            lambda p, y: peak(p) - y, solver, start, spectrum, throw=False
        ).value

    truth = jnp.array([1.5, 0.0, 0.8, 0.2]) + 0.15 * normal(20, 4001, 4)
    return Workload(row, jax.vmap(peak)(truth) + 0.03 * normal(21, 4001, 50), tolerance=1e-2)


def eight_schools() -> Workload:
    effects = jnp.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    errors = jnp.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def log_density(z):
        mean, log_spread, offsets = z["mean"], z["log_spread"], z["offsets"]
        spread = jnp.exp(log_spread)
        prior = -((mean / 5) ** 2) / 2 - jnp.log1p((spread / 5) ** 2) - (offsets**2).sum() / 2
        return prior + log_spread - (((effects - mean - spread * offsets) / errors) ** 2).sum() / 2

    def row(key, steps=200):
        nuts = blackjax.nuts(log_density, step_size=0.3, inverse_mass_matrix=jnp.ones(10))

        def step(state, key):
            state, _ = nuts.step(key, state)
            return state, state.position["mean"]

        start = nuts.init({"mean": 0.0, "log_spread": 0.0, "offsets": jnp.zeros(8)})
        return lax.scan(step, start, jax.random.split(key, steps))[1]

    keys = jax.random.split(jax.random.key(3), 256)
    return Workload(row, keys, short_row=lambda key: row(key, steps=2))


def kalman_filter() -> Workload:
    motion = jnp.eye(6) + 0.1 * jnp.eye(6, k=3)
    sensor = jnp.eye(3, 6)
    observations = jnp.cumsum(0.3 * normal(22, 200, 3), 0)

    def row(noise):
        def step(state, y):
            mean, covariance = state
            mean, covariance = motion @ mean, motion @ covariance @ motion.T + 0.01 * jnp.eye(6)
            residual = y - sensor @ mean
            factor = jax.scipy.linalg.cho_factor(
                sensor @ covariance @ sensor.T + noise * jnp.eye(3)
            )
            gain = jax.scipy.linalg.cho_solve(factor, sensor @ covariance).T
            distance = residual @ jax.scipy.linalg.cho_solve(factor, residual)
            state = mean + gain @ residual, covariance - gain @ sensor @ covariance
            return state, -distance / 2 - jnp.log(jnp.diag(factor[0])).sum()

        return lax.scan(step, (jnp.zeros(6), jnp.eye(6)), observations)[1].sum()

    return Workload(row, jnp.geomspace(0.01, 10.0, 2001))


def ode_gradient() -> Workload:
    times = jnp.linspace(0.0, 10.0, 20)
    data = 1.5 + 0.3 * normal(23, 20, 2)

    def lotka_volterra(t, y, p):
        return jnp.stack([p[0] * y[0] - p[1] * y[0] * y[1], p[3] * y[0] * y[1] - p[2] * y[1]])

    def misfit(parameters):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lotka_volterra),
            diffrax.Tsit5(),
            t0=0.0,
            t1=10.0,
            dt0=0.1,
            y0=jnp.ones(2),
            args=parameters,
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-5),
        )
        return jnp.mean((solution.ys - data) ** 2)

    batch = jnp.array([1.5, 1.0, 3.0, 1.0]) * jnp.exp(0.1 * normal(24, 1001, 4))
    return Workload(jax.grad(misfit), batch, tolerance=1e-2)


def tau_leaping() -> Workload:
    def row(key, steps=100):
        rates_key, steps_key = jax.random.split(key)
        birth, death = jax.random.gamma(rates_key, jnp.array([20.0, 5.0])) * jnp.array([5.0, 0.1])

        def step(count, key):
            born, died = jax.random.poisson(key, 0.1 * jnp.stack([birth, death * count]))
            return jnp.maximum(count + born - died, 0), None

        return lax.scan(step, jnp.int32(50), jax.random.split(steps_key, steps))[0]

    keys = jax.random.split(jax.random.key(4), 2001)
    return Workload(row, keys, short_row=lambda key: row(key, steps=2))


def bootstrap() -> Workload:
    values = normal(25, 101)

    def row(key):
        return jnp.median(jax.random.choice(key, values, values.shape))

    return Workload(row, jax.random.split(jax.random.key(5), 20_001))


def training_step() -> Workload:
    sizes = [(64, 128), (128, 128), (128, 1)]
    layers = [(normal(30 + i, m, n) / m**0.5, jnp.zeros(n)) for i, (m, n) in enumerate(sizes)]

    def row(layers, example):  # the last column holds the target
        x = example[:64]
        for weight, bias in layers[:-1]:
            x = jnp.tanh(x @ weight + bias)
        weight, bias = layers[-1]
        return ((x @ weight + bias)[0] - example[64]) ** 2

    return Workload(row, normal(26, 4096, 65), weights=layers)


SOLVERS = {
    "stiff kinetics": stiff_kinetics,
    "peak fits": peak_fits,
    "eight schools": eight_schools,
    "Kalman filter": kalman_filter,
    "ODE gradient": ode_gradient,
    "tau leaping": tau_leaping,
    "bootstrap": bootstrap,
    "training step": training_step,
}
