"""A top-level call: its schedule goes to one of the two executors."""

import functools
from collections.abc import Callable, Hashable, Sequence

import jax

from .._base._arrays import Array
from .._base._cache import RecentCache
from .._jaxprs import _context
from . import _devices, _host, _mesh, _planner
from ._devices import Context, Destination
from ._job import Job, Task, kept_with_job
from ._plan import Schedule

Runner = Callable[[Sequence[Array]], list[Array]]


def launch(task: Task, operands: Sequence[Array]) -> list[Array]:
    """Run a task on concrete operands."""
    return runner(task, operands)(operands)


def surroundings() -> Hashable:
    """All that a call's context is made from, apart from where its operands are."""
    return jax.config.jax_default_device, _context.looks_for_nans(), _devices.ambient_mesh()


def runner(task: Task, operands: Sequence[Array]) -> Runner:
    """It serves in the same surroundings, for any operands that lie where these do."""
    key = task[1:], surroundings(), *map(_devices.committed_sharding, operands)
    return _runners(task.job).fetch(key, lambda: _prepare(task, operands))


def bare(run: Runner, operands: Sequence[Array]) -> Runner:
    """The same for arrays of the job's own types, without the steps that would do nothing."""
    is_placed = any(_devices.committed_sharding(x) is not None for x in operands)
    if is_placed or not jax.sharding.get_abstract_mesh().empty:
        return run
    return run.compute if isinstance(run, _mesh.Executor) and run.is_bare else run


def compiler(task: Task, operands: Sequence[Array]) -> Callable[[], object]:
    """What is left to compile for a call, as a function that any thread may run."""
    run = _prepare(task, operands)
    return run.lower(operands).compile if isinstance(run, _mesh.Executor) else lambda: None


@kept_with_job
def _runners(job: Job) -> RecentCache[Runner]:
    return RecentCache(64)


def _prepare(task: Task, operands: Sequence[Array]) -> Runner:
    job, rows = task.job, task.rows
    context, destination = _devices.at_top_level(task, operands)
    schedule = _planner.schedule(job, rows, context)
    if schedule.leaves_cores_idle:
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
    if _context.looks_for_nans():
        jax.jit(lambda ys: [y + y.dtype.type(0) for y in ys])(outputs)  # raises, as `jit` does
    return [destination.put(spec, y) for spec, y in zip(job.outputs, outputs, strict=True)]
