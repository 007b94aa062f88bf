"""A block: the finished results of a run of rows."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._call._results import Outlet
from . import _totals


@dataclasses.dataclass
class Block:
    start: int
    stop: int
    values: list[Any]  # for each output, its rows or its total
    failures: dict[int, str] = dataclasses.field(default_factory=dict)
    # The first and last good rows with all their outputs, to check the function against later.
    samples: dict[int, list[Any]] = dataclasses.field(default_factory=dict)
    setting: str = ""  # what rounding depended on

    @classmethod
    def empty(cls, start: int, stop: int, outlets: Sequence[Outlet]) -> "Block":
        values = [
            _totals.zero(outlet.row)
            if outlet.is_reduced
            else np.empty(outlet.row.full_shape(stop - start), outlet.row.dtype)
            for outlet in outlets
        ]
        return cls(start, stop, values)

    @property
    def good_rows(self) -> int:
        return self.stop - self.start - len(self.failures)

    def add_rows(self, start: int, outputs: Sequence[Any], outlets: Sequence[Outlet]) -> None:
        """Take in the outputs for the rows from `start` on. Rows must come in order."""
        for i, (outlet, rows) in enumerate(zip(outlets, outputs, strict=True)):
            if outlet.is_reduced:
                self.values[i] = _totals.add(self.values[i], _totals.of_rows(rows))
            else:
                self.values[i][start - self.start :][: len(rows)] = rows
        if outputs:
            first = next(iter(self.samples.items()), (start, [np.array(y[0]) for y in outputs]))
            last = start + len(outputs[0]) - 1, [np.array(y[-1]) for y in outputs]
            self.samples = dict([first, last])

    def add_failure(self, row: int, message: str, outlets: Sequence[Outlet]) -> None:
        self.failures[row] = message
        for outlet, values in zip(outlets, self.values, strict=True):
            if not outlet.is_reduced:
                values[row - self.start] = _missing(values.dtype)

    def add_block(self, other: "Block", outlets: Sequence[Outlet]) -> None:
        """Take in a block that lies within this one."""
        self.failures.update(other.failures)
        for i, (outlet, values) in enumerate(zip(outlets, other.values, strict=True)):
            if outlet.is_reduced:
                self.values[i] = _totals.add(self.values[i], values)
            else:
                self.values[i][other.start - self.start : other.stop - self.start] = values


def _missing(dtype: Any) -> float:
    inexact = jnp.issubdtype(dtype, jnp.inexact)
    return np.nan if inexact and np.isnan(np.array(np.nan).astype(dtype)) else 0
