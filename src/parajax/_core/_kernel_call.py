"""A kernel's call as a step of a traced program."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .. import _compiler
from .._base import _compat, _cpu
from .._base._arrays import Array, DType, Shape, ceil_div, deinterleave
from . import _sums
from ._chunks import Chunks
from ._devices import AXIS
from ._job import ArgumentSpec, Job
from ._once import Once

# In additions: a few seconds even for a scalar loop. XLA waits 40 for a device, and then aborts.
_MOST_WORK_BEFORE_A_COLLECTIVE = 1e9


class Specs(NamedTuple):
    inputs: tuple[ArgumentSpec, ...]
    outputs: tuple[ArgumentSpec, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    """JAX's caches hold on to a primitive's parameters, unless they are callable."""

    job: Specs
    kernel: _compiler.Kernel
    threads: int
    rows: int
    may_take_long: bool = False

    @property
    def types(self) -> list[tuple[Shape, DType]]:
        return [(x.full_shape(self.rows), x.dtype) for x in self.job.outputs]

    def __call__(self, count: Array, *inputs: Array) -> list[Array]:
        outputs, failed = _compiler.call(self.kernel, inputs, self.types, count, self.threads)
        # With a constant flag, XLA drops its own version of the function before compiling it.
        return [*outputs, failed if self.kernel.can_fail else jnp.array(False)]


def on_all_rows(
    job: Job, kernel: _compiler.Kernel, threads: int, rows: int, operands: Sequence[Array]
) -> tuple[list[Array], Array]:
    """The outputs, and a flag that is set if they are void and XLA has to compute them."""
    is_short = job.root.cost.bounded and job.work(rows) < _MOST_WORK_BEFORE_A_COLLECTIVE
    call = _Call(Specs(job.inputs, job.outputs), kernel, threads, rows, not is_short)
    *outputs, failed = _primitive.bind(np.int32(rows), *operands, call=call)
    return outputs, failed


def on_some_rows(
    job: Job | Specs, kernel: _compiler.Kernel, chunks: Chunks, operands: Sequence[Array]
) -> tuple[list[Array], Array]:
    """The same for the chunks of one device."""
    if isinstance(job, Job) and isinstance(chunks.first, int):
        return on_all_rows(job, kernel, 1, chunks.capacity, operands)
    local = jnp.arange(chunks.capacity, dtype=jnp.int32)
    index = chunks.first + local // chunks.size * chunks.stride + local % chunks.size
    is_real, pairs = index < chunks.end, zip(job.inputs, operands, strict=True)
    own = [jnp.take(x, index, 0, mode="clip") if spec.mapped else x for spec, x in pairs]
    call = _Call(Specs(job.inputs, job.outputs), kernel, 1, chunks.capacity)
    *outputs, failed = _primitive.bind(is_real.sum(dtype=jnp.int32), *own, call=call)
    return [
        _sums.real_rows(y, is_real) if spec.mapped else y
        for spec, y in zip(job.outputs, outputs, strict=True)
    ], failed


def _decline(*_: Array, call: _Call) -> list[Array]:
    return [*(jnp.zeros(*x) for x in call.types), jnp.array(True)]


class _Primitive(Primitive):
    multiple_results = True

    def bind(self, *operands: Array, **params: Any) -> Any:
        bind: Any = super().bind
        return _decline(**params) if _compat.is_checkifying() else bind(*operands, **params)


_primitive: Any = _Primitive("parajax_engine")


def _run_on_devices(count: int, inputs: Sequence[Array], call: _Call) -> list[Array]:
    """In a program for several devices, each would otherwise compute all rows."""
    rows, used, size = call.rows, min(count, call.threads), call.kernel.lanes
    room = ceil_div(rows, used * size) * size

    def on_device(*inputs: Array) -> list[Array]:
        first = jnp.where(lax.axis_index(AXIS) < used, lax.axis_index(AXIS) * size, rows)
        chunks = Chunks(size, first, used * size, rows, room, True)
        outputs, failed = on_some_rows(call.job, call.kernel, chunks, inputs)
        joined = [
            deinterleave(lax.all_gather(y, AXIS)[:used], rows, size)
            if x.mapped
            else lax.psum(y, AXIS)
            for x, y in zip(call.job.outputs, outputs, strict=True)
        ]
        return [*joined, lax.pmax(failed, AXIS) if call.kernel.can_fail else failed]

    return _on_each_device(count, on_device, inputs)


def _run_once(count: int, inputs: Sequence[Array], call: _Call) -> list[Array]:
    """The same with no collective, at the price of a call to Python on each device."""
    once = Once(lambda xs: call.kernel.run(xs, call.types, call.rows, call.threads))

    def compute(_: object, outputs: Sequence[Array], *inputs: Array) -> None:
        *targets, failed = map(np.asarray, outputs)
        failed[...] = (parts := once(list(map(np.asarray, inputs)))) is None
        for target, y in zip(targets, parts or (), strict=False):
            target[...] = y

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
    outputs = [jax.core.ShapedArray(*x) for x in call.types]
    return [*outputs, jax.core.ShapedArray((), np.bool_)]


_primitive.def_impl(lambda *operands, call: call(*operands))
_primitive.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_primitive, _lower)
batching.primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _jvp
