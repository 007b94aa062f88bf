"""A top-level call: place the inputs, run the devices, and join their results outside `jit`."""

import concurrent.futures
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .._base import _processes
from .._jaxprs import _context
from . import _devices
from ._devices import Placement
from ._job import Job, Port
from ._plan import Plan
from ._planner import agreed_plan
from ._shard import Site, top_level_program, undeal, with_type

# XLA's CPU devices use a NumPy array in place if it starts at a multiple of this.
_ALIGNMENT = 64
_WORTH_ALIGNING_BYTES = 1 << 16
_WORTH_THREADS_BYTES = 1 << 23


def launch(job: Job, operands: Sequence[Any]) -> list[Any]:
    """Run a job on concrete operands."""

    def prepare() -> tuple[Placement, Plan, Callable[..., Any]]:
        placement = _devices.place_top_level(job, operands)
        plan = agreed_plan(job, placement.site)
        return placement, plan, top_level_program(job, placement.site, plan)

    key = ("launch", _devices.ambient_mesh(), *map(_devices.committed_sharding, operands))
    return execute(job, *job.remember(key, prepare), operands)


def execute(
    job: Job, placement: Placement, plan: Plan, program: Callable[..., Any], operands: Sequence[Any]
) -> list[Any]:
    site = placement.site
    with _context.detached():
        inputs = [_place(port, x, site) for port, x in zip(job.inputs, operands, strict=True)]
        if site.mesh is not None and site.mesh.is_multi_process:
            # Talking first also connects the processes while they are still in step.
            _processes.check_same([job.rows, plan.chunk_size], "the rows and the chunk size")
            with _processes.fail_together():
                outputs = jax.block_until_ready(program(*inputs))
        else:
            outputs = program(*inputs)
        if site.platform == "cpu":
            # A long queue of calls that wait for each other can deadlock the CPU runtime.
            for output in outputs:
                output.block_until_ready()
        if site.mesh is None:
            # `jit` ignores where an unused input is.
            return jax.device_put(outputs, placement.home) if placement.home else list(outputs)
        return [
            with_type(_join(port, y, job.rows, plan, placement), port)
            for port, y in zip(job.outputs, outputs, strict=True)
        ]


def _place(port: Port, x: Any, site: Site) -> Any:
    if not isinstance(x, jax.Array):
        x = np.asarray(x, port.dtype)
    spread = isinstance(x, jax.Array) and len(x.sharding.device_set) > 1
    if site.mesh is None:
        return _processes.whole(x) if spread else x
    order = _devices.row_order(x.sharding, x.shape) if spread and port.per_row else ()
    if site.split and order == tuple(site.mesh.devices.flat):
        return _relabel(x, site.input_sharding(port))
    if not _devices.shares_memory(site.platform) and not site.mesh.is_multi_process:
        return jax.device_put(x, site.input_sharding(port))
    # JAX copies one device's array to each of the others, but shares a NumPy view of it.
    host = _aligned(_processes.whole(x) if isinstance(x, jax.Array) else x)
    if site.mesh.is_multi_process:
        return jax.make_array_from_callback(host.shape, site.input_sharding(port), host.__getitem__)
    return host


def _relabel(x: jax.Array, sharding: Any) -> jax.Array:
    """The same buffers under an equivalent sharding."""
    shards = [shard.data for shard in x.addressable_shards]
    return jax.make_array_from_single_device_arrays(x.shape, sharding, shards)


def _aligned(x: Any) -> Any:
    if x.nbytes < _WORTH_ALIGNING_BYTES or (
        x.flags.c_contiguous and x.ctypes.data % _ALIGNMENT == 0
    ):
        return x
    copy = aligned_empty(x.shape, x.dtype)
    copy[...] = x
    return copy


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> Any:
    """An array that a CPU device can use without copying it."""
    size = math.prod(shape) * dtype.itemsize
    if size < _WORTH_ALIGNING_BYTES:
        return np.empty(shape, dtype)
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def _join(port: Port, y: jax.Array, rows: int, plan: Plan, placement: Placement) -> jax.Array:
    site, home = placement.site, placement.home
    if port.per_row and placement.rows_sharding is not None:
        return _relabel(y, placement.rows_sharding)
    if site.mesh.is_multi_process:
        shards = np.split(_processes.whole(y), site.mesh.size)[: site.devices]
    elif _devices.shares_memory(site.platform):
        shards = [np.asarray(y.addressable_data(i)) for i in range(site.devices)]
    elif port.per_row:
        gathered = jax.device_put(y, home or site.mesh.devices.flat[0])
        return gathered if site.split else _undeal_on_device(gathered, rows, plan)  # type: ignore[no-any-return]
    else:
        shards = np.split(np.asarray(y), site.devices)
    if not port.per_row:
        with np.errstate(invalid="ignore", over="ignore"):
            joined = np.concatenate(shards).sum(0, dtype=y.dtype).astype(port.dtype)
    elif site.split or (plan.chunk_size == plan.rows_per_device and _is_small(shards)):
        joined = np.concatenate(shards)[:rows]
    else:
        joined = _undeal_on_host(shards, plan)[:rows]
    # With no home, the result is uncommitted, and so combines with any other array.
    if home is None and joined.nbytes < _WORTH_ALIGNING_BYTES:
        return _to_device(joined)  # type: ignore[no-any-return]
    return jax.device_put(joined, home)  # type: ignore[no-any-return]


def _is_small(shards: Sequence[Any]) -> bool:
    return bool(shards[0].nbytes * len(shards) < _WORTH_ALIGNING_BYTES)


@jax.jit
def _to_device(x: Any) -> Any:
    """Copies, unlike `jax.device_put`, but takes a fifth of its time on a small array."""
    return x


@functools.partial(jax.jit, static_argnums=(1, 2))
def _undeal_on_device(y: jax.Array, rows: int, plan: Plan) -> Any:
    return undeal(y.reshape(plan.devices, plan.rows_per_device, *y.shape[1:]), rows, plan)


def _undeal_on_host(shards: Sequence[Any], plan: Plan) -> Any:
    """Like `undeal`, with a single copy into memory that JAX can take over."""
    steps, tail = plan.rows_per_device // plan.chunk_size, shards[0].shape[1:]
    joined = aligned_empty((steps, plan.devices, plan.chunk_size, *tail), shards[0].dtype)

    def copy(device: int) -> None:
        joined[:, device] = shards[device].reshape(steps, plan.chunk_size, *tail)

    if joined.nbytes < _WORTH_THREADS_BYTES:
        for device in range(plan.devices):
            copy(device)
    else:
        with concurrent.futures.ThreadPoolExecutor(min(plan.devices, 8)) as pool:
            list(pool.map(copy, range(plan.devices)))
    return joined.reshape(plan.devices * plan.rows_per_device, *tail)
