"""Batcher's bitonic sort of one long line, with the lanes along it.

A pass takes a few registers at a time through several steps of the network. Each merge begins with
one half mirrored, so that all exchanges go the same way, and those with padding can be left out.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..._base._arrays import ceil_div
from .._codegen import _index, _vectors
from .._codegen._emitter import Emitter
from .._codegen._folds import State
from .._codegen._index import Index
from .._codegen._memory import Buffer
from .._ir._graph import I64
from .._llvm._builder import Builder
from .._llvm._lines import Lanes
from .._llvm._values import Expr
from ._orders import Order

# The kinds of pass. A block is as many neighbours as the registers hold.
_SORT_BLOCKS, _MIRRORED, _STRIDED, _MERGE_BLOCKS = range(4)
_LEAF_BYTES = 1 << 15  # of a part that goes through all its passes before the next part does
_MOST_LEAVES = 128  # which keeps the table of passes short


class _Pass(NamedTuple):
    kind: int
    start: int
    steps: int
    stride: int  # between two registers


class Bitonic:
    """The sort for lines of one length. Each array of its items needs `room` elements."""

    def __init__(self, builder: Builder, order: Order, length: int) -> None:
        dtype = max((x.dtype for x in order.padding), key=lambda x: x.itemsize)
        self._builder, self._order, self._width = builder, order, _vectors.width(builder, dtype)
        self._registers = 8 if len(order.padding) == 1 else 4
        self._block = self._registers * self._width
        self._end = ceil_div(length, self._block) * self._block
        self.room = self._end + self._width  # the last register stands for all that lie further on
        self._size = 1 << (self._end - 1).bit_length()
        item_bytes = 1 << (sum(x.dtype.itemsize for x in order.padding) - 1).bit_length()
        self._leaf = max(_LEAF_BYTES // item_bytes, self._size // _MOST_LEAVES, self._block)
        self._half = 16 * self._width // builder.processor.vector_bytes  # lanes in 128 bits

    def _pass(self, kind: int, start: int, extent: int, size: int) -> Iterator[_Pass]:
        """The pass for all merges of `size` elements within a part of the line."""
        stride = size // self._registers
        merges, rest = divmod(min(extent, self._end - start), size)
        rest = 0 if kind == _MIRRORED and 2 * rest <= size else min(rest, stride)
        if (steps := (merges * stride + rest) // self._width) > 0:
            yield _Pass(kind, start, steps, stride)

    def _merge(self, kind: int, start: int, extent: int, size: int) -> Iterator[_Pass]:
        if size <= self._block:  # a step that is taken twice does no harm
            yield from self._pass(_MERGE_BLOCKS, start, extent, self._block)
            return
        yield from self._pass(kind, start, extent, size)
        smaller = size // self._registers
        part = min(max(smaller, self._leaf), extent)
        for first in range(start, min(start + extent, self._end), part):
            yield from self._merge(_STRIDED, first, part, smaller)

    def _sort(self, start: int, size: int) -> Iterator[_Pass]:
        if size <= self._leaf:
            yield from self._pass(_SORT_BLOCKS, start, size, self._block)
            for bits in range(self._block.bit_length(), size.bit_length()):
                yield from self._merge(_MIRRORED, start, size, 1 << bits)
            return
        yield from self._sort(start, size // 2)
        if start + size // 2 < self._end:
            yield from self._sort(start + size // 2, size // 2)
            yield from self._merge(_MIRRORED, start, size, size)

    def write(self, emitter: Emitter, buffers: Sequence[Buffer], first: Index) -> None:
        """Sort the padded line that starts at `first`."""
        builder, passes = self._builder, list(self._sort(0, self._size))
        table = emitter.memory.constant(np.array(passes, I64))

        def one_pass(number: Index) -> None:
            kind, start, steps, stride = (table.load(number * 4 + k) for k in range(4))
            for own in sorted({x.kind for x in passes}):
                counts = [x.steps for x in passes if x.kind == own]

                def step(index: Index, own: int = own) -> None:
                    self._step(own, buffers, first, start, _index.scalar(builder, index), stride)

                with builder.when(kind.eq(own), chance=len(counts) / len(passes)):
                    stop = _index.within(steps, 0, max(counts))
                    _index.repeat(builder, 0, stop, step, expected=sum(counts) / len(counts))

        with builder.across(Lanes(self._width, 1), self._width):
            _index.repeat(builder, 0, len(passes), one_pass)

    def _step(
        self,
        kind: int,
        buffers: Sequence[Buffer],
        first: Index,
        start: Expr,
        step: Expr,
        stride: Expr,
    ) -> None:
        width, count, block = self._width, self._registers, self._block
        if kind in (_SORT_BLOCKS, _MERGE_BLOCKS):
            base = _index.within(start + step * block, 0, self._end)
            places = [base + k * width for k in range(count)]
        else:
            merge, offset = start + (step * width & -stride) * count, step * width & stride - 1
            upper = stride - width - offset if kind == _MIRRORED else offset
            found = (
                merge + (upper if 2 * k >= count else offset) + stride * k for k in range(count)
            )
            is_ragged = self._end < self._size
            places = [
                _index.within(x.min(self._end) if is_ragged else x, 0, self._end) for x in found
            ]
        places = [x + first + _index.by_lane(range(width)) for x in places]
        items = [[x.load(at, settled=False) for x in buffers] for at in places]
        sizes = [1 << bits for bits in range(1, block.bit_length())]
        masks = {
            _SORT_BLOCKS: [x for size in sizes for x in (size - 1, *_halvings(size // 4, 1))],
            _MIRRORED: [block - 1, *_halvings(block // 4, width)],
            _STRIDED: _halvings(block // 2, width),
            _MERGE_BLOCKS: _halvings(block // 2, 1),
        }
        for at, item in zip(places, self._exchanged(items, masks[kind]), strict=True):
            for buffer, value in zip(buffers, item, strict=True):
                buffer.store(at, value)

    def _exchanged(self, items: list[State], masks: Sequence[int]) -> list[State]:
        """Registers after a step for each mask, which exchanges the elements `i` and `i ^ mask`.

        Elements stay in the lanes in which a step has left them, until the next needs them.
        """
        width = self._width
        natural = [list(range(first, first + width)) for first in range(0, self._block, width)]
        layout = natural

        def picker() -> Callable[[Sequence[int]], State]:
            places = {x: (k, i) for k, own in enumerate(layout) for i, x in enumerate(own)}
            return lambda wanted: self._picked(items, [places[x] for x in wanted])

        for mask in masks:
            top, pick = 1 << mask.bit_length() - 1, picker()
            if top >= width:
                lows = [own for own in natural if not own[0] & top]
            else:  # two registers are shuffled into two others, if possible within their halves
                halves = [range(i, i + self._half) for i in range(0, width, self._half)]
                pairs = zip(layout[::2], layout[1::2], strict=True)
                found = (
                    [own[i] for half in halves for own in pair for i in half] for pair in pairs
                )
                lows = [[x for x in own if not x & top] for own in found]
            new = [own for low in lows for own in (low, [x ^ mask for x in low])]
            picked = list(map(pick, new))
            items = [
                x
                for a, b in zip(picked[::2], picked[1::2], strict=True)
                for x in self._order.exchange(a, b)
            ]
            if top >= width:  # the next step may need each register beside its neighbour
                order = sorted(range(len(new)), key=new.__getitem__)
                items, new = [items[i] for i in order], [new[i] for i in order]
            layout = new
        return list(map(picker(), natural))

    def _picked(self, items: list[State], places: list[tuple[int, int]]) -> State:
        """A register with the elements at these places, which lie in one register or two."""
        sources = list(dict.fromkeys(k for k, _ in places))
        picks = [sources.index(k) * self._width + i for k, i in places]
        a, b = items[sources[0]], items[sources[-1]]
        if picks == list(range(self._width)):
            return a
        return [self._builder.shuffle(x, y, picks) for x, y in zip(a, b, strict=True)]


def _halvings(top: int, least: int) -> list[int]:
    return [top >> n for n in range(top.bit_length()) if top >> n >= least]
