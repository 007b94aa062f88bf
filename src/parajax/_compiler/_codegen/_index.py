"""Positions in arrays, as sums of multiples of scalars, and loops over them.

In this form, a reshape's divisions cancel, bounds checks fall away, and the part of an address
that belongs to an outer loop is computed there.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from .._ir._graph import BOOL, I32, I64, Bounds, Shape
from .._llvm._builder import Builder, Variable
from .._llvm._spreading import Share, spread
from .._llvm._values import Expr

Index: TypeAlias = "int | Affine"
Position: TypeAlias = "tuple[Index, ...]"
Offsets: TypeAlias = tuple[int, ...]

_MOST_PIECES = 6  # into which one loop is partitioned
MOST_PARTITIONED_AXES = 3  # each multiplies the code by its pieces


class Affine:
    """`constant + sum(factor * scalar) + offsets[lane]`.

    Uniform scalars are 64 bits wide, and varying ones 32. The least of the offsets is zero.
    """

    __slots__ = ("constant", "offsets", "terms")

    def __init__(self, terms: dict[Expr, int], constant: int = 0, offsets: Offsets = ()) -> None:
        self.terms, self.constant, self.offsets = terms, constant, offsets

    def __hash__(self) -> int:
        return hash((frozenset(self.terms.items()), self.constant, self.offsets))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Affine) and (self.constant, self.terms, self.offsets) == (
            other.constant,
            other.terms,
            other.offsets,
        )

    def __add__(self, other: Index) -> Index:
        if isinstance(other, int):
            return Affine(self.terms, self.constant + other, self.offsets)
        terms = {x: self.terms.get(x, 0) + other.terms.get(x, 0) for x in self.terms | other.terms}
        offsets = self.offsets or other.offsets
        if self.offsets and other.offsets:
            offsets = tuple(map(operator.add, self.offsets, other.offsets))
        return _affine(terms, self.constant + other.constant, offsets)

    __radd__ = __add__

    def __mul__(self, factor: int) -> Index:
        if factor == 1:
            return self
        terms = {x: n * factor for x, n in self.terms.items()}
        return _affine(terms, self.constant * factor, [x * factor for x in self.offsets])

    def __sub__(self, other: Index) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other


def _affine(terms: dict[Expr, int], constant: int, offsets: Sequence[int] = ()) -> Index:
    terms = {x: factor for x, factor in terms.items() if factor}
    if offsets:
        least = min(offsets)
        constant, offsets = constant + least, [x - least for x in offsets]
    kept = tuple(offsets) if any(offsets) else ()
    return Affine(terms, constant, kept) if terms or kept else constant


def by_lane(values: Sequence[int]) -> Index:
    """The index with a known value in each lane."""
    return _affine({}, 0, values)


def known(index: Index) -> list[int] | None:
    """The value in each lane, if that is known and the lanes differ."""
    if isinstance(index, int) or index.terms:
        return None
    return [index.constant + x for x in index.offsets]


def is_varying(index: Index) -> bool:
    return isinstance(index, Affine) and (
        bool(index.offsets) or any(x.varying for x in index.terms)
    )


def is_computed_by_lane(index: Index) -> bool:
    return isinstance(index, Affine) and any(x.varying for x in index.terms)


def are_neighbours(index: Index, lanes: int) -> bool:
    """Whether each of the first so many lanes has one more than the lane before."""
    is_pattern = isinstance(index, Affine) and not is_computed_by_lane(index)
    return is_pattern and isinstance(index, Affine) and index.offsets[:lanes] == tuple(range(lanes))


def bounds(index: Index) -> Bounds:
    if isinstance(index, int):
        return index, index
    ends = [sorted(end * n for end in x.bounds or ()) for x, n in index.terms.items()]
    ends.append([index.constant, index.constant + max(index.offsets, default=0)])
    return sum(x[0] for x in ends), sum(x[1] for x in ends)


def mean(length: Index) -> float:
    """A guess at the mean of a number that is not negative."""
    return sum(max(x, 0) for x in bounds(length)) / 2


def within(value: Expr, low: int, high: int) -> Index:
    """The index for an integer that is known to lie from `low` to `high`."""
    if value.const is not None:
        return int(value.const)
    if low == high:
        return low
    value = value.to(I32 if value.varying else I64)
    # A copy, since the same instruction may have other bounds where another test guards it.
    key = "index", value, low, high
    builder = value.builder
    assert isinstance(builder, Builder)
    if key not in builder.known:
        builder.known[key] = Expr(builder, value.dtype, value.registers, value.varying, value.scope)
        builder.known[key].bounds = low, high
    return Affine({builder.known[key]: 1})


def clamped(value: Expr, high: int) -> Index:
    """The index for any integer, moved into the range from 0 to `high`."""
    high = min(high, np.iinfo(value.dtype).max)
    return within(value.max(0).min(high), 0, high) if high else 0


def scalar(builder: Builder, index: Index) -> Expr:
    dtype = I32 if is_varying(index) else I64
    if isinstance(index, int):
        return builder.constant(index, dtype)
    total = builder.constant(0, dtype)
    for x in sorted(index.terms, key=lambda x: x.scope.depth):
        total += x.to(dtype) * index.terms[x]
    if index.offsets:
        return total + builder.each([index.constant + x for x in index.offsets], dtype)
    return total + index.constant


def clamp(builder: Builder, index: Index, high: int) -> Index:
    if (values := known(index)) is not None:
        return by_lane([min(max(x, 0), high) for x in values])
    ends = bounds(index)
    return index if ends[0] >= 0 and ends[1] <= high else clamped(scalar(builder, index), high)


def minimum(builder: Builder, index: Index, limit: Index) -> Index:
    """The smaller of two indices that are not negative."""
    if isinstance(limit, int):
        return clamp(builder, index, limit)
    return within(scalar(builder, index).min(scalar(builder, limit)), 0, bounds(limit)[1])


def divide(builder: Builder, index: Index, divisor: int) -> tuple[Index, Index]:
    """The quotient and remainder of an index that is not negative."""
    if isinstance(index, int):
        return divmod(index, divisor)
    whole = _affine({x: n // divisor for x, n in index.terms.items() if not n % divisor}, 0)
    rest = index - whole * divisor
    if (values := known(rest)) is not None:
        return whole + by_lane([x // divisor for x in values]), by_lane(
            [x % divisor for x in values]
        )
    low, high = (end // divisor for end in bounds(rest))
    if low == high:
        return whole + low, rest - low * divisor
    value = scalar(builder, index).view("u")
    quotient = within(value / divisor, 0, bounds(index)[1] // divisor)
    return quotient, within(value % divisor, 0, divisor - 1)


def flatten(position: Position, shape: Shape) -> Index:
    flat: Index = 0
    for index, size in zip(position, shape, strict=True):
        flat = flat * size + index
    return flat


def unflatten(builder: Builder, flat: Index, shape: Shape) -> Position:
    position = []
    for size in shape[:0:-1]:
        flat, index = divide(builder, flat, size)
        position.append(index)
    return (flat, *position[::-1]) if shape else ()


class _PartitionError(Exception):
    """Asks the loop over `counter` to run in two pieces, the second of which starts at `start`."""

    def __init__(self, counter: Expr, start: int) -> None:
        self.counter, self.start = counter, start


def below(builder: Builder, index: Index, limit: int) -> Expr:
    """Whether `index < limit`. A loop is partitioned where the answer changes."""
    low, high = bounds(index)
    if high < limit or low >= limit:
        return builder.constant(high < limit, BOOL)
    assert isinstance(index, Affine)
    if (values := known(index)) is not None:
        return builder.each([x < limit for x in values], BOOL)
    (counter, factor), *others = index.terms.items()
    if not others and ("may be partitioned", counter) in builder.known:
        assert counter.bounds is not None
        # The answer changes at one step for the first lane, and at one for the last.
        for offset in (0, max(index.offsets, default=0)):
            rest = limit - index.constant - offset
            start = -(-rest // factor) if factor > 0 else rest // factor + 1
            if counter.bounds[0] < start <= counter.bounds[1]:
                raise _PartitionError(counter, start)
    return scalar(builder, index) < limit


def repeat(
    builder: Builder,
    start: Index,
    stop: Index,
    body: Callable[[Index], None],
    *,
    partition: bool = False,
    most: int | None = None,
    expected: float | None = None,
    share: Share | None = None,
) -> None:
    """Run `body` for each index from `start` up to `stop`. With `partition`, piece by piece.

    Where the bounds of the two ends say less, `most` limits the number of steps, and `expected` is
    its mean. A task runs only its `share` of a loop from zero.
    """
    pieces, written, ends = [(start, stop)], 0, share and share.ends(bounds(stop)[1])
    while pieces:
        start, stop = pieces.pop()
        may_partition = (
            partition and isinstance(start, int) and written + len(pieces) + 1 < _MOST_PIECES
        )
        if isinstance(length := stop - start, int) and length <= 1:
            if length == 1 and ends is None:
                body(start)
            elif length == 1 and ends is not None:
                index = scalar(builder, start)
                with builder.when((ends[0] <= index) & (index < ends[1])):
                    body(start)
        elif (
            point := _try_loop(builder, start, stop, body, may_partition, most, expected, ends)
        ) is not None:
            pieces += [(point, stop), (start, point)]
            continue
        written += 1


def _try_loop(
    builder: Builder,
    start: Index,
    stop: Index,
    body: Callable[[Index], None],
    may_partition: bool,
    most: int | None,
    expected: float | None,
    ends: tuple[Expr, Expr] | None,
) -> int | None:
    """Write the loop, as far as it lies within `ends`, or say where to partition it."""
    first, limit = scalar(builder, start), scalar(builder, stop)
    if ends is not None:
        first, limit = first.max(ends[0]), limit.min(ends[1])
    variable = Variable.of(builder, first)
    if expected is None or isinstance(stop - start, int):
        expected = mean(stop - start)
    try:
        with builder.loop(min(bounds(stop - start)[1], most or math.inf), expected) as go_on_if:
            counter = variable.get()
            go_on_if(counter < limit)
            counter.bounds = bounds(start)[0], max(bounds(stop)[1] - 1, bounds(start)[0])
            if may_partition and isinstance(stop, int):
                builder.known["may be partitioned", counter] = counter
            body(Affine({counter: 1}))
            variable.set(builder.pure(I64, "add nsw i64 {0}, 1", counter))
    except _PartitionError as request:
        if request.counter is not counter:
            raise
        return request.start
    return None


def for_each(
    builder: Builder,
    shape: Sequence[int],
    body: Callable[[Position], None],
    *,
    unroll: bool = False,
    partition: bool = False,
    work: float = 0,
) -> None:
    """Run `body` for each position of an array, in order.

    If the instructions of all its `work` are given, any order will do, and threads may share it.
    """
    if unroll or math.prod(shape) == 0:
        for position in itertools.product(*map(range, shape)):
            body(position)
        return
    with spread(builder, work, shape) as shares:
        nested(builder, shape, body, shares, partition)


def nested(
    builder: Builder,
    shape: Sequence[int],
    body: Callable[[Position], None],
    shares: Sequence[Share | None],
    partition: bool = False,
) -> None:
    """A loop for each axis, which takes that axis' share."""

    def nest(outer: Position) -> None:
        if (axis := len(outer)) == len(shape):
            body(outer)
            return
        repeat(
            builder,
            0,
            shape[axis],
            lambda i: nest((*outer, i)),
            partition=partition and len(shape) - axis <= MOST_PARTITIONED_AXES,
            share=shares[axis],
        )

    nest(())
