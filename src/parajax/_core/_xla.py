"""The executor for XLA's programs: it places a top-level call's inputs, and joins its results."""

import ctypes
import functools
import threading
from collections.abc import Sequence

import jax
import numpy as np

from .._base import _arrays, _processes, _threads, _totals
from .._base._arrays import Array, HostArray, aligned, aligned_empty
from .._jaxprs import _context
from . import _chunks, _devices, _shard
from ._devices import Destination, Layout
from ._job import ArgumentSpec, Job
from ._plan import Schedule

_WORTH_THREADS_BYTES = 1 << 23


class XlaExecutor:
    """A schedule's program on XLA, for `rows` rows. `program` is its code, if that is compiled."""

    def __init__(
        self,
        job: Job,
        schedule: Schedule,
        rows: int,
        destination: Destination,
        program: _shard.Function | None = None,
    ) -> None:
        self._job, self._schedule, self._rows, self._destination = job, schedule, rows, destination
        self._jitted = _shard.top_level_program(job, schedule)
        self.program: _shard.Function = program or self._jitted
        self._is_on_cpu = schedule.layout.platform == "cpu"
        self._control: Array = _chunks.make_control(rows)
        if schedule.layout.mesh is None and schedule.takes_row_count:
            spec = ArgumentSpec(self._control.shape, np.int32, False, False)
            self._control = destination.put(spec, self._control)

    def needs_no_placing(self, operands: Sequence[Array]) -> bool:
        """Whether `compute` is all that a call needs, for operands that lie as these do."""
        is_alone = self._schedule.layout.mesh is None and not _shard.has_control(self._schedule)
        is_alone = is_alone and not self._destination.committed and _context.is_detached()
        pairs = zip(self._job.inputs, operands, strict=True)
        return is_alone and all(
            x.dtype == spec.dtype and _devices.committed_sharding(x) is None for spec, x in pairs
        )

    def __call__(self, operands: Sequence[Array]) -> list[Array]:
        if self.needs_no_placing(operands):
            return self.compute(operands)
        layout = self._schedule.layout
        with _context.detached():
            arguments = self._arguments(operands)
            if layout.mesh is not None and layout.mesh.is_multi_process:
                # Talking first also connects the processes while they are still in step.
                sizes = [self._rows, self._schedule.chunk]
                _processes.check_same(sizes, "the rows and the chunk size")
                with _processes.fail_together():
                    outputs = jax.block_until_ready(self.compute(arguments))
            elif self._schedule.stoppable and _hears_ctrl_c():
                outputs = self._run_stoppably(arguments)
            else:
                outputs = self.compute(arguments)
            return list(map(self._finish, self._job.outputs, outputs))

    def to_host(self, operands: Sequence[Array]) -> list[HostArray]:
        """The results as NumPy arrays, for a job on one device that has no sums."""
        with _context.detached():
            return [np.asarray(y)[: self._rows] for y in self.compute(self._arguments(operands))]

    def lower(self, operands: Sequence[Array]) -> jax.stages.Lowered:
        """What a call would compile."""
        with _context.detached():
            return self._jitted.lower(*self._arguments(operands))

    def _arguments(self, operands: Sequence[Array]) -> list[Array]:
        schedule = self._schedule
        # Each call that can be stopped needs flags of its own.
        control = _chunks.make_control(self._rows) if schedule.stoppable else self._control
        arguments = [control] if _shard.has_control(schedule) else []
        for spec, x in zip(self._job.inputs, operands, strict=True):
            if schedule.takes_row_count and spec.mapped:
                x = _arrays.with_capacity(np.asarray(x, spec.dtype), schedule.capacity)
            arguments.append(_place(spec, x, schedule.layout))
        return arguments

    def compute(self, arguments: Sequence[Array]) -> list[Array]:
        """The program's own results."""
        outputs: list[Array] = self.program(*arguments)
        # A long queue of calls that wait for each other can deadlock the CPU runtime.
        for output in outputs if self._is_on_cpu else ():
            output.block_until_ready()
        return outputs

    def _run_stoppably(self, arguments: Sequence[Array]) -> list[Array]:
        """Run the program from another thread, since XLA may compute in its caller's."""
        # Settings belong to a thread, so this one compiles.
        if self.program is self._jitted:
            self.program = self._jitted.lower(*arguments).compile()
        x64 = jax.dtypes.canonicalize_dtype(np.float64) == np.float64

        def start() -> list[Array]:
            with jax.enable_x64(x64):
                return self.program(*arguments)

        def cancel() -> None:
            arguments[0][_chunks.FLAGS] = 0
            # XLA's client waits for its work when it is freed, and one chunk may take hours.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._destination.device.client))

        outputs = _threads.interruptibly(start, cancel)
        try:
            # This takes the GIL now and then, which in another thread would abort an ending script.
            return list(jax.block_until_ready(outputs))
        except BaseException:
            cancel()
            raise

    def _finish(self, spec: ArgumentSpec, y: jax.Array) -> Array:
        schedule, destination = self._schedule, self._destination
        if schedule.layout.mesh is not None:
            return _join(spec, y, schedule, self._rows, destination)
        if schedule.takes_row_count and spec.mapped:
            return destination.put(spec, np.asarray(y)[: self._rows])
        # `jit` ignores where an unused input is.
        return destination.put(spec, y) if destination.committed else y


def _hears_ctrl_c() -> bool:
    """Whether this is the main thread, and may hand work over, which a search for NaNs forbids."""
    return threading.current_thread() is threading.main_thread() and not _context.looks_for_nans()


def _place(spec: ArgumentSpec, x: Array, layout: Layout) -> Array:
    if not isinstance(x, jax.Array) or (x.committed and x.sharding.memory_kind == "pinned_host"):
        x = np.asarray(x, spec.dtype)
    spread = isinstance(x, jax.Array) and x.committed and len(x.sharding.device_set) > 1
    if layout.mesh is None:
        return _processes.to_host(x) if spread else x
    order = _devices.row_order(x.sharding, x.shape) if spread and spec.mapped else ()
    if layout.split and order == tuple(layout.mesh.devices.flat):
        return _relabel(x, layout.input_sharding(spec))
    if not _devices.shares_memory(layout.platform) and not layout.mesh.is_multi_process:
        return jax.device_put(x, layout.input_sharding(spec))
    # JAX copies one device's array to each of the others, but shares a NumPy view of it.
    host = aligned(_processes.to_host(x) if isinstance(x, jax.Array) else x)
    if layout.mesh.is_multi_process:
        return jax.make_array_from_callback(
            host.shape, layout.input_sharding(spec), host.__getitem__
        )
    return host


def _relabel(x: jax.Array, sharding: jax.sharding.Sharding) -> jax.Array:
    """The same buffers under an equivalent sharding."""
    shards = [shard.data for shard in x.addressable_shards]
    return jax.make_array_from_single_device_arrays(x.shape, sharding, shards)


def _join(
    spec: ArgumentSpec, y: jax.Array, schedule: Schedule, rows: int, destination: Destination
) -> Array:
    layout = schedule.layout
    if spec.mapped and destination.rows is not None:
        return _shard.with_type(_relabel(y, destination.rows), spec)
    if layout.mesh.is_multi_process:
        shards = np.split(_processes.to_host(y), layout.mesh.size)[: layout.devices]
    elif _devices.shares_memory(layout.platform):
        shards = [np.asarray(y.addressable_data(i)) for i in range(layout.devices)]
    elif spec.mapped:
        gathered = jax.device_put(y, destination.device)
        if not layout.split:
            gathered = _deinterleave_on_device(gathered, layout.devices, rows, schedule.chunk)
        return destination.put(spec, gathered)
    else:
        shards = np.split(np.asarray(y), layout.devices)
    if not spec.mapped:
        return destination.put(spec, _totals.of_parts([shard[0] for shard in shards], spec.dtype))
    chunk = len(shards[0]) if layout.split else schedule.chunk
    used = _arrays.ceil_div(rows, layout.devices * chunk) * chunk
    return destination.put(spec, _deinterleave_on_host([x[:used] for x in shards], chunk)[:rows])


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _deinterleave_on_device(y: jax.Array, devices: int, rows: int, chunk: int) -> Array:
    return _arrays.deinterleave(y.reshape(devices, len(y) // devices, *y.shape[1:]), rows, chunk)


def _deinterleave_on_host(shards: Sequence[HostArray], chunk: int) -> HostArray:
    """Like `deinterleave`, with a single copy into memory that JAX can take over."""
    devices, (length, *tail) = len(shards), shards[0].shape
    if length == chunk and shards[0].nbytes * devices < _arrays.WORTH_ALIGNING_BYTES:
        return np.concatenate(shards)
    joined = aligned_empty((length // chunk, devices, chunk, *tail), shards[0].dtype)
    threads = 1 if joined.nbytes < _WORTH_THREADS_BYTES else min(devices, 8)

    def copy(thread: int) -> None:
        for device in range(thread, devices, threads):
            joined[:, device] = shards[device].reshape(length // chunk, chunk, *tail)

    _threads.at_once(copy, threads)
    return joined.reshape(devices * length, *tail)
