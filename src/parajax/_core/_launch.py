"""A top-level call: its schedule goes to one of the two executors."""

import functools
from collections.abc import Callable, Sequence

import jax

from .._base._arrays import Array
from .._base._cache import RecentCache
from . import _devices, _host, _mesh, _planner
from ._devices import Context, Destination
from ._job import Job, Task, kept_with_job
from ._plan import Schedule

Runner = Callable[[Sequence[Array]], list[Array]]


def launch(task: Task, operands: Sequence[Array]) -> list[Array]:
    """Run a task on concrete operands. The key holds all that its context is made from."""
    config = jax.config
    settings = config.jax_default_device, config.jax_debug_nans, config.jax_debug_infs
    where = _devices.ambient_mesh(), *map(_devices.committed_sharding, operands)
    key = task[1:], settings, where
    return _runners(task.job).fetch(key, lambda: _prepare(task, operands))(operands)


def compiler(task: Task, operands: Sequence[Array]) -> Callable[[], object]:
    """What is left to compile for a call, as a function that any thread may run."""
    runner = _prepare(task, operands)
    return runner.lower(operands).compile if isinstance(runner, _mesh.Executor) else lambda: None


@kept_with_job
def _runners(job: Job) -> RecentCache[Runner]:
    return RecentCache(64)


def _prepare(task: Task, operands: Sequence[Array]) -> Runner:
    job, rows = task.job, task.rows
    context, destination = _devices.at_top_level(task, operands)
    schedule = _planner.schedule(job, rows, context)
    if schedule.starved:
        _devices.warn_of_idle_cores(context.threads)
    if schedule.kernel is None or context.keeps_mesh:
        return _mesh.Executor(job, schedule, rows, destination)
    return functools.partial(_on_host, task, schedule, context, destination)


def _on_host(
    task: Task,
    schedule: Schedule,
    context: Context,
    destination: Destination,
    operands: Sequence[Array],
) -> list[Array]:
    job, rows = task.job, task.rows
    outputs = _host.run_kernel(job, schedule, operands, rows)
    if outputs is None:
        stand_in = _planner.on_xla(job, rows, context, "it raises a row's error as usual")
        return _mesh.Executor(job, stand_in, rows, destination)(operands)
    if jax.config.jax_debug_nans or jax.config.jax_debug_infs:
        jax.jit(lambda ys: [y + y.dtype.type(0) for y in ys])(outputs)  # raises, as `jit` does
    return [destination.put(port, y) for port, y in zip(job.outputs, outputs, strict=True)]
