"""The native threads on which kernels run. `_threads.ll` is their code.

They hold no Python state, so waking one costs microseconds, and they serve calls from Python and
from XLA alike. CPython lends them its portable threads and locks.
"""

import ctypes
import os
import string
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..._base._messages import warn_at_caller
from .._llvm import _machine_code, _target
from .._llvm._tasks import ATTEND, PARALLEL_FOR
from ._cache import support_library

# The FFI version that the handler is written for. A later minor one only appends fields.
FFI_VERSION = (0, 1)

_MOST_WORKERS = 1024
# About 0.1 ms, which is what a sleep and a waking take. A map in a loop finds its helpers awake.
_SPINS = 1000
# About 0.3 ms, of looks that take less time. A step of a program seldom has a longer serial part.
_TEAM_SPINS = 12_000
_JOBS = 32  # teams at a time; a function that finds no place on the queue has one thread
_TICK_MICROSECONDS = 100_000  # between two looks for signals, each of which takes the GIL
# CPython's functions, by the names that the runtime calls them.
_LENT = {
    "allocate_lock": "PyThread_allocate_lock",
    "acquire_lock": "PyThread_acquire_lock",
    "acquire_lock_timed": "PyThread_acquire_lock_timed",
    "release_lock": "PyThread_release_lock",
    "release_gil": "PyEval_SaveThread",
    "take_gil": "PyEval_RestoreThread",
    "check_signals": "PyErr_CheckSignals",
}

_Pointer = ctypes.c_void_p
_lock = threading.Lock()
_runtime: "Runtime | None" = None


def runtime() -> "Runtime":
    global _runtime
    if _runtime is None:
        with _lock:
            _runtime = _runtime or Runtime()
    return _runtime


class Runtime:
    """One for each process. It calls `load_payload` if XLA wants a kernel that is not in memory."""

    def __init__(self) -> None:
        self.load_payload: Callable[[int], bool] = lambda address: False
        self._load = ctypes.CFUNCTYPE(ctypes.c_int32, _Pointer)(lambda x: self.load_payload(x))
        self._library = _library(self._load)
        # Workers may outlast the interpreter's modules.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        call = _Pointer, _Pointer, _Pointer, ctypes.c_int64
        self._run = self._function("run", *call, _Pointer, _Pointer)
        # It keeps the GIL, so that ctypes raises what a signal handler has raised meanwhile.
        self._run_on_main = ctypes.PYFUNCTYPE(ctypes.c_int32, *call)(
            self._library.address("run_on_main")
        )
        self.publish = self._function("publish", _Pointer, ctypes.c_int64, _Pointer)
        self.retire = self._function("retire", _Pointer)
        self.handler = self._library.address("handle")
        _machine_code.provide(ATTEND, self._library.address("attend"))
        _machine_code.provide(PARALLEL_FOR, self._library.address("parallel_for"))
        self._workers, self._has_timer, self._starting = 0, False, threading.RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_threads)

    def _function(self, name: str, *parameters: Any) -> Callable[..., int]:
        return ctypes.CFUNCTYPE(ctypes.c_int32, *parameters)(self._library.address(name))

    def _forget_threads(self) -> None:
        self._function("forget_threads")()
        self._workers, self._has_timer, self._starting = 0, False, threading.RLock()

    def _start(self, function: str, otherwise: str) -> bool:
        address = _Pointer(self._library.address(function))
        if ctypes.pythonapi.PyThread_start_new_thread(address, None) != -1:
            return True
        warn_at_caller(
            f"the system refuses to start a thread, so {otherwise}. Raise its limit on processes "
            "(`ulimit -u`, or a container's `pids.max`) or on memory, or lower max_devices.",
            RuntimeWarning,
        )
        return False

    def start_threads(self, count: int) -> None:
        """Have helpers for a call on `count` threads. A caller stands in for missing ones."""
        if self._workers >= (wanted := min(count - 1, _MOST_WORKERS)):
            return
        with self._starting:
            while self._workers < wanted and self._start(
                "serve", f"this call has {self._workers + 1} of its {count}"
            ):
                self._workers += 1

    def run(
        self, kernel: int, buffers: bytes, header: bytes, rows: int, stop: object = None
    ) -> bool:
        """Compute without the GIL. False means a row's error, or that `stop` has been set.

        The main thread runs Python's signal handlers meanwhile, and raises what they raise.
        """
        if threading.current_thread() is not threading.main_thread():
            return not self._run(kernel, buffers, header, rows, stop, None)
        if not self._has_timer:
            self._has_timer = self._start("keep_time", "signals wait for the end of this call")
        return not self._run_on_main(kernel, buffers, header, rows)


def _library(load_payload: Any) -> _machine_code.Library:
    """The runtime's machine code.

    It calls Python's functions by name, so that its code can serve the next process too.
    """
    functions = {ours: getattr(ctypes.pythonapi, theirs) for ours, theirs in _LENT.items()}
    for name, function in {**functions, "load_payload": load_payload}.items():
        _machine_code.provide(f"parajax_{name}", ctypes.cast(function, _Pointer).value or 0)
    return support_library(_source())


def _source() -> str:
    pause = "x86.sse2.pause()" if _target.host().is_x86 else "aarch64.isb(i32 15)"
    text = Path(__file__).with_suffix(".ll").read_text(encoding="utf-8")
    return string.Template(text).substitute(
        pause=f"call void @llvm.{pause}",
        spins=_SPINS,
        team_spins=_TEAM_SPINS,
        jobs=_JOBS,
        tick=_TICK_MICROSECONDS,
        most_workers=_MOST_WORKERS,
        ffi_major=FFI_VERSION[0],
        ffi_minor=FFI_VERSION[1],
    )
