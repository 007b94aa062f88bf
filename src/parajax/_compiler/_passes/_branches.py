"""Turning a choice between costly values back into a branch, which lanes can skip.

`jax.vmap` makes a `cond` compute both sides and select, and samplers are written that way. One walk
backwards finds, for each operation, the innermost side of a choice that holds all of its users.
"""

import dataclasses

from .._cost._instructions import op_cost
from .._ir._graph import Op, Region, Value
from .._ir._operations import UPDATES

_WORTH_A_BRANCH = 200
_DEEPEST = 8  # branches within branches


@dataclasses.dataclass(eq=False)
class _Side:
    """One side of a choice, or the whole region."""

    choice: "_Choice | None" = None
    depth: int = 0
    saving: float = 0  # if it is skipped

    @property
    def outer(self) -> "_Side":
        assert self.choice is not None
        return self.choice.place

    def around(self, other: "_Side") -> "_Side":
        """The innermost side that holds both."""
        one = self
        while one is not other:
            one, other = (one.outer, other) if one.depth > other.depth else (one, other.outer)
        return one


class _Choice:
    """Selects on one flag that could be one branch, at the place of the first."""

    def __init__(self, place: _Side) -> None:
        self.place, self.selects = place, list[Op]()
        self.yes, self.no = (_Side(self, place.depth + 1) for _ in range(2))

    @property
    def pays(self) -> bool:
        return max(self.yes.saving, self.no.saving) >= _WORTH_A_BRANCH


def recover_branches(region: Region) -> Region:
    region = region.with_ops(op.within(recover_branches) for op in region.ops)
    whole = _Side()
    places, choices = _assign(region, whole)
    members: dict[_Side, list[Op]] = {}
    for op in region.ops:
        side, choice = places[op], choices.get(op)
        while side.choice is not None and not side.choice.pays:
            side = side.outer
        if choice is not None and choice.pays:
            if op is not choice.selects[0]:
                continue
            regions = [
                Region([], members.pop(own, []), [x.inputs[i] for x in choice.selects])
                for own, i in ((choice.no, 2), (choice.yes, 1))
            ]
            outputs = [x.outputs[0] for x in choice.selects]
            op = Op("case", op.inputs[:1], [x.type for x in outputs], {}, regions, None, outputs)
        members.setdefault(side, []).append(op)
    return region.with_ops(members.get(whole, []))


def _groups(region: Region) -> dict[Op, Op]:
    """For each select, the first on its flag before which all of its inputs exist."""
    defined: dict[Value, int] = {}
    firsts: dict[Value, tuple[int, Op]] = {}
    groups = {}
    for step, op in enumerate(region.ops):
        if op.name == "select" and [x.shape for x in op.inputs] == [(), op.shape, op.shape]:
            flag = op.inputs[0]
            if flag not in firsts or any(defined.get(x, -1) >= firsts[flag][0] for x in op.inputs):
                firsts[flag] = step, op
            groups[op] = firsts[flag][1]
        defined.update(dict.fromkeys(op.outputs, step))
    return groups


def _assign(region: Region, whole: _Side) -> tuple[dict[Op, _Side], dict[Op, _Choice]]:
    groups, needed = _groups(region), dict.fromkeys(region.results, whole)
    found: dict[tuple[Op, _Side], _Choice] = {}
    places, choices = {}, {}
    for op in reversed(region.ops):
        side, *others = [needed[x] for x in op.outputs if x in needed] or [whole]
        for other in [whole] if op.can_fail or op.name == "over_rows" else others:
            side = side.around(other)
        places[op], sides = side, [side] * len(op.uses)
        if op in groups and side.depth < _DEEPEST:
            choice = choices[op] = found.setdefault((groups[op], side), _Choice(side))
            choice.selects.append(op)
            sides = [side, choice.yes, choice.no]
        for value, own in zip(op.uses, sides, strict=True):
            needed[value] = own.around(needed.get(value, own))
        saving = 0 if side is whole else _saving(op)
        while side is not whole:
            side.saving, side = side.saving + saving, side.outer
    for choice in found.values():
        choice.selects.reverse()
    return places, choices


def _saving(op: Op) -> float:
    # In a branch, an update happens in place. Under a `select`, the whole array is copied.
    return op_cost(op) + (8 * op.outputs[0].size if op.name in UPDATES else 0)
