"""Compiled code for a program, the buffers that it needs, and calling it from Python."""

import ctypes
import functools
import itertools
import json
import struct
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..._base._arrays import DType, HostArray, Shape, aligned_with_address
from ..._base._threads import interruptibly
from .._ir._tally import Tally
from .._llvm._lines import Lanes
from .._llvm._machine_code import Library, optimized_code
from .._llvm._target import Processor
from .._llvm._tasks import Scratch
from . import _lapack
from ._callbacks import SYMBOL, Callbacks
from ._threads import runtime

ENTRY_POINT = "enter"

_BYTE = np.dtype(np.uint8)


class Code(NamedTuple):
    """All of a kernel that functions with the same program can share."""

    scratch: Scratch
    can_fail: bool
    tally: Tally
    source: str
    table: bytes
    machine: bytes = b""  # once LLVM has made it

    def packed(self) -> list[bytes]:
        facts = json.dumps([self.scratch, self.can_fail, self.tally]).encode()
        return [facts, self.source.encode(), self.table, self.machine]

    @classmethod
    def unpacked(cls, parts: Sequence[bytes]) -> "Code":
        facts, source, table, machine = parts
        scratch, can_fail, tally = json.loads(facts)
        return cls(Scratch(*scratch), can_fail, Tally(*tally), source.decode(), table, machine)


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
        self.processor, self.lanes, self.scratch = processor, lanes.total, code.scratch
        self.tally = code.tally
        self.table, self._table_address = aligned_with_address((len(code.table),), _BYTE)
        self.table[:] = np.frombuffer(code.table, np.uint8)
        self.has_callbacks = callbacks is not None  # if only under XLA, to raise an error
        self.calls_back = callbacks is not None and SYMBOL in code.source
        if callbacks is not None and self.calls_back:
            self.table[: len(callbacks.key)] = np.frombuffer(callbacks.key, np.uint8)

    @property
    def has_machine_code(self) -> bool:
        return self._library is not None or bool(self._given.machine)

    def compile(self) -> Library:
        """The machine code, which is made when it is first asked for."""
        with self._lock:  # a second library would free the first under a running thread
            if self._library is None:
                if code := self._given.machine:
                    self._link()
                else:
                    code = optimized_code(self.source, self.processor, self._link)
                    self._keep(self._given._replace(machine=code))
                self._library = Library(self.source, self.processor, code)
            return self._library

    def _link(self) -> None:
        """Make the functions known that its code calls."""
        runtime()
        _lapack.link(self.source)

    @functools.cached_property
    def _code(self) -> int:
        return self.compile().address(ENTRY_POINT)

    def header(self, arrays: int, threads: int) -> bytes:
        """What `_threads.ll` needs to know of a call with so many inputs and outputs."""
        scratch = self.scratch
        first = scratch.for_all(threads) + threads * scratch.own_below
        offsets = threads * scratch.shared_below, first, scratch.for_thread(threads)
        return struct.pack("=5q", arrays + len(self.data) + 2, threads, *offsets)

    def scratch_type(self, threads: int) -> tuple[Shape, DType]:
        return (max(self.scratch.total(threads), 1),), _BYTE

    def run(
        self,
        inputs: Sequence[HostArray],
        outputs: Sequence[tuple[Shape, DType]],
        rows: int,
        threads: int,
    ) -> list[HostArray] | None:
        """Arrays of the types `outputs` with the results, or None if a row has an error."""
        read = [np.ascontiguousarray(x) for x in (*inputs, *self.data)]
        types = [*outputs, self.scratch_type(threads)]
        written, places = zip(*itertools.starmap(aligned_with_address, types), strict=True)
        addresses = [*(x.ctypes.data for x in read), self._table_address, *places]
        buffers = struct.pack(f"{len(addresses)}P", *addresses)
        runtime().start_threads(threads)
        call = self._code, buffers, self.header(len(inputs) + len(outputs), threads), rows
        succeeded = (
            self._run_aside(call, read, written) if self.calls_back else runtime().run(*call)
        )
        return list(written[:-1]) if succeeded else None

    def _run_aside(self, call: tuple[int, bytes, bytes, int], *arrays: object) -> bool:
        """Run in another thread: in a callback, a signal's exception would pass for a row's."""
        stop = ctypes.c_int32()

        def run(*kept_alive: object) -> bool:
            return runtime().run(*call, ctypes.byref(stop))

        work = functools.partial(run, self, *arrays)
        return interruptibly(work, lambda: setattr(stop, "value", 1))
