"""The rule for `sort`. Its arrays are lines of items, which a network exchanges in pairs.

The lanes are rows, or lie across many short lines, or along one long line.
"""

import itertools
import math
from collections.abc import Sequence

from .._codegen import _folds, _index, _tensors, _vectors
from .._codegen._emitter import Emitter, Mutable
from .._codegen._folds import Merge, State
from .._codegen._index import Index, Position
from .._codegen._tensors import Lazy, Registers, Stored, Tensor
from .._cost._instructions import GATHER, SCATTERED
from .._ir._graph import BOOL, I32, Op, is_straight
from .._llvm._values import Expr
from . import _networks
from ._bitonic import Bitonic
from ._orders import OfValues, Order, order_of

_MOST_UNROLLED = 6  # elements
_LEAST_ALONG = 16  # elements of a line
_MOST_ACROSS = 64


def sort(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    builder, varying = emitter.builder, op.outputs[0].varying
    shape, axis = inputs[0].shape, op["dimension"] % len(op.shape)
    length, others = shape[axis], shape[:axis] + shape[axis + 1 :]
    unroll, selects = inputs[0].size <= _MOST_UNROLLED, op.shape != shape
    has_lanes = not (varying or unroll or selects) and is_straight(op.regions[0])
    is_across = has_lanes and length <= _MOST_ACROSS and max(others, default=0) >= 8
    is_along = has_lanes and not is_across and length >= _LEAST_ALONG
    order = order_of(emitter, op, padded=is_along or selects, in_registers=unroll)
    inputs = [emitter.reusable(x, strictly=True) for x in inputs]

    def item(at: Position) -> State:
        return order.item([x.at(at) for x in inputs], at[axis])

    def source(part: int, like: Expr) -> Tensor:
        found = Lazy(
            builder, shape, like.dtype, varying, lambda at: item(at)[part], inputs, order.cost
        )
        found.strides = _tensors.joint_strides(inputs)
        return found

    sources = list(itertools.starmap(source, enumerate(order.padding)))
    if selects:
        lines = _first_few(emitter, order, sources, axis, op.shape[axis])
    elif is_along:
        lines = _along(emitter, order, sources, axis)
    else:
        lines = _Lines(emitter, sources, axis, length, is_last=not is_across, in_registers=unroll)
        lines.fill(sources)
        _by_network(emitter, order, lines, unroll=unroll)
    if isinstance(order, OfValues) and inputs[0].dtype.kind == "f":
        _restore_ties(emitter, inputs[0], lines)
    views = lines.views()

    def result(number: int, x: Tensor) -> Tensor:
        def element(at: Position) -> Expr:
            def look_up(place: Expr) -> Expr:
                if op.inputs[number].made_by("iota") and x.size == length:
                    return place.to(x.dtype)
                return x.at((*at[:axis], _index.clamped(place, length - 1), *at[axis + 1 :]))

            return order.element([y.at(at) for y in views], number, look_up)

        if unroll:
            return Registers(
                emitter.memory,
                op.shape,
                x.dtype,
                varying,
                list(map(element, _tensors.positions(op.shape))),
            )
        cost = 0 if not order.looks_up else SCATTERED if varying else GATHER
        found = Lazy(
            builder, op.shape, x.dtype, varying, element, [*views, *[x] * order.looks_up], cost
        )
        found.strides = views[0].strides
        return found

    return [result(number, x) for number, x in enumerate(inputs)]


class _Lines:
    """Arrays for the items, with `room` for each line, whose axis is their last or their first."""

    def __init__(
        self,
        emitter: Emitter,
        like: Sequence[Tensor],
        axis: int,
        room: int,
        *,
        is_last: bool = True,
        in_registers: bool = False,
    ) -> None:
        shape, self.is_last, self.axis = like[0].shape, is_last, axis
        self.length, self.others = shape[axis], shape[:axis] + shape[axis + 1 :]
        self._axes = sorted(range(len(shape)), key=lambda i: (i == axis) == is_last)
        own = (*self.others, room) if is_last else (room, *self.others)
        self.arrays: list[Mutable] = [
            Registers(
                emitter.memory,
                own,
                x.dtype,
                x.varying,
                [emitter.builder.constant(0, x.dtype)] * x.size,
            )
            if in_registers
            else emitter.stored(x, own)
            for x in like
        ]

    def _place(self, line: Position, index: Index) -> Position:
        return (*line, index) if self.is_last else (index, *line)

    def get(self, line: Position, index: Index) -> State:
        return [x.get(self._place(line, index)) for x in self.arrays]

    def set(self, line: Position, index: Index, item: State, mask: Expr | None = None) -> None:
        for array, value in zip(self.arrays, item, strict=True):
            array.set(self._place(line, index), value, mask)

    def outside(self, line: Position, index: Index) -> Position:
        """The position in the sort's own arrays."""
        return *line[: self.axis], index, *line[self.axis :]

    def fill(self, sources: Sequence[Tensor]) -> None:
        moved = [_tensors.transposed(x, self._axes) for x in sources]

        def copy(at: Position) -> None:
            for array, value in zip(self.arrays, [x.at(at) for x in moved], strict=True):
                array.set(at, value)

        _tensors.for_each(moved, self.arrays, copy, unroll=isinstance(self.arrays[0], Registers))

    def views(self) -> list[Tensor]:
        """The arrays with the axes of the sort's own."""
        back = sorted(range(len(self._axes)), key=self._axes.__getitem__)
        return [_tensors.transposed(x, back) for x in self.arrays]


def _by_network(emitter: Emitter, order: Order, lines: _Lines, *, unroll: bool) -> None:
    builder = emitter.builder

    def one_line(line: Position) -> None:
        def exchange(i: Index, j: Index) -> None:
            low, high = order.exchange(lines.get(line, i), lines.get(line, j))
            lines.set(line, i, low)
            lines.set(line, j, high)

        _networks.for_each_pair(emitter.memory, lines.length, exchange, unroll=unroll)

    vectorized, strides = None, [_vectors.row_major(lines.others)]
    if not lines.is_last:
        dtype = _tensors.widest(lines.arrays)
        vectorized = _vectors.vectorization(builder, lines.others, dtype, 8, strides, strides)
    if vectorized is None:
        _index.for_each(builder, lines.others, one_line, unroll=unroll)
    else:
        _vectors.for_each(builder, lines.others, vectorized, one_line, 8, partition=False)


def _pad(order: Order, lines: _Lines, line: Position, start: int) -> None:
    builder, room = lines.arrays[0].builder, lines.arrays[0].shape[-1]
    _index.repeat(builder, start, room, lambda i: lines.set(line, i, order.padding))


def _along(emitter: Emitter, order: Order, sources: Sequence[Tensor], axis: int) -> _Lines:
    network = Bitonic(emitter.builder, order, sources[0].shape[axis])
    lines = _Lines(emitter, sources, axis, network.room)
    lines.fill(sources)
    buffers = [x.buffer for x in lines.arrays if isinstance(x, Stored)]

    def one_line(line: Position) -> None:
        _pad(order, lines, line, lines.length)
        network.write(emitter, buffers, _index.flatten(line, lines.others) * network.room)

    _index.for_each(emitter.builder, lines.others, one_line)
    return lines


def _first_few(
    emitter: Emitter, order: Order, sources: Sequence[Tensor], axis: int, count: int
) -> _Lines:
    """Keep the first `count` items so far in order. Few later ones come before the last of them."""
    builder, lines = emitter.builder, _Lines(emitter, sources, axis, count)
    varying = sources[0].varying
    items = sources if varying else emitter.computed(sources)
    early = count * (builder.lanes.total if varying else 1)
    chance = min(early * (1 + math.log(max(lines.length / early, 1))) / lines.length, 1)

    def one_line(line: Position) -> None:
        def insert(place: Index, item: State) -> State:
            low, high = order.exchange(lines.get(line, place), item)
            lines.set(line, place, low)
            return high

        def take(index: Index) -> None:
            item = [x.at(lines.outside(line, index)) for x in items]
            with builder.when(
                builder.any(order.swaps(lines.get(line, count - 1), item)), chance=chance
            ):
                _folds.carry(builder, 0, count, item, insert, varying)

        _pad(order, lines, line, 0)
        _index.repeat(builder, 0, lines.length, take)

    _index.for_each(builder, lines.others, one_line)
    return lines


def _restore_ties(emitter: Emitter, x: Tensor, lines: _Lines) -> None:
    """Put back the zeros and the NaNs as they were, in their first order, if any has changed."""
    builder = emitter.builder

    def has_changed(at: Position, state: State) -> State:
        value = x.at(at)
        return [state[0] | value.ne(value) | value.eq(0) & value.view("i").ne(0)]

    merge = Merge.each([builder.constant(False, BOOL)], Expr.__or__, False)
    vectorized = (
        None if x.varying else _vectors.vectorization(builder, x.shape, x.dtype, 4, x.strides)
    )
    if vectorized is None:
        (found,) = _folds.fold(
            builder, x.shape, merge.neutral, has_changed, 4, x.varying, unroll=False
        )
    else:
        (found,) = _folds.across(builder, x.shape, vectorized, has_changed, 4, merge)

    def one_line(line: Position) -> None:
        def count(index: Index, counts: State) -> State:
            value = x.at(lines.outside(line, index))
            return [
                n + flag.to(I32)
                for n, flag in zip(counts, (value < 0, value.eq(value)), strict=True)
            ]

        def put(index: Index, places: State) -> State:
            value = x.at(lines.outside(line, index))
            is_zero, is_nan = value.eq(0), value.ne(value)
            with builder.when(builder.any(is_zero | is_nan)):
                place = _index.clamped(is_zero.select(*places), lines.length - 1)
                lines.set(line, place, [value], is_zero | is_nan)
            return [places[0] + is_zero.to(I32), places[1] + is_nan.to(I32)]

        varying = lines.arrays[0].varying
        firsts = _folds.carry(
            builder, 0, lines.length, [builder.constant(0, I32)] * 2, count, varying
        )
        _folds.carry(builder, 0, lines.length, firsts, put, varying)

    with builder.when(builder.any(found & builder.active), rarely=True):
        _index.for_each(builder, lines.others, one_line)
