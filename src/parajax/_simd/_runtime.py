"""The native threads on which kernels run. `_runtime.ll` is their code.

They hold no Python state and never take the GIL, so waking one costs microseconds, and they serve
calls from Python and from XLA alike. CPython lends them its portable threads and locks.
"""

import contextlib
import ctypes
import os
import signal
import string
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from . import _llvm
from ._reuse import Memo

# The FFI version that the handler is written for. A later minor one only appends fields.
FFI_VERSION = (0, 1)

_MOST_WORKERS = 1024
# About 0.1 ms, which is what a sleep and a waking take. A map in a loop finds its helpers awake.
_SPINS = 2000
_LOCKING = "allocate", "acquire", "release"
_ERROR, _STOPPED = 1, 2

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
    """One for each process. It calls `load_image` if XLA wants a kernel that is not in memory."""

    def __init__(self) -> None:
        self.load_image: Callable[[int], bool] = lambda address: False
        self._load = ctypes.CFUNCTYPE(ctypes.c_int32, _Pointer)(lambda x: self.load_image(x))
        self._library = _library(self._load)
        # Workers may outlast the interpreter's modules.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self._run = self._function("run", *[_Pointer] * 5)
        self.publish = self._function("publish", _Pointer, ctypes.c_int64, _Pointer)
        self.retire = self._function("retire", _Pointer)
        self.handler = self._library.address("handle")
        self._on_interrupt = _Pointer(self._library.address("on_interrupt"))
        flags = ctypes.CFUNCTYPE(_Pointer)(self._library.address("interrupt_flags"))()
        self._flags = (ctypes.c_int32 * 2).from_address(flags)
        self._workers = 0
        if sys.platform != "win32":
            self._libc = ctypes.CDLL(None)
            os.register_at_fork(after_in_child=self._forget_threads)

    def _function(self, name: str, *parameters: Any) -> Callable[..., int]:
        return ctypes.CFUNCTYPE(ctypes.c_int32, *parameters)(self._library.address(name))

    def _forget_threads(self) -> None:
        self._function("forget_threads")()
        self._workers = 0

    def start_threads(self, count: int) -> None:
        """Have helpers for a call on `count` threads. A caller stands in for missing ones."""
        while self._workers < min(count - 1, _MOST_WORKERS):
            with _lock:
                if self._workers < min(count - 1, _MOST_WORKERS):
                    self._workers += 1
                    serve = _Pointer(self._library.address("serve"))
                    ctypes.pythonapi.PyThread_start_new_thread(serve, None)

    def run(
        self, kernel: int, buffers: bytes, header: bytes, limits: object, stoppable: bool
    ) -> bool:
        """Compute without the GIL. False means a row's error."""
        if not stoppable:
            return not self._run(kernel, buffers, header, limits, None) & _ERROR
        while True:
            with self._hearing_ctrl_c() as flag:
                status = self._run(kernel, buffers, header, limits, flag)
            # A handler that raises nothing lets the call go on, which must then start again.
            if status != _STOPPED:
                return not status & _ERROR

    @contextlib.contextmanager
    def _hearing_ctrl_c(self) -> Iterator[object]:
        """Python handles a signal only between instructions, so native code takes it meanwhile."""
        is_main = threading.current_thread() is threading.main_thread()
        if sys.platform == "win32" or not is_main or not callable(signal.getsignal(signal.SIGINT)):
            yield None
            return
        number, before = int(signal.SIGINT), (ctypes.c_int64 * 32)()  # room for any `sigaction`
        self._flags[0] = self._flags[1] = 0
        self._libc.sigaction(number, None, before)
        try:
            self._libc.signal(number, self._on_interrupt)
            yield self._flags
        finally:
            self._libc.sigaction(number, before, None)
        if self._flags[1]:
            signal.raise_signal(signal.SIGINT)


def _library(load_image: Any) -> _llvm.Library:
    """It calls Python's functions by name, so that its code can serve the next process too."""
    functions = {f"{x}_lock": getattr(ctypes.pythonapi, f"PyThread_{x}_lock") for x in _LOCKING}
    for name, function in {**functions, "load_image": load_image}.items():
        _llvm.provide(f"parajax_{name}", ctypes.cast(function, _Pointer).value or 0)
    source, processor = _source(), _llvm.host()
    memo = Memo(source, processor)
    known = memo.load("threads") or []
    library = _llvm.Library(source, processor, *known)
    if not known:
        memo.save("threads", [library.code])
    return library


def _source() -> str:
    pause = "x86.sse2.pause()" if _llvm.host().is_x86 else "aarch64.isb(i32 15)"
    text = Path(__file__).with_suffix(".ll").read_text(encoding="utf-8")
    return string.Template(text).substitute(
        pause=f"call void @llvm.{pause}",
        spins=_SPINS,
        most_workers=_MOST_WORKERS,
        ffi_major=FFI_VERSION[0],
        ffi_minor=FFI_VERSION[1],
    )
