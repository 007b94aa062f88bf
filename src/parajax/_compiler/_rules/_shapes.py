"""Operations that put elements in other places, all of which are known when compiling."""

import itertools

from .._codegen import _index, _packing, _tensors
from .._codegen._emitter import Emitter
from .._codegen._index import Index, Position
from .._codegen._tensors import Lazy, Tensor
from .._ir._graph import Op
from .._llvm._values import Expr

_MOST_COPIES = 4
_WORTH_PACKING = 8


def constant(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    return [_tensors.constant(emitter.memory, op["value"])]


def iota(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    def element(position: Position) -> Expr:
        return _index.scalar(emitter.builder, position[op["iota_dimension"]]).to(op.types[0].dtype)

    return [emitter.lazy(op, element, [])]


def reshape(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    (x,) = inputs
    if isinstance(x, Lazy) and not x.varying and emitter.builder.one_row:
        # Through a division, the lanes would lose track of being neighbours.
        (x,) = emitter.computed([x], any_order=False)
    return [x.reshape(op.shape)]


def broadcast_in_dim(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    (x,), output = inputs, op.outputs[0]
    if output.size >= _WORTH_PACKING * x.size and (axis := _long_axis(x)) is not None:
        x = _packing.packed(emitter.memory, x, axis)
    elif output.size > x.size:
        x = emitter.reusable(x)
    axes = list(zip(op["broadcast_dimensions"], x.shape, strict=True))
    runs = {to: (axis, 1) for axis, (to, size) in enumerate(axes) if size != 1}
    strides = _tensors.moved(x.strides, list(map(runs.get, range(len(op.shape)))))

    def element(at: Position) -> Expr:
        return x.at(tuple(0 if size == 1 else at[to] for to, size in axes))

    return [emitter.lazy(op, element, [x], 0, strides)]


def _long_axis(x: Tensor) -> int | None:
    """For points with a few coordinates each, the axis of the points, unless that is dense."""
    long = [axis for axis, size in enumerate(x.shape) if size > 1]
    if x.varying or not x.builder.one_row or len(long) < 2 or x.shape[long[-1]] > 4:
        return None
    axis = long[-2]
    dense = not x.pending and all(abs(strides[axis]) <= 1 for strides in x.strides)
    return axis if x.shape[axis] >= _WORTH_PACKING and not dense else None


def transpose(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    view = _tensors.transposed(inputs[0], op["permutation"])
    return [emitter.lazy(op, view.at, inputs, 0, view.strides)]


def slice_(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    def element(position: Position) -> Expr:
        axes = zip(position, op["strides"], op["start_indices"], strict=True)
        return inputs[0].at(tuple(index * stride + start for index, stride, start in axes))

    strides = _tensors.moved(inputs[0].strides, list(enumerate(op["strides"])))
    return [emitter.lazy(op, element, inputs, 0, strides)]


def reverse(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    def element(position: Position) -> Expr:
        axes = enumerate(zip(position, op.shape, strict=True))
        return inputs[0].at(tuple(n - 1 - i if k in op["dimensions"] else i for k, (i, n) in axes))

    steps = [(axis, -1 if axis in op["dimensions"] else 1) for axis in range(len(op.shape))]
    return [emitter.lazy(op, element, inputs, 0, _tensors.moved(inputs[0].strides, steps))]


def concatenate(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    builder, axis = emitter.builder, op["dimension"]
    pieces = [x for x in inputs if x.size]
    stops = list(itertools.accumulate(x.shape[axis] for x in pieces))
    size, cost = op.outputs[0].size, _tensors.joint_cost(pieces)
    copies = sum(x.copies for x in pieces)
    if size <= _tensors.MOST_IN_REGISTERS and _tensors.fits_registers(
        builder, max(x.size for x in pieces), cost
    ):
        pieces = [emitter.registers(x, x.elements()) for x in pieces]
    elif "is_index" in op.attributes:
        pass  # each piece is read by itself
    elif len(pieces) > 4 or cost > 8 or copies > _MOST_COPIES:
        # A loop that cannot be partitioned would compute every piece at every position.
        whole = _tensors.Stored(builder, op.shape, emitter.destination(op.outputs[0]).buffer)
        for piece, stop in zip(pieces, stops, strict=True):
            _copy_into(whole, piece, axis, stop - piece.shape[axis])
        return [whole]

    def element(position: Position) -> Expr:
        choices = []
        for piece, stop in zip(pieces, stops, strict=True):
            inside, length = _index.below(builder, position[axis], stop), piece.shape[axis]
            if inside.const is None or inside.const:
                index = _index.clamp(builder, position[axis] - (stop - length), length - 1)
                choices.append((inside, piece.at((*position[:axis], index, *position[axis + 1 :]))))
            if inside.const:
                break
        value = choices.pop()[1]
        for inside, other in reversed(choices):
            value = inside.select(other, value)
        return value

    result = emitter.lazy(op, element, pieces, 0.5)
    if isinstance(result, _tensors.Lazy):
        result.copies, result.is_piecewise = copies, True
    return [result]


def _copy_into(whole: _tensors.Stored, piece: Tensor, axis: int, start: int) -> None:
    def copy(at: Position) -> None:
        whole.set((*at[:axis], at[axis] + start, *at[axis + 1 :]), piece.at(at))

    _tensors.for_each([piece], [whole], copy, unroll=isinstance(piece, _tensors.Registers))


def locate_in_padded(
    x: Tensor, position: Position, spacing: tuple[int, ...]
) -> "tuple[Expr, Position | None]":
    """With `spacing` between the elements of `x`: whether one is at `position`, and which."""
    builder = x.builder
    inside = _index.scalar(builder, 0).eq(0)
    source: list[Index] = []
    for index, size, step in zip(position, x.shape, spacing, strict=True):
        last = (size - 1) * step
        inside &= ~_index.below(builder, index, 0) & _index.below(builder, index, last + 1)
        if x.size == 0 or (inside.const is not None and not inside.const):
            return inside, None
        quotient, rest = _index.divide(builder, _index.clamp(builder, index, last), step)
        inside &= _index.scalar(builder, rest).eq(0)
        source.append(quotient)
    return inside, tuple(source)


def padded(x: Tensor, filler: Expr, position: Position, spacing: tuple[int, ...]) -> Expr:
    inside, source = locate_in_padded(x, position, spacing)
    return filler if source is None else inside.select(x.at(source), filler)


def pad(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    x, filler = inputs[0], inputs[1].at(())
    spacing = tuple(gap + 1 for gap in op["interior_padding"])
    x = emitter.reusable(x) if op.outputs[0].size > 1.5 * x.size else x

    def element(position: Position) -> Expr:
        shifted = (i - low for i, low in zip(position, op["edge_padding_low"], strict=True))
        return padded(x, filler, tuple(shifted), spacing)

    result = emitter.lazy(op, element, [x], 0.5)
    result.is_piecewise = isinstance(result, Lazy)
    return [result]
