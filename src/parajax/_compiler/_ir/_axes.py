"""The axes along which an operation mixes nothing, so that it can be computed row by row.

An array with rows is taken as one of the shape `(outer, rows, stride)`. The stride then says where
the rows lie, also after a reshape has merged their axis with others.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from ._graph import Op, Shape, Type
from ._indices import WINDOW_ATTRIBUTES
from ._operations import DENSE, ELEMENTWISE

# For each input and then each output: its axis, or None if it has none and is needed whole.
Link: TypeAlias = Sequence[int | None]
# The same with strides. That of an array without rows is zero.
Strides: TypeAlias = tuple[int, ...]


@functools.lru_cache(maxsize=4096)
def locate(shape: Shape, stride: int, rows: int) -> list[tuple[int, int, int]] | None:
    """The axes that hold the rows, from the last, each with their stride and number within it."""
    found = []
    for axis in reversed(range(len(shape))):
        size = shape[axis]
        if size and stride % size == 0:
            stride //= size
            continue
        count = min(size // stride, rows)
        if not count or size % (stride * count) or rows % count:
            return None
        found.append((axis, stride, count))
        if (rows := rows // count) == 1:
            return found
        stride = 1
    return None


def row_shape(shape: Shape, stride: int, rows: int) -> Shape:
    counts = {axis: count for axis, _, count in (stride and locate(shape, stride, rows)) or ()}
    return tuple(size // counts.get(axis, 1) for axis, size in enumerate(shape))


def shapes_of(op: Op) -> list[Shape]:
    return [*op.shapes, *(x.shape for x in op.types)]


def split(op: Op, place: int, stride: int, rows: int) -> Strides | None:
    """The strides of all inputs and outputs, if the one at `place` has this one."""
    if op.name == "reshape":
        return (stride, stride) if all(locate(x, stride, rows) for x in shapes_of(op)) else None
    return _along(list(links(op)), shapes_of(op), place, stride, rows)


def fold_over_rows(op: Op, place: int, stride: int, rows: int) -> Strides | None:
    """The same for a reduction or a product whose sum runs over the rows."""
    summed: list[Link] = []
    if op.name == "reduce" and len(op.outputs) == 1:
        summed = [(axis, None, None) for axis in op["dimensions"]]
    elif op.name == "dot_general":
        pairs = zip(op["lhs_contracting_dimensions"], op["rhs_contracting_dimensions"], strict=True)
        summed = [(*pair, None) for pair in pairs]
    return _along(summed, shapes_of(op), place, stride, rows) if summed else None


def _along(
    known: Sequence[Link], shapes: Sequence[Shape], place: int, stride: int, rows: int
) -> Strides | None:
    """Rows that span several axes must do so in one order in each array that has any of them."""
    pieces, by_axis = locate(shapes[place], stride, rows), {x[place]: x for x in known}
    if pieces is None or any(0 in x for x in shapes) or any(x[0] not in by_axis for x in pieces):
        return None
    strides = []
    for i, shape in enumerate(shapes):
        own = [(by_axis[axis][i], within, count) for axis, within, count in pieces]
        last, within, _ = own[0]
        strides.append(0 if last is None else within * stride_of(shape, last))
        if any(x[0] is not None for x in own) and (
            last is None or locate(shape, strides[-1], rows) != own
        ):
            return None
    return tuple(strides)


def stride_of(shape: Shape, axis: int) -> int:
    return math.prod(shape[axis + 1 :])


def for_one_row(op: Op, strides: Strides, rows: int) -> dict[str, object]:
    """The fields in which the operation on one row differs, apart from its values and regions."""
    shapes = [row_shape(x, n, rows) for x, n in zip(shapes_of(op), strides, strict=True)]
    attributes, count = dict(op.attributes), len(op.inputs)
    if "slice_sizes" in attributes:
        attributes["slice_sizes"] = tuple(map(min, op["slice_sizes"], shapes[0]))
    types = [Type(shape, x.dtype) for shape, x in zip(shapes[count:], op.types, strict=True)]
    return {"shapes": shapes[:count], "types": types, "attributes": attributes}


def links(op: Op) -> Iterator[Link]:
    """Each axis that all of an operation's outputs have, and along which nothing mixes."""
    if op.name in ELEMENTWISE:
        return _in_place(op, lambda _: True)
    return _LINKS[op.name](op) if op.name in _LINKS else iter(())


def _in_place(op: Op, keeps: Callable[[int], bool]) -> Iterator[Link]:
    """Axes that have one number and one size in all arrays. Other inputs are scalars."""
    shapes = shapes_of(op)
    for axis, size in enumerate(op.shape):
        if keeps(axis) and all(x[axis : axis + 1] == (size,) for x in shapes if x):
            yield [axis if x else None for x in shapes]


def _broadcast(op: Op) -> Iterator[Link]:
    sources = {to: axis for axis, to in enumerate(op["broadcast_dimensions"])}
    for axis, size in enumerate(op.shape):
        own = sources.get(axis)
        yield own if own is not None and op.shapes[0][own] == size else None, axis


def _pad(op: Op) -> Iterator[Link]:
    return _in_place(op, lambda i: op["edge_padding_low"][i] == op["interior_padding"][i] == 0)


def _reduce(op: Op) -> Iterator[Link]:
    kept = (axis for axis in range(len(op.shapes[0])) if axis not in op["dimensions"])
    for own, axis in enumerate(kept):
        yield [*(axis if x else None for x in op.shapes), *[own] * len(op.outputs)]


def _reduce_window(op: Op) -> Iterator[Link]:
    def is_untouched(axis: int) -> bool:
        names = "window_dimensions", "window_strides", "base_dilations"
        padding = op.attributes.get("padding", ())[2 * axis : 2 * axis + 2]
        return not any(padding) and all(op[x][axis] == 1 for x in names if op.attributes.get(x))

    return _in_place(op, is_untouched)


def _dot_general(op: Op) -> Iterator[Link]:
    batch = [op[f"{side}_batching_dimensions"] for side in ("lhs", "rhs")]
    summed = [op[f"{side}_contracting_dimensions"] for side in ("lhs", "rhs")]
    left, right = (
        [axis for axis in range(len(shape)) if axis not in (*own, *others)]
        for shape, own, others in zip(op.shapes, batch, summed, strict=True)
    )
    pairs = [*zip(*batch, strict=True), *((x, None) for x in left), *((None, x) for x in right)]
    return ((*pair, axis) for axis, pair in enumerate(pairs))


def _convolution(op: Op) -> Iterator[Link]:
    if op["batch_group_count"] == 1:
        yield op["input_batch_dimension"], None, op["output_batch_dimension"]


def _windows(op: Op, indices: Shape, windows: Shape) -> Iterator[tuple[int | None, ...]]:
    """The links of a gather or a scatter, for its array, its indices and its windows."""
    axes, dropped, batch, index_batch, indexed = (op[x] for x in WINDOW_ATTRIBUTES[op.name])
    listing = (axis for axis in range(len(indices)) if axis != op["index_vector_dim"])
    outer = (axis for axis in range(len(windows)) if axis not in axes)
    for own, axis in zip(listing, outer, strict=True):
        yield dict(zip(index_batch, batch, strict=True)).get(own), own, axis
    inner = (i for i in range(len(op.shapes[0])) if i not in dropped and i not in batch)
    for own, axis in zip(inner, axes, strict=True):
        # A gather moves a window that is as long as the axis to its start. A scatter drops it.
        if windows[axis] == op.shapes[0][own] and (op.name == "gather" or own not in indexed):
            yield own, None, axis


def _scatter(op: Op) -> Iterator[Link]:
    count = len(op.outputs)
    for own, index, axis in _windows(op, op.shapes[count], op.shapes[-1]):
        if own is not None:
            yield [*[own] * count, index, *[axis] * count, *[own] * count]


def _leading(op: Op, count: int) -> Iterator[Link]:
    """The first axes, which all arrays have in common."""
    shapes = shapes_of(op)
    for axis in range(count):
        if all(x[: axis + 1] == shapes[0][: axis + 1] for x in shapes):
            yield [axis] * len(shapes)


def _butterflies(op: Op) -> Iterator[Link]:
    return ([axis, axis, *[None] * (len(op.inputs) - 2), axis, axis] for axis in (0, 3))


_LINKS: dict[str, Callable[[Op], Iterator[Link]]] = {
    **dict.fromkeys(DENSE, lambda op: _leading(op, len(op.shapes[0]) - 2)),
    **dict.fromkeys(
        ("dynamic_slice", "dynamic_update_slice"), lambda op: _in_place(op, lambda _: True)
    ),
    "bitcast_convert": lambda op: _leading(op, min(len(op.shapes[0]), len(op.shape))),
    "broadcast_in_dim": _broadcast,
    "butterflies": _butterflies,
    "concatenate": lambda op: _in_place(op, lambda axis: axis != op["dimension"]),
    "convolution": _convolution,
    "dot_general": _dot_general,
    "gather": lambda op: _windows(op, op.shapes[1], op.shape),
    "gttrf": lambda op: _leading(op, len(op.shapes[0]) - 1),
    "gttrs": lambda op: _leading(op, len(op.shapes[0]) - 2),
    "iota": lambda op: _in_place(op, lambda axis: axis != op["iota_dimension"]),
    "pad": _pad,
    "reduce": _reduce,
    "reduce_window": _reduce_window,
    "reverse": lambda op: _in_place(op, lambda axis: axis not in op["dimensions"]),
    "scatter": _scatter,
    "slice": lambda op: _in_place(op, lambda axis: op["strides"][axis] == 1),
    "sort": lambda op: _in_place(op, lambda axis: axis != op["dimension"] % len(op.shape)),
    "transpose": lambda op: ((own, axis) for axis, own in enumerate(op["permutation"])),
}
