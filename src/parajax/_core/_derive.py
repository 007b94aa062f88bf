"""Jobs made from other jobs: tangent, transpose and batch.

Each transforms the function, outside the mesh, and is then mapped like any other job. A derivative
therefore recomputes its chunk's forward pass and keeps nothing from one chunk to the next.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import checkify

from .._base._arrays import Array
from .._base._compat import jax_vmap
from .._jaxprs import _context, _sizes
from .._jaxprs._estimate import Cost, read_cost
from .._jaxprs._walk import Jaxpr
from ._job import ArgumentSpec, ChunkFunction, Job, kept_with_job
from ._sums import weigh

T = TypeVar("T")
Mask = tuple[bool, ...]

# A derivative's cost is read from a trace for this many rows, a prime, which marks their axes.
PROBE = 53


def select(mask: Sequence[bool], values: Sequence[T]) -> list[T]:
    return [value for keep, value in zip(mask, values, strict=True) if keep]


def merge(mask: Sequence[bool], chosen: Sequence[Array], others: Sequence[Array]) -> list[Array]:
    """The inverse of selecting by `mask` and by its opposite."""
    sources = iter(others), iter(chosen)
    return [next(sources[keep]) for keep in mask]


def opposite(mask: Sequence[bool]) -> Mask:
    return tuple(not keep for keep in mask)


@kept_with_job
def tangent(job: Job, perturbed: Mask) -> Job:
    """From the inputs and the tangents of the perturbed ones, to the inexact outputs' tangents."""
    inexact = [spec.is_inexact for spec in job.outputs]
    count = len(job.inputs)

    def body(function: ChunkFunction, index: Array, weight: Array, *operands: Array) -> list[Array]:
        fixed = select(opposite(perturbed), operands[:count])

        def func(*moving: Array) -> list[Array]:
            return select(inexact, function(index, weight, *merge(perturbed, moving, fixed)))

        if "check" in job.effects:
            # The forward pass reports failed checks; `checkify` cannot reach them in here.
            func = _ignore_checks(func)
        return list(jax.jvp(func, select(perturbed, operands[:count]), list(operands[count:]))[1])

    inputs = [*job.inputs, *select(perturbed, job.inputs)]
    return _derive(
        job, "jvp", inputs, select(inexact, job.outputs), body, 2, whole=job.read_rules().mixing
    )


def _ignore_checks(func: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
    return lambda *args: checkify.checkify(func)(*args)[1]


@kept_with_job
def transpose(job: Job, linear: Mask, nonzero: Mask) -> Job:
    """From the other inputs and the nonzero cotangents, to the `linear` inputs' cotangents."""
    known = select(opposite(linear), job.inputs)
    seeds, results = select(nonzero, job.outputs), select(linear, job.inputs)

    def body(function: ChunkFunction, index: Array, weight: Array, *operands: Array) -> list[Array]:
        def func(*moving: Array) -> list[Array]:
            inputs = merge(linear, moving, operands[: len(known)])
            return select(nonzero, function(index, weight, *inputs))

        pairs = zip(seeds, operands[len(known) :], strict=True)
        cotangents = [weigh(x, weight) if spec.mapped else x for spec, x in pairs]
        types = [spec.type(len(index)) for spec in results]
        return list(jax.linear_transpose(func, *types)(cotangents))

    # A backward rule need not be linear, so chunks of its cotangent would not add up to its result.
    rules = job.read_rules()
    whole = rules.on_shared and not all(spec.mapped for spec in results)
    return _derive(
        job, "transpose", [*known, *seeds], results, body, 1.5, whole=whole, pads=not rules.backward
    )


@kept_with_job
def batch(job: Job, batched: Mask, size: int) -> Job:
    """Give the `batched` inputs and all outputs one more axis, right after the rows."""

    def grow(spec: ArgumentSpec) -> ArgumentSpec:
        return spec._replace(shape=(size, *spec.shape))

    def body(function: ChunkFunction, index: Array, weight: Array, *operands: Array) -> list[Array]:
        in_axes = [int(p.mapped) if b else None for p, b in zip(job.inputs, batched, strict=True)]
        out_axes = [int(spec.mapped) for spec in job.outputs]
        func = functools.partial(function, index, weight)
        return jax_vmap(func, in_axes, out_axes, axis_size=size)(*operands)

    inputs = [grow(spec) if b else spec for spec, b in zip(job.inputs, batched, strict=True)]
    outputs = list(map(grow, job.outputs))
    return _derive(job, "vmap", inputs, outputs, body, size)


def trace_chunk(
    job: Job, rows: int, function: ChunkFunction | None = None
) -> tuple[Jaxpr, list[Array]]:
    types = [jax.ShapeDtypeStruct((rows,), dtype) for dtype in (jnp.int32, jnp.float32)]
    types += [spec.type(rows) for spec in job.inputs]
    return _context.trace_apart(function or job.function(rows), types)


def _derive(
    parent: Job,
    kind: str,
    inputs: Sequence[ArgumentSpec],
    outputs: Sequence[ArgumentSpec],
    body: Callable[..., list[Array]],
    effort: float,
    *,
    whole: bool = False,
    pads: bool = True,
) -> Job:
    @functools.lru_cache(maxsize=4)
    def trace(rows: int) -> tuple[Jaxpr, list[Array]]:
        return trace_chunk(job, rows, functools.partial(body, parent.function(rows)))

    def make_function(rows: int) -> ChunkFunction:
        jaxpr, consts = trace(rows)
        return functools.partial(jax.core.eval_jaxpr, jaxpr, (), *consts)

    def cost() -> Cost:
        if parent.only_chunk is not None or parent.mixing is not None or job.whole:
            return parent.cost
        return read_cost(trace(PROBE)[0], _sizes.guessed(PROBE))

    job = dataclasses.replace(
        parent,
        name=f"{kind}_{parent.name}",
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        make_function=make_function,
        read_cost=cost,
        whole=parent.whole or whole,
        pads=parent.pads and pads,
        effort=parent.effort * effort,
        parent=parent,
    )
    return job
