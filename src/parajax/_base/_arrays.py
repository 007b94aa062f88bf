"""Names for arrays and their types, and NumPy arrays that compiled code can use in place."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = Any  # NumPy's, or one of JAX's own, such as that of PRNG keys
HostArray: TypeAlias = NDArray[Any]
Array: TypeAlias = Any  # of JAX or NumPy, a tracer, or a `ShapeDtypeStruct` in place of one
PyTree: TypeAlias = Any

# XLA's CPU devices use a NumPy array in place if it starts at a multiple of this.
_ALIGNMENT = 64
WORTH_ALIGNING_BYTES = 1 << 16
_COMPARED_BYTES = 1 << 20  # at a time, so that no array of flags is as large as the two compared


def aligned_empty(shape: Shape, dtype: DType) -> HostArray:
    """An array that is aligned if it is large enough for that to matter."""
    if math.prod(shape) * dtype.itemsize < WORTH_ALIGNING_BYTES:
        return np.empty(shape, dtype)
    return aligned_with_address(shape, dtype)[0]


def aligned_with_address(shape: Shape, dtype: DType) -> tuple[HostArray, int]:
    """An empty array that is aligned whatever its size."""
    raw = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(raw.data))  # `raw.ctypes` is slower
    start = -address % _ALIGNMENT
    return np.ndarray(shape, dtype, raw, start), address + start


def same_bits(a: HostArray, b: HostArray) -> bool:
    """For two arrays of one shape and dtype."""
    a, b = (np.ravel(x).view(np.uint8) for x in (a, b))
    pieces = (slice(i, i + _COMPARED_BYTES) for i in range(0, len(a), _COMPARED_BYTES))
    return all(np.array_equal(a[piece], b[piece]) for piece in pieces)


def aligned(x: HostArray) -> HostArray:
    in_place = x.flags.c_contiguous and x.ctypes.data % _ALIGNMENT == 0
    if x.nbytes < WORTH_ALIGNING_BYTES or in_place:
        return x
    copy = aligned_empty(x.shape, x.dtype)
    copy[...] = x
    return copy


def with_capacity(rows: HostArray, capacity: int) -> HostArray:
    """`rows` at the start of an array with room for more, which must never be read."""
    if len(rows) == capacity:
        return rows
    buffer = aligned_empty((capacity, *rows.shape[1:]), rows.dtype)
    buffer[: len(rows)] = rows
    return buffer


def deinterleave(shards: Array, rows: int, chunk: int) -> Array:
    """Put stacked shards, which got their chunks in turn, back in order, and trim the padding."""
    devices, length, *tail = shards.shape
    chunks = shards.reshape(devices, length // chunk, chunk, *tail)
    return chunks.swapaxes(0, 1).reshape(devices * length, *tail)[:rows]


def without_axis(shape: Sequence[int], axis: int) -> Shape:
    axis %= len(shape)
    return (*shape[:axis], *shape[axis + 1 :])


def rows_first(x: Array, axis: int | None) -> Array:
    return x.transpose(axis % x.ndim, *without_axis(range(x.ndim), axis)) if axis else x


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
