"""Real solvers and models on both kinds of engine, against plain JAX, closed forms and SciPy."""

import functools

import blackjax
import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
import scipy.integrate
import scipy.stats
from helpers import assert_same, needs, normal, on_simd, rows

import parajax
from parajax import RowMixingWarning, parallelize

pytestmark = pytest.mark.slow


def solve(rate, start, solver, **options):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, rate: -rate * y),
        solver,
        t0=0.0,
        t1=1.0,
        dt0=0.1,
        y0=start,
        args=rate,
        stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-6),
        **options,
    )


@pytest.mark.parametrize("solver", [diffrax.Tsit5(), diffrax.Kvaerno3()], ids=["explicit", "stiff"])
@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_diffrax(solver, mode):
    options = {"adjoint": diffrax.ForwardMode()} if mode == "forward" else {}
    plain = jax.vmap(lambda rate, start: solve(rate, start, solver, **options).ys[0], (0, None))
    args = jnp.linspace(0.5, 3.0, 7), jnp.array([1.0, 2.0])

    def derivative(func):
        if mode == "forward":
            return jax.jvp(func, args, args)
        values, pull = jax.vjp(func, *args)
        return values, pull(values)

    result = derivative(parallelize(plain, in_axes=(0, None)))
    assert_same(result, jax.jit(lambda: derivative(plain))(), 1e-3, 1e-4)
    assert_same(result[0], jnp.exp(-args[0])[:, None] * args[1], 1e-3)


def test_diffrax_gradient_of_a_closed_over_value_under_jit():
    rates = jnp.linspace(0.5, 3.0, 7)

    def loss(start):
        return parallelize(jax.vmap(lambda rate: solve(rate, start, diffrax.Tsit5()).ys))(
            rates
        ).sum()

    assert_same(jax.jit(jax.grad(loss))(1.0), jnp.exp(-rates).sum(), 1e-3)


def test_a_solution_comes_out():
    plain = jax.vmap(lambda rate: solve(rate, 1.0, diffrax.Tsit5()))
    result, expected = parallelize(plain)(rows(7)), plain(rows(7))
    assert isinstance(result, diffrax.Solution)
    assert_same(result.ys, expected.ys, 1e-4)
    assert jnp.all(result.result == diffrax.RESULTS.successful)


def test_optimistix_fits():
    def fit(ys, grid):
        def residuals(p, _):
            return p[0] * jnp.exp(-p[1] * grid) - ys

        solver = optx.LevenbergMarquardt(rtol=1e-4, atol=1e-4)
        return optx.least_squares(residuals, solver, jnp.ones(2)).value

    grid, truth = jnp.linspace(0, 2, 32), rows(1001, 2)
    ys = truth[:, :1] * jnp.exp(-truth[:, 1:] * grid)

    def fits_and_gradient(func):
        values, pull = jax.vjp(func, ys, grid)
        return values, pull(values)

    plain = jax.vmap(fit, (0, None))
    result = fits_and_gradient(parallelize(plain, in_axes={"ys": 0}))
    assert_same(result, jax.jit(lambda: fits_and_gradient(plain))(), 1e-3, 1e-3)
    assert_same(result[0], truth, 1e-3)


def test_a_fit_around_a_solve_is_independent():
    def fit(end):
        misfit = lambda rate, _: (solve(rate, 1.0, diffrax.Tsit5()).ys[0] - end) ** 2  # noqa: E731
        return optx.minimise(misfit, optx.BFGS(1e-4, 1e-4), jnp.float32(1), throw=False).value

    ends = rows(7) / 2
    func = parajax.vmap(fit, engine="xla")
    assert func.plan(ends).devices == 4
    assert_same(func(ends), -jnp.log(ends), 1e-2)


def test_an_optimistix_solution_comes_out():
    solver = optx.Newton(rtol=1e-5, atol=1e-5)
    roots = eqx.filter_vmap(lambda a: optx.root_find(lambda y, _: y * y - a, solver, a))
    solution = parallelize(roots)(rows(7))
    assert_same((solution.value, solution.stats["max_steps"]), (jnp.sqrt(rows(7)), 256))


def test_blackjax_chains():
    nuts = blackjax.nuts(lambda x: -jnp.sum(x**2) / 2, 0.5, jnp.ones(2))

    @jax.vmap
    def chain(key):
        def step(state, key):
            state, _ = nuts.step(key, state)
            return state, state.position

        return jax.lax.scan(step, nuts.init(jnp.zeros(2)), jax.random.split(key, 20))[1]

    keys = jax.random.split(jax.random.key(0), 7)
    assert_same(parallelize(chain)(keys), jax.jit(chain)(keys), 1e-3, 1e-4)


def error(model, x, y):
    return jnp.sum((model(x) - y) ** 2)


def make_model(key):
    return eqx.nn.MLP(3, 1, 8, 2, key=key)


def test_equinox_per_example_gradients():
    plain = eqx.filter_vmap(eqx.filter_grad(error), in_axes=(None, 0, 0))
    args = make_model(jax.random.key(0)), rows(11, 3), rows(11)
    assert_same(parallelize(plain, in_axes=(None, 0, 0))(*args), eqx.filter_jit(plain)(*args))


def test_equinox_training():
    errors = eqx.filter_vmap(error, in_axes=(None, 0, 0))

    def train(loss):
        @eqx.filter_jit
        def step(model):
            gradient = eqx.filter_grad(loss)(model, rows(11, 3), rows(11))
            return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, gradient))

        return step(step(step(make_model(jax.random.key(0)))))

    result = train(parallelize(errors, in_axes=(None, 0, 0), out_axes="mean"))
    assert_same(result, train(lambda *args: errors(*args).mean()))


def test_a_batch_of_models_comes_out():
    plain = eqx.filter_vmap(lambda key: (make_model(key), eqx.nn.Dropout(0.25)))
    keys = jax.random.split(jax.random.key(0), 5)
    assert_same(parallelize(plain)(keys), plain(keys))


@pytest.fixture
def nnx():
    return needs("flax").nnx


def test_a_flax_module(nnx):
    rngs, x = nnx.Rngs(0), rows(11, 3)
    model = nnx.Sequential(
        nnx.Linear(3, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.LayerNorm(8, rngs=rngs)
    )
    for func in (
        parallelize(lambda m, x: m(x), in_axes=(None, 0)),
        parajax.vmap(lambda m, x: m(x[None])[0], (None, 0)),
    ):
        model.train()
        with pytest.raises(ValueError, match=r"changes the Flax variable.*eval"):
            func(model, x)
        model.eval()
        assert_same(func(model, x), model(x), 1e-4, 1e-5)
    assert_same(
        parallelize(nnx.vmap(lambda m, x: m(x), in_axes=(None, 0)), in_axes=(None, 0))(model, x),
        model(x),
        1e-4,
        1e-5,
    )
    loss = parajax.vmap(lambda m, x: m(x)[0] ** 2, (None, 0), "mean")
    expected = nnx.grad(lambda m: (m(x)[:, 0] ** 2).mean())(model)
    assert_same(nnx.grad(loss)(model, x), expected, 1e-3, 1e-4)


@pytest.fixture
def numpyro():
    return needs("numpyro")


def coin(numpyro, y=None):
    mean = numpyro.sample("mean", numpyro.distributions.Normal(0, 10))
    numpyro.sample("y", numpyro.distributions.Normal(mean, 1), obs=y)


def test_numpyro_predictive(numpyro):
    model, key = functools.partial(coin, numpyro), jax.random.key(0)
    samples = {"mean": jnp.zeros(200)}

    def with_one_key(samples):
        return numpyro.infer.Predictive(model, samples, parallel=True)(key)["y"]

    with pytest.warns(RowMixingWarning):
        assert_same(parallelize(with_one_key)(samples), with_one_key(samples))
    draw = parajax.vmap(
        lambda key, sample: numpyro.infer.Predictive(model, sample, batch_ndims=0)(key)["y"]
    )
    assert (
        scipy.stats.kstest(np.ravel(draw(jax.random.split(key, 200), samples)), "norm").pvalue
        > 0.01
    )


def test_numpyro_chains(numpyro):
    kernel = numpyro.infer.NUTS(functools.partial(coin, numpyro))
    mcmc = numpyro.infer.MCMC(
        kernel,
        num_warmup=200,
        num_samples=300,
        num_chains=6,
        chain_method=parajax.vmap,
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0), jnp.full(4, 3.0))
    chains = mcmc.get_samples(group_by_chain=True)["mean"]
    assert len(np.unique(chains[:, -1])) == 6
    np.testing.assert_allclose([chains.mean(), chains.std()], [3, 0.5], atol=0.1)


def test_a_stiff_solve():
    def robertson(t, y, k):
        slow, fast, mixed = k * y[0], 3e7 * y[1] ** 2, 1e4 * y[1] * y[2]
        return jnp.stack([mixed - slow, slow - fast - mixed, fast])

    def solve(k):
        term, controller = diffrax.ODETerm(robertson), diffrax.PIDController(1e-9, 1e-11)
        start = jnp.array([1.0, 0, 0])
        return diffrax.diffeqsolve(
            term, diffrax.Kvaerno5(), 0, 10, 1e-4, start, k, stepsize_controller=controller
        ).ys[0]

    with jax.enable_x64():
        rates = np.linspace(0.02, 0.08, 21)
        result, field = on_simd(solve, rates), jax.jit(robertson)
        for i in (0, 20):
            exact = scipy.integrate.solve_ivp(
                field, (0, 10), [1.0, 0, 0], "LSODA", args=(rates[i],), rtol=1e-10, atol=1e-13
            )
            np.testing.assert_allclose(result[i], exact.y[:, -1], 1e-6)


def test_fits_and_their_gradients():
    grid, y = np.linspace(0, 1, 12, dtype="f4"), normal(33, 12)

    def slope(y):
        solver = optx.LevenbergMarquardt(1e-4, 1e-4)
        return optx.least_squares(
            lambda p, _: p[0] * grid + p[1] - y, solver, jnp.ones(2), throw=False
        ).value[0]

    weights = (grid - grid.mean()) / ((grid - grid.mean()) ** 2).sum()
    values, gradients = on_simd(jax.value_and_grad(slope), y)
    np.testing.assert_allclose(values, y @ weights, atol=2e-3)
    np.testing.assert_allclose(gradients, np.tile(weights, (33, 1)), atol=1e-3)


def test_nuts_samples_its_target():
    nuts = blackjax.nuts(lambda x: -jnp.sum((x - 1) ** 2 / jnp.array([2.0, 8.0])), 0.7, jnp.ones(2))

    def chain(key):
        step = lambda state, key: (nuts.step(key, state)[0], None)  # noqa: E731
        return jax.lax.scan(step, nuts.init(jnp.zeros(2)), jax.random.split(key, 40))[0].position

    ends = np.asarray(on_simd(chain, jax.random.split(jax.random.key(0), 2000)))
    for column, scale in zip(ends.T, (1, 2), strict=True):
        assert scipy.stats.kstest((column - 1) / scale, "norm").pvalue > 0.001


def test_a_kalman_filter():
    """A random walk that is seen through noise, against the joint density of all observations."""
    y, times = normal(15, 2), np.arange(1, 16)

    def log_likelihood(noise):
        def step(state, seen):
            mean, covariance = state[0], state[1] + jnp.eye(2)
            spread = covariance + noise * jnp.eye(2)
            gain = jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(spread), covariance).T
            density = jax.scipy.stats.multivariate_normal.logpdf(seen, mean, spread)
            return (mean + gain @ (seen - mean), covariance - gain @ covariance), density

        return jax.lax.scan(step, (jnp.zeros(2), jnp.zeros((2, 2))), y)[1].sum()

    levels = np.float32([0.1, 1, 7])
    laws = (
        scipy.stats.multivariate_normal(cov=np.minimum.outer(times, times) + x * np.eye(15))
        for x in levels
    )
    np.testing.assert_allclose(
        on_simd(log_likelihood, levels), [x.logpdf(y.T).sum() for x in laws], 1e-4
    )
