"""Each guess about JAX and Equinox, so that it shows here when one stops holding."""

import gc
import re
import weakref

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback, jet, sparse
from jax.extend.core import Primitive
from jax.interpreters import partial_eval

from parajax._base import _compat
from parajax._jaxprs import _context
from parajax._jaxprs._walk import all_equations, inner_jaxprs

REF = jax.new_ref(jnp.float32(0))


def equations(func, prefix=""):
    found = all_equations(jax.make_jaxpr(func)(jnp.ones(3)).jaxpr)
    return [eqn for eqn in found if eqn.primitive.name.startswith(prefix)]


@pytest.mark.parametrize(
    ("func", "kind"),
    [
        (lambda x: lax.psum(x, "i"), "axis"),
        (lambda x: lax.axis_index("i"), "axis"),
        (lambda x: checkify.check(x > 0, "negative"), "check"),
        (lambda x: jax.debug.print("{}", x, ordered=True), "ordered"),
        (lambda x: io_callback(print, None, x, ordered=True), "ordered"),
        (lambda x: jax.debug.print("{}", x), "callback"),
        (lambda x: io_callback(print, None, x), "callback"),
        (lambda x: REF.__setitem__(..., x), "write"),
        (lambda x: jax.ref.addupdate(REF, ..., x), "write"),
        (lambda x: jax.new_ref(x)[...], "local"),
    ],
)
def test_the_kinds_of_effects(func, kind):
    effects = jax.make_jaxpr(func, axis_env=[("i", 2)])(jnp.float32(1)).effects
    assert set(map(_compat.effect_kind, effects)) == {kind}


def test_checkify_is_seen_on_the_stack():
    seen, probe = [], Primitive("probe")
    probe.def_abstract_eval(lambda x: x)
    bind = probe.bind
    probe.bind = lambda x: seen.append(_compat.is_checkifying()) or bind(x)
    jax.eval_shape(checkify.checkify(lambda x: probe.bind(x)), 1.0)
    assert seen == [False, True]  # while it is traced, and while the checks are added


def test_checkify_is_seen_while_it_traces():
    seen = []
    for transform in (checkify.checkify, jax.jit):
        transform(lambda: seen.append(_compat.is_traced_for_checkify()))()
    assert seen == [True, False]


@pytest.mark.parametrize(
    ("transform", "kinds"),
    [
        (jax.jit, {"staging"}),
        (jax.vmap, {"batch"}),
        (jax.grad, {"derivative"}),
        (lambda func: lambda x: jax.jvp(func, (x,), (x,)), {"derivative"}),
        (lambda func: lambda x: jet.jet(func, (x,), ([x],)), {"other"}),
    ],
)
def test_the_kinds_of_traces(transform, kinds):
    seen = set()
    transform(
        lambda x: seen.update(_context.transformations()) or lax.reduce_sum(x, range(x.ndim))
    )(jnp.ones(3))
    assert seen == kinds


def test_who_wrote_an_operation():
    def solve(y):
        term = diffrax.ODETerm(lambda t, y, _: -y)
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.1, y).ys

    of_solver = equations(solve, "unvmap_")
    assert of_solver
    assert all(map(_compat.is_from_a_solver, of_solver))
    (own,) = equations(lambda x: eqx.internal.unvmap_any(x > 0), "unvmap_")
    assert not _compat.is_from_a_solver(own)
    error, *_ = equations(lambda x: eqx.error_if(x, x < 0, "negative"), "pure_callback")
    (call,) = equations(lambda x: jax.pure_callback(np.sin, x, x), "pure_callback")
    assert (_compat.raises_for_equinox(error), _compat.raises_for_equinox(call)) == (True, False)
    assert (_compat.is_callback(error), _compat.is_callback(call)) == (False, True)


def test_equinox_s_error_is_known_in_a_lowered_program():
    lowered = jax.jit(lambda x: eqx.error_if(x, x < 0, "negative")).lower(1.0)
    functions = re.findall(r"func.func private @(\w+)", lowered.as_text())
    assert any(map(_compat.is_equinox_error, [*functions, lowered.as_text(debug_info=True)]))
    assert not _compat.is_equinox_error(jax.jit(jnp.sin).lower(1.0).as_text(debug_info=True))


@pytest.mark.parametrize("name", ["unvmap_any", "unvmap_all", "unvmap_max"])
def test_what_sees_all_rows(name):
    reduce = getattr(eqx.internal, name)
    found = equations(lambda x: reduce(x.astype(int if name == "unvmap_max" else bool)))
    assert list(map(_compat.sees_all_rows, found)) == [False, True]


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg", "unsafe_rbg"])
@pytest.mark.parametrize(
    "use", [jax.random.bits, lambda key: jax.random.key_data(jax.random.split(key))]
)
def test_which_generators_use_one_key(generator, use):
    keys = jax.random.split(jax.random.key(0, impl=generator), 3)
    mixes = not np.array_equal(jax.vmap(use)(keys)[2], use(keys[2]))
    found = all_equations(jax.make_jaxpr(use)(keys[0]).jaxpr)
    assert any(map(_compat.uses_one_key, found)) == mixes


def test_the_primitives_that_call_out():
    debugging = equations(lambda x: jax.debug.print("{}", x) or jax.debug.callback(print, x))
    assert all(eqn.primitive.name in _compat.DEBUG_PRIMITIVES for eqn in debugging)
    foreign = equations(lambda x: jax.ffi.ffi_call("f", x)(jax.pure_callback(np.sin, x, x)))
    assert list(map(_compat.calls_out, [*debugging, *foreign])) == [True] * 4
    assert not any(map(_compat.calls_out, equations(lambda x: eqx.error_if(x, x < 0, "!"))))


def test_the_parameters_that_hold_derivative_rules():
    backwards = jax.custom_vjp(lambda x: x)
    backwards.defvjp(lambda x: (x, None), lambda _, g: (g,))
    for eqn in equations(lambda x: backwards(jax.nn.relu(x)), "custom_"):
        others = eqn.params.keys() - _compat.DERIVATIVE_RULES
        assert others <= {"call_jaxpr", "num_consts", "symbolic_zeros"}


def test_whose_function_was_traced():
    theirs, mine = (equations(f)[0] for f in (jnp.cumsum, jax.jit(lambda x: x + 1)))
    assert _compat.is_from_a_library(inner_jaxprs(theirs)[0])
    assert not _compat.is_from_a_library(inner_jaxprs(mine)[0])


def test_vmap_leaves_its_mark():
    found = equations(lambda x: lax.cos(jax.vmap(lax.sin)(x)))
    assert list(map(_compat.is_under_vmap, found)) == [True, False]


def test_sparse_arrays():
    assert _compat.is_sparse(sparse.BCOO.fromdense(jnp.eye(2)))
    assert not _compat.is_sparse(jnp.eye(2))


def test_a_failing_callback_logs_to_a_known_logger(caplog):
    with pytest.raises(Exception, match="division"):
        jax.pure_callback(lambda x: 1 / 0, jnp.ones(1), jnp.ones(1)).block_until_ready()
    names = {record.name for record in caplog.records}
    assert names
    assert names <= {logger.name for logger in _compat.callback_loggers()}


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("committed", [True, False])
def test_arrays_from_numpy(direct, committed, monkeypatch):
    device = jax.devices()[1]
    assert _compat._direct_put(device) is not None
    if not direct:
        monkeypatch.setattr(_compat, "_direct_put", lambda device: None)
    y = _compat.from_numpy(np.ones(3, "f4"), device, weak=True, committed=committed)
    assert (y.tolist(), y.weak_type, y.committed, y.devices()) == (
        [1] * 3,
        True,
        committed,
        {device},
    )


def test_the_axes_that_a_mutable_array_is_indexed_along():
    def func(x):
        ref = jax.new_ref(jnp.outer(x, x))
        ref[:, 1] = x
        return ref[1:], ref[...], ref[x.argmax(), :]

    found = equations(func, ("get", "swap"))
    assert list(map(_compat.indexed_axes, found)) == [[1], [0], [], [0]]


def test_a_lowering_keeps_its_arguments_and_is_freed():
    x = jax.ShapeDtypeStruct((3,), jnp.float32)
    lowered = _compat.lower_with_constants_inside(
        jax.jit(lambda _, y: [y * np.arange(3)], keep_unused=True).trace(x, x)
    )
    module = lowered.compiler_ir("stablehlo")
    assert len(module.body.operations[0].arguments) == 2
    alive = weakref.ref(module)
    del lowered, module
    gc.collect()
    gc.collect()
    assert alive() is None


def test_the_quick_way_to_trace():
    assert "trace_to_jaxpr_dynamic" in vars(partial_eval)
    table, aval = jnp.arange(3.0), jax.typeof(jnp.ones(3))
    jaxpr, consts = _compat.trace_flat(lambda x: [x * table], [aval], "scale", ["`x`"])
    assert jax.core.eval_jaxpr(jaxpr, consts, table)[0].tolist() == [0, 1, 4]
    with pytest.raises(TypeError, match=r"(?s)function scale for parajax.*argument `x`"):
        _compat.trace_flat(lambda x: [bool(x[0])], [aval], "scale", ["`x`"])


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.enable_x64(True),
        lambda: jax.default_matmul_precision("highest"),
        lambda: jax.threefry_partitionable(False),
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: jax.default_device(jax.devices()[1]),
        lambda: jax.set_mesh(jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))),
        lambda: _context._nested(True),
    ],
)
def test_the_quick_way_to_read_jax_s_settings(setting):
    read = _compat.quick_settings()
    before = read()
    with setting():
        assert read() != before
    assert read() == before


def test_the_quick_way_to_read_the_environment(monkeypatch):
    read = _compat.environment_reader("PARAJAX_ANYTHING")
    assert read() is None
    monkeypatch.setenv("PARAJAX_ANYTHING", "1")
    assert read() is not None


def test_the_class_of_arrays():
    assert type(jnp.ones(3)) is _compat.array_class()


def test_the_settings_of_an_equation():
    (usual,), (again,) = (equations(lambda x: -x) for _ in range(2))
    with jax.threefry_partitionable(False):
        (other,) = equations(lambda x: -x)
    usual, again, other = map(_compat.equation_settings, (usual, again, other))
    assert usual == again != other
