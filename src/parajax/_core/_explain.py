"""The plan that users see, with what the estimates say beyond the choice itself."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator

from .._base._messages import counted, format_bytes
from . import _choice, _derive, _engines, _planner
from ._devices import Context
from ._job import COMPILED, Job, Task
from ._plan import Details, Plan, Schedule

_WORTH_A_RIVAL = 1e-3  # seconds; below it, the cost of a call makes all engines look close
_CLOSE = 2.5  # times as long, by the estimates
_MOST_ROWS = 1 << 24  # up to which another choice is looked for


def plan(task: Task, context: Context, perturbed: tuple[bool, ...]) -> Plan:
    """How a task would run, and its gradient by the `perturbed` inputs."""
    job, rows = task.job, task.rows
    schedule = _planner.schedule(job, rows, context)
    if schedule.kernel is None and (refusal := _engines.refusal(job, context.layout.platform)):
        chunking = [] if job.is_program else schedule.reason.splitlines()[-1:]
        schedule = schedule._replace(reason="\n".join([refusal, *chunking]))
    elif schedule.kernel is not None and context.place == "call":
        schedule = schedule._replace(chunk=_planner.on_xla(job, rows, context, "").chunk)
    lines = _details(job, rows, context, schedule)
    if any(perturbed) and any(spec.is_inexact for spec in job.outputs):
        lines += _of_gradient(job, rows, context, perturbed)
    found = schedule.describe(rows, task.devices)
    return dataclasses.replace(found, _details=lines, _is_program=job.is_program)


def plain_plan(reason: str) -> Plan:
    """That of a whole program which is left to `jax.jit`."""
    return Plan(1, 1, 1, 0, reason, _is_program=True)


def _details(job: Job, rows: int, context: Context, schedule: Schedule) -> Details:
    if schedule.kernel is None:
        memory = (
            f"a chunk's largest array takes {format_bytes(schedule.chunk * job.cost.row_bytes)}"
        )
    else:
        scratch, threads = schedule.kernel.scratch, schedule.threads
        memory = f"{format_bytes(scratch.total(threads) / threads)} of scratch for each thread"
    lines = [] if job.is_program and schedule.kernel is None else [("memory", memory)]
    if (compiler := _engines.compiler_if_any(job, context.layout.platform)) is None:
        return tuple(lines)
    options = _options(job, rows, context)
    if schedule.kernel is not None:
        options = {"xla": options["xla"]} if job.is_program else options
        options[schedule.engine] = _choice.choose(job, rows, context)
    seconds = {engine: x.seconds for engine, x in options.items()}
    if schedule.kernel is None:  # the code that was written may have belied an estimate
        seconds.update(_choice.choose(job, rows, context._replace(compiles=False)).beaten)
    times = ", ".join(f"{engine} {_rounded(1e3 * x)} ms" for engine, x in seconds.items())
    guess = "" if job.root.cost.bounded else "; the length of a loop is a guess"
    lines.append(("estimates", times + guess))
    ours, theirs = map(_rounded, compiler.compile_time())
    lines.append(("compile time", f"about {ours} s for an engine, and {theirs} s for xla"))

    if job.is_program:
        return tuple(lines)
    now = min(options.values(), key=lambda x: x.rank).engine

    def overtakers(sizes: Iterable[int]) -> Iterator[str]:
        """No code is written for other sizes, so a lead must exceed the error of an estimate."""
        for size in sizes:
            others = _options(job, size, context)
            best = min(others.values(), key=lambda x: x.rank)
            if now in others and best.rank * _choice.ESTIMATE_ERROR < others[now].rank:
                yield f"with {counted(size, 'row')}, {best.engine} would be ahead"

    fewer = (rows >> k for k in range(1, rows.bit_length()))
    more = (rows << k for k in range(1, (_MOST_ROWS // rows).bit_length()))
    changes = [x for sizes in (fewer, more) for x in itertools.islice(overtakers(sizes), 1)]
    lines.append(("other sizes", "; ".join(changes) or f"no engine is clearly ahead of {now}"))
    return tuple(lines)


def _options(job: Job, rows: int, context: Context) -> dict[str, _choice.Option]:
    """Each engine's fastest way, before any code is written."""
    found: dict[str, _choice.Option] = {}
    with contextlib.suppress(_engines.ObstacleError):
        found = _choice.estimates(job, rows, context, _choice.thread_counts(context))
    return found | {"xla": _choice.with_hidden_work(job, rows, _choice.on_xla(job, rows, context))}


def close_rivals(job: Job, rows: int, context: Context, chosen: str) -> list[str]:
    """The compiled engines that auto has passed over, though a measurement might favour them."""
    compiler = _engines.compiler_if_any(job, context.layout.platform)
    if compiler is None or job.engine != "auto" or compiler.has_other_signs():
        return []
    times = {engine: x.seconds for engine, x in _options(job, rows, context).items()}
    if times.get(chosen, 0) < _WORTH_A_RIVAL:
        return []
    return [x for x in COMPILED if x != chosen and times.get(x, math.inf) < _CLOSE * times[chosen]]


def _of_gradient(job: Job, rows: int, context: Context, perturbed: tuple[bool, ...]) -> Details:
    """The pass backwards, which is a job of its own, for a gradient by the `perturbed` inputs."""
    tangent = _derive.tangent(job, perturbed)
    linear = (False,) * len(job.inputs) + (True,) * sum(perturbed)
    backwards = _derive.transpose(tangent, linear, (True,) * len(tangent.outputs))
    schedule = _planner.schedule(backwards, rows, context)
    more = (f"{name}: {text}" for name, text in _details(backwards, rows, context, schedule))
    return (("gradient", "\n".join([f"engine: {schedule.engine}", schedule.reason, *more])),)


def _rounded(number: float) -> str:
    return f"{float(f'{number:.2g}'):,g}" if number < 1e6 else f"{number:,.0f}"
