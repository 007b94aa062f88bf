"""`parajax.jit` from outside: its arguments, JAX's transformations, and when it is `jax.jit`."""

import functools
import gc
import inspect
import logging
import pickle
import re
import weakref
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, compiles, halvings, normal, run_child, xla_spoilt
from jax import lax
from jax.experimental import checkify
from systems import needs_posix

import parajax
from parajax import _compiler
from parajax._compiler._runtime._kernel import Kernel
from parajax._core import _choice

compiled = functools.partial(parajax.jit, engine="row")


@pytest.fixture
def runs(monkeypatch):
    """The source of each kernel that is run from Python."""
    seen, run = [], Kernel.run
    monkeypatch.setattr(Kernel, "run", lambda self, *x: seen.append(self.source) or run(self, *x))
    return seen


def relax(x, rate=0.1):
    return lax.fori_loop(0, 300, lambda _, x: x + rate * jnp.sin(jnp.roll(x, 1) - x), x)


def loss(x, rate):
    return jnp.sum(relax(x, rate) ** 2)


X = normal(500)


def weak_types(tree):
    return [jax.typeof(x).weak_type for x in jax.tree.leaves(tree)]


def test_its_signature():
    defaults = {name: x.default for name, x in inspect.signature(parajax.jit).parameters.items()}
    parameters = dict.fromkeys(
        ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames"), ()
    )
    assert defaults == {"fun": None, **parameters, "max_devices": None, "engine": "auto"}


def test_auto_compiles_a_long_loop_and_leaves_a_cheap_function(runs):
    assert parajax.jit(relax).plan(X).engine == "row"
    assert_same(parajax.jit(relax)(X), jax.jit(relax)(X), 1e-4, 1e-5)
    assert "cheap" in parajax.jit(jnp.negative).plan(X).reason
    assert_same(parajax.jit(jnp.negative)(X), -jnp.asarray(X))
    assert len(runs) == 1


class State(NamedTuple):
    key: jax.Array
    extra: dict


CALLS = {
    "no arguments": (lambda: (jnp.arange(3), 2.0, None), (), {}),
    "no results": (lambda x: None, (X,), {}),
    "numbers": (lambda a, b, c, d: (a + 1, b * 2, ~c, d * d, a), (1, 2.0, True, 1j), {}),
    "NumPy's types": (
        lambda a, b, c: (a, b + 1, c.T),
        (np.float64(2), np.arange(3), np.eye(3)[::2]),
        {},
    ),
    "keywords": (lambda a, *, b, c=3: a - b * c, (X,), {"b": 2}),
    "keys": (
        lambda s: State(jax.random.split(s.key), {"n": s.extra["n"] + jax.random.normal(s.key)}),
        (State(jax.random.key(0), {"n": 1.0}),),
        {},
    ),
    "an input twice": (lambda x: (x, x, x[:0], x.astype("bfloat16")), (X,), {}),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_takes_and_returns_what_jax_jit_does(name, runs):
    func, args, kwargs = CALLS[name]
    ours, expected = compiled(func), jax.jit(func)(*args, **kwargs)
    for _ in range(2):
        assert_same(actual := ours(*args, **kwargs), expected)
        assert weak_types(actual) == weak_types(expected)
    assert len(runs) == 2


@pytest.mark.parametrize(
    "options", [{"static_argnums": 1}, {"static_argnames": "n"}, {"static_argnums": iter([1])}]
)
def test_static_arguments_by_position_and_by_name(options, runs):
    traces = []
    func = compiled(lambda x, n: traces.append(n) or jnp.tile(x, n), **options)
    assert [len(y) for y in (func(X, 2), func(X, n=3), func(X, 2))] == [1000, 1500, 1000]
    assert (traces, len(runs)) == ([2, 3], 3)


def test_equal_static_values_of_other_types_are_traced_apart():
    func = compiled(lambda x, n: x + n, static_argnums=-1)
    assert [func(np.int32(1), n).dtype for n in (1, 1.0)] == ["int32", "float32"]


def test_methods(runs):
    class Model(NamedTuple):
        rate: float

        @compiled
        def step(self, x):
            return x * self.rate

    assert_same(Model(2.0).step(X), jnp.asarray(2 * X))
    assert Model(2.0).step.plan(X).engine == "row"
    assert_same(Model(3.0).step.lower(X).compile()(Model(3.0), X), jnp.asarray(3 * X))
    assert len(runs) == 1


ERRORS = {
    "text": (lambda jit: jit(jnp.sin)("x"), TypeError),
    "unhashable": (lambda jit: jit(lambda x, n: x, static_argnums=1)(X, [1]), ValueError),
    "too large": (lambda jit: jit(jnp.sin)(2**40), OverflowError),
    "masked": (lambda jit: jit(jnp.sin)(np.ma.masked_less(X, 0)), ValueError),
    "no such parameter": (lambda jit: jit(lambda x: x, static_argnames="y"), ValueError),
    "a traced flag": (
        lambda jit: jit(lambda x: x if x > 0 else -x)(1.0),
        jax.errors.TracerBoolConversionError,
    ),
    "no function": (lambda jit: jit(3), TypeError),
}


@pytest.mark.parametrize("name", ERRORS)
def test_its_errors_are_those_of_jax(name):
    call, kind = ERRORS[name]
    messages = []
    for jit in (compiled, jax.jit):
        with pytest.raises(kind) as caught:
            call(jit)
        messages.append(str(caught.value).splitlines()[0][:60])
    assert messages[0] == messages[1]


@pytest.mark.parametrize(("option", "value"), [("engine", "gpu"), ("max_devices", 0)])
def test_bad_options(option, value):
    with pytest.raises(ValueError, match=option):
        parajax.jit(**{option: value})


def test_a_donated_array_is_freed_if_a_result_is_like_it():
    x, y, z = (jnp.ones(n) for n in (5, 5, 7))
    result = compiled(lambda x, y, z: x + y + z.sum(), donate_argnames=("y", "z"))(x, y, z=z)
    assert_same(result, jnp.full(5, 9, "f4"))
    assert [a.is_deleted() for a in (x, y, z)] == [False, True, False]


def test_debug_prints_keep_their_order(capsys, runs):
    def func(x):
        lax.map(lambda y: jax.debug.print("{}", y) or relax(y * X), x)
        return x

    compiled(func)(jnp.arange(40))
    jax.effects_barrier()
    assert capsys.readouterr().out.split() == list(map(str, range(40)))
    assert len(runs) == 1


def test_the_callbacks_of_a_parajax_vmap_see_each_row_once():
    seen, x = [], normal(37, 3)
    row = lambda x: jax.debug.callback(lambda y: seen.append(float(y)), x[0]) or relax(x)  # noqa: E731
    func = parajax.jit(parajax.vmap(row), engine="simd")
    assert "1 map" in func.plan(x).reason
    assert_same(func(x), jax.vmap(relax)(x), 1e-4, 1e-5)
    assert sorted(seen) == sorted(x[:, 0].tolist())


def test_what_nothing_needs_is_left_out(runs, monkeypatch):
    both = compiled(lambda x, _: (x + 1, jnp.sqrt(relax(x))))
    sources, call = [], _compiler.call
    monkeypatch.setattr(
        _compiler, "call", lambda kernel, *x: sources.append(kernel.source) or call(kernel, *x)
    )
    assert_same(jax.jit(lambda x: both(x, 0)[0])(X), jnp.asarray(X + 1))
    assert ["llvm.sqrt" in x for x in sources] == [False]
    monkeypatch.setattr(Kernel, "run", lambda _, inputs, *__: [len(inputs) + x for x in inputs * 2])
    assert_same(both(X, np.ones(9))[0], jnp.asarray(X + 1))


def test_auto_leaves_a_small_update_of_a_donated_array_to_xla():
    def update(x, buffer):
        return buffer.at[:500].set(relax(x))

    like = jax.ShapeDtypeStruct((20_000_000,), "f4")
    assert parajax.jit(update).plan(X, buffer=like).engine == "row"
    assert parajax.jit(update, donate_argnums=1).plan(X, buffer=like).engine == "xla"


def test_transformations_that_it_does_not_know():
    from jax.experimental import jet, sparse

    assert_same(*(jet.jet(jit(jnp.exp), (X,), ([X, X],)) for jit in (compiled, jax.jit)))
    matrix = sparse.BCOO.fromdense(jnp.eye(500))
    assert_same(sparse.sparsify(parajax.jit(lambda x: x[3] @ X))(matrix), jnp.asarray(X[3]))


def test_a_transfer_guard_has_nothing_to_object_to():
    x = jnp.asarray(X)
    with jax.transfer_guard("disallow"):
        actual = compiled(relax)(x)
    assert_same(actual, relax(x), 1e-4, 1e-5)


def test_an_error_in_the_program_is_raised_as_usual():
    func = compiled(jax.vmap(lambda x: eqx.error_if(halvings(x), x < 0, "negative")))
    assert_same(func(jnp.full(99, 8.0)), jnp.full(99, 3, "i4"))
    with pytest.raises(Exception, match="negative"):
        jax.block_until_ready(func(jnp.arange(-1.0, 98)))


def test_closed_over_arrays_are_frozen_and_let_go():
    small, large = np.ones(3, "f4"), jnp.ones(1 << 19)
    func = compiled(lambda x, large=large: x * small + large[7])
    assert_same(func(1.0), jnp.full(3, 2, "f4"))
    small[:] = 5
    assert_same(func(1.0), jnp.full(3, 2, "f4"))
    watched = weakref.ref(func.__wrapped__)
    del func
    gc.collect()
    assert watched() is None


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (g.clip(-0.1, 0.1),))


def noisy(x, rate):
    key = jax.random.key(1)
    return jnp.sum(jax.checkpoint(lambda x: relax(x, rate) * jax.random.normal(key, x.shape))(x))


RATES = jnp.array([0.1, 0.2, 0.05])
TRANSFORMED = {
    "grad": lambda jit: jax.value_and_grad(jit(loss), (0, 1))(X, 0.1),
    "jit": lambda jit: jax.jit(lambda x: jit(loss)(2 * x, 0.1) + 1)(X),
    "jit of grad": lambda jit: jax.jit(jax.grad(jit(loss)))(X, 0.1),
    "grad of jit": lambda jit: jax.grad(jax.jit(jit(loss)))(X, 0.1),
    "jvp": lambda jit: jax.jvp(jit(loss), (X, 0.1), (X, 1.0)),
    "jvp of a while": lambda jit: jax.jit(
        jax.jacfwd(jit(lambda x: lax.while_loop(lambda y: y < 99, lambda y: y * x, x)))
    )(1.5),
    "hessian": lambda jit: jax.hessian(jit(loss), 1)(X[:9], 0.01),
    "vmap": lambda jit: jax.vmap(jit(lambda x, rate: (loss(x, rate), x + 1)), (None, 0), (0, None))(
        X, RATES
    ),
    "vmap of grad": lambda jit: jax.vmap(jax.grad(jit(loss)), (1, 0))(normal(20, 3), RATES),
    "a closed-over tracer": lambda jit: jax.grad(lambda rate: jit(lambda x: loss(x, rate))(X))(0.1),
    "a closed-over key": lambda jit: jax.vmap(lambda key: jit(lambda: jax.random.normal(key))())(
        jax.random.split(jax.random.key(0))
    ),
    "checkpoint within": lambda jit: jax.grad(jit(noisy))(X, 0.1),
    "checkpoint around": lambda jit: jax.grad(jax.checkpoint(jit(loss)))(X, 0.1),
    "scan": lambda jit: jax.grad(
        lambda x: lax.scan(lambda x, r: (jit(relax)(x, r), None), x, RATES)[0][0]
    )(X),
    "custom_vjp": lambda jit: jax.grad(
        lambda x: jax.vmap(jax.jit(jit(lambda x: loss(clipped(x), 0.1))))(x).sum()
    )(normal(3, 20)),
    "an output without a tangent": lambda jit: jax.grad(
        lambda x: (y := jit(lambda x: (x * x, lax.stop_gradient(x), x > 0))(x))[0] * halvings(y[1])
    )(9.0),
    "in parajax.jit": lambda jit: jit(jax.grad(lambda x: jit(loss)(x, 0.1)))(X),
    "linear_transpose": lambda jit: jax.linear_transpose(jit(jnp.cumsum), X)(X),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_transformations(name):
    with xla_spoilt():
        actual = TRANSFORMED[name](compiled)
    assert_same(actual, TRANSFORMED[name](jax.jit), 2e-3, 1e-4)


def test_forward_mode_keeps_no_large_residuals(monkeypatch, runs):
    monkeypatch.setattr("parajax._core._programs._MOST_SPARE_BYTES", 1000)
    assert_same(TRANSFORMED["jvp"](compiled), TRANSFORMED["jvp"](jax.jit), 2e-3)
    assert len(runs) == 2
    assert_same(
        TRANSFORMED["grad of jit"](compiled), TRANSFORMED["grad of jit"](jax.jit), 2e-3, 1e-4
    )


def test_value_and_grad_computes_the_forward_pass_once(runs):
    def func(x):
        return lax.fori_loop(0, 99, lambda _, x: jnp.sqrt(x + 1), x)

    assert_same(jax.value_and_grad(compiled(func))(2.0), jax.value_and_grad(func)(2.0), atol=1e-30)
    assert ["llvm.sqrt" in source for source in runs] == [True, False]


def test_forward_mode_on_a_custom_vjp_is_refused_as_in_jax():
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(parajax.jit(lambda x: relax(clipped(x))), (X,), (X,))


def test_checkify_sees_into_it():
    error, _ = checkify.checkify(compiled(lambda x: jnp.log(relax(x))), checkify.nan_checks)(X)
    assert "nan" in error.get()


def test_a_print_under_a_derivative_comes_once(capsys):
    jax.value_and_grad(compiled(lambda x: jax.debug.print("{}", x) or x * x))(3.0)
    jax.effects_barrier()
    assert capsys.readouterr().out == "3.0\n"


def sweep(vmap, x, **options):
    def step(x, shift):
        weights = jax.nn.softmax(vmap(lambda row: relax(row, shift).sum(), **options)(x))
        return x + weights @ x, None

    return lax.scan(step, x, RATES)[0]


def test_a_parajax_vmap_in_it_is_part_of_the_one_kernel(runs):
    x, func = normal(200, 3), parajax.jit(functools.partial(sweep, parajax.vmap))
    with compiles() as seen:
        actual = func(x)
    assert (seen, len(runs), func.plan(x).engine) == (["simd"], 1, "simd")
    assert_same(actual, sweep(jax.vmap, x), 1e-3, 1e-4)
    assert func.check(x)


def test_the_gradient_of_a_parajax_vmap_keeps_no_term_for_each_row():
    def mean(vmap, table, places):
        return vmap(lambda table, i: jnp.sin(table[i]).sum(), (None, 0))(table, places).mean()

    args = normal(50_000, 4), np.arange(2000) * 7 % 500
    func = compiled(jax.grad(functools.partial(mean, parajax.vmap)))
    assert_same(func(*args), jax.grad(functools.partial(mean, jax.vmap))(*args))
    assert func.lower(*args).compile().memory_analysis().temp_size_in_bytes < 40 * args[0].nbytes


@pytest.mark.parametrize("options", [{"max_memory": "1GB"}, {"engine": "xla"}, {"chunk_size": 8}])
def test_a_map_keeps_its_own_options(options):
    x, func = normal(200, 3), parajax.jit(functools.partial(sweep, parajax.vmap, **options))
    assert "max_memory" in func.plan(x).reason
    assert_same(func(x), sweep(jax.vmap, x), 1e-3, 1e-4)


def test_inside_parajax_vmap():
    x = normal(40, 5)
    assert_same(parajax.vmap(compiled(relax), engine="simd")(x), jax.vmap(relax)(x), 1e-4, 1e-5)


def spread():
    mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.NamedSharding(mesh, jax.P("x"))


LEFT_TO_JAX = {
    "sharded": lambda: (relax, jax.device_put(X, spread())),
    "places arrays": lambda: (lambda x: jax.device_put(relax(x), jax.devices()[1]), X),
    "pure_callback": lambda: (lambda x: relax(jax.pure_callback(np.sin, x, x)), X),
    "mutable array": lambda: (lambda x, r=jax.new_ref(jnp.ones(500)): relax(x * r[...]), X),  # noqa: B008
}


@pytest.mark.parametrize("reason", LEFT_TO_JAX)
def test_where_it_is_jax_jit(reason, runs):
    func, x = LEFT_TO_JAX[reason]()
    plan, actual, expected = parajax.jit(func).plan(x), parajax.jit(func)(x), jax.jit(func)(x)
    assert (plan.engine, runs) == ("xla", [])
    assert reason in plan.reason
    assert "rows" not in str(plan)
    assert_same(actual, expected, 0, 0)
    assert actual.sharding == expected.sharding
    with pytest.raises(ValueError, match=f'engine="row" was given, but .*{reason}'):
        compiled(func)(x)


def test_without_llvmlite(monkeypatch):
    monkeypatch.setattr(_compiler, "unavailable", lambda _: "llvmlite is missing")
    assert parajax.jit(relax).plan(X).reason == "llvmlite is missing"
    assert_same(jax.grad(parajax.jit(loss))(X, 0.1), jax.grad(jax.jit(loss))(X, 0.1), 0, 0)


def test_in_a_program_on_several_devices():
    x = jax.device_put(X, spread())
    assert_same(
        jax.jit(lambda x: parajax.jit(relax)(jnp.asarray(X)) + x)(x), relax(X) + X, 1e-4, 1e-5
    )


def test_results_stay_on_the_device_of_the_arguments():
    x = jax.device_put(X, jax.devices()[2])
    assert compiled(relax)(x).devices() == x.devices()
    assert not compiled(relax)(X).committed


def test_settings_of_jax_hold_after_a_first_call(runs):
    func = parajax.jit(lambda x: jnp.log(relax(x)))
    func(X)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        func(X)
    with jax.disable_jit():
        assert_same(
            parajax.jit(lambda x: x if x > 0 else -x, engine="row")(jnp.float32(-1)), jnp.float32(1)
        )
    with jax.enable_x64():
        assert func(X.astype(float)).dtype == "float64"
    assert len(runs) == 2


def test_check_compares_with_xla(monkeypatch):
    func = compiled(lambda x: {"end": relax(x), "count": (x > 0).sum()})
    assert func.check(X)
    assert "result['count']" in str(func.check(X))
    run = Kernel.run
    monkeypatch.setattr(Kernel, "run", lambda *x: [2 * y for y in run(*x)])
    assert not func.check(X)


def test_lowering_and_abstract_arguments():
    func, like = compiled(relax), jax.ShapeDtypeStruct(X.shape, X.dtype)
    assert "parajax_kernel" in func.lower(like).as_text()
    assert_same(func.lower(like).compile()(X), func(X), 0, 0)
    assert (jax.eval_shape(func, like).shape, func.plan(like).engine) == (X.shape, "row")
    assert_same(jax.export.export(jax.jit(func))(like).call(X), func(X), 1e-4, 1e-5)


def test_code_is_shared_and_can_be_cleared(caplog):
    first = compiled(relax)
    with caplog.at_level(logging.DEBUG, "parajax"), compiles() as seen:
        first(X), first(X), compiled(relax)(X)
    assert seen == ["simd"]
    assert [x.getMessage().count("engine=row") for x in caplog.records] == [1]
    traces = []
    func = compiled(lambda x: traces.append(x) or x)
    func(X), func.clear_cache(), func(X)
    assert len(traces) == 2


def test_pickling():
    func = pickle.loads(pickle.dumps(parajax.jit(relax, static_argnames="rate", engine="row")))
    assert_same(func(X, rate=0.2), relax(X, 0.2), 1e-4, 1e-5)


def test_it_can_take_the_place_of_jax_jit(monkeypatch):
    expected = jax.jit(jax.grad(loss))(X, 0.1)
    monkeypatch.setattr(jax, "jit", parajax.jit)
    assert_same(jax.grad(jax.jit(loss))(X, 0.1), expected, 2e-3, 1e-4)


@needs_posix("setitimer")
def test_a_signal_ends_a_call_that_has_several_threads():
    code = """
        import signal

        def alarm(*_):
            raise TimeoutError

        @parajax.jit(engine="row")
        def spin(x, steps):
            return jax.lax.fori_loop(0, steps, lambda _, x: jnp.sin(jnp.roll(x, 1)) + 1, x)

        x = jnp.zeros(200_000)
        spin(x, 1)
        signal.signal(signal.SIGALRM, alarm)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            spin(x, 2_000_000_000)
        except TimeoutError:
            print(spin.plan(x, 1).threads, spin(x, 1)[0])
    """
    assert run_child(code, devices=2).stdout.split() == ["2", "1.0"]


def test_a_second_process_finds_the_code(tmp_path):
    code = """
        from parajax._compiler import _driver
        if sys.argv[1] == "again":
            _driver.read_program = _driver.write_code = None
        double = jax.vmap(lambda x: jax.lax.while_loop(lambda y: y < 1e9, lambda y: 2 * y, x))
        print(parajax.jit(double, engine="simd")(jnp.ones(10_000))[0] == 2**30)
    """
    folder = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    for run in ("first", "again"):
        assert run_child(code, arguments=[run], **folder).stdout.strip() == "True"


def expected_ms(plan, engine):
    return float(re.search(rf"{engine} ([\d,.]+) ms", str(plan))[1].replace(",", ""))


def test_a_plan_shows_the_time_by_which_the_compiler_lost(monkeypatch):
    monkeypatch.setattr(_choice, "_counted_seconds", lambda *_: 100.0)
    plan = parajax.jit(lambda x: relax(x, 0.3)).plan(jnp.ones(5000))
    assert plan.engine == "xla"
    assert expected_ms(plan, "row") > 50_000


def test_auto_knows_that_xla_is_slow_at_a_kernel_s_gradient_in_a_loop():
    def size(w, x):
        return jnp.sum(lax.conv_general_dilated(x, w, (1,), "SAME", None, None, axes) ** 2)

    def train(w, x):
        return lax.fori_loop(0, 10, lambda _, w: w - 1e-9 * jax.grad(size)(w, x), w)

    axes = "NHC", "HIO", "NHC"
    plan = parajax.jit(train).plan(normal(5, 16, 16), normal(8, 500, 16))
    assert expected_ms(plan, "xla") > 5 * expected_ms(plan, plan.engine)
