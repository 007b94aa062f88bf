"""Plain arithmetic: how many rows go to each device, and how many it computes at once."""

import dataclasses
import math
from typing import ClassVar, NamedTuple

from .._base._messages import counted, format_bytes

# A few values of this size fit a level-1 cache.
_LOOP_VALUE_BYTES = 1 << 14
# A row with a value of this size repays the fixed cost of an operation alone. Given several, XLA
# hands parts of each operation to other threads, for which the busy cores have no time.
_WIDE_ROW_BYTES = 1 << 16


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a call would run. `f.plan(*args, **kwargs)` returns one.

    Attributes:
        devices: The number of devices that compute.
        rows_per_device: The most rows that a device computes, padding included.
        chunk_size: The rows that a device computes at once.
        padding: The copies of the last row that fill up the last chunks.
        reason: Why the chunk has this size.
    """

    devices: int
    rows_per_device: int
    chunk_size: int
    padding: int
    reason: str

    def __str__(self) -> str:
        return (
            f"devices:         {self.devices}\n"
            f"rows per device: {self.rows_per_device:,}\n"
            f"chunk size:      {self.chunk_size:,}\n"
            f"padding:         {counted(self.padding, 'row')}\n"
            f"reason:          {self.reason}"
        )


class Loop(NamedTuple):
    """The loop that matters most in a program."""

    uneven: bool  # its length depends on the row
    work_per_operation: float  # for one row, in additions
    row_bytes: int  # of the largest value that its body makes
    matrix_bytes: int  # of the largest shared matrix by which it multiplies the rows


@dataclasses.dataclass(frozen=True)
class Facts:
    """What the traced program says about one row."""

    # Batched LAPACK calls with less work (matrices x side^3) than this stay on their own thread.
    # The least that was seen to leave it is 7 times as much: `eigh` of four 24 x 24 matrices.
    MATRIX_WORK_LIMIT: ClassVar[int] = 1 << 13

    row_bytes: int = 0  # of the largest value
    total_row_bytes: int = 0  # of all values together
    shared_bytes: int = 0  # of the largest matrix that each chunk reads or updates whole
    row_work: float = 0.0  # in additions
    loop: Loop | None = None
    matrix_work: int = 0  # of the largest LAPACK call
    matrix_stacks: bool = False  # one row alone makes a large batched LAPACK call

    @property
    def uneven(self) -> bool:
        return self.loop is not None and self.loop.uneven


class Machine(NamedTuple):
    """What the rule for a CPU needs to know about it."""

    cache_bytes: int
    fuses_small_loops: bool


class Choice(NamedTuple):
    chunk_size: int
    reason: str


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def kept_rows(rows: int, devices: int, strategy: str) -> int:
    """The rows that are computed, under a remainder strategy."""
    remainder = rows % devices if rows > devices else 0
    if remainder and strategy == "strict":
        raise ValueError(
            f'remainder_strategy="strict" needs a batch that divides evenly, but {rows} rows over '
            f'{devices} devices leave {remainder}. Use "pad", or a multiple of {devices} rows.'
        )
    return rows - remainder if strategy == "drop" else rows


def make_plan(rows: int, devices: int, choice: Choice) -> Plan:
    per_device = ceil_div(rows, devices * choice.chunk_size) * choice.chunk_size
    return Plan(devices, per_device, choice.chunk_size, devices * per_device - rows, choice.reason)


def choose_for_cpu(facts: Facts, shard: int, machine: Machine) -> Choice:
    """The automatic chunk size on a CPU. docs/chunks.md explains the rule."""
    size = _power_of_two(max(machine.cache_bytes, facts.shared_bytes) / max(facts.row_bytes, 1))
    reason = "a chunk fits the cache"
    if facts.row_bytes >= max(_WIDE_ROW_BYTES, facts.shared_bytes):
        size, reason = 1, "one row keeps a core busy"
    reason = f"a row's largest value takes {format_bytes(facts.row_bytes)}; {reason}"
    loop = facts.loop
    if loop is not None and loop.uneven:
        rows, body = _rows_for_uneven_loop(loop, machine)
        # With several chunks each, the devices get equal shares of a sorted sweep.
        size = min(size, rows, _power_of_two(shard / 4))
        return Choice(size, f"a loop runs longer for some rows than for others, and {body}")
    if loop is not None:
        rows = _power_of_two(max(_LOOP_VALUE_BYTES, loop.matrix_bytes) / max(loop.row_bytes, 1))
        if rows < size and 2 * rows < shard:
            size, reason = rows, "a loop is as long for all rows; its state fits the fastest cache"
    if size >= shard:
        return Choice(shard, "the whole shard fits the cache, and all rows take the same time")
    return Choice(_even_out(size, shard), reason)


def _rows_for_uneven_loop(loop: Loop, machine: Machine) -> tuple[int, str]:
    """A chunk runs as long as its slowest row, so take no more rows than make it efficient."""
    cheap = loop.work_per_operation < 16
    if not loop.matrix_bytes:
        worth = 48 if machine.fuses_small_loops else 512  # the fixed cost of an operation
        body = "its cheap body needs several rows" if cheap else "its costly body needs few rows"
        return _power_of_two(worth / loop.work_per_operation), body
    # A matrix times one vector is compiled inline. Times several, it is a library call, whose
    # fixed cost a few rows do not repay.
    if cheap:
        return 256, "its small matrix product needs many rows"
    if loop.matrix_bytes <= _LOOP_VALUE_BYTES:
        return 1, "its matrix product is efficient for a single row"
    return 32, "a few rows can share the reading of its large matrix"


def _power_of_two(limit: float) -> int:
    """The largest power of two up to `limit`, and at least 1."""
    return 1 << int(math.log2(max(limit, 1)))


def _even_out(size: int, shard: int) -> int:
    """Shrink the chunks if the last one would add more than a few percent of padding."""
    chunks = ceil_div(shard, size)
    return size if chunks >= 32 else ceil_div(shard, chunks)
