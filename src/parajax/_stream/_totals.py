"""Sums that do not depend on where the blocks happened to end.

A total is an array of two: a wide sum, and the part of it that was rounded away. Its error is so
far below the result's precision that the order of the additions does not show.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from .._core._job import Port


def zero(row: Port) -> Any:
    return np.zeros((2, *row.shape), _wide(row.dtype))


def _wide(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.dtype(np.complex128 if dtype.kind == "c" else np.float64)
    return np.dtype(np.uint64 if dtype.kind == "u" else np.int64)


def of_rows(rows: Any) -> Any:
    wide = _wide(rows.dtype)
    with np.errstate(all="ignore"):
        if rows.dtype != wide or wide.kind in "iu":
            total = rows.sum(0, dtype=wide)
            return np.stack([total, np.zeros_like(total)])
    totals = np.stack([rows, np.zeros_like(rows)])
    while (count := totals.shape[1]) > 1:
        half = count // 2
        pairs = add(totals[:, :half], totals[:, half : 2 * half])
        totals = np.concatenate([pairs, totals[:, 2 * half :]], axis=1)
    return totals[:, 0]


def add(a: Any, b: Any) -> Any:
    with np.errstate(all="ignore"):
        high = a[0] + b[0]
        from_b = high - a[0]
        lost = (a[0] - (high - from_b)) + (b[0] - from_b)
        return np.stack([high, np.where(np.isfinite(high), a[1] + b[1] + lost, 0)])


def finish(total: Any, divisor: int | None, dtype: Any) -> Any:
    with np.errstate(all="ignore"):
        value = total[0] + total[1]
        return np.asarray(value if divisor is None else value / divisor).astype(dtype)
