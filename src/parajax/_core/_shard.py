"""The `shard_map` core: the programs that run a job on all of its devices at once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives
from jax.sharding import NamedSharding, PartitionSpec

from .._base._arrays import Array, deinterleave
from .._base._compat import jax_jit
from .._jaxprs import _context
from . import _chunks, _log
from ._chunks import ChunkedJob, Chunks
from ._devices import Layout
from ._job import ArgumentSpec, Job, kept_with_job
from ._native import KernelExecutor
from ._plan import Schedule
from ._shared import shared

Function = Callable[..., list[Array]]


def has_control(schedule: Schedule) -> bool:
    """Whether a program takes `_chunks.make_control`'s array before its inputs."""
    return schedule.takes_row_count or schedule.stoppable


def _chunked(job: Job, schedule: Schedule) -> ChunkedJob:
    rows, layout = schedule.capacity, schedule.layout
    return ChunkedJob.of(job, schedule.chunk, rows // layout.devices if layout.split else rows)


def _on_device(job: ChunkedJob, schedule: Schedule, *operands: Array) -> list[Array]:
    """A device's rows, and its part of each sum."""
    layout, chunk, rows = schedule.layout, schedule.chunk, schedule.capacity
    control: Array = operands[0] if has_control(schedule) else None
    operands = operands[has_control(schedule) :]
    if has_all := layout.split or (layout.mesh is None and not schedule.takes_row_count):
        end = rows // layout.devices
        chunks = Chunks(chunk, 0, chunk, end, end, end % chunk != 0, end == chunk)
    else:
        device: Array = 0 if layout.mesh is None else lax.axis_index(layout.mesh.axis_names)
        stride, capacity = layout.devices * chunk, schedule.rows_per_device
        first = jnp.where(device < layout.devices, device * chunk, rows)
        if schedule.takes_row_count:
            chunks = Chunks(chunk, first, stride, control[_chunks.ROWS], capacity, chunk > 1)
        else:
            one = capacity == chunk and layout.devices == layout.mesh.size
            padded = rows % (stride if one else chunk) != 0
            chunks = Chunks(chunk, first, stride, rows, capacity, padded, one)
    chunks = chunks._replace(control=control if schedule.stoppable else None)
    on_xla = functools.partial(_chunks.run_chunks, job, chunks, operands)
    if schedule.kernel is None:
        return on_xla()
    executor = KernelExecutor(job.inputs, job.outputs, schedule, chunks.capacity)
    *outputs, failed = executor.write(operands, None if has_all else chunks)
    # XLA stands in where a kernel cannot be: for a row's error, `checkify` and `jax.export`.
    results: list[Array] = lax.cond(failed, lambda: on_xla(), lambda: outputs)
    return results


def _map_devices(
    layout: Layout, func: Function, in_specs: list[PartitionSpec], out_specs: list[PartitionSpec]
) -> Function:
    # `check_vma` refuses loops whose state starts as a constant, and sums inner gradients over
    # the devices.
    return jax.shard_map(
        func, mesh=layout.mesh, in_specs=tuple(in_specs), out_specs=out_specs, check_vma=False
    )


def top_level_program(job: Job, schedule: Schedule) -> jax.stages.Wrapped:
    """The jitted program of a top-level call. On a mesh, its outputs have yet to be joined.

    It has no collective: on CPU, XLA ends the process when a device is late to one, and a device
    whose row raised an error never arrives.
    """
    return _shared_program(job, schedule._replace(reason="", leaves_cores_idle=False))


@kept_with_job
def _shared_program(job: Job, schedule: Schedule) -> jax.stages.Wrapped:
    """The program of all jobs whose chunks compute the same. Nothing differentiates it."""
    chunked = _chunked(job, schedule)
    build = _finished_program if schedule.layout.mesh is None else _unjoined_program
    keys = (x.key for x in chunked.functions.values())
    return shared(lambda: build(chunked, schedule), build, chunked[:-1], schedule, *keys)


def _unjoined_program(job: ChunkedJob, schedule: Schedule) -> jax.stages.Wrapped:
    on_device, layout = functools.partial(_on_device, job, schedule), schedule.layout

    def stackable(*operands: Array) -> list[Array]:
        pairs = zip(job.outputs, on_device(*operands), strict=True)
        return [y if spec.mapped else y[None] for spec, y in pairs]

    specs = [PartitionSpec()] * has_control(schedule) + list(map(layout.partition_of, job.inputs))
    mapped = _map_devices(layout, stackable, specs, [layout.by_rows] * len(job.outputs))
    shardings = tuple(NamedSharding(layout.mesh, x) for x in specs)
    return _jit(job, schedule, mapped, in_shardings=shardings)


@kept_with_job
def inline_program(job: Job, schedule: Schedule) -> jax.stages.Wrapped:
    """The jitted program that gives finished results, as a caller's trace needs them."""
    return _finished_program(_chunked(job, schedule), schedule)


def _finished_program(job: ChunkedJob, schedule: Schedule) -> jax.stages.Wrapped:
    on_device, layout = functools.partial(_on_device, job, schedule), schedule.layout

    def finish(spec: ArgumentSpec, y: Array) -> Array:
        if layout.mesh is not None and not spec.mapped:
            y = lax.psum(y, layout.mesh.axis_names)
        elif layout.mesh is not None and not layout.split:
            shards = lax.all_gather(y, layout.mesh.axis_names)[: layout.devices]
            y = deinterleave(shards, schedule.capacity, schedule.chunk)
        return with_type(y, spec)

    def finished(*operands: Array) -> list[Array]:
        return list(map(finish, job.outputs, on_device(*operands)))

    if layout.mesh is None:
        return _jit(job, schedule, finished)
    in_specs, out_specs = (list(map(layout.partition_of, x)) for x in (job.inputs, job.outputs))
    return _jit(job, schedule, _map_devices(layout, finished, in_specs, out_specs))


def lower(job: Job, schedule: Schedule) -> jax.stages.Lowered:
    program = top_level_program(job, schedule)
    types = [spec._replace(weak=False).type(schedule.capacity) for spec in job.inputs]
    with _context.detached():
        return program.lower(*types)


def _jit(job: ChunkedJob, schedule: Schedule, func: Function, **options: Any) -> jax.stages.Wrapped:
    def renamed(*operands: Array) -> list[Array]:
        return func(*operands)

    renamed.__name__ = renamed.__qualname__ = job.name
    _log.compiled.programs += schedule.kernel is None
    return jax_jit(renamed, **options)


def with_type(value: Array, spec: ArgumentSpec) -> Array:
    """Give `value` the spec's dtype. Whether that is weak decides how it promotes later."""
    if value.dtype == spec.dtype and value.weak_type == spec.weak:
        return value
    convert = primitives.convert_element_type_p
    return convert.bind(value, new_dtype=spec.dtype, weak_type=spec.weak, sharding=None)
