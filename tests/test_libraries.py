"""Real solvers and models, on batches that do not divide evenly."""

import blackjax
import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix as optx
import pytest
from helpers import assert_same, rows

import parajax
from parajax import parallelize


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
