"""Flax NNX and NumPyro, and solvers on the SIMD engine against closed forms and SciPy."""

import functools

import blackjax
import diffrax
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
