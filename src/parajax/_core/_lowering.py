"""What a job becomes in a user's program: a kernel's call, XLA's program, or a loop over rows."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from .. import _compiler
from .._base import _compat
from .._base._arrays import Array
from . import _choice, _devices, _log, _native, _planner
from ._chunks import in_groups_of
from ._derive import merge, opposite, select
from ._devices import Context
from ._job import Job, Task
from ._plan import Schedule
from ._shard import Function, inline_program, with_type


def program_of(task: Task, context: Context, *, is_final: bool = False) -> Function:
    """The program of a task that is about to be written into the user's trace.

    It `is_final` if it is being lowered for one CPU device, so that its kernel is sure to run.
    """
    entry = _log.Entry(task, (task[1:], context.place))
    schedule = _planner.schedule(task.job, task.rows, context)
    if schedule.leaves_cores_idle:
        _devices.warn_of_idle_cores(task.threads)
    if is_final and _needs_no_xla(task.job, schedule):
        program: Function = functools.partial(_kernel_alone, task, context, schedule)
    else:
        program = inline_program(task.job, schedule)
    entry.write(schedule)
    return program


def _needs_no_xla(job: Job, schedule: Schedule) -> bool:
    """Whether XLA's version can wait until a row has an error.

    Fetching it then takes a callback, which keeps a program out of JAX's cache unless it has one.
    """
    kernel = schedule.kernel
    if kernel is None or schedule.layout.mesh is not None or job.effects:
        return False
    return kernel.has_callbacks or not kernel.can_fail


def _kernel_alone(
    task: Task, context: Context, schedule: Schedule, *operands: Array
) -> list[Array]:
    job, rows, x64 = task.job, task.rows, jax.config.values["jax_enable_x64"]

    def on_xla(*inputs: Array) -> list[Array]:
        with jax.enable_x64(x64):  # settings belong to a thread
            alone = context._replace(layout=context.layout.alone())
            return list(inline_program(job, _planner.on_xla(job, rows, alone, ""))(*inputs))

    executor = _native.KernelExecutor(job.inputs, job.outputs, schedule, rows)
    *outputs, failed = executor(np.int32(rows), *operands)
    if schedule.kernel is not None and schedule.kernel.can_fail:
        types = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in outputs]
        stand_in = functools.partial(jax.pure_callback, on_xla, types, *operands)
        outputs = jax.lax.cond(failed, stand_in, outputs.copy)
    return outputs


def _inline(
    *operands: Array, task: Task, context: Context, is_final: bool, **_: object
) -> list[Array]:
    if _native.for_a_kernel.value and not task.nested:
        return _in_kernel(task.as_run, operands)
    return list(program_of(task.as_run, context, is_final=is_final)(*operands))


def lower(lowering: Any, *operands: Any, **params: Any) -> Any:
    """The lowering rule of the primitive that carries a job."""
    inline = functools.partial(_inline, is_final=_native.is_for_one_cpu(lowering.module_context))
    return mlir.lower_fun(inline, multiple_results=True)(lowering, *operands, **params)


def _in_kernel(task: Task, operands: Sequence[Array]) -> list[Array]:
    """A job within a whole program, whose compiler makes a map of this loop over the rows."""
    job = task.job
    if job.is_program:
        return job.function(None).call(*operands)
    if job.engine == "xla" or job.chunk_size != "auto" or job.max_memory is not None:
        types = [spec.type(task.rows) for spec in job.outputs]
        return list(jax.ffi.ffi_call(_compiler.MAP_WITH_OPTIONS, types)(*operands))
    if _is_tied_to_chunks(job):
        size = task.rows if job.division.whole else job.division.only_chunk or task.rows
        compute = in_groups_of(job.function(size).call, size, job.inputs, job.outputs)
        return compute(jnp.ones(task.rows, jnp.float32), *operands)
    return row_by_row(task, *operands)


def _is_tied_to_chunks(job: Job) -> bool:
    return bool(job.division.whole or job.division.mixing or job.division.only_chunk)


def row_by_row(task: Task, *operands: Array) -> list[Array]:
    """The job as a plain loop, which needs no trace of a batch."""
    job = task.job
    mapped, row = [spec.mapped for spec in job.inputs], job.function(None).call

    def step(_: None, own: Sequence[Array]) -> tuple[None, list[Array]]:
        with jax.named_scope(_compiler.ANY_ORDER):
            return None, row(*merge(mapped, own, select(opposite(mapped), operands)))

    pairs = zip(
        job.outputs, jax.lax.scan(step, None, select(mapped, operands), task.rows)[1], strict=True
    )
    return [with_type(y if spec.mapped else y.sum(0, dtype=spec.dtype), spec) for spec, y in pairs]


def may_wait(task: Task, context: Context) -> bool:
    """Whether a map stays whole until it is lowered, since it may need only a kernel."""
    job = task.job
    if job.effects or _is_tied_to_chunks(job) or context.keeps_mesh:
        return False
    return not _compat.is_traced_for_checkify() and _choice.may_get_kernel(job, task.rows, context)
