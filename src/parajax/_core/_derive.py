"""Jobs made from other jobs: primal, tangent, transpose and batch.

Each transforms the function, outside the mesh, and is then mapped like any other job. A derivative
therefore recomputes its chunk's forward pass and keeps nothing from one chunk to the next.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax.experimental import checkify

from .._base import _signals
from .._base._arrays import Array
from .._base._compat import expanded, jax_vmap
from .._jaxprs import _context, _sizes
from .._jaxprs._estimate import Cost, of_row, read_cost
from .._jaxprs._fingerprint import fingerprint
from .._jaxprs._walk import Jaxpr
from ._chunks import ChunkFunction
from ._job import ArgumentSpec, Job, JobFunction, argument_types, kept_with_job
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
def primal(job: Job, perturbed: Mask) -> Job:
    """The job's forward pass under a derivative, where custom rules replace their functions."""

    def body(function: ChunkFunction, _: Array, *operands: Array) -> list[Array]:
        def func(*moving: Array) -> list[Array]:
            return function(*merge(perturbed, moving, select(opposite(perturbed), operands)))

        with _signals.suppress(Exception):  # a rule for forward mode may be inseparable
            return list(jax.linearize(func, *select(perturbed, operands))[0])
        return function(*operands)

    rules = job.read_rules()
    if not (any(perturbed) and (rules.own_values or rules.reverse_only)):
        return job
    found = _derive(job, "primal", job.inputs, job.outputs, body, 1, whole=rules.mixing)
    return found if rules.own_values else dataclasses.replace(found, runs_as=job.runs_as or job)


@kept_with_job
def tangent(job: Job, perturbed: Mask) -> Job:
    """The job from the inputs and some of their tangents, to the inexact outputs' tangents."""
    inexact = [spec.is_inexact for spec in job.outputs]
    count = len(job.inputs)

    def body(function: ChunkFunction, weight: Array, *operands: Array) -> list[Array]:
        fixed = select(opposite(perturbed), operands[:count])

        def func(*moving: Array) -> list[Array]:
            return select(inexact, function(*merge(perturbed, moving, fixed)))

        if "check" in job.effects:
            # The forward pass reports failed checks; `checkify` cannot reach them in here.
            func = _ignore_checks(func)
        return list(jax.jvp(func, select(perturbed, operands[:count]), list(operands[count:]))[1])

    inputs = [*job.inputs, *select(perturbed, job.inputs)]
    outputs, whole = select(inexact, job.outputs), job.read_rules().mixing
    found = _derive(job, "jvp", inputs, outputs, body, 2, whole=whole)
    return dataclasses.replace(found, perturbed=perturbed)


def _ignore_checks(func: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
    return lambda *args: checkify.checkify(func)(*args)[1]


@kept_with_job
def transpose(job: Job, linear: Mask, nonzero: Mask) -> Job:
    """The job from the other inputs and nonzero cotangents, to the `linear` inputs' cotangents."""
    known = select(opposite(linear), job.inputs)
    seeds, results = select(nonzero, job.outputs), select(linear, job.inputs)

    def body(function: ChunkFunction, weight: Array, *operands: Array) -> list[Array]:
        def func(*moving: Array) -> list[Array]:
            inputs = merge(linear, moving, operands[: len(known)])
            return select(nonzero, function(*inputs))

        pairs = zip(seeds, operands[len(known) :], strict=True)
        cotangents = [
            weigh(x, weight) if spec.mapped and weight is not None else x for spec, x in pairs
        ]
        types = [spec.type(None if weight is None else len(weight)) for spec in results]
        return list(jax.linear_transpose(func, *types)(cotangents))

    # A backward rule need not be linear, so chunks of its cotangent would not add up to its result.
    rules = job.read_rules()
    whole = rules.on_shared and not all(spec.mapped for spec in results)
    return _derive(
        job, "transpose", [*known, *seeds], results, body, 1.5, whole=whole, pads=not rules.backward
    )


def to_batch(job: Job, batched: Mask) -> Mask:
    """The inputs that `batch` needs with the new axis, if the `batched` ones have it."""
    if not _batches_its_parent(job):
        return batched
    primals, tangents = batched[: len(job.perturbed)], iter(batched[len(job.perturbed) :])
    either = [
        (moves and next(tangents)) or x for x, moves in zip(primals, job.perturbed, strict=True)
    ]
    return (*either, *select(job.perturbed, either))


def _batches_its_parent(job: Job) -> bool:
    """Whether it is the tangent of a `custom_vjp`, which JAX can only transpose."""
    return bool(job.perturbed) and job.read_rules().reverse_only


@kept_with_job
def batch(job: Job, batched: Mask, size: int) -> Job:
    """Give the `batched` inputs and all outputs one more axis, right after the rows."""
    if job.parent is not None and _batches_its_parent(job):
        return tangent(batch(job.parent, batched[: len(job.perturbed)], size), job.perturbed)

    def grow(spec: ArgumentSpec) -> ArgumentSpec:
        return spec._replace(shape=(size, *spec.shape))

    def body(function: ChunkFunction, weight: Array, *operands: Array) -> list[Array]:
        axes = [int(spec.mapped and weight is not None) for spec in (*job.inputs, *job.outputs)]
        in_axes = [
            axis if is_batched else None for axis, is_batched in zip(axes, batched, strict=False)
        ]
        return jax_vmap(function, in_axes, axes[len(batched) :], axis_size=size)(*operands)

    inputs = [grow(spec) if b else spec for spec, b in zip(job.inputs, batched, strict=True)]
    outputs = list(map(grow, job.outputs))
    found = _derive(job, "vmap", inputs, outputs, body, size)
    return dataclasses.replace(found, runs_as=job.runs_as and batch(job.runs_as, batched, size))


def trace_chunk(job: Job, rows: int) -> tuple[Jaxpr, list[Array]]:
    return _context.trace_apart(job.function(rows).call, argument_types(job.inputs, rows))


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
    """A new job. `body` takes the parent's function, the weights or None, and the inputs."""

    @functools.lru_cache(maxsize=4)
    def trace(rows: int | None) -> tuple[Jaxpr, list[Array]]:
        function = parent.function(rows).call

        def of_chunk(weight: Array, *operands: Array) -> list[Array]:
            return body(functools.partial(function, weight), weight, *operands)

        func = functools.partial(body, function, None) if rows is None else of_chunk
        return _context.trace_apart(func, argument_types(inputs, rows))

    def make_function(rows: int | None) -> JobFunction:
        jaxpr, consts = trace(rows)
        call = functools.partial(jax.core.eval_jaxpr, jaxpr, (), *consts)
        return JobFunction(call, fingerprint(jaxpr, consts))

    division = parent.division
    division = division._replace(whole=division.whole or whole, pads=division.pads and pads)

    def cost() -> Cost:
        if division.only_chunk is not None or division.mixing is not None or division.whole:
            return parent.cost
        if parent.root.cost.uneven or parent.root.cost.branches:
            # A kernel needs this trace anyway, and that of a solver's chunk takes seconds.
            with _signals.suppress(Exception):
                jaxpr, consts = trace(None)
                return of_row(jaxpr, [*[False] * len(consts), *(x.mapped for x in inputs)])
        return read_cost(expanded(trace(PROBE)[0]), _sizes.guessed(PROBE))

    return dataclasses.replace(
        parent,
        name=f"{kind}_{parent.name}",
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        make_function=make_function,
        read_cost=cost,
        division=division,
        effort=parent.effort * effort,
        parent=parent,
        runs_as=None,
        perturbed=(),
    )
