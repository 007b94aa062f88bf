"""Choosing between XLA and parajax's own compiler, and guarding against faults in the latter."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .. import _compiler
from .._base import _signals
from .._base._checks import check_choice
from .._base._messages import format_bytes, summarize, warn_at_caller
from .._jaxprs import _context
from . import _log, _native
from ._devices import Context
from ._job import COMPILED, ENGINES, Job, argument_types, kept_with_job
from ._shared import shared

# In additions. XLA does this much in about the time that a call takes anyway.
_LEAST_WORK: float = 200_000
_LARGE_MATRIX_WORK = 32**3
_WORK_PER_ARRAY = 40_000  # the same, for each array that passes through Python
# A call in a user's program costs next to nothing, and is likely to be repeated many times.
_LEAST_WORK_IN_TRACE = 5_000
# Where the speed of memory is the limit, an engine gains less.
_LEAST_WORK_OF_A_COPY = 4_000_000


class EngineChoice(NamedTuple):
    engine: str
    kernel: _compiler.Kernel | None  # None for XLA
    reason: str


class Request(NamedTuple):
    """The engine that the user has asked for, and the words for how."""

    engine: str
    source: str


class RefusalError(ValueError):
    """A compiled engine was asked for, and cannot run the job."""

    def __init__(self, source: str, cause: str) -> None:
        super().__init__(source, cause)
        self.cause = cause

    def __str__(self) -> str:
        remedy = 'Pass engine="xla", or leave the choice to "auto".'
        return f"{self.args[0]}, but {self.cause}. {remedy}"


class _ObstacleError(Exception):
    """Why one engine cannot run a job."""


def requested(engine: str) -> Request:
    """What the option `engine` means in this process."""
    if engine == "auto" and (setting := os.environ.get("PARAJAX_ENGINE")):
        check_choice("PARAJAX_ENGINE in the environment", setting, ENGINES)
        return Request(setting, f"PARAJAX_ENGINE={setting} is set")
    return Request(engine, f'engine="{engine}" was given')


def choose(job: Job, rows: int, threads: int, context: Context) -> EngineChoice:
    """The engine for `rows` rows on `threads` threads. Nothing is run to decide."""
    engine, source = requested(job.engine)
    if engine == "xla":
        return EngineChoice("xla", None, source)
    try:
        if context.place == "map":
            cause = "a collective" if "axis" in job.effects else "inside shard_map or pmap"
            raise _ObstacleError(f"parajax's compiler cannot run {cause}")
        in_program = context.keeps_mesh or context.place != "call"
        _check_setting(job, context.layout.platform, in_program, forced=engine != "auto")
        if engine == "auto":
            return _auto(job, rows, threads, context)
        return _compiled(job, engine, rows, threads, source, context, forced=True)
    except _ObstacleError as error:
        if engine != "auto":
            raise RefusalError(source, str(error)) from None
        return EngineChoice("xla", None, str(error))


def refusal(job: Job, platform: str) -> str | None:
    """What the engines cannot compile. That tells a user more than any other reason."""
    try:
        if requested(job.engine).engine == "auto":
            _check_setting(job, platform, in_program=False, forced=False)
            _compiler_of(job, forced=False)
    except _ObstacleError as error:
        return str(error)
    return None


def compiler_if_any(job: Job, platform: str) -> _compiler.Compiler | None:
    """The job's compiler, where an engine could run it."""
    if requested(job.engine).engine == "xla" or refusal(job, platform) is not None:
        return None
    return _compiler_of(job, forced=False)


def _auto(job: Job, rows: int, threads: int, context: Context) -> EngineChoice:
    """The engine that the cost model expects to be fastest."""
    if (reason := _preference_for_xla(job, rows, context)) is not None:
        return EngineChoice("xla", None, reason)
    compiler = _compiler_of(job, forced=False)
    with _guard(job, forced=False):
        if compiler.has_other_signs():
            reason = "the engines' vectors from `eigh` or `svd` could differ from XLA's in sign"
            return EngineChoice("xla", None, reason)
        times = dict(compiler.seconds(rows, threads, context.place == "trace"))
    obstacle = ""
    while (engine := _compiler.fastest(times)) != "xla":
        why = "it is expected to be the fastest" + f" that is left, as {obstacle}" * bool(obstacle)
        try:
            return _compiled(job, engine, rows, threads, why, context, forced=False)
        except _ObstacleError as error:
            obstacle = str(error)
            del times[engine]
    if not obstacle and job.root.cost.matrix_work >= _LARGE_MATRIX_WORK:
        return EngineChoice("xla", None, "LAPACK is faster, or as fast, on matrices of this size")
    return EngineChoice("xla", None, obstacle or "no other engine is expected to be clearly faster")


def _check_setting(job: Job, platform: str, in_program: bool, *, forced: bool) -> None:
    if platform != "cpu":
        raise _ObstacleError(
            f"parajax's compiler is for CPUs, and this call runs on a {platform.upper()}"
        )
    if job.division.mixing is not None:
        raise _ObstacleError(
            f"the rows are not shown to be independent, because of {job.division.mixing}"
        )
    if job.division.whole:
        raise _ObstacleError("the function has a derivative rule that must see the whole batch")
    with _guard(job, forced=forced):
        problem = _compiler.unavailable(in_program)
    if problem is not None:
        raise _ObstacleError(problem)


def _preference_for_xla(job: Job, rows: int, context: Context) -> str | None:
    in_trace = context.place == "trace"
    if job.chunk_size != "auto":
        return "a chunk size was given, which only XLA has"
    if context.nested:
        return "the call is inside another parallel function"
    if _context.looks_for_nans():
        return "JAX is looking for NaNs or infinities"
    cost, least = job.root.cost, _LEAST_WORK_IN_TRACE if in_trace else _LEAST_WORK
    if job.is_copy and cost.bounded:  # in a user's program, XLA fuses it with its neighbours
        least = math.inf if in_trace else _LEAST_WORK_OF_A_COPY
    arrays = 0 if in_trace else sum(not x.is_constant for x in (*job.inputs, *job.outputs))
    if rows * cost.row_work < max(least, arrays * _WORK_PER_ARRAY):
        return "the function is so cheap that compiling it for another engine would not pay"
    return None


def _name(engine: str) -> str:
    return "the SIMD engine" if engine == "simd" else f"the {engine} engine"


def _compiled(
    job: Job, engine: str, rows: int, threads: int, why: str, context: Context, *, forced: bool
) -> EngineChoice:
    compiler, limit = _compiler_of(job, forced=forced), job.max_memory
    if (problem := _found(job).problems.get(engine)) is not None:
        raise _ObstacleError(problem)
    with _guard(job, [engine], forced=forced):
        kernel = compiler.kernel(engine, rows, limit, threads=threads, narrow=forced)
        fits = limit is None or kernel.scratch.total(1) <= limit
        if fits and context.compiles:
            _log.compiled.programs += not kernel.has_machine_code
            kernel.compile()
    if not fits:
        allowed = format_bytes(limit or 0)
        raise _ObstacleError(
            f"{_name(engine)} needs more scratch memory than max_memory allows, {allowed}"
        )
    how = f"the SIMD engine computes {kernel.lanes} rows at once"
    if engine == "row":
        how = "the row engine computes one row at a time, with the lanes along its arrays"
    return EngineChoice(engine, kernel, f"{how}; {why}")


@dataclasses.dataclass
class _Findings:
    """What trying to compile a job has shown."""

    compiler: _compiler.Compiler | None = None
    problems: dict[str, str] = dataclasses.field(default_factory=dict)  # by the engine ruled out
    has_warned: bool = False


@kept_with_job
def _found(job: Job) -> _Findings:
    return _Findings()


def _compiler_of(job: Job, *, forced: bool) -> _compiler.Compiler:
    found = _found(job)
    if len(found.problems) == len(COMPILED):
        raise _ObstacleError(next(iter(found.problems.values())))
    if found.compiler is None:
        with _guard(job, forced=forced):
            found.compiler = _read(job)
    return found.compiler


def _read(job: Job) -> _compiler.Compiler:
    if job.effects - {"callback", "ordered"}:
        raise _compiler.UnsupportedError("checks, or other effects")
    try:
        row = job.function(None)
    except Exception as error:  # which is the function's, so it is no fault of the engine's
        _signals.raise_if_from_handler(error)
        raise _compiler.UnsupportedError(
            f"a function that it cannot trace for one row: {summarize(error)}"
        ) from None
    inputs, outputs = job.inputs, job.outputs

    def make() -> _compiler.Compiler:
        roles = [x.mapped for x in inputs], [x.mapped for x in outputs]
        constants = [place for place, spec in enumerate(inputs) if spec.is_constant]
        with _context.detached(), _native.for_a_kernel(True):
            compiler = _compiler.Compiler(row.call, argument_types(inputs, None), *roles, constants)
        # The buffers are made from the specs, and a kernel writes to them unchecked.
        if compiler.results != (room := [(x.shape, x.dtype) for x in outputs]):
            raise TypeError(f"a row has the results {compiler.results}, and room for {room}")
        return compiler

    return shared(make, _compiler_of, row.key, inputs, outputs, _context.settings_key())


@contextlib.contextmanager
def _guard(job: Job, engines: Sequence[str] = COMPILED, *, forced: bool) -> Iterator[None]:
    """Catch a fault in the compiler, and rule `engines` out, with one warning for a job."""
    found = _found(job)
    try:
        yield
    except _compiler.DumpError:
        raise
    except Exception as error:
        _signals.raise_if_from_handler(error)
        is_bug = not isinstance(error, _compiler.UnsupportedError)
        report = (
            "Please report it in the project's issue tracker, with the function and the files "
            "that PARAJAX_DUMP=folder writes."
        )
        if is_bug and forced:
            error.add_note(f'This is a bug in parajax, which engine="xla" avoids. {report}')
            raise
        name = _name(*engines) if len(engines) == 1 else "parajax's compiler"
        problem = f"{name} cannot compile {error}"
        if is_bug:
            problem = f"{name} has failed ({type(error).__name__}: {summarize(error)})"
        found.problems.update(dict.fromkeys(engines, problem))
        if is_bug and not found.has_warned:
            found.has_warned = True
            warn_at_caller(
                f"parajax has a bug: {problem}, so another computes `{job.name}`, which gives the "
                f"right result, later. {report}",
                RuntimeWarning,
            )
        raise _ObstacleError(problem) from None
