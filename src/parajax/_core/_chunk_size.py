"""The one place where a chunk size is chosen. docs/chunks.md explains the rule."""

import math
from typing import NamedTuple

import jax

from .._base import _compat, _cpu
from .._base._arrays import ceil_div
from .._base._messages import format_bytes
from .._jaxprs._estimate import Cost, MainLoop
from ._job import Job, row_bytes

# A few values of this size fit a level-1 cache.
_LOOP_VALUE_BYTES = 1 << 14
# A row with a value of this size repays the fixed cost of an operation alone. Given several, XLA
# hands parts of each operation to other threads, for which the busy cores have no time.
_WIDE_ROW_BYTES = 1 << 16
_ROWS_FOR_A_MATRIX = 32  # that repay reading a large shared one
_MOST_STREAMED_BYTES = 1 << 26
# In additions: about a second's work, so that a chunk does not outlast a block.
_MOST_STREAMED_WORK_ON_CPU, _MOST_STREAMED_WORK = 4e9, 1e12
# Padding so few rows would cost a call that is this small a good part of its time.
_MOST_UNPADDED_ROWS = 64
_CLASSES_PER_DOUBLING = 16


class ChunkChoice(NamedTuple):
    chunk_size: int
    reason: str


def choose(job: Job, platform: str, shard: int) -> ChunkChoice:
    """The chunk size before any limit on memory."""
    if job.division.whole:
        return ChunkChoice(shard, "the batch runs whole")
    if job.division.only_chunk is not None:
        return ChunkChoice(
            job.division.only_chunk, "the function is traced for this number of rows only"
        )
    # Going by the function itself spares tracing a solver's derivative twice.
    cost = job.root.cost if job.root.cost.uneven or job.root.cost.branches else None
    if job.chunk_size is None:
        choice = ChunkChoice(shard, "chunk_size=None asks for the whole shard")
    elif job.chunk_size != "auto":
        choice = ChunkChoice(min(job.chunk_size, shard), f"chunk_size={job.chunk_size} was given")
    elif platform != "cpu":
        choice = ChunkChoice(shard, "an accelerator is fastest on the whole shard")
    else:
        choice = _for_cpu(cost or job.cost, shard)
    if (most := matrix_limit(job, platform)) < choice.chunk_size:
        return ChunkChoice(int(most), "larger batches of matrices can deadlock this version of JAX")
    return choice


def matrix_limit(job: Job, platform: str) -> float:
    """The largest chunk whose batched LAPACK calls are safe."""
    if not (lapack_can_hang(platform) and jax.local_device_count() > 1):
        return math.inf
    work = job.root.cost.matrix_work and job.cost.matrix_work
    return max(_compat.MATRIX_WORK_LIMIT // work, 1) if work else math.inf


def size_class(job: Job, rows: int, devices: int) -> tuple[int | None, ChunkChoice]:
    """The largest batch that shares a program with `rows` rows on a CPU, if any, and its chunk.

    Where the chunk is small, all sizes up to a power of two can share it. Where it follows the
    shard, the classes are so fine that they add a few percent of padding.
    """
    top = 1 << (rows - 1).bit_length()
    least = ceil_div(top // 2 + 1, devices)
    choice = choose(job, "cpu", least)
    small = job.chunk_size != "auto" or job.root.cost.uneven or 16 * choice.chunk_size <= least
    if small and choice.chunk_size < least:
        return top, choice
    step = top // (2 * _CLASSES_PER_DOUBLING)
    capacity = ceil_div(rows, step) * step if step > 1 else None
    return capacity, choose(job, "cpu", ceil_div(capacity or rows, devices))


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
        work = _MOST_STREAMED_WORK_ON_CPU if platform == "cpu" else _MOST_STREAMED_WORK
        chunks = max(16, 4 * devices * jax.process_count())
        block = min(block, ceil_div(rows, chunks), int(work / max(job.cost.row_work, 1)))
    if not isinstance(job.chunk_size, int):
        block = min(block, _MOST_STREAMED_BYTES // row_bytes([*job.inputs, *job.outputs]))
    return max(block, 1)


def worth_trying(cost: Cost, shard: int, auto: int) -> list[int]:
    """For a search: powers of two, from a vector register's worth of rows to several caches'."""
    width = max(cost.row_bytes, 1)
    least = 1 if cost.uneven else 64 // width
    most = max(16 * _cache_bytes() // width, 2 * auto)
    powers = [2**n for n in range(31) if n <= 10 or n % 2 == 0]
    sizes = [size for size in powers if least <= size < shard] + [shard]
    return [size for size in sizes if size <= most and size != auto]


def lapack_can_hang(platform: str) -> bool:
    return _compat.BATCHED_LAPACK_CAN_HANG and platform == "cpu"


def _cache_bytes() -> int:
    # Processes must agree without talking, so they do not look at their own caches.
    return _cpu.cache_bytes() if jax.process_count() == 1 else _cpu.TYPICAL_CACHE_BYTES


def _for_cpu(cost: Cost, shard: int) -> ChunkChoice:
    if cost.branches:
        return ChunkChoice(1, "a single row skips the costly branches that it does not take")
    size = _power_of_two(max(_cache_bytes(), cost.shared_bytes) / max(cost.row_bytes, 1))
    reason = "a chunk fits the cache"
    if cost.row_bytes >= max(_WIDE_ROW_BYTES, cost.shared_bytes):
        size, reason = 1, "one row keeps a core busy"
    reason = f"a row's largest value takes {format_bytes(cost.row_bytes)}; {reason}"
    loop = cost.loop
    if loop is not None and loop.uneven:
        rows, body = _rows_for_uneven_loop(loop)
        # With several chunks each, the devices get equal shares of a sorted sweep.
        size = min(size, rows, _power_of_two(shard / 4))
        return ChunkChoice(size, f"a loop runs longer for some rows than for others, and {body}")
    if loop is not None and loop.matrix_bytes > _LOOP_VALUE_BYTES and size < _ROWS_FOR_A_MATRIX:
        size, reason = _ROWS_FOR_A_MATRIX, "a loop reads a large matrix, which its rows can share"
    elif loop is not None:
        rows = _power_of_two(max(_LOOP_VALUE_BYTES, loop.matrix_bytes) / max(loop.row_bytes, 1))
        if rows < size and 2 * rows < shard:
            size, reason = rows, "a loop is as long for all rows; its state fits the fastest cache"
    if size >= shard:
        return ChunkChoice(shard, "the whole shard fits the cache, and all rows take the same time")
    # Shrink the chunks if the last one would add more than a few percent of padding.
    chunks = ceil_div(shard, size)
    return ChunkChoice(size if chunks >= 32 else ceil_div(shard, chunks), reason)


def _rows_for_uneven_loop(loop: MainLoop) -> tuple[int, str]:
    """The fewest rows that make a chunk efficient, since it runs as long as its slowest."""
    cheap = loop.work_per_operation < 16
    if not loop.matrix_bytes:
        worth = 48 if _compat.SMALL_LOOPS_ARE_FUSED else 512  # the fixed cost of an operation
        body = "its cheap body needs several rows" if cheap else "its costly body needs few rows"
        return _power_of_two(worth / loop.work_per_operation), body
    # A matrix times one vector is compiled inline. Times several, it is a library call, whose
    # fixed cost a few rows do not repay.
    if cheap:
        return 256, "its small matrix product needs many rows"
    if loop.matrix_bytes <= _LOOP_VALUE_BYTES:
        return 1, "its matrix product is efficient for a single row"
    return _ROWS_FOR_A_MATRIX, "a few rows can share the reading of its large matrix"


def _power_of_two(limit: float) -> int:
    """The largest power of two up to `limit`, and at least 1."""
    return 1 << int(math.log2(max(limit, 1)))
