"""Computing any run of rows in one thread, with code that is compiled once."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .. import _simd
from .._base import _leaves, _processes
from .._base._arrays import Array, HostArray, aligned, ceil_div
from .._base._describe import describe_build
from .._base._version import VERSION
from .._call._arguments import Call
from .._call._traced import TracedCalls
from .._core import _chunk_size, _devices, _engines, _pieces, _planner
from .._core._devices import Device, Layout
from .._core._job import Engine, Job, kept_with_job, row_bytes
from .._jaxprs import _walk
from .._jaxprs._fingerprint import digest
from ._inputs import open_inputs

_PIECE_BYTES = 1 << 21
# How a setting goes on after the build.
CHUNKS_OF, ENGINE_OF_0_1 = ", chunks of ", ", SIMD engine"


class FailingRowError(ValueError):
    """The SIMD engine has met an error, and cannot tell in which of its rows."""


class Computer:
    """Neither the size of a block nor the search for a failing row costs a compile."""

    def __init__(self, calls: TracedCalls, call: Call, block_size: int | None) -> None:
        count = _devices.count_devices(calls.options.max_devices, local=True)
        self.inputs, self.call = open_inputs(call)
        self.traced, task = calls.get(self.call, count)
        self.traced.warn_of_mixing(streamed=True)
        if self.traced.unmapped_need_all_rows:
            raise ValueError(
                "an output with None in out_axes depends on the rows, which stream sees a block at "
                'a time. Use out_axes="sum" or "mean", or parallelize.'
            )
        self.rows, self.job, self.outputs = task.rows, self.traced.rows_job, self.traced.outputs
        self.devices = jax.local_devices(backend=_devices.default_device().platform)[
            : task.most_devices
        ]
        self._platform: str = self.devices[0].platform
        self.build = describe_build(self.devices[0])
        self._x64: bool = jax.config.values["jax_enable_x64"]  # settings belong to a thread
        self.forbidden: list[np.ufunc] = []  # tests for values that end the run
        self._placed: dict[Device, list[Array]] = {}
        captured = (
            jax.random.key_data(x) if _leaves.is_key(x.dtype) else x for x in self.traced.captured()
        )
        self._shared = [aligned(x.value) for x in self.inputs if x.axis is None]
        self._shared += map(_processes.whole, captured)
        self.most_rows = max(min(self.rows, block_size or self.rows), 1)
        shard = _chunk_size.streamed_shard(
            self.job, self._platform, self.rows, len(self.devices), self.most_rows
        )
        self.xla_chunk = _planner.local_plan(
            self.job, shard, Layout(None, 1, False, self._platform)
        ).chunk_size
        if not self.use_engine(self.job):
            self.use_xla(self.xla_chunk)

    def use_xla(self, chunk: int) -> None:
        self.engine = "xla"
        self._kernel: _simd.Kernel | None = None
        self._set_chunk(chunk)
        self._program = _pieces.piece_program(self.job, chunk, self.capacity)

    def use_compiled(self, engine: Engine) -> None:
        """Raises `RefusalError` if that engine cannot run this job."""
        self.use_engine(_on_engine(self.job, engine))

    def use_engine(self, job: Job) -> bool:
        devices = max(len(self.devices), ceil_div(self.rows, self.most_rows))
        engine, kernel, _ = _engines.choose(job, max(self.rows, 1), devices, self._platform)
        if kernel is not None:
            self.engine, self._kernel = engine, kernel
            self._set_chunk(kernel.lanes)
            self._program = _pieces.piece_program(self.job, 1, 1)
        return kernel is not None

    def _set_chunk(self, chunk: int) -> None:
        width = row_bytes([*self.job.inputs, *self.job.outputs])
        chunks = min(_PIECE_BYTES // (width * chunk), ceil_div(self.most_rows, chunk))
        self.chunk, self.capacity = chunk, max(chunks, 1) * chunk

    @property
    def setting(self) -> str:
        """What rounding depends on."""
        if self._kernel is None:
            return f"{self.build}{CHUNKS_OF}{self.chunk}"
        return f"{self.build}, {self.engine} engine of parajax {VERSION}"

    @property
    def closes_over_flags(self) -> bool:
        first = self.traced.traces.first
        constants = (*first.consts, *_walk.constants(first.jaxpr))
        return any(getattr(x, "dtype", None) == np.bool_ and x.size > 1 for x in constants)

    @functools.cached_property
    def program_digest(self) -> str:
        traces = self.traced.traces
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
        unread = [port.type(self.rows) for port in self.job.inputs if port.per_row]
        with jax.enable_x64(self._x64):
            values = self.traced.unmapped_outputs(self._operands(self._shared, unread), self.rows)
        return [y if _leaves.is_key(y.dtype) else np.asarray(y) for y in values]

    def read(self, start: int, stop: int) -> list[HostArray]:
        """The mapped inputs' rows, at most `capacity` of them."""
        with jax.enable_x64(self._x64):
            return [x.read(start, stop) for x in self.inputs if x.axis is not None]

    def _operands(self, shared: Sequence[Array], pieces: Sequence[Array]) -> list[Array]:
        sources = iter(shared), iter(pieces)
        return [next(sources[port.per_row]) for port in self.job.inputs]

    def compute(
        self, thread: int, pieces: Sequence[HostArray], start: int, count: int
    ) -> list[HostArray]:
        """Each output's value for each of the `count` rows of `pieces`, which `read` gave."""
        outputs = None
        if self._kernel is not None:
            pairs = zip(self.job.inputs, self._operands(self._shared, pieces), strict=True)
            operands = [np.asarray(x, port.dtype) for port, x in pairs]
            outputs = _pieces.run_engine(self.job, self._kernel, operands, count, 1, start)
            if outputs is None and count > 1:
                raise FailingRowError
        if outputs is None:
            device = _pieces.device_for(thread, self.devices)
            if device not in self._placed:
                with jax.enable_x64(self._x64):
                    self._placed[device] = jax.device_put(self._shared, device)
            operands = self._operands(self._placed[device], pieces)
            outputs = [
                y[:count] for y in self._program.compute(device, operands, start % 2**31, count)
            ]
        for test in self.forbidden:
            if any(jnp.issubdtype(y.dtype, jnp.inexact) and test(y).any() for y in outputs):
                raise FloatingPointError(f"invalid value ({test.__name__[2:]}) in the result")
        return outputs


@kept_with_job
def _on_engine(job: Job, engine: Engine) -> Job:
    return dataclasses.replace(job, engine=engine)
