"""The operations of a region that share an axis of rows, in groups that could each be one map."""

import collections
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._cost._instructions import update_of
from .._ir import _axes
from .._ir._graph import Op, Region, Value
from .._ir._operations import CONTROL
from ._control import Kind, Nest, Rows, Step, used_values

_NARROW_ROW = 16  # elements, of which reading a part saves nothing
_LEAST_JOINED = 4  # rows along each of several axes


class Group(NamedTuple):
    """Operations between which no other has to run."""

    rows: int
    members: dict[Op, Rows]  # in their order


class Grouper:
    """Finds the groups of one region."""

    def __init__(self, region: Region) -> None:
        self._region, self._used = region, used_values(region)
        self._own, self._nests = set(region.ops), dict[Op, Nest]()
        self._users: dict[Value, list[Op]] = collections.defaultdict(list)
        for op in region.ops:
            for value in dict.fromkeys(op.uses):
                self._users[value].append(op)

    def around(self, seed: Op, value: Value, stride: int, rows: int) -> dict[Op, Rows]:
        """All that can be reached from an operation, one of whose values has this stride.

        Large values come first, so that the rows of `x[:, None] - x` take only one of its uses.
        """
        found: dict[Op, Rows] = {}
        clock, tried = itertools.count(), set[tuple[Op, int]]()
        left = [(0, next(clock), seed, value, stride)]
        while left:
            *_, op, value, stride = heapq.heappop(left)
            if op in found or (op, stride) in tried:
                continue
            if (own := self._rows(op, value, stride, rows)) is None:
                tried.update([(op, stride)] * (op.name in CONTROL))
                continue
            found[op] = own
            for value, stride in (*own.needs, *zip(op.outputs, own.outputs, strict=True)):
                for other in (value.op, *self._users[value]) if stride else ():
                    if other in self._own and other not in found:
                        heapq.heappush(left, (-value.size, next(clock), other, value, stride))
        return found

    def _rows(self, op: Op, value: Value, stride: int, rows: int) -> Rows | None:
        if op.name in CONTROL:
            if op not in self._nests:
                self._nests[op] = Nest(op, self._used)
            return self._nests[op].rows(value, stride, rows)
        return rows_of(op, value, stride, rows)

    def groups(self, found: dict[Op, Rows], rows: int) -> list[Group]:
        """The groups of those operations.

        A solver's summary of the batch may be each row's own only if all that uses it agrees. Or
        else it is computed between two maps, or what would make it is no part of one.
        """
        summaries = {op for op, own in found.items() if Kind.OWN in own.kinds.values()}
        escaping = {
            op
            for op in summaries
            if any(x in found[op].kinds for x in op.outputs if x in self._used)
        }
        for left_out in (set(), {op for op in summaries if op.name == "reduce"}, escaping):
            kept = {op: own for op, own in found.items() if op not in left_out}
            if (stages := self._stages(kept, rows)) is not None:
                return [Group(rows, members) for members in stages]
        return []

    def _stages(self, found: dict[Op, Rows], rows: int) -> list[dict[Op, Rows]] | None:
        """Each member in the first group that comes after all that it needs whole."""
        stages: dict[int, dict[Op, Rows]] = collections.defaultdict(dict)
        made: dict[Value, tuple[int, int | None]] = {}  # a stage, and a stride if that can use it
        summaries: dict[Value, int] = {}
        for op in self._region.ops:
            own = found.get(op)
            if own is not None and _takes_a_part(op, own, made, rows):
                own = None
            if is_bound := not summaries.keys().isdisjoint(op.uses):
                if op.calls_back or op.name == "mapped":
                    return None
                own = own or Rows({}, [(x, 0) for x in op.uses], (0,) * len(op.outputs), {})
                shared = (x for x, n in zip(op.outputs, own.outputs, strict=True) if not n)
                own = own._replace(kinds=dict.fromkeys(shared, Kind.OWN) | own.kinds)
            needs: Sequence[tuple[Value, int]] = own.needs if own else [(x, -1) for x in op.uses]
            stage = max(
                (made[x][0] + (made[x][1] not in (None, n)) for x, n in needs if x in made),
                default=0,
            )
            if own is None:
                made.update(dict.fromkeys(op.outputs, (stage, None)))
                continue
            if is_bound and any(summaries.get(x, stage) != stage for x in op.uses):
                return None
            stages[stage][op] = own
            for value, stride in zip(op.outputs, own.outputs, strict=True):
                made[value] = stage, -2 if own.kinds.get(value) is Kind.SUM else stride
                summaries.update({value: stage} if own.kinds.get(value) is Kind.OWN else {})
        if not summaries.keys().isdisjoint(self._region.results):
            return None
        return [stages[x] for x in sorted(stages)]


def rows_of(op: Op, value: Value, stride: int, rows: int) -> Rows | None:
    """How an operation that is no loop and no branch runs, if `value` has this stride."""
    places = [i for i, x in enumerate((*op.inputs, *op.outputs)) if x is value]
    for place in places if not op.captures and not op.can_fail else ():
        strides, kinds = _axes.split(op, place, stride, rows), {}
        if strides is None and "of_solver" in op.attributes:
            strides, kinds = (
                _axes.fold_over_rows(op, place, stride, rows),
                {op.outputs[0]: Kind.OWN},
            )
        if strides is not None:
            needs = list(zip(op.inputs, strides, strict=False))
            return Rows({Step(op): strides}, needs, strides[len(op.inputs) :], kinds)
    return None


def _takes_a_part(op: Op, own: Rows, made: dict[Value, tuple[int, int | None]], rows: int) -> bool:
    """Whether it reads or changes a little of an array, all of which a map would have to copy."""
    if op.name not in ("slice", "dynamic_slice", "dynamic_update_slice"):
        return False
    whole, part = (
        op.inputs[0],
        update_of(op) if op.name == "dynamic_update_slice" else op.outputs[0],
    )
    is_from_outside = made.get(whole, (0, None))[1] != own.needs[0][1]
    return is_from_outside and whole.size >= max(2 * part.size, _NARROW_ROW * rows)


def seeds(op: Op) -> Iterator[tuple[Value, int, int]]:
    """An operation's axes, or neighbouring ones, that could hold rows.

    Each comes as a value, a stride in that, and the number of rows.
    """
    values = [*op.outputs, *op.captures] if op.name in CONTROL else op.outputs[:1]
    for value in sorted((x for x in values if x.size), key=lambda x: -x.size):
        for start, stop in itertools.combinations(range(len(value.shape) + 1), 2):
            sizes = value.shape[start:stop]
            if stop - start == 1 or min(sizes) >= _LEAST_JOINED:
                yield value, math.prod(value.shape[stop:]), math.prod(sizes)
