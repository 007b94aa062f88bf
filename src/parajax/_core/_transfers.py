"""Getting a top-level call's inputs to its devices, and joining the results outside `jit`."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from .._base import _compat, _processes
from .._base._arrays import WORTH_ALIGNING_BYTES, Array, HostArray, aligned, aligned_empty
from .._jaxprs import _context
from . import _devices, _sums, _threads
from ._devices import Home, Layout
from ._job import Job, Port
from ._shard import Launch, Program, undeal, with_type

_WORTH_THREADS_BYTES = 1 << 23


def execute(
    job: Job, launch: Launch, home: Home, program: Program, operands: Sequence[Array]
) -> list[Array]:
    """Run a program that was compiled for this very batch."""
    layout = launch.layout
    with _context.detached():
        inputs = [_place(port, x, layout) for port, x in zip(job.inputs, operands, strict=True)]
        if layout.mesh is not None and layout.mesh.is_multi_process:
            # Talking first also connects the processes while they are still in step.
            _processes.check_same([launch.rows, launch.chunk], "the rows and the chunk size")
            with _processes.fail_together():
                outputs = jax.block_until_ready(program(*inputs))
        else:
            outputs = program(*inputs)
        if layout.platform == "cpu":
            # A long queue of calls that wait for each other can deadlock the CPU runtime.
            for output in outputs:
                output.block_until_ready()
        if layout.mesh is None:
            # `jit` ignores where an unused input is.
            return list(jax.device_put(outputs, home.device) if home.device else outputs)
        return [_join(port, y, launch, home) for port, y in zip(job.outputs, outputs, strict=True)]


def to_host(job: Job, operands: Sequence[Array]) -> list[HostArray]:
    """On a CPU, these are views."""
    return [np.asarray(x, port.dtype) for port, x in zip(job.inputs, operands, strict=True)]


def from_host(job: Job, outputs: Sequence[HostArray], home: Home) -> list[Array]:
    if jax.config.jax_debug_nans or jax.config.jax_debug_infs:
        jax.jit(lambda ys: [y + y.dtype.type(0) for y in ys])(
            outputs
        )  # which raises, as `jit` does
    with _context.detached():
        return [_put(port, y, home) for port, y in zip(job.outputs, outputs, strict=True)]


def _put(port: Port, y: Array, home: Home) -> Array:
    """With no home, the result is uncommitted, and so combines with any other array."""
    placed = jax.device_put(
        y, home.device or (_devices.default_device() if isinstance(y, jax.Array) else None)
    )
    committed = home.device is not None
    if placed.weak_type == port.weak and placed.committed == committed:
        return placed
    return _compat.retyped(placed, weak=port.weak, committed=committed)


def _place(port: Port, x: Array, layout: Layout) -> Array:
    if not isinstance(x, jax.Array) or (x.committed and x.sharding.memory_kind == "pinned_host"):
        x = np.asarray(x, port.dtype)
    spread = isinstance(x, jax.Array) and x.committed and len(x.sharding.device_set) > 1
    if layout.mesh is None:
        return _processes.whole(x) if spread else x
    order = _devices.row_order(x.sharding, x.shape) if spread and port.per_row else ()
    if layout.split and order == tuple(layout.mesh.devices.flat):
        return _relabel(x, layout.input_sharding(port))
    if not _devices.shares_memory(layout.platform) and not layout.mesh.is_multi_process:
        return jax.device_put(x, layout.input_sharding(port))
    # JAX copies one device's array to each of the others, but shares a NumPy view of it.
    host = aligned(_processes.whole(x) if isinstance(x, jax.Array) else x)
    if layout.mesh.is_multi_process:
        return jax.make_array_from_callback(
            host.shape, layout.input_sharding(port), host.__getitem__
        )
    return host


def _relabel(x: jax.Array, sharding: jax.sharding.Sharding) -> jax.Array:
    """The same buffers under an equivalent sharding."""
    shards = [shard.data for shard in x.addressable_shards]
    return jax.make_array_from_single_device_arrays(x.shape, sharding, shards)


def _join(port: Port, y: jax.Array, launch: Launch, home: Home) -> Array:
    layout = launch.layout
    if port.per_row and home.rows is not None:
        return with_type(_relabel(y, home.rows), port)
    if layout.mesh.is_multi_process:
        shards = np.split(_processes.whole(y), layout.mesh.size)[: layout.devices]
    elif _devices.shares_memory(layout.platform):
        shards = [np.asarray(y.addressable_data(i)) for i in range(layout.devices)]
    elif port.per_row:
        gathered = jax.device_put(y, home.device or layout.mesh.devices.flat[0])
        if not layout.split:
            gathered = _undeal_on_device(gathered, layout.devices, launch.rows, launch.chunk)
        return _put(port, gathered, home)
    else:
        shards = np.split(np.asarray(y), layout.devices)
    if not port.per_row:
        return _put(port, _sums.of_parts([shard[0] for shard in shards], port.dtype), home)
    chunk = len(shards[0]) if layout.split else launch.chunk
    return _put(port, _undeal_on_host(shards, chunk)[: launch.rows], home)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _undeal_on_device(y: jax.Array, devices: int, rows: int, chunk: int) -> Array:
    return undeal(y.reshape(devices, len(y) // devices, *y.shape[1:]), rows, chunk)


def _undeal_on_host(shards: Sequence[HostArray], chunk: int) -> HostArray:
    """Like `undeal`, with a single copy into memory that JAX can take over."""
    devices, (length, *tail) = len(shards), shards[0].shape
    if length == chunk and shards[0].nbytes * devices < WORTH_ALIGNING_BYTES:
        return np.concatenate(shards)
    joined = aligned_empty((length // chunk, devices, chunk, *tail), shards[0].dtype)
    threads = 1 if joined.nbytes < _WORTH_THREADS_BYTES else min(devices, 8)

    def copy(thread: int) -> None:
        for device in range(thread, devices, threads):
            joined[:, device] = shards[device].reshape(length // chunk, chunk, *tail)

    _threads.at_once(copy, threads)
    return joined.reshape(devices * length, *tail)
