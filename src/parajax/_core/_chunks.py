"""What one device does under XLA: the loop over its chunks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from .._base._arrays import Array, HostArray, aligned_with_address, ceil_div
from . import _sums
from ._job import ArgumentSpec, Job, JobFunction

# The places in a program's `control`. Its two flags are read in turn, so XLA cannot read them once.
ROWS, FLAGS = 0, slice(1, 3)

ChunkFunction = Callable[..., list[Array]]  # the `call` of a `JobFunction`


def make_control(rows: int) -> HostArray:
    """A program's row count and flags. A CPU uses it in place, so clearing those stops it."""
    control, _ = aligned_with_address((3,), np.dtype(np.int32))
    control[:] = rows, 1, 1
    return control


class Chunks(NamedTuple):
    """The chunks of one device: they start at `first + k * stride`, for as long as rows last."""

    size: int
    first: Array
    stride: int
    end: Array  # of the rows; a chunk that reaches past it repeats the last one
    capacity: int  # the rows of each output
    padded: bool
    always_one: bool = False
    control: Array = None  # if the loop can be stopped


class ChunkedJob(NamedTuple):
    """What one schedule's program needs of a job. It does not lead to the user's function."""

    name: str
    inputs: tuple[ArgumentSpec, ...]
    outputs: tuple[ArgumentSpec, ...]
    pads: bool
    functions: dict[int, JobFunction]  # by their rows

    @classmethod
    def of(cls, job: Job, chunk: int, end: int) -> "ChunkedJob":
        """The job with the traces that `run_chunks` will need, made before a mesh is entered."""
        pads = job.division.pads
        functions = {n: job.function(n) for n in (chunk, chunk if pads else end % chunk) if n}
        return cls(job.name, job.inputs, job.outputs, pads, functions)


def run_chunks(job: ChunkedJob, chunks: Chunks, operands: Sequence[Array]) -> list[Array]:
    padded = chunks.padded and job.pads

    def compute(step: Array, size: int = chunks.size) -> list[Array]:
        start = chunks.first + step * chunks.stride
        index = start + jnp.arange(size, dtype=jnp.int32)
        weight = jnp.ones(size, jnp.float32)
        if padded:
            weight = jnp.where(index < chunks.end, weight, _sums.PADDING_WEIGHT)
            index = jnp.minimum(index, chunks.end - 1)

        def take(x: Array) -> Array:
            if padded:
                return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
            return lax.dynamic_slice_in_dim(x, start, size, allow_negative_indices=False)

        inputs = [take(x) if p.mapped else x for p, x in zip(job.inputs, operands, strict=True)]
        values = job.functions[size].call(weight, *inputs)
        return [
            y if spec.mapped else y.astype(_sums.accumulator_dtype(spec.dtype))
            for spec, y in zip(job.outputs, values, strict=True)
        ]

    tail = chunks.end % chunks.size if chunks.padded and not job.pads else 0
    if chunks.always_one and (padded or not chunks.padded):
        return compute(jnp.int32(0))

    def advance(step: Array, state: list[Array], size: int = chunks.size) -> list[Array]:
        return [
            _store(old, step * chunks.size, y, padded)
            if spec.mapped
            else _sums.add_chunk(old, step, y)
            for spec, old, y in zip(job.outputs, state, compute(step, size), strict=True)
        ]

    parts = 2 if chunks.capacity > chunks.size * _sums.CHUNKS_PER_PARTIAL_SUM else 1
    state: list[Array] = [
        jnp.zeros(spec.full_shape(chunks.capacity), spec.dtype)
        if spec.mapped
        else (jnp.zeros(spec.shape, _sums.accumulator_dtype(spec.dtype)),) * parts
        for spec in job.outputs
    ]
    steps = jnp.int32(ceil_div(chunks.end - tail - chunks.first, chunks.stride))
    if chunks.control is None:
        state = lax.fori_loop(jnp.int32(0), steps, advance, state)
    else:
        _, state = lax.while_loop(
            lambda x: (x[0] < steps) & (chunks.control[FLAGS.start + (x[0] & 1)] != 0),
            lambda x: (x[0] + 1, advance(*x)),
            (jnp.int32(0), state),
        )
    if tail:
        is_mine = chunks.first + steps * chunks.stride == chunks.end - tail
        state = lax.cond(is_mine, lambda x: advance(steps, x, tail), lambda x: x, state)
    return [x if p.mapped else sum(x[1:], x[0]) for p, x in zip(job.outputs, state, strict=True)]


def _store(rows: Array, start: Array, chunk: Array, padded: bool) -> Array:
    if len(rows) % len(chunk) == 0 or not padded:
        return lax.dynamic_update_slice_in_dim(rows, chunk, start, 0, allow_negative_indices=False)
    index = start + jnp.arange(len(chunk), dtype=jnp.int32)
    return rows.at[index].set(chunk, mode="drop", unique_indices=True, indices_are_sorted=True)


def in_groups_of(
    function: ChunkFunction,
    size: int,
    inputs: Sequence[ArgumentSpec],
    outputs: Sequence[ArgumentSpec],
) -> ChunkFunction:
    """A function of any number of rows from one of `size`. JAX can differentiate this loop."""

    def in_groups(weight: Array, *operands: Array) -> list[Array]:
        rows = len(weight)
        if rows == size:
            return function(weight, *operands)

        def group(places: Array) -> list[Array]:
            at = jnp.minimum(places, rows - 1)
            pairs = zip(inputs, operands, strict=True)
            own = [jnp.asarray(x)[at] if spec.mapped else x for spec, x in pairs]
            return function(jnp.where(places < rows, weight[at], _sums.PADDING_WEIGHT), *own)

        places = jnp.arange(ceil_div(rows, size) * size, dtype=jnp.int32).reshape(-1, size)
        return [
            y.reshape(places.size, *spec.shape)[:rows] if spec.mapped else y.sum(0, dtype=y.dtype)
            for spec, y in zip(outputs, lax.map(group, places), strict=True)
        ]

    return in_groups
