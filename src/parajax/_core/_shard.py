"""The `shard_map` core: the programs that run a job on all of its devices at once."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives
from jax.sharding import PartitionSpec

from .. import _simd
from .._base._arrays import Array, ceil_div
from .._jaxprs import _context
from ._chunks import Chunks, run_device, trace_kernels
from ._devices import Layout
from ._job import Job, Port, kept_with_job

Program = Callable[..., list[Array]]


class Launch(NamedTuple):
    """What a program is compiled for, besides its job."""

    rows: int
    layout: Layout
    chunk: int
    engine: _simd.Kernel | None

    @property
    def rows_per_device(self) -> int:
        return ceil_div(self.rows, self.layout.devices * self.chunk) * self.chunk


def _device_function(job: Job, launch: Launch) -> Program:
    rows, layout, chunk, engine = launch
    contiguous = layout.mesh is None or layout.split
    end = rows // layout.devices if contiguous else rows
    trace_kernels(job, chunk, end)

    def on_device(*operands: Array) -> list[Array]:
        device: Array = 0 if layout.mesh is None else lax.axis_index(layout.mesh.axis_names)
        if contiguous:
            chunks = Chunks(chunk, 0, chunk, end, end, end % chunk != 0, device * end, end == chunk)
        else:
            stride, capacity = layout.devices * chunk, launch.rows_per_device
            one = capacity == chunk and layout.devices == layout.mesh.size
            first = jnp.where(device < layout.devices, device * chunk, rows)
            padded = rows % (stride if one else chunk) != 0
            chunks = Chunks(chunk, first, stride, rows, capacity, padded, 0, one)
        return run_device(job, chunks, operands, engine)

    return on_device


def _map_devices(
    job: Job, layout: Layout, func: Program, out_specs: list[PartitionSpec]
) -> Program:
    # `check_vma` refuses loops whose state starts as a constant, and sums inner gradients over
    # the devices.
    in_specs = tuple(map(layout.input_spec, job.inputs))
    return jax.shard_map(
        func, mesh=layout.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )


@kept_with_job
def top_level_program(job: Job, launch: Launch) -> jax.stages.Wrapped:
    """The jitted program of a top-level call. On a mesh, its outputs have yet to be joined.

    It has no collective: on CPU, XLA ends the process when a device is late to one, and a device
    whose row raised an error never arrives.
    """
    layout = launch.layout
    if layout.mesh is None:
        return inline_program(job, launch)
    on_device = _device_function(job, launch)

    def stackable(*operands: Array) -> list[Array]:
        pairs = zip(job.outputs, on_device(*operands), strict=True)
        return [y if port.per_row else y[None] for port, y in pairs]

    mapped = _map_devices(job, layout, stackable, [layout.rows_spec] * len(job.outputs))
    return jax.jit(named(job, mapped), in_shardings=tuple(map(layout.input_sharding, job.inputs)))


@kept_with_job
def inline_program(job: Job, launch: Launch) -> jax.stages.Wrapped:
    """The jitted program that gives finished results, for use inside a caller's trace."""
    on_device, layout = _device_function(job, launch), launch.layout

    def finish(port: Port, y: Array) -> Array:
        if layout.mesh is not None and not port.per_row:
            y = lax.psum(y, layout.mesh.axis_names)
        elif layout.mesh is not None and not layout.split:
            y = undeal(
                lax.all_gather(y, layout.mesh.axis_names)[: layout.devices],
                launch.rows,
                launch.chunk,
            )
        return with_type(y, port)

    def whole(*operands: Array) -> list[Array]:
        return list(map(finish, job.outputs, on_device(*operands)))

    specs = [] if layout.mesh is None else list(map(layout.input_spec, job.outputs))
    return jax.jit(
        named(job, whole if layout.mesh is None else _map_devices(job, layout, whole, specs))
    )


def lower(job: Job, launch: Launch) -> jax.stages.Lowered:
    program = top_level_program(job, launch)
    with _context.detached():
        return program.lower(*(port._replace(weak=False).type(launch.rows) for port in job.inputs))


def named(job: Job, func: Program) -> Program:
    def renamed(*operands: Array) -> list[Array]:
        return func(*operands)

    renamed.__name__ = renamed.__qualname__ = job.name
    return renamed


def undeal(shards: Array, rows: int, chunk: int) -> Array:
    """Put the rows of stacked shards back in order, and trim the padding."""
    devices, length, *tail = shards.shape
    chunks = shards.reshape(devices, length // chunk, chunk, *tail)
    return chunks.swapaxes(0, 1).reshape(devices * length, *tail)[:rows]


def with_type(value: Array, port: Port) -> Array:
    """Give `value` the port's dtype. Whether that is weak decides how it promotes later."""
    if value.dtype == port.dtype and value.weak_type == port.weak:
        return value
    convert = primitives.convert_element_type_p
    return convert.bind(value, new_dtype=port.dtype, weak_type=port.weak, sharding=None)
