"""A top-level call: its schedule goes to one of the two executors."""

from collections.abc import Callable, Hashable, Sequence

import jax

from .._base._arrays import Array
from .._base._compat import jax_jit
from .._jaxprs import _context
from . import _devices, _engines, _log, _planner
from ._job import Task
from ._native import KernelExecutor
from ._plan import Schedule
from ._xla import XlaExecutor

PreparedCall = Callable[[Sequence[Array]], list[Array]]


def launch(task: Task, operands: Sequence[Array]) -> list[Array]:
    """Run a task on concrete operands."""
    return prepared(task, operands)(operands)


def prepared(task: Task, operands: Sequence[Array]) -> PreparedCall:
    """A task's call, which serves under the same settings for any operands that lie as these do."""
    settings: Hashable = (
        _engines.requested(task.job.engine),
        jax.config.jax_default_device,
        _context.looks_for_nans(),
        _devices.ambient_mesh(),
    )
    key = task[1:], settings, *map(_devices.committed_sharding, operands)
    entry = _log.Entry(task, key)
    call: PreparedCall
    call, schedule = task.job.kept(prepared).fetch(key, lambda: _prepare(task, operands))
    if entry.is_wanted and isinstance(call, XlaExecutor):
        call.lower(operands).compile()  # which the call would do next
    entry.write(schedule)
    return call


def _prepare(task: Task, operands: Sequence[Array]) -> tuple[PreparedCall, Schedule]:
    context, destination = _devices.at_top_level(task, operands)
    schedule = _planner.schedule(task.job, task.rows, context)
    if schedule.leaves_cores_idle:
        _devices.warn_of_idle_cores(context.threads)
    if schedule.kernel is None or context.keeps_mesh:
        return XlaExecutor(task.job, schedule, task.rows, destination), schedule
    return on_host(task, schedule, operands), schedule


def on_host(task: Task, schedule: Schedule, operands: Sequence[Array]) -> PreparedCall:
    """The call of a schedule's kernel, for operands that lie as these do."""
    context, destination = _devices.at_top_level(task, operands)
    job, rows, looks_for_nans = task.job, task.rows, _context.looks_for_nans()
    executor = KernelExecutor(job.inputs, job.outputs, schedule, rows)

    def call(operands: Sequence[Array]) -> list[Array]:
        if (outputs := executor.run(operands)) is None:
            stand_in = _planner.on_xla(job, rows, context, "it raises a row's error as usual")
            return XlaExecutor(job, stand_in, rows, destination)(operands)
        if looks_for_nans:
            jax_jit(lambda ys: [y + y.dtype.type(0) for y in ys])(outputs)  # raises, as `jit` does
        return list(map(destination.put, job.outputs, outputs))

    return call


def compiler(task: Task, operands: Sequence[Array]) -> Callable[[], object]:
    """What is left to compile for a call, as a function that any thread may run."""
    run = prepared(task, operands)
    return run.lower(operands).compile if isinstance(run, XlaExecutor) else lambda: None
