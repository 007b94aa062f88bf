"""Running a job under JAX's transformations.

A primitive carries the job through `grad`, `jvp` and `vmap`. Its rules derive a new job, so when
those run without `jit`, every pass ends in a top-level call, with no collective.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .._base._arrays import Array
from .._jaxprs import _context
from .._jaxprs._walk import Equation, Jaxpr
from . import _derive, _devices, _lowering, _native, _planner, _programs
from ._derive import merge, opposite, select
from ._devices import AnyMesh
from ._job import Task
from ._launch import launch
from ._shard import Function

_primitive: Any = Primitive("parallelize")
_primitive.multiple_results = True


def run_in_mesh(task: Task, operands: Sequence[Array]) -> list[Array]:
    """`run`, with any shardings in the operands' types hidden from it, and put back on the rows."""
    job, mesh = task.job, _devices.users_mesh(operands)
    if mesh is None or not mesh.explicit_axes:
        return run(task, operands)
    pairs = zip(job.inputs, operands, strict=True)
    partitions = [jax.typeof(x).sharding.spec for spec, x in pairs if spec.mapped]
    rows = next((axes[0] for axes in partitions if axes and axes[0] is not None), None)
    shardings = [
        NamedSharding(mesh, PartitionSpec(rows) if spec.mapped else PartitionSpec())
        for spec in job.outputs
    ]
    hidden = jax.sharding.auto_axes(lambda *xs: run(task, xs), out_sharding=shardings)
    return list(hidden(*operands))


def run(task: Task, operands: Sequence[Array]) -> list[Array]:
    """Run a job, or add it to the active trace."""
    if _context.at_top_level():
        return launch(task.as_run, operands)
    # Written out, the program is open to `checkify` and to whatever else reads jaxprs, but only
    # the primitive can be transposed.
    linear = not task.job.effects and any(isinstance(x, partial_eval.JaxprTracer) for x in operands)
    # JAX cannot batch the tangent of a `custom_vjp`, so there the primitive is batched first.
    stays = task.job.uses_refs or (task.job.is_program and task.job.read_rules().reverse_only)
    if _context.in_program.value and not task.nested:
        stays = stays or task.job.effects <= {"callback"}
    if _context.is_staging() and not linear and not stays:
        return _write_out(task, operands)
    return _bind(task, operands)


def _bind(task: Task, operands: Sequence[Array]) -> list[Array]:
    """Apply the primitive, with the mesh that it needs: `jit` picks devices before it lowers.

    A tangent is mostly transposed and never runs, so it goes by its root.
    """
    context = _devices.in_trace(task, operands)
    if context.layout.mesh is not None and not context.keeps_mesh and _context.is_staging():
        like = task.job.root if task.job.perturbed else task.as_run.job
        layout = _planner.schedule(like, task.rows, context._replace(compiles=False)).layout
        context = context._replace(layout=layout)
    anchor = _anchor(context.layout.mesh)
    return list(
        _primitive.bind(*operands, job=task.job, sizes=task[1:], context=context, anchor=anchor)
    )


def _run_in_rule(task: Task, operands: Sequence[Array]) -> list[Array]:
    # Splitting a loop for reverse mode drops custom rules, so the primitive is safer for higher
    # derivatives. Only effects, such as checks, have to stay visible.
    return run(task, operands) if task.job.effects else _bind(task, operands)


@functools.lru_cache(maxsize=64)
def _anchor(mesh: AnyMesh) -> Jaxpr:
    """A jaxpr that names the mesh. `jit` picks its devices by searching jaxprs for shardings."""
    if not isinstance(mesh, Mesh):
        return None
    sharding = NamedSharding(mesh, PartitionSpec())
    constrain = functools.partial(jax.lax.with_sharding_constraint, shardings=sharding)
    with _context.detached():
        return jax.make_jaxpr(constrain)(np.int32(0))


def _write_out(task: Task, operands: Sequence[Array]) -> list[Array]:
    if task.job.is_program:
        program: Function = functools.partial(_visible, task, task.job.function(None).call)
    elif _lowering.may_wait(task.as_run, context := _devices.in_trace(task, operands)):
        program = functools.partial(
            _visible, task, functools.partial(_lowering.row_by_row, task.as_run)
        )
    else:
        program = _lowering.program_of(task.as_run, context)

    @jax.custom_jvp
    def parallelize(*operands: Array) -> list[Array]:
        outputs = program(*operands)
        return outputs if task.job.is_program else _batch_first(outputs, operands)

    def rule(
        primals: Sequence[Array], tangents: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        return _jvp(primals, tangents, task=task, zero=SymbolicZero)

    parallelize.defjvp(rule, symbolic_zeros=True)
    return parallelize(*operands)


def _visible(task: Task, plain: Function, *operands: Array) -> list[Array]:
    """A job as the primitive, which can lose unused results, beside a copy for `checkify`."""
    sides = functools.partial(plain, *operands), lambda: _bind(task, operands)
    results: list[Array] = jax.lax.cond(_native.is_checked(), *sides)
    return results


@jax.custom_batching.custom_vmap
def _batch_first(outputs: list[Array], operands: Sequence[Array]) -> list[Array]:
    """The identity, which under `vmap` batches all outputs along their first axis, like `_batch`.

    JAX assumes, and does not check, that a `custom_jvp` function and its rule agree on that.
    """
    return outputs


@_batch_first.def_vmap
def _batch_first_rule(
    size: int, batched: Any, outputs: list[Array], operands: Sequence[Array]
) -> tuple[list[Array], list[bool]]:
    pairs = zip(outputs, batched[0], strict=True)
    outputs = [y if is_batched else jax.lax.broadcast(y, (size,)) for y, is_batched in pairs]
    return _batch_first(outputs, operands), [True] * len(outputs)


def _jvp(
    primals: Sequence[Array],
    tangents: Sequence[Array],
    *,
    task: Task,
    zero: Callable[[Any], Any] = ad.Zero,
    **_: object,
) -> tuple[list[Array], list[Array]]:
    perturbed = tuple(
        spec.is_inexact and type(t) is not zero
        for spec, t in zip(task.job.inputs, tangents, strict=True)
    )
    job, given = task.job, select(perturbed, tangents)
    if job.is_program and any(perturbed):
        is_for_reverse = any(isinstance(x, partial_eval.JaxprTracer) for x in given)
        forward, linear, takes, moving = _programs.derivative(
            job, perturbed, is_for_reverse=is_for_reverse
        )
    else:
        forward, takes = _derive.primal(job, perturbed), tuple(range(len(primals)))
        moving = tuple(spec.is_inexact and any(perturbed) for spec in job.outputs)
        linear = _derive.tangent(job, perturbed) if any(moving) else job
    known = [*primals, *_run_in_rule(task._replace(job=forward), primals)]
    outputs, nonzero = known[len(primals) :][: len(job.outputs)], []
    if any(moving):
        nonzero = _bind(task._replace(job=linear), [*(known[i] for i in takes), *given])
    zeros = [zero(jax.typeof(y).to_tangent_aval()) for y in select(opposite(moving), outputs)]
    return outputs, merge(moving, nonzero, zeros)


def _transpose(
    cotangents: Sequence[Array], *operands: Array, task: Task, **_: object
) -> list[Array]:
    linear = tuple(map(ad.is_undefined_primal, operands))
    nonzero = tuple(type(x) is not ad.Zero for x in cotangents)
    if not any(nonzero):
        return [None] * len(operands)
    known = select(opposite(linear), operands)
    transpose = _programs.transposed if task.job.is_program else _derive.transpose
    transposed = task._replace(job=transpose(task.job, linear, nonzero))
    results = _run_in_rule(transposed, [*known, *select(nonzero, cotangents)])
    return merge(linear, results, [None] * len(known))


def _batch(
    axis: Any, operands: Sequence[Array], dims: Sequence[int | None], *, task: Task, **_: object
) -> tuple[list[Array], list[int | None]]:
    batched = tuple(dim is not None for dim in dims)
    if not any(batched):
        return _bind(task, operands), [None] * len(task.job.outputs)
    if task.job.is_program:
        job, grown = _programs.batched(task.job, tuple(dims), axis.size)
        return _bind(task._replace(job=job), operands), [0 if x else None for x in grown]
    batched, moved = _derive.to_batch(task.job, batched), list(operands)
    for i, (spec, dim) in enumerate(zip(task.job.inputs, dims, strict=True)):
        if batched[i]:
            x = jax.lax.broadcast(moved[i], (axis.size,)) if dim is None else moved[i]
            moved[i] = jnp.moveaxis(x, dim or 0, int(spec.mapped))
    bigger = task._replace(job=_derive.batch(task.job, batched, axis.size))
    pairs = zip(task.job.outputs, _bind(bigger, moved), strict=True)
    return [jnp.moveaxis(y, int(spec.mapped), 0) for spec, y in pairs], [0] * len(task.job.outputs)


def _abstract_eval(*_: object, task: Task, **__: object) -> tuple[list[Array], set[object]]:
    avals = [
        jax.core.ShapedArray(spec.full_shape(task.rows), spec.dtype, weak_type=spec.weak)
        for spec in task.job.outputs
    ]
    size = task.rows if task.job.division.whole else task.job.division.only_chunk or _derive.PROBE
    effects = task.job.effects and _derive.trace_chunk(task.as_run.job, size)[0].effects
    return avals, set(effects)


def _impl(*operands: Array, task: Task, **_: object) -> list[Array]:
    with jax.core.eval_context():
        return launch(task.as_run, operands)


def _drop_unused(used: list[bool], *others: Equation) -> tuple[list[bool], Equation | None]:
    """The rule for dead code. Newer versions of JAX pass more before the equation."""
    eqn = others[-1]
    job = eqn.params["job"]
    if not (any(used) or job.effects):
        return [False] * len(eqn.invars), None
    if all(used) or not job.is_program:
        return [True] * len(eqn.invars), eqn
    smaller, needed = _programs.pruned(job, tuple(used))
    invars, outvars = select(needed, eqn.invars), select(used, eqn.outvars)
    return list(needed), eqn.replace(
        invars=invars, outvars=outvars, params=eqn.params | {"job": smaller}
    )


def _with_task(rule: Callable[..., Any]) -> Callable[..., Any]:
    """A rule that takes a task. The job is a parameter by itself, so that JAX can let go of it."""
    return lambda *args, job, sizes, **params: rule(*args, task=Task(job, *sizes), **params)


_primitive.def_impl(_with_task(_impl))
_primitive.def_effectful_abstract_eval(_with_task(_abstract_eval))
mlir.register_lowering(_primitive, _with_task(_lowering.lower))
ad.primitive_jvps[_primitive] = _with_task(_jvp)
ad.primitive_transposes[_primitive] = _with_task(_transpose)
partial_eval.dce_rules[_primitive] = _drop_unused
batching.fancy_primitive_batchers[_primitive] = _with_task(_batch)
