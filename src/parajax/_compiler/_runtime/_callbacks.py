"""Calling the functions of `jax.debug` from machine code, which takes the GIL for that."""

import ctypes
import functools
import json
import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .._ir._graph import Data, DType, Type
from .._llvm import _machine_code

# Its parameters: the table of constants, the `description` of the call, the addresses of the
# operands' parts, the number of lanes, a bit for each that is active, and the call's stop flag. It
# gives 1 on an error.
SYMBOL = "parajax_callback"
KEY_BYTES = 8  # at the start of the table, which say whose functions are meant

_living: "weakref.WeakValueDictionary[bytes, Callbacks]" = weakref.WeakValueDictionary()


class Callbacks:
    """The functions of one program. Its machine code may serve other programs too."""

    def __init__(self, functions: Sequence[Callable[..., object]]) -> None:
        self.functions, self.key = functions, os.urandom(KEY_BYTES)
        self.x64: bool = jax.config.values["jax_enable_x64"]  # settings belong to a thread
        _living[self.key] = self
        _entry_point()


def description(number: int, types: Sequence[Type]) -> bytes:
    return json.dumps([number, [(shape, dtype.name) for shape, dtype in types]]).encode() + b"\0"


@functools.cache
def _entry_point() -> object:
    pointer, integer = ctypes.c_void_p, ctypes.c_uint64
    parameters = pointer, ctypes.c_char_p, ctypes.POINTER(pointer), integer, integer, pointer
    function = ctypes.CFUNCTYPE(ctypes.c_int32, *parameters)(_call)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(function))  # code may outlast this module
    _machine_code.provide(SYMBOL, ctypes.cast(function, pointer).value or 0)
    return function


def _call(
    table: int, described: bytes, addresses: Sequence[int], lanes: int, active: int, stop: int
) -> int:
    """Call one of the functions.

    After an error, XLA computes the call. It has its own functions, and raises their error.
    """
    try:
        number, types = json.loads(described)
        callbacks = _living[ctypes.string_at(table, KEY_BYTES)]
        parts = iter(addresses)
        operands = [_read(parts, shape, jnp.dtype(dtype), lanes) for shape, dtype in types]
        with jax.enable_x64(callbacks.x64):
            for lane in range(lanes):
                if active >> lane & 1 and not ctypes.c_int32.from_address(stop).value:
                    callbacks.functions[number](*(x[..., lane].copy() for x in operands))
    except BaseException:  # nothing can be raised through machine code
        return 1
    return 0


def _read(parts: Iterator[int], shape: Sequence[int], dtype: DType, lanes: int) -> Data:
    if dtype.kind == "c":
        whole, real = np.empty((*shape, lanes), dtype), np.finfo(dtype).dtype
        whole.real, whole.imag = (_read(parts, shape, real, lanes) for _ in range(2))
        return whole
    content = ctypes.string_at(next(parts), math.prod(shape) * lanes * dtype.itemsize)
    return np.frombuffer(content, dtype).reshape(*shape, lanes)
