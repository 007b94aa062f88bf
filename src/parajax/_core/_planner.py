"""The one place that decides how a job runs.

A schedule follows from the job, its number of rows and its context, and from nothing else: not
from earlier calls, and not from timing.
"""

import math

import jax

from .._base import _cpu, _processes
from .._base._arrays import ceil_div
from .._base._messages import format_bytes
from . import _chunk_size, _engines, _shard
from ._chunk_size import ChunkChoice
from ._devices import Context, Layout, Resources, mesh_of
from ._job import Job, Task, kept_with_job, row_bytes
from ._plan import Schedule

# All of these are in additions, of which XLA does some 5,000 in a microsecond on one core.
_WORK_PER_THREAD = 300_000  # for a kernel; with less, waking the thread takes longer
_WORK_PER_THREAD_IN_TRACE = 100_000  # in a user's loop, it is still awake from the last step
_WORK_FOR_DEVICES = 500_000  # with less, starting several devices and joining takes longer
_WORK_FOR_COLLECTIVES = 4_000_000  # the same in a user's program, where they must also meet
_MOST_UNWATCHED_WORK = 50_000_000  # under a second, even for a scalar loop
_GAIN_WITHOUT_LOOPS = 10  # XLA then works on whole arrays
_MOST_WHOLE_WORK = 1e11  # dividing a batch can double its time, so only one that takes seconds
_MOST_WHOLE_BYTES = 1 << 27  # of the largest array
# A few seconds even for a scalar loop. XLA waits 40 for a device, and then aborts.
_MOST_WORK_BEFORE_A_COLLECTIVE = 1e9
_MOST_PIECE_BYTES = 1 << 21


def task(job: Job, rows: int, resources: Resources, *, nested: bool, is_tied: bool) -> Task:
    """The devices and threads that a job may have. One that `is_tied` must stay on its device."""
    # JAX orders effects on one device only. A stack of matrices within a row cannot be chunked
    # clear of the LAPACK deadlock, but LAPACK then spreads it over the cores by itself.
    stacks = job.cost.matrix_stacks and _chunk_size.lapack_can_hang(jax.default_backend())
    one_device = job.division.only_chunk is None and ("ordered" in job.effects or stacks)
    alone = nested or is_tied or "axis" in job.effects
    devices = 1 if alone or one_device else max(min(resources.devices, rows), 1)
    threads = 1 if alone or (one_device and job.effects) else max(min(resources.threads, rows), 1)
    return Task(job, rows, devices, threads, nested)


def threads_for(job: Job, rows: int, context: Context) -> int:
    """The most threads that a kernel gets."""
    if context.keeps_mesh:
        return context.layout.devices
    each = _WORK_PER_THREAD_IN_TRACE if context.place == "trace" else _WORK_PER_THREAD
    worth = int(job.work(rows) / each) if job.root.cost.bounded else rows
    return max(min(context.threads, worth), 1)


def schedule(job: Job, rows: int, context: Context) -> Schedule:
    layout, threads = _layout(job, context), threads_for(job, rows, context)
    engine, kernel, reason = _engines.choose(job, rows, threads, context)
    if kernel is None:
        return on_xla(job, rows, context, reason)
    if context.keeps_mesh:
        chunk = exact_chunk(job, rows, layout, agreed=context.compiles).chunk_size
        stoppable = _may_take_long(job, rows, context)
        return Schedule(rows, layout, chunk, reason, engine, kernel, stoppable=stoppable)
    threads, in_program = min(threads, ceil_div(rows, kernel.lanes)), context.place != "call"
    if job.max_memory is not None:  # which is for each device, and a program has just one
        total = job.max_memory * (1 if in_program else layout.devices)
        threads = max(n for n in range(1, threads + 1) if kernel.scratch.total(n) <= total)
    chunk = exact_chunk(job, rows, layout.alone()).chunk_size if in_program else kernel.lanes
    is_short = job.root.cost.bounded and job.work(rows) < _MOST_WORK_BEFORE_A_COLLECTIVE
    found = Schedule(rows, layout.alone(), chunk, reason, engine, kernel, threads)
    return found._replace(avoids_collectives=not (is_short or _cpu.collectives_can_wait()))


def _layout(job: Job, context: Context) -> Layout:
    """The job's layout. In a trace, devices take uneven rows in turn, to balance a sorted sweep."""
    layout, may_choose = context.layout, context.place == "trace" and not context.is_sharded
    takes_turns = may_choose and layout.platform == "cpu" and job.root.cost.uneven
    return layout._replace(split=False) if takes_turns else layout


def on_xla(job: Job, rows: int, context: Context, why: str) -> Schedule:
    """The schedule if XLA computes, for the reason `why`."""
    if context.place == "map":
        choice = exact_chunk(job, rows, context.layout)
        return Schedule(rows, context.layout, choice.chunk_size, f"{why}\n{choice.reason}")
    layout, is_small = _layout(job, context), _is_too_small_to_divide(job, rows, context)
    may_share = context.place != "trace" and not context.keeps_mesh and _may_share(job, rows)
    capacity: int | None = None
    like_vmap = None
    if is_small:
        layout = layout.alone()
        capacity = _chunk_size.small_class(rows) if may_share else None
        choice = ChunkChoice(
            job.division.only_chunk or capacity or rows, "it is too little work to divide"
        )
    elif like_vmap := _like_vmap(job, rows, context):
        choice = like_vmap
    elif may_share:
        capacity, choice = _chunk_size.size_class(job, rows, layout.devices)
    else:
        choice = exact_chunk(job, rows, layout, agreed=context.compiles)
    if context.place == "lowering":  # the same chunks, in a program for this batch alone
        capacity = None
    return Schedule(
        capacity or rows,
        layout,
        choice.chunk_size,
        f"{why}\n{choice.reason}",
        takes_row_count=capacity is not None,
        stoppable=_may_take_long(job, rows, context),
        leaves_cores_idle=_leaves_cores_idle(context)
        and not (is_small or like_vmap or job.division.whole),
    )


def streamed(task: Task, platform: str, block: int) -> Schedule:
    """The code that each thread of a `stream` calls, for blocks of at most `block` rows."""
    job, rows = task.job, max(task.rows, 1)
    shares = max(task.threads, ceil_div(rows, block))
    layout = Layout.one(platform)
    engine, kernel, reason = _engines.choose(job, rows, shares, Context(layout, 1, False, "call"))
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


def _is_too_small_to_divide(job: Job, rows: int, context: Context) -> bool:
    """Whether XLA is fastest on one device with all rows at once, as under `jax.vmap`."""
    cost = job.root.cost
    if (
        context.keeps_mesh
        or job.chunk_size != "auto"
        or job.max_memory
        or job.effects
        or job.division.whole
    ):
        return False
    if _chunk_size.matrix_limit(job, "cpu") < rows:
        return False
    if context.place != "trace":
        return cost.bounded and job.work(rows) < _WORK_FOR_DEVICES
    # Here a loop of unknown length counts with its guess, and gathering the rows costs a pass.
    known = cost.bounded or (cost.loop is not None and not cost.calls_out)
    return known and not cost.branches and (job.work(rows) < _WORK_FOR_COLLECTIVES or job.is_copy)


def _leaves_cores_idle(context: Context) -> bool:
    return context.layout.devices == 1 < context.threads


def _like_vmap(job: Job, rows: int, context: Context) -> ChunkChoice | None:
    """The chunk of plain `jit(vmap)`, where only large operations would reach XLA's threads.

    So auto runs plain `jit(vmap)`, unless small chunks would let rows skip work. It still divides
    what would take too much memory, or would go on for long after Ctrl-C.
    """
    cost, given = (
        job.root.cost,
        job.chunk_size != "auto" or job.max_memory or job.division.only_chunk,
    )
    if (
        given
        or job.division.whole
        or not _leaves_cores_idle(context)
        or _engines.requested(job.engine).engine != "auto"
    ):
        return None
    if not cost.bounded or cost.branches or context.layout.platform != "cpu":
        return None
    shares = max(rows * job.cost.row_bytes / _MOST_WHOLE_BYTES, job.work(rows) / _MOST_WHOLE_WORK)
    shares = max(shares, rows / _chunk_size.matrix_limit(job, "cpu"))
    reason = "as under jit(vmap), XLA spreads large operations over the cores"
    return ChunkChoice(ceil_div(rows, max(math.ceil(shares), 1)), reason)


def _may_share(job: Job, rows: int) -> bool:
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
    copying = sum(20_000 + 4 * rows * size for size in sizes)
    return copying <= 100_000 + job.work(rows) / 30


def _may_take_long(job: Job, rows: int, context: Context) -> bool:
    """Whether the caller must be kept free to hear Ctrl-C."""
    waits = context.place == "call" and context.layout.platform == "cpu"
    cost = job.root.cost
    most = _MOST_UNWATCHED_WORK * (1 if cost.loop else _GAIN_WITHOUT_LOOPS)
    short = cost.bounded and job.work(rows) < most
    return waits and not short and jax.process_count() == 1


def exact_chunk(job: Job, rows: int, layout: Layout, *, agreed: bool = True) -> ChunkChoice:
    """XLA's chunk for this very batch. Of processes with unlike memory, the smallest wins."""
    measured = job.max_memory is not None or layout.platform != "cpu"
    if not agreed or layout.mesh is None or not measured or jax.process_count() == 1:
        return _local_chunk(job, rows, layout)
    return _agreed_chunk(job, rows, layout)


@kept_with_job
def _agreed_chunk(job: Job, rows: int, layout: Layout) -> ChunkChoice:
    with _processes.fail_together():
        choice = _local_chunk(job, rows, layout)
    return choice._replace(chunk_size=int(_processes.gather(choice.chunk_size).min()))


@kept_with_job
def _local_chunk(job: Job, rows: int, layout: Layout) -> ChunkChoice:
    choice = _chunk_size.choose(job, layout.platform, ceil_div(rows, layout.devices))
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
