"""Sums of products, computed in tiles of results that stay in registers."""

import contextlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from .._ir._graph import DType, Shape
from .._llvm._builder import Builder
from .._llvm._outlining import LEAST_OUTLINED, outlined
from .._llvm._spreading import Share, spread
from .._llvm._values import Expr
from . import _folds, _index, _vectors
from ._folds import Merge, State
from ._index import Position

Put: TypeAlias = Callable[[Position, Expr], None]

_BUSY = 8  # independent sums that keep a processor's multipliers busy
_TILE_COST = 64  # for any size of tile, or the order of a sum would vary with the lanes


class Product(NamedTuple):
    """For each position of `shape`, the sum over `inner` of the product of two `factors`."""

    builder: Builder
    shape: Shape
    inner: Shape
    dtype: DType
    factors: Callable[[Position, Position], tuple[Expr, Expr]]
    of_vectors: bool = False  # whether each result has factors of its own

    @property
    def work(self) -> float:
        """In instructions, with the lanes along one of its axes."""
        count = math.prod(self.shape) * math.prod(self.inner)
        return count * (3 if self.of_vectors else 1) / _vectors.width(self.builder, self.dtype)

    def merge(self, count: int) -> Merge:
        add = Expr.__or__ if self.dtype.kind == "b" else Expr.__add__
        zeros = [self.builder.constant(0, self.dtype)] * count
        merge = Merge.each(zeros, add, self.dtype.kind == "f")
        return merge.in_short_runs(math.prod(self.inner)) if self.of_vectors else merge

    def step(self, places: Sequence[Position]) -> _folds.Step:
        def step(offset: Position, state: State) -> State:
            pairs = (self.factors(at, offset) for at in places)
            return [
                total | x & y if self.dtype.kind == "b" else x.mul_add(y, total)
                for total, (x, y) in zip(state, pairs, strict=True)
            ]

        return step

    def sums(
        self, places: Sequence[Position], varying: bool, cost: float, chains: int | None = None
    ) -> State:
        merge, step = self.merge(len(places)), self.step(places)
        varying = varying or any(map(_index.is_varying, places[0]))
        return _folds.fold(
            self.builder, self.inner, merge.neutral, step, cost, varying, merge, chains=chains
        )


def tile_side(builder: Builder, interleave: int) -> int:
    """How many results of `interleave` registers fit beside the two factors."""
    return max(
        min(
            (builder.processor.registers - interleave - 1) // interleave,
            16 // min(interleave, 2),
            12,
        ),
        2,
    )


def for_each_tile(
    builder: Builder,
    shape: Shape,
    sides: Mapping[int, int],
    body: Callable[[list[Position]], None],
    shares: Sequence[Share | None] = (),
) -> None:
    """Run `body` on tiles with these `sides`, and on the smaller ones at the edges."""

    def nest(corner: Position, extent: Shape) -> None:
        if (axis := len(corner)) == len(shape):
            ranges = (
                [start + i for i in range(n)] for start, n in zip(corner, extent, strict=True)
            )
            body(list(itertools.product(*ranges)))
            return
        side = min(sides.get(axis, 1), shape[axis])
        whole, rest = divmod(shape[axis], side)
        share = shares[axis] if shares else None
        _index.repeat(
            builder, 0, whole, lambda i: nest((*corner, i * side), (*extent, side)), share=share
        )
        if rest:
            edge = (*corner, whole * side), (*extent, rest)
            _index.repeat(builder, 0, 1, lambda _: nest(*edge), share=share)

    nest((), ())


def across_rows(product: Product, sides: Mapping[int, int], varying: bool, put: Put) -> None:
    """The lanes are rows, or there are none. `put` stores."""

    def tile(places: list[Position]) -> None:
        for position, value in zip(places, product.sums(places, varying, _TILE_COST), strict=True):
            put(position, value)

    builder, steps = product.builder, math.prod((*product.shape, *product.inner))
    is_long = steps * builder.lanes.interleave >= LEAST_OUTLINED
    with outlined(builder) if is_long else contextlib.nullcontext():
        for_each_tile(builder, product.shape, sides, tile)


class Tiling(NamedTuple):
    """Lanes lie along the `axis` of a uniform result. A tile has `rows` indices of `second`."""

    axis: int
    strips: list[_vectors.Strip]
    second: int | None
    rows: int

    @classmethod
    def of(cls, product: Product, axis: int, second: int | None) -> "Tiling":
        builder, length = product.builder, product.shape[axis]
        width, registers = _vectors.width(builder, product.dtype), builder.processor.registers
        interleave, straight = (
            (_BUSY, 12) if second is None else (registers // 8, registers // 8 + 1)
        )
        strips = _vectors.strips((length,), width, interleave, straight)
        rows = 1 if second is None else tile_side(builder, strips[0].lanes.interleave)
        return cls(axis, strips, second, rows)


def along_result(product: Product, tiling: Tiling, put: Put) -> None:
    """A panel of one factor stays in the cache while the tiles along the second axis pass it."""
    builder, shape, (axis, strips, second, rows) = product.builder, product.shape, tiling
    others = [i for i in range(len(shape)) if i not in (axis, second)]
    stack, height = [shape[i] for i in others], 1 if second is None else shape[second]

    def panel(indices: dict[int, "_index.Index"]) -> None:
        def tile(lines: list[Position]) -> None:
            found = ({**indices, second: line[0]} for line in lines)
            places = [tuple(x[i] for i in range(len(shape))) for x in found]
            chains = 1 << math.ceil(
                math.log2(max(_BUSY / (len(places) * builder.lanes.interleave), 1))
            )
            for position, value in zip(
                places, product.sums(places, True, _TILE_COST, chains), strict=True
            ):
                put(position, value)

        for_each_tile(builder, (height,), {0: rows}, tile, shares[-1:])

    def matrix(outer: Position) -> None:
        indices = dict(zip(others, outer, strict=True))
        _vectors.along(
            builder, strips, lambda own: panel({**indices, axis: own[0]}), share=shares[-2]
        )

    with spread(builder, product.work, [*stack, strips[0].steps, height // rows]) as shares:
        _index.nested(builder, stack, matrix, shares)


def along_sum(product: Product, vectorized: _vectors.Vectorization, side: int, put: Put) -> None:
    """Lanes lie along the sum. `side` neighbours are computed at once, and share a factor."""
    long = [axis for axis, size in enumerate(product.shape) if size > 1]

    def tile(places: list[Position]) -> None:
        step, merge = product.step(places), product.merge(len(places))
        sums = _folds.across(product.builder, product.inner, vectorized, step, len(places), merge)
        for position, value in zip(places, sums, strict=True):
            put(position, value)

    sides = dict.fromkeys(long[-1:], side)
    tiles = [size // sides.get(axis, 1) for axis, size in enumerate(product.shape)]
    with spread(product.builder, 2 * product.work, tiles) as shares:
        for_each_tile(product.builder, product.shape, sides, tile, shares)
