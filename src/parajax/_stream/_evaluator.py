"""Computing any run of rows in one thread, with code that is compiled once."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .._base import _leaves, _processes
from .._base._arrays import Array, HostArray, aligned
from .._base._describe import describe_build
from .._base._version import VERSION
from .._call._arguments import Call
from .._call._traced import Dispatcher
from .._core import _devices, _host, _planner
from .._core._devices import Device
from .._core._job import Engine, Job, kept_with_job
from .._core._plan import Schedule
from .._jaxprs._fingerprint import digest
from ._inputs import open_inputs

# How a setting on XLA goes on after the build.
CHUNKS_OF = ", chunks of "


class FailingRowError(ValueError):
    """A kernel has met an error, and cannot tell in which of its rows."""


class Evaluator:
    """Neither the size of a block nor the search for a failing row costs a compile."""

    def __init__(self, calls: Dispatcher, call: Call, block_size: int | None) -> None:
        resources = _devices.resources(calls.options.max_devices, local=True)
        self.inputs, self.call = open_inputs(call)
        self.specialization, task = calls.get(self.call, resources)
        self.specialization.warn_of_mixing(streamed=True)
        if self.specialization.unmapped_need_all_rows:
            raise ValueError(
                "an output with None in out_axes depends on the rows, which stream sees a block at "
                'a time. Use out_axes="sum" or "mean", or parallelize.'
            )
        self.rows, self.job, self.outputs = (
            task.rows,
            self.specialization.rows_job,
            self.specialization.outputs,
        )
        self._task, self._platform = task._replace(job=self.job), _devices.default_device().platform
        self.devices = jax.local_devices(backend=self._platform)[: task.most_devices]
        self.build = describe_build(self.devices[0])
        self._x64: bool = jax.config.values["jax_enable_x64"]  # settings belong to a thread
        self.forbidden: list[np.ufunc] = []  # tests for values that end the run
        self._placed: dict[Device, list[Array]] = {}
        captured = (
            jax.random.key_data(x) if _leaves.is_key(x.dtype) else x
            for x in self.specialization.captured()
        )
        self._shared = [aligned(x.value) for x in self.inputs if x.axis is None]
        self._shared += map(_processes.to_host, captured)
        self.most_rows = max(min(self.rows, block_size or self.rows), 1)
        self._follow(_planner.streamed(self._task, self._platform, self.most_rows))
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
        self._program = _host.piece_program(self.job, schedule)

    @property
    def setting(self) -> str:
        """What rounding depends on."""
        if self._schedule.kernel is None:
            return f"{self.build}{CHUNKS_OF}{self.chunk}"
        return f"{self.build}, {self.engine} engine of parajax {VERSION}"

    @functools.cached_property
    def program_digest(self) -> str:
        traces = self.specialization.traces
        shared = dict(
            zip(
                map(id, traces.captured),
                self._shared[len(self._shared) - len(traces.captured) :],
                strict=True,
            )
        )
        return digest(traces.first.jaxpr, [shared.get(id(x), x) for x in traces.first.consts])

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

    def compute(
        self, thread: int, pieces: Sequence[HostArray], start: int, count: int
    ) -> list[HostArray]:
        """Each output's value for each of the `count` rows of `pieces`, which `read` gave."""
        outputs = None
        if self._schedule.kernel is not None:
            operands = self._operands(self._shared, pieces)
            outputs = _host.run_kernel(self.job, self._schedule, operands, count)
            if outputs is None and count > 1:
                raise FailingRowError
        if outputs is None:
            device = _host.device_for(thread, self.devices)
            if device not in self._placed:
                with jax.enable_x64(self._x64):
                    self._placed[device] = jax.device_put(self._shared, device)
            operands = self._operands(self._placed[device], pieces)
            outputs = self._program.compute(device, operands, count, start)
        for test in self.forbidden:
            if any(jnp.issubdtype(y.dtype, jnp.inexact) and test(y).any() for y in outputs):
                raise FloatingPointError(f"invalid value ({test.__name__[2:]}) in the result")
        return outputs


@kept_with_job
def _on_engine(job: Job, engine: Engine) -> Job:
    return dataclasses.replace(job, engine=engine)
