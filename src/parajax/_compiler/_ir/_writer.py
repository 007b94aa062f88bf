"""Writing a graph, and simplifying each operation as it is added.

An operation that exists already is not added again, and one that does not depend on a loop's
state is placed before the loop.
"""

import contextlib
import math
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from . import _bounds
from ._graph import (
    Attributes,
    Data,
    DType,
    Op,
    Region,
    Shape,
    Type,
    Value,
    simple_reducer,
    squeezed,
)
from ._operations import COMMUTATIVE, CONTROL, ELEMENTWISE, MOVES


class Writer:
    def __init__(self, params: Sequence[Type]) -> None:
        self._depths: dict[Region | None, int] = {}  # of the regions that are open
        self._open: list[Region] = []
        self._floors: list[int] = []  # for each, how far out its operations may move
        self._seen: dict[Hashable, list[Value]] = {}
        self.facts: dict[Value, Value] = {}  # flags whose value is known in the open region
        self.root = self._push(params, movable=False)

    def _push(self, params: Sequence[Type], movable: bool) -> Region:
        region = Region([Value(*type_) for type_ in params])
        for value in region.params:
            value.region, value.bounds = region, (0, 1) if value.dtype.kind == "b" else None
        self._floors.append(self._floors[-1] if movable else len(self._open))
        self._depths[region] = len(self._open)
        self._open.append(region)
        return region

    @contextlib.contextmanager
    def region(self, params: Sequence[Type], *, movable: bool = False) -> Iterator[Region]:
        """Write an inner region. If `movable`, operations may leave it for an outer one."""
        facts = dict(self.facts)
        yield self._push(params, movable)
        del self._depths[self._open.pop()]
        self._floors.pop()
        self.facts = facts

    def constant(self, data: Data | float, dtype: DType | None = None) -> Value:
        data = np.asarray(data, dtype)
        type_, first = Type(squeezed(data.shape), data.dtype), data.ravel()[:1]
        if data.size > 1 and data.tobytes() == first.tobytes() * data.size:
            return self.broadcast(self.constant(first), data.shape)
        key = type_, data.tobytes()
        if key not in self._seen:
            op = Op("constant", [], [type_], {"value": data.reshape(type_.shape)})
            self._seen[key] = self._place(op, 0)
        return self._seen[key][0]

    def broadcast(self, scalar: Value, shape: Shape) -> Value:
        type_ = Type(squeezed(shape), scalar.dtype)
        return self.add("broadcast_in_dim", [scalar], [type_], {"broadcast_dimensions": ()})[0]

    def apply(self, name: str, *inputs: Value, dtype: DType | None = None, **more: object) -> Value:
        """Add an elementwise operation. Its inputs may be scalars."""
        shape = max((x.shape for x in inputs), key=len)
        return self.add(name, inputs, [Type(shape, dtype or inputs[-1].dtype)], more)[0]

    def compare(self, direction: str, a: Value, b: Value) -> Value:
        flag = np.dtype(bool)
        return self.apply("compare", a, b, dtype=flag, direction=direction, total_order=False)

    def add(
        self,
        name: str,
        inputs: Sequence[Value],
        types: Sequence[Type],
        attributes: Attributes | None = None,
        regions: Sequence[Region] = (),
        shapes: Sequence[Shape] | None = None,
    ) -> list[Value]:
        if name == "constant" and attributes:
            return [self.constant(attributes["value"])]
        if name not in (*CONTROL, "fail", "mapped") and all(0 in type_.shape for type_ in types):
            return [self.constant(np.zeros(*type_)) for type_ in types]
        if name == "square":
            name, inputs = "multiply", [*inputs, *inputs]
        if name == "reshape" and (earlier := inputs[0].made_by(name)) is not None:
            inputs, shapes = earlier.inputs, earlier.shapes
        if name in ELEMENTWISE:
            inputs, shapes = list(map(_scalar_if_splat, inputs)), None
            shape = squeezed(types[0].shape)
            types = [Type(shape, types[0].dtype)]
            if shape and not any(x.shape for x in inputs):
                scalar = self.add(name, inputs, [Type((), types[0].dtype)], attributes)[0]
                return [self.broadcast(scalar, shape)]
        op = Op(name, inputs, types, attributes, regions, shapes)
        if name in CONTROL or op.can_fail:
            return self._place(op, len(self._open) - 1)
        if len(types) == 1 and (simpler := self._simpler(op)) is not None:
            value = op.outputs[0]
            return [simpler if simpler.shape == value.shape else self.broadcast(simpler, op.shape)]
        operands = sorted(inputs, key=id) if name in COMMUTATIVE else inputs
        key = name, *operands, *op.types, *(shapes or ()), *op.attributes.items(), *regions
        found = self._seen.get(key)
        if found is None or found[0].region not in self._depths:
            depth = max([self._floors[-1], *(self._depths[x.region] for x in op.uses)])
            found = self._seen[key] = self._place(op, depth)
        return [self.facts.get(x, x) for x in found]

    def _place(self, op: Op, depth: int) -> list[Value]:
        self._open[depth].ops.append(op)
        for value in op.outputs:
            value.region = self._open[depth]
            value.bounds = (0, 1) if value.dtype.kind == "b" else None
        if len(op.outputs) == 1 and not op.regions:
            op.outputs[0].bounds = _bounds.of_result(op, [x.bounds for x in op.inputs])
        return op.outputs

    def _simpler(self, op: Op) -> Value | None:
        """An existing value, or a scalar to broadcast, that equals the operation's output."""
        name, inputs, output = op.name, op.inputs, op.outputs[0]
        if name in ELEMENTWISE:
            known = _bounds.of_result(op, [x.bounds for x in inputs])
            if known is not None and known[0] == known[1]:
                return self.constant(known[0], output.dtype)
            return self._identity(op)
        if name in MOVES:
            if inputs[0].shape == output.shape and _keeps_order(op):
                return inputs[0]
            scalar = _scalar_if_splat(inputs[0])
            return scalar if not scalar.shape and op.shapes[0] else None
        if name == "concatenate":
            return next((x for x in inputs if x.size == output.size), None)
        if name == "dynamic_update_slice" and inputs[1].size in (0, output.size):
            return inputs[1 if inputs[1].size else 0]
        if name == "dynamic_slice" and inputs[0].size == output.size:
            return inputs[0]
        if name == "iota" and op.shape[op["iota_dimension"]] == 1:
            return self.constant(0, output.dtype)
        if name == "reduce" and math.prod(op.shapes[0][i] for i in op["dimensions"]) == 1:
            reducer = simple_reducer(op.regions[0])
            return self.apply(reducer, *inputs) if reducer else None
        return None

    def _identity(self, op: Op) -> Value | None:
        name, first, last = op.name, op.inputs[0], op.inputs[-1]
        if name in ("convert", "reinterpret") and first.dtype == op.outputs[0].dtype:
            return first
        if name == "select":
            if first.bounds != (0, 1) or op.inputs[1] is last:
                return last if first.bounds == (0, 0) else op.inputs[1]
            if (negation := first.made_by("not")) is not None:
                return self.apply("select", negation.inputs[0], last, op.inputs[1])
            # Under the same condition, an inner choice has been made already.
            kept = [
                inner.inputs[side] if (inner := x.made_by(name)) and inner.inputs[0] is first else x
                for side, x in enumerate(op.inputs[1:], 1)
            ]
            return None if kept == op.inputs[1:] else self.apply("select", first, *kept)
        if name == "not" and (negation := first.made_by("not")) is not None:
            return negation.inputs[0]
        if name == "compare" and op["direction"] in ("EQ", "NE"):
            flag = as_flag(first)
            if flag is not None and last.bounds in ((0, 0), (1, 1)):
                same = (last.bounds == (1, 1)) == (op["direction"] == "EQ")
                return flag if same else self.apply("not", flag)
        if name == "convert" and op.outputs[0].dtype.kind == "b":
            return as_flag(first)
        if name in ("and", "or") and first is last:
            return first
        for x, y in ((first, last), (last, first)):
            if _is_neutral(name, y):
                return x
        return None


def as_flag(value: Value) -> Value | None:
    """The flag that `value` is, or that it is the integer for."""
    if value.dtype.kind in "iu" and (convert := value.made_by("convert")) is not None:
        value = convert.inputs[0]
    return value if value.dtype.kind == "b" else None


def _is_neutral(name: str, value: Value) -> bool:
    if name == "and":
        return value.dtype.kind == "b" and value.bounds == (1, 1)
    constant = value.made_by("constant")
    if constant is None or value.shape:
        return False
    # XLA too drops the addition of a constant zero, though that can leave a zero negative.
    return name in ("add", "or", "xor", "multiply") and constant["value"] == (name == "multiply")


def _scalar_if_splat(value: Value) -> Value:
    spread = value.made_by("broadcast_in_dim")
    return spread.inputs[0] if spread is not None and not spread.inputs[0].shape else value


def _keeps_order(op: Op) -> bool:
    """Whether an operation that keeps all elements also leaves them in their order."""
    shape = op.shapes[0]
    if op.name == "reverse":
        return all(shape[axis] == 1 for axis in op["dimensions"])
    if op.name == "transpose":
        order = [axis for axis in op["permutation"] if shape[axis] != 1]
    elif op.name == "broadcast_in_dim":
        order = [
            to for to, size in zip(op["broadcast_dimensions"], shape, strict=True) if size != 1
        ]
    else:
        return True
    return order == sorted(order)
