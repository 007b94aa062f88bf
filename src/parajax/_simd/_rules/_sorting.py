"""Sorting by Batcher's network, whose comparisons are the same for all lanes."""

from collections.abc import Iterator

import numpy as np

from .._emitter import Emitter, Mutable
from .._graph import I32, Op, Value
from .._lanes import _index
from .._lanes._arrays import Array, Lazy
from .._lanes._index import Index, Position

_MOST_UNROLLED = 6  # elements


def _passes(length: int) -> Iterator[tuple[int, int, int, int]]:
    """Each pass compares `i` and `i + distance` for the first `count` of `i & bit == match`."""
    top = 1 << (length - 1).bit_length() >> 1
    for bit in (top >> n for n in range(top.bit_length())):
        distances = [(top >> n) - bit for n in range((top // bit).bit_length() - 1)]
        for match, distance in [(0, bit), *((bit, distance) for distance in distances)]:
            pairs, rest = divmod(length - distance, 2 * bit)
            yield bit, match, distance, pairs * bit + min(max(rest - match, 0), bit)


def sort(emitter: Emitter, op: Op, inputs: list[Array]) -> list[Array]:
    builder, axis = emitter.builder, op["dimension"] % len(op.shape)
    length, unroll = op.shape[axis], inputs[0].size <= _MOST_UNROLLED
    like, sources = list(op.outputs), list(inputs)
    if op.attributes.get("is_stable"):  # ties are settled by the first position
        like.append(Value(op.shape, I32))
        like[-1].varying = op.outputs[0].varying
        element = lambda at: _index.scalar(builder, at[axis]).to(I32)  # noqa: E731
        sources.append(Lazy(builder, op.shape, I32, False, element, [], 0))
    arrays: list[Mutable] = [
        emitter.mutable(x, value, in_registers=unroll)
        for x, value in zip(sources, like, strict=True)
    ]

    def exchange(others: Position, i: Index, j: Index) -> None:
        first, second = ((*others[:axis], index, *others[axis:]) for index in (i, j))
        pairs = [(x.get(first), x.get(second)) for x in arrays]
        compared = pairs[: len(inputs)]
        (swap,) = emitter.apply(op.blocks[0], *(x for a, b in compared for x in (b, a)))
        if len(pairs) > len(inputs):
            (ordered,) = emitter.apply(op.blocks[0], *(x for pair in compared for x in pair))
            swap |= ~ordered & (pairs[-1][1] < pairs[-1][0])
        for array, (a, b) in zip(arrays, pairs, strict=True):
            array.set(first, swap.select(b, a))
            array.set(second, swap.select(a, b))

    passes = list(_passes(length))

    def unrolled(others: Position) -> None:
        for bit, match, distance, count in passes:
            for n in range(count):
                i = n + (n & -bit) + match
                exchange(others, i, i + distance)

    def looped(others: Position) -> None:
        def one_pass(number: Index) -> None:
            bit, match, distance, count = (table.load(number * 4 + k) for k in range(4))

            def step(index: Index) -> None:
                n = _index.scalar(builder, index)
                i = n + (n & -bit) + match
                exchange(others, *(_index.within(x, 0, length - 1) for x in (i, i + distance)))

            _index.repeat(builder, 0, _index.within(count, 0, length), step)

        table = emitter.memory.constant(np.array(passes, np.int64))
        _index.repeat(builder, 0, len(passes), one_pass)

    others = op.shape[:axis] + op.shape[axis + 1 :]
    _index.for_each(builder, others, unrolled if unroll else looped, unroll=unroll)
    return list(arrays[: len(inputs)])
