"""Turning an update of most of an array, such as a stencil's interior, into a choice.

The new values are then computed where they belong. An update computes them first and copies them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._ir._graph import BOOL, Data, Op, Region, Shape, Type, Value, simple_reducer
from .._ir._indices import WINDOW_ATTRIBUTES, IndexFacts
from .._ir._operations import UPDATES
from ._indices import index_facts

_LEAST_SHARE = 0.7
_LEAST_SIZE = 65  # smaller arrays are updated in registers
# The same for an update of every second element or so, which would be stored one by one.
_LEAST_SPACED_SHARE, _LEAST_SPACED_SIZE = 0.2, 1024


class _Grid(NamedTuple):
    """Where an update goes, for each axis of the array."""

    starts: Shape
    steps: Shape
    shape: Shape
    order: Shape | None = None  # of the update's axes, unless those lie as the array's do


def select_interiors(graph: Region) -> Region:
    def is_large(op: Op) -> bool:
        size = op.outputs[0].size
        return size >= _LEAST_SPACED_SIZE and op.inputs[-1].size >= _LEAST_SPACED_SHARE * size

    facts = index_facts(graph, [op for op in graph.walk() if op.name == "scatter" and is_large(op)])

    def rewritten(op: Op) -> Iterator[Op]:
        grid = None
        if op.name in UPDATES and len(op.outputs) == 1 and (not op.regions or _is_simple(op)):
            grid = _window(op) or (_spaced(op, facts[op]) if op in facts else None)
        if grid is None:
            yield op.within(lambda x: x.with_ops(new for old in x.ops for new in rewritten(old)))
        else:
            yield from _as_choice(op, grid)

    return graph.with_ops(new for op in graph.ops for new in rewritten(op))


def _is_simple(op: Op) -> bool:
    (region,) = op.regions
    return bool(simple_reducer(region)) or region.results == region.params[1:]


def _as_choice(op: Op, grid: _Grid) -> Iterator[Op]:
    x, update, (starts, steps, shape, order) = op.inputs[0], _update(op)[0], grid

    def padded(value: Value) -> Iterator[Op]:
        yield (zero := _constant(np.zeros((), value.dtype)))
        attributes = {"edge_padding_low": starts, "interior_padding": tuple(n - 1 for n in steps)}
        types = [Type(op.shape, value.dtype)]
        yield Op("pad", [value, *zero.outputs], types, attributes, (), [shape, ()])

    if order is not None:
        types = [Type(tuple(op.shapes[-1][axis] for axis in order), x.dtype)]
        yield (
            moved := Op("transpose", [update], types, {"permutation": order}, (), op.shapes[-1:])
        )
        (update,) = moved.outputs
    if op.regions and (name := simple_reducer(op.regions[0])):
        attributes = {"start_indices": starts, "strides": steps}
        yield (old := Op("slice", [x], [Type(shape, x.dtype)], attributes, (), [op.shape]))
        yield (new := Op(name, [*old.outputs, update], [update.type]))
        (update,) = new.outputs
    yield (true := _constant(np.ones((), bool)))
    attributes = {"broadcast_dimensions": ()}
    yield (everywhere := Op("broadcast_in_dim", true.outputs, [Type(shape, BOOL)], attributes))
    inside, values = (list(padded(value)) for value in (*everywhere.outputs, update))
    yield from (*inside, *values)
    inputs = [*inside[-1].outputs, *values[-1].outputs, x]
    yield Op("select", inputs, [x.type], outputs=op.outputs)


def _spaced(op: Op, facts: Sequence[IndexFacts]) -> _Grid | None:
    """The grid of a scatter each of whose indices runs evenly along one axis of the update."""
    windows, dropped, batch, _, indexed = (op[x] for x in WINDOW_ATTRIBUTES["scatter"])
    given, rank = op.shapes[-1], len(op.shape)
    inner = (axis for axis in range(rank) if axis not in dropped)
    sources = {axis: own for axis, own in zip(inner, windows, strict=False) if given[own] > 1}
    outer, starts, steps = (
        [i for i in range(len(given)) if i not in windows],
        [0] * rank,
        [1] * rank,
    )
    for axis, (_, line, _) in zip(indexed, facts, strict=True):
        if batch or line is None:
            return None
        starts[axis], runs = (
            line[0],
            [(own, n) for own, n in zip(outer, line[1:], strict=True) if n],
        )
        if runs and (len(runs) > 1 or axis in sources or runs[0][1] < 0):
            return None
        if runs:
            sources[axis], steps[axis] = runs[0]
    order = [sources[axis] for axis in sorted(sources)]
    shape = tuple(given[sources[axis]] if axis in sources else 1 for axis in range(rank))
    ends = zip(starts, steps, shape, op.shape, strict=True)
    if max(steps) == 1 or sorted(order) != [i for i, size in enumerate(given) if size > 1]:
        return None
    if any(start + (count - 1) * step >= size for start, step, count, size in ends):
        return None
    whole = (*order, *(i for i, size in enumerate(given) if size == 1))
    return _Grid(tuple(starts), tuple(steps), shape, None if order == sorted(order) else whole)


def _constant(data: Data) -> Op:
    return Op("constant", [], [Type((), data.dtype)], {"value": data})


def _update(op: Op) -> tuple[Value, Shape]:
    """The new values, and their shape with an axis for each of the array's."""
    if op.name == "dynamic_update_slice":
        return op.inputs[1], op.shapes[1]
    dropped = (*op["inserted_window_dims"], *op["input_batching_dims"])
    sizes = (op.shapes[2][axis] for axis in op["update_window_dims"])
    return op.inputs[2], tuple(
        1 if axis in dropped else next(sizes) for axis in range(len(op.shape))
    )


def _window(op: Op) -> _Grid | None:
    """The grid of an update that is one large window at a known place within the array."""
    (update, shape), whole = _update(op), op.outputs[0]
    if whole.size < _LEAST_SIZE or not _LEAST_SHARE * whole.size <= update.size == np.prod(shape):
        return None
    if op.name == "scatter":
        axes, numbers = op["scattered_dims_to_operand_dims"], _numbers(op.inputs[1:2])
    else:
        axes, numbers = range(len(shape)), _numbers(op.inputs[2:])
    if numbers is None or len(numbers) != len(axes):
        return None
    starts = tuple(dict(zip(axes, numbers, strict=True)).get(axis, 0) for axis in range(len(shape)))
    fits = all(
        0 <= start <= size - n for start, size, n in zip(starts, op.shape, shape, strict=True)
    )
    return _Grid(starts, (1,) * len(shape), shape) if fits else None


def _numbers(values: list[Value]) -> list[int] | None:
    found: list[int] = []
    for value in values:
        joined = value.made_by("concatenate")
        if (constant := value.made_by("constant")) is not None:
            found += constant["value"].ravel().tolist()
        elif value.bounds is not None and value.bounds[0] == value.bounds[1]:
            found += [value.bounds[0]] * value.size
        elif joined is not None and (parts := _numbers(joined.inputs)) is not None:
            found += parts
        else:
            return None
    return found
