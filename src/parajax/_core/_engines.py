"""The way to parajax's own compiler: what keeps a job from it, and a guard against its faults."""

import contextlib
import dataclasses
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
from ._job import COMPILED, ENGINES, Job, JobFunction, argument_types, kept_with_job
from ._shared import shared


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


class ObstacleError(Exception):
    """Why one engine cannot run a job."""


def requested(engine: str) -> Request:
    """What the option `engine` means in this process."""
    if engine == "auto" and (setting := os.environ.get("PARAJAX_ENGINE")):
        check_choice("PARAJAX_ENGINE in the environment", setting, ENGINES)
        return Request(setting, f"PARAJAX_ENGINE={setting} is set")
    return Request(engine, f'engine="{engine}" was given')


def refusal(job: Job, platform: str) -> str | None:
    """What the engines cannot compile. That tells a user more than any other reason."""
    try:
        if requested(job.engine).engine == "auto":
            _check_job(job, platform, in_program=False, forced=False)
            compiler_of(job, forced=False)
    except ObstacleError as error:
        return str(error)
    return None


def compiler_if_any(job: Job, platform: str) -> _compiler.Compiler | None:
    """The job's compiler, where an engine could run it."""
    if requested(job.engine).engine == "xla" or refusal(job, platform) is not None:
        return None
    return compiler_of(job, forced=False)


def check_setting(job: Job, context: Context, *, forced: bool) -> None:
    """Raise if no engine can run the job where it is."""
    if context.place == "map":
        cause = "a collective" if "axis" in job.effects else "inside shard_map or pmap"
        raise ObstacleError(f"parajax's compiler cannot run {cause}")
    in_program = context.keeps_mesh or context.place != "call"
    _check_job(job, context.layout.platform, in_program, forced=forced)


def check_signs(job: Job) -> None:
    compiler = compiler_of(job, forced=False)
    with guard(job, forced=False):
        has_other_signs = compiler.has_other_signs()
    if has_other_signs:
        raise ObstacleError(
            "the engines cannot call this JAX's LAPACK, and their own vectors from `eigh` or `svd` "
            "could differ from XLA's in sign"
        )


def _check_job(job: Job, platform: str, in_program: bool, *, forced: bool) -> None:
    if platform != "cpu":
        raise ObstacleError(
            f"parajax's compiler is for CPUs, and this call runs on a {platform.upper()}"
        )
    if job.division.mixing is not None:
        raise ObstacleError(
            f"the rows are not shown to be independent, because of {job.division.mixing}"
        )
    if job.division.whole:
        raise ObstacleError("the function has a derivative rule that must see the whole batch")
    with guard(job, forced=forced):
        problem = _compiler.unavailable(in_program)
    if problem is not None:
        raise ObstacleError(problem)


def _name(engine: str) -> str:
    return "the SIMD engine" if engine == "simd" else f"the {engine} engine"


def written(
    job: Job, engine: str, rows: int, threads: int, lanes: _compiler.Lanes | None, *, forced: bool
) -> _compiler.Kernel:
    """The engine's kernel, which may have no machine code yet."""
    compiler, limit = compiler_of(job, forced=forced), job.max_memory
    if (problem := _found(job).problems.get(engine)) is not None:
        raise ObstacleError(problem)
    with guard(job, [engine], forced=forced):
        engine = "auto" if job.is_program and not forced else engine
        kernel = compiler.kernel(engine, rows, limit, threads=threads, lanes=lanes, narrow=forced)
    if limit is not None and kernel.scratch.total(1) > limit:
        allowed = format_bytes(limit)
        raise ObstacleError(
            f"{_name(engine)} needs more scratch memory than max_memory allows, {allowed}"
        )
    return kernel


def make_machine_code(job: Job, engine: str, kernel: _compiler.Kernel, *, forced: bool) -> None:
    with guard(job, [engine], forced=forced):
        _log.compiled.programs += not kernel.has_machine_code
        kernel.compile()


@dataclasses.dataclass
class _Findings:
    """What trying to compile a job has shown."""

    compiler: _compiler.Compiler | None = None
    problems: dict[str, str] = dataclasses.field(default_factory=dict)  # by the engine ruled out
    has_warned: bool = False


@kept_with_job
def _found(job: Job) -> _Findings:
    return _Findings()


def compiler_of(job: Job, *, forced: bool) -> _compiler.Compiler:
    found = _found(job)
    if len(found.problems) == len(COMPILED):
        raise ObstacleError(next(iter(found.problems.values())))
    if found.compiler is None:
        with guard(job, forced=forced):
            found.compiler = _read(job)
    return found.compiler


def row_of(job: Job) -> JobFunction:
    try:
        return job.function(None)
    except Exception as error:  # which is the function's, so it is no fault of the engine's
        _signals.raise_if_from_handler(error)
        raise _compiler.UnsupportedError(
            f"a function that it cannot trace for one row: {summarize(error)}"
        ) from None


def _read(job: Job) -> _compiler.Compiler:
    if "ordered" in job.effects:
        raise _compiler.UnsupportedError("a print or a callback with ordered=True")
    if job.effects - {"callback"}:
        raise _compiler.UnsupportedError("checks, or other effects")
    row, inputs, outputs = row_of(job), job.inputs, job.outputs

    def make() -> _compiler.Compiler:
        roles = [x.mapped for x in inputs], [x.mapped for x in outputs]
        constants = [place for place, spec in enumerate(inputs) if spec.is_constant]
        with _context.detached(), _native.for_a_kernel(True):
            compiler = (
                _compiler.ProgramCompiler(row.call, argument_types(inputs, None), len(outputs))
                if job.is_program
                else _compiler.Compiler(row.call, argument_types(inputs, None), *roles, constants)
            )
        # The buffers are made from the specs, and a kernel writes to them unchecked.
        if compiler.results != (room := [(x.shape, x.dtype) for x in outputs]):
            raise TypeError(f"a row has the results {compiler.results}, and room for {room}")
        return compiler

    return shared(make, compiler_of, row.key, inputs, outputs, _context.settings_key())


@contextlib.contextmanager
def guard(job: Job, engines: Sequence[str] = COMPILED, *, forced: bool) -> Iterator[None]:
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
        raise ObstacleError(problem) from None
