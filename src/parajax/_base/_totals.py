"""Running totals on the host, whose error does not grow with the number of their terms.

A total is an array of two: a wide sum, and the part of it that was rounded away. Its error is so
far below the result's precision that the order of the additions does not show.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from ._arrays import Array, DType, HostArray, Shape


def _add_parts(a: Array, b: Array) -> tuple[Array, Array]:
    high = a[0] + b[0]
    from_b = high - a[0]
    lost = (a[0] - (high - from_b)) + (b[0] - from_b)
    return high, np.where(np.isfinite(high), a[1] + b[1] + lost, 0)


def zero(shape: Shape, dtype: DType) -> HostArray:
    return np.zeros((2, *shape), _wide(dtype))


def _wide(dtype: DType) -> DType:
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.dtype(np.complex128 if dtype.kind == "c" else np.float64)
    return np.dtype(np.uint64 if dtype.kind == "u" else np.int64)


def of_rows(rows: HostArray, dtype: DType) -> HostArray:
    """The total of `rows`, for a result of `dtype`."""
    wide = _wide(dtype)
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


def add(a: HostArray, b: HostArray) -> HostArray:
    with np.errstate(all="ignore"):
        return np.stack(_add_parts(a, b))


def finish(total: HostArray, dtype: DType, divisor: int | None = None) -> HostArray:
    with np.errstate(all="ignore"):
        value = total[0] + total[1]
        return np.asarray(value if divisor is None else value / divisor).astype(dtype)


def of_parts(parts: Sequence[HostArray], dtype: DType) -> HostArray:
    """The sum of what several devices or pieces have added up."""
    if len(parts) == 1:
        return np.asarray(parts[0], dtype)
    return finish(of_rows(np.stack(parts), dtype), dtype)
