"""Checking a graph, so that a fault in a pass is an error and not a wrong number."""

import math
from collections.abc import Callable, Sequence

from ._graph import BOOL, F32, HALVES, I32, U16, DType, Op, Region, Type, Value, squeezed
from ._operations import CONTROL, DENSE, ELEMENTWISE, FOLDS, MOVES


class InvalidGraphError(Exception):
    pass


def verify(graph: Region, stage: str, *, variance: bool = False) -> None:
    """With `variance`, also check that nothing uniform depends on something varying."""
    try:
        _Verifier(variance).region(graph)
    except InvalidGraphError as error:
        raise InvalidGraphError(f"after {stage}, {error}") from None


class _Verifier:
    def __init__(self, variance: bool) -> None:
        self._variance = variance
        self._defined: set[Value] = set()
        self._visible: set[Value] = set()

    def _define(self, values: Sequence[Value]) -> None:
        if not self._defined.isdisjoint(values):
            raise InvalidGraphError("a value is defined twice")
        self._defined.update(values)
        self._visible.update(values)

    def region(self, region: Region) -> None:
        self._define(region.params)
        for op in region.ops:
            for inner in op.regions:
                self.region(inner)
            if (problem := self._problem(op)) is not None:
                described = [", ".join(map(_text, x)) for x in (op.inputs, op.outputs)]
                raise InvalidGraphError(f"`{op.name}`({described[0]}) -> {described[1]} {problem}")
            self._define(op.outputs)
        if not self._visible.issuperset(region.results):
            raise InvalidGraphError("a region returns a value that it cannot see")
        self._visible.difference_update(region.params, *(op.outputs for op in region.ops))

    def _problem(self, op: Op) -> str | None:
        if not self._visible.issuperset(op.uses):
            return "uses a value before its definition"
        for value in op.outputs:
            if value.op is not op:
                return "has an output that belongs to another operation"
        if not op.is_verified:
            if (problem := _problem_of_types(op)) is not None:
                return problem
            op.is_verified = True  # for good, since an operation never changes
        if self._variance and not all(y.varying for x, y in _flows(op) if x.varying):
            return "makes a uniform value from a varying one"
        return None


def _problem_of_types(op: Op) -> str | None:
    if list(map(squeezed, op.shapes)) != [x.shape for x in op.inputs]:
        return "declares other shapes than its inputs have"
    if _squeezed(op.types) != _types(op.outputs):
        return "declares other outputs than it has"
    check = _elementwise if op.name in ELEMENTWISE else _TYPES.get(op.name)
    return None if check is None or check(op) else "has the wrong types"


def _text(value: Value) -> str:
    return f"{value.dtype}{list(value.shape)}"


def _types(values: Sequence[Value]) -> list[Type]:
    return [x.type for x in values]


def _squeezed(types: Sequence[Type]) -> list[Type]:
    return [Type(squeezed(shape), dtype) for shape, dtype in types]


def _scalars(values: Sequence[Value]) -> list[Type]:
    return [Type((), x.dtype) for x in values]


def _flows(op: Op) -> list[tuple[Value, Value]]:
    """Pairs of values, the second of which depends on the first."""
    if op.name == "over_rows":
        return []
    if op.name not in CONTROL:
        return [(x, y) for x in op.uses for y in op.outputs]
    if op.name == "case":
        results = (pair for x in op.regions for pair in zip(x.results, op.outputs, strict=True))
        return [*results, *((op.inputs[0], y) for y in op.outputs)]
    cond, body = op.regions
    steps = [(op.inputs, body.params), (body.results, body.params), (body.params, cond.params)]
    carried = (
        pair for x, y in [*steps, (body.params, op.outputs)] for pair in zip(x, y, strict=True)
    )
    return [*carried, *((cond.results[0], y) for y in op.outputs)]


def _elementwise(op: Op) -> bool:
    (output,), kind, dtype = op.outputs, ELEMENTWISE[op.name], op.inputs[-1].dtype
    if len(op.inputs) != kind.inputs or any(x.shape not in ((), output.shape) for x in op.inputs):
        return False
    first = BOOL if op.name == "select" else dtype
    if op.inputs[0].dtype != first or any(x.dtype != dtype for x in op.inputs[1:]):
        return False
    if any(x.kind == "c" or x in HALVES for x in (dtype, output.dtype)):  # passes replace these
        return True
    if op.name in ("narrow", "widen"):
        return (dtype, output.dtype) == ((F32, U16) if op.name == "narrow" else (U16, F32))
    if dtype.kind not in kind.kinds:
        return False
    if op.name in ("convert", "reinterpret"):
        return op.name == "convert" or output.dtype.itemsize == dtype.itemsize
    return output.dtype == (BOOL if op.name in ("compare", "is_finite") else dtype)


def _constant(op: Op) -> bool:
    data = op["value"]
    return Type(squeezed(data.shape), data.dtype) == op.outputs[0].type


def _move(op: Op) -> bool:
    (x,), (y,), (shape,) = op.inputs, op.outputs, op.shapes
    if x.dtype != y.dtype:
        return False
    if op.name == "transpose":
        return tuple(shape[axis] for axis in op["permutation"]) == op.shape
    if op.name == "broadcast_in_dim":
        axes = zip(op["broadcast_dimensions"], shape, strict=True)
        return all(size in (1, op.shape[axis]) for axis, size in axes)
    if op.name == "slice":
        axes_ = zip(op["start_indices"], op["strides"], op.shape, shape, strict=True)
        return all(start + (n - 1) * stride < size for start, stride, n, size in axes_)
    return x.size == y.size


def _concatenate(op: Op) -> bool:
    (y,), axis = op.outputs, op["dimension"]
    length = sum(shape[axis] for shape in op.shapes)
    whole = {(*shape[:axis], length, *shape[axis + 1 :]) for shape in op.shapes}
    return whole == {op.shape} and all(x.dtype == y.dtype for x in op.inputs)


def _pad(op: Op) -> bool:
    (x, filler), (y,) = op.inputs, op.outputs
    return x.dtype == y.dtype and filler.type == Type((), y.dtype)


def _are_indices(values: Sequence[Value]) -> bool:
    return all(x.dtype.kind in "iu" for x in values)


def _dynamic_slice(op: Op) -> bool:
    """Check a dynamic slice, or an update, which has the part as its second input."""
    update = op.name == "dynamic_update_slice"
    part, indices = op.shapes[1] if update else op.shape, op.inputs[1 + update :]
    return (
        all(x.dtype == op.outputs[0].dtype for x in op.inputs[: 1 + update])
        and all(n <= size for n, size in zip(part, op.shapes[0], strict=True))
        and _are_indices(indices)
        and [x.shape for x in indices] == [()] * len(part)
        and (not update or op.shape == op.shapes[0])
    )


def _gather(op: Op) -> bool:
    return op.inputs[0].dtype == op.outputs[0].dtype and _are_indices(op.inputs[1:])


def _combines(op: Op) -> bool:
    """Whether its region takes two of each element and gives one."""
    (region,), elements = op.regions, _scalars(op.outputs)
    return _types(region.params) == elements * 2 and _types(region.results) == elements


def _scatter(op: Op) -> bool:
    count = len(op.outputs)
    return (
        _types(op.inputs[:count]) == _types(op.outputs)
        and _are_indices([op.inputs[count]])
        and _scalars(op.inputs[count + 1 :]) == _scalars(op.outputs)
        and _combines(op)
    )


def _reduce(op: Op) -> bool:
    count, elements = len(op.outputs), _scalars(op.outputs)
    if op.name == "reduce" and not _keeps_other_axes(op):
        return False
    return _scalars(op.inputs[:count]) == elements == _types(op.inputs[count:]) and _combines(op)


def _keeps_other_axes(op: Op) -> bool:
    return op.shape == tuple(n for i, n in enumerate(op.shapes[0]) if i not in op["dimensions"])


def _sum_of_products(op: Op) -> bool:
    a, b, start = op.inputs
    return (
        a.type == b.type
        and _scalars([a, *op.outputs]) == [start.type] * 2
        and _keeps_other_axes(op)
    )


def _sort(op: Op) -> bool:
    """Check a sort, which may give only the first elements along its axis."""
    (region,), axis = op.regions, op["dimension"] % len(op.shape)
    whole = (*op.shape[:axis], max(op.shape[axis], op.shapes[0][axis]), *op.shape[axis + 1 :])
    return (
        _types(op.inputs) == [Type(squeezed(whole), x.dtype) for x in op.outputs]
        and _types(region.params) == [x for x in _scalars(op.inputs) for _ in range(2)]
        and _types(region.results) == [Type((), BOOL)]
    )


def _dot_general(op: Op) -> bool:
    batch, summed = (
        [
            [shape[i] for i in op[f"{side}_{role}_dimensions"]]
            for side, shape in zip(("lhs", "rhs"), op.shapes, strict=True)
        ]
        for role in ("batching", "contracting")
    )
    size = op.outputs[0].size * math.prod(batch[0]) * math.prod(summed[0]) ** 2
    return (
        batch[0] == batch[1]
        and summed[0] == summed[1]
        and size == op.inputs[0].size * op.inputs[1].size
    )


def _while(op: Op) -> bool:
    cond, body = op.regions
    states = (op.outputs, cond.params, body.params, body.results)
    same = all(_types(x) == _types(op.inputs) for x in states)
    return same and _types(cond.results) == [Type((), BOOL)]


def _case(op: Op) -> bool:
    (index,) = op.inputs
    chooses = index.dtype.kind == "i" or (index.dtype == BOOL and len(op.regions) == 2)
    same = all(not x.params and _types(x.results) == _types(op.outputs) for x in op.regions)
    return chooses and not index.shape and same


def _map(op: Op) -> bool:
    """Check a map. Rows in lanes are the innermost ones, since a task's lanes are all its own."""
    (body,), (count, *inputs), length = op.regions, op.inputs, op["length"]

    def sizes(values: Sequence[Value], repeats: Sequence[int]) -> list[tuple[int, DType]]:
        return [(x.size * n, x.dtype) for x, n in zip(values, repeats, strict=False)]

    arrays, rows = [*inputs, *op.outputs], [*body.params, *body.results]
    repeats = [length if own else 1 for own in (*[True] * len(inputs), *op["mapped"])]
    return (
        _are_indices([count])
        and not count.shape
        and sizes(arrays, [1] * len(arrays)) == sizes(rows, repeats)
        and all(x.size % outer == 0 for x, outer in zip(rows, op["outer"], strict=True))
        and (math.prod(op["lanes"]) == 1 or not any(x.name == "map" for x in body.walk()))
    )


def _butterflies(op: Op) -> bool:
    before, radix, done, after = op.shape
    factors = [(radix - 1, done)] * 2 * (done > 1)
    return (
        op.shapes == [(before, done, radix, after)] * 2 + factors
        and op.types == [op.types[0]] * 2
        and all(x.dtype == op.outputs[0].dtype for x in op.inputs)
    )


def _routine(op: Op) -> bool:
    return len(op.shapes[0]) >= 2 and all(x.dtype in (op.outputs[0].dtype, I32) for x in op.inputs)


_TYPES: dict[str, Callable[[Op], bool]] = {
    **dict.fromkeys(MOVES, _move),
    **dict.fromkeys(("dynamic_slice", "dynamic_update_slice"), _dynamic_slice),
    **dict.fromkeys(FOLDS, _reduce),
    **dict.fromkeys(DENSE, _routine),
    "bitcast_convert": lambda op: (
        len({x.size * x.dtype.itemsize for x in (*op.inputs, *op.outputs)}) == 1
    ),
    "butterflies": _butterflies,
    "callback": lambda op: _types(op.outputs) == [Type((), BOOL)],
    "case": _case,
    "concatenate": _concatenate,
    "constant": _constant,
    "convolution": lambda op: len(op.shape) == len(op.shapes[0]) == len(op.shapes[1]),
    "dot_general": _dot_general,
    "fail": lambda op: not op.inputs,
    "gather": _gather,
    "gttrf": lambda op: all(x.type == op.outputs[0].type for x in op.inputs),
    "gttrs": lambda op: op.shape == op.shapes[0] and op.shape[:-1] == op.shapes[-1],
    "iota": lambda op: not op.inputs and op["iota_dimension"] < len(op.shape),
    "map": _map,
    "nonzero": lambda op: op.inputs[0].dtype == BOOL and _are_indices(op.outputs),
    "over_rows": lambda op: _types(op.inputs) == _types(op.outputs),
    "pad": _pad,
    "scatter": _scatter,
    "sort": _sort,
    "sum_of_products": _sum_of_products,
    "while": _while,
}
