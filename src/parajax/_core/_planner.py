"""From the choice of a way to run a job to its schedule, with its size class and its memory.

A schedule follows from the job, its number of rows and its context, and from nothing else: not
from earlier calls, and not from timing.
"""

import math

import jax

from .. import _compiler
from .._base import _cpu, _processes
from .._base._arrays import ceil_div
from .._base._messages import format_bytes
from . import _choice, _chunk_size, _shard
from ._chunk_size import ChunkChoice
from ._devices import Context, Layout, Resources, mesh_of
from ._job import Job, Task, kept_with_job, row_bytes
from ._plan import Schedule

_SMALL_SECONDS = 1e-4  # of a call, beside which padding its rows costs nothing
_MOST_UNWATCHED_SECONDS = 0.05
_MOST_SECONDS_BEFORE_A_COLLECTIVE = 1  # XLA waits 40 for a device, and then aborts
_MOST_PIECE_BYTES = 1 << 21


def task(job: Job, rows: int, resources: Resources, *, nested: bool, is_tied: bool) -> Task:
    """The devices and threads that a job may have. One that `is_tied` must stay on its device."""
    # JAX orders effects on one device only. A stack of matrices within a row cannot be chunked
    # clear of the LAPACK deadlock, but LAPACK then spreads it over the cores by itself.
    stacks = job.cost.matrix_stacks and _chunk_size.lapack_can_hang(jax.default_backend())
    one_device = job.division.only_chunk is None and ("ordered" in job.effects or stacks)
    alone = nested or is_tied or "axis" in job.effects
    devices = 1 if alone or one_device else max(min(resources.devices, rows), 1)
    threads = 1 if alone or (one_device and job.effects) else resources.threads
    return Task(job, rows, devices, threads, nested)


def schedule(job: Job, rows: int, context: Context) -> Schedule:
    option = _choice.choose(job, rows, context)
    layout, (engine, seconds, threads, *_) = _layout(job, context), option
    kernel, reason = option.kernel, option.reason
    if kernel is None:
        return _on_xla(job, rows, context, option)
    if context.keeps_mesh:
        chunk = exact_chunk(job, rows, layout, agreed=context.compiles).chunk_size
        stoppable = _may_take_long(job, seconds, context)
        return Schedule(rows, layout, chunk, reason, engine, kernel, stoppable=stoppable)
    in_program, scratch = context.place != "call", kernel.scratch
    # With fewer rows than threads, the others help with large loops, as far as memory allows.
    busy = ceil_div(rows, kernel.lanes)
    room = (needed := scratch.total(min(busy, threads))) + _compiler.scratch_budget(needed)
    while threads > busy and not (kernel.tally.spread and scratch.total(threads) <= room):
        threads -= 1
    if job.max_memory is not None:  # which is for each device, and a program has just one
        total = job.max_memory * (1 if in_program else layout.devices)
        threads = max(n for n in range(1, threads + 1) if scratch.total(n) <= total)
    chunk = exact_chunk(job, rows, layout.alone()).chunk_size if in_program else kernel.lanes
    is_short = job.root.cost.bounded and seconds * threads < _MOST_SECONDS_BEFORE_A_COLLECTIVE
    found = Schedule(rows, layout.alone(), chunk, reason, engine, kernel, threads)
    found = found._replace(is_program=job.is_program)
    return found._replace(avoids_collectives=not (is_short or _cpu.collectives_can_wait()))


def _layout(job: Job, context: Context) -> Layout:
    """The job's layout. In a trace, devices take uneven rows in turn, to balance a sorted sweep."""
    layout, may_choose = context.layout, context.place == "trace" and not context.is_sharded
    takes_turns = may_choose and layout.platform == "cpu" and job.root.cost.uneven
    return layout._replace(split=False) if takes_turns else layout


def on_xla(job: Job, rows: int, context: Context, why: str) -> Schedule:
    """The schedule if XLA computes, for the reason `why`."""
    return _on_xla(job, rows, context, _choice.on_xla(job, rows, context)._replace(reason=why))


def _on_xla(job: Job, rows: int, context: Context, option: _choice.Option) -> Schedule:
    if job.is_program:
        stoppable = _may_take_long(job, option.seconds, context)
        return Schedule(1, context.layout, 1, option.reason, stoppable=stoppable)
    if context.place == "map":
        choice = exact_chunk(job, rows, context.layout)
        return Schedule(
            rows, context.layout, choice.chunk_size, f"{option.reason}\n{choice.reason}"
        )
    layout = _layout(job, context)
    layout = layout.alone() if option.workers < layout.devices else layout
    cores = _choice.cores_of_a_device(context, layout.devices)
    may_share = (
        context.place != "trace"
        and not context.keeps_mesh
        and _may_share(job, rows, option.seconds)
    )
    is_whole = (
        layout.devices == 1
        and option.chunk >= rows
        and job.chunk_size == "auto"
        and not job.max_memory
        and layout.platform == "cpu"
        and not (may_share and job.root.cost.uneven)
    )
    capacity: int | None = None
    if is_whole and not job.division.whole:
        is_small = job.root.cost.bounded and option.seconds < _SMALL_SECONDS
        capacity = _chunk_size.small_class(rows) if may_share and is_small else None
        how = (
            "it is too little work to divide"
            if is_small
            else "it runs as under jit(vmap), where XLA spreads large operations over the cores"
        )
        choice = ChunkChoice(job.division.only_chunk or capacity or rows, how)
    elif may_share:
        capacity, choice = _chunk_size.size_class(job, rows, layout.devices, cores)
    else:
        choice = exact_chunk(job, rows, layout, agreed=context.compiles, cores=cores)
    if context.place == "lowering":  # the same chunks, in a program for this batch alone
        capacity = None
    return Schedule(
        capacity or rows,
        layout,
        choice.chunk_size,
        f"{option.reason}\n{choice.reason}",
        takes_row_count=capacity is not None,
        stoppable=_may_take_long(job, option.seconds, context),
        leaves_cores_idle=not job.division.whole
        and _choice.wants_devices(job, rows, context, option),
    )


def streamed(task: Task, platform: str, block: int) -> Schedule:
    """The code that each thread of a `stream` calls, for blocks of at most `block` rows."""
    job, rows = task.job, min(max(task.rows, 1), block * task.threads)
    layout = Layout.one(platform)
    context = Context(layout._replace(devices=task.devices), task.threads, False, "call")
    option = _choice.choose(job, rows, context, [task.threads])
    engine, kernel, reason = option.engine, option.kernel, option.reason
    if kernel is None:
        return streamed_on_xla(task, platform, block)._replace(reason=reason)
    capacity = _piece_rows(job, kernel.lanes, block)
    return Schedule(capacity, layout, kernel.lanes, reason, engine, kernel)


def streamed_on_xla(task: Task, platform: str, block: int, chunk: int | None = None) -> Schedule:
    """A stream's schedule on XLA. A `chunk` repeats the rounding of an earlier run."""
    job, layout = task.job, Layout.one(platform)
    if chunk is None:
        shard = _chunk_size.streamed_shard(job, platform, task.rows, task.devices, block)
        chunk = exact_chunk(job, shard, layout).chunk_size
    leaves_cores_idle = task.devices == 1 < task.threads
    return Schedule(
        _piece_rows(job, chunk, block),
        layout,
        chunk,
        "",
        takes_row_count=True,
        leaves_cores_idle=leaves_cores_idle,
    )


def _piece_rows(job: Job, chunk: int, block: int) -> int:
    fitting = _MOST_PIECE_BYTES // (row_bytes([*job.inputs, *job.outputs]) * chunk)
    return max(min(fitting, ceil_div(block, chunk)), 1) * chunk


def traced_now(task: Task, context: Context) -> Task:
    """The task with all traces that it or a derivative can need, and no more use for Python."""
    job, rows, rules = task.job, task.rows, task.job.read_rules()
    chunk = on_xla(job, rows, context, "").chunk
    others: list[int | None] = []
    others += [None] if schedule(job, rows, context._replace(compiles=False)).kernel else []
    others += [rows % chunk, rows // context.layout.devices % chunk] if rules.backward else []
    others += [rows] if rules.on_shared or rules.mixing else []
    return task._replace(job=job.traced_for(chunk, [size for size in others if size != 0]))


def _may_share(job: Job, rows: int, seconds: float) -> bool:
    """Whether a program for a class of sizes will do, whose arrays are filled by copying."""
    rigid = (
        job.effects
        or job.max_memory
        or job.division.only_chunk
        or job.division.mixing
        or not job.division.pads
    )
    if rigid or job.division.whole or job.chunk_size is None:
        return False
    sizes = [math.prod(spec.shape) for spec in (*job.inputs, *job.outputs) if spec.mapped]
    # The copies may take 20 microseconds, and a thirtieth of the time.
    copying = sum(4e-6 + 8e-10 * rows * size for size in sizes)
    return copying <= 2e-5 + seconds / 30


def _may_take_long(job: Job, seconds: float, context: Context) -> bool:
    """Whether the caller must be kept free to hear Ctrl-C."""
    waits = context.place == "call" and context.layout.platform == "cpu"
    short = job.root.cost.bounded and seconds < _MOST_UNWATCHED_SECONDS
    return waits and not short and jax.process_count() == 1


def exact_chunk(
    job: Job, rows: int, layout: Layout, *, agreed: bool = True, cores: int = 1
) -> ChunkChoice:
    """XLA's chunk for this very batch. Of processes with unlike memory, the smallest wins."""
    measured = job.max_memory is not None or layout.platform != "cpu"
    if not agreed or layout.mesh is None or not measured or jax.process_count() == 1:
        return _local_chunk(job, rows, layout, cores)
    return _agreed_chunk(job, rows, layout)


@kept_with_job
def _agreed_chunk(job: Job, rows: int, layout: Layout) -> ChunkChoice:
    with _processes.fail_together():
        choice = _local_chunk(job, rows, layout, 1)
    return choice._replace(chunk_size=int(_processes.gather(choice.chunk_size).min()))


@kept_with_job
def _local_chunk(job: Job, rows: int, layout: Layout, cores: int) -> ChunkChoice:
    choice = _chunk_size.choose(job, layout.platform, ceil_div(rows, layout.devices), cores)
    limit, setting = job.max_memory, "max_memory"
    if (
        limit is None
        and layout.platform != "cpu"
        and job.chunk_size == "auto"
        and not job.division.whole
    ):
        limit, setting = _device_limit(job, rows, layout, choice), "the device's memory"
    return choice if limit is None else _fit(job, rows, layout, choice, limit, setting)


def _device_limit(job: Job, rows: int, layout: Layout, choice: ChunkChoice) -> int | None:
    """The scratch memory that an accelerator has left, unless the chunk is sure to fit in it."""
    capacity = device_memory(layout.platform)
    if capacity is None:
        return None
    own = ceil_div(rows, layout.devices)
    held = sum(
        math.prod(spec.full_shape(count)) * spec.dtype.itemsize
        for specs, count in ((job.inputs, own if layout.split else rows), (job.outputs, own))
        for spec in specs
    )
    limit = int(0.8 * (capacity - held))  # the rest is for fragmentation and other arrays
    return limit if 0 < limit < job.cost.total_row_bytes * choice.chunk_size else None


def device_memory(platform: str) -> int | None:
    stats = jax.local_devices(backend=platform)[0].memory_stats() or {}
    limit: int | None = stats.get("bytes_limit")
    return limit


def _fit(
    job: Job, rows: int, layout: Layout, choice: ChunkChoice, limit: int, setting: str
) -> ChunkChoice:
    """Shrink the chunk until XLA's own account of its scratch memory is within `limit`."""
    chunk = choice.chunk_size
    while (needed := _scratch_bytes(job, rows, layout, chunk)) > limit:
        excess = f"of scratch memory, more than {setting} allows, {format_bytes(limit)}"
        if chunk == 1:
            raise ValueError(
                f"one row needs {format_bytes(needed)} ({needed} bytes) {excess}. Raise "
                "max_memory, or make each row smaller, for example with jax.checkpoint under grad."
            )
        if job.division.whole and job.division.mixing is None:
            raise ValueError(
                "the function has a derivative rule that must see the whole batch, which needs "
                f"{format_bytes(needed)} {excess}. Raise max_memory, or apply that rule outside."
            )
        if job.division.only_chunk is not None:
            raise ValueError(
                f"a chunk of {chunk} rows needs {format_bytes(needed)} {excess}, and the function "
                "cannot be traced for fewer rows. Pass the traced values that it closes over as "
                "shared arguments, or set a smaller chunk_size."
            )
        chunk = max(int(0.9 * chunk * limit / needed), 1)
    if chunk == choice.chunk_size:
        return choice
    return ChunkChoice(chunk, f"a larger chunk would not fit in {setting}, {format_bytes(limit)}")


def _scratch_bytes(job: Job, rows: int, layout: Layout, chunk: int) -> int:
    if isinstance(layout.mesh, jax.sharding.AbstractMesh):
        layout = layout._replace(mesh=mesh_of(tuple(jax.devices()[: layout.mesh.size])))
    lowered = _shard.lower(job, Schedule(rows, layout, chunk, ""))
    return int(lowered.compile().memory_analysis().temp_size_in_bytes)  # type: ignore[union-attr]
