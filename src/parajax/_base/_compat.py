"""Every difference between the supported JAX versions."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend.core
import numpy as np
from jax.interpreters import mlir

JAX_VERSION: tuple[int, ...] = tuple(jax.__version_info__[:3])

# Moved from `jax.core` to `jax.extend.core` in 0.10. Ends with support for 0.9.
_core: Any = jax.extend.core if JAX_VERSION >= (0, 10) else jax.core
get_opaque_trace_state = _core.get_opaque_trace_state

# What `jax.set_mesh` takes to mean no mesh. Ends with support for 0.9.
_NO_MESH: Any = None if JAX_VERSION >= (0, 10) else jax.sharding.Mesh(np.empty((), object), ())

# Batched LAPACK calls hand work to XLA's CPU thread pool and wait for it. When every thread of
# the pool is running a device, nothing is left to do that work. Ends with support for 0.11.1.
BATCHED_LAPACK_CAN_HANG = (0, 10) <= JAX_VERSION < (0, 11, 2)

# From 0.12, XLA compiles a CPU loop over small arrays into one kernel, so the best chunk for a
# cheap loop body is smaller. Ends with support for 0.11.
SMALL_LOOPS_ARE_FUSED = JAX_VERSION >= (0, 12)


# A wrapper around `Jaxpr` until 0.12, which merges the two. Ends with support for 0.11.
ClosedJaxpr: Any = vars(jax.extend.core).get("ClosedJaxpr", jax.extend.core.Jaxpr)


def open_jaxpr(value: Any) -> Any:
    """Return the `Jaxpr` that `value` is or holds, or None if it is something else."""
    if isinstance(value, ClosedJaxpr):
        return value.jaxpr
    return value if isinstance(value, jax.extend.core.Jaxpr) else None


def lower_with_constants_inside(traced: jax.stages.Traced) -> Any:
    """Lower for the CPU. From 0.12, closed-over arrays would otherwise become extra arguments."""
    parameters = mlir.LoweringParameters(hoist_constants_as_args=False)
    return traced.lower(lowering_platforms=("cpu",), _private_parameters=parameters)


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
    return put(x, weak, committed)


@functools.cache
def _direct_put(device: Any) -> Callable[[Any, bool, bool], jax.Array] | None:
    """jaxlib's own function, if it still does what it did."""
    probe = np.arange(3, dtype=np.int32)
    with contextlib.suppress(Exception), without_trace_or_mesh():
        from jaxlib import xla_client

        sharding = jax.device_put(probe, device).sharding
        batched: Any = xla_client.batched_device_put

        def put(x: Any, weak: bool, committed: bool) -> jax.Array:
            aval = jax.core.ShapedArray(x.shape, x.dtype, weak_type=weak)
            array: jax.Array = batched(aval, sharding, [x], [device], committed)
            return array

        y = put(probe, True, False)
        if (y.tolist(), y.weak_type, y.committed) == (probe.tolist(), True, False):
            return put
    return None


def is_checkifying() -> bool:
    """`checkify` adds its checks by running through a jaxpr, and offers no public hook."""
    frame = inspect.currentframe()
    while frame is not None and not frame.f_code.co_name.startswith("checkify_jaxpr"):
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


def is_differentiated(x: object) -> bool:
    """Whether `grad` or `jvp` is taking a derivative by `x`. JAX exports only one of these."""
    return type(x).__name__ in ("JVPTracer", "LinearizeTracer")
