"""On a GPU or TPU, if the machine has one. The other tests keep to CPU devices."""

import importlib.metadata

import pytest
from helpers import run_child

pytestmark = pytest.mark.skipif(
    not importlib.metadata.entry_points(group="jax_plugins"), reason="JAX has no accelerator plugin"
)

SETUP = """
    import diffrax, warnings
    warnings.filterwarnings("ignore", "JAX has only one device")
    assert jax.default_backend() != "cpu"

    def close(a, b):
        jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 2e-3, 1e-5), a, b)

    def decay(rate, start):
        term, steps = diffrax.ODETerm(lambda t, y, k: -k * y), diffrax.PIDController(1e-6, 1e-6)
        problem = term, diffrax.Tsit5(), 0, 1, None, start, rate
        return diffrax.diffeqsolve(*problem, stepsize_controller=steps).ys[0]

    rates = jnp.linspace(0.1, 3, 1001)
    func, exact = parajax.vmap(decay, (0, None)), 2 * np.exp(-rates)
"""


def on_accelerator(code):
    run_child(SETUP + code, devices=None, JAX_PLATFORMS="", XLA_PYTHON_CLIENT_PREALLOCATE="false")


def test_values_derivatives_and_placement():
    on_accelerator("""
    plan, result = func.plan(rates, 2.0), func(rates, 2.0)
    assert plan.engine == "xla" and "for CPUs" in plan.reason
    assert result.devices() == {jax.devices()[0]} and not result.committed
    close((result, jax.jit(func)(rates, 2.0), func(rates[:77], 2.0)), (exact, exact, exact[:77]))
    mean = parajax.vmap(decay, (0, None), "mean", chunk_size=300)
    close(jax.grad(mean, (0, 1))(rates, 2.0), (-exact / 1001, exact.mean() / 2))
    close(parajax.vectorize(decay)(rates[:, None], jnp.full(3, 2.0))[:, 2], exact)
    close(parajax.tune(func, {"chunk_size": [256, None]}, repeats=1)(rates, 2.0), exact)
    """)


def test_the_simd_engine_beside_an_accelerator():
    on_accelerator("""
    cpu = jax.devices("cpu")[0]
    with jax.default_device(cpu):
        on_host = np.asarray(rates)
        assert func.plan(on_host, 2.0).engine == "simd"
        results = [func(on_host, 2.0), jax.jit(func)(on_host, 2.0)]
    results.append(func(jax.device_put(rates, cpu), 2.0))
    assert all(y.devices() == {cpu} for y in results)
    close(results, [exact] * 3)
    """)


def test_long_runs_and_memory(tmp_path):
    on_accelerator(f"""
    streamed = parajax.stream(func, checkpoint={str(tmp_path)!r})
    close(streamed(rates[:500], 2.0).collect(), exact[:500])
    close(streamed(rates, 2.0).collect(), exact)
    wide = parajax.vmap(lambda x: jnp.sort(jnp.sin(x * jnp.arange(1e5)))[-1], max_memory="50MB")
    assert wide.plan(rates).chunk_size < 200
    close(wide(rates), np.ones(1001))
    """)
