"""The inputs of a run, read piece by piece."""

import hashlib
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from .._base import _leaves, _processes
from .._call._arguments import Call, Leaf
from .._call._program import rows_first

_BYTES_PER_READ = 1 << 24


class Input:
    """A mapped or shared argument, as plain NumPy data with its rows first."""

    def __init__(self, leaf: Leaf, value: Any) -> None:
        self.name, self.shape = leaf.name, tuple(map(int, value.shape))
        self.axis = None if leaf.axis is None else leaf.axis % len(self.shape)
        if isinstance(value, jax.Array):
            self.dtype: Any = value.dtype
            self.weak: bool = jax.typeof(value).weak_type
            value = jax.random.key_data(value) if _leaves.is_key(value.dtype) else value
            value = _processes.whole(value)  # slicing a JAX array compiles for each size
        else:
            self.dtype, self.weak = _leaves.jax_dtype(np.dtype(value.dtype), leaf.name), False
        self.value = value

    def read(self, start: int, stop: int) -> Any:
        rows = slice(start, stop)
        piece = self.value[(*[slice(None)] * self.axis, rows) if self.axis else rows]
        return rows_first(_leaves.as_array(piece, self.name), self.axis)

    def describe(self) -> dict[str, Any]:
        digest = hashlib.sha256()
        for piece in self._pieces():
            digest.update(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
        return {
            "axis": self.axis,
            "shape": list(self.shape),
            "dtype": str(self.dtype),
            "sha256": digest.hexdigest(),
        }

    def _pieces(self) -> Iterator[Any]:
        if self.axis is None:
            yield self.value
            return
        rows = self.shape[self.axis]
        row_bytes = math.prod(self.shape) // max(rows, 1) * self.dtype.itemsize
        step = max(_BYTES_PER_READ // max(row_bytes, 1), 1)
        for start in range(0, rows, step):
            yield self.read(start, min(start + step, rows))


def open_inputs(call: Call) -> tuple[list[Input], Call]:
    """The call's inputs, and the same call with their types in their place."""
    call.rows()  # refuses missing axes and mismatched sizes
    inputs = list(map(Input, call.form.operands, call.operands))
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak) for x in inputs]
    return inputs, call._replace(operands=types)
