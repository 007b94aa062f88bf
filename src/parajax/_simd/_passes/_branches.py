"""Turning a choice between costly values back into a branch, which lanes can skip.

`jax.vmap` makes a `cond` compute both sides and select, and samplers are written that way.
"""

import collections

from .._graph import UPDATES, Op, Region, Value
from ._cost import op_cost

_WORTH_A_BRANCH = 200


def recover_branches(region: Region) -> None:
    choices = (op.inputs[0] for op in region.ops if op.name == "select")
    for flag in dict.fromkeys(x for x in choices if not x.shape):
        _branch_on(flag, region)
    for op in region.ops:
        for inner in op.regions:
            recover_branches(inner)
        op.changed()


def _branch_on(flag: Value, region: Region) -> None:
    selects = [op for op in region.ops if op.name == "select" and op.inputs[0] is flag]
    if not selects:
        return
    first = region.ops.index(selects[0])
    later = {x for op in region.ops[first:] for x in op.outputs}
    selects = [
        op
        for op in selects
        if later.isdisjoint(op.inputs) and all(x.shape == op.shape for x in op.inputs[1:])
    ]
    chosen = set(selects)
    # For each value, the sides that need it: 1 and 2 as in `select`, and 0 for anything else.
    sides: dict[Value, set[int]] = collections.defaultdict(set)
    for value in region.results:
        sides[value].add(0)
    own: dict[int, list[Op]] = {0: [], 1: [], 2: []}
    for op in reversed(region.ops):
        if op in chosen:
            for side, value in enumerate(op.inputs):
                sides[value].add(side)
            continue
        needs = set().union(*(sides[x] for x in op.outputs))
        side = needs.pop() if len(needs) == 1 else 0
        own[side].append(op)
        for value in op.uses():
            sides[value].add(side)
    if max(sum(map(_saving, own[side])) for side in (1, 2)) < _WORTH_A_BRANCH:
        return
    regions = [Region([], own[side][::-1], [op.inputs[side] for op in selects]) for side in (2, 1)]
    case = Op("case", [flag], [op.types[0] for op in selects], {}, regions)
    case.outputs = [op.outputs[0] for op in selects]
    for value in case.outputs:
        value.op = case
    kept = set(own[0])
    before, after = region.ops[:first], region.ops[first:]
    region.ops = [op for op in [*before, case, *after] if op in kept or op is case]


def _saving(op: Op) -> float:
    # In a branch, an update happens in place. Under a `select`, the whole array is copied.
    return op_cost(op) + (8 * op.outputs[0].size if op.name in UPDATES else 0)
