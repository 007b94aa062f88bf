"""Compiled code for a program, the buffers that it needs, and calling it from Python."""

import ctypes
import functools
import itertools
import math
import struct
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..._base._arrays import Array, DType, HostArray, Shape, aligned_with_address, ceil_div
from ..._base._threads import interruptibly
from .._llvm._lines import Lanes
from .._llvm._machine_code import Library
from .._llvm._target import Processor
from ._callbacks import SYMBOL, Callbacks
from ._threads import runtime

# Threads write no nearer to each other than this, since processors fetch cache lines in pairs.
_APART_BYTES = 128
_FACTS = struct.Struct("=q?")
_BYTE = np.dtype(np.uint8)
_Limits = ctypes.c_int32 * 5


class Output(NamedTuple):
    """An output of a kernel: rows, or else their sum."""

    shape: Shape
    dtype: DType
    mapped: bool

    @property
    def terms(self) -> int:
        """How many arrays hold a thread's sum: for floats, it and what it has rounded away."""
        return 2 if self.dtype.kind in "fc" else 1

    def parts(self, buffer: Array) -> Array:
        """The rows or, stacked, the terms of the sum. One thread's is rounded already."""
        if self.mapped:
            return buffer
        terms = self.terms if len(buffer) > 1 else 1
        return buffer[:, : terms * math.prod(self.shape)].reshape(terms * len(buffer), *self.shape)


class Buffers(NamedTuple):
    """A call's header, and the types of what it writes: the outputs and the scratch memory."""

    header: bytes
    types: tuple[tuple[Shape, DType], ...]


class Code(NamedTuple):
    """All of a kernel that functions with the same program can share."""

    scratch_bytes: int
    can_fail: bool
    source: str
    table: bytes
    machine: bytes = b""  # once LLVM has made it

    def packed(self) -> list[bytes]:
        facts = _FACTS.pack(self.scratch_bytes, self.can_fail)
        return [facts, self.source.encode(), self.table, self.machine]

    @classmethod
    def unpacked(cls, parts: Sequence[bytes]) -> "Code":
        facts, source, table, machine = parts
        scratch_bytes, can_fail = _FACTS.unpack(facts)
        return cls(scratch_bytes, can_fail, source.decode(), table, machine)


class Kernel:
    """Machine code for one program, with the constants and the callbacks of one function.

    `data` follows the inputs of each call. `keep` gets the code once LLVM has made it.
    """

    def __init__(
        self,
        code: Code,
        processor: Processor,
        lanes: Lanes,
        callbacks: Callbacks | None,
        data: Sequence[HostArray],
        keep: Callable[[Code], None],
    ) -> None:
        self._library: Library | None = None
        self._lock = threading.Lock()
        self._given, self._callbacks, self._keep = code, callbacks, keep
        self.source, self.can_fail, self.data = code.source, code.can_fail, data
        self.processor, self.lanes, self.scratch_bytes = processor, lanes.total, code.scratch_bytes
        self.table, self._table_address = aligned_with_address((len(code.table),), _BYTE)
        self.table[:] = np.frombuffer(code.table, np.uint8)
        self.calls_back = callbacks is not None and SYMBOL in code.source
        if callbacks is not None and self.calls_back:
            self.table[: len(callbacks.key)] = np.frombuffer(callbacks.key, np.uint8)

    def compile(self) -> Library:
        """The machine code, which is made when it is first asked for."""
        runtime()
        with self._lock:  # a second library would free the first under a running thread
            if self._library is None:
                self._library = Library(self.source, self.processor, self._given.machine)
                if not self._given.machine:
                    self._keep(self._given._replace(machine=self._library.code))
            return self._library

    @functools.cached_property
    def _code(self) -> int:
        return self.compile().address("enter")

    def buffers(self, inputs: int, sinks: Sequence[Output], threads: int) -> Buffers:
        return _buffers(inputs + len(self.data), tuple(sinks), self.scratch_bytes, threads)

    def run(
        self,
        inputs: Sequence[HostArray],
        sinks: Sequence[Output],
        threads: int,
        limits: Sequence[int],
    ) -> list[HostArray] | None:
        """The `parts` of each output, or None if a row has an error.

        `limits` are the first row, the stride, the stripe, the end and the first row's number.
        """
        header, types = self.buffers(len(inputs), sinks, threads)
        read = [np.ascontiguousarray(x) for x in (*inputs, *self.data)]
        written, places = zip(*itertools.starmap(aligned_with_address, types), strict=True)
        addresses = [*(x.ctypes.data for x in read), self._table_address, *places]
        buffers = struct.pack(f"{len(addresses)}P", *addresses)
        runtime().start_threads(threads)
        call = self._code, buffers, header, _Limits(*limits)
        succeeded = (
            self._run_aside(call, read, written) if self.calls_back else runtime().run(*call)
        )
        return list(map(Output.parts, sinks, written)) if succeeded else None

    def _run_aside(self, call: tuple[int, bytes, bytes, object], *arrays: object) -> bool:
        """In a callback on the main thread, a signal handler's exception would pass for a row's."""
        stop = ctypes.c_int32()

        def run(*kept_alive: object) -> bool:
            return runtime().run(*call, ctypes.byref(stop))

        work = functools.partial(run, self, *arrays)
        return interruptibly(work, lambda: setattr(stop, "value", 1))


@functools.lru_cache(256)
def _buffers(inputs: int, sinks: tuple[Output, ...], scratch_bytes: int, threads: int) -> Buffers:
    types, steps = [], [0] * (inputs + 1)
    for sink in [*sinks, Output((scratch_bytes,), _BYTE, False)]:
        shape, dtype, mapped = sink
        size = max(sink.terms * math.prod(shape), 1) * dtype.itemsize
        step = ceil_div(size, _APART_BYTES) * _APART_BYTES
        types.append((shape if mapped else (threads, step // dtype.itemsize), dtype))
        steps.append(0 if mapped else step)
    # For the sums to come out the same each time, each thread has fixed stripes.
    fixed = not all(sink.mapped for sink in sinks)
    return Buffers(np.array([len(steps), threads, fixed, *steps], np.int64).tobytes(), tuple(types))
