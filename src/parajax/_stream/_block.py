"""A block: the finished results of a run of rows."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from .._base import _totals
from .._base._arrays import DType, HostArray
from .._call._results import Output


@dataclasses.dataclass
class Block:
    start: int
    stop: int
    values: list[HostArray]  # for each output, its rows or its total
    failures: dict[int, str] = dataclasses.field(default_factory=dict)
    # The first and last good rows with all their outputs, to check the function against later.
    samples: dict[int, list[HostArray]] = dataclasses.field(default_factory=dict)
    setting: str = ""  # what rounding depended on
    program: str | None = None  # the digest of the function that computed it

    @classmethod
    def empty(cls, start: int, stop: int, outputs: Sequence[Output]) -> "Block":
        values = [
            _totals.zero(output.row.shape, output.dtype)
            if output.is_reduced
            else np.empty(output.row.full_shape(stop - start), output.row.dtype)
            for output in outputs
        ]
        return cls(start, stop, values)

    @property
    def good_rows(self) -> int:
        return self.stop - self.start - len(self.failures)

    def add_rows(self, start: int, values: Sequence[HostArray], outputs: Sequence[Output]) -> None:
        """Take in the outputs for the rows from `start` on. Rows must come in order."""
        for i, (output, rows) in enumerate(zip(outputs, values, strict=True)):
            if output.is_reduced:
                self.values[i] = _totals.add(self.values[i], _totals.of_rows(rows, output.dtype))
            else:
                self.values[i][start - self.start :][: len(rows)] = rows
        if values:
            first = next(iter(self.samples.items()), (start, [np.array(y[0]) for y in values]))
            last = start + len(values[0]) - 1, [np.array(y[-1]) for y in values]
            self.samples = dict([first, last])

    def add_failure(self, row: int, message: str, outputs: Sequence[Output]) -> None:
        self.failures[row] = message
        for output, values in zip(outputs, self.values, strict=True):
            if not output.is_reduced:
                values[row - self.start] = missing(values.dtype)

    def add_block(self, other: "Block", outputs: Sequence[Output]) -> None:
        """Take in a block that lies within this one."""
        self.failures.update(other.failures)
        for i, (output, values) in enumerate(zip(outputs, other.values, strict=True)):
            if output.is_reduced:
                self.values[i] = _totals.add(self.values[i], values)
            else:
                self.values[i][other.start - self.start : other.stop - self.start] = values

    def finished(self, outputs: Sequence[Output], good_rows: int) -> list[HostArray]:
        """The arrays as the caller gets them, though with PRNG keys as their raw data."""
        return [
            _totals.finish(value, output.dtype, good_rows if output.wanted == "mean" else None)
            if isinstance(output.wanted, str)
            else np.moveaxis(value, 0, output.wanted)
            for output, value in zip(outputs, self.values, strict=True)
        ]


def missing(dtype: DType) -> float:
    inexact = jnp.issubdtype(dtype, jnp.inexact)
    return np.nan if inexact and np.isnan(np.array(np.nan).astype(dtype)) else 0
