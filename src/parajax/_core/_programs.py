"""The job of a whole program, and those of its derivatives and batches.

It is one row of arrays that are all shared or summed, so that none has an axis for rows.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._base import _compat, _leaves, _signals
from .._base._arrays import Array
from .._jaxprs import _context, _dependence, _estimate, _walk
from .._jaxprs._derivatives import CustomRules
from .._jaxprs._fingerprint import Fingerprint, fingerprint
from .._jaxprs._walk import Jaxpr
from ._derive import Mask, merge, opposite, select
from ._job import ArgumentSpec, Division, Engine, Job, JobFunction, argument_types, kept_with_job

Function = Callable[..., Sequence[Array]]

# Forward mode needs no residuals. It keeps up to so many, which spares it a second forward pass.
_MOST_SPARE_BYTES = 64 << 20


def job_of(
    name: str, engine: Engine, jaxpr: Jaxpr, consts: Sequence[Array], donated: Mask = ()
) -> Job:
    """The job of a jaxpr on plain arrays, which takes its constants first."""
    row = functools.partial(jax.core.eval_jaxpr, jaxpr, (), *consts)
    steps = functools.cache(lambda: fingerprint(jaxpr, consts))

    def make_function(chunk: int | None) -> JobFunction:
        def call(*operands: Array) -> list[Array]:
            return list(map(jnp.asarray, row(*operands[chunk is not None :])))

        return JobFunction(call, Fingerprint(steps(), "program", chunk))

    def specs(atoms: Sequence[_walk.Atom]) -> tuple[ArgumentSpec, ...]:
        return tuple(
            ArgumentSpec(x.aval.shape, x.aval.dtype, x.aval.weak_type, False) for x in atoms
        )

    def read_rules() -> CustomRules:
        names = (eqn.primitive.name for eqn in _walk.all_equations(_compat.expanded(jaxpr)))
        return CustomRules(reverse_only=not {"custom_vjp_call", "custom_lin"}.isdisjoint(names))

    return Job(
        name=name,
        inputs=specs(jaxpr.invars[len(consts) :]),
        outputs=specs(jaxpr.outvars),
        chunk_size="auto",
        max_memory=None,
        engine=engine,
        make_function=make_function,
        read_cost=lambda: _estimate.of_row(jaxpr, [True] * len(jaxpr.invars)),
        read_rules=functools.cache(read_rules),
        effects=frozenset(map(_compat.effect_kind, jaxpr.effects)) - {"local"},
        division=Division(only_chunk=1),
        uses_refs="local" in map(_compat.effect_kind, jaxpr.effects),
        is_program=True,
        donated=donated,
    )


def _traced(func: Function, types: Sequence[Array]) -> tuple[Jaxpr, list[Array]]:
    with _context.detached():
        return _context.trace_program(func, types)


def _derived(parent: Job, kind: str, func: Function, types: Sequence[Array]) -> Job:
    return job_of(f"{kind}_{parent.name}", parent.engine, *_traced(func, types))


class Derivative(NamedTuple):
    """The two jobs of a `jvp`."""

    forward: Job  # from the inputs to the outputs, and then the residuals
    linear: Job  # from what it `takes` and the tangents, to those of the `moving` outputs
    takes: tuple[int, ...]  # places among the inputs, the outputs and the residuals
    moving: Mask


def derivative(job: Job, perturbed: Mask, *, is_for_reverse: bool) -> Derivative:
    """The derivative by some inputs. One that is not surely for reverse mode saves memory."""
    if is_for_reverse:
        return _linearized(job, perturbed)
    with _signals.suppress(Exception):  # a rule for forward mode may be inseparable
        found = _linearized(job, perturbed)
        residuals = argument_types(found.forward.outputs[len(job.outputs) :], None)
        if sum(x.size * x.dtype.itemsize for x in residuals) <= _MOST_SPARE_BYTES:
            return found
    return _recomputing(job, perturbed)


def _of_some(job: Job, chosen: Mask, operands: Sequence[Array]) -> Function:
    """The job as a function of the `chosen` inputs, to its inexact outputs and the others."""
    call, inexact = job.function(None).call, [spec.is_inexact for spec in job.outputs]

    def func(*moving: Array) -> tuple[list[Array], list[Array]]:
        outputs = call(*merge(chosen, moving, select(opposite(chosen), operands)))
        return select(inexact, outputs), select(opposite(inexact), outputs)

    return func


def _with_tangents(job: Job, perturbed: Mask) -> list[jax.ShapeDtypeStruct]:
    return argument_types([*job.inputs, *select(perturbed, job.inputs)], None)


def _moving(job: Job, jaxpr: Jaxpr, tangents: int) -> tuple[Mask, list[_walk.Atom]]:
    """Which outputs' tangents, the jaxpr's last results, depend on its last inputs; and those."""
    inexact = [spec.is_inexact for spec in job.outputs]
    labels = [i >= len(jaxpr.invars) - tangents for i in range(len(jaxpr.invars))]
    first = len(jaxpr.outvars) - sum(inexact)
    depends = [bool(x) for x in _dependence.of_results(jaxpr, labels)[first:]]
    return tuple(merge(inexact, depends, [False] * len(inexact))), select(
        depends, jaxpr.outvars[first:]
    )


@kept_with_job
def _linearized(job: Job, perturbed: Mask) -> Derivative:
    """A forward pass that keeps what the linear one needs, so that nothing is computed twice."""
    count, inexact = len(job.inputs), [spec.is_inexact for spec in job.outputs]

    def both(*operands: Array) -> list[Array]:
        func, primals = (
            _of_some(job, perturbed, operands[:count]),
            select(perturbed, operands[:count]),
        )
        outputs, push, others = jax.linearize(func, *primals, has_aux=True)
        return [*merge(inexact, outputs, others), *push(*operands[count:])]

    jaxpr, consts = _traced(both, _with_tangents(job, perturbed))
    moving, results = _moving(job, jaxpr, sum(perturbed))
    first = len(consts) + count
    known, linear = _walk.divided(jaxpr, first, jaxpr.outvars[: len(job.outputs)], results)
    # What the linear part takes is a constant, an input, an output or a residual.
    places = {id(x): i for i, x in enumerate([*known.invars[len(consts) :], *known.outvars])}
    constants = dict(zip(map(id, known.invars), consts, strict=False))
    taken = [id(x) for x in linear.invars[: len(linear.invars) - sum(perturbed)]]
    generators: list[object] = []

    def forward(*operands: Array) -> list[Array]:
        values = jax.core.eval_jaxpr(known, (), *consts, *operands)
        generators[:] = [None] * count + list(map(_leaves.generator_of, values))
        return list(map(_leaves.without_keys, values))

    ahead = _derived(job, "forward", forward, argument_types(job.inputs, None))
    takes = tuple(places[x] for x in taken if x not in constants)

    def push(*operands: Array) -> list[Array]:
        given = iter(_leaves.with_keys(operands[: len(takes)], [generators[i] for i in takes]))
        fixed = (constants[x] if x in constants else next(given) for x in taken)
        return list(jax.core.eval_jaxpr(linear, (), *fixed, *operands[len(takes) :]))

    specs = [*job.inputs, *ahead.outputs]
    types = argument_types([*(specs[i] for i in takes), *select(perturbed, job.inputs)], None)
    return Derivative(ahead, _derived(job, "jvp", push, types), takes, moving)


@kept_with_job
def _recomputing(job: Job, perturbed: Mask) -> Derivative:
    count = len(job.inputs)

    def push(*operands: Array) -> list[Array]:
        func, primals = (
            _of_some(job, perturbed, operands[:count]),
            select(perturbed, operands[:count]),
        )
        return list(jax.jvp(func, primals, list(operands[count:]), has_aux=True)[1])

    def forward(*operands: Array) -> list[Array]:
        """Under a derivative, a custom rule's values replace those of its function."""
        primals, inexact = select(perturbed, operands), [x.is_inexact for x in job.outputs]
        outputs, _, others = jax.jvp(
            _of_some(job, perturbed, operands), primals, primals, has_aux=True
        )
        return merge(inexact, outputs, others)

    jaxpr, consts = _traced(push, _with_tangents(job, perturbed))
    moving, results = _moving(job, jaxpr, sum(perturbed))
    linear = job_of(f"jvp_{job.name}", job.engine, jaxpr.replace(outvars=results), consts)
    ahead = job
    if not job.read_rules().reverse_only:
        jaxpr, consts = _traced(forward, argument_types(job.inputs, None))
        ahead = job_of(job.name, job.engine, _walk.pruned(jaxpr, [True] * len(job.outputs)), consts)
    return Derivative(ahead, linear, tuple(range(count)), moving)


@kept_with_job
def pruned(job: Job, used: Mask) -> tuple[Job, Mask]:
    """The job with only some outputs, and the inputs that those need."""
    jaxpr, consts = _traced(job.function(None).call, argument_types(job.inputs, None))
    jaxpr, needed = _walk.without_unused(jaxpr, used, len(consts))
    return job_of(job.name, job.engine, jaxpr, consts), tuple(needed)


@kept_with_job
def transposed(job: Job, linear: Mask, nonzero: Mask) -> Job:
    """The job from the other inputs and nonzero cotangents, to the `linear` inputs' cotangents."""
    known, call = select(opposite(linear), job.inputs), job.function(None).call

    def pull(*operands: Array) -> list[Array]:
        def func(*moving: Array) -> list[Array]:
            return select(nonzero, call(*merge(linear, moving, operands[: len(known)])))

        types = argument_types(select(linear, job.inputs), None)
        return list(jax.linear_transpose(func, *types)(list(operands[len(known) :])))

    return _derived(
        job, "transpose", pull, argument_types([*known, *select(nonzero, job.outputs)], None)
    )


@kept_with_job
def batched(job: Job, dims: tuple[int | None, ...], size: int) -> tuple[Job, Mask]:
    """The job with one more axis in some inputs. The outputs that depend on those have it first."""
    call, has_axis = job.function(None).call, [dim is not None for dim in dims]
    jaxpr, consts = _traced(call, argument_types(job.inputs, None))
    labels = [*itertools.repeat(False, len(consts)), *has_axis]
    grown = tuple(map(bool, _dependence.of_results(jaxpr, labels)))
    specs = [
        x if dim is None else x._replace(shape=(*x.shape[:dim], size, *x.shape[dim:]))
        for x, dim in zip(job.inputs, dims, strict=True)
    ]
    types = argument_types(specs, None)
    with _signals.suppress(ValueError):  # as in a loop whose length varies, more may have the axis
        out_axes = [0 if x else None for x in grown]
        return _derived(job, "vmap", _compat.jax_vmap(call, dims, out_axes), types), grown
    return _derived(job, "vmap", _compat.jax_vmap(call, dims), types), (True,) * len(grown)
