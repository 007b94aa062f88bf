"""A kernel's call as a step of a traced program."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .. import _compiler
from .._base import _compat, _cpu
from .._base._arrays import Array, ceil_div, deinterleave
from . import _sums
from ._devices import AXIS
from ._job import Job
from ._once import Once

# With this many, the last stripes to finish leave few threads idle.
_STRIPES_PER_THREAD = 64
_LINE_ROWS = 64  # so many rows of any dtype fill whole cache lines
# In additions: a few seconds even for a scalar loop. XLA waits 40 for a device, and then aborts.
_MOST_WORK_BEFORE_A_COLLECTIVE = 1e9


def stripe(kernel: _compiler.Kernel, rows: int, threads: int) -> int:
    """The rows that a thread takes at a time."""
    if threads == 1:
        return rows
    share, lines = rows // (threads * _STRIPES_PER_THREAD), math.lcm(kernel.lanes, _LINE_ROWS)
    return share // lines * lines or max(share // kernel.lanes, 1) * kernel.lanes


def sinks(job: Job, rows: int) -> tuple[_compiler.Output, ...]:
    return tuple(_compiler.Output(p.full_shape(rows), p.dtype, p.mapped) for p in job.outputs)


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    """JAX's caches hold on to a primitive's parameters, unless they are callable."""

    kernel: _compiler.Kernel
    sinks: tuple[_compiler.Output, ...]
    threads: int
    rows: int | None  # if it computes them all, and not a device's part
    may_take_long: bool = False

    def __call__(self, limits: Array, *inputs: Array) -> list[Array]:
        parts, failed = _compiler.call(
            self.kernel, inputs, self.sinks, self.threads, limits, padded=self.rows is None
        )
        pairs = zip(self.sinks, parts, strict=True)
        return [*(y if x.mapped else _sums.of_terms(y) for x, y in pairs), failed]


def on_all_rows(
    job: Job, kernel: _compiler.Kernel, threads: int, rows: int, operands: Sequence[Array]
) -> tuple[list[Array], Array]:
    """The outputs, and a flag that is set if they are void and XLA has to compute them."""
    size = stripe(kernel, rows, threads)
    is_short = job.root.cost.bounded and job.work(rows) < _MOST_WORK_BEFORE_A_COLLECTIVE
    call = _Call(kernel, sinks(job, rows), threads, rows, not is_short)
    limits = np.array([0, size, size, rows, 0], np.int32)
    *outputs, failed = _primitive.bind(limits, *operands, call=call)
    return outputs, failed


def on_some_rows(
    job: Job,
    kernel: _compiler.Kernel,
    limits: Sequence[Array],
    rows: int,
    operands: Sequence[Array],
) -> tuple[list[Array], Array]:
    """The same for the stripes of one device, whose outputs have room for `rows` rows."""
    range_ = jnp.stack([jnp.asarray(x, jnp.int32) for x in limits])
    call = _Call(kernel, sinks(job, rows), 1, None)
    *outputs, failed = _primitive.bind(range_, *operands, call=call)
    return outputs, failed


def _decline(*_: Array, call: _Call) -> list[Array]:
    return [*(jnp.zeros(x.shape, x.dtype) for x in call.sinks), jnp.array(True)]


class _Primitive(Primitive):
    multiple_results = True

    def bind(self, *operands: Array, **params: Any) -> Any:
        bind: Any = super().bind
        return _decline(**params) if _compat.is_checkifying() else bind(*operands, **params)


_primitive: Any = _Primitive("parajax_engine")


def _run_on_devices(count: int, inputs: Sequence[Array], call: _Call) -> list[Array]:
    """In a program for several devices, each would otherwise compute all rows."""
    rows, used = call.rows or 0, min(count, call.threads)
    size = stripe(call.kernel, rows, used)
    room = ceil_div(rows, used * size) * size
    own = tuple(x._replace(shape=(room, *x.shape[1:])) if x.mapped else x for x in call.sinks)

    def on_device(*inputs: Array) -> list[Array]:
        first = jnp.where(lax.axis_index(AXIS) < used, lax.axis_index(AXIS) * size, rows)
        limits = jnp.asarray([first, used * size, size, rows, 0], jnp.int32)
        *outputs, failed = _Call(call.kernel, own, 1, None)(limits, *inputs)
        joined = [
            deinterleave(lax.all_gather(y, AXIS)[:used], rows, size)
            if x.mapped
            else lax.psum(y, AXIS)
            for x, y in zip(own, outputs, strict=True)
        ]
        return [*joined, lax.pmax(failed, AXIS) if call.kernel.can_fail else failed]

    return _on_each_device(count, on_device, inputs)


def _run_once(count: int, inputs: Sequence[Array], call: _Call) -> list[Array]:
    """The same with no collective, at the price of a call to Python on each device."""
    rows = call.rows or 0
    size = stripe(call.kernel, rows, call.threads)
    once = Once(lambda xs: call.kernel.run(xs, call.sinks, call.threads, (0, size, size, rows, 0)))

    def compute(_: object, outputs: Sequence[Array], *inputs: Array) -> None:
        *targets, failed = map(np.asarray, outputs)
        failed[...] = (parts := once(list(map(np.asarray, inputs)))) is None
        for sink, target, y in zip(call.sinks, targets, parts or (), strict=False):
            target[...] = y if sink.mapped else _sums.of_parts(list(y), sink.dtype)

    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in _abstract_eval(call=call)]
    on_device = buffer_callback(compute, types, has_side_effect=call.kernel.calls_back)
    *outputs, failed = _on_each_device(count, on_device, inputs)
    return [*outputs, failed if call.kernel.can_fail else jnp.array(False)]


def _on_each_device(
    count: int, func: Callable[..., list[Array]], inputs: Sequence[Array]
) -> list[Array]:
    mesh = jax.sharding.AbstractMesh((count,), (AXIS,), axis_types=(jax.sharding.AxisType.Auto,))
    with jax.sharding.use_abstract_mesh(mesh):
        return list(
            jax.shard_map(func, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)(*inputs)
        )


def _lower(context: Any, *operands: Any, call: _Call) -> Any:
    module = context.module_context
    count = getattr(module.axis_context, "num_devices", 1)  # within a `shard_map`, it has none

    def run(limits: Array, *inputs: Array) -> list[Array]:
        if module.lowering_parameters.for_export or tuple(module.platforms) != ("cpu",):
            return _decline(call=call)
        if count > 1 and call.may_take_long and not _cpu.collectives_can_wait():
            return _run_once(count, inputs, call)
        if count > 1 and (call.threads > 1 or call.kernel.calls_back):
            return _run_on_devices(count, inputs, call)
        return call(limits, *inputs)

    return mlir.lower_fun(run)(context, *operands)


def _batch(operands: Sequence[Array], dims: Sequence[int | None], **params: Any) -> Any:
    moved = {i: jnp.moveaxis(operands[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}

    def one(own: dict[int, Array]) -> Any:
        return _primitive.bind(*(own.get(i, x) for i, x in enumerate(operands)), **params)

    *outputs, failed = lax.map(one, moved)
    return [*outputs, failed.any()], [*[0] * len(outputs), None]


def _jvp(primals: Sequence[Array], _: object, **params: Any) -> tuple[list[Array], list[Array]]:
    """Derivatives are jobs of their own. One that still gets here differentiates XLA's version."""
    outputs = _decline(**params)
    return outputs, [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in outputs]


def _abstract_eval(*_: object, call: _Call) -> list[jax.core.ShapedArray]:
    outputs = [jax.core.ShapedArray(x.shape, x.dtype) for x in call.sinks]
    return [*outputs, jax.core.ShapedArray((), np.bool_)]


_primitive.def_impl(lambda *operands, call: call(*operands))
_primitive.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_primitive, _lower)
batching.primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _jvp
