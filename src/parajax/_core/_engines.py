"""Choosing between XLA and the SIMD engine. Nothing is run to decide."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .. import _simd
from .._base._arrays import Array, ceil_div
from .._base._messages import format_bytes, summarize
from .._jaxprs import _context
from ._job import Job, UntracedError, kept_with_job

# In additions. XLA does this much in about the time that it takes to start its threads.
_LEAST_WORK = 200_000
# For each element that a row reads or writes. With less, the speed of memory is the limit.
_LEAST_WORK_PER_ELEMENT = 8


class EngineChoice(NamedTuple):
    kernel: _simd.Kernel | None  # None stands for XLA
    reason: str


def choose(
    job: Job,
    rows: int,
    devices: int,
    platform: str,
    *,
    explain: bool = False,
    through_xla: bool = False,
) -> EngineChoice:
    """With `explain`, an operation that rules the engine out is named even if others would too."""
    if job.engine == "xla":
        return EngineChoice(None, 'engine="xla" was given')
    obstacle = _obstacle(job, platform, through_xla)
    reason = None if job.engine == "simd" else _preference_for_xla(job, rows)
    if obstacle is None and (reason is None or explain):
        compiler = _compiler(job)
        if isinstance(compiler, str):
            obstacle = f"the SIMD engine cannot compile {compiler}"
        elif reason is None:
            return _with_kernel(job, compiler, ceil_div(rows, devices), devices)
    if job.engine == "simd":
        raise ValueError(f'engine="simd" was given, but {obstacle}. Or pass engine="auto".')
    return EngineChoice(None, obstacle or reason or "")


def _obstacle(job: Job, platform: str, through_xla: bool) -> str | None:
    if platform != "cpu":
        return f"the SIMD engine is for CPUs, and this call runs on a {platform.upper()}"
    if job.mixing is not None:
        return f"the rows are not shown to be independent, because of {job.mixing}"
    if job.whole:
        return "the function has a derivative rule that must see the whole batch"
    return _simd.unavailable(through_xla)


def _preference_for_xla(job: Job, rows: int) -> str | None:
    if job.chunk_size != "auto":
        return "a chunk size was given, which only XLA has"
    if job.nested:
        return "the call is inside another parallel function"
    if jax.config.jax_debug_nans or jax.config.jax_debug_infs:
        return "JAX is looking for NaNs or infinities"
    cost = job.root.cost
    elements = sum(
        math.prod(port.shape) for port in (*job.root.inputs, *job.root.outputs) if port.per_row
    )
    if rows * cost.row_work < _LEAST_WORK or cost.row_work < _LEAST_WORK_PER_ELEMENT * elements:
        return "the function is so cheap that compiling it for the SIMD engine would not pay"
    return None


@kept_with_job
def _compiler(job: Job) -> _simd.Compiler | str:
    """The compiler for the job's kernel at one row, or what it cannot compile."""
    if any("Debug" not in (kind := type(x).__name__) and "IO" not in kind for x in job.effects):
        return "checks, or collectives over an outer axis"

    def one_row(index: Array, *inputs: Array) -> list[Array]:
        return job.kernel(1)(index, jnp.ones(1, jnp.float32), *inputs)

    types = [jax.ShapeDtypeStruct((1,), jnp.int32), *(port.type(1) for port in job.inputs)]
    mapped, by_row = ([port.per_row for port in ports] for ports in (job.inputs, job.outputs))
    try:
        job.kernel(1)
        with _context.detached():
            return _simd.Compiler(one_row, types, mapped, by_row)
    except Exception as error:
        return _describe(job, error)


def _describe(job: Job, error: Exception) -> str:
    """What cannot be compiled. A fault in the engine must not stop a call that XLA can run."""
    if isinstance(error, _simd.UnsupportedError | UntracedError):
        return str(error)
    if job.engine == "simd":
        raise error
    return f"this function for one row ({type(error).__name__}: {summarize(error)})"


def _with_kernel(job: Job, compiler: _simd.Compiler, shard: int, threads: int) -> EngineChoice:
    forced = job.engine == "simd"
    if not forced and (doubt := compiler.doubt(shard)) is not None:
        return EngineChoice(None, doubt)
    try:
        kernel = compiler.kernel(shard, job.max_memory, threads=threads, narrow=forced)
    except Exception as error:
        problem = f"the SIMD engine cannot compile {_describe(job, error)}"
    else:
        if job.max_memory is None or kernel.scratch_bytes <= job.max_memory:
            why = 'engine="simd" was given' if forced else "it is expected to be faster than XLA"
            return EngineChoice(
                kernel, f"the SIMD engine computes {kernel.lanes.total} rows at once; {why}"
            )
        problem = (
            "the SIMD engine needs more scratch memory than max_memory allows, "
            f"{format_bytes(job.max_memory or 0)}"
        )
    if forced:
        raise ValueError(f'engine="simd" was given, but {problem}. Or pass engine="auto".')
    return EngineChoice(None, problem)
