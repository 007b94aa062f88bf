"""Computing any run of rows on one device, with one compiled program."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._base import _leaves, _processes
from .._call._arguments import Call
from .._call._programs import Programs
from .._core import _devices
from .._core._job import Job, Port
from .._core._launch import aligned_empty
from .._core._plan import ceil_div
from .._core._planner import local_plan
from .._core._shard import Site, Sweep, run_sweep
from .._jaxprs import _context
from ._inputs import open_inputs

_PIECE_BYTES = 1 << 21
_MOST_CHUNK_BYTES = 1 << 26
# In additions: about a second's work, so that a chunk does not outlast a block.
_MOST_CHUNK_WORK = {"cpu": 4e9}
_MOST_CHUNK_WORK_ELSEWHERE = 1e12


class Engine:
    """The core's loop over chunks, with the number of rows as an argument.

    The program has buffers for `capacity` rows, a piece, and computes just the chunks that hold
    rows. So neither the size of a block nor the search for a failing row costs a compile.
    """

    def __init__(self, programs: Programs, call: Call, block_size: int | None) -> None:
        count = _devices.count_devices(programs.options.max_devices, local=True)
        self.inputs, self.call = open_inputs(call)
        self.program = program = programs.get(self.call, count)
        self.rows = program.rows
        self.devices = jax.local_devices()[: program.job.devices]
        self.platform: str = self.devices[0].platform
        self.ports = [outlet.row for outlet in program.outlets]
        # Settings belong to a thread. This one is needed outside the trace too.
        self._x64: bool = jax.config.values["jax_enable_x64"]
        self._shared: dict[Any, list[Any]] = {}
        self._row_bytes = row_bytes([*program.job.inputs, *self.ports])
        self.most_rows = max(min(self.rows, block_size or self.rows), 1)
        self.use_chunk(self._plan_chunk())

    def _job(self, rows: int) -> Job:
        return self.program.job.remember(("rows", rows), lambda: self.program.rows_job(rows))

    def _plan_chunk(self) -> int:
        job, rows = self.program.job, self.most_rows
        if job.chunk_size is None:
            rows = min(rows, ceil_div(self.rows, len(self.devices)))
        elif job.chunk_size == "auto":
            work = _MOST_CHUNK_WORK.get(self.platform, _MOST_CHUNK_WORK_ELSEWHERE)
            chunks = max(16, 4 * len(self.devices) * jax.process_count())
            rows = min(rows, ceil_div(self.rows, chunks), int(work / max(job.facts.row_work, 1)))
        if not isinstance(job.chunk_size, int):
            rows = min(rows, _MOST_CHUNK_BYTES // self._row_bytes)
        return local_plan(self._job(max(rows, 1)), Site(None, 1, False, self.platform)).chunk_size

    def use_chunk(self, chunk: int) -> None:
        chunks = min(_PIECE_BYTES // (self._row_bytes * chunk), ceil_div(self.most_rows, chunk))
        self.chunk, self.capacity = chunk, max(chunks, 1) * chunk
        job = self._job(self.capacity)
        self._run = job.remember(("stream", chunk), lambda: _counted_program(job, chunk))

    def read(self, start: int, stop: int) -> list[Any]:
        """The mapped inputs' rows, at most `capacity` of them."""
        with jax.enable_x64(self._x64):
            return [x.read(start, stop) for x in self.inputs if x.axis is not None]

    def compute(self, device: Any, pieces: Sequence[Any]) -> list[Any]:
        """Each output's value for each row of `pieces`, which `read` gave."""
        count = len(pieces[0])
        with jax.enable_x64(self._x64), _context.detached():
            if device not in self._shared:
                self._shared[device] = jax.device_put(self._shared_values, device)
            shared, mapped = iter(self._shared[device]), iter(pieces)
            operands = [
                self._fill(port, next(mapped)) if port.per_row else next(shared)
                for port in self.program.job.inputs
            ]
            outputs = self._run(jax.device_put(np.int32(count), device), *operands)
            return [np.asarray(y)[:count] for y in outputs]

    def _fill(self, port: Port, piece: Any) -> Any:
        buffer = aligned_empty(port.full_shape(self.capacity), port.dtype)
        buffer[: len(piece)] = piece  # the rest is never read
        return buffer

    @functools.cached_property
    def _shared_values(self) -> list[Any]:
        captured = [
            _processes.whole(jax.random.key_data(x) if _leaves.is_key(x.dtype) else x)
            for x in self.program.traces.captured
        ]
        return [x.value for x in self.inputs if x.axis is None] + captured


def row_bytes(ports: Sequence[Port]) -> int:
    return max(sum(math.prod(p.shape) * p.dtype.itemsize for p in ports if p.per_row), 1)


def _counted_program(job: Job, chunk: int) -> Any:
    kernel = job.kernel(chunk)

    def block(count: Any, *operands: Any) -> list[Any]:
        return run_sweep(job, kernel, Sweep(chunk, 0, chunk, count, job.rows, chunk > 1), operands)

    return jax.jit(block, keep_unused=True)  # `count` says which device runs it
