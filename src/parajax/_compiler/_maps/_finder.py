"""Replacing parts of a program by maps, wherever those are expected to be faster."""

import collections
import dataclasses
import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .. import _passes
from .._cost._instructions import steps_of
from .._cost._programs import Time, Timer
from .._ir._graph import Op, Region, Value
from .._ir._operations import CONTROL
from .._ir._program import Program
from .._llvm._lines import ONE_ROW, Lanes
from .._passes._sums import sum_early
from . import _outlining
from ._groups import Grouper, seeds
from ._outlining import Candidate

# A map must be so many times as fast, which is about the error of the estimates.
MARGIN = 1.2
# What takes less of the program's time, or fewer seconds, is not worth the search.
LEAST_SHARE, LEAST_SECONDS = 0.01, 5e-6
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
        for op in sorted(region.ops, key=lambda op: -costs[op]):
            if searches >= _MOST_SEARCHES or op not in costs:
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
            yield [_outlining.of_group(x, region) for x in grouper.groups(near, rows)]

    def _choice(self, candidate: Candidate) -> _Choice | None:
        program, timer = _optimized(candidate.program), self._timer
        plain = timer.of_ops(candidate.replaced, candidate.rows if candidate.is_uneven else 1)
        arrays = zip((*candidate.inputs, *candidate.outputs), candidate.strides, strict=True)
        ways = timer.of_map(program, candidate.rows, list(arrays), self._engines)
        lanes, time = min(ways.items(), key=lambda x: x[1].seconds)
        # A sum over the rows would otherwise keep all of its terms.
        is_needed = len(candidate.replaced) > 1 and bool(candidate.before)
        if time.seconds * MARGIN >= plain.seconds and not is_needed:
            return None
        return _Choice(candidate, program, lanes, time, plain.seconds - time.seconds)

    def _finished(self, choice: _Choice, times: float) -> _Choice:
        """A map of one row at a time may have further maps in it."""
        program = choice.candidate.program
        if choice.lanes != ONE_ROW:
            return choice
        graph = self.with_maps(program.graph, times * choice.candidate.rows)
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
            "can_fail": any(op.can_fail for op in program.graph.ops),
        }
        types = [x.type for x in candidate.outputs]
        op = Op("mapped", candidate.inputs, types, attributes, outputs=candidate.outputs)
        new = [*candidate.before, op, *(x.but(outputs=[y]) for x, y in candidate.after)]
        ranks.update(dict.fromkeys(new, max(ranks[x] for x in candidate.replaced)))
        gone.update(candidate.replaced)
    return region.with_ops(_in_order([op for op in ranks if op not in gone], ranks))


def _in_order(ops: Sequence[Op], ranks: dict[Op, float]) -> Iterator[Op]:
    """By their ranks, as far as each can wait for what it needs. Callbacks keep their order."""
    makers = {value: step for step, op in enumerate(ops) for value in op.outputs}
    needs = [{makers[x] for x in op.uses if x in makers} for op in ops]
    callbacks = [step for step, op in enumerate(ops) if op.calls_back]
    for earlier, later in zip(callbacks, callbacks[1:], strict=False):
        needs[later].add(earlier)
    users = collections.defaultdict(list)
    for step, own in enumerate(needs):
        for other in own:
            users[other].append(step)
    ready = sorted((ranks[op], step) for step, op in enumerate(ops) if not needs[step])
    while ready:
        step = heapq.heappop(ready)[1]
        yield ops[step]
        for user in users[step]:
            needs[user].remove(step)
            if not needs[user]:
                heapq.heappush(ready, (ranks[ops[user]], user))
