"""What differs between the supported versions of JAX, and what is guessed about it and Equinox.

A guess rests on no public interface, so each has a test that fails when it stops holding.
"""

import contextlib
import ctypes
import functools
import importlib
import inspect
import logging
import os
import re
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal

import jax
import jax.extend.core
import numpy as np
from jax.extend import linear_util
from jax.interpreters import mlir, partial_eval

from . import _signals
from ._messages import is_library_file

JAX_VERSION: tuple[int, ...] = tuple(jax.__version_info__[:3])

# JAX's own, even if the user goes on to set `jax.vmap = parajax.vmap`.
jax_vmap, jax_jit = jax.vmap, jax.jit

# Moved from `jax.core` to `jax.extend.core` in 0.10. Ends with support for 0.9.
_core: Any = jax.extend.core if JAX_VERSION >= (0, 10) else jax.core
find_top_trace = _core.find_top_trace

# What `jax.set_mesh` takes to mean no mesh. Ends with support for 0.9.
_NO_MESH: Any = None if JAX_VERSION >= (0, 10) else jax.sharding.Mesh(np.empty((), object), ())

# Batched LAPACK calls hand work to XLA's CPU thread pool and wait for it. When every thread of
# the pool is running a device, nothing is left to do that work. Ends with support for 0.11.1.
BATCHED_LAPACK_CAN_HANG = (0, 10) <= JAX_VERSION < (0, 11, 2)
# Calls with less work (matrices x side^3) than this stay on their own thread. The least that was
# seen to leave it is 7 times as much: `eigh` of four 24 x 24 matrices.
MATRIX_WORK_LIMIT = 1 << 13

# Whether XLA gives the lines of a sort to several threads. Ends with support for 0.11.
SORTS_IN_PARALLEL = JAX_VERSION >= (0, 12)

# JAX's own LAPACK takes a pivot that is NaN for a failure, and SciPy's goes on with it. Ends with
# support for 0.11.
CHOLESKY_FAILS_AT_NAN = JAX_VERSION >= (0, 12)

# Whether XLA takes `tile(constants, 2)` for a constant, and so multiplies by its reciprocal in
# place of dividing. Ends with support for 0.11.
TILES_ARE_FOLDED = JAX_VERSION < (0, 12)

# The functions that get and set the threads of the libraries that SciPy comes with.
_BLAS_THREADS = "scipy_openblas_{}et_num_threads", "openblas_{}et_num_threads"

# A wrapper around `Jaxpr` until 0.12, which merges the two. Ends with support for 0.11.
ClosedJaxpr: Any = vars(jax.extend.core).get("ClosedJaxpr", jax.extend.core.Jaxpr)
JAXPR_CLASSES = (ClosedJaxpr, jax.extend.core.Jaxpr)


def open_jaxpr(value: Any) -> Any:
    """Return the `Jaxpr` that `value` is or holds, or None if it is something else."""
    if isinstance(value, ClosedJaxpr):
        return value.jaxpr
    return value if isinstance(value, jax.extend.core.Jaxpr) else None


def expanded(jaxpr: Any) -> Any:
    """A jaxpr with functions such as `einsum` written out, which from 0.12 are one equation."""
    if JAX_VERSION >= (0, 12) and jaxpr.is_high:
        with _signals.suppress(Exception), without_trace_or_mesh():
            found = vars(partial_eval)["lower_jaxpr2"](jaxpr)
            return found if len(found.invars) == len(jaxpr.invars) else jaxpr
    return jaxpr


# Calls a function. JAX cannot see into it, so it drops none of its arguments.
_opaque: Any = jax.extend.core.Primitive("parajax_opaque")
_opaque.multiple_results = True
_opaque.def_abstract_eval(lambda *_, closed: closed.out_avals)
mlir.register_lowering(
    _opaque, mlir.lower_fun(lambda *xs, closed: jax.extend.core.jaxpr_as_fun(closed)(*xs))
)


def lower_with_constants_inside(traced: jax.stages.Traced, rules: Any = None) -> Any:
    """Lower for the CPU. From 0.12, closed-over arrays would otherwise become extra arguments.

    From then on, JAX's caches also never free a program that is lowered with `keep_unused`.
    `rules` has pairs of a primitive and a rule to use in the place of its own.
    """
    closed = traced.jaxpr
    # JAX must see into a program with functions that it has yet to expand, such as `searchsorted`.
    if JAX_VERSION >= (0, 12) and closed.out_avals and not (closed.effects or closed.is_high):
        traced = jax_jit(functools.partial(_opaque.bind, closed=closed)).trace(*closed.in_avals)
    parameters = mlir.LoweringParameters(rules, hoist_constants_as_args=False)
    return traced.lower(lowering_platforms=("cpu",), _private_parameters=parameters)


@functools.cache
def _debug_info() -> Any:
    return jax.make_jaxpr(lambda: ())().jaxpr.debug_info._replace(arg_names=None, result_paths=None)


def trace_flat(
    func: Callable[..., Sequence[Any]], avals: Sequence[Any], name: str, names: Sequence[str] | None
) -> tuple[Any, list[Any]]:
    """`jax.make_jaxpr` in a third of its time. Errors call the function and its inputs by name."""
    if (trace := vars(partial_eval).get("trace_to_jaxpr_dynamic")) is None:
        closed = jax.make_jaxpr(func)(*avals)
        return closed.jaxpr, list(closed.consts)
    info = _debug_info()._replace(
        traced_for="parajax", func_src_info=name, arg_names=names and tuple(names)
    )
    jaxpr, _, consts = trace(linear_util.wrap_init(func, debug_info=info), avals)
    return jaxpr, list(consts)


@functools.cache
def array_class() -> type:
    """That of plain JAX arrays. Testing for it takes a third of `isinstance`'s time."""
    with without_trace_or_mesh():
        return type(jax.device_put(np.int32(0)))


@functools.cache
def quick_settings() -> Callable[[], Hashable] | None:
    """jaxlib's own function for all settings by which `jit` tells its traces apart."""
    with _signals.suppress(Exception):
        from jaxlib import _jax

        read: Callable[[], Hashable] = _jax.config.trace_context
        with jax.enable_x64(True), jax.default_device("cpu"):
            both = read()
            with jax.enable_x64(False):
                narrow = read()
            with jax.default_device(None):
                return read if len({both, narrow, read()}) == 3 else None
    return None


def environment_reader(name: str) -> Callable[[], object]:
    """A function whose value changes with a variable, in a tenth of `os.environ.get`'s time."""
    return functools.partial(vars(os.environ)["_data"].get, os.environ.encodekey(name))


def host_callbacks(lowered: Any) -> list[Any]:
    """The Python functions that a lowered program calls, by the numbers that it gives them."""
    return list(lowered._lowering.compile_args["host_callbacks"])


def retyped(x: jax.Array, *, weak: bool, committed: bool) -> jax.Array:
    """The same buffer on one device. JAX's own ways there compile anew for each shape."""
    if x.weak_type == weak and x.committed == committed:
        return x
    make: Any = type(x)
    array: jax.Array = make(jax.typeof(x).update(weak_type=weak), x.sharding, [x], committed)
    return array


def from_numpy(x: Any, device: Any, *, weak: bool, committed: bool) -> jax.Array:
    """`jax.device_put` without its way through Python, which takes ten times as long."""
    if (put := _direct_put(device)) is None:
        return retyped(jax.device_put(x, device), weak=weak, committed=committed)
    try:
        return put(x, weak, committed)
    except jax.errors.JaxRuntimeError:  # a guard takes it for a transfer, though nothing moves
        with jax.transfer_guard_host_to_device("allow"):
            return put(x, weak, committed)


@functools.cache
def _direct_put(device: Any) -> Callable[[Any, bool, bool], jax.Array] | None:
    """jaxlib's own function, if it still does what it did."""
    probe = np.arange(3, dtype=np.int32)
    with _signals.suppress(Exception), without_trace_or_mesh(), jax.transfer_guard("allow"):
        from jaxlib import xla_client

        sharding = jax.device_put(probe, device).sharding
        batched: Any = xla_client.batched_device_put
        aval_of = functools.lru_cache(maxsize=256)(jax.core.ShapedArray)

        def put(x: Any, weak: bool, committed: bool) -> jax.Array:
            aval = aval_of(x.shape, x.dtype, weak_type=weak)
            array: jax.Array = batched(aval, sharding, [x], [device], committed)
            return array

        y = put(probe, True, False)
        if (y.tolist(), y.weak_type, y.committed) == (probe.tolist(), True, False):
            return put
    return None


@functools.cache
def lapack_handlers() -> dict[str, int]:
    """The addresses of jaxlib's FFI handlers for LAPACK, by the targets that JAX lowers to."""
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    address_of = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))
    name_of = name(("PyCapsule_GetName", ctypes.pythonapi))
    with _signals.suppress(Exception):
        from jaxlib import lapack

        found = lapack.registrations()["cpu"]
        return {target: address_of(x, name_of(x)) for target, x, is_ffi in found if is_ffi}
    return {}


def start_lapack() -> tuple[int, int]:
    """Prepare the handlers. Gives the functions that get and set their BLAS's threads, or zeros.

    Until 0.12 they use SciPy's LAPACK, and from then on one that has no threads.
    """
    from jaxlib import lapack

    prepare: Any = lapack.prepare_lapack_call
    prepare("potrf_ffi", np.dtype(np.float32))
    if JAX_VERSION < (0, 12):
        with _signals.suppress(Exception):
            blas = ctypes.CDLL(importlib.import_module("scipy.linalg.cython_blas").__file__)
            for pattern in _BLAS_THREADS:
                if hasattr(blas, pattern.format("s")):
                    found = (blas[pattern.format(x)] for x in "gs")
                    first, second = (ctypes.cast(x, ctypes.c_void_p).value or 0 for x in found)
                    return first, second
    return 0, 0


def is_checkifying() -> bool:
    """`checkify` adds its checks by running through a jaxpr, and offers no public hook."""
    return _is_within(lambda code: code.co_name.startswith("checkify_jaxpr"))


def is_traced_for_checkify() -> bool:
    """Whether `checkify` is tracing a function, which it does before it adds its checks."""
    return _is_within(lambda code: code.co_qualname == "checkify.<locals>.checked_fun")


def _is_within(is_wanted: Callable[[types.CodeType], bool]) -> bool:
    frame = inspect.currentframe()
    while frame is not None and not is_wanted(frame.f_code):
        frame = frame.f_back
    return frame is not None


@contextlib.contextmanager
def without_trace_or_mesh() -> Iterator[None]:
    with jax.core.eval_context(), contextlib.ExitStack() as stack:
        try:
            stack.enter_context(jax.set_mesh(_NO_MESH))
        except ValueError:  # it refuses under a `vmap` with an axis name, and in 0.8 under any
            stack.enter_context(jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())))
        yield


def is_typed_literal(x: object) -> bool:
    """Whether it is one of the numbers and NumPy arrays to which JAX has attached a type."""
    return type(x).__module__.startswith("jax.") and type(x).__name__.startswith("Typed")


def is_differentiated(x: object) -> bool:
    """Whether `grad` or `jvp` is taking a derivative by `x`. JAX exports only one of these."""
    return type(x).__name__ in ("JVPTracer", "LinearizeTracer")


_TRACE_KINDS = {
    **dict.fromkeys(("JVPTrace", "LinearizeTrace", "JaxprTrace"), "derivative"),
    "BatchTrace": "batch",
    "DynamicJaxprTrace": "staging",
}


def trace_kind(trace: object) -> str:
    """JAX exports few of the classes of its traces. That of `jet`, for one, is "other"."""
    return _TRACE_KINDS.get(type(trace).__name__, "other")


EffectKind = Literal["axis", "check", "ordered", "callback", "write", "local", "other"]
_EFFECT_KINDS: dict[str, EffectKind] = {
    "NamedAxis": "axis",  # a collective
    "Error": "check",
    "Ordered": "ordered",
    "Debug": "callback",
    "IO": "callback",
    "Write": "write",  # to a mutable array from outside
    "Accum": "write",
    "Internal": "local",  # a mutable array that is made inside
}


def effect_kind(effect: Hashable) -> EffectKind:
    """JAX exports none of the classes of its effects."""
    name = type(effect).__name__
    return next((kind for start, kind in _EFFECT_KINDS.items() if name.startswith(start)), "other")


_SOLVERS = re.compile(r"[/\\](equinox|diffrax|lineax|optimistix)[/\\]")
# Equinox's thin wrappers, which act for whoever called them.
_WRAPPERS = re.compile(r"[/\\]equinox[/\\]_(unvmap|ad|module[/\\]\w+)\.py$")


def _author(eqn: Any) -> str:
    """The file, outside JAX, whose code asked for `eqn`."""
    traceback = eqn.source_info.traceback
    files = (code.co_filename for code in (traceback.raw_frames()[0] if traceback else ()))
    return next((x for x in files if not is_library_file(x) and not _WRAPPERS.search(x)), "")


def is_from_a_solver(eqn: Any) -> bool:
    """Whether Equinox or a solver built on it wrote `eqn`, for its own loops."""
    return bool(_SOLVERS.search(_author(eqn)))


def is_equinox_error(place: str) -> bool:
    """Whether a file, a location or a lowered function's name is that of `equinox.error_if`."""
    return bool(re.search(r"equinox[/\\]+_errors\.py|^branched_error_if", place))


def raises_for_equinox(eqn: Any) -> bool:
    return is_equinox_error(_author(eqn))


def sees_all_rows(eqn: Any) -> bool:
    """Whether `eqn` is one of Equinox's operations that reduce over a `vmap`'s axis."""
    return bool(eqn.primitive.name.startswith("unvmap_"))


def uses_one_key(eqn: Any) -> bool:
    """Under `vmap`, the `rbg` generators draw for the whole batch from its first key."""
    if eqn.primitive.name == "rng_bit_generator":
        return True
    if not eqn.primitive.name.startswith("random_") or not eqn.invars:
        return False
    generator, draws = str(eqn.invars[0].aval.dtype), ("random_bits", "random_gamma")
    unsafe = generator == "key<urbg>" and eqn.primitive.name in ("random_split", "random_fold_in")
    return unsafe or ("rbg" in generator and eqn.primitive.name in draws)


# The primitives of `jax.debug`, which `vmap` copies for each row.
DEBUG_PRIMITIVES = ("debug_callback", "debug_print")
# The parameters of `custom_jvp` and `custom_vjp` calls that are new objects in every trace.
DERIVATIVE_RULES = frozenset(("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"))


def calls_out(eqn: Any) -> bool:
    """Whether `eqn` runs Python or other foreign code, which may take any time."""
    return is_callback(eqn) or eqn.primitive.name in ("ffi_call", "pallas_call")


def may_raise(eqn: Any) -> bool:
    return calls_out(eqn) or "callback" in eqn.primitive.name


def is_callback(eqn: Any) -> bool:
    """Whether `eqn` runs Python, for any other purpose than raising Equinox's errors."""
    name = eqn.primitive.name
    return ("callback" in name or name in DEBUG_PRIMITIVES) and not raises_for_equinox(eqn)


def is_from_a_library(jaxpr: Any) -> bool:
    """Whether the function that was traced is JAX's or this package's."""
    return is_library_file(jaxpr.debug_info.func_src_info.partition(" at ")[2])


def equation_settings(eqn: Any) -> Hashable:
    """The settings under which `eqn` was written, as far as they bear on its values."""
    context = eqn.ctx
    has_names = hasattr(context, "threefry_partitionable")  # ends with support for 0.11
    return (
        (context.threefry_partitionable, context.compute_type)
        if has_names
        else tuple(context.configs)
    )


def is_under_vmap(eqn: Any) -> bool:
    stack = eqn.source_info.name_stack.stack
    return any(type(entry).__name__ == "Transform" and entry.name == "vmap" for entry in stack)


def is_sparse(node: object) -> bool:
    """`jax.vmap` has rules of its own for these pytrees."""
    return type(node).__module__.startswith("jax.experimental.sparse")


def callback_loggers() -> list[logging.Logger]:
    """Those to which JAX writes the traceback of a callback that fails."""
    names = list(logging.root.manager.loggerDict)
    return [
        logging.getLogger(x) for x in names if re.fullmatch(r"jax\..*\.(callback|debugging)", x)
    ]


def operation(eqn: Any) -> tuple[str, Any]:
    """Its name and parameters. From 0.12, some of `jax.numpy`'s functions share one primitive."""
    if eqn.primitive.name == "call_hi_primitive":
        inner = eqn.params.get("_prim")
        if type(inner).__module__.startswith("jax."):
            return type(inner).__name__, inner.params
    return eqn.primitive.name, eqn.params


def indexed_axes(eqn: Any) -> list[int]:
    """The axes of a mutable array that a read or a write does not take whole."""
    shape = eqn.invars[0].aval.shape
    steps = eqn.params["tree"].unflatten(eqn.invars[1 if eqn.primitive.name == "get" else 2 :])
    if len(steps) != 1 or not hasattr(steps[0], "indices"):
        return list(range(len(shape))) if steps else []
    spans = [
        [getattr(x, name, None) for name in ("start", "size", "stride")] for x in steps[0].indices
    ]
    return [axis for axis, span in enumerate(spans) if span != [0, shape[axis], 1]]
