"""Adding to an array in place what was added to a part of an array of zeros.

The gradient of `x[i]` is zero but at `i`, and JAX adds all of it to the gradient of `x`. In a loop,
each step would then cost as much as the whole array.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from .._cost._instructions import update_of
from .._ir._graph import I32, Op, Region, Type, Value, aliases, invariants, simple_reducer
from .._ir._operations import CONTROL, MOVES, UPDATES
from .._ir._terms import Rewriter, Term, add, combining

Increment: TypeAlias = Callable[[Term], Term]  # adds to a part of the array that it is given

_LEAST_SIZE = 65  # smaller arrays are in registers
_LEAST_RATIO = 4  # of an array's size to its part's


def add_in_place(graph: Region) -> Region:
    zeros = find_zeros(graph, set())
    parts = {op for op in graph.walk() if _writes_a_part(op)}
    if not any(_base(op) in zeros for op in parts):
        return graph
    return Rewriter(_Increments(zeros, parts).rule).run(graph)


def find_zeros(region: Region, found: set[Value]) -> set[Value]:
    """Add to `found` the values that are all zeros."""
    for op in region.ops:
        is_zero = op.name == "constant" and not op["value"].any()
        if is_zero or (op.name in (*MOVES, "convert") and op.inputs[0] in found):
            found.update(op.outputs)
        elif op.name == "while":
            found.update(param for value, param in invariants(op) if value in found)
        for inner in op.regions:
            find_zeros(inner, found)
    return found


def _base(op: Op) -> Value:
    """What the result holds outside the part that is written."""
    return op.inputs[op.name == "pad"]


def _writes_a_part(op: Op) -> bool:
    if op.name not in (*UPDATES, "pad") or len(op.outputs) > 1:
        return False
    if op.name == "pad":
        axes = zip(op["edge_padding_low"], op.shapes[0], op.shape, strict=True)
        if any(op["interior_padding"]) or not all(0 <= low <= end - n for low, n, end in axes):
            return False
    part = op.inputs[0] if op.name == "pad" else update_of(op)
    return op.outputs[0].size >= max(_LEAST_SIZE, _LEAST_RATIO * part.size) and part.size > 0


def _is_stored(value: Value) -> bool:
    op = aliases(value)[-1].op
    return op is None or op.name in (*UPDATES, *CONTROL)


class _Increments:
    def __init__(self, zeros: set[Value], parts: set[Op]) -> None:
        self._zeros, self._parts = zeros, parts
        self._sparse: dict[Value, list[Increment]] = {}  # what makes a new value out of zeros

    def rule(self, rewriter: Rewriter, op: Op, inputs: list[Term]) -> Sequence[Term] | None:
        if op.name == "add":
            return self._add(*inputs)
        if op.name == "reshape" and inputs[0].value in self._sparse:
            reshaped = inputs[0].reshape(*op.shape)
            self._sparse[reshaped.value] = self._sparse[inputs[0].value]
            return [reshaped]
        if op not in self._parts:
            return None
        adds = op.name == "scatter" and simple_reducer(op.regions[0]) == "add"
        if _base(op) in self._zeros and (adds or _overwrites_once(op)):
            before = []
        elif adds and inputs[0].value in self._sparse:
            before = self._sparse[inputs[0].value]
        else:
            return None
        (result,) = rewriter.keep(op, inputs)
        self._sparse[result] = [*before, lambda x: _added(op, x.reshape(*op.shape), inputs)]
        return [Term(rewriter.writer, result, op.shape)]

    def _add(self, a: Term, b: Term) -> list[Term] | None:
        known = [x for x in (a, b) if x.value in self._sparse]
        if not known or a.value.shape != b.value.shape:
            return None
        part = min(known, key=lambda x: len(self._sparse[x.value]))
        whole = total = b if part is a else a
        # An array that is yet to be computed takes the addition into the loop that does so.
        is_scattered = aliases(part.value)[-1].made_by("scatter")
        if len(known) == 1 and not _is_stored(whole.value) and not is_scattered:
            return None
        for increment in self._sparse[part.value]:
            total = increment(total).reshape(*whole.shape)
        if len(known) == 2:
            self._sparse[total.value] = self._sparse[whole.value] + self._sparse[part.value]
        return [total]


def _overwrites_once(op: Op) -> bool:
    """Whether it sets each element of its part once, which on zeros is to add to it."""
    if op.name != "scatter":
        return True
    (region,) = op.regions
    return bool(op.attributes.get("unique_indices")) and region.results == region.params[1:]


def _added(op: Op, x: Term, inputs: list[Term]) -> Term:
    writer, whole = x.writer, [Type(x.shape, x.dtype)]
    if op.name == "scatter":
        return add("scatter", [x, *inputs[1:]], whole, [combining(x, "add")], **op.attributes)[0]
    part, *starts = inputs[1:]
    if op.name == "pad":
        edges = (writer.constant(np.array(edge, I32)) for edge in op["edge_padding_low"])
        part, starts = inputs[0], [Term(writer, edge) for edge in edges]
    (old,) = add("dynamic_slice", [x, *starts], [Type(part.shape, x.dtype)], slice_sizes=part.shape)
    new = Term(writer, (old + part).value, part.shape)
    return add("dynamic_update_slice", [x, new, *starts], whole)[0]
