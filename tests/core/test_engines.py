"""Which engine runs, and that all else keeps working with the SIMD engine on."""

import functools
import importlib.util
import re
from pathlib import Path

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, compiles, halvings, normal, on_simd, rows, xla_spoilt
from jax import lax
from jax.experimental import checkify, io_callback

import parajax
from parajax import RowMixingWarning, parallelize, stream, tune, vectorize
from parajax._compiler import Compiler, _driver
from parajax._compiler._llvm import _machine_code, _target
from parajax._compiler._passes._expand import EXPANSIONS
from parajax._compiler._rules import RULES
from parajax._compiler._runtime import _ffi, _kernel

X, W = rows(1001, 3), rows(3, seed=1)


def row(w, x):
    return lax.fori_loop(0, 40, lambda _, v: jnp.sin(v * w) + x, x).sum()


plain = jax.vmap(row, (None, 0))
simd = functools.partial(parallelize, plain, in_axes=(None, 0), engine="simd")


def test_auto_takes_the_engine_where_it_pays():
    func = parallelize(plain, in_axes=(None, 0))
    with compiles() as seen:
        plan = func.plan(W, X)
    assert (plan.engine, seen) == ("simd", [])
    assert str(plan).startswith("engine:          simd")
    with compiles() as seen:
        result = func(W, X)
    assert seen == ["simd"]
    assert_same(result, plain(W, X), 1e-4)


def outside(x):
    return jax.pure_callback(np.negative, x, row(W, x) * x, vmap_method="expand_dims")


@pytest.mark.parametrize(
    ("func", "options", "words"),
    [
        (jax.vmap(halvings), {"chunk_size": 8}, "chunk size was given"),
        (jax.vmap(halvings), {"engine": "xla"}, 'engine="xla"'),
        (jnp.square, {}, "so cheap"),
        (lambda x: jax.vmap(outside)(x[:, None] * W), {}, r"callback.* at .*test_engines.py"),
        (lambda x: jax.vmap(halvings)(x.astype("float8_e5m2")), {}, "type float8_e5m2"),
    ],
)
def test_auto_says_why_it_stays_on_xla(func, options, words):
    parallel, x = parallelize(func, **options), 100 * rows(5000)
    assert parallel.plan(x).engine == "xla"
    assert re.search(words, str(parallel.plan(x)))
    assert_same(parallel(x), func(x))


def test_simd_never_falls_back():
    line = outside.__code__.co_firstlineno + 1
    with pytest.raises(
        ValueError, match=rf"cannot compile .*callback.*test_engines.py:{line} \(return"
    ):
        on_simd(outside, X)
    with pytest.raises(ValueError, match=r"not shown to be independent.*test_engines.py"):
        parallelize(lambda x: x - x.mean(0), engine="simd")(X)
    with pytest.raises(ValueError, match="cannot compile"):
        on_simd(lambda x: io_callback(print, None, x) or x, X[:2])
    with pytest.raises(ValueError, match="cannot compile a print or a callback with ordered=True"):
        on_simd(lambda x: jax.debug.print("{}", x, ordered=True) or x, X[:2])
    with pytest.raises(ValueError, match="invalid engine"):
        parallelize(engine="fast")


def test_side_effects_are_kept(capsys):
    func = parallelize(jax.vmap(lambda x: jax.debug.print("row") or halvings(x + 0.0)))
    assert func.plan(rows(5000)).engine == "simd"
    func(rows(5000))
    jax.effects_barrier()
    assert "row" in capsys.readouterr().out
    checked = parallelize(jax.vmap(lambda x: checkify.check(x < 1.4, "large") or row(x, x)))
    assert "large" in checkify.checkify(checked)(rows(5000))[0].get()


def test_without_llvmlite(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "llvmlite" else find(name)
    )
    func = parallelize(plain, in_axes=(None, 0))
    assert (func.plan(W, X).engine, "extra `simd`" in str(func.plan(W, X))) == ("xla", True)
    assert_same(func(W, X), plain(W, X), 1e-4)
    with pytest.raises(ValueError, match=r"pip install .*llvmlite"):
        simd()(W, X)


TRANSFORMATIONS = {
    "call": lambda f: f,
    "grad": lambda f: jax.grad(lambda w, x: (f(w, x) ** 2).sum(), (0, 1)),
    "jvp": lambda f: lambda w, x: jax.jvp(f, (w, x), (w, x)),
    "hessian": lambda f: jax.hessian(lambda w, x: f(w, x).mean()),
    "vmap": lambda f: lambda w, x: jax.vmap(f, (0, None))(jnp.stack([w, w / 2]), x),
    "named vmap": lambda f: lambda w, x: jax.vmap(f, (0, None), axis_name="i")(w[None], x),
    "scan": lambda f: jax.grad(
        lambda w, x: lax.scan(lambda w, _: (w * f(w, x).mean() / 9, None), w, length=2)[0].sum()
    ),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations(name):
    transform, w, x = TRANSFORMATIONS[name], W / 3, X[:101]
    expected = jax.jit(transform(plain))(w, x)
    with xla_spoilt():
        results = {"eager": transform(simd())(w, x), "jit": jax.jit(transform(simd()))(w, x)}
    assert_same(results, dict.fromkeys(results, expected), 1e-3, 1e-3)


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_sums_means_and_closed_over_values(outer):
    def run(decorate, w, x):
        return decorate(lambda x: (plain(w, x), x, x > 1, (x * 9).astype("int8")))(x)

    decorate = functools.partial(parallelize, out_axes=(0, "mean", "sum", "sum"), engine="simd")
    y, mean, count, total = run(lambda f: f, W / 3, X)
    expected = y, mean.mean(0), count.sum(0), total.sum(0)
    assert_same(outer(functools.partial(run, decorate))(W / 3, X), expected, 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_long_sums_over_the_rows(dtype):
    with jax.enable_x64():
        x = np.full(3_000_001, 0.1, dtype)
        total = parallelize(lambda x: x, out_axes="sum", engine="simd")(x)
    np.testing.assert_allclose(total, 3_000_001 * float(x[0]), rtol=4 * np.finfo(dtype).eps)


def test_sharded_inputs_and_lowering():
    mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    x = jax.device_put(X[:1000], jax.NamedSharding(mesh, jax.P("x")))
    expected = np.asarray(simd()(W, X))
    assert simd()(W, x).sharding == x.sharding
    np.testing.assert_array_equal(simd()(W, x), expected[:1000])
    lowered = simd().lower(W, X)
    assert "custom_call @parajax_" in lowered.as_text()
    np.testing.assert_array_equal(lowered.compile()(W, X), expected)


def test_a_rows_bits_depend_on_nothing_else():
    def chaotic(x):
        def step(state):
            v, n = state
            return 3.9 * jnp.tanh(v) * (1 - v) + 0.01 * (jnp.outer(v, W) @ v).sum(), n + v[0]

        return lax.while_loop(lambda s: s[1] < 30 * x[1], step, (x / 3, 0.0))[0]

    whole = np.asarray(on_simd(chaotic, X))
    for picked, devices in [
        (slice(None, None, -1), 3),
        (slice(7, 8), 1),
        (slice(5, 25), 2),
        (slice(0, 90), 1),
    ]:
        np.testing.assert_array_equal(
            on_simd(chaotic, X[picked], max_devices=devices), whole[picked]
        )
    np.testing.assert_array_equal(jax.jit(functools.partial(on_simd, chaotic))(X), whole)
    np.testing.assert_array_equal(
        stream(jax.vmap(chaotic), engine="simd", block_size=77)(X).collect(), whole
    )


def test_max_memory():
    func, x = jax.vmap(lambda x: jnp.sort(jnp.sin(x * jnp.arange(2000.0)))[900]), rows(400)
    bounded = parallelize(func, engine="simd", max_memory="70kB")
    assert_same(bounded(x), func(x), 1e-3, 1e-3)
    assert 0 < bounded.lower(x).compile().memory_analysis().temp_size_in_bytes <= 70_000
    with pytest.raises(ValueError, match="max_memory"):
        parallelize(func, engine="simd", max_memory="20kB")(x)


def test_checkify_and_debug_nans_see_the_function():
    func = parallelize(jax.vmap(lambda x: jnp.nan_to_num(jnp.log(x))), engine="simd")
    checked = checkify.checkify(jax.jit(func), checkify.float_checks)
    assert checked(rows(50))[0].get() is None
    assert "nan generated by primitive: log" in checked(rows(50) - 1)[0].get()
    with jax.debug_nans(), pytest.raises(FloatingPointError, match="log"):
        on_simd(jnp.log, rows(50) - 1)


def test_export_gets_xlas_program():
    exported = jax.export.export(jax.jit(simd(max_devices=1)))(W, X)
    assert "custom_call @parajax" not in exported.mlir_module()
    assert_same(exported.call(W, X), plain(W, X), 1e-4)


def root(x):
    return jnp.sqrt(eqx.error_if(x, x < 0, "x is negative"))


def test_a_rows_error_is_the_usual_one():
    func, x = parallelize(jax.vmap(root), engine="simd"), rows(300)
    with compiles() as seen:
        good = func(x)
    assert seen == ["simd"]  # XLA's version is compiled only when it is needed
    assert_same(good, jnp.sqrt(x))
    one = parallelize(jax.vmap(root), engine="simd", max_devices=1)
    assert_same(jax.jit(one)(x), good)
    for run in (func, jax.jit(one), parajax.vmap(root, engine="simd")):
        with pytest.raises(Exception, match="x is negative"):
            jax.block_until_ready(run(x.at[211].set(-1)))
    run = stream(jax.vmap(root), engine="simd", on_error="skip")(x.at[211].set(-1))
    with pytest.warns(UserWarning, match="1 of 300"):
        np.testing.assert_array_equal(run.collect(), good.at[211].set(np.nan))
    assert "x is negative" in run.failures[211]


@pytest.mark.slow
def test_an_ode_sweep_and_its_gradient():
    def decay(rate):
        term, controller = (
            diffrax.ODETerm(lambda t, y, k: -k * y),
            diffrax.PIDController(1e-6, 1e-6),
        )
        return diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0, 1, None, 1.0, rate, stepsize_controller=controller
        ).ys[0]

    func, rates = parallelize(jax.vmap(decay)), jnp.linspace(0.1, 3, 301)
    assert func.plan(rates).engine == "simd"
    with compiles() as seen:
        values, pull = jax.vjp(func, rates)
        (slopes,) = pull(jnp.ones(301))
    assert seen.count("simd") == 2
    assert_same((values, slopes), (jnp.exp(-rates), -jnp.exp(-rates)), 1e-3)


def test_vectorize_uses_auto():
    a, b = 90 * rows(70, 1), rows(80)
    with compiles() as seen:
        result = vectorize(lambda a, b: halvings(a * b))(a, b)
    assert "simd" in seen
    assert_same(result, jnp.vectorize(halvings)(a * b))


def test_tune_starts_from_auto_and_may_choose_the_engine():
    func, x = parallelize(jax.vmap(halvings)), 100 * rows(2000)
    fast = tune(func, {"max_devices": [2]}, repeats=1)
    assert_same(fast(x), jax.vmap(halvings)(x))
    assert set(fast.report.best) == {"chunk_size", "max_devices"}
    assert {"auto", 1} <= {row.values["chunk_size"] for row in fast.report.rows}
    fast = tune(func, {"engine": ["simd", "xla"], "max_devices": [2]}, repeats=1)
    fast(x)
    assert {row.values["engine"] for row in fast.report.rows if row.times} == {"simd", "xla"}


def test_tune_does_not_split_a_function_that_mixes_rows():
    with pytest.warns(RowMixingWarning):
        assert_same(
            tune(parallelize(lambda x: x - x.mean()), repeats=1)(rows(64)),
            rows(64) - rows(64).mean(),
        )


def test_an_unknown_ffi(monkeypatch):
    for version, engine in [((0, 99), True), (None, False)]:
        monkeypatch.setattr(_ffi, "version", lambda version=version: version)
        _driver._ffi_works.cache_clear()
        func = jax.jit(parallelize(plain, in_axes=(None, 0)))
        assert ("custom_call @parajax_" in func.lower(W, X).as_text()) == engine
    _driver._ffi_works.cache_clear()


def test_the_code_compiles_for_aarch64(monkeypatch):
    arm = _target.Processor("aarch64-unknown-linux-gnu", "generic", "+neon")
    monkeypatch.setattr(_target, "host", lambda: arm)

    def func(x):
        solved = jnp.linalg.solve(x[0] + jnp.eye(3), jnp.sort(jnp.exp(x[0, 0])))
        return [halvings(solved[x[0, 0, 1].astype(int)] ** x[0, 0, 0])[None], jnp.sin(x).sum(0)]

    types = [normal(1, 3, 3)]
    source = Compiler(func, types, [True], [True, False]).kernel("simd", 1000).source
    assert "fmla" in _machine_code.assembly(source, arm)


def test_the_manual_lists_the_rules():
    page = (Path(__file__).parents[2] / "docs" / "operations.md").read_text()
    assert set(
        re.findall(r"`(\w+)`", page.partition("<!-- rules -->")[2].partition("<!-- end -->")[0])
    ) == {*RULES, *EXPANSIONS}


def broken(*_, **__):
    raise IndexError("out of order")


@pytest.mark.parametrize(
    ("owner", "step"),
    [(Compiler, "__init__"), (Compiler, "kernel"), (_machine_code.Library, "__init__")],
    ids=["reading", "writing", "LLVM"],
)
@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_fault_in_the_compiler_costs_one_warning(owner, step, outer, monkeypatch):
    monkeypatch.setattr(owner, step, broken)
    func = parallelize(plain, in_axes=(None, 0))
    with pytest.warns(RuntimeWarning, match="has a bug.*out of order.*report.*DUMP") as caught:
        results = [outer(func)(W, x) for x in (X, X, X[:900])]
    assert [warning.filename for warning in caught] == [__file__]
    assert_same(results, [plain(W, x) for x in (X, X, X[:900])], 1e-4)
    assert (func.plan(W, X).engine, "out of order" in func.plan(W, X).reason) == ("xla", True)
    with pytest.raises(IndexError, match=r"out of order\n.*bug in parajax"):
        outer(simd())(W, X)


def test_the_environment_says_what_auto_means(monkeypatch):
    for setting, x in [("xla", X), ("simd", X[:2])]:
        monkeypatch.setenv("PARAJAX_ENGINE", setting)
        func = parallelize(plain, in_axes=(None, 0))
        with compiles() as seen:
            result = func(W, x)
        assert set(seen) == {setting}
        assert f"PARAJAX_ENGINE={setting} is set" in func.plan(W, x).reason
        assert_same(result, plain(W, x), 1e-4)
    assert simd(engine="xla").plan(W, X).engine == "xla"
    with pytest.raises(ValueError, match=r"PARAJAX_ENGINE=simd is set, but .* callback"):
        parajax.vmap(outside)(X)
    monkeypatch.setenv("PARAJAX_ENGINE", "fast")
    with pytest.raises(ValueError, match=r"PARAJAX_ENGINE.*'fast'. Choose one of 'auto', 'xla'"):
        parajax.vmap(jnp.sin)(X)


def test_the_tests_notice_when_xla_stands_in(monkeypatch):
    monkeypatch.setattr(_kernel.Kernel, "run", lambda *_: None)
    with pytest.raises(AssertionError, match="XLA found none"):
        on_simd(jnp.sin, X)


def pendulum(length):
    def step(_, state):
        return state[0] + 0.01 * state[1], state[1] - 0.01 * jnp.sin(state[0]) / length

    return jax.lax.fori_loop(0, 3000, step, (1.0, 0.0))[0]


def rod(conductivity):
    def step(_, u):
        return u + conductivity * (jnp.roll(u, 1) + jnp.roll(u, -1) - 2 * u)

    return jax.lax.fori_loop(0, 3000, step, jnp.sin(jnp.arange(500.0)))


def test_auto_lays_the_lanes_where_there_are_enough_elements():
    assert parajax.vmap(pendulum).plan(jnp.ones(1000)).engine == "simd"
    assert parajax.vmap(rod).plan(jnp.ones(2)).engine == "row"
    assert parajax.vmap(jnp.linalg.inv).plan(jnp.ones((8, 400, 400))).engine == "xla"


def test_auto_leaves_the_gradient_of_a_large_shared_matrix_on_few_rows_to_xla():
    def loss(matrix, series):
        def step(state, x):
            return jnp.tanh(state @ matrix + x), None

        return lax.scan(step, jnp.zeros(len(matrix)), series)[0].sum()

    losses, series, plans = parajax.vmap(loss, (None, 0)), jnp.ones((64, 20)), []

    def total(matrix):
        plans.append(str(losses.plan(matrix, series)))
        return losses(matrix, series).sum()

    jax.eval_shape(jax.grad(total), jnp.eye(512))
    assert re.search(r"gradient: +engine: xla", plans[0])


def test_auto_does_not_lay_lanes_across_a_single_row():
    places = np.random.default_rng(0).integers(0, 32, (64, 64))

    def delayed(gain):
        def step(t, history):
            arriving = history[(t - places) % 32, jnp.arange(64)].sum(1)
            return history.at[t % 32].set(jnp.tanh(gain * arriving))

        return lax.fori_loop(0, 1000, step, jnp.ones((32, 64)))

    func = parajax.vmap(delayed, max_devices=1)
    assert func.plan(jnp.ones(1)).engine != "simd"
    assert func.plan(jnp.ones(16)).engine == "simd"


def test_auto_expects_a_loop_over_a_padded_series_to_be_long():
    def total(series, length):
        return lax.fori_loop(0, length, lambda i, x: jnp.log1p(x + series[i] ** 2), 0.0)

    func = parajax.vmap(total, max_devices=2)
    assert func.plan(jnp.ones((500, 4000)), jnp.ones(500, int)).engine == "simd"


def test_auto_counts_the_elements_of_a_window():
    def erode(image):
        return lax.reduce_window(image, np.uint8(255), lax.min, (5, 5), (1, 1), "SAME")

    assert parajax.vmap(erode).plan(jnp.ones((27, 200, 300), np.uint8)).engine != "xla"


def test_a_printed_plan_has_estimates_and_says_what_would_change_it():
    plan = parajax.vmap(pendulum, max_devices=1).plan(jnp.ones(1000))
    times = dict(re.findall(r"(simd|row|xla) ([\d.,]+) ms", str(plan)))
    assert min(times, key=lambda engine: float(times[engine].replace(",", ""))) == "simd"
    assert len(times) == 3
    assert re.search(r"memory: +\d+.* of scratch for each thread", str(plan))
    func = parajax.vmap(functools.partial(row, W), max_devices=1)
    rows, engine = re.search(r"with ([\d,]+) rows, (\w+) would be", str(func.plan(X[:2]))).groups()
    assert func.plan(X[:2]).engine != engine
    assert func.plan(jnp.ones((int(rows.replace(",", "")), 3))).engine == engine


def test_a_plan_under_grad_has_the_gradient_s_too():
    func, plans = parajax.vmap(pendulum), []

    def loss(lengths):
        plans.append(str(func.plan(lengths)))
        return lengths.sum()

    loss(jnp.ones(1000))
    jax.grad(loss)(jnp.ones(1000))
    assert "gradient" not in plans[0]
    assert re.search("gradient: +engine: simd", plans[1])
