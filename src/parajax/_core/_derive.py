"""Jobs made from other jobs: tangent, transpose and batch.

Each transforms the kernel, outside the mesh, and is then mapped like any other job. A derivative
therefore recomputes its chunk's forward pass and keeps nothing from one chunk to the next.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import checkify

from .._jaxprs import _context
from .._jaxprs._cost import read_facts
from ._job import Job, Kernel, Port, weigh

Mask = tuple[bool, ...]


def select(mask: Sequence[bool], values: Sequence[Any]) -> list[Any]:
    return [value for keep, value in zip(mask, values, strict=True) if keep]


def merge(mask: Sequence[bool], chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """The inverse of selecting by `mask` and by its opposite."""
    sources = iter(others), iter(chosen)
    return [next(sources[keep]) for keep in mask]


def opposite(mask: Sequence[bool]) -> Mask:
    return tuple(not keep for keep in mask)


def tangent(job: Job, perturbed: Mask) -> Job:
    """From the inputs and the tangents of the perturbed ones, to the inexact outputs' tangents."""
    inexact = [port.is_inexact for port in job.outputs]
    count = len(job.inputs)

    def body(kernel: Kernel, index: Any, weight: Any, *operands: Any) -> list[Any]:
        fixed = select(opposite(perturbed), operands[:count])

        def func(*moving: Any) -> list[Any]:
            return select(inexact, kernel(index, weight, *merge(perturbed, moving, fixed)))

        if any(type(effect).__name__ == "ErrorEffect" for effect in job.effects):
            # The forward pass reports failed checks; `checkify` cannot reach them in here.
            func = _ignore_checks(func)
        return list(jax.jvp(func, select(perturbed, operands[:count]), list(operands[count:]))[1])

    inputs = [*job.inputs, *select(perturbed, job.inputs)]
    return _derive(job, ("jvp", perturbed), inputs, select(inexact, job.outputs), body)


def _ignore_checks(func: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    return lambda *args: checkify.checkify(func)(*args)[1]


def transpose(job: Job, linear: Mask, nonzero: Mask) -> Job:
    """From the other inputs and the nonzero cotangents, to the `linear` inputs' cotangents."""
    known = select(opposite(linear), job.inputs)
    seeds, results = select(nonzero, job.outputs), select(linear, job.inputs)

    def body(kernel: Kernel, index: Any, weight: Any, *operands: Any) -> list[Any]:
        def func(*moving: Any) -> list[Any]:
            inputs = merge(linear, moving, operands[: len(known)])
            return select(nonzero, kernel(index, weight, *inputs))

        pairs = zip(seeds, operands[len(known) :], strict=True)
        cotangents = [weigh(x, weight) if port.per_row else x for port, x in pairs]
        types = [port.type(len(index)) for port in results]
        return list(jax.linear_transpose(func, *types)(cotangents))

    return _derive(job, ("transpose", linear, nonzero), [*known, *seeds], results, body)


def batch(job: Job, batched: Mask, size: int, name: Hashable) -> Job:
    """Give the `batched` inputs and all outputs one more axis, right after the rows."""

    def grow(port: Port) -> Port:
        return port._replace(shape=(size, *port.shape))

    def body(kernel: Kernel, index: Any, weight: Any, *operands: Any) -> list[Any]:
        in_axes = [int(p.per_row) if b else None for p, b in zip(job.inputs, batched, strict=True)]
        out_axes = [int(port.per_row) for port in job.outputs]
        func = functools.partial(kernel, index, weight)
        return jax.vmap(func, in_axes, out_axes, axis_name=name, axis_size=size)(*operands)

    inputs = [grow(port) if b else port for port, b in zip(job.inputs, batched, strict=True)]
    outputs = list(map(grow, job.outputs))
    return _derive(job, ("vmap", batched, size, name), inputs, outputs, body)


def trace_kernel(job: Job, rows: int, kernel: Kernel | None = None) -> tuple[Any, list[Any]]:
    types = [jax.ShapeDtypeStruct((rows,), dtype) for dtype in (jnp.int32, jnp.float32)]
    types += [port.type(rows) for port in job.inputs]
    return _context.trace_apart(kernel or job.kernel(rows), types)


def _derive(
    parent: Job,
    key: tuple[Any, ...],
    inputs: Sequence[Port],
    outputs: Sequence[Port],
    body: Callable[..., list[Any]],
) -> Job:
    @functools.cache
    def trace(rows: int) -> Any:
        return trace_kernel(job, rows, functools.partial(body, parent.kernel(rows)))

    def make_kernel(rows: int) -> Kernel:
        jaxpr, consts = trace(rows)
        return functools.partial(jax.core.eval_jaxpr, jaxpr, (), *consts)

    if parent.only_chunk is not None:
        facts = parent.read_facts
    else:
        facts = lambda: read_facts(trace(parent.probe)[0], parent.probe)  # noqa: E731
    job = dataclasses.replace(
        parent,
        name=f"{key[0]}_{parent.name}",
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        make_kernel=make_kernel,
        read_facts=facts,
        parent=parent,
    )
    return parent.remember(key, lambda: job)
