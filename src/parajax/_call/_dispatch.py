"""Choosing how to run a traced call in the context that it is made in."""

import contextlib
import dataclasses
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from .._base import _compat
from .._base._arrays import Array, PyTree, rows_first
from .._core import _autodiff, _devices, _engines, _explain, _planner
from .._core._chunks import in_groups_of
from .._core._devices import AnyMesh, Context, Layout, Resources, kept_rows
from .._core._job import COMPILED, Task
from .._core._launch import launch
from .._core._plan import Plan
from .._jaxprs import _context, _sizes
from . import _repeats
from ._arguments import Call
from ._flat import Flat
from ._results import Output, find_row_axis
from ._traced import Dispatcher, Specialization

_MOST_ROWS = 2_000_000_000  # row indices, with padding, are 32-bit integers


def run(
    calls: Dispatcher,
    bound: tuple[object, ...],
    args: tuple[PyTree, ...],
    kwargs: dict[str, PyTree],
    resources: Resources,
) -> PyTree:
    leaves, tree = jax.tree.flatten((bound, args, kwargs))
    key = _repeats.key(leaves, tree, resources)
    if key is not None and (repeat := calls.repeats.get(key)) is not None:
        return repeat(leaves)
    return _run(calls, calls.flatten(bound, args, kwargs), resources, key)


def _run(calls: Dispatcher, call: Call, resources: Resources, key: Hashable) -> PyTree:
    top_level = _context.at_top_level()
    if jax.config.jax_disable_jit or not (top_level or _has_known_shapes(call.operands)):
        return run_directly(calls, call, resources)
    specialization, task = calls.get(call, resources)
    if not (top_level or _has_known_shapes(specialization.traces.captured)):
        return run_directly(calls, call, resources)
    specialization.warn_of_mixing()
    operands = specialization.operands(call, task.rows)
    try:
        outputs = _compute(specialization, task, operands, top_level)
    except FloatingPointError:
        # Under `jax_debug_nans`, a plain run raises at the operation that is at fault.
        run_directly(calls, call, resources)
        raise
    result = specialization.finish(outputs, operands, task.rows)
    if key is not None and (repeat := _repeats.repeat_of(specialization, task, call)) is not None:
        calls.repeats.put(key, repeat)
    return result


def _has_known_shapes(arrays: Sequence[Array]) -> bool:
    """They are not known under `jax.export`, or while an outer parallel function is examined."""
    return not any(_sizes.is_symbolic(x.shape) for x in arrays)


def _compute(
    specialization: Specialization, task: Task, operands: Sequence[Array], top_level: bool
) -> list[Array]:
    job = task.job
    if task.rows == 0:
        return [jnp.zeros(spec.full_shape(0), spec.dtype) for spec in job.outputs]
    if task.rows > _MOST_ROWS:
        raise ValueError(
            f"a call takes at most {_MOST_ROWS:,} rows, but got {task.rows:,}. Use parajax.stream, "
            "or put several items in each row."
        )
    if not job.outputs and not job.effects:
        return []
    if top_level:
        return launch(task, operands)
    if _context.in_manual_mesh() or "axis" in job.effects:
        return _run_inline(specialization, task, operands)
    if specialization.closes_over_tracers:
        # They will be gone when a derivative wants the function traced for another chunk size.
        task = _planner.traced_now(task, _devices.in_trace(task, operands))
    mesh = _devices.users_mesh(operands)
    if mesh is not None and mesh.explicit_axes:
        return _run_on_explicit_mesh(task, operands, mesh)
    return _autodiff.run(task, operands)


def context_of(specialization: Specialization, task: Task, call: Call) -> Context:
    operands = specialization.operands(call, task.rows)
    if _context.at_top_level():
        return _devices.at_top_level(task, operands)[0]
    return _devices.in_trace(task, operands)


def plan(specialization: Specialization, task: Task, call: Call) -> Plan:
    specialization.warn_of_mixing()
    if task.rows == 0:
        return Plan(0, 0, 0, 0, "the batch is empty")
    job, context = task.job, context_of(specialization, task, call)
    schedule = _planner.schedule(job, task.rows, context, without_compiling=True)
    if schedule.kernel is None:
        job.function(schedule.chunk)  # from now on, the plan is for this function
    if schedule.kernel is None and (refusal := _engines.refusal(job, context.layout.platform)):
        schedule = schedule._replace(reason=f"{refusal}\n{schedule.reason.splitlines()[-1]}")
    elif schedule.kernel is not None and context.place == "call":
        schedule = schedule._replace(
            chunk=_planner.on_xla(job, task.rows, context, "", without_compiling=True).chunk
        )
    details = _explain.details(job, task.rows, context, schedule)
    operands = zip(job.inputs, specialization.operands(call, task.rows), strict=True)
    perturbed = tuple(spec.is_inexact and _compat.is_differentiated(x) for spec, x in operands)
    if any(perturbed) and any(spec.is_inexact for spec in job.outputs):
        details += _explain.of_gradient(job, task.rows, context, perturbed)
    return dataclasses.replace(schedule.describe(task.rows, task.devices), _details=details)


def _run_on_explicit_mesh(task: Task, operands: Sequence[Array], mesh: AnyMesh) -> list[Array]:
    """Hide the shardings in the operands' types from the core, and put them back on the rows."""
    job = task.job
    specs = [
        jax.typeof(x).sharding.spec for p, x in zip(job.inputs, operands, strict=True) if p.mapped
    ]
    rows = next((axes[0] for axes in specs if axes and axes[0] is not None), None)
    shardings = [
        NamedSharding(mesh, PartitionSpec(rows) if spec.mapped else PartitionSpec())
        for spec in job.outputs
    ]
    run = jax.sharding.auto_axes(lambda *xs: _autodiff.run(task, xs), out_sharding=shardings)
    return list(run(*operands))


def _run_inline(
    specialization: Specialization, task: Task, operands: Sequence[Array]
) -> list[Array]:
    """Among the axes of a map around the call, JAX itself must transform the loop over chunks."""
    job, rows, manual = task.job, task.rows, _context.in_manual_mesh()
    if (request := _engines.requested(job.engine)).engine in COMPILED:
        cause = "inside shard_map or pmap" if manual else "a collective"
        raise _engines.RefusalError(request.source, f"parajax's compiler cannot run {cause}")
    layout = Layout.one(jax.default_backend())
    chunk = _planner.exact_chunk(job, rows, layout).chunk_size
    chunk = specialization.traces.for_chunk(chunk).rows
    compute = in_groups_of(
        specialization.traced_anew if manual else job, chunk, job.inputs, job.outputs
    )
    return compute(jnp.arange(rows, dtype=jnp.int32), jnp.ones(rows, jnp.float32), *operands)


def run_directly(calls: Dispatcher, call: Call, resources: Resources) -> PyTree:
    """Call the function on the whole batch, untraced, as `jax.disable_jit` asks."""
    options, known = calls.options, not _sizes.is_symbolic([call.rows])
    rows = (
        kept_rows(call.rows, resources.devices, options.remainder_strategy) if known else call.rows
    )
    operands = [
        (x.item() if leaf.is_number else jnp.asarray(x))
        if leaf.axis is None
        else rows_first(jnp.asarray(x), leaf.axis)
        for leaf, x in zip(call.structure.operands, call.operands, strict=True)
    ]
    if rows != call.rows:
        operands = [
            x if leaf.axis is None else x[:rows]
            for leaf, x in zip(call.structure.operands, operands, strict=True)
        ]
    values, result = Flat(calls.func, call, options)(jnp.arange(rows), operands)
    axes = [
        find_row_axis(x, y.shape, rows, range(y.ndim))
        for x, y in zip(result.leaves, values, strict=True)
    ]
    if known and any(
        x.wanted and y.shape.count(rows) > 1 for x, y in zip(result.leaves, values, strict=True)
    ):
        # Only a trace can tell which of two equal axes has the rows.
        with contextlib.suppress(jax.errors.JAXTypeError), jax.disable_jit(False):
            axes = calls.get(call, resources)[0].traces.row_axes
    finished = []
    for leaf, y, axis in zip(result.leaves, values, axes, strict=True):
        if axis is not None:
            output, weight = Output.of(leaf, jax.typeof(y), axis), jnp.ones(rows, jnp.float32)
            y = output.finish(output.from_chunk(output.rows_first(y), weight), rows)
        finished.append(y)
    return result.fill(finished)
