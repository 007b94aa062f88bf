"""Replacing parts of a program by maps, wherever those are expected to be faster."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .. import _passes
from .._cost._instructions import steps_of
from .._cost._programs import Time, Timer
from .._ir._graph import Op, Region, Value
from .._ir._operations import CONTROL
from .._ir._ordering import in_order
from .._ir._program import Program
from .._llvm._lines import ONE_ROW, Lanes
from .._passes._sums import sum_early
from . import _outlining
from ._groups import Grouper, seeds
from ._outlining import Candidate

# A map must be so many times as fast, which is about the error of the estimates, and gain so
# many seconds. Short loops are yet to be unrolled, so small arrays take less time than it seems.
MARGIN, LEAST_GAIN = 1.25, 1e-6
# What takes less of the program's time, or fewer seconds, is not worth the search.
LEAST_SHARE, LEAST_SECONDS = 0.03, 5e-6
_MOST_SEARCHES = 24  # in one region, each of which takes time in proportion to it


class _Choice(NamedTuple):
    candidate: Candidate
    program: Program  # after the passes
    lanes: Lanes
    time: Time
    gain: float  # in seconds


class Finder:
    """Finds the maps of one program. They have the lanes of one of the `engines`."""

    def __init__(self, timer: Timer, engines: Sequence[str], graph: Region) -> None:
        self._timer, self._engines = timer, engines
        self._least = max(LEAST_SHARE * timer.of_ops(graph.ops).seconds, LEAST_SECONDS)

    def with_maps(self, region: Region, times: float = 1) -> Region:
        """A region that runs so many `times`, with an operation `mapped` for each map.

        Outer maps come first, and the costliest operations have the first say.
        """
        costs = {op: self._timer.of_ops([op]).seconds for op in region.ops}
        if times * sum(costs.values()) < self._least:
            return region
        grouper, tried, searches = Grouper(region), set[tuple[Value, int, int]](), 0
        ranked = sorted(reversed(region.ops), key=costs.__getitem__)
        with_cheaper = zip(ranked, itertools.accumulate(costs[op] for op in ranked), strict=True)
        for op, seconds in reversed(list(with_cheaper)):
            if searches >= _MOST_SEARCHES or op not in costs or times * seconds < self._least:
                continue
            options = []
            for candidates in self._candidates(op, region, grouper, tried):
                searches += 1
                large = (x for x in candidates if self._matters(x, costs, times))
                options.append([y for x in large if (y := self._choice(x)) is not None])
            best = max(options, key=lambda x: sum(y.gain for y in x), default=[])
            if best:
                region = _replaced(region, [self._finished(x, times) for x in best])
                grouper = Grouper(region)
                costs = {x: costs[x] for x in region.ops if x in costs}
        return region.with_ops(self._within(op, times) for op in region.ops)

    def _matters(self, candidate: Candidate, costs: dict[Op, float], times: float) -> bool:
        work = times * sum(costs.get(op, 0) for op in candidate.replaced)
        return bool(candidate.outputs) and work >= self._least

    def _within(self, op: Op, times: float) -> Op:
        if op.name not in CONTROL:
            return op
        inner = times * (steps_of(op) if op.name == "while" else 1)
        return op.within(lambda region: self.with_maps(region, inner))

    def _candidates(
        self, op: Op, region: Region, grouper: Grouper, tried: set[tuple[Value, int, int]]
    ) -> Iterator[list[Candidate]]:
        """For each way to divide an operation that is new, the maps that it would lead to."""
        if op.name == "while" and (found := _outlining.of_loop(op, region)) is not None:
            yield [found]
        for value, stride, rows in seeds(op):
            if (value, stride, rows) in tried or not (
                near := grouper.around(op, value, stride, rows)
            ):
                continue
            for other, own in near.items():
                tried.update((x, n, rows) for x, n in zip(other.outputs, own.outputs, strict=True))
                tried.update((x, n, rows) for x, n in own.needs if other.name in CONTROL)
            yield _outlining.of_groups(grouper.groups(near, rows), region)

    def _choice(self, candidate: Candidate) -> _Choice | None:
        timer = self._timer
        plain = timer.of_ops(candidate.replaced, candidate.rows if candidate.is_uneven else 1)
        arrays = list(zip((*candidate.inputs, *candidate.outputs), candidate.strides, strict=True))
        # A loop would keep all terms of its sums.
        is_needed = bool(candidate.before) and not all(candidate.program.mapped_outputs)
        most = math.inf if is_needed else plain.seconds / MARGIN - LEAST_GAIN
        if timer.least_of_map(candidate.rows, arrays) >= most:
            return None
        program = _optimized(candidate.program)
        ways = timer.of_map(program, candidate.rows, arrays, self._engines)
        lanes, time = min(ways.items(), key=lambda x: x[1].seconds)
        if time.seconds >= most:
            return None
        return _Choice(candidate, program, lanes, time, plain.seconds - time.seconds)

    def _finished(self, choice: _Choice, times: float) -> _Choice:
        """A map of one row at a time may have further maps in it."""
        program = choice.candidate.program
        if choice.lanes != ONE_ROW:
            return choice
        graph = _passes.run(program.graph, _passes.BEFORE_FINDING)
        graph = self.with_maps(graph, times * choice.candidate.rows)
        if not any(op.name == "mapped" for op in graph.walk()):
            return choice
        return choice._replace(program=_optimized(dataclasses.replace(program, graph=graph)))


def _optimized(program: Program) -> Program:
    graph = sum_early(program.graph, program.mapped_inputs, program.mapped_outputs)
    return dataclasses.replace(program, graph=_passes.run(graph, _passes.OPTIMIZING))


def _replaced(region: Region, choices: Sequence[_Choice]) -> Region:
    """The region with each map in the place of the last operation that it replaces."""
    ranks, gone = {op: float(i) for i, op in enumerate(region.ops)}, set[Op]()
    for candidate, program, lanes, time, _ in choices:
        attributes = {
            "program": program,
            "rows": candidate.rows,
            "strides": candidate.strides,
            "lanes": lanes,
            "time": time,
        }
        types = [x.type for x in candidate.outputs]
        op = Op("mapped", candidate.inputs, types, attributes, outputs=candidate.outputs)
        new = [*candidate.before, op, *(x.but(outputs=[y]) for x, y in candidate.after)]
        ranks.update(dict.fromkeys(new, max(ranks[x] for x in candidate.replaced)))
        gone.update(candidate.replaced)
    return region.with_ops(in_order({op: x for op, x in ranks.items() if op not in gone}))
