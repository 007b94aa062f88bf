"""Moving rows between a map's arrays and the lanes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._ir._graph import BOOL, DType, Value
from .._llvm._builder import Builder
from .._llvm._lines import Atom, Name
from .._llvm._outlining import call_shared
from .._llvm._values import Expr
from . import _index, _tensors
from ._emitter import Emitter
from ._index import Index, Position
from ._memory import Buffer, advance
from ._tensors import Lazy, Stored, Tensor, array_at
from ._vectors import Strides, row_major

_MOST_INTERLEAVED = 4  # elements in a row


class Batch(NamedTuple):
    """An array of the shape `(outer, rows, inner)`, from the address `first` on."""

    first: Expr
    outer: int
    rows: int  # which need not be known if `outer` is 1

    def read(self, builder: Builder, like: Value, row: Index) -> Tensor:
        """One row, where it lies."""
        if self.outer == 1:
            return array_at(builder, like, self._start(builder, like, row))
        buffer, strides = self._row(builder, like, row)

        def element(at: Position) -> Expr:
            return buffer.load(self._place(builder, like, at))

        whole = Stored(builder, (buffer.size,), buffer)
        result = Lazy(builder, like.shape, like.dtype, False, element, [whole], 0)
        result.strides = frozenset([strides])
        return result

    def write(self, row: Index, source: Tensor) -> None:
        builder, like = source.builder, Value(source.shape, source.dtype)
        if self.outer == 1:
            array_at(builder, like, self._start(builder, like, row)).fill(source)
            return
        buffer = self._row(builder, like, row)[0]

        def store(at: Position) -> None:
            buffer.store(self._place(builder, like, at), source.at(at))

        _tensors.for_each([source], [Stored(builder, like.shape, buffer)], store)

    def load(self, emitter: Emitter, like: Value, first: Index) -> Tensor:
        """A row for each lane, from the row `first` on, where `inner` is 1."""
        buffer, places = self._by_lane(emitter.builder, like, first)
        return emitter.registers(like, list(map(buffer.load, places)))

    def store(self, first: Index, source: Tensor) -> None:
        buffer, places = self._by_lane(source.builder, Value(source.shape, source.dtype), first)
        for place, value in zip(places, source.elements(), strict=True):
            buffer.store(place, value)

    def _by_lane(self, builder: Builder, like: Value, first: Index) -> tuple[Buffer, list[Index]]:
        rows = first + _index.by_lane(range(builder.lanes.total))
        buffer = Buffer(builder, self.first, like.size * self.rows, like.dtype, False)
        return buffer, [rows + i * self.rows for i in range(like.size)]

    def _start(self, builder: Builder, like: Value, row: Index) -> Expr:
        return advance(builder, self.first, row, like.size // self.outer * like.dtype.itemsize)

    def _row(self, builder: Builder, like: Value, row: Index) -> tuple[Buffer, Strides]:
        """The memory from a row's start to its end, and the row's strides in it."""
        inner = like.size // self.outer
        size = (self.outer - 1) * self.rows * inner + inner
        strides = tuple(n if n < inner else n * self.rows for n in row_major(like.shape))
        return Buffer(builder, self._start(builder, like, row), size, like.dtype, False), strides

    def _place(self, builder: Builder, like: Value, at: Position) -> Index:
        inner = like.size // self.outer
        piece, within = _index.divide(builder, _index.flatten(at, like.shape), inner)
        return piece * (self.rows * inner) + within


class Operand:
    """A map's array, and the lanes' copy of their rows.

    With `outlined`, operands of one type share their code, which keeps a program with hundreds of
    them quick to compile.
    """

    def __init__(self, emitter: Emitter, like: Value, batch: Batch, *, outlined: bool) -> None:
        self._emitter, self._like, self._batch, self._outlined = emitter, like, batch, outlined
        self.staged: Stored | None = None

    def stage(self) -> Stored:
        self.staged = self._emitter.stored(self._like, varying=True)
        return self.staged

    def hold(self, result: Tensor) -> None:
        """Make `result` the lanes' copy."""
        if isinstance(result, Stored) and result.varying:
            self.staged = result
        else:
            self.stage().fill(result)

    def copy(self, row: Index, lane: "Index | None", *, inward: bool) -> None:
        """Copy one lane's row, or without `lane` a row for each lane, from `row` on."""
        assert self.staged is not None
        builder, (first, outer, rows) = self._emitter.builder, self._batch
        step, staged = (
            self._like.size // outer * self._like.dtype.itemsize,
            self.staged.buffer.pointer,
        )

        def copy_piece(number: Index) -> None:
            outside = advance(builder, first, number, rows * step)
            inside = advance(builder, staged, number, builder.lanes.total * step)
            self._copy_piece((outside, inside), row, lane, inward)

        _index.repeat(builder, 0, outer, copy_piece)

    def _copy_piece(
        self, pointers: tuple[Expr, Expr], row: Index, lane: "Index | None", inward: bool
    ) -> None:
        builder, size = self._emitter.builder, self._like.size // self._batch.outer
        dtype = np.dtype(np.uint8) if self._like.dtype == BOOL else self._like.dtype
        if not self._outlined:
            _Copier(builder, *pointers, size, dtype).copy(row, lane, inward)
            return
        name = f"copy.{'in' if inward else 'out'}.{'all' if lane is None else 'one'}.{size}.{dtype}"

        def copy(own: Builder, outside: Expr, inside: Expr, *numbers: Expr) -> None:
            first, which = (_index.within(x, 0, 2**40) for x in numbers)
            _Copier(own, outside, inside, size, dtype).copy(
                first, None if lane is None else which, inward
            )

        numbers = (_index.scalar(builder, x) for x in (row, lane or 0))
        call_shared(builder, name, copy, [*pointers, *numbers])


class _Copier:
    def __init__(
        self, builder: Builder, outside: Expr, inside: Expr, size: int, dtype: DType
    ) -> None:
        self._builder, self._pointer, self._inside = builder, outside, inside
        self._size, self._dtype = size, dtype

    def copy(self, row: Index, lane: "Index | None", inward: bool) -> None:
        if lane is None:
            self._copy_all(row, inward)
        else:
            self._copy_one(row, lane, inward)

    def _row(self, row: Index) -> Expr:
        return advance(self._builder, self._pointer, row, self._size * self._dtype.itemsize)

    def _copy_one(self, row: Index, lane: Index, inward: bool) -> None:
        builder, width = self._builder, self._builder.lanes.total
        outside, inside = (
            Buffer(builder, pointer, self._size, self._dtype, False)
            for pointer in (self._row(row), self._inside)
        )

        def copy(position: Position) -> None:
            own, theirs = position[0] * width + lane, position[0]
            if inward:
                inside.store(own, outside.load(theirs, settled=False))
            else:
                outside.store(theirs, inside.load(own, settled=False))

        _index.for_each(builder, [self._size], copy, unroll=self._size <= 8)

    def _copy_all(self, first: Index, inward: bool) -> None:
        builder, size, lanes = self._builder, self._size, self._builder.lanes
        if 0 < size <= _MOST_INTERLEAVED:
            self._interleave(first, inward)
        elif size >= lanes.width:
            _index.repeat(builder, 0, lanes.interleave, lambda k: self._transpose(first, k, inward))
        else:
            _index.repeat(builder, 0, lanes.total, lambda i: self._copy_one(first + i, i, inward))

    def _transpose(self, first: Index, register: Index, inward: bool) -> None:
        """Copy one register's wide rows, in squares. The last square may overlap the one before."""
        builder, lanes, itemsize = self._builder, self._builder.lanes, self._dtype.itemsize
        count = lanes.width
        type_ = builder.vector(builder.type(self._dtype))

        def square(number: Index) -> None:
            start = _index.clamp(builder, number * count, self._size - count)
            outside = self._pointer, (first + register * count) * self._size + start, self._size
            inside = self._inside, start * lanes.total + register * count, lanes.total
            sources, targets = (
                [advance(builder, base, at + i * step, itemsize) for i in range(count)]
                for base, at, step in ((outside, inside) if inward else (inside, outside))
            )
            lines = [self._load(type_, x) for x in sources]
            for bit in (1 << k for k in range(count.bit_length() - 1)):
                low = [j + (count - bit if j & bit else 0) for j in range(count)]
                picks = low, [j + bit for j in low]
                lines = [
                    self._shuffle(type_, lines[i & ~bit], lines[i | bit], picks[bool(i & bit)])
                    for i in range(count)
                ]
            for line, target in zip(lines, targets, strict=True):
                self._store(type_, line, target)

        _index.repeat(builder, 0, -(-self._size // count), square)

    def _interleave(self, first: Index, inward: bool) -> None:
        builder, size, lanes = self._builder, self._size, self._builder.lanes
        count, element = lanes.width, builder.type(self._dtype)
        one, whole = builder.vector(element), f"<{count * size} x {element}>"
        for register in range(lanes.interleave):
            rows = self._row(first + register * count)
            places = [
                advance(
                    builder,
                    self._inside,
                    j * lanes.total + register * count,
                    self._dtype.itemsize,
                )
                for j in range(size)
            ]
            if inward:
                loaded = self._load(whole, rows)
                for j, place in enumerate(places):
                    column = self._shuffle(whole, loaded, loaded, range(j, count * size, size))
                    self._store(one, column, place)
                continue
            merged: Atom = "poison"
            for j, place in enumerate(places):
                column = self._load(one, place)
                column = self._shuffle(
                    one, column, column, [i // size for i in range(count * size)]
                )
                picks = [i + count * size * (i % size == j) for i in range(count * size)]
                merged = self._shuffle(whole, merged, column, picks)
            self._store(whole, merged, rows)

    def _load(self, type_: str, pointer: Expr) -> Name:
        template = f"load {type_}, ptr {{0}}, align {self._dtype.itemsize}"
        return self._builder.define(type_, template, pointer.atom)

    def _store(self, type_: str, value: Atom, pointer: Expr) -> None:
        template = f"store {type_} {{0}}, ptr {{1}}, align {self._dtype.itemsize}"
        self._builder.do(template, value, pointer.atom)

    def _shuffle(self, type_: str, a: Atom, b: Atom, picks: Sequence[int]) -> Name:
        listed, count = ", ".join(f"i32 {pick}" for pick in picks), len(picks)
        template = f"shufflevector {type_} {{0}}, {type_} {{1}}, <{count} x i32> <{listed}>"
        result = f"<{count} x {self._builder.type(self._dtype)}>"
        return self._builder.define(result, template, a, b)
