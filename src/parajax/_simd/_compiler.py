"""From a function of one row to kernels for this processor."""

import functools
import sys
import threading
from collections.abc import Callable, Sequence

import jax
import numpy as np

from . import _ffi, _llvm
from ._callbacks import Callbacks
from ._estimates import Estimates, scratch_budget
from ._front._stablehlo import Lowered, lower
from ._kernel import Code, Kernel, Sink, write_code
from ._lanes._builder import Lanes
from ._program import Program, read_program
from ._reuse import Memo


class Compiler:
    """`func` takes a row's number and the inputs. Raises `UnsupportedError`.

    An input that is not `mapped` is shared, and an output that is not `by_row` is summed.
    """

    def __init__(
        self,
        func: Callable[..., object],
        types: Sequence[object],
        mapped: Sequence[bool],
        by_row: Sequence[bool],
        engine: str = "simd",
    ) -> None:
        self._processor, self._engine = _llvm.host(), engine
        self._roles = tuple(mapped), tuple(by_row)
        lowered = lower(func, types)
        self._callbacks = Callbacks(lowered.callbacks) if lowered.callbacks else None
        self._memo = Memo(lowered.text(), self._roles, engine, self._processor)
        self._lowered: Lowered | None = lowered  # until it is read
        self._kernels: dict[Lanes, Kernel] = {}
        self._lock = threading.RLock()
        if self._memo.is_new:
            self._read()

    def _read(self) -> tuple[Program, Estimates]:
        """Reading takes as long as LLVM, so it waits for a question that the memo cannot answer."""
        with self._lock:
            if self._lowered is not None:
                program = read_program(self._lowered, *self._roles)
                program = program.across_rows() if self._engine == "simd" else program
                self._known, self._lowered = (program, Estimates(program, self._processor)), None
            return self._known

    def doubt(self, rows: int) -> str | None:
        """Why XLA is the better choice for `rows` rows on each device, if it is."""

        def find() -> str | None:
            _, estimates = self._read()
            return estimates.doubt(rows, estimates.lanes(rows))

        return self._memo.answer(("doubt", rows), find)

    def kernel(
        self, rows: int, most_bytes: int | None = None, *, threads: int = 1, narrow: bool = False
    ) -> Kernel:
        """The kernel for `rows` rows on each of `threads` threads.

        If a thread's scratch memory would pass `most_bytes`, it has fewer lanes, and with `narrow`
        even part of one register. So it has if all threads together would pass their budget.
        """
        question = rows, most_bytes, threads, narrow
        # The budget depends on the machine, and machines may share the answers.
        lanes = self._memo.answer(
            ("lanes", *question, scratch_budget(sys.maxsize)), lambda: self._lanes(*question)
        )
        return self._with_lanes(Lanes(*lanes))

    def _with_lanes(self, lanes: Lanes) -> Kernel:
        memo, name = self._memo, f"{lanes.per_part}x{lanes.parts}"
        with self._lock:
            if lanes not in self._kernels:
                if (parts := memo.load(name)) is not None:
                    code = Code.unpacked(parts)
                else:
                    code = write_code(self._read()[0], self._processor, lanes)
                self._kernels[lanes] = Kernel(
                    code,
                    self._processor,
                    lanes,
                    self._callbacks,
                    lambda x: memo.save(name, x.packed()),
                )
            return self._kernels[lanes]

    def _lanes(self, rows: int, most_bytes: int | None, threads: int, narrow: bool) -> Lanes:
        lanes = self._read()[1].lanes(rows) if self._engine == "simd" else Lanes(1, 1)
        while True:
            kernel = self._with_lanes(lanes)
            per_part, parts = lanes
            budget = scratch_budget(rows * threads * kernel.scratch_bytes // lanes.total)
            over_budget = threads * kernel.scratch_bytes > budget
            over_limit = most_bytes is not None and kernel.scratch_bytes > most_bytes
            if parts > 1 and (over_budget or over_limit):
                lanes = Lanes(per_part, min(parts - 1, 2))
            elif per_part > 2 and (over_budget or (over_limit and narrow)):
                lanes = Lanes(per_part // 2, 1)
            else:
                return lanes


def unavailable(through_xla: bool) -> str | None:
    """What keeps the engine from running here, if anything."""
    if (problem := _llvm.missing()) is not None:
        return problem
    if not (_llvm.host().is_x86 or _llvm.host().is_arm):
        return "the SIMD engine writes code for x86-64 and AArch64 only"
    if through_xla and not _ffi_works():
        return "the SIMD engine does not know this version of XLA's FFI; upgrade parajax"
    return None


@functools.cache
def _ffi_works() -> bool:
    version = _ffi.version()
    return version is not None and (version[1] <= _ffi.NEWEST_KNOWN or _passes_self_test())


def _passes_self_test() -> bool:
    x, one = np.arange(5, dtype=np.int32), jax.ShapeDtypeStruct((1,), np.int32)
    kernel = Compiler(lambda row, value: [row * value], [one, one], [True], [True]).kernel(len(x))
    sinks = [Sink(x.shape, x.dtype, True)]
    run = jax.jit(lambda x: _ffi.call(kernel, [x], sinks, 2, (0, 1, 1, 5, 1))[0][0])
    try:
        with jax.core.eval_context(), jax.default_device("cpu"):
            return bool(np.array_equal(run(x), (x + 1) * x))
    except jax.errors.JaxRuntimeError:
        return False
