"""Spreading a large loop over the threads, each of which takes some blocks of its steps."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._ir._tally import LEAST_SPREAD, MOST_BLOCKS, TASK_WORK
from . import _tasks
from ._builder import Builder
from ._lines import ONE_ROW, Lanes
from ._outlining import LEAST_OUTLINED, outlined
from ._values import Expr

# With several for each thread, a fast core can take work from a slow one.
_TASKS_PER_THREAD = 4
_ENOUGH_STEPS = 64  # of an outer loop, for which it is preferred to a longer one within it
_MOST_PARTIAL_RESULTS = 256
_WHOLE_REGISTERS = 64  # elements


class Share(NamedTuple):
    """A task's part of a loop: the one with this `number` among so many equal `tasks`."""

    number: Expr
    tasks: Expr

    def ends(self, steps: int) -> tuple[Expr, Expr]:
        ends = ((self.number + k).view("u") * steps / self.tasks.view("u") for k in range(2))
        start, stop = (x.view("i") for x in ends)
        return start, stop


class Blocks(NamedTuple):
    """The blocks of a long fold, of which each has so many indices of one axis, but the last.

    They follow from the array alone, and so the fold's bits do not depend on the threads.
    """

    axis: int
    length: int
    size: int  # of the axis

    @classmethod
    def of(
        cls, builder: Builder, shape: Sequence[int], work: float, results: float
    ) -> "Blocks | None":
        """The blocks of folds over `shape`, unless threads can as well share so many `results`."""
        wanted = min(int(work // TASK_WORK), _MOST_PARTIAL_RESULTS)
        if not (shape and may_spread(builder, work)) or 2 * results > min(wanted, _ENOUGH_STEPS):
            return None
        size = shape[axis := _chosen(shape)]
        unit = _WHOLE_REGISTERS if axis == len(shape) - 1 else 1
        least = -(-size // (wanted * unit)) * unit
        length = next((n for n in range(least, 2 * least, unit) if size % n == 0), least)
        return cls(axis, length, size) if size >= 2 * max(results, 1) * length else None

    @property
    def total(self) -> int:
        return -(-self.size // self.length)

    @property
    def runs(self) -> list[tuple[int, int, int]]:
        """Equal blocks in a row: the first one's number, how many they are, and their length."""
        whole, rest = divmod(self.size, self.length)
        return [(0, whole, self.length), *[(whole, 1, rest)] * bool(rest)]


def _chosen(loops: Sequence[int]) -> int:
    return next(i for i, n in enumerate(loops) if n >= min(max(loops), _ENOUGH_STEPS))


def may_spread(builder: Builder, work: float) -> bool:
    """Whether a loop of so many instructions is spread, if it is written now."""
    return work >= LEAST_SPREAD and builder.lanes == ONE_ROW and builder.scope.function.may_fork


@contextlib.contextmanager
def shared_out(builder: Builder, work: float, steps: int, lanes: Lanes) -> Iterator[Share]:
    """Write the body as a task, of which there are as many as repay that."""
    threads, most = _tasks.threads(builder), max(min(int(work // TASK_WORK), steps, MOST_BLOCKS), 1)
    count = threads.eq(1).select(threads, (threads * _TASKS_PER_THREAD).min(most))
    count = (count > threads).select(count / threads * threads, count)
    with _tasks.parallel_for(builder, count, lanes) as number:
        yield Share(number, count)


@contextlib.contextmanager
def spread(builder: Builder, work: float, loops: Sequence[int]) -> Iterator[list[Share | None]]:
    """Write nested `loops`, of which the one that gets a share takes only those steps.

    No step may depend on another. Together they have so many instructions of `work`.
    """
    shares: list[Share | None] = [None] * len(loops)
    if not may_spread(builder, work) or max(loops, default=0) < 2:
        is_long = work >= LEAST_OUTLINED and max(loops, default=0) > 1 and builder.lanes_are_rows
        with outlined(builder) if is_long else contextlib.nullcontext():
            yield shares
        return
    chosen = _chosen(loops)
    with shared_out(builder, work, loops[chosen], ONE_ROW) as shares[chosen]:
        builder.scope.role, builder.scope.function.may_fork = "spread", False
        yield shares
