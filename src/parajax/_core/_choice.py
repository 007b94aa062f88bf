"""Choosing the engine, the lanes, the threads and the chunk, by the times of the cost model."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .. import _compiler
from .._base import _cpu
from .._base._arrays import ceil_div
from .._base._collector import seldom_collecting
from .._base._messages import counted
from .._jaxprs import _context
from . import _chunk_size, _engines, _model
from ._devices import Context
from ._engines import ObstacleError
from ._job import COMPILED, Job

# About the error of a ratio between two times. Within it, XLA on one device wins.
MARGIN = 1.2
_WORTH_A_WARNING = 1.5
ESTIMATE_ERROR = 1.6  # by which a kernel's counted time is often below its estimate
_WEIGHT_OF_ESTIMATE = 0.4
_WRITING_SHARE = 0.4  # of the time to compile a kernel, which passes before its code can be counted
# A kernel that takes so many times as long as XLA to compile must gain this much, or repay that.
_MUCH_LONGER, _LARGE_GAIN = 1.5, 2
# How often a function is expected to be called, at top level and in a user's program.
_CALLS, _CALLS_IN_TRACE = 200, 20_000


class Option(NamedTuple):
    """One way to run a job."""

    engine: str
    seconds: float
    workers: int  # XLA's devices, or a kernel's threads
    chunk: int = 0  # on XLA
    lanes: _compiler.Lanes | None = None  # the most that a kernel has
    kernel: _compiler.Kernel | None = None  # once its code is written, and `seconds` is counted
    reason: str = ""
    beaten: tuple[tuple[str, float], ...] = ()  # on XLA: each engine's seconds, as last expected

    @property
    def rank(self) -> float:
        return self.seconds * (1 if (self.engine, self.workers) == ("xla", 1) else MARGIN)


@seldom_collecting()
def choose(job: Job, rows: int, context: Context, threads: Sequence[int] = ()) -> Option:
    """The way in which a job runs. Nothing is run to decide. `threads` limits a kernel to those."""
    engine, source = _engines.requested(job.engine)
    if engine == "xla":
        return on_xla(job, rows, context)._replace(reason=source)
    threads = threads or thread_counts(context)
    try:
        _engines.check_setting(job, context, forced=engine != "auto")
        if engine == "auto" and job.is_program:
            return _fastest_program(job, context, threads)
        if engine == "auto":
            return _fastest(job, rows, context, threads)
        option = _estimated(job, engine, rows, context, threads, forced=True)
        option = _counted(job, option, rows, context, threads, forced=True)
        return _finished(job, option, context, source, forced=True)
    except ObstacleError as error:
        if engine != "auto":
            raise _engines.RefusalError(source, str(error)) from None
        return on_xla(job, rows, context)._replace(reason=str(error))


def _fastest(job: Job, rows: int, context: Context, threads: Sequence[int]) -> Option:
    """Auto's choice. Each step that costs time is taken only if it could change that."""
    _check_auto(job, context)
    xla, in_trace = on_xla(job, rows, context), context.place == "trace"
    if (why := _plain_case(job, rows, context, threads, xla)) is not None:
        return xla._replace(reason=why)
    _engines.check_signs(job)
    xla = with_hidden_work(job, rows, xla)
    options, obstacle = {"xla": xla, **estimates(job, rows, context, threads)}, ""
    compiling = _engines.compiler_of(job, forced=False).compile_time()
    calls = _CALLS_IN_TRACE if in_trace else _CALLS
    least_gain = _WRITING_SHARE * compiling.kernel / calls
    delay = (
        compiling.kernel - compiling.xla if compiling.kernel > _MUCH_LONGER * compiling.xla else 0
    )
    # What a kernel has to beat. A loop of unknown length may repay any delay.
    bar = max(xla.rank - job.root.cost.bounded * delay / calls, xla.rank * MARGIN / _LARGE_GAIN)

    def rank(option: Option) -> float:
        return bar if option is xla else option.rank

    while True:
        best = min(options.values(), key=rank)
        unwritten = [x for x in options.values() if x is not xla and x.kernel is None]
        doubted = (
            x for x in unwritten if x is best or rank(best) - x.rank / ESTIMATE_ERROR > least_gain
        )
        option = min(doubted, key=rank, default=best)
        if option is xla:
            beaten = tuple((x.engine, x.seconds) for x in options.values() if x is not xla)
            why = obstacle or "no other engine is expected to be clearly faster"
            if not obstacle and any(x.rank < xla.rank for x in options.values()):
                why = "an engine would gain too little for the time that it takes to compile"
            return xla._replace(reason=why, beaten=beaten)
        try:
            if option.kernel is None:
                options[option.engine] = _counted(job, option, rows, context, threads, forced=False)
                continue
            why = "it is expected to be the fastest"
            why += f" that is left, as {obstacle}" if obstacle else ""
            return _finished(job, option, context, why, forced=False)
        except ObstacleError as error:
            obstacle = str(error)
            del options[option.engine]


def may_get_kernel(job: Job, rows: int, context: Context) -> bool:
    """Whether a job could be given to an engine, as far as that is known before it is lowered."""
    engine = _engines.requested(job.engine).engine
    if engine == "xla":
        return False
    try:
        _engines.check_setting(job, context, forced=False)
        if engine == "auto":
            _check_auto(job, context)
            if _plain_case(job, rows, context, thread_counts(context), on_xla(job, rows, context)):
                return False
        _engines.row_of(job)
    except (ObstacleError, _compiler.UnsupportedError):
        return False
    return True


def _plain_case(
    job: Job, rows: int, context: Context, threads: Sequence[int], xla: Option
) -> str | None:
    """Why a job is left to XLA without being read by the compiler, if it is."""
    if is_cheap(job, rows, context, threads, xla):
        return "the function is so cheap that another engine could not pay for its call"
    if job.root.cost.bounded and _model.is_in_large_products(job, rows, xla.chunk):
        return "nearly all of its work is in large matrix products, on which no engine gains"
    return None


def is_cheap(job: Job, rows: int, context: Context, threads: Sequence[int], xla: Option) -> bool:
    """Whether XLA is done before any kernel could be."""
    calls = (_model.around_kernel(job, rows, n, context.place == "trace") for n in threads)
    least = min(_compiler.seconds("kernel", counts) for counts in calls)
    return job.root.cost.bounded and xla.seconds < MARGIN * least


def _fastest_program(job: Job, context: Context, threads: Sequence[int]) -> Option:
    """XLA has all cores in any case. So both are judged with those, and no limit changes bits."""
    on_all = thread_counts(context._replace(threads=_cpu.usable_cores()))
    option = _fastest(job, 1, context, on_all)
    if option.kernel is None or list(threads) == on_all:
        return option
    times = {
        n: _counted_seconds(job, option.kernel, 1, context, n) for n in {*threads, option.workers}
    }
    best = min(threads, key=times.__getitem__)
    return option._replace(
        workers=best, seconds=option.seconds * times[best] / times[option.workers]
    )


def with_hidden_work(job: Job, rows: int, xla: Option) -> Option:
    """XLA's option with what the jaxpr does not show, as the compiler has read it."""
    if not job.cost.opaque:
        return xla
    work = _engines.compiler_of(job, forced=False).plain_work()
    hidden = _compiler.seconds(_model.XLA, _model.hidden_counts(work, rows, _cpu.usable_cores()))
    return xla._replace(seconds=xla.seconds + hidden)


def _check_auto(job: Job, context: Context) -> None:
    """Raise where auto must leave a job to XLA, though an engine that is named may have it."""
    if job.chunk_size != "auto":
        raise ObstacleError("a chunk size was given, which only XLA has")
    if context.nested:
        raise ObstacleError("the call is inside another parallel function")
    if _context.looks_for_nans():
        raise ObstacleError("JAX is looking for NaNs or infinities")


def on_xla(job: Job, rows: int, context: Context) -> Option:
    """The fastest way on XLA: on all devices or on one, each with its fastest chunk."""

    def with_devices(devices: int) -> Option:
        shard, cores = ceil_div(rows, devices), cores_of_a_device(context, devices)
        chunk = _chunk_size.choose(job, context.layout.platform, shard, cores).chunk_size
        counts = _model.xla_counts(job, rows, devices, chunk, context.place == "trace")
        return Option("xla", _compiler.seconds(_model.XLA, counts), devices, chunk)

    spread = with_devices(context.layout.devices)
    if spread.workers == 1 or not _may_use_one_device(job, context):
        return spread
    return min(spread, with_devices(1), key=lambda x: x.rank)


def wants_devices(job: Job, rows: int, context: Context, option: Option) -> bool:
    """Whether XLA has one device, and would clearly be faster with one for each core."""
    if not context.layout.devices == 1 < context.threads:
        return False
    layout = context.layout._replace(devices=context.threads)
    spread = on_xla(job, rows, context._replace(layout=layout))
    return spread.seconds * _WORTH_A_WARNING < option.seconds


def cores_of_a_device(context: Context, devices: int) -> int:
    """The cores over which XLA can spread one operation."""
    is_alone = devices == 1 and not context.keeps_mesh and context.place != "map"
    return _cpu.usable_cores() if is_alone else 1


def _may_use_one_device(job: Job, context: Context) -> bool:
    is_given = job.chunk_size != "auto" or job.max_memory is not None
    calls_out = any("callback" in x for x in job.cost.work.values())  # for a time that is unknown
    return not (context.keeps_mesh or is_given or job.effects or calls_out)


def thread_counts(context: Context) -> list[int]:
    """The numbers of threads that a kernel may have."""
    if context.keeps_mesh:
        return [context.layout.devices]
    return [*(1 << k for k in range((context.threads - 1).bit_length())), context.threads]


def estimates(job: Job, rows: int, context: Context, threads: Sequence[int]) -> dict[str, Option]:
    """The compiled engines, by their graphs. With one row, `simd` has nothing for its lanes."""
    engines = (x for x in COMPILED if x != "simd" or rows > 1)
    return {x: _estimated(job, x, rows, context, threads, forced=False) for x in engines}


def _estimated(
    job: Job, engine: str, rows: int, context: Context, threads: Sequence[int], *, forced: bool
) -> Option:
    compiler = _engines.compiler_of(job, forced=forced)

    def options() -> Iterator[Option]:
        for count in threads:
            around = _compiler.seconds(
                "kernel", _model.around_kernel(job, rows, count, context.place == "trace")
            )
            if isinstance(compiler, _compiler.ProgramCompiler):
                time = compiler.time(engine if forced else "auto")
                yield Option(engine, _model.program_seconds(time, count) + around, count)
                continue
            for lanes, tally in compiler.estimates(engine, rows, count).items():
                own = _compiler.seconds(
                    engine, _model.kernel_counts(tally, lanes.total, rows, count)
                )
                yield Option(engine, own + around, count, lanes=lanes)

    with _engines.guard(job, [engine], forced=forced):
        return min(options(), key=lambda x: (x.seconds, -x.workers))


def _counted(
    job: Job, option: Option, rows: int, context: Context, threads: Sequence[int], *, forced: bool
) -> Option:
    """The option with its code written, and the time of what that code does."""
    kernel = _engines.written(job, option.engine, rows, option.workers, option.lanes, forced=forced)
    seconds = functools.partial(_counted_seconds, job, kernel, rows, context)
    time = combined(seconds(option.workers), option.seconds)
    if kernel.tally.spread or option.workers > rows:  # only the code shows which loops are shared
        best = min(threads, key=seconds)
        time, option = time * seconds(best) / seconds(option.workers), option._replace(workers=best)
    return option._replace(seconds=time, kernel=kernel)


def _counted_seconds(
    job: Job, kernel: _compiler.Kernel, rows: int, context: Context, threads: int
) -> float:
    own = _model.kernel_counts(kernel.tally, kernel.lanes, rows, threads)
    scratch = kernel.scratch.total(threads)
    around = _model.around_kernel(job, rows, threads, context.place == "trace", scratch)
    return _compiler.seconds("written", own) + _compiler.seconds("kernel", around)


def combined(counted: float, estimated: float) -> float:
    """A kernel's time. The two err in unlike ways, but where they are far apart the count holds."""
    ratio = min(max(estimated / counted, 1 / ESTIMATE_ERROR), ESTIMATE_ERROR)
    return counted * math.pow(ratio, _WEIGHT_OF_ESTIMATE)


def _finished(job: Job, option: Option, context: Context, why: str, *, forced: bool) -> Option:
    assert option.kernel is not None
    if context.compiles:
        _engines.make_machine_code(job, option.engine, option.kernel, forced=forced)
    how = f"the SIMD engine computes {option.kernel.lanes} rows at once"
    if option.engine == "row":
        how = "the row engine computes one row at a time, with the lanes along its arrays"
    if isinstance(compiler := _engines.compiler_of(job, forced=forced), _compiler.ProgramCompiler):
        maps = compiler.maps(option.engine if forced else "auto")
        in_lanes = sum(lanes > 1 for _, lanes in maps)
        how = f"parajax compiles the whole program, with {counted(len(maps), 'map')}"
        how += f", {in_lanes} with a row in each lane" * bool(maps)
        option = option._replace(engine="simd") if in_lanes else option
    return option._replace(reason=f"{how}; {why}")
