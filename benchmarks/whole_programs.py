"""Whole programs in plain JAX, with `jax.vmap` wherever they map."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from workloads import normal


class Whole(NamedTuple):
    """A function and its arguments."""

    func: Callable[..., Any]
    args: tuple[Any, ...]
    tolerance: float = 1e-3
    # Where rounding changes all that follows: the same program, ended before it has.
    short: Callable[..., Any] | None = None


def _rk4(field, u, h):
    k1 = field(u)
    k2 = field(u + h / 2 * k1)
    k3 = field(u + h / 2 * k2)
    k4 = field(u + h * k3)
    return u + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def _advance_lorenz(parameters, u):
    sigma, rho, beta = parameters

    def field(u):
        x, y, z = u
        return jnp.stack([sigma * (y - x), x * (rho - z) - y, x * y - beta * z])

    return lax.fori_loop(0, 5, lambda _, u: _rk4(field, u, 0.01), u)


def _filter(parameters, observations, key, particles=8192):
    def step(cloud, inputs):
        observation, key = inputs
        noise_key, offset_key = jax.random.split(key)

        def move(u, key):
            u = _advance_lorenz(parameters, u) + 0.3 * jax.random.normal(key, (3,))
            return u, -jnp.sum((u - observation) ** 2) / 2

        cloud, scores = jax.vmap(move)(cloud, jax.random.split(noise_key, particles))
        total = jax.nn.logsumexp(scores)
        marks = (jnp.arange(particles) + jax.random.uniform(offset_key)) / particles
        chosen = jnp.searchsorted(jnp.cumsum(jnp.exp(scores - total)), marks)
        return cloud[chosen], total - jnp.log(particles)

    start, key = jax.random.split(key)
    cloud = observations[0] + jax.random.normal(start, (particles, 3))
    return lax.scan(step, cloud, (observations[1:], jax.random.split(key, len(observations) - 1)))[
        1
    ].sum()


def particle_filter(transform=lambda func: func) -> Whole:
    parameters = jnp.array([10.0, 28.0, 8 / 3])
    path = lax.scan(
        lambda u, _: (_advance_lorenz(parameters, u), u), jnp.array([1.0, 1.0, 20.0]), length=101
    )[1]
    args = parameters, path + normal(40, 101, 3), jax.random.key(0)
    func = transform(_filter)
    return Whole(func, args, 1e-2, short=lambda p, ys, key: func(p, ys[:3], key))


def walkers() -> Whole:
    times = jnp.linspace(0.0, 5.0, 100)
    data = 2 * jnp.exp(-0.4 * times) * jnp.cos(3 * times + 0.5) + 0.1 * normal(41, 100)

    def log_density(p):
        size, damping, frequency, phase = p
        model = size * jnp.exp(-damping * times) * jnp.cos(frequency * times + phase)
        return -jnp.sum(((model - data) / 0.1) ** 2) / 2 - jnp.sum(p**2) / 200

    def stretch(key, walker, score, others):
        pick, draw, accept = jax.random.split(key, 3)
        other = others[jax.random.randint(pick, (), 0, len(others))]
        z = (jax.random.uniform(draw) + 1) ** 2 / 2
        proposal = other + z * (walker - other)
        new = log_density(proposal)
        taken = jnp.log(jax.random.uniform(accept)) < 3 * jnp.log(z) + new - score
        return jnp.where(taken, proposal, walker), jnp.where(taken, new, score)

    def sample(start, key, steps=2000):
        def step(state, key):
            (a, b), (score_a, score_b) = state
            keys = jax.random.split(key, (2, 32))
            a, score_a = jax.vmap(stretch, (0, 0, 0, None))(keys[0], a, score_a, b)
            b, score_b = jax.vmap(stretch, (0, 0, 0, None))(keys[1], b, score_b, a)
            return ((a, b), (score_a, score_b)), jnp.concatenate([a, b])

        scores = jax.vmap(log_density)(start)
        state = (start[:32], start[32:]), (scores[:32], scores[32:])
        return lax.scan(step, state, jax.random.split(key, steps))[1]

    start = jnp.array([2.0, 0.4, 3.0, 0.5]) + 0.01 * normal(42, 64, 4)
    return Whole(sample, (start, jax.random.key(1)), short=functools.partial(sample, steps=3))


def _logistic_data(rows, features):
    x = normal(43, rows, features)
    chance = jax.nn.sigmoid(x @ normal(44, features))
    return x, jnp.asarray(np.random.default_rng(45).random(rows) < chance, float)


def tempering() -> Whole:
    import blackjax
    from blackjax.smc import extend_params, resampling

    x, y = _logistic_data(100, 5)

    def likelihood(w):
        logits = x @ w
        return jnp.sum(y * logits - jax.nn.softplus(logits))

    def anneal(particles, key, stages=20):
        settings = {"step_size": 0.1, "inverse_mass_matrix": jnp.ones(5)}
        smc = blackjax.tempered_smc(
            lambda w: -jnp.sum(w**2) / 2,
            likelihood,
            blackjax.hmc.build_kernel(),
            blackjax.hmc.init,
            extend_params(settings | {"num_integration_steps": 5}),
            resampling.systematic,
            num_mcmc_steps=2,
        )

        def stage(state, inputs):
            state, info = smc.step(inputs[0], state, inputs[1])
            return state, info.log_likelihood_increment

        schedule = jnp.linspace(0.05, 1, 20)[:stages] ** 2
        state, evidence = lax.scan(
            stage, smc.init(particles), (jax.random.split(key, stages), schedule)
        )
        return state.particles.std(0), evidence

    args = normal(46, 1000, 5), jax.random.key(2)
    return Whole(anneal, args, 1e-2, short=functools.partial(anneal, stages=2))


def variational() -> Whole:
    import numpyro
    from numpyro import distributions
    from numpyro.infer import SVI, Trace_ELBO, autoguide

    x, y = _logistic_data(500, 10)

    def model(x, y):
        scale = numpyro.sample("scale", distributions.HalfNormal(1.0))
        w = numpyro.sample("w", distributions.Normal(0.0, scale).expand([10]).to_event())
        bias = numpyro.sample("bias", distributions.Normal())
        with numpyro.plate("rows", len(x)):
            numpyro.sample("y", distributions.Bernoulli(logits=x @ w + bias), obs=y)

    svi = SVI(model, autoguide.AutoNormal(model), numpyro.optim.Adam(0.01), Trace_ELBO())

    def fit(state, x, y):
        state, losses = lax.scan(lambda state, _: svi.update(state, x, y), state, length=2000)
        return svi.get_params(state), losses

    return Whole(fit, (svi.init(jax.random.key(3), x, y), x, y), 1e-2)


def _cart_pole(state, action, key):
    _, speed, angle, spin = state
    force = (jnp.where(action == 1, 10.0, -10.0) + 0.05 * spin**2 * jnp.sin(angle)) / 1.1
    turn = (9.8 * jnp.sin(angle) - jnp.cos(angle) * force) / (
        0.5 * (4 / 3 - 0.1 * jnp.cos(angle) ** 2 / 1.1)
    )
    state += 0.02 * jnp.stack([speed, force - 0.05 * turn * jnp.cos(angle) / 1.1, spin, turn])
    done = (abs(state[0]) > 2.4) | (abs(state[2]) > 0.21)
    return jnp.where(done, jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05), state), done


def policy() -> Whole:
    import optax

    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(2.5e-4))

    def network(layers, x):
        for weight, bias in layers[:-1]:
            x = jnp.tanh(x @ weight + bias)
        return x @ layers[-1][0] + layers[-1][1]

    def judge(weights, x):
        return jax.nn.log_softmax(network(weights[0], x)), network(weights[1], x)[..., 0]

    def rollout(weights, states, key):
        def step(states, key):
            act, reset = jax.random.split(key)
            logits, values = judge(weights, states)
            actions = jax.random.categorical(act, logits)
            new, done = jax.vmap(_cart_pole)(states, actions, jax.random.split(reset, 16))
            taken = jnp.take_along_axis(logits, actions[:, None], 1)[:, 0]
            return new, (states, actions, taken, values, done)

        states, (*seen, values, done) = lax.scan(step, states, jax.random.split(key, 128))

        def look_back(carry, inputs):
            (gain, following), (value, done) = carry, inputs
            gain = 1 + 0.99 * ~done * (following + 0.95 * gain) - value
            return (gain, value), gain

        last = jnp.zeros(16), judge(weights, states)[1]
        gains = lax.scan(look_back, last, (values, done), reverse=True)[1]
        batch = *seen, gains, gains + values
        return states, jax.tree.map(lambda x: x.reshape(2048, *x.shape[2:]), batch)

    def loss(weights, states, actions, taken, gains, targets):
        logits, values = judge(weights, states)
        ratio = jnp.exp(jnp.take_along_axis(logits, actions[:, None], 1)[:, 0] - taken)
        gains = (gains - gains.mean()) / (gains.std() + 1e-8)
        surrogate = jnp.minimum(ratio * gains, ratio.clip(0.8, 1.2) * gains).mean()
        entropy = -(jnp.exp(logits) * logits).sum(1).mean()
        return 0.25 * ((values - targets) ** 2).mean() - surrogate - 0.01 * entropy

    def train(weights, states, key, updates=10):
        def descend(learner, batch):
            value, gradient = jax.value_and_grad(loss)(learner[0], *batch)
            change, moments = optimizer.update(gradient, learner[1])
            return (optax.apply_updates(learner[0], change), moments), value

        def update(carry, key):
            (learner, states), (play, shuffle) = carry, jax.random.split(key)
            states, batch = rollout(learner[0], states, play)

            def epoch(learner, key):
                order = jax.random.permutation(key, 2048).reshape(4, 512)
                return lax.scan(descend, learner, jax.tree.map(lambda x: x[order], batch))

            learner, losses = lax.scan(epoch, learner, jax.random.split(shuffle, 4))
            return (learner, states), losses.mean()

        start = (weights, optimizer.init(weights)), states
        ((weights, _), _), losses = lax.scan(update, start, jax.random.split(key, updates))
        return weights, losses

    weights = [
        [(normal(50 + i + k, m, n) / m**0.5, jnp.zeros(n)) for i, (m, n) in enumerate(sizes)]
        for k, sizes in ((0, [(4, 64), (64, 64), (64, 2)]), (3, [(4, 64), (64, 64), (64, 1)]))
    ]
    args = weights, 0.02 * normal(56, 16, 4), jax.random.key(4)
    return Whole(train, args, 2e-2, short=functools.partial(train, updates=1))


DIRECTIONS = np.array(
    [[0, 0], [1, 0], [0, 1], [-1, 0], [0, -1], [1, 1], [-1, 1], [-1, -1], [1, -1]]
)


def fluid() -> Whole:
    """D2Q9, periodic, with a cylinder from which the populations bounce back."""
    weights = np.array([4 / 9, *[1 / 9] * 4, *[1 / 36] * 4], "f4")
    opposite, velocities = np.array([0, 3, 4, 1, 2, 7, 8, 5, 6]), DIRECTIONS.astype("f4")

    def equilibrium(density, velocity):
        along = jnp.einsum("qd,dxy->qxy", velocities, velocity)
        square = jnp.sum(velocity**2, 0)
        return weights[:, None, None] * density * (1 + 3 * along + 4.5 * along**2 - 1.5 * square)

    def flow(f, solid):
        def step(_, f):
            density = f.sum(0)
            velocity = jnp.einsum("qd,qxy->dxy", velocities, f) / density
            f = jnp.where(solid, f[opposite], f - 1.6 * (f - equilibrium(density, velocity)))
            return jnp.stack([jnp.roll(f[q], DIRECTIONS[q], (0, 1)) for q in range(9)])

        return lax.fori_loop(0, 100, step, f)

    x, y = np.ogrid[:512, :256]
    velocity = jnp.stack([jnp.full((512, 256), 0.05), 0.001 * normal(60, 512, 256)])
    solid = jnp.asarray((x - 128) ** 2 + (y - 128) ** 2 < 24**2)
    return Whole(flow, (equilibrium(jnp.ones((512, 256)), velocity), solid))


def spectral() -> Whole:
    """The vorticity on a periodic square, with the two-thirds rule."""
    n = 512

    def flow(vorticity):
        kx, ky = jnp.fft.fftfreq(n, 1 / n)[:, None], jnp.fft.rfftfreq(n, 1 / n)
        square = kx**2 + ky**2
        inverse, kept = 1 / square.at[0, 0].set(1), (abs(kx) < n / 3) & (ky < n / 3)

        def step(_, w):
            stream = w * inverse
            u, v = jnp.fft.irfft2(1j * ky * stream), jnp.fft.irfft2(-1j * kx * stream)
            wx, wy = jnp.fft.irfft2(1j * kx * w), jnp.fft.irfft2(1j * ky * w)
            return (w - 1e-3 * kept * jnp.fft.rfft2(u * wx + v * wy)) / (1 + 1e-6 * square)

        return jnp.fft.irfft2(lax.fori_loop(0, 30, step, jnp.fft.rfft2(vorticity)))

    x, y = np.ogrid[0 : 2 * np.pi : (n + 1) * 1j, 0 : 2 * np.pi : (n + 1) * 1j]
    waves = (np.sin(3 * x) * np.cos(2 * y) + np.cos(5 * x + y))[:n, :n]
    return Whole(flow, (jnp.asarray(waves, float) + 0.01 * normal(61, n, n),))


BOX, NEIGHBOURS = 10.8, 96


def liquid() -> Whole:
    """Velocity Verlet, with a cut at 2.5. The lists reach to 2.8, and serve for 20 steps."""

    def nearest(gap):
        return gap - BOX * jnp.round(gap / BOX)

    def neighbours(x):
        def of_atom(i):
            near = (jnp.sum(nearest(x - x[i]) ** 2, 1) < 2.8**2) & (jnp.arange(len(x)) != i)
            return jnp.nonzero(near, size=NEIGHBOURS, fill_value=i)[0]

        return jax.vmap(of_atom)(jnp.arange(len(x)))

    def forces(x, lists):
        def on_atom(own, listed):
            gap = nearest(own - x[listed])
            square = jnp.sum(gap**2, 1)
            inverse = jnp.where((square > 0) & (square < 2.5**2), 1 / square, 0)
            return (24 * inverse**4 * (2 * inverse**3 - 1)) @ gap

        return jax.vmap(on_atom)(x, lists)

    def simulate(x, v, rebuilds=10):
        def with_new_lists(_, state):
            lists = neighbours(state[0])

            def step(_, state):
                x, v, force = state
                x += 0.002 * v + 0.002**2 / 2 * force
                new = forces(x, lists)
                return x, v + 0.001 * (force + new), new

            return lax.fori_loop(0, 20, step, (*state, forces(state[0], lists)))[:2]

        return lax.fori_loop(0, rebuilds, with_new_lists, (x, v))

    lattice = np.stack(np.meshgrid(*[np.arange(10) * BOX / 10] * 3), -1).reshape(-1, 3)
    args = jnp.asarray(lattice, float) + 0.02 * normal(62, 1000, 3), normal(63, 1000, 3)
    return Whole(simulate, args, 2e-3, short=functools.partial(simulate, rebuilds=2))


def multigrid() -> Whole:
    """Poisson's equation: two weighted Jacobi sweeps down and two up, on each of nine grids."""

    def around(u):
        return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]

    def smooth(u, f):
        for _ in range(2):
            u = u.at[1:-1, 1:-1].set(0.2 * u[1:-1, 1:-1] + 0.2 * (around(u) + f[1:-1, 1:-1]))
        return u

    def restrict(r):
        r = r[1:-2:2] + 2 * r[2:-1:2] + r[3::2]
        return jnp.pad((r[:, 1:-2:2] + 2 * r[:, 2:-1:2] + r[:, 3::2]) / 4, 1)

    def prolong(e):
        n = 2 * len(e) - 1
        fine = jnp.zeros((n, n)).at[::2, ::2].set(e)
        fine = fine.at[1::2, ::2].set((e[:-1] + e[1:]) / 2)
        return fine.at[:, 1::2].set((fine[:, :-1:2] + fine[:, 2::2]) / 2)

    def cycle(u, f):
        u = smooth(u, f)
        if len(u) > 3:
            coarse = restrict(jnp.pad(f[1:-1, 1:-1] + around(u) - 4 * u[1:-1, 1:-1], 1))
            u += prolong(cycle(jnp.zeros_like(coarse), coarse))
        return smooth(u, f)

    def solve(f):
        return lax.fori_loop(0, 20, lambda _, u: cycle(u, f), jnp.zeros_like(f))

    return Whole(solve, (normal(64, 513, 513),), 2e-3)


def neuron() -> Whole:
    """Hodgkin and Huxley's channels in each compartment."""

    def over_expm1(x):
        return jnp.where(abs(x) < 1e-4, 1 - x / 2, x / jnp.expm1(jnp.where(abs(x) < 1e-4, 1, x)))

    def misfit(conductances, target, steps=5000):
        sodium, potassium, leak = conductances

        def step(state, goal):
            v, m, h, n = state
            rates = [
                (over_expm1(-(v + 40) / 10), 4 * jnp.exp(-(v + 65) / 18)),
                (0.07 * jnp.exp(-(v + 65) / 20), jax.nn.sigmoid((v + 35) / 10)),
                (0.1 * over_expm1(-(v + 55) / 10), 0.125 * jnp.exp(-(v + 65) / 80)),
            ]
            pairs = zip((m, h, n), rates, strict=True)
            m, h, n = (x + 0.01 * (a * (1 - x) - b * x) for x, (a, b) in pairs)
            current = sodium * m**3 * h * (v - 50) + potassium * n**4 * (v + 77) + leak * (v + 54.4)
            axial = 5 * jnp.diff(jnp.pad(v, 1, mode="edge"), 2)
            v += 0.01 * (axial - current).at[0].add(40.0)
            return (v, m, h, n), (v[-1] - goal) ** 2

        rest = tuple(jnp.full(50, x) for x in (-65.0, 0.05, 0.6, 0.32))
        return lax.scan(step, rest, target[:steps])[1].mean()

    conductances = jnp.array([[120.0], [36.0], [0.3]]) * (1 + 0.05 * normal(65, 3, 50))
    args = conductances, -60 + 5 * normal(66, 5000)
    return Whole(jax.grad(misfit), args, 2e-2)


def stability() -> Whole:
    """Eight species compete until they settle."""

    def growth_rates(rates, competition):
        def field(x):
            return x * (rates - competition @ x)

        settled = lax.fori_loop(0, 3000, lambda _, x: _rk4(field, x, 0.01), jnp.full(8, 0.1))
        return settled, jnp.sort(jnp.linalg.eigvals(jax.jacfwd(field)(settled)).real)

    return Whole(growth_rates, (1 + 0.1 * normal(67, 8), jnp.eye(8) + 0.1 * abs(normal(68, 8, 8))))


def dense() -> Whole:
    def normalized(x):
        return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)

    def block(weights, x):
        into_heads, out_of_heads, up, down = weights
        q, k, v = (normalized(x) @ into_heads).reshape(len(x), 3, 8, 64).swapaxes(0, 1)
        attention = jax.nn.softmax(jnp.einsum("ihd,jhd->hij", q, k) / 8)
        x += jnp.einsum("hij,jhd->ihd", attention, v).reshape(x.shape) @ out_of_heads
        return x + jax.nn.gelu(normalized(x) @ up) @ down

    sizes = [(512, 1536), (512, 512), (512, 2048), (2048, 512)]
    weights = [normal(70 + i, m, n) / m**0.5 for i, (m, n) in enumerate(sizes)]
    return Whole(block, (weights, normal(74, 256, 512)))


WHOLE = {
    "filter": particle_filter,
    "filter's gradient": functools.partial(particle_filter, jax.grad),
    "walkers": walkers,
    "tempering": tempering,
    "variational": variational,
    "policy": policy,
    "fluid": fluid,
    "spectral": spectral,
    "liquid": liquid,
    "multigrid": multigrid,
    "neuron": neuron,
    "stability": stability,
    "dense": dense,
}
