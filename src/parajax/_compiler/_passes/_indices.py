"""Telling each gather and scatter what is known of its indices, so that its rule can do less."""

import collections
import operator
from collections.abc import Callable, Sequence

import numpy as np

from .._ir._graph import Data, Op, Region, Value
from .._ir._indices import WINDOW_ATTRIBUTES, IndexFacts, indices_of, indices_place

_MOST_EVALUATED = 1 << 21  # elements
_LEAST_STUDIED = 5  # fewer indices are in registers, where the builder sees their values
_COMPARISONS = {name: getattr(operator, name.lower()) for name in "LT LE GT GE EQ NE".split()}


def _broadcast(op: Op, x: Data) -> Data:
    sizes = dict(zip(op["broadcast_dimensions"], x.shape, strict=True))
    ordered = x.transpose(np.argsort(op["broadcast_dimensions"]))
    return ordered.reshape([sizes.get(axis, 1) for axis in range(len(op.shape))])


def _iota(op: Op) -> Data:
    axis = op["iota_dimension"]
    return np.arange(op.shape[axis]).reshape(-1, *[1] * (len(op.shape) - axis - 1))


def _slice(op: Op, x: Data) -> Data:
    axes = zip(op["start_indices"], op["strides"], op.shape, strict=True)
    return x[tuple(slice(start, start + n * step, step) for start, step, n in axes)]


def _plain(function: Callable[..., Data]) -> Callable[..., Data]:
    return lambda _, *inputs: function(*inputs)


def _for_naturals(function: Callable[..., Data]) -> Callable[..., Data | None]:
    return lambda _, x, y: function(x, y) if x.min() >= 0 and y.min() > 0 else None


# On integers and flags. Each result is then broadcast to the operation's type.
_EVALUATORS: dict[str, Callable[..., Data | None]] = {
    "add": _plain(np.add),
    "and": _plain(np.bitwise_and),
    "broadcast_in_dim": _broadcast,
    "compare": lambda op, x, y: _COMPARISONS[op["direction"]](x, y),
    "concatenate": lambda op, *xs: np.concatenate(xs, op["dimension"]),
    "constant": lambda op: op["value"].reshape(op.shape),
    "convert": lambda _, x: x,
    "divide": _for_naturals(np.floor_divide),
    "iota": _iota,
    "maximum": _plain(np.maximum),
    "minimum": _plain(np.minimum),
    "multiply": _plain(np.multiply),
    "remainder": _for_naturals(np.remainder),
    "reshape": lambda op, x: x.reshape(op.shape),
    "reverse": lambda op, x: np.flip(x, op["dimensions"]),
    "select": _plain(np.where),
    "slice": _slice,
    "subtract": _plain(np.subtract),
    "transpose": lambda op, x: x.transpose(op["permutation"]),
}


def index_facts(graph: Region, users: Sequence[Op]) -> dict[Op, tuple[IndexFacts, ...]]:
    """What is known of the indices of some of a graph's gathers and scatters."""
    parts = {op: _parts(op) for op in users}
    wanted = {x for own in parts.values() for x in own}
    data = _evaluated(list(graph.walk()), wanted) if users else {}
    return {op: _facts(op, parts[op], data) for op in users}


def study_indices(graph: Region) -> Region:
    ops = list(graph.walk())
    indexing = (op for op in ops if op.name in WINDOW_ATTRIBUTES)
    users = index_facts(graph, [op for op in indexing if indices_of(op).size >= _LEAST_STUDIED])
    if not users:
        return graph
    uses = collections.Counter(x for op in ops for x in op.inputs)
    uses.update(
        x for region in (graph, *(x for op in ops for x in op.regions)) for x in region.results
    )
    uses.subtract(indices_of(op) for op in users if _parts(op) != [indices_of(op)])

    def marked(op: Op) -> Op:
        if op.name == "concatenate" and not uses[op.outputs[0]]:
            return op.but(attributes=op.attributes | {"is_index": True})
        if op in users:
            return op.but(attributes=op.attributes | {"facts": users[op]})
        return op.within(lambda region: region.with_ops(map(marked, region.ops)))

    return graph.with_ops(map(marked, graph.ops))


def _parts(op: Op) -> list[Value]:
    """The array for each part of its indices, or else the one that has all parts."""
    indices, shape = indices_of(op), op.shapes[indices_place(op)]
    if (joined := indices.made_by("concatenate")) is None or joined.shape != shape:
        return [indices]
    is_split = joined["dimension"] == op["index_vector_dim"]
    return (
        joined.inputs
        if is_split and {x[joined["dimension"]] for x in joined.shapes} == {1}
        else [indices]
    )


def _evaluated(ops: list[Op], wanted: set[Value]) -> dict[Value, Data]:
    """The content of those `wanted` values that follow from constants alone."""
    known: set[Value] = set()
    for op in ops:
        if op.name in _EVALUATORS and known.issuperset(op.inputs):
            known.update(
                x for x in op.outputs if x.dtype.kind in "biu" and 0 < x.size <= _MOST_EVALUATED
            )
    needed, data = wanted & known, dict[Value, Data]()
    for op in reversed(ops):
        needed.update(op.inputs if op.outputs and op.outputs[0] in needed else ())
    for op in ops:
        if op.outputs and op.outputs[0] in needed and all(x in data for x in op.inputs):
            inputs = (data[x].reshape(shape) for x, shape in zip(op.inputs, op.shapes, strict=True))
            if (found := _EVALUATORS[op.name](op, *inputs)) is not None:
                data[op.outputs[0]] = np.broadcast_to(
                    np.asarray(found).astype(op.types[0].dtype), op.shape
                )
    return data


def _facts(op: Op, parts: list[Value], data: dict[Value, Data]) -> tuple[IndexFacts, ...]:
    count, vector = len(op[WINDOW_ATTRIBUTES[op.name][-1]]), op["index_vector_dim"]
    shape = op.shapes[indices_place(op)]
    outer = shape[:vector] + shape[vector + 1 :]

    def of_part(part: int) -> IndexFacts:
        value = parts[part % len(parts)]
        if value not in data:
            return IndexFacts(value.bounds)
        own = data[value] if len(parts) == count else data[value].reshape(shape).take(part, vector)
        return _of_data(own.reshape(outer))

    return tuple(map(of_part, range(count)))


def _of_data(data: Data) -> IndexFacts:
    low, high = int(data.min()), int(data.max())
    if low < 0 or high >= 2**31:
        return IndexFacts((low, high))
    data = data.astype(np.int32)
    steps = [np.diff(data, axis=axis) for axis in range(data.ndim)]
    if all(not x.size or x.min() == x.max() for x in steps):
        line = int(data.flat[0]), *(int(x.flat[0]) if x.size else 0 for x in steps)
        return IndexFacts((low, high), line)
    last = [x for x in steps if x.size][-1]
    return IndexFacts((low, high), None, bool(last.min() >= 0 and last.max() <= 1))
