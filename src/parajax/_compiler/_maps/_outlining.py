"""Making the program of one row from a group of operations, or from the body of a `lax.map`."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._ir import _axes
from .._ir._bounds import counted_steps
from .._ir._graph import Op, Region, Type, Value, simple_reducer, squeezed
from .._ir._operations import CONTROL, ELEMENTWISE, LARGE_SIZE
from .._ir._program import Program
from .._ir._scans import counter_place, is_of_row, stacking
from ._control import Kind, Step
from ._groups import Group, rows_of

# Operations that cost nothing, and are better repeated in a map and outside than passed between.
_VIEWS = "broadcast_in_dim", "constant", "iota"


class Candidate(NamedTuple):
    """A map that could stand in for some operations of a region."""

    program: Program
    rows: int
    inputs: list[Value]
    outputs: list[Value]
    strides: tuple[int, ...]  # of the inputs and then the outputs; zero for those without rows
    replaced: list[Op]
    before: list[Op]  # new operations that the map needs
    after: list[tuple[Op, Value]]  # and those that need it, each with the output to take over
    is_uneven: bool = False


class _Copier:
    """Writes the graph for one row. What it uses from outside becomes a parameter."""

    def __init__(self, rows: int) -> None:
        self.graph, self._rows = Region([]), rows
        self.inputs: list[tuple[Value, int]] = []
        self.new: dict[tuple[Value, int], Value] = {}

    def value(self, old: Value, stride: int) -> Value:
        if (old, stride) not in self.new:
            op = old.op if old.op is not None and _is_free(old.op) else None
            own = rows_of(op, old, stride, self._rows) if op is not None and stride else None
            if op is not None and (own is not None or not stride):
                self.graph.ops.append(self.copy(op, own.steps if own else {}))
            else:
                self.inputs.append((old, stride))
                self.graph.params += self.define([old], [stride])
        return self.new[old, stride]

    def define(self, values: Sequence[Value], strides: Sequence[int]) -> list[Value]:
        for old, stride in zip(values, strides, strict=True):
            self.new[old, stride] = Value(_axes.row_shape(old.shape, stride, self._rows), old.dtype)
        return [self.new[x] for x in zip(values, strides, strict=True)]

    def copy(self, op: Op, steps: dict[Step, _axes.Strides]) -> Op:
        if op.name in CONTROL:
            return self._control(op, steps)
        strides = steps.get(Step(op)) or (0,) * (len(op.inputs) + len(op.outputs))
        if op.name == "fail":
            used = dict(x for step, own in steps.items() for x in zip(step.used, own, strict=False))
            strides = tuple(used.get(x, 0) for x in op.outputs)
        inputs = [self.value(*x) for x in zip(op.inputs, strides, strict=False)]
        regions = [
            self._region(x, {}, [0] * len(x.params), [0] * len(x.results)) for x in op.regions
        ]
        outputs = self.define(op.outputs, strides[len(inputs) :])
        fields = _axes.for_one_row(op, strides, self._rows)
        return op.but(inputs=inputs, regions=regions, outputs=outputs, **fields)

    def _control(self, op: Op, steps: dict[Step, _axes.Strides]) -> Op:
        strides = [steps.get(Step(op, i), (0,))[0] for i in range(len(op.outputs))]
        is_loop = op.name == "while"
        inputs = [self.value(*x) for x in zip(op.inputs, strides if is_loop else [0], strict=True)]
        regions = [
            self._region(x, steps, strides * is_loop, [0] if is_loop and not i else strides)
            for i, x in enumerate(op.regions)
        ]
        outputs = self.define(op.outputs, strides)
        return Op(op.name, inputs, [x.type for x in outputs], op.attributes, regions, None, outputs)

    def _region(
        self,
        region: Region,
        steps: dict[Step, _axes.Strides],
        given: Sequence[int],
        returned: Sequence[int],
    ) -> Region:
        params = self.define(region.params, given)
        ops = [self.copy(op, steps) for op in region.ops]
        return Region(
            params, ops, [self.value(*x) for x in zip(region.results, returned, strict=True)]
        )


def _is_free(op: Op, depth: int = 3) -> bool:
    """Whether it is a view, or a few plain steps on views of far smaller arrays, as a mask is."""
    if op.name in _VIEWS:
        return True
    is_plain = (
        op.name in ELEMENTWISE
        and ELEMENTWISE[op.name].cost <= 1
        and op.outputs[0].size >= LARGE_SIZE
    )
    arrays = (x.op for x in op.inputs if x.shape)
    return (
        is_plain
        and depth > 0
        and all(x and x.name != "constant" and _is_free(x, depth - 1) for x in arrays)
    )


def of_groups(groups: Sequence[Group], region: Region) -> list[Candidate]:
    """Maps that run in turn. One that repeats a cheap operation needs that one's inputs."""
    found: list[Candidate] = []
    for group in reversed(groups):
        later = (x for candidate in found for x in candidate.inputs)
        found.insert(0, _of_group(group, region, {*region.results, *later}))
    return found


def _of_group(group: Group, region: Region, needed: set[Value]) -> Candidate:
    copier, rows, members, replaced = _Copier(group.rows), group.rows, group.members, []
    for op in reversed(region.ops):
        stays = op.name in (*_VIEWS, "reshape", "transpose") and op.outputs[0] in needed
        if op in members and not stays:
            replaced.append(op)
        else:
            needed.update(op.uses)
    outputs, strides, mapped, after = [], [], [], list[tuple[Op, Value]]()
    for op, own in members.items():
        new = copier.copy(op, own.steps)
        copier.graph.ops.append(new)
        for old, value, stride in zip(op.outputs, new.outputs, own.outputs, strict=True):
            if old not in needed or op.name in (*_VIEWS, "reshape", "transpose"):
                continue
            copier.graph.results.append(value)
            mapped.append(own.kinds.get(old) is not Kind.SUM)
            if mapped[-1] and not stride:  # all rows have the same
                stride, after = old.size, [*after, _first_row(old, rows)]
                old = after[-1][0].inputs[0]
            outputs.append(old)
            strides.append(stride)
    inputs, given = [x for x, _ in copier.inputs], [n for _, n in copier.inputs]
    program = Program(copier.graph, tuple(map(bool, given)), tuple(mapped))
    is_uneven = any(x.is_uneven for x in members.values())
    return Candidate(
        program, rows, inputs, outputs, (*given, *strides), replaced[::-1], [], after, is_uneven
    )


def _first_row(value: Value, rows: int) -> tuple[Op, Value]:
    shape = (rows, *value.shape)
    attributes = {"start_indices": (0,) * len(shape), "strides": (1,) * len(shape)}
    types = [Type((1, *value.shape), value.dtype)]
    return Op("slice", [Value(shape, value.dtype)], types, attributes, (), [shape]), value


def of_loop(loop: Op, region: Region) -> Candidate | None:
    """The map for a loop whose steps pass nothing on, and each write a row of its results."""
    users = collections.defaultdict[Value, list[Op | None]](list)
    for op, values in (*((op, op.uses) for op in region.ops), (None, region.results)):
        for value in values:
            users[value].append(op)
    body, rows, place = loop.regions[1], counted_steps(loop) or 0, counter_place(loop)
    is_ordered = any(op.name == "callback" and not op["any_order"] for op in body.walk())
    if rows < 2 or place is None or is_ordered or users[loop.outputs[place]]:
        return None
    counter, outside = body.params[place], set(loop.captures)
    writes = {op: loop.outputs[i] for i, op in stacking(loop).items()}
    if len(writes) < len(body.params) - 1:
        return None
    slices = (op for op in body.ops if op.name == "dynamic_slice" and op.inputs[0] in outside)
    reads = dict.fromkeys(op for op in slices if is_of_row(op, counter, rows))

    copier, params = _Copier(rows), [counter, *(op.outputs[0] for op in reads)]
    copier.graph.params += copier.define(params, [0] * len(params))
    for op in (x for x in body.ops if x not in reads and x not in writes):
        new = copier.copy(op, {})
        copier.graph.ops.append(new)
    results = copier.graph.results = [copier.value(op.inputs[1], 0) for op in writes]

    numbers = Op("iota", [], [Type((rows,), counter.dtype)], {"iota_dimension": 0})
    sums = [_sum_of(x, users[x], rows) for x in writes.values()]
    outputs = [y.outputs[0] if y else x for x, y in zip(writes.values(), sums, strict=True)]
    inputs = [*numbers.outputs, *(op.inputs[0] for op in reads), *(x for x, _ in copier.inputs)]
    given = [*(x.size for x in params), *[0] * len(copier.inputs)]
    made = [0 if y else x.size for x, y in zip(results, sums, strict=True)]
    program = Program(copier.graph, tuple(map(bool, given)), tuple(map(bool, made)))
    replaced = [loop, *(x for x in sums if x)]
    return Candidate(program, rows, inputs, outputs, (*given, *made), replaced, [numbers], [])


def _sum_of(stacked: Value, users: Sequence[Op | None], rows: int) -> Op | None:
    """The sum over the first axis of an array, if that is all that is needed of it."""
    op = users[0] if len(users) == 1 else None
    if op is None or op.name != "reduce" or op["dimensions"] != (0,) or len(op.outputs) > 1:
        return None
    start = op.inputs[1].made_by("constant")
    is_plain = simple_reducer(op.regions[0]) == "add" and stacked.dtype.kind != "b"
    from_zero = start is not None and not np.any(start["value"])
    has_rows = op.shapes[0][0] == rows and squeezed(op.shapes[0]) == stacked.shape
    return op if is_plain and from_zero and has_rows else None
