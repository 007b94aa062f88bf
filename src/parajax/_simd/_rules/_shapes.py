"""Operations that put elements in other places, all of which are known when compiling."""

import itertools

from .._emitter import Emitter
from .._graph import Op
from .._lanes import _arrays, _index
from .._lanes._arrays import Tensor
from .._lanes._index import Index, Position
from .._lanes._scalar import Scalar

_MOST_COPIES = 4


def constant(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    return [_arrays.constant(emitter.memory, op["value"])]


def iota(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    def element(position: Position) -> Scalar:
        return _index.scalar(emitter.builder, position[op["iota_dimension"]]).to(op.types[0].dtype)

    return [emitter.lazy(op, element, [])]


def reshape(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    return [inputs[0].reshape(op.shape)]


def broadcast_in_dim(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    x = emitter.reusable(inputs[0]) if op.outputs[0].size > inputs[0].size else inputs[0]
    axes = list(zip(op["broadcast_dimensions"], x.shape, strict=True))
    return [emitter.lazy(op, lambda at: x.at(tuple(0 if n == 1 else at[i] for i, n in axes)), [x])]


def transpose(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    axes = [op["permutation"].index(axis) for axis in range(len(op.shape))]
    return [emitter.lazy(op, lambda at: inputs[0].at(tuple(at[axis] for axis in axes)), inputs)]


def slice_(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    def element(position: Position) -> Scalar:
        axes = zip(position, op["strides"], op["start_indices"], strict=True)
        return inputs[0].at(tuple(index * stride + start for index, stride, start in axes))

    return [emitter.lazy(op, element, inputs)]


def reverse(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    def element(position: Position) -> Scalar:
        axes = enumerate(zip(position, op.shape, strict=True))
        return inputs[0].at(tuple(n - 1 - i if k in op["dimensions"] else i for k, (i, n) in axes))

    return [emitter.lazy(op, element, inputs)]


def concatenate(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    builder, axis = emitter.builder, op["dimension"]
    pieces = [x for x in inputs if x.size]
    stops = list(itertools.accumulate(x.shape[axis] for x in pieces))
    size, cost = op.outputs[0].size, _arrays.joint_cost(pieces)
    copies = sum(x.copies for x in pieces)
    if size <= _arrays.MOST_IN_REGISTERS and _arrays.unrolls(max(x.size for x in pieces), cost):
        pieces = [emitter.registers(x, x.elements()) for x in pieces]
    elif len(pieces) > 4 or cost > 8 or copies > _MOST_COPIES:
        # A loop that cannot be cut at the seams would compute every piece at every position.
        whole = emitter.stored(op.outputs[0], op.shape)
        for piece, stop in zip(pieces, stops, strict=True):
            _copy_into(whole, piece, axis, stop - piece.shape[axis])
        return [whole]

    def element(position: Position) -> Scalar:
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
    if isinstance(result, _arrays.Lazy):
        result.copies = copies
    return [result]


def _copy_into(whole: _arrays.Stored, piece: Tensor, axis: int, start: int) -> None:
    def copy(at: Position) -> None:
        whole.set((*at[:axis], at[axis] + start, *at[axis + 1 :]), piece.at(at))

    unroll = isinstance(piece, _arrays.Registers)
    _index.for_each(
        whole.builder, piece.shape, copy, unroll=unroll, cut=_arrays.may_cut(piece.cost)
    )


def locate_in_padded(
    x: Tensor, position: Position, spacing: tuple[int, ...]
) -> "tuple[Scalar, Position | None]":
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


def padded(x: Tensor, filler: Scalar, position: Position, spacing: tuple[int, ...]) -> Scalar:
    inside, source = locate_in_padded(x, position, spacing)
    return filler if source is None else inside.select(x.at(source), filler)


def pad(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    x, filler = inputs[0], inputs[1].at(())
    spacing = tuple(gap + 1 for gap in op["interior_padding"])
    x = emitter.reusable(x) if op.outputs[0].size > 1.5 * x.size else x

    def element(position: Position) -> Scalar:
        shifted = (i - low for i, low in zip(position, op["edge_padding_low"], strict=True))
        return padded(x, filler, tuple(shifted), spacing)

    return [emitter.lazy(op, element, [x], 0.5)]
