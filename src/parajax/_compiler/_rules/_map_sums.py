"""Outputs that are summed over the rows, in more precision than they have."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from .._codegen import _folds, _index, _tensors, _vectors
from .._codegen._emitter import Emitter
from .._codegen._folds import State
from .._codegen._index import Index, Position
from .._codegen._memory import Buffer, advance
from .._codegen._tensors import Lazy, Stored, Tensor
from .._ir._graph import BOOL, F64, Op, Shape, Value
from .._llvm._builder import Variable
from .._llvm._values import Expr
from .._math import _functions
from ._products import Factor, factors_of, uniform_product

_LEAST_PRODUCT = 64  # elements
_GROUPS_AT_A_TIME = 32  # of rows, whose products are added in their own precision


def _zeros(like: Tensor) -> Lazy:
    zero = like.builder.constant(0, like.dtype)
    return Lazy(like.builder, like.shape, like.dtype, False, lambda _: zero, [], 0)


def _plus(total: State, value: Expr) -> State:
    """A total of doubles has a second part, which takes what the first has rounded away."""
    (old, *lost), new = total, total[0] + value
    if not lost:
        return [new]
    from_value = new - old
    rest = _functions.is_finite(new).select((old - (new - from_value)) + (value - from_value), 0)
    return [new, lost[0] + rest]


class Reduction:
    """One thread's sum over its rows. With `by_lane`, each lane has a sum of its own.

    A sum of floats leaves as two arrays, the second of which has what the first has rounded away.
    """

    def __init__(self, emitter: Emitter, value: Value, pointer: Expr, *, by_lane: bool) -> None:
        self._builder = builder = emitter.builder
        size, dtype = value.size, value.dtype
        pointers = [advance(builder, pointer, i * size, dtype.itemsize) for i in range(2)]
        self._results = [
            Stored(builder, (size,), Buffer(builder, x, size, dtype, False))
            for x in pointers[: 1 + (dtype.kind == "f")]
        ]
        wide = Value(value.shape, F64 if dtype.kind == "f" else dtype)
        self._parts = [emitter.stored(wide, None, by_lane) for _ in range(1 + (dtype == F64))]
        self._zero = builder.constant(0, wide.dtype)
        for part in self._parts:
            part.fill(_zeros(part))

    def add(self, arrays: Sequence[Tensor], mask: Expr) -> None:
        (rows,) = arrays

        def step(at: Position) -> None:
            flat, value = _index.flatten(at, rows.shape), mask.select(rows.at(at), 0)
            total = [x.buffer.load(flat, settled=False) for x in self._parts]
            for part, new in zip(self._parts, _plus(total, value.to(total[0].dtype)), strict=True):
                part.buffer.store(flat, new)

        _tensors.for_each([rows], self._parts, step)

    def finish(self) -> None:
        builder, (first, *second) = self._builder, self._results
        width = builder.lanes.total if self._parts[0].varying else 1
        parts = [part.buffer.by_lane() for part in self._parts]

        def store(at: Position) -> None:
            def step(lane: Index, total: State) -> State:
                own = (x.load(at[0] * width + lane, settled=False) for x in parts)
                return functools.reduce(_plus, own, total)

            start, varying = [self._zero] * len(parts), _index.is_varying(at[0])
            high, *low = _folds.carry(builder, 0, width, start, step, varying)
            first.set(at, rounded := sum(low, high).to(first.dtype))
            for result in second:
                rest = sum(low, high - rounded.to(F64)).to(first.dtype)
                result.set(at, _functions.is_finite(rounded).select(rest, 0))

        writes = [(1,)] * len(self._results)
        vectorized = _vectors.vectorization(
            builder, first.shape, first.dtype, 8, [(width,)], writes
        )
        if vectorized is None:
            _index.for_each(builder, first.shape, store)
        else:
            _vectors.for_each(builder, first.shape, vectorized, store, 8, partition=False)


class Factored(NamedTuple):
    """A product of two of a row's arrays, such as the gradient of a shared matrix."""

    ops: list[Op]  # the product, and the transposition after it, which nothing else needs
    strides: Shape  # in the result, of each axis of the product


def factored(value: Value, uses: dict[Value, int]) -> Factored | None:
    ops = []
    if (move := value.made_by("transpose")) is not None and uses[value] == 1:
        ops, value = [move], move.inputs[0]
    dot = value.made_by("dot_general")
    if dot is None or uses[value] != 1 or value.size < _LEAST_PRODUCT or value.dtype.kind != "f":
        return None
    if not all(x.varying and x.size < value.size for x in dot.inputs):
        return None
    if move is None or not ops:
        return Factored([dot], _vectors.row_major(dot.shape))
    steps = _vectors.row_major(move.shape)
    long = (steps[move["permutation"].index(i)] for i, n in enumerate(move.shapes[0]) if n > 1)
    return Factored([dot, move], tuple(next(long) if n > 1 else 0 for n in dot.shape))


class ProductReduction(Reduction):
    """The sum over the lanes is one more axis of a matrix product.

    Adding in more precision would cost as much as the product, so it is done only now and then.
    """

    def __init__(self, emitter: Emitter, value: Value, pointer: Expr, found: Factored) -> None:
        super().__init__(emitter, value, pointer, by_lane=False)
        self._emitter, self._op, self._strides = emitter, found.ops[0], found.strides
        self._recent = emitter.stored(Value(value.shape, value.dtype))
        self._recent.fill(_zeros(self._recent))
        self._groups = Variable.of(self._builder, _index.scalar(self._builder, 0))

    def _pass_on(self) -> None:
        self._recent.buffer.touch()
        super().add([self._recent], self._builder.constant(True, BOOL))
        self._recent.fill(_zeros(self._recent))

    def finish(self) -> None:
        self._pass_on()
        super().finish()

    def add(self, arrays: Sequence[Tensor], mask: Expr) -> None:
        emitter, op, lanes = self._emitter, self._op, self._builder.lanes.total
        factors, inner = factors_of(
            op, [x.reshape(s) for x, s in zip(arrays, op.shapes, strict=True)]
        )

        def with_lanes(x: Tensor, places: Sequence[int]) -> Factor:
            copy = emitter.stored(x, varying=True)
            copy.fill(
                Lazy(x.builder, x.shape, x.dtype, True, lambda at: mask.select(x.at(at), 0), [x], 1)
            )
            buffer = copy.buffer.by_lane()
            buffer.touch()
            return Factor(
                Stored(x.builder, (*x.shape, lanes), buffer), [*places, len(op.shape) + len(inner)]
            )

        def put(at: Position, value: Expr) -> None:
            flat = sum((i * n for i, n in zip(at, self._strides, strict=True)), 0)
            self._recent.buffer.store(flat, self._recent.buffer.load(flat, settled=False) + value)

        dense = min((i for i, n in enumerate(op.shape) if n > 1), key=self._strides.__getitem__)
        both = [with_lanes(*x) for x in factors]
        uniform_product(
            emitter, both, op.shape, (*inner, lanes), op.outputs[0].dtype, lambda _: put, dense
        )
        self._groups.set(groups := self._groups.get() + 1)
        with self._builder.when((groups % _GROUPS_AT_A_TIME).eq(0)):
            self._pass_on()
