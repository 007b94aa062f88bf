"""Eight workloads with 1, 4 and 12 rows, each row a long run of its own."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from workloads import normal


class Long(NamedTuple):
    """`row(steps)` is the function of one row, and `batch` has 12 rows."""

    row: Callable[[int], Callable[[Any], Any]]
    batch: Any
    steps: int
    checked: int  # steps, few enough that rounding has not yet changed the result
    shared: Any = None  # what the version in C needs besides the batch


def with_steps(row):
    return lambda steps: functools.partial(row, steps)


def keys():
    return jax.random.split(jax.random.key(0), 12)


def chains() -> Long:
    """NUTS on a logistic regression with 1,000 points and 20 weights."""
    import blackjax

    x = normal(40, 1000, 20)
    y = (x @ normal(41, 20) / 2 + normal(42, 1000) > 0).astype(float)

    def log_density(w):
        logits = x @ w
        return jnp.sum(y * logits - jax.nn.softplus(logits)) - w @ w / 2

    def row(steps, key):
        nuts = blackjax.nuts(log_density, step_size=0.05, inverse_mass_matrix=jnp.ones(20))

        def step(state, key):
            state, _ = nuts.step(key, state)
            return state, state.position

        return lax.scan(step, nuts.init(jnp.zeros(20)), jax.random.split(key, steps))[1]

    return Long(with_steps(row), keys(), 500, 3)


def hierarchy() -> Long:
    """NumPyro's NUTS on a model with 100 groups, as `MCMC` hands it to its `chain_method`."""
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import MCMC, NUTS

    group = jnp.arange(1000) % 100
    y = normal(43, 100)[group] + normal(44, 1000)

    def model():
        mean = numpyro.sample("mean", dist.Normal(0, 5))
        spread = numpyro.sample("spread", dist.HalfNormal(2))
        noise = numpyro.sample("noise", dist.HalfNormal(2))
        with numpyro.plate("groups", 100):
            offsets = numpyro.sample("offsets", dist.Normal(0, 1))
        numpyro.sample("y", dist.Normal((mean + spread * offsets)[group], noise), obs=y)

    class Handed(Exception):
        pass

    def chain_method(chain):
        def stop(starts):
            raise Handed(chain, starts)

        return stop

    @functools.cache
    def handed(steps):
        lengths = {"num_warmup": steps // 2, "num_samples": steps - steps // 2}
        mcmc = MCMC(
            NUTS(model), num_chains=12, chain_method=chain_method, progress_bar=False, **lengths
        )
        try:
            mcmc.run(jax.random.key(0))
        except Handed as found:
            return found.args

    def row(steps, start):
        return handed(steps)[0](start)[0]["z"]["mean"]

    handed(2)
    return Long(with_steps(row), handed(400)[1], 400, 2)


def recurrent_net() -> Long:
    """A GRU with 32 units and 8 inputs."""
    w, u, b = normal(45, 96, 8) / 3, normal(46, 96, 32) / 6, normal(47, 96) / 10

    def row(steps, inputs):
        def step(h, x):
            new, old = jnp.split(w @ x + b, 3), jnp.split(u @ h, 3)
            reset, keep = jax.nn.sigmoid(new[0] + old[0]), jax.nn.sigmoid(new[1] + old[1])
            return keep * h + (1 - keep) * jnp.tanh(new[2] + reset * old[2]), None

        return lax.scan(step, jnp.zeros(32), inputs[:steps])[0]

    columns = jnp.concatenate([w.T, u.T, b[None]])
    return Long(with_steps(row), normal(48, 12, 20_000, 8), 20_000, 20_000, columns)


def burgers() -> Long:
    """A periodic grid of 512 points, for each viscosity."""
    start = jnp.sin(jnp.arange(512) * (2 * jnp.pi / 512))

    def row(steps, viscosity):
        def step(_, u):
            left, right = jnp.roll(u, 1), jnp.roll(u, -1)
            return u - 0.05 * u * (right - left) + viscosity * (left + right - 2 * u)

        return lax.fori_loop(0, steps, step, start)

    return Long(with_steps(row), jnp.linspace(0.1, 0.3, 12), 10_000, 10_000, start)


def plate() -> Long:
    """A five-point stencil on 96 x 96 points whose edges are fixed, for each conductivity."""
    start = normal(49, 96, 96)

    def row(steps, conductivity):
        def step(_, u):
            inner = u[1:-1, 1:-1]
            around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
            return u.at[1:-1, 1:-1].set(inner + conductivity * (around - 4 * inner))

        return lax.fori_loop(0, steps, step, start)

    return Long(with_steps(row), jnp.linspace(0.05, 0.2, 12), 2000, 2000, start)


def _acceleration(x, masses):
    apart = x[None] - x[:, None]
    square = jnp.sum(apart**2, -1) + 0.01
    return jnp.sum(apart * (masses / (square * jnp.sqrt(square)))[..., None], 1)


def _leapfrog(x, v, masses, h):
    x = x + h / 2 * v
    v = v + h * _acceleration(x, masses)
    return x + h / 2 * v, v


def cluster() -> Long:
    """Leapfrog steps of 64 bodies."""
    masses = jnp.linspace(0.01, 0.02, 64)

    def row(steps, x):
        return lax.fori_loop(0, steps, lambda _, s: _leapfrog(*s, masses, 0.001), (x, 0 * x))[0]

    return Long(with_steps(row), normal(50, 12, 64, 3), 5000, 200, masses)


def planets() -> Long:
    """The gradient of a misfit, by the masses of 4 bodies."""
    radii = jnp.array([0.0, 1.0, 1.6, 2.5])
    x = jnp.stack([radii, 0 * radii, 0.02 * radii], 1)
    v = jnp.stack([0 * radii, jnp.where(radii > 0, radii**-0.5, 0), 0 * radii], 1)
    seen = 1e-3 * normal(51, 5000)

    def row(steps, masses):
        def misfit(masses):
            def step(state, y):
                x, v = _leapfrog(*state, masses, 0.01)
                return (x, v), (v[0, 0] - y) ** 2

            return lax.scan(step, (x, v), seen[:steps])[1].sum()

        return jax.grad(misfit)(masses)

    batch = jnp.array([1.0, 1e-3, 2e-3, 1e-3]) * jnp.exp(0.05 * normal(52, 12, 4))
    return Long(with_steps(row), batch, 5000, 300)


def smoother() -> Long:
    """A Kalman filter and smoother with 24 states and 8 sensors, for each level of noise."""
    motion = 0.9 * jnp.eye(24) + 0.02 * normal(53, 24, 24)
    sensor, observations = normal(54, 8, 24) / 5, normal(55, 2000, 8)

    def solve(matrix, right):
        return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(matrix), right)

    def predict(mean, covariance):
        return motion @ mean, motion @ covariance @ motion.T + 0.1 * jnp.eye(24)

    def row(steps, noise):
        def forward(state, y):
            mean, covariance = predict(*state)
            seen = sensor @ covariance
            gain = solve(seen @ sensor.T + noise * jnp.eye(8), seen).T
            covariance = covariance - gain @ seen
            state = mean + gain @ (y - sensor @ mean), (covariance + covariance.T) / 2
            return state, state

        def backward(later, now):
            mean, covariance = predict(*now)
            gain = solve(covariance, motion @ now[1]).T
            state = (
                now[0] + gain @ (later[0] - mean),
                now[1] + gain @ (later[1] - covariance) @ gain.T,
            )
            return state, (state[0], jnp.diag(state[1]))

        last, filtered = lax.scan(forward, (jnp.zeros(24), jnp.eye(24)), observations[:steps])
        return lax.scan(backward, last, jax.tree.map(lambda x: x[:-1], filtered), reverse=True)[1]

    return Long(with_steps(row), jnp.geomspace(0.1, 2.0, 12), 2000, 2000)


FEW_ROWS = {
    "chains": chains,
    "hierarchy": hierarchy,
    "recurrent net": recurrent_net,
    "Burgers": burgers,
    "plate": plate,
    "cluster": cluster,
    "planets": planets,
    "smoother": smoother,
}
