"""From a job's function of one row to those of chunks, and back."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from .._base._arrays import Array
from .._base._compat import jax_vmap
from .._jaxprs import _context
from .._jaxprs._fingerprint import Fingerprint
from . import _sums
from ._job import ArgumentSpec, JobFunction, argument_types

Specs = Sequence[ArgumentSpec]


def function_of(
    row: JobFunction, inputs: Specs, outputs: Specs, needs_vmap: bool, chunk: int | None
) -> JobFunction:
    """The function for a chunk, or with None for a kernel, which is the row itself.

    A single row has no `vmap` around it, so that its branches stay branches, unless it `needs_vmap`
    for its meaning.
    """
    if chunk is None:
        return (
            row_of(function_of(row, inputs, outputs, True, 1), inputs, outputs)
            if needs_vmap
            else row
        )

    def compute(weight: Array, *operands: Array) -> list[Array]:
        if chunk == 1 and not needs_vmap:
            own = (x[0] if spec.mapped else x for spec, x in zip(inputs, operands, strict=True))
            values = [y[None] for y in row.call(*own)]
        else:
            axes = [0 if spec.mapped else None for spec in inputs]
            values = jax_vmap(row.call, axes, axis_size=chunk)(*operands)
        pairs = zip(outputs, values, strict=True)
        return [y if spec.mapped else _sums.of_chunk(y, weight) for spec, y in pairs]

    jaxpr, consts = _context.trace_apart(compute, argument_types(inputs, chunk))
    call = functools.partial(jax.core.eval_jaxpr, jaxpr, (), *consts)
    return JobFunction(call, Fingerprint(row.key, chunk))


def row_of(chunk: JobFunction, inputs: Specs, outputs: Specs) -> JobFunction:
    """The function of one row, from that of a chunk of one."""

    def compute(*operands: Array) -> list[Array]:
        own = (x[None] if spec.mapped else x for spec, x in zip(inputs, operands, strict=True))
        values = chunk.call(jnp.ones(1, jnp.float32), *own)
        return [y[0] if spec.mapped else y for spec, y in zip(outputs, values, strict=True)]

    return JobFunction(compute, Fingerprint(chunk.key, None))
