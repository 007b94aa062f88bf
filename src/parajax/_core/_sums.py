"""Adding up rows in a traced program: within a chunk, and from chunk to chunk."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from .._base._arrays import Array, DType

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
