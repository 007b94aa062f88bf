"""Showing that a loop or a branch, with all that is in it, can be run for each row by itself.

Each value in it gets a stride, so that all operations agree. A value without rows may still come
from all of them, in the few ways that `Kind` lists.
"""

import collections
import enum
from collections.abc import Container, Iterator
from typing import NamedTuple

from .._ir import _axes
from .._ir._axes import Strides
from .._ir._graph import Op, Region, Value, always_fails, simple_reducer
from .._ir._operations import CONTROL, MOVES
from .._passes._sums import is_linear
from ._idle import leaves_idle_rows_alone


class Kind(enum.Enum):
    """How a value without an axis of rows depends on them."""

    ANY = "a flag that is set if that of any row is"
    ALL = "a flag that is set if those of all rows are"
    SUM = "the sum of a term for each row"
    OWN = "a solver's summary of the batch, for which each row may as well have its own"
    LAST = "what a loop has left when its last row is done"


class Step(NamedTuple):
    """An operation, or with a `place` that one of a loop's states or of a branch's results."""

    op: Op
    place: int | None = None

    @property
    def used(self) -> list[Value]:
        op, place = self
        if place is None:
            return [] if op.name == "while" else op.inputs if op.name == "case" else op.uses
        if op.name == "while":
            return [op.inputs[place], op.regions[1].results[place]]
        return [x.results[place] for x in op.regions]

    @property
    def made(self) -> list[Value]:
        op, place = self
        if place is None:
            return [] if op.name in (*CONTROL, "fail") else op.outputs
        return [*(x.params[place] for x in op.regions if x.params), op.outputs[place]]


class Rows(NamedTuple):
    """How one operation of a region is run row by row."""

    steps: dict[Step, Strides]  # for what each uses and then makes, unless none of that has rows
    needs: list[tuple[Value, int]]  # what it uses from outside, with the stride of each use
    outputs: Strides
    kinds: dict[Value, Kind]
    is_uneven: bool = False  # it has a loop that its rows can leave at different times


class Nest:
    """The steps within a loop or a branch."""

    def __init__(self, root: Op, used: Container[Value]) -> None:
        self._root, self._used = root, used
        self._steps = list(_steps_of(root))
        self._inner = {x for step in self._steps for x in step.made}
        self._inner.update(
            x for step in self._steps if step.op.name == "fail" for x in step.op.outputs
        )
        self._places: dict[Value, list[tuple[Step, int]]] = collections.defaultdict(list)
        for step in self._steps:
            for place, value in enumerate((*step.used, *step.made)):
                self._places[value].append((step, place))
        self._values = {step: (*step.used, *step.made) for step in self._steps}
        self._splits: dict[tuple[Step, int, int, int], Strides | None] = {}
        self._tried: dict[frozenset[tuple[Step, Strides]], Rows | None] = {}

    def rows(self, value: Value, stride: int, count: int) -> Rows | None:
        """The way to run it, if an output or a value from outside has this stride."""
        root, found = self._root, dict[Step, Strides]()
        if root.calls_back:
            return None
        # A value from outside may also be needed whole, so each use is tried by itself.
        for step, place in self._places[value]:
            self._extend(found, step, place, stride, count)
        for place, output in enumerate(root.outputs) if found else ():
            step = Step(root, place)
            for axis in (i for i, size in enumerate(output.shape) if size == count):
                self._extend(found, step, 0, _axes.stride_of(output.shape, axis), count)
        if not found:
            return None
        if (key := frozenset(found.items())) not in self._tried:
            self._tried[key] = self._with_strides(found)
        return self._tried[key]

    def _with_strides(self, found: dict[Step, Strides]) -> Rows | None:
        root = self._root
        outputs = tuple(found.get(Step(root, i), (0,))[0] for i in range(len(root.outputs)))
        if (kinds := self._kinds(found)) is None:
            return None
        needs = [
            (x, stride)
            for step in self._steps
            for x, stride in zip(step.used, found.get(step) or [0] * len(step.used), strict=False)
            if x not in self._inner
        ]
        flags = (op.regions[0].results[0] for op, _ in self._steps if op.name == "while")
        needs += ((x, 0) for x in flags if x not in self._inner)
        is_uneven = any(
            op.name == "while" and op.regions[0].results[0] in kinds for op, _ in self._steps
        )
        return Rows(found, list(dict.fromkeys(needs)), outputs, kinds, is_uneven)

    def _extend(
        self, found: dict[Step, Strides], step: Step, place: int, stride: int, count: int
    ) -> None:
        """Add all that follows from one stride to `found`, unless that contradicts itself."""
        new, left = dict[Step, Strides](), [(step, place, stride)]
        seen: dict[Value, int] = {}
        while left:
            step, place, stride = left.pop()
            if (strides := new.get(step) or found.get(step)) is not None:
                if strides[place] != stride:
                    return
                continue
            if (key := (step, place, stride, count)) not in self._splits:
                self._splits[key] = _split(*key)
            if (strides := self._splits[key]) is None:
                return
            new[step] = strides
            for value, own in zip(self._values[step], strides, strict=True):
                if own and value in self._inner and seen.get(value) != own:
                    seen[value] = own
                    left += [(*x, own) for x in self._places[value]]
        found.update(new)

    def _kinds(self, found: dict[Step, Strides]) -> dict[Value, Kind] | None:
        """The kinds of the values that come from all rows, unless one is used in another way."""
        kinds: dict[Value, Kind] = {}
        with_rows = {x for step, own in found.items() if own[-1] for x in step.made}
        while True:  # a loop's state learns its kind from the end of the body
            before, is_sound = dict(kinds), True
            for step in self._steps:
                is_control = step.place is None and step.op.name in CONTROL
                is_fold = step in found and not found[step][-1]
                if not (is_control or is_fold) and kinds.keys().isdisjoint(self._values[step]):
                    continue
                kind, fits = _kind(step, found.get(step), kinds)
                is_sound &= fits
                for value in step.made if kind is not None else ():
                    if value not in with_rows and kind is not None:
                        kinds.setdefault(value, kind)
                if is_control:
                    is_sound &= self._decides(step.op, kinds, with_rows)
            if kinds == before:
                break
        used = (kinds.get(x) for x in self._root.outputs if x in self._used)
        return kinds if is_sound and {Kind.SUM, Kind.OWN, None}.issuperset(used) else None

    def _decides(self, op: Op, kinds: dict[Value, Kind], with_rows: set[Value]) -> bool:
        """Whether each row may decide for itself on a loop's end, or on a branch."""
        flag = op.regions[0].results[0] if op.name == "while" else op.inputs[0]
        kind, shared = kinds.get(flag), [x for x in op.outputs if x not in with_rows]
        if kind is Kind.OWN:
            kinds.update({x: kind for x in shared if x not in kinds})
        elif kind is Kind.ANY and op.name == "case":
            return len(op.regions) == 2 and always_fails(op.regions[1])
        elif kind is Kind.ANY:
            kinds.update(dict.fromkeys(shared, Kind.LAST))
            return leaves_idle_rows_alone(op, with_rows, kinds.keys())
        return kind in (None, Kind.OWN)


def _steps_of(op: Op) -> Iterator[Step]:
    if op.name not in CONTROL:
        yield Step(op)
        return
    for region in op.regions:
        for inner in region.ops:
            yield from _steps_of(inner)
    yield from (Step(op, place) for place in range(len(op.outputs)))
    yield Step(op)


def _split(step: Step, place: int, stride: int, count: int) -> Strides | None:
    op = step.op
    if step.place is not None:
        is_possible = _axes.locate(op.outputs[step.place].shape, stride, count) is not None
        return (stride,) * (len(step.used) + len(step.made)) if is_possible else None
    if op.name in CONTROL or op.captures:
        return None
    return _axes.split(op, place, stride, count) or _axes.fold_over_rows(op, place, stride, count)


def _kind(
    step: Step, strides: Strides | None, kinds: dict[Value, Kind]
) -> tuple[Kind | None, bool]:
    """The kind of what a step makes without rows, and whether it may have the operands it has."""
    op, given = step.op, {kinds[x] for x in step.used if x in kinds}
    if op.name in CONTROL and step.place is None:
        return None, True
    if strides is not None and not strides[-1]:
        kind = _kind_of_fold(op)
        return kind, kind is not None and given <= {Kind.OWN}
    if given <= {Kind.OWN}:
        return next(iter(given), None), True
    sums = {x for x in step.used if kinds.get(x) is Kind.SUM}
    if strides is not None or len(given) > 1:
        return None, False
    if given == {Kind.SUM}:
        if step.place is None:
            return Kind.SUM, is_linear(op, sums, _ZEROS)
        return Kind.SUM, all(x in sums or x in _ZEROS for x in step.used)
    if op.name == "not" and Kind.LAST not in given:
        return Kind.ALL if Kind.ANY in given else Kind.ANY, True
    # A flag that all rows share may end a loop too.
    is_single = sum(x in kinds for x in step.used) == 1 and not step.made[0].shape
    is_kept = op.name == ("and" if Kind.ANY in given else "or") and Kind.LAST not in given
    return given.pop(), is_single and is_kept


def _kind_of_fold(op: Op) -> Kind | None:
    if "of_solver" in op.attributes:
        return Kind.OWN
    if op.name == "dot_general":
        return Kind.SUM if op.outputs[0].dtype.kind == "f" else None
    name, start, output = simple_reducer(op.regions[0]), op.inputs[1], op.outputs[0]
    if output.dtype.kind != "b":
        return Kind.SUM if name == "add" and start in _ZEROS else None
    flags = {("or", (0, 0)): Kind.ANY, ("and", (1, 1)): Kind.ALL}
    return None if output.shape else flags.get((name or "", start.bounds or (0, 1)))


class _Zeros:
    """The values that are all zeros."""

    def __contains__(self, value: object) -> bool:
        op = value.op if isinstance(value, Value) else None
        while op is not None and op.name in MOVES:
            op = op.inputs[0].op
        return op is not None and op.name == "constant" and not op["value"].any()


_ZEROS = _Zeros()


def used_values(region: Region) -> set[Value]:
    return {*region.results, *(x for op in region.ops for x in op.uses)}
