"""From a function of one row to kernels for this processor."""

import functools
import os
import platform
import sys
import threading
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from .._base._arrays import ceil_div
from .._base._compat import jax_jit
from .._jaxprs._guesses import Counts
from ._cost._compile_time import CompileTime, compile_time
from ._cost._estimate import Estimator
from ._cost._programs import Time, Timer
from ._cost._widths import Widths, scratch_budget
from ._frontend._stablehlo import StableHlo, lower
from ._ir._graph import Region
from ._ir._program import Program
from ._ir._tally import Tally
from ._llvm import _target
from ._llvm._lines import ONE_ROW, Lanes
from ._passes import BEFORE_FINDING, Pass
from ._pipeline import across_rows, as_kernel, as_map, read_program, with_maps
from ._runtime import _ffi, _lapack
from ._runtime._cache import Memo
from ._runtime._callbacks import Callbacks
from ._runtime._kernel import Code, Kernel
from ._source import write_code

# In bytes. The factors of a long Fourier transform are computed sooner than they are compressed.
_MOST_KEPT_TABLE = 2 << 20
_PLENTY = 512  # rows for a thread, from which on more make no difference to the lanes


class Compiler:
    """The kernels for one function of a row, and estimates of their work.

    An input that is not mapped is shared, and an output that is not mapped is summed. The inputs at
    the places `constants` are rounded as constants would be. Raises `UnsupportedError`.
    """

    _passes: Sequence[Pass] | None = None  # in place of the usual ones after the lowering

    def __init__(
        self,
        func: Callable[..., object],
        types: Sequence[object],
        mapped_inputs: Sequence[bool],
        mapped_outputs: Sequence[bool],
        constants: Sequence[int] = (),
    ) -> None:
        self._processor = _target.host()
        self._roles = tuple(mapped_inputs), tuple(mapped_outputs), tuple(constants)
        lowered = lower(func, types, marks_solvers=self._passes is not None)
        self.results, self._data = lowered.results, lowered.data
        self._callbacks = Callbacks(lowered.callbacks) if lowered.callbacks else None
        self._memo = Memo(
            lowered.text(),
            type(self).__name__,
            self._roles,
            self._processor,
            bool(_lapack.targets()),
        )
        self._lowered: StableHlo | None = lowered  # until it is read
        self._kernels: dict[str, Kernel] = {}
        self._lock = threading.RLock()
        self._memo.answer(("compiles",), lambda: self._read() is not None)  # or else this raises

    def _read(self) -> Program:
        """The program. Reading is slow, so it waits for a question that the memo cannot answer."""
        with self._lock:
            if self._lowered is not None:
                self._program = read_program(
                    self._lowered, *self._roles, _lapack.targets(), self._passes
                )
                self._lowered = None
            return self._program

    @functools.cached_property
    def _across_rows(self) -> Program:
        return across_rows(self._read())

    @functools.cached_property
    def _widths(self) -> Widths:
        return Widths(self._across_rows, self._processor)

    @functools.cached_property
    def _estimator(self) -> Estimator:
        return Estimator(self._across_rows, self._processor, self._widths)

    def has_other_signs(self) -> bool:
        """Whether the signs of eigenvectors or singular vectors show, with no way to LAPACK's."""
        return self._memo.answer(
            ("signs",),
            lambda: any(
                op.attributes.get("shows_signs") and "reaches_lapack" not in op.attributes
                for op in self._read().graph.walk()
            ),
        )

    def compile_time(self) -> CompileTime:
        found = self._memo.answer(("compile time",), lambda: compile_time(self._read().graph))
        return CompileTime(*found)

    def plain_work(self) -> Counts:
        """A row's work apart from products, transforms and factorizations, for any compiler."""
        return self._memo.answer(("plain work",), lambda: self._estimator.plain_work())

    def estimates(self, engine: str, rows: int, threads: int) -> dict[Lanes, Tally]:
        """The lanes that a kernel could have, each with what it is then expected to do."""
        choices, (share, _) = [ONE_ROW], self._share(rows, threads)
        if engine != "row":
            choices = self._memo.answer(("choices", share), lambda: self._widths.choices(share))

        def tally(lanes: Lanes) -> Tally:
            return Tally(
                *self._memo.answer(("tally", *lanes), lambda: self._estimator.tally(lanes))
            )

        # The lanes set the order of a sum, which the threads must not.
        kept = choices if all(self._roles[1]) else choices[:1]
        return {Lanes(*x): tally(Lanes(*x)) for x in kept}

    def _share(self, rows: int, threads: int) -> tuple[int, int]:
        """The rows of a thread, and the threads, as far as those bear on the lanes."""
        if not all(self._roles[1]):
            return min(rows, _PLENTY), os.cpu_count() or 1
        return min(ceil_div(rows, threads), _PLENTY), threads

    def kernel(
        self,
        engine: str,
        rows: int,
        most_bytes: int | None = None,
        *,
        threads: int = 1,
        lanes: Lanes | None = None,
        narrow: bool = False,
    ) -> Kernel:
        """The kernel for `rows` rows on `threads` threads, with the usual lanes or with `lanes`.

        If a thread's scratch memory would pass `most_bytes`, it has fewer lanes, and with `narrow`
        even part of one register. So it has if all threads together would pass their budget.
        """
        if engine == "row":
            return self._with_lanes(ONE_ROW)
        share, threads = self._share(rows, threads)
        question = rows, lanes or self._widths.choices(share)[0], most_bytes, threads, narrow
        # The budget depends on the machine, and machines may share the answers.
        found = self._memo.answer(
            ("lanes", *question, scratch_budget(sys.maxsize)), lambda: self._lanes(*question)
        )
        return self._with_lanes(Lanes(*found))

    def _with_lanes(self, lanes: Lanes) -> Kernel:
        def graph() -> Region:
            return as_map(self._read() if lanes == ONE_ROW else self._across_rows, lanes)

        return self._kernel(f"{lanes.width}x{lanes.interleave}", lanes, graph)

    def _kernel(self, name: str, lanes: Lanes, graph: Callable[[], Region]) -> Kernel:
        memo = self._memo

        def keep(code: Code) -> None:
            if len(code.table) <= _MOST_KEPT_TABLE:
                memo.save(name, code.packed())

        with self._lock:
            if name not in self._kernels:
                parts = memo.load(name)
                code = (
                    Code.unpacked(parts) if parts else write_code(graph(), self._processor, lanes)
                )
                self._kernels[name] = Kernel(
                    code, self._processor, lanes, self._callbacks, self._data, keep
                )
            return self._kernels[name]

    def _lanes(
        self, rows: int, lanes: Lanes, most_bytes: int | None, threads: int, narrow: bool
    ) -> Lanes:
        while True:
            scratch, (width, interleave) = self._with_lanes(lanes).scratch, lanes
            each, busy = scratch.for_thread(1), min(threads, ceil_div(rows, lanes.total))
            over_budget = busy * each > scratch_budget(rows * each // lanes.total)
            over_limit = most_bytes is not None and scratch.total(1) > most_bytes
            if interleave > 1 and (over_budget or over_limit):
                lanes = Lanes(width, min(interleave - 1, 2))
            elif width > 2 and (over_budget or (over_limit and narrow)):
                lanes = Lanes(width // 2, 1)
            else:
                return lanes


class ProgramCompiler(Compiler):
    """The kernels for a whole program. Its maps have one engine's lanes, or under "auto" any."""

    _passes = BEFORE_FINDING

    def __init__(self, func: Callable[..., object], types: Sequence[object], outputs: int) -> None:
        super().__init__(func, types, [True] * len(types), [True] * outputs)
        self._timer, self._graphs = Timer(self._processor, across_rows), dict[str, Region]()

    def _graph(self, engine: str) -> Region:
        with self._lock:
            if engine not in self._graphs:
                engines = ("simd", "row") if engine == "auto" else (engine,)
                self._graphs[engine] = with_maps(self._read(), self._timer, engines)
            return self._graphs[engine]

    def time(self, engine: str) -> Time:
        """Its expected time, before any code is written."""
        return Time(
            *self._memo.answer(
                ("time", engine), lambda: self._timer.of_ops(self._graph(engine).ops)
            )
        )

    def maps(self, engine: str) -> list[tuple[int, int]]:
        """The rows of each of its maps, and how many of them are computed at once."""

        def within(graph: Region) -> Iterator[tuple[int, int]]:
            for op in (x for x in graph.walk() if x.name == "mapped"):
                yield op["rows"], op["lanes"].total
                yield from within(op["program"].graph)

        return self._memo.answer(("maps", engine), lambda: list(within(self._graph(engine))))

    def kernel(self, engine: str, *_: object, **__: object) -> Kernel:
        return self._kernel(engine, ONE_ROW, lambda: as_kernel(self._graph(engine)))


def unavailable(through_xla: bool) -> str | None:
    """What keeps the engine from running here, if anything."""
    if (problem := _target.missing()) is not None:
        return problem
    # Asking LLVM would load it, which a call that stays on XLA is spared.
    if platform.machine().lower() not in ("x86_64", "amd64", "aarch64", "arm64"):
        return "parajax's compiler writes code for x86-64 and AArch64 only"
    if through_xla and not _ffi_works():
        return "parajax's compiler does not know this version of XLA's FFI; upgrade parajax"
    return None


@functools.cache
def _ffi_works() -> bool:
    version = _ffi.version()
    return version is not None and (version[1] <= _ffi.NEWEST_KNOWN or _passes_self_test())


def _passes_self_test() -> bool:
    x, one = np.arange(100, dtype=np.int32), jax.ShapeDtypeStruct((), np.int32)
    kernel = Compiler(lambda x: [x * x], [one], [True], [True]).kernel("simd", len(x))
    run = jax_jit(lambda x: _ffi.call(kernel, [x], [(x.shape, x.dtype)], len(x), 2)[0][0])
    try:
        with jax.core.eval_context(), jax.default_device("cpu"):
            return bool(np.array_equal(run(x), x * x))
    except jax.errors.JaxRuntimeError:
        return False
