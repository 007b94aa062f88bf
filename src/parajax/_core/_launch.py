"""A top-level call: choosing the way to run it, which is then kept for calls like it."""

import functools
import math
from collections.abc import Callable, Sequence

import jax

from .. import _simd
from .._base._arrays import Array, ceil_div
from .._base._cache import RecentCache
from . import _chunk_size, _devices, _engines, _pieces, _planner, _shard, _transfers
from ._devices import Home, Layout
from ._job import Job, Task, kept_with_job, row_bytes

Runner = Callable[[Sequence[Array]], list[Array]]

# In additions. Waking other threads takes longer than this much work.
_TINY_WORK = 100_000
_MOST_PIECE_BYTES = 1 << 23
# A flexible program serves from this fraction of the size that it was made for, to its inverse.
_SIZE_RANGE = 1 / 8


def launch(task: Task, operands: Sequence[Array]) -> list[Array]:
    """Run a task on concrete operands."""
    return runner(task, operands)(operands)


def runner(task: Task, operands: Sequence[Array]) -> Runner:
    where = _devices.ambient_mesh(), jax.config.jax_default_device, jax.config.jax_debug_nans
    key = task[1:], *where, *map(_devices.committed_sharding, operands)
    return _runners(task.job).fetch(key, lambda: _choose(task, operands))


@kept_with_job
def _runners(job: Job) -> RecentCache[Runner]:
    return RecentCache(64)


class _History:
    """The batch sizes for which a job has been compiled."""

    def __init__(self) -> None:
        self.exact: int | None = None
        self.flexible: list[int] = []


@kept_with_job
def _history(job: Job, devices: int) -> _History:
    return _History()


def _choose(task: Task, operands: Sequence[Array]) -> Runner:
    job, rows = task.job, task.rows
    layout, home = _devices.at_top_level(task, operands)
    on_host = (
        _devices.shares_memory(layout.platform) and not layout.split and jax.process_count() == 1
    )
    if not on_host:
        return _on_mesh(job, _planner.launch_for(job, rows, layout), home)
    threads = 1 if _is_tiny(job, rows) else layout.devices
    kernel = _engines.choose(job, rows, layout.devices, layout.platform).kernel
    on_xla = functools.cache(lambda: _on_xla(job, rows, layout, home, threads))
    if kernel is None:
        return on_xla()
    return functools.partial(_on_engine, job, kernel, rows, threads, home, on_xla)


def _is_tiny(job: Job, rows: int) -> bool:
    if (
        job.chunk_size != "auto"
        or job.max_memory
        or job.effects
        or job.only_chunk
        or not job.root.cost.bounded
    ):
        return False
    elements = sum(math.prod(port.shape) for port in (*job.inputs, *job.outputs) if port.per_row)
    return rows * (job.cost.row_work + elements) < _TINY_WORK


def _on_engine(
    job: Job,
    kernel: _simd.Kernel,
    rows: int,
    threads: int,
    home: Home,
    on_xla: Callable[[], Runner],
    operands: Sequence[Array],
) -> list[Array]:
    outputs = _pieces.run_engine(job, kernel, _transfers.to_host(job, operands), rows, threads)
    if outputs is None:  # XLA raises the row's error as usual
        return on_xla()(operands)
    return _transfers.from_host(job, outputs, home)


def _on_xla(job: Job, rows: int, layout: Layout, home: Home, threads: int) -> Runner:
    """A job's first batch size gets a program of its own. Later sizes share a flexible one."""
    history = _history(job, layout.devices)
    history.exact = history.exact or rows
    rigid = (
        job.whole or job.effects or job.max_memory or job.only_chunk or job.mixing or not job.pads
    )
    if history.exact == rows or rigid or job.chunk_size is None:
        if threads < layout.devices:
            layout = Layout(None, 1, False, layout.platform)
        chunk = _planner.agreed_plan(job, rows, layout).chunk_size
        return _on_mesh(job, _shard.Launch(rows, layout, chunk, None), home)
    similar = (size for size in history.flexible if _SIZE_RANGE <= rows / size <= 1 / _SIZE_RANGE)
    if (model := next(similar, None)) is None:
        history.flexible.append(model := rows)
    shard = ceil_div(model, layout.devices)
    chunk = _chunk_size.for_any_batch(job, shard).chunk_size
    most = _MOST_PIECE_BYTES // row_bytes([*job.inputs, *job.outputs])
    program = _pieces.piece_program(job, chunk, max(min(2 * model, most) // chunk, 1) * chunk)
    # Uneven rows come in more pieces than there are threads, so that none is left waiting.
    pieces = threads * (4 if job.root.cost.uneven and threads > 1 else 1)
    length = min(ceil_div(rows, pieces * chunk) * chunk, program.capacity)

    def run(operands: Sequence[Array]) -> list[Array]:
        inputs = _transfers.to_host(job, operands)
        outputs = _pieces.run_in_pieces(job, program, inputs, rows, threads, length)
        return _transfers.from_host(job, outputs, home)

    return run


def _on_mesh(job: Job, launch: _shard.Launch, home: Home) -> Runner:
    return functools.partial(
        _transfers.execute, job, launch, home, _shard.top_level_program(job, launch)
    )
