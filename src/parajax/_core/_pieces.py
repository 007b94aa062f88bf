"""Running a job on NumPy arrays with code that takes the number of rows as an argument.

Such code is compiled once for any batch and any number of CPU devices, and threads call it.
"""

import functools
import itertools
import threading
from collections.abc import Sequence

import jax
import numpy as np

from .. import _simd
from .._base._arrays import Array, HostArray, aligned_empty, ceil_div
from .._jaxprs import _context
from . import _sums, _threads
from ._chunks import Chunks, run_chunks
from ._devices import Device
from ._job import Job, Port, kept_with_job
from ._shard import named

# A CPU device runs this many calls at once, so that many threads can share one executable.
_CALLS_PER_DEVICE = 32
_STRIPES_PER_THREAD = 64


def device_for(thread: int, devices: Sequence[Device]) -> Device:
    return devices[thread // _CALLS_PER_DEVICE if devices[0].platform == "cpu" else thread]


class PieceProgram:
    """The chunk loop with buffers for `capacity` rows, a piece. It computes only those in use."""

    def __init__(self, job: Job, chunk: int, capacity: int) -> None:
        self.chunk, self.capacity, self._inputs = chunk, capacity, job.inputs
        self._x64: bool = jax.config.values["jax_enable_x64"]  # settings belong to a thread
        job.kernel(chunk)

        def piece(count: Array, offset: Array, *operands: Array) -> list[Array]:
            return run_chunks(
                job, Chunks(chunk, 0, chunk, count, capacity, chunk > 1, offset), operands
            )

        # `count` says which device runs it.
        self._run = jax.jit(named(job, piece), keep_unused=True)
        self._first_calls: dict[Device, threading.Lock] = {}
        self._compiled: set[Device] = set()

    def compute(
        self, device: Device, operands: Sequence[Array], start: int, count: int
    ) -> list[HostArray]:
        """The mapped operands hold `count` rows. The outputs have room for `capacity`."""
        inputs = [
            self._filled(p, x) if p.per_row else x
            for p, x in zip(self._inputs, operands, strict=True)
        ]
        with jax.enable_x64(self._x64), _context.detached():
            arguments = jax.device_put(np.int32(count), device), np.int32(start), *inputs
            if device not in self._compiled:
                # JAX makes other threads wait until a first call has ended, so that has no rows.
                with self._first_calls.setdefault(device, threading.Lock()):
                    if device not in self._compiled:
                        self._run(jax.device_put(np.int32(0), device), *arguments[1:])
                        self._compiled.add(device)
            return list(map(np.asarray, self._run(*arguments)))

    def _filled(self, port: Port, piece: HostArray) -> HostArray:
        if len(piece) == self.capacity:
            return piece
        buffer = aligned_empty(port.full_shape(self.capacity), port.dtype)
        buffer[: len(piece)] = piece  # the rest is never read
        return buffer


@kept_with_job
def piece_program(job: Job, chunk: int, capacity: int) -> PieceProgram:
    return PieceProgram(job, chunk, capacity)


def run_in_pieces(
    job: Job,
    program: PieceProgram,
    operands: Sequence[HostArray],
    rows: int,
    threads: int,
    length: int,
) -> list[HostArray]:
    """Run XLA on pieces of `length` rows, which the threads take in turn."""
    outputs, starts = _rows_for(job, rows), itertools.count(0, length)
    devices = jax.local_devices(backend="cpu")

    def work(thread: int) -> list[HostArray]:
        totals = [_sums.zero(() if p.per_row else p.shape, p.dtype) for p in job.outputs]
        while (start := next(starts)) < rows:
            span, count = slice(start, start + length), min(length, rows - start)
            pieces = [
                x[span] if p.per_row else x for p, x in zip(job.inputs, operands, strict=True)
            ]
            for i, y in enumerate(
                program.compute(device_for(thread, devices), pieces, start, count)
            ):
                if job.outputs[i].per_row:
                    outputs[i][span] = y[:count]
                else:
                    totals[i] = _sums.add(totals[i], _sums.of_rows(y[None], y.dtype))
        return totals

    parts = zip(*_threads.at_once(work, min(threads, ceil_div(rows, length))), strict=True)
    return [
        y if port.per_row else _sums.finish(functools.reduce(_sums.add, totals), port.dtype)
        for port, y, totals in zip(job.outputs, outputs, parts, strict=True)
    ]


def run_engine(
    job: Job,
    kernel: _simd.Kernel,
    operands: Sequence[HostArray],
    rows: int,
    threads: int,
    offset: int = 0,
) -> list[HostArray] | None:
    """Run the SIMD engine, which writes each row where it belongs. None if a row has an error."""
    lanes = kernel.lanes
    threads = min(threads, ceil_div(rows, lanes))
    stripe = max(rows // (threads * _STRIPES_PER_THREAD * lanes), 1) * lanes
    inputs, outputs = list(map(np.ascontiguousarray, operands)), _rows_for(job, rows)
    if all(port.per_row for port in job.outputs):
        cursor = np.zeros(1, np.int64)  # from which each thread takes a stripe when it is free
        run = kernel.prepare(inputs, outputs, cursor, stripe, stripe, rows, offset)
        return outputs if all(_threads.at_once(lambda _: run(), threads)) else None

    # For the sums to come out the same each time, each thread has fixed stripes.
    def work(thread: int) -> list[HostArray] | None:
        own = [
            y if p.per_row else np.empty_like(y) for p, y in zip(job.outputs, outputs, strict=True)
        ]
        cursor = np.array([thread * stripe], np.int64)
        run = kernel.prepare(inputs, own, cursor, threads * stripe, stripe, rows, offset)
        return own if run() else None

    results = [x for x in _threads.at_once(work, threads) if x is not None]
    if len(results) < threads:
        return None
    pairs = zip(job.outputs, zip(*results, strict=True), strict=True)
    return [ys[0] if port.per_row else _sums.of_parts(ys, port.dtype) for port, ys in pairs]


def _rows_for(job: Job, rows: int) -> list[HostArray]:
    return [aligned_empty(port.full_shape(rows), port.dtype) for port in job.outputs]
