"""The expected time of a whole program's parts, as loops over arrays and as maps."""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..._jaxprs._guesses import Counts, cache_level, slowest_of
from .._ir._graph import Op, Region, Value
from .._ir._operations import ELEMENTWISE, REDUCTIONS, UPDATES
from .._ir._program import Program
from .._ir._tally import LEAST_SPREAD
from .._llvm._lines import ONE_ROW, Lanes
from .._llvm._target import Processor
from . import _instructions
from ._estimate import Estimator, array_counts
from ._fitted import NANOSECONDS
from ._widths import Widths

# Maps are chosen for so many threads, whatever a call has, since its bits must not depend on that.
_THREADS, _GAIN = 4, 2.5
_FORK_SECONDS, _LEAST_SPREAD_SECONDS = 1.5e-6, 8e-6
_TASK_SECONDS = 1e-7
# For each element that goes into a map or out of it: as it lies, if its order changes, and if
# the next one lies far away.
_COPY_SECONDS, _TURN_SECONDS, _JUMP_SECONDS = 7e-11, 2e-10, 4e-10
# For an array that is written and read, by where so many like it lie. Memory comes in new pages.
_BYTE_SECONDS: dict[str | None, float] = {"third cache": 2e-11, "memory": 2.5e-10}
_LIVE = 3
_STREAMS, _LINE = 32, 16  # that a core can follow, and the elements that are worth a jump
_PARTLY_READ = "gather", "dynamic_slice", *UPDATES
_FUSED = (*ELEMENTWISE, *_instructions.FREE, *REDUCTIONS, "concatenate", "pad", "mapped")


def seconds(prices: str, counts: Counts) -> float:
    own = NANOSECONDS[prices]
    return 1e-9 * sum(own[kind] * count for kind, count in counts.items())


def _traffic(region: Region, lanes: int = 1) -> float:
    """The time to write the arrays that no loop is likely to fuse, and to read them again."""
    steps = list(_instructions.runs(region))
    made = {
        x: times for op, times in steps if op.name not in _instructions.FREE for x in op.outputs
    }
    stored = {
        x
        for op in region.walk()
        if op.name == "while"
        for x in op.regions[1].results
        if x.replaces is None
    }
    for op, _ in steps:
        if op.name not in _FUSED:
            stored.update(
                x for x in op.inputs if x.size <= op.outputs[0].size or op.name not in _PARTLY_READ
            )
            stored.update(() if op.name in _PARTLY_READ else op.outputs)
    uses = collections.Counter(
        x for op, _ in steps if op.name not in ELEMENTWISE for x in set(op.inputs)
    )
    stored.update(x for x, count in uses.items() if count > 1)
    sizes = [
        (lanes * x.size * x.dtype.itemsize, made[x])
        for x in stored
        if x in made and (x.varying or lanes == 1)
    ]
    # The estimate for several lanes has what they spill to the caches.
    prices = {level: x for level, x in _BYTE_SECONDS.items() if lanes == 1 or level == "memory"}
    return sum(times * size * prices.get(cache_level(_LIVE * size), 0) for size, times in sizes)


class Time(NamedTuple):
    """Seconds of work: on one thread, and in loops that several can share."""

    serial: float
    spread: float = 0

    @property
    def seconds(self) -> float:
        return self.serial + self.spread / _GAIN

    @property
    def instructions(self) -> float:
        """About how many it is that take so long."""
        return (self.spread or self.serial) * LEAST_SPREAD / _LEAST_SPREAD_SECONDS


class Timer:
    def __init__(self, processor: Processor, across_rows: Callable[[Program], Program]) -> None:
        self._processor, self._across_rows = processor, across_rows

    def of_ops(self, ops: Sequence[Op], uneven_rows: int = 1) -> Time:
        """The time as loops over arrays. A loop lasts until the last of its `uneven_rows` ends."""
        region = Region([], list(ops))
        own, shared = array_counts(region, self._processor)
        serial, spread = seconds("row", own), seconds("row", shared)
        spread += _traffic(region)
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
        widths = Widths(marked, self._processor, in_place=all(n <= 1 for _, n in arrays))
        estimator = Estimator(marked, self._processor, widths)
        choices = [ONE_ROW] * ("row" in engines)
        choices += widths.choices(-(-rows // _THREADS)) if "simd" in engines else []
        found = {}
        for lanes in choices:
            engine, tally = "row" if lanes == ONE_ROW else "simd", estimator.tally(lanes)
            groups = -(-rows // lanes.total)
            own = {kind: count for kind, count in tally.group.items() if kind != "transpose"}
            work = groups * (seconds(engine, own) + seconds(engine, tally.spread))
            work += groups * _traffic(marked.graph, lanes.total)
            work += _moving(arrays, rows, lanes)
            once = _TASK_SECONDS + seconds(engine, tally.once) + seconds(engine, tally.block)
            if work < _LEAST_SPREAD_SECONDS:
                found[lanes] = Time(once + work)
            else:
                busy = _THREADS if tally.spread else min(groups, _THREADS)
                found[lanes] = Time(once + _FORK_SECONDS, work * max(_GAIN / busy, 1))
        return found

    def least_of_map(self, rows: int, arrays: Sequence[tuple[Value, int]]) -> float:
        """What a map takes whatever its rows compute."""
        moving = min(_moving(arrays, rows, lanes) for lanes in (ONE_ROW, Lanes(2, 1)))
        return _TASK_SECONDS + moving / _GAIN


def _moving(arrays: Sequence[tuple[Value, int]], rows: int, lanes: Lanes) -> float:
    """The time to pass arrays in memory, and to bring each row to where it is computed."""

    streams = sum(x.size // (rows * stride) for x, stride in arrays if stride)

    def of_array(array: Value, stride: int) -> float:
        size, is_first = array.size * array.dtype.itemsize, stride * rows == array.size
        # Lanes that take a little of each of many lines get no help from prefetching.
        if lanes == ONE_ROW:
            each = _COPY_SECONDS if is_first or stride >= _LINE else _JUMP_SECONDS
        elif stride == 1:
            each = _COPY_SECONDS if streams <= _STREAMS else _JUMP_SECONDS
        else:
            each = _TURN_SECONDS
        own = array.size * each
        return own + size * _BYTE_SECONDS.get(cache_level(_LIVE * size), 0) / 2

    return sum(of_array(x, stride) for x, stride in arrays if stride)
