"""The `shard_map` core: each device loops over its chunks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives
from jax.sharding import NamedSharding, PartitionSpec

from ._job import Job, Kernel, Port, accumulator_dtype
from ._plan import Plan, ceil_div

# Sums of more chunks than this are kept in two parts, so that rounding errors stay small.
_CHUNKS_PER_PARTIAL_SUM = 256


class Site(NamedTuple):
    """Where a job runs.

    With `split`, each device holds just its own shard of the mapped inputs. Without, each sees
    all rows, and chunks are dealt to the devices in turn, which balances a sorted sweep.
    """

    mesh: Any  # None for one device
    devices: int  # the first so many of the mesh compute; the others stay idle
    split: bool
    platform: str

    @property
    def rows_spec(self) -> PartitionSpec:
        return PartitionSpec(self.mesh.axis_names)

    def input_spec(self, port: Port) -> PartitionSpec:
        return self.rows_spec if self.split and port.per_row else PartitionSpec()

    def input_sharding(self, port: Port) -> NamedSharding:
        return NamedSharding(self.mesh, self.input_spec(port))


class Sweep(NamedTuple):
    """The chunks of one device: they start at `first + k * stride`, for as long as rows last."""

    chunk: int
    first: Any
    stride: int
    end: Any  # of the rows; a chunk that reaches past it repeats the last one
    capacity: int  # the rows of each output
    padded: bool
    offset: Any = 0  # the position in the batch of the operands' first row
    always_one_chunk: bool = False


def run_sweep(job: Job, kernel: Kernel, sweep: Sweep, operands: Sequence[Any]) -> list[Any]:
    """Compute a device's rows and its part of each sum."""

    def compute(step: Any) -> list[Any]:
        start = sweep.first + step * sweep.stride
        index = start + jnp.arange(sweep.chunk, dtype=jnp.int32)
        weight = jnp.ones(sweep.chunk, jnp.float32)
        if sweep.padded:
            weight = jnp.where(index < sweep.end, weight, job.padding_weight)
            index = jnp.minimum(index, sweep.end - 1)

        def take(x: Any) -> Any:
            if sweep.padded:
                return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
            return lax.dynamic_slice_in_dim(x, start, sweep.chunk, allow_negative_indices=False)

        inputs = [take(x) if p.per_row else x for p, x in zip(job.inputs, operands, strict=True)]
        values = kernel(index + sweep.offset, weight, *inputs)
        return [
            y if port.per_row else y.astype(accumulator_dtype(port.dtype))
            for port, y in zip(job.outputs, values, strict=True)
        ]

    if sweep.always_one_chunk:
        return compute(jnp.int32(0))

    def advance(step: Any, state: list[Any]) -> list[Any]:
        return [
            _store(old, step * sweep.chunk, y) if port.per_row else _add(old, step, y)
            for port, old, y in zip(job.outputs, state, compute(step), strict=True)
        ]

    parts = 2 if sweep.capacity > sweep.chunk * _CHUNKS_PER_PARTIAL_SUM else 1
    state: list[Any] = [
        jnp.zeros(port.full_shape(sweep.capacity), port.dtype)
        if port.per_row
        else (jnp.zeros(port.shape, accumulator_dtype(port.dtype)),) * parts
        for port in job.outputs
    ]
    steps = jnp.int32(ceil_div(sweep.end - sweep.first, sweep.stride))
    state = lax.fori_loop(jnp.int32(0), steps, advance, state)
    return [x if p.per_row else sum(x[1:], x[0]) for p, x in zip(job.outputs, state, strict=True)]


def _store(rows: Any, start: Any, chunk: Any) -> Any:
    if len(rows) % len(chunk) == 0:
        return lax.dynamic_update_slice_in_dim(rows, chunk, start, 0, allow_negative_indices=False)
    index = start + jnp.arange(len(chunk), dtype=jnp.int32)
    return rows.at[index].set(chunk, mode="drop", unique_indices=True, indices_are_sorted=True)


def _add(parts: tuple[Any, ...], step: Any, value: Any) -> tuple[Any, ...]:
    recent = parts[0] + value
    if len(parts) == 1:
        return (recent,)
    flush = (step + 1) % _CHUNKS_PER_PARTIAL_SUM == 0
    return jnp.where(flush, 0, recent), jnp.where(flush, parts[1] + recent, parts[1])


def _device_function(job: Job, site: Site, plan: Plan) -> Callable[..., list[Any]]:
    chunk, rows = plan.chunk_size, job.rows
    kernel = job.kernel(chunk)  # traced here, before the mesh is entered

    def on_device(*operands: Any) -> list[Any]:
        device: Any = 0 if site.mesh is None else lax.axis_index(site.mesh.axis_names)
        if site.mesh is None or site.split:
            shard = rows // site.devices
            padded = shard % chunk != 0
            sweep = Sweep(chunk, 0, chunk, shard, shard, padded, device * shard, shard == chunk)
        else:
            one = plan.rows_per_device == chunk and site.devices == site.mesh.size
            first = jnp.where(device < site.devices, device * chunk, rows)
            padded = plan.padding > 0 if one else rows % chunk != 0
            stride = site.devices * chunk
            sweep = Sweep(chunk, first, stride, rows, plan.rows_per_device, padded, 0, one)
        return run_sweep(job, kernel, sweep, operands)

    return on_device


def _map_devices(
    job: Job, site: Site, func: Callable[..., list[Any]], out_specs: list[PartitionSpec]
) -> Any:
    # `check_vma` refuses loops whose state starts as a constant, and sums inner gradients over
    # the devices.
    in_specs = tuple(map(site.input_spec, job.inputs))
    return jax.shard_map(
        func, mesh=site.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )


def top_level_program(job: Job, site: Site, plan: Plan) -> Any:
    """The jitted program of a top-level call. On a mesh, its outputs have yet to be joined.

    It has no collective: on CPU, XLA ends the process when a device is late to one, and a device
    whose row raised an error never arrives.
    """

    def build() -> Any:
        if site.mesh is None:
            return inline_program(job, site, plan)
        on_device = _device_function(job, site, plan)

        def stackable(*operands: Any) -> list[Any]:
            pairs = zip(job.outputs, on_device(*operands), strict=True)
            return [y if port.per_row else y[None] for port, y in pairs]

        mapped = _map_devices(job, site, stackable, [site.rows_spec] * len(job.outputs))
        shardings = tuple(map(site.input_sharding, job.inputs))
        return jax.jit(_named(job, mapped), in_shardings=shardings)

    return job.remember(("top level", site, plan.chunk_size), build)


def inline_program(job: Job, site: Site, plan: Plan) -> Any:
    """The jitted program that gives finished results, for use inside a caller's trace."""

    def build() -> Any:
        on_device = _device_function(job, site, plan)

        def finish(port: Port, y: Any) -> Any:
            if site.mesh is not None and not port.per_row:
                y = lax.psum(y, site.mesh.axis_names)
            elif site.mesh is not None and not site.split:
                y = undeal(lax.all_gather(y, site.mesh.axis_names), job.rows, plan)
            return with_type(y, port)

        def whole(*operands: Any) -> list[Any]:
            return list(map(finish, job.outputs, on_device(*operands)))

        if site.mesh is not None:
            whole = _map_devices(job, site, whole, list(map(site.input_spec, job.outputs)))
        return jax.jit(_named(job, whole))

    return job.remember(("inline", site, plan.chunk_size), build)


def _named(job: Job, func: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    def named(*operands: Any) -> list[Any]:
        return func(*operands)

    named.__name__ = named.__qualname__ = job.name
    return named


def undeal(shards: Any, rows: int, plan: Plan) -> Any:
    """Put the rows of stacked shards back in order, and trim the padding."""
    devices, chunk, tail = plan.devices, plan.chunk_size, shards.shape[2:]
    chunks = shards[:devices].reshape(devices, plan.rows_per_device // chunk, chunk, *tail)
    return chunks.swapaxes(0, 1).reshape(devices * plan.rows_per_device, *tail)[:rows]


def with_type(value: Any, port: Port) -> Any:
    """Give `value` the port's dtype. Whether that is weak decides how it promotes later."""
    if value.dtype == port.dtype and value.weak_type == port.weak:
        return value
    convert = primitives.convert_element_type_p
    return convert.bind(value, new_dtype=port.dtype, weak_type=port.weak, sharding=None)
