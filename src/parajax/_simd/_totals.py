"""Outputs that are summed over the rows."""

import functools

from ._emitter import Emitter
from ._graph import F64, Value
from ._lanes import _folds, _index, _math
from ._lanes._arrays import Stored, Tensor
from ._lanes._index import Index, Position
from ._lanes._memory import Buffer
from ._lanes._scalar import Scalar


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
