"""Adding up rows: within a chunk, from chunk to chunk, and on the host.

On the host, a total is an array of two: a wide sum, and the part of it that was rounded away. Its
error is so far below the result's precision that the order of the additions does not show.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .._base._arrays import Array, DType, HostArray, Shape

# Padding repeats the last row, so it must not add to a shared argument's gradient. A weight of
# zero would turn an infinite gradient into NaN; this one keeps it infinite, and is otherwise far
# below rounding.
PADDING_WEIGHT = 2.0**-80
# Sums of more chunks than this are kept in two parts, so that rounding errors stay small.
CHUNKS_PER_PARTIAL_SUM = 256


def accumulator_dtype(dtype: DType) -> DType:
    """The dtype in which to add up values of `dtype`."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jnp.dtype(jnp.float32) if narrow else dtype


def _along_rows(vector: Array, like: Array) -> Array:
    return vector.reshape(vector.shape + (1,) * (like.ndim - 1))


def real_rows(rows: Array, is_real: Array) -> Array:
    """Zeros in place of the others. Multiplying would turn an infinite row into NaN."""
    return jnp.where(_along_rows(is_real, rows), rows, jnp.zeros_like(rows))


def weigh(rows: Array, weight: Array) -> Array:
    """Scale the derivatives of padding away."""
    weight = _along_rows(weight, rows).astype(rows.dtype)
    return jnp.where(weight == 0, 0, rows * weight)


def of_chunk(rows: Array, weight: Array) -> Array:
    """The sum of a chunk's real rows."""
    return (_differentiable if jnp.issubdtype(rows.dtype, jnp.inexact) else _sum_of_real_rows)(
        rows, weight
    )


def _sum_of_real_rows(rows: Array, weight: Array) -> Array:
    return real_rows(rows, weight == 1).sum(0, dtype=rows.dtype)


_differentiable = jax.custom_jvp(_sum_of_real_rows)


@_differentiable.defjvp
def _sum_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    return _differentiable(*primals), weigh(tangents[0], primals[1]).sum(0)


def add_chunk(parts: tuple[Array, ...], step: Array, value: Array) -> tuple[Array, ...]:
    recent = parts[0] + value
    if len(parts) == 1:
        return (recent,)
    flush = (step + 1) % CHUNKS_PER_PARTIAL_SUM == 0
    return jnp.where(flush, 0, recent), jnp.where(flush, parts[1] + recent, parts[1])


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
