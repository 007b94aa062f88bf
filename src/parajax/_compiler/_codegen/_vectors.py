"""Loops whose lanes are the elements of uniform arrays.

The lanes lie along one axis, or along the last few axes taken together. Their position is a
counter plus a known offset for each lane, so that neighbours are one load. The last vector of an
axis has fewer live lanes, and touches no memory beyond them.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from .._ir._graph import DType, Shape
from .._llvm._builder import Builder
from .._llvm._lines import Lanes
from .._llvm._spreading import Share, spread
from . import _index, _patterns
from ._index import Index, Position

# For each axis, how many elements further on in memory the next element is.
Strides: TypeAlias = tuple[int, ...]

_MOST_INTERLEAVED = 8
_MOST_CODE = 400  # instructions in one step, of which more only take longer to compile
_MOST_STRAIGHT = 200  # instructions, for which a loop is not worth having
_MOST_PARTITIONED = 600  # instructions in a body that is written once more for each partition


class Strip(NamedTuple):
    """A loop each of whose `steps` takes `length` indices of the first axis."""

    lanes: Lanes
    sizes: Shape  # of the other axes that the lanes lie along
    start: int
    length: int
    steps: int

    @property
    def live(self) -> int:
        return self.length * math.prod(self.sizes)

    def at(self, step: Index) -> Position:
        first, *others = _lane_positions(self.lanes.total, self.live, self.sizes)
        return first + step * self.length + self.start, *others


@functools.cache
def _lane_positions(total: int, live: int, sizes: Shape) -> Position:
    """Lanes past the end repeat the last position."""
    numbers, position = [min(i, live - 1) for i in range(total)], []
    for size in reversed(sizes):
        position.append(_index.by_lane([x % size for x in numbers]))
        numbers = [x // size for x in numbers]
    return _index.by_lane(numbers), *reversed(position)


class Vectorization(NamedTuple):
    axes: range  # along which the lanes lie
    strips: list[Strip]
    cost: float  # of the whole loop, in instructions

    def outer(self, shape: Shape) -> Shape:
        return shape[: self.axes.start] + shape[self.axes.stop :]

    def join(self, outer: Position, own: Position) -> Position:
        return (*outer[: self.axes.start], *own, *outer[self.axes.start :])


def width(builder: Builder, dtype: DType) -> int:
    return builder.processor.vector_bytes // max(dtype.itemsize, 4)


def row_major(shape: Shape) -> Strides:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def strips(sizes: Shape, width: int, interleave: int, straight: int = 0) -> list[Strip]:
    """Steps of about `interleave` registers, and the rest. Up to `straight` are one step."""
    first, inner = sizes[0], math.prod(sizes[1:])
    least = width // math.gcd(width, inner)  # indices that fill whole registers
    length = least * max(interleave * width // (least * inner), 1)
    count, rest = (0, first) if first * inner <= straight * width else divmod(first, length)
    while not count and width >= max(2 * rest * inner, 4):
        width //= 2
    return [
        Strip(Lanes(width, -(-n * inner // width)), sizes[1:], start, n, steps)
        for start, n, steps in ((0, length, count), (count * length, rest, 1))
        if n and steps
    ]


@functools.lru_cache(maxsize=4096)
def _access(strip: Strip, strides: Strides) -> float:
    """The instructions to read one register."""
    count = min(strip.lanes.width, strip.live)
    offsets = _index.known(sum((i * n for i, n in zip(strip.at(0), strides, strict=True)), 0))
    if offsets is None:
        return 0.5
    if offsets[:count] == list(range(count)):
        return 1
    return min(2.5 * len(_patterns.spans(offsets[:count], strip.lanes.width)), 1.5 * count)


def vectorization(
    builder: Builder,
    shape: Shape,
    dtype: DType,
    cost: float,
    reads: Collection[Strides],
    writes: Collection[Strides] = (),
    *,
    along: Collection[int] | None = None,
    interleave: int | None = None,
    lanes: int | None = None,
) -> Vectorization | None:
    """The cheapest way to lay lanes on `shape`, if any beats scalars. One element costs `cost`."""
    lanes, size, rank = lanes or width(builder, dtype), math.prod(shape), len(shape)
    interleave = interleave or (4 if cost <= 6 else 2 if cost <= 120 else 1)
    straight = int(min(max(_MOST_STRAIGHT // (cost + 2), interleave), _MOST_INTERLEAVED))

    most = max(min(_MOST_CODE // (cost + 2 * len(reads) + 1), _MOST_INTERLEAVED), interleave, 1)
    straight = int(min(straight, most))

    def candidates() -> Iterator[Vectorization]:
        groups = [range(i, i + 1) for i in reversed(range(rank))]
        for axes in [*groups, *(range(i, rank) for i in range(rank - 1))]:
            if shape[axes.start] == 1 or not (along is None or set(axes) <= set(along)):
                continue
            own = slice(axes.start, axes.stop)
            found = strips(shape[own], lanes, interleave, straight)
            if any(x.lanes.interleave > most for x in found):
                continue
            each = cost + sum(_access(found[0], x[own]) for x in reads)
            each += sum(1 if _access(found[0], x[own]) == 1 else 2 * lanes for x in writes)
            # A register that is partly live takes several instructions to load and to store.
            ragged = bool(found[-1].live % lanes) * (len(reads) + len(writes))
            total = each * sum(x.steps * x.lanes.interleave for x in found) + ragged + 1
            yield Vectorization(axes, found, total * size / math.prod(shape[own]))

    best = min(candidates(), key=lambda x: x.cost, default=None) if size else None
    return best if best and best.cost < size * (cost + len(reads) + len(writes) + 0.5) else None


def for_each(
    builder: Builder,
    shape: Shape,
    vectorized: Vectorization,
    body: Callable[[Position], None],
    cost: float,
    partition: bool,
    work: float = 0,
) -> None:
    """Run `body` for all positions. With `partition`, the outer loops may be partitioned too.

    If the instructions of all its `work` are given, threads may share it.
    """
    outer = vectorized.outer(shape)
    with spread(builder, work, [*outer, vectorized.strips[0].steps]) as shares:

        def line(at: Position) -> None:
            along(
                builder,
                vectorized.strips,
                lambda own: body(vectorized.join(at, own)),
                cost <= _MOST_PARTITIONED,
                share=shares[-1],
            )

        _index.nested(builder, outer, line, shares, partition)


def along(
    builder: Builder,
    strips: Sequence[Strip],
    body: Callable[[Position], None],
    partition: bool = False,
    wanted: "tuple[Index, Index] | None" = None,
    share: Share | None = None,
) -> None:
    """Run `body` for each step. Those outside the range that is `wanted` may be left out."""
    for strip in strips:
        limits: list[Index] = [0, strip.steps]
        if wanted is not None and strip.steps > 1:
            ends = wanted[0], wanted[1] + (strip.length - 1)
            steps = (_index.divide(builder, end, strip.length)[0] for end in ends)
            limits = [_index.clamp(builder, x, strip.steps) for x in steps]

        def step(number: Index, strip: Strip = strip) -> None:
            body(strip.at(number))

        with builder.across(strip.lanes, strip.live):
            _index.repeat(builder, limits[0], limits[1], step, partition=partition, share=share)
