"""Calling a kernel from within an XLA program.

All kernels have one FFI target. A program holds its kernel's payload: a key and the source.
XLA does not say when it is done with a program, so code is freed with its `Kernel`, and made again
from the payload should a program still want it.
"""

import collections
import contextlib
import ctypes
import functools
import hashlib
import json
import struct
import threading
import weakref
import zlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ..._base._arrays import Array, DType, HostArray, Shape
from ..._base._cpu import most_threads
from .._llvm._machine_code import Library
from .._llvm._target import Processor
from . import _lapack
from ._ffi_header import header, version_if_fitting
from ._kernel import ENTRY_POINT, Kernel
from ._threads import FFI_VERSION, runtime

# The newest minor version of the FFI whose header was read.
NEWEST_KNOWN = 6

_TARGET = "parajax_kernel"
# How the runtime calls a kernel. A serialized program of another release must not be run with it.
_CONVENTION = 2
_PREFIX = struct.Struct("=qq")  # of a payload: its key, and the bytes that follow
# A program that was started just before its function was dropped may still be waiting to run.
_KEPT_AFTER_USE = 8

_lock = threading.Lock()
_payloads: "weakref.WeakKeyDictionary[Kernel, HostArray]" = weakref.WeakKeyDictionary()
_dropped: collections.deque[tuple[object, Library]] = collections.deque()
_reloaded: dict[int, Library] = {}


@functools.cache
def version() -> tuple[int, int] | None:
    """The version of jaxlib's FFI, if it has our major version and our handler fits it."""
    found = version_if_fitting(header())
    return found if found and found[0] == FFI_VERSION[0] else None


def call(
    kernel: Kernel,
    inputs: Sequence[Array],
    outputs: Sequence[tuple[Shape, DType]],
    rows: Array,
    threads: int,
) -> tuple[list[Array], Array]:
    """`Kernel.run` as a step of a traced program, with a flag for a row's error."""
    runtime().start_threads(threads)
    sizes = np.frombuffer(kernel.header(len(inputs) + len(outputs), threads), np.uint32)
    operands = [_payload(kernel), sizes, jnp.asarray(rows, jnp.int32)]
    types = [*outputs, kernel.scratch_type(threads), ((), np.int32)]
    results = [jax.ShapeDtypeStruct(*type_) for type_ in types]
    target = jax.ffi.ffi_call(_TARGET, results, has_side_effect=kernel.calls_back)
    *arrays, _, status = target(*operands, *inputs, *kernel.data, kernel.table)
    return arrays, status != 0


@functools.cache
def _register() -> None:
    runtime().load_payload = _load_payload
    handler = jax.ffi.pycapsule(ctypes.c_void_p(runtime().handler))
    jax.ffi.register_ffi_target(_TARGET, handler, platform="cpu")


def _payload(kernel: Kernel) -> HostArray:
    with _lock:
        if kernel not in _payloads:
            _register()
            _free_dropped()
            content = zlib.compress(
                json.dumps([_CONVENTION, kernel.processor, kernel.source]).encode(), 1
            )
            key = int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)
            library = kernel.compile()
            weakref.finalize(kernel, _dropped.append, (_publish(key, library), library))
            _payloads[kernel] = np.frombuffer(_PREFIX.pack(key, len(content)) + content, np.uint8)
        return _payloads[kernel]


def _publish(key: int, library: Library) -> object:
    node = (ctypes.c_int64 * 4)()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(node))  # calls may walk past it for good
    runtime().publish(node, key, library.address(ENTRY_POINT))
    return node


def _free_dropped() -> None:
    for _ in range(len(_dropped) - _KEPT_AFTER_USE):
        node, library = _dropped.popleft()
        if not runtime().retire(node):
            _dropped.append((node, library))


def _load_payload(address: int) -> bool:
    key, size = _PREFIX.unpack(ctypes.string_at(address, _PREFIX.size))
    with contextlib.suppress(Exception), _lock:  # nothing can be raised through XLA
        if key not in _reloaded:
            content = zlib.decompress(ctypes.string_at(address + _PREFIX.size, size))
            convention, processor, source = json.loads(content)
            if convention != _CONVENTION:
                return False
            _lapack.link(source)
            _reloaded[key] = Library(source, Processor(*processor))
            runtime().start_threads(most_threads())
            _publish(key, _reloaded[key])
    return key in _reloaded
