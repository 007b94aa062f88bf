"""The expected time of a whole program's parts, as loops over arrays and as maps."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..._jaxprs._guesses import Counts, slowest_of
from .._ir._graph import Op, Region, Value
from .._ir._program import Program
from .._llvm._lines import ONE_ROW, Lanes
from .._llvm._target import Processor
from . import _instructions
from ._estimate import Estimator, array_counts
from ._fitted import NANOSECONDS
from ._widths import Widths

# Maps are chosen for so many threads, whatever a call has, since its bits must not depend on that.
_THREADS = 4
_FORK_SECONDS, _LEAST_SPREAD_SECONDS = 1e-6, 8e-6
_TASK_SECONDS = 1e-7
# For each element that goes into a map or out of it: as it lies, and if its order changes.
_COPY_SECONDS, _TURN_SECONDS = 5e-11, 2e-10


def seconds(prices: str, counts: Counts) -> float:
    own = NANOSECONDS[prices]
    return 1e-9 * sum(own[kind] * count for kind, count in counts.items())


class Time(NamedTuple):
    """Seconds of work: on one thread, and in loops that several can share."""

    serial: float
    spread: float = 0

    @property
    def seconds(self) -> float:
        return self.serial + self.spread / _THREADS


class Timer:
    def __init__(self, processor: Processor, across_rows: Callable[[Program], Program]) -> None:
        self._processor, self._across_rows = processor, across_rows

    def of_ops(self, ops: Sequence[Op], uneven_rows: int = 1) -> Time:
        """The time as loops over arrays. A loop goes on until the last of its `uneven_rows` ends."""
        region = Region([], list(ops))
        own, shared = array_counts(region, self._processor)
        serial, spread = seconds("row", own), seconds("row", shared)
        for op, times in _instructions.runs(region):
            if op.name == "mapped":
                serial, spread = serial + times * op["time"][0], spread + times * op["time"][1]
        return Time(serial * slowest_of(uneven_rows), spread * slowest_of(uneven_rows))

    def of_map(
        self,
        program: Program,
        rows: int,
        arrays: Sequence[tuple[Value, int]],
        engines: Sequence[str],
    ) -> dict[Lanes, Time]:
        """The time with each of the lanes that may suit. Its `arrays` come with their strides."""
        marked = self._across_rows(program)
        widths = Widths(marked, self._processor)
        estimator = Estimator(marked, self._processor, widths)
        choices = [ONE_ROW] * ("row" in engines)
        choices += widths.choices(-(-rows // _THREADS)) if "simd" in engines else []
        found = {}
        for lanes in choices:
            engine, tally = "row" if lanes == ONE_ROW else "simd", estimator.tally(lanes)
            groups = -(-rows // lanes.total)
            own = {kind: count for kind, count in tally.group.items() if kind != "transpose"}
            work = groups * (seconds(engine, own) + seconds(engine, tally.spread))
            work += sum(self._moving(x, stride, rows, lanes) for x, stride in arrays if stride)
            once = _TASK_SECONDS + seconds(engine, tally.once) + seconds(engine, tally.block)
            if work < _LEAST_SPREAD_SECONDS:
                found[lanes] = Time(once + work)
            else:
                busy = _THREADS if tally.spread else min(groups, _THREADS)
                found[lanes] = Time(once + _FORK_SECONDS, work * _THREADS / busy)
        return found

    def _moving(self, array: Value, stride: int, rows: int, lanes: Lanes) -> float:
        in_order = stride == 1 if lanes != ONE_ROW else stride * rows == array.size or stride >= 16
        return array.size * (_COPY_SECONDS if in_order else _TURN_SECONDS)
