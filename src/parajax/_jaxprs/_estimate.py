"""What a traced function costs XLA: its loops, its bytes and its work for each row."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from .._base import _compat
from . import _dependence, _sizes, _trips, _walk, _work
from ._axes import LAPACK
from ._guesses import Counts
from ._sizes import Sizes
from ._walk import Atom, Equation, Jaxpr

_LIVE_ARRAYS = 4  # of its largest, that a loop's body or a function needs at one time


class Setting(NamedTuple):
    """What a group of operations have in common. Sizes are rounded to powers of two."""

    own: bool  # they run for each row, and not once for a chunk
    size: int  # their elements, for one row
    working_bytes: int  # of the arrays among which they work, for one row
    uneven: bool  # they lie in a loop whose length depends on the row
    chance: float  # that a row takes the branches in which they lie, if it chooses for itself


@dataclasses.dataclass(frozen=True)
class Cost:
    """What the traced program says about one row."""

    work: dict[Setting, Counts]
    row_bytes: int  # of the largest value
    total_row_bytes: int  # of all values together
    bounded: bool  # no loop or callback can make a row take longer than its `work` says
    opaque: bool  # it has equations whose work shows only once they are lowered
    uneven: bool  # a good part of the work is in loops whose length depends on the row
    branches: bool  # a single row can skip a good part of it
    matrix_work: int  # of the largest LAPACK call
    matrix_stacks: bool  # one row alone makes a large batched LAPACK call


def read_cost(jaxpr: Jaxpr, sizes: Sizes) -> Cost:
    widest = max((_row_bytes(var, sizes) for var in jaxpr.invars), default=0)
    total, matrix_work, matrix_stacks = 0, 0, False
    for eqn in _walk.all_equations(jaxpr):
        row_bytes = [_row_bytes(var, sizes) for var in eqn.outvars]
        total, widest = total + sum(row_bytes), max([widest, *row_bytes])
        if eqn.primitive.name in LAPACK:
            matrix_work = max(matrix_work, work := _work.matrix_work(eqn, sizes))
            stacked = math.prod(sizes.row_shape(eqn.invars[0])[:-2]) > 1
            matrix_stacks |= stacked and work > _compat.MATRIX_WORK_LIMIT
    meter = _Meter(sizes)
    meter.add(jaxpr, _Place(1, False, 1), is_outermost=True)
    amounts = {x: sum(counts.values()) for x, counts in meter.work.items() if x.own}
    uneven = 10 * sum(n for x, n in amounts.items() if x.uneven) > sum(amounts.values())
    branches = 4 * sum(n * (1 - x.chance) for x, n in amounts.items()) > sum(amounts.values())
    return Cost(
        dict(meter.work),
        widest,
        total,
        meter.bounded and not meter.opaque,
        meter.opaque,
        uneven,
        branches,
        matrix_work,
        matrix_stacks,
    )


def of_row(jaxpr: Jaxpr, mapped: Sequence[bool]) -> Cost:
    """The cost in the trace of one row. What depends on no `mapped` input is done once for all."""
    jaxpr = _compat.expanded(jaxpr)
    own = set(map(id, [*itertools.compress(jaxpr.invars, mapped), *jaxpr.outvars]))
    for eqn, operands, results in _dependence.labelled(jaxpr, mapped):
        own.update(map(id, itertools.compress([*eqn.invars, *eqn.outvars], [*operands, *results])))
        if eqn.primitive.name == "while" and any(results):
            own.update(map(id, itertools.compress(_state_of(eqn), [*results, *results])))
    return read_cost(jaxpr, _sizes.of_one_row(own))


def _state_of(loop: Equation) -> list[Atom]:
    count = len(loop.outvars)
    return [x for inner in _walk.inner_jaxprs(loop) for x in inner.invars[-count:]]


def _row_bytes(atom: Atom, sizes: Sizes) -> int:
    return sizes.bytes(atom) if sizes.of(atom) else 0


def _rounded(size: float) -> int:
    return 1 << round(math.log2(max(size, 1)))


class _Place(NamedTuple):
    """Where a function's or a loop's body lies. The last two are those of `Setting`."""

    times: float
    uneven: bool
    chance: float


@dataclasses.dataclass(eq=False)
class _Node:
    """An equation, once all calls are written out."""

    eqn: Equation
    sources: "list[_Node]"
    users: int = 0
    is_stored: bool = False  # something needs its result in memory


class _Meter:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes, self.bounded, self.opaque = sizes, True, False
        self.work: dict[Setting, Counts] = collections.defaultdict(
            lambda: collections.defaultdict(float)
        )

    def add(self, jaxpr: Jaxpr, place: _Place, *, is_outermost: bool = False) -> None:
        sizes, nodes = self._sizes, list[_Node]()
        results = [x for x in _written_out(jaxpr, [None] * len(jaxpr.invars), nodes) if x]
        for node in results:
            node.users, node.is_stored = 1, True
        for node in reversed(nodes):
            node.users += bool(node.eqn.effects)
            needs_memory = not _work.is_fused(node.eqn) or bool(_walk.inner_jaxprs(node.eqn))
            node.is_stored |= needs_memory
            for source in dict.fromkeys(node.sources) if node.users else ():
                source.users += 1
                source.is_stored |= needs_memory
        nodes = [x for x in nodes if x.users]
        # A job's own results are counted as its outputs.
        stored = {x: self._stored_bytes(x) for x in nodes if not (is_outermost and x in results)}
        working = min(sum(stored.values()), _LIVE_ARRAYS * max(stored.values(), default=0))
        for node in nodes:
            eqn = node.eqn
            own = any(map(sizes.of, (*eqn.invars, *eqn.outvars)))
            size = max(map(sizes.size, self._touched(eqn)), default=1)
            setting = Setting(own, _rounded(size), _rounded(working), *place[1:])
            if eqn.primitive.name in (*_walk.LOOPS, "cond"):
                counts = self._of_control(eqn, place)
            elif _compat.calls_out(eqn):
                self.bounded, counts = False, {"callback": 1, "called row": 1}
            else:
                self.opaque |= _work.is_opaque(eqn) and not _compat.may_raise(eqn)
                counts = _work.work_of(eqn, sizes, is_outermost=is_outermost)
            is_kernel = node.is_stored or (node.users > 1 and bool(counts))
            counts = counts | {"kernel" if is_kernel else "fused": 1, "stored": stored.get(node, 0)}
            if matrix := _work.shared_matrix_bytes(eqn, sizes):
                counts["shared matrix"] = matrix
            for kind, count in counts.items():
                self.work[setting][kind] += place.times * count

    def _touched(self, eqn: Equation) -> Sequence[Atom]:
        arrays = eqn.outvars if _work.is_fused(eqn) else [*eqn.invars, *eqn.outvars]
        return _updates(eqn) or [x for x in arrays if self._sizes.of(x)] or arrays

    def _stored_bytes(self, node: _Node) -> float:
        """What it writes to memory for a row. XLA stores about half of what has several users."""
        arrays = _updates(node.eqn) or node.eqn.outvars
        share = 1 if node.is_stored else (node.users > 1) / 2
        return share * sum(_row_bytes(x, self._sizes) for x in arrays)

    def _of_control(self, eqn: Equation, place: _Place) -> Counts:
        """Add the bodies of a loop or a branch, and give its own work."""
        sizes, bodies = self._sizes, _walk.inner_jaxprs(eqn)
        state = sum(_row_bytes(x, sizes) for x in eqn.outvars) / 4
        if eqn.primitive.name == "cond":
            by_row, share = bool(sizes.of(eqn.invars[0])), 1 / len(bodies)
            inner = (
                place._replace(chance=place.chance * share)
                if by_row
                else place._replace(times=place.times * share)
            )
            for body in bodies:
                self.add(body, inner)
            return {"masked": state * by_row, "trip": 1}
        steps, is_known = _trips.steps_of(eqn, sizes)
        uneven = not is_known and _trips.is_uneven(eqn, sizes)
        self.bounded &= is_known
        for body in bodies:
            self.add(body, _Place(place.times * steps, place.uneven or uneven, place.chance))
        if eqn.primitive.name == "while":
            return {"masked": steps * state * uneven, "trip": steps}
        consts, carried = _walk.scan_counts(eqn)
        sliced = [*eqn.invars[consts + carried :], *eqn.outvars[carried:]]
        return {
            "move": sum(_row_bytes(x, sizes) for x in sliced) / 2,
            "trip": steps * (1 + len(sliced)),
        }


def _updates(eqn: Equation) -> Sequence[Atom]:
    """What an equation writes into an array in place."""
    if eqn.primitive.name == "dynamic_update_slice":
        return [eqn.invars[1]]
    return [eqn.invars[2]] if eqn.primitive.name.startswith("scatter") else []


def _written_out(
    jaxpr: Jaxpr, inputs: Sequence[_Node | None], nodes: list[_Node]
) -> list[_Node | None]:
    """Add a node for each equation, and give those of the results."""
    makers = dict(zip(map(id, jaxpr.invars), inputs, strict=True))
    for eqn in jaxpr.eqns:
        operands = [makers.get(id(x)) for x in eqn.invars]
        is_call = not eqn.primitive.name.startswith("scatter") and not _compat.calls_out(eqn)
        if is_call and (callee := _called(eqn)) is not None:
            results = _written_out(callee, operands[len(operands) - len(callee.invars) :], nodes)
            for node in operands[: len(operands) - len(callee.invars)]:  # which it may use too
                if node:
                    node.users, node.is_stored = 1, True
        else:
            nodes.append(_Node(eqn, [x for x in operands if x]))
            results = [nodes[-1]] * len(eqn.outvars)
        makers.update(zip(map(id, eqn.outvars), results, strict=False))
    return [makers.get(id(x)) for x in jaxpr.outvars]


def _called(eqn: Equation) -> Jaxpr | None:
    """What an equation runs in its own place. A linear solve runs its function `solve`."""
    if eqn.primitive.name == "custom_linear_solve":
        return _compat.open_jaxpr(eqn.params["jaxprs"].solve)
    return _walk.called_jaxpr(eqn)
