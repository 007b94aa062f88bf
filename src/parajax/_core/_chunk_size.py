"""The chunk sizes that a job may have on XLA, and the fastest of them by the cost model."""

import math
from typing import NamedTuple

import jax

from .. import _compiler
from .._base import _compat, _cpu
from .._base._arrays import ceil_div
from .._jaxprs._estimate import Cost
from . import _model
from ._job import Job, kept_with_job, row_bytes

_MOST_CHUNK_BYTES = 1 << 27  # of the largest array
_MOST_CHUNK_SECONDS = 20  # for which a chunk's work goes on after Ctrl-C
_MOST_STREAMED_BYTES = 1 << 26
# On one core, so that a chunk does not outlast a block. An accelerator is far faster.
_MOST_STREAMED_SECONDS_ON_CPU, _MOST_STREAMED_SECONDS = 1, 250
# Where times are this close, a whole shard wins, and else the chunk that needs less memory.
_WHOLE_MARGIN, _TIE = 1.15, 1.03
# Padding so few rows would cost a call that is this small a good part of its time.
_MOST_UNPADDED_ROWS = 64
_CLASSES_PER_DOUBLING = 16
_TYPICAL_ROWS = 256


class ChunkChoice(NamedTuple):
    chunk_size: int
    reason: str


def choose(job: Job, platform: str, shard: int, cores: int = 1) -> ChunkChoice:
    """The chunk size before any limit on memory, if XLA has so many `cores` for one operation."""
    if job.division.whole:
        return ChunkChoice(shard, "the batch runs whole")
    if job.division.only_chunk is not None:
        return ChunkChoice(
            job.division.only_chunk, "the function is traced for this number of rows only"
        )
    if job.chunk_size is None:
        choice = ChunkChoice(shard, "chunk_size=None asks for the whole shard")
    elif job.chunk_size != "auto":
        choice = ChunkChoice(min(job.chunk_size, shard), f"chunk_size={job.chunk_size} was given")
    elif platform != "cpu":
        choice = ChunkChoice(shard, "an accelerator is fastest on the whole shard")
    else:
        choice = _fastest(job, shard, cores)
    if (most := matrix_limit(job, platform)) < choice.chunk_size:
        return ChunkChoice(int(most), "larger batches of matrices can deadlock this version of JAX")
    return choice


def matrix_limit(job: Job, platform: str) -> float:
    """The largest chunk whose batched LAPACK calls are safe."""
    if not (lapack_can_hang(platform) and jax.local_device_count() > 1):
        return math.inf
    work = job.root.cost.matrix_work and job.cost.matrix_work
    return max(_compat.MATRIX_WORK_LIMIT // work, 1) if work else math.inf


def size_class(job: Job, rows: int, devices: int, cores: int) -> tuple[int | None, ChunkChoice]:
    """The largest batch that shares a program with `rows` rows on a CPU, if any, and its chunk.

    Where the chunk is small, all sizes up to a power of two can share it. Where it follows the
    shard, the classes are so fine that they add a few percent of padding.
    """
    top = 1 << (rows - 1).bit_length()
    least = ceil_div(top // 2 + 1, devices)
    is_uneven = job.root.cost.uneven  # and so it loses nothing by smaller chunks
    halves = is_uneven and job.chunk_size == "auto" and least > _TYPICAL_ROWS
    choice = choose(job, "cpu", least // 2 if halves else least, cores)
    small = job.chunk_size != "auto" or is_uneven or 16 * choice.chunk_size <= least
    if small and choice.chunk_size < least:
        return top, choice
    step = top // (2 * _CLASSES_PER_DOUBLING)
    capacity = ceil_div(rows, step) * step if step > 1 else None
    return capacity, choose(job, "cpu", ceil_div(capacity or rows, devices), cores)


def small_class(rows: int) -> int | None:
    """The size class of a job whose padding costs less than its call.

    Copying into a class makes such a call several times as slow, but spares it a compile. That pays
    for a size that comes from the data. A round one was chosen, and is likely to come again.
    """
    is_round = rows.bit_count() == 1 or len(str(rows).rstrip("0")) == 1
    return None if rows <= _MOST_UNPADDED_ROWS or is_round else 1 << (rows - 1).bit_length()


def streamed_shard(job: Job, platform: str, rows: int, devices: int, block: int) -> int:
    """The rows that stand for a shard when a run goes block by block."""
    if job.chunk_size is None:
        block = min(block, ceil_div(rows, devices))
    elif job.chunk_size == "auto":
        most = _MOST_STREAMED_SECONDS_ON_CPU if platform == "cpu" else _MOST_STREAMED_SECONDS
        chunks = max(16, 4 * devices * jax.process_count())
        each = _model.rough_seconds(job, _TYPICAL_ROWS) / _TYPICAL_ROWS
        block = min(block, ceil_div(rows, chunks), int(most / each))
    if not isinstance(job.chunk_size, int):
        block = min(block, _MOST_STREAMED_BYTES // row_bytes([*job.inputs, *job.outputs]))
    return max(block, 1)


def worth_trying(cost: Cost, shard: int, auto: int) -> list[int]:
    """For a search: powers of two, from a vector register's worth of rows to several caches'."""
    width = max(cost.row_bytes, 1)
    least = 1 if cost.uneven else 64 // width
    most = max(16 * _cpu.agreed_cache_bytes() // width, 2 * auto)
    powers = [2**n for n in range(31) if n <= 10 or n % 2 == 0]
    sizes = [size for size in powers if least <= size < shard] + [shard]
    return [size for size in sizes if size <= most and size != auto]


def lapack_can_hang(platform: str) -> bool:
    return _compat.BATCHED_LAPACK_CAN_HANG and platform == "cpu"


@kept_with_job
def _fastest(job: Job, shard: int, cores: int) -> ChunkChoice:
    """Of the whole shard and of chunks near each power of two, the one with the least time."""
    times: dict[int, float] = {}
    for power in (1 << k for k in range((shard - 1).bit_length() + 1)):
        # A chunk shrinks if the last one would add more than a few percent of padding.
        chunks = ceil_div(shard, power)
        size = power if chunks >= 32 else ceil_div(shard, chunks)
        time = _compiler.seconds(_model.XLA, _model.xla_work(job, shard, size, cores))
        is_large = (
            size * job.cost.row_bytes > _MOST_CHUNK_BYTES or time > chunks * _MOST_CHUNK_SECONDS
        )
        if times and is_large:
            break
        times[size] = time
    best = min(times.values())
    if times.get(shard, math.inf) <= best * (_WHOLE_MARGIN if cores > 1 else _TIE):
        return ChunkChoice(shard, "no smaller chunk is expected to be clearly faster")
    size = next(size for size, time in times.items() if time <= _TIE * best)
    return ChunkChoice(size, f"this chunk is expected to be the fastest{_gain(job.cost, size)}")


def _gain(cost: Cost, size: int) -> str:
    if cost.branches and size == 1:
        return ": a single row skips the branches that it does not take"
    if cost.uneven:
        return ": a loop runs longer for some rows than for others"
    return ": its arrays fit the caches"
