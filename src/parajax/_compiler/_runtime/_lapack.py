"""The way from a kernel to LAPACK: the handlers that jaxlib has for XLA, called as XLA calls them.

They are the very code that XLA runs, and need no other library. `_lapack.ll` stands in for XLA.
"""

import ctypes
import functools
import os
import string
import threading
from pathlib import Path

from ..._base import _compat
from .._llvm import _machine_code
from . import _ffi_header
from ._cache import support_library

# `CALL` takes a handler and its frame. A handler's own symbol is its target's name after `PREFIX`.
PREFIX = "parajax_"
CALL = f"{PREFIX}lapack"

# The functions of XLA's interface that do more than refuse, by their places in it.
_SERVED = {
    "XLA_FFI_Error_GetMessage": "get_message",
    "XLA_FFI_Error_GetDetails": "get_message",
    "XLA_FFI_ThreadPool_Schedule": "schedule",
    "XLA_FFI_ThreadPool_NumThreads": "count_threads",
}
_lock = threading.Lock()


@functools.cache
def targets() -> frozenset[str]:
    """The names of the handlers that a kernel can call."""
    fits = _ffi_header.can_call_handlers(_ffi_header.header())
    return frozenset(_compat.lapack_handlers() if fits else ())


def link(source: str) -> None:
    """Make the symbols known that a kernel with this source needs."""
    if f"@{CALL}(" in source:
        with _lock:
            _library()


@functools.cache
def _library() -> _machine_code.Library:
    offsets, size = _ffi_header.layout(_ffi_header.header(), "Api")
    text = Path(__file__).with_suffix(".ll").read_text(encoding="utf-8")
    library = support_library(string.Template(text).substitute(slots=size // 8))
    for name, address in zip(("get_threads", "set_threads"), _compat.start_lapack(), strict=True):
        ctypes.c_uint64.from_address(library.variable(name)).value = address
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # code may outlast this module
    api = (ctypes.c_uint64 * (size // 8)).from_address(library.variable("api"))
    api[0] = size
    for name, offset in offsets.items():
        if name.startswith("XLA_FFI_"):
            api[offset // 8] = library.address(_SERVED.get(name, "refuse"))
    _machine_code.provide(CALL, library.address("call"))
    for target, address in _compat.lapack_handlers().items():
        _machine_code.provide(PREFIX + target, address)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            after_in_child=ctypes.CFUNCTYPE(None)(library.address("forget_callers"))
        )
    return library
