"""The inputs of a run, read piece by piece."""

import hashlib
import math
import threading
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from .._base import _leaves, _processes
from .._base._arrays import Array, DType, HostArray, rows_first
from .._call._arguments import Call, Leaf

_MOST_COPIED_BYTES = 1 << 27
_SEGMENT_BYTES = 1 << 20


class Input:
    """A mapped or shared argument, as plain NumPy data with its rows first.

    A run computes long after its call, when the caller may have reused a buffer. So an input is
    copied or, if it is too large, each segment of it has a checksum that later reads must match.
    """

    def __init__(self, leaf: Leaf, value: Array, lock: threading.Lock) -> None:
        self.name, self.shape = leaf.name, tuple(map(int, value.shape))
        self.axis = None if leaf.axis is None else leaf.axis % len(self.shape)
        self._lock, self._can_change = lock, False
        self._checksums: list[int] | None = None
        if isinstance(value, jax.Array):
            self.dtype: DType = value.dtype
            self.weak: bool = jax.typeof(value).weak_type
            value = jax.random.key_data(value) if _leaves.is_key(value.dtype) else value
            value = _processes.to_host(value)  # slicing a JAX array compiles for each size
        else:
            self.dtype, self.weak = _leaves.jax_dtype(np.dtype(value.dtype), leaf.name), False
            small = isinstance(value, np.ndarray) and value.nbytes <= _MOST_COPIED_BYTES
            self._can_change = self.axis is not None and not small
            value = value if self._can_change else value.copy()
        self.value = value
        self._rows = 0 if self.axis is None else self.shape[self.axis]
        row_bytes = math.prod(self.shape) // max(self._rows, 1) * self.dtype.itemsize
        self._segment = max(_SEGMENT_BYTES // max(row_bytes, 1), 1)
        if self._can_change and isinstance(value, np.ndarray):
            for _ in self._segments():
                pass

    def read(self, start: int, stop: int) -> HostArray:
        if self._checksums is None:
            return self._read(start, stop)
        first = start // self._segment
        numbers = range(first, (stop - 1) // self._segment + 1)
        rows = np.concatenate([self._checked(number, self._checksums) for number in numbers])
        return rows[start - first * self._segment :][: stop - start]

    def _read(self, start: int, stop: int) -> HostArray:
        rows = slice(start, min(stop, self._rows))
        index = (*[slice(None)] * self.axis, rows) if self.axis else rows
        if isinstance(self.value, np.ndarray):
            piece = _leaves.as_array(self.value[index], self.name)
        else:
            with self._lock:  # a reader may move a position in a file, which other inputs share
                piece = np.array(_leaves.as_array(self.value[index], self.name))
        return np.asarray(rows_first(piece, self.axis))

    def _checked(self, number: int, checksums: list[int]) -> HostArray:
        start = number * self._segment
        rows = np.array(self._read(start, start + self._segment), order="C")
        checksum = zlib.crc32(_bytes(rows))
        if number == len(checksums):
            checksums.append(checksum)
        if checksums[number] != checksum:
            raise ValueError(
                f"`{self.name}` has changed since the call, in rows {start:,} to "
                f"{start + len(rows) - 1:,}. It is too large to copy, or is read from a file, so "
                "leave it as it is until the run has ended."
            )
        return rows

    def _segments(self) -> Iterator[tuple[int, HostArray]]:
        checksums = self._checksums or []
        for number, start in enumerate(range(0, self._rows, self._segment)):
            yield (
                start,
                self._checked(number, checksums)
                if self._can_change
                else self._read(start, start + self._segment),
            )
        self._checksums = checksums if self._can_change else None

    def describe(self, rows: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """Its entry in a manifest, and the entry that its first `rows` rows would have."""
        entire, beginning = hashlib.sha256(), hashlib.sha256()
        if self.axis is None:
            entire = beginning = hashlib.sha256(_bytes(self.value))
        for start, piece in self._segments():
            cut = max(rows - start, 0)
            entire.update(_bytes(piece[:cut]))
            beginning = entire.copy() if cut else beginning
            entire.update(_bytes(piece[cut:]))
        entry = {"axis": self.axis, "shape": list(self.shape), "dtype": str(self.dtype)}
        shape = [rows if axis == self.axis else size for axis, size in enumerate(self.shape)]
        return {**entry, "sha256": entire.hexdigest()}, {
            **entry,
            "shape": shape,
            "sha256": beginning.hexdigest(),
        }


def _bytes(array: HostArray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def open_inputs(call: Call) -> tuple[list[Input], Call]:
    """The call's inputs, and the same call with their types in their place."""
    lock = threading.Lock()
    inputs = [
        Input(leaf, x, lock) for leaf, x in zip(call.structure.operands, call.operands, strict=True)
    ]
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak) for x in inputs]
    return inputs, call._replace(operands=types)
