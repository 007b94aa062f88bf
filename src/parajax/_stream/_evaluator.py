"""Computing any run of rows in one thread, with code that is compiled once."""

import dataclasses
import functools
import threading
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .._base import _leaves, _processes
from .._base._arrays import Array, HostArray, aligned
from .._base._describe import describe_build
from .._base._version import VERSION
from .._call import _recompiles
from .._call._arguments import Call
from .._call._dispatch import Dispatcher
from .._core import _devices, _log, _planner, _shard
from .._core._devices import Destination, Device
from .._core._job import Engine, Job, kept_with_job
from .._core._native import KernelExecutor
from .._core._plan import Schedule
from .._core._xla import XlaExecutor
from ._digest import digest
from ._inputs import open_inputs

# How a setting on XLA goes on after the build.
CHUNKS_OF = ", chunks of "
# A CPU device runs this many calls at once, so that many threads can share one executable.
_CALLS_PER_DEVICE = 32


class FailingRowError(ValueError):
    """A kernel has met an error, and cannot tell in which of its rows."""


class Evaluator:
    """Neither the size of a block nor the search for a failing row costs a compile."""

    def __init__(self, dispatcher: Dispatcher, call: Call, block_size: int | None) -> None:
        resources = _devices.resources(dispatcher.options.max_devices, local=True)
        self.inputs, self.call = open_inputs(call)
        self.specialization, task = dispatcher.specialize(self.call, resources)
        self.specialization.warn_of_mixing(streamed=True)
        if self.specialization.front.unmapped_need_all_rows:
            raise ValueError(
                "an output with None in out_axes depends on the rows, which stream sees a block at "
                'a time. Use out_axes="sum" or "mean", or parallelize.'
            )
        self.rows, self.job = task.rows, self.specialization.streamed_job
        self.outputs = self.specialization.outputs
        # Each of its threads has rows of its own.
        task = task._replace(threads=min(task.threads, max(task.rows, 1)))
        self._task, self._platform = task._replace(job=self.job), _devices.default_device().platform
        self.devices = jax.local_devices(backend=self._platform)[: task.most_devices]
        self.build = describe_build(self.devices[0])
        self._x64: bool = jax.config.values["jax_enable_x64"]  # settings belong to a thread
        self.forbidden: list[np.ufunc] = []  # tests for values that end the run
        self._first_calls = {device: threading.Lock() for device in self.devices}
        self._shared = [aligned(x.value) for x in self.inputs if x.axis is None]
        self._shared += map(_processes.to_host, self.specialization.front.captured())
        self.most_rows = max(min(self.rows, block_size or self.rows), 1)
        entry = _log.Entry(self._task, self.most_rows)
        self._follow(_planner.streamed(self._task, self._platform, self.most_rows))
        entry.write(self._schedule, self.threads)
        if entry.has_compiled:
            _recompiles.note(self.specialization.front)
        if self._schedule.leaves_cores_idle:
            _devices.warn_of_idle_cores(task.threads)

    @functools.cached_property
    def xla_chunk(self) -> int:
        return _planner.streamed_on_xla(self._task, self._platform, self.most_rows).chunk

    def use_xla(self, chunk: int) -> None:
        self._follow(_planner.streamed_on_xla(self._task, self._platform, self.most_rows, chunk))

    def use_compiled(self, engine: Engine) -> None:
        """Raises `RefusalError` if that engine cannot run this job."""
        task = self._task._replace(job=_on_engine(self.job, engine))
        self._follow(_planner.streamed(task, self._platform, self.most_rows))

    def _follow(self, schedule: Schedule) -> None:
        self._schedule, self.engine = schedule, schedule.engine
        self.chunk, self.capacity = schedule.chunk, schedule.capacity
        self.threads = self._task.threads if schedule.kernel else len(self.devices)
        if schedule.kernel is not None:  # XLA raises the error of a single row
            schedule = _planner.streamed_on_xla(self._task, self._platform, 1, 1)
        _shard.top_level_program(
            self.job, schedule
        )  # is traced now, while the function is as it was
        self._placed: dict[Device, list[Array]] = {}
        self._on_xla = functools.partial(XlaExecutor, self.job, schedule)

    @property
    def setting(self) -> str:
        """What rounding depends on."""
        if self._schedule.kernel is None:
            return f"{self.build}{CHUNKS_OF}{self.chunk}"
        return f"{self.build}, {self.engine} engine of parajax {VERSION}"

    @functools.cached_property
    def program_digest(self) -> str:
        return digest(self.specialization.batch_trace())

    @functools.cached_property
    def unmapped_outputs(self) -> list[HostArray]:
        unread = [spec.type(self.rows) for spec in self.job.inputs if spec.mapped]
        with jax.enable_x64(self._x64):
            values = self.specialization.unmapped_outputs(
                self._operands(self._shared, unread), self.rows
            )
        return [y if _leaves.is_key(y.dtype) else np.asarray(y) for y in values]

    def read(self, start: int, stop: int) -> list[HostArray]:
        """The mapped inputs' rows, at most `capacity` of them."""
        with jax.enable_x64(self._x64):
            return [x.read(start, stop) for x in self.inputs if x.axis is not None]

    def inputs_of(self, rows: Sequence[int]) -> list[HostArray]:
        """All of the job's inputs, for some rows."""
        pieces = zip(*(self.read(row, row + 1) for row in rows), strict=True)
        return self._operands(self._shared, list(map(np.concatenate, pieces)))

    def _operands(self, shared: Sequence[Array], pieces: Sequence[Array]) -> list[Array]:
        sources = iter(shared), iter(pieces)
        return [next(sources[spec.mapped]) for spec in self.job.inputs]

    def compute(self, thread: int, pieces: Sequence[HostArray], count: int) -> list[HostArray]:
        """Each output's value for each of the `count` rows of `pieces`, which `read` gave."""
        outputs = None
        if self._schedule.kernel is not None:
            operands = self._operands(self._shared, pieces)
            job = self.job
            outputs = KernelExecutor(job.inputs, job.outputs, self._schedule, count).run(operands)
            if outputs is None and count > 1:
                raise FailingRowError
        if outputs is None:
            device = self._device_for(thread)
            with jax.enable_x64(self._x64):
                outputs = self._compute_on_xla(device, pieces, count)
        for test in self.forbidden:
            if any(jnp.issubdtype(y.dtype, jnp.inexact) and test(y).any() for y in outputs):
                raise FloatingPointError(f"invalid value ({test.__name__[2:]}) in the result")
        return outputs

    def _compute_on_xla(
        self, device: Device, pieces: Sequence[HostArray], count: int
    ) -> list[HostArray]:
        destination = Destination(device, committed=True)
        with self._first_calls[device]:
            if device not in self._placed:
                shared = jax.device_put(self._shared, device)
                # JAX makes other threads wait until a first call has ended, so that has no rows.
                self._on_xla(0, destination).to_host(self._operands(shared, pieces))
                self._placed[device] = shared
        operands = self._operands(self._placed[device], pieces)
        return self._on_xla(count, destination).to_host(operands)

    def _device_for(self, thread: int) -> Device:
        place = thread // _CALLS_PER_DEVICE if self._platform == "cpu" else thread
        return self.devices[place % len(self.devices)]


@kept_with_job
def _on_engine(job: Job, engine: Engine) -> Job:
    return dataclasses.replace(job, engine=engine)
