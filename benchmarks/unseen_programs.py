"""Four whole programs from other fields. Nothing was tuned on them before their first run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from whole_programs import Whole
from workloads import normal


def savings() -> Whole:
    """A household's value function, by iteration, and a panel that follows its policy."""
    assets, incomes = jnp.linspace(0.0, 20.0, 200), jnp.exp(jnp.linspace(-0.6, 0.6, 7))
    moves = jax.nn.softmax(-((jnp.arange(7.0)[:, None] - jnp.arange(7.0)) ** 2), 1)

    def solve(interest, key):
        def best(future, income, wealth):
            spent = (1 + interest) * wealth + income - assets
            worth = jnp.where(spent > 0, -1 / jnp.maximum(spent, 1e-6), -jnp.inf) + 0.95 * future
            return worth.max(), worth.argmax()

        def improve(_, state):
            over_wealth = jax.vmap(best, (None, None, 0))
            return jax.vmap(over_wealth, (0, 0, None))(moves @ state[0], incomes, assets)

        value, choice = lax.fori_loop(
            0, 200, improve, (jnp.zeros((7, 200)), jnp.zeros((7, 200), int))
        )

        def life(key):
            def year(state, key):
                level, held = state
                return (jax.random.choice(key, 7, p=moves[level]), choice[level, held]), None

            return assets[lax.scan(year, (3, 0), jax.random.split(key, 100))[0][1]]

        return value, jax.vmap(life)(jax.random.split(key, 5000)).mean()

    return Whole(solve, (0.03, jax.random.key(6)), 1e-2)


def seismic() -> Whole:
    """The gradient of a shot's misfit by the speed of sound, on 200 x 300 cells."""
    times = jnp.arange(300) - 40.0
    pulse = (1 - 2 * (times / 12) ** 2) * jnp.exp(-((times / 12) ** 2))

    def laplacian(u):
        p = jnp.pad(u, 2)
        near = p[1:-3, 2:-2] + p[3:-1, 2:-2] + p[2:-2, 1:-3] + p[2:-2, 3:-1]
        far = p[:-4, 2:-2] + p[4:, 2:-2] + p[2:-2, :-4] + p[2:-2, 4:]
        return 4 / 3 * near - far / 12 - 5 * u

    def misfit(speed, recorded):
        @jax.checkpoint
        def step(state, source):
            before, now = state
            after = (2 * now - before + speed**2 * laplacian(now)).at[5, 150].add(source)
            return (now, 0.999 * after), after[5, ::5]

        rest = jnp.zeros_like(speed)
        return jnp.sum((lax.scan(step, (rest, rest), pulse)[1] - recorded) ** 2)

    speed = 0.3 + 0.001 * jnp.arange(200.0)[:, None] + 0.002 * normal(80, 200, 300)
    return Whole(jax.value_and_grad(misfit), (speed, 0.01 * normal(81, 300, 60)), 1e-2)


def render() -> Whole:
    """Sphere tracing of 320 x 240 pixels, with shading, and then a blur."""

    def image(centres, light):
        def distance(p):
            return jnp.minimum(
                -jax.nn.logsumexp(-8 * (jnp.linalg.norm(p - centres, axis=1) - 0.4)) / 8, p[1] + 1.5
            )

        def pixel(x, y):
            ray = jnp.stack([x, y, 1.5]) / jnp.sqrt(x * x + y * y + 2.25)
            eye = jnp.array([0.0, 0.0, -4.0])

            def advance(state):
                gap = distance(eye + state[0] * ray)
                return state[0] + gap, gap, state[2] + 1

            far, _, _ = lax.while_loop(
                lambda s: (s[1] > 1e-3) & (s[0] < 12) & (s[2] < 100), advance, (0.0, 1.0, 0)
            )
            shade = jnp.clip(jax.grad(distance)(eye + far * ray) @ light, 0.1)
            return jnp.where(far < 12, shade * jnp.exp(-far / 10), 0)

        columns, lines = jnp.linspace(-1, 1, 320), jnp.linspace(0.75, -0.75, 240)
        sharp = jax.vmap(jax.vmap(pixel, (0, None)), (None, 0))(columns, lines)
        return jax.scipy.signal.convolve(sharp, jnp.ones((5, 5)) / 25, "same")

    return Whole(image, (0.8 * normal(82, 8, 3), jnp.array([0.5, 0.7, -0.5])), 0.1)


def mixture() -> Whole:
    """Expectation maximization for 8 full Gaussians, on 20,000 points in 4 dimensions."""

    def fit(points, means, rounds=30):
        def update(state, _):
            shares, means, spreads = state
            density = jax.vmap(jax.scipy.stats.multivariate_normal.logpdf, (None, 0, 0))
            scores = jnp.log(shares)[:, None] + density(points, means, spreads)
            weights = jax.nn.softmax(scores, 0)
            totals = weights.sum(1)
            means = weights @ points / totals[:, None]
            gaps = points - means[:, None]
            spreads = jnp.einsum("kn,kni,knj->kij", weights, gaps, gaps) / totals[:, None, None]
            state = totals / len(points), means, spreads + 1e-4 * jnp.eye(4)
            return state, jax.nn.logsumexp(scores, 0).mean()

        start = jnp.full(8, 1 / 8), means, jnp.broadcast_to(jnp.eye(4), (8, 4, 4))
        return lax.scan(update, start, length=rounds)

    centres = 3 * normal(83, 8, 4)
    points = centres[np.arange(20_000) % 8] + normal(84, 20_000, 4)
    args = points, centres + 0.5 * normal(85, 8, 4)
    return Whole(fit, args, 1e-2, short=functools.partial(fit, rounds=3))


UNSEEN = {"savings": savings, "seismic": seismic, "render": render, "mixture": mixture}
