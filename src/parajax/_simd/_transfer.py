"""Moving rows between the caller's arrays and the lanes, and adding up the lanes."""

import functools
from collections.abc import Sequence

import numpy as np

from ._emitter import Emitter
from ._graph import BOOL, F64, Value
from ._lanes import _folds, _index, _math
from ._lanes._arrays import Stored, Tensor
from ._lanes._index import Index, Position
from ._lanes._memory import Buffer, advance
from ._lanes._scalar import Scalar

_MOST_INTERLEAVED = 4  # elements in a row


class Column:
    """An array of the caller's with its rows first, and the lanes' own copy of their rows."""

    def __init__(self, emitter: Emitter, value: Value, pointer: Scalar) -> None:
        self._builder, self._pointer, self._size = emitter.builder, pointer, value.size
        self.staged = emitter.stored(value, varying=True)
        self._dtype = np.dtype(np.uint8) if value.dtype == BOOL else value.dtype

    def _row(self, row: Index) -> Scalar:
        return advance(self._builder, self._pointer, row, self._size * self._dtype.itemsize)

    def copy_one(self, row: Index, lane: Index, *, inward: bool) -> None:
        builder, width = self._builder, self._builder.lanes.total
        outside, inside = (
            Buffer(builder, pointer, self._size, self._dtype, False)
            for pointer in (self._row(row), self.staged.buffer.pointer)
        )

        def copy(position: Position) -> None:
            own, theirs = position[0] * width + lane, position[0]
            if inward:
                inside.store(own, outside.load(theirs, settled=False))
            else:
                outside.store(theirs, inside.load(own, settled=False))

        _index.for_each(builder, [self._size], copy, unroll=self._size <= 8)

    def copy_all(self, first: Index, *, inward: bool) -> None:
        """Copy a row for each lane, from `first` on."""
        builder, size, lanes = self._builder, self._size, self._builder.lanes
        if 0 < size <= _MOST_INTERLEAVED:
            self._interleave(first, inward)
        elif size >= lanes.per_part:
            _index.repeat(builder, 0, lanes.parts, lambda k: self._transpose(first, k, inward))
        else:
            _index.repeat(
                builder, 0, lanes.total, lambda i: self.copy_one(first + i, i, inward=inward)
            )

    def _transpose(self, first: Index, part: Index, inward: bool) -> None:
        """Copy one part's wide rows, in squares. The last square may overlap the one before."""
        builder, lanes, itemsize = self._builder, self._builder.lanes, self._dtype.itemsize
        count = lanes.per_part
        type_ = builder.vector(builder.type(self._dtype))

        def square(number: Index) -> None:
            start = _index.clamp(builder, number * count, self._size - count)
            outside = self._pointer, (first + part * count) * self._size + start, self._size
            inside = self.staged.buffer.pointer, start * lanes.total + part * count, lanes.total
            sources, targets = (
                [advance(builder, base, at + i * step, itemsize).parts[0] for i in range(count)]
                for base, at, step in ((outside, inside) if inward else (inside, outside))
            )
            lines = [self._write(f"load {type_}, ptr {x}, align {itemsize}") for x in sources]
            for bit in (1 << k for k in range(count.bit_length() - 1)):
                low = [j + (count - bit if j & bit else 0) for j in range(count)]
                picks = low, [j + bit for j in low]
                lines = [
                    self._shuffle(type_, lines[i & ~bit], lines[i | bit], picks[bool(i & bit)])
                    for i in range(count)
                ]
            for line, target in zip(lines, targets, strict=True):
                builder.do(f"store {type_} {line}, ptr {target}, align {itemsize}")

        _index.repeat(builder, 0, -(-self._size // count), square)

    def _interleave(self, first: Index, inward: bool) -> None:
        builder, size, lanes = self._builder, self._size, self._builder.lanes
        count, element = lanes.per_part, builder.type(self._dtype)
        one, whole = builder.vector(element), f"<{count * size} x {element}>"
        align = f"align {self._dtype.itemsize}"
        for part in range(lanes.parts):
            rows = self._row(first + part * count).parts[0]
            places = [
                advance(
                    builder,
                    self.staged.buffer.pointer,
                    j * lanes.total + part * count,
                    self._dtype.itemsize,
                )
                for j in range(size)
            ]
            if inward:
                loaded = self._write(f"load {whole}, ptr {rows}, {align}")
                for j, place in enumerate(places):
                    column = self._shuffle(whole, loaded, loaded, range(j, count * size, size))
                    builder.do(f"store {one} {column}, ptr {place.parts[0]}, {align}")
                continue
            merged = "poison"
            for j, place in enumerate(places):
                column = self._write(f"load {one}, ptr {place.parts[0]}, {align}")
                column = self._shuffle(
                    one, column, column, [i // size for i in range(count * size)]
                )
                picks = [i + count * size * (i % size == j) for i in range(count * size)]
                merged = self._shuffle(whole, merged, column, picks)
            builder.do(f"store {whole} {merged}, ptr {rows}, {align}")

    def _write(self, instruction: str) -> str:
        name = self._builder.name()
        self._builder.do(f"{name} = {instruction}")
        return name

    def _shuffle(self, type_: str, a: str, b: str, picks: Sequence[int]) -> str:
        listed = ", ".join(f"i32 {pick}" for pick in picks)
        return self._write(
            f"shufflevector {type_} {a}, {type_} {b}, <{len(picks)} x i32> <{listed}>"
        )


class Total:
    """A sum over the rows. Each lane has its own, in more precision than the result."""

    def __init__(self, emitter: Emitter, value: Value, pointer: Scalar) -> None:
        self._builder = builder = emitter.builder
        self._result = Buffer(builder, pointer, value.size, value.dtype, False)
        wide = Value((value.size,), F64 if value.dtype.kind == "f" else value.dtype)
        # A sum of doubles keeps what was rounded away in a second array.
        self._parts: list[Stored] = [
            emitter.stored(wide, (value.size,), True) for _ in range(1 + (value.dtype == F64))
        ]
        self._zero = builder.constant(0, wide.dtype)
        for part in self._parts:
            _index.for_each(builder, part.shape, functools.partial(part.set, value=self._zero))

    def add(self, rows: Tensor, mask: Scalar) -> None:
        def step(position: Position) -> None:
            flat, (high, *low) = (_index.flatten(position, rows.shape),), self._parts
            old, value = high.get(flat), mask.select(rows.at(position).to(self._zero.dtype), 0)
            high.set(flat, new := old + value)
            for part in low:
                from_value = new - old
                lost = (old - (new - from_value)) + (value - from_value)
                part.set(flat, part.get(flat) + _math.is_finite(new).select(lost, 0))

        _index.for_each(self._builder, rows.shape, step)

    def finish(self) -> None:
        builder, width = self._builder, self._builder.lanes.total
        parts = [part.buffer.by_lane() for part in self._parts]

        def element(index: Index) -> None:
            def step(lane: Index, state: list[Scalar]) -> list[Scalar]:
                return [sum((x.load(index * width + lane, settled=False) for x in parts), state[0])]

            (total,) = _folds.carry(builder, 0, width, [self._zero], step, False)
            self._result.store(index, total.to(self._result.dtype))

        _index.repeat(builder, 0, self._result.size, element)
