"""Turning an update of most of an array, such as a stencil's interior, into a choice.

The new values are then computed where they belong. An update computes them first and copies them.
"""

from collections.abc import Iterator

import numpy as np

from .._ir._graph import BOOL, Data, Op, Region, Shape, Type, Value, simple_reducer
from .._ir._operations import UPDATES

_LEAST_SHARE = 0.7
_LEAST_SIZE = 65  # smaller arrays are updated in registers


def select_interiors(region: Region) -> Region:
    return region.with_ops(new for op in region.ops for new in _rewritten(op))


def _rewritten(op: Op) -> Iterator[Op]:
    starts = _starts(op) if op.name in UPDATES and len(op.outputs) == 1 else None
    if starts is None:
        yield op.within(select_interiors)
        return
    x, (update, shape) = op.inputs[0], _update(op)
    ones = (1,) * len(shape)

    def padded(value: Value) -> Iterator[Op]:
        yield (zero := _constant(np.zeros((), value.dtype)))
        attributes = {"edge_padding_low": starts, "interior_padding": (0,) * len(shape)}
        yield Op(
            "pad",
            [value, *zero.outputs],
            [Type(op.shape, value.dtype)],
            attributes,
            (),
            [shape, ()],
        )

    if op.regions and (name := simple_reducer(op.regions[0])):
        attributes = {"start_indices": starts, "strides": ones}
        yield (old := Op("slice", [x], [Type(shape, x.dtype)], attributes, (), [op.shape]))
        yield (new := Op(name, [*old.outputs, update], [update.type]))
        (update,) = new.outputs
    yield (true := _constant(np.ones((), bool)))
    yield (
        everywhere := Op(
            "broadcast_in_dim", true.outputs, [Type(shape, BOOL)], {"broadcast_dimensions": ()}
        )
    )
    inside, values = (list(padded(value)) for value in (*everywhere.outputs, update))
    yield from (*inside, *values)
    inputs = [*inside[-1].outputs, *values[-1].outputs, x]
    yield Op("select", inputs, [x.type], outputs=op.outputs)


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


def _starts(op: Op) -> Shape | None:
    """Where the update starts, if it is one large window at a known place within the array."""
    (update, shape), whole = _update(op), op.outputs[0]
    if whole.size < _LEAST_SIZE or not _LEAST_SHARE * whole.size <= update.size == np.prod(shape):
        return None
    if op.name == "scatter":
        (region,), axes = op.regions, op["scattered_dims_to_operand_dims"]
        if not simple_reducer(region) and region.results != region.params[1:]:
            return None
        numbers = _numbers(op.inputs[1:2])
    else:
        axes, numbers = range(len(shape)), _numbers(op.inputs[2:])
    if numbers is None or len(numbers) != len(axes):
        return None
    starts = tuple(dict(zip(axes, numbers, strict=True)).get(axis, 0) for axis in range(len(shape)))
    fits = all(
        0 <= start <= size - n for start, size, n in zip(starts, op.shape, shape, strict=True)
    )
    return starts if fits else None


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
