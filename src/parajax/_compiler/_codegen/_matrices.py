"""Matrices that change, for algorithms that are written once and run unrolled or as loops."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from .._ir._graph import DType, Op, grouped_by_array
from .._llvm._builder import Builder
from .._llvm._values import Expr
from . import _folds, _index, _vectors
from ._folds import Merge, Span, State
from ._index import Index, Position
from ._numbers import Factor, Number
from ._tensors import Registers, Stored, Tensor

Place: TypeAlias = "Index | tuple[Index, ...]"

_LEAST_ACROSS = 4


class Matrix:
    """One matrix, vector or scalar of a stack. A complex one has an array for each part."""

    def __init__(
        self,
        arrays: Sequence[Tensor],
        outer: Position,
        flipped: bool = False,
        conjugated: bool = False,
    ) -> None:
        self._arrays, self._outer = arrays, outer
        self._flipped, self._conjugated = flipped, conjugated
        self.shape = arrays[0].shape[len(outer) :][:: -1 if flipped else 1]
        self.zero = Number(*(x.builder.constant(0, x.dtype) for x in arrays))

    @property
    def T(self) -> "Matrix":
        return Matrix(self._arrays, self._outer, not self._flipped, self._conjugated)

    @property
    def H(self) -> "Matrix":
        return Matrix(self._arrays, self._outer, not self._flipped, not self._conjugated)

    def _position(self, place: Place) -> Position:
        own = place if isinstance(place, tuple) else (place,)
        return (*self._outer, *own[:: -1 if self._flipped else 1])

    def __getitem__(self, place: Place) -> Number:
        at = self._position(place)
        value = Number(*(x.get(at) for x in self._arrays))
        return value.conj() if self._conjugated else value

    def __setitem__(self, place: Place, value: Factor) -> None:
        number = self.zero.like(value)
        number = number.conj() if self._conjugated else number
        at = self._position(place)
        for array, part in zip(self._arrays, number.parts, strict=True):
            assert isinstance(array, Stored | Registers)
            array.set(at, part, None if array.builder.lanes_are_rows else array.builder.active)


def matrices(op: Op, arrays: Sequence[Tensor], outer: Position) -> list[Matrix]:
    """The matrices at one position. `arrays` are an operation's inputs and then its outputs."""
    return [Matrix(parts, outer) for parts in grouped_by_array(op, arrays)]


class Loops:
    """Loops that are unrolled if the matrices are in registers."""

    def __init__(self, builder: Builder, dtype: DType, unroll: bool, varying: bool) -> None:
        self.builder, self.unroll, self.varying = builder, unroll, varying
        self._width = _vectors.width(builder, dtype)

    @property
    def has_free_lanes(self) -> bool:
        return not (self.unroll or self.varying)

    def carry(
        self, start: Index, stop: Index, state: State, step: Callable[[Index, State], State]
    ) -> State:
        if not self.unroll:
            return _folds.carry(self.builder, start, stop, state, step, self.varying)
        assert isinstance(start, int)
        assert isinstance(stop, int)
        for index in range(start, stop):
            state = step(index, state)
        return state

    def over(self, start: Index, stop: Index) -> Callable[[Callable[[Index], None]], None]:
        """A decorator that runs its function for each index."""

        def run(body: Callable[[Index], None]) -> None:
            def step(index: Index, state: State) -> State:
                body(index)
                return state

            self.carry(start, stop, [], step)

        return run

    def across(
        self, start: Index, stop: Index, size: int
    ) -> Callable[[Callable[[Index], None]], None]:
        """Like `over`, for steps that do not depend on each other, along an axis of this `size`.

        If the matrices are uniform, each lane takes a step.
        """
        builder = self.builder
        if not self.has_free_lanes or size < _LEAST_ACROSS:
            return self.over(start, stop)

        def run(body: Callable[[Index], None]) -> None:
            def step(position: Position) -> None:
                (index,), before = position, builder.active
                if start != 0:
                    builder.active &= _index.scalar(builder, index - start) >= 0
                if stop != size:
                    builder.active &= _index.scalar(builder, index - stop) < 0
                body(index)
                builder.active = before

            self.varying = True
            strips = _vectors.strips((size,), self._width, 4, 4)
            _vectors.along(builder, strips, step, wanted=(start, stop))
            self.varying = False

        return run

    def columns(
        self, matrix: Matrix, start: Index = 0
    ) -> Callable[[Callable[[Index], None]], None]:
        return self.across(start, matrix.shape[1], matrix.shape[1])

    def dot(
        self,
        start: Index,
        stop: Index,
        total: Number,
        factors: Callable[[Index], tuple[Number, Number]],
    ) -> Number:
        """`total` plus a sum of products."""

        def step(index: Index, state: State) -> State:
            x, y = factors(index)
            return x.mul_add(y, Number(*state)).parts

        return Number(*self._sum(start, stop, total.parts, step))

    def _sum(self, start: Index, stop: Index, state: State, step: _folds.IndexStep) -> State:
        if self.unroll:
            return self.carry(start, stop, state, step)
        merge = Merge.each([x.like(0) for x in state], Expr.__add__, True)
        return Span.of(self.builder, start, stop, self.varying).fold(state, step, merge)

    def largest(
        self, start: Index, stop: Index, least: Expr, element: Callable[[Index], Number]
    ) -> Expr:
        """The size of the largest part of any element, or NaN if there is one."""

        def step(index: Index, state: State) -> State:
            return [state[0].call("maximum", element(index).largest())]

        return self.carry(start, stop, [least], step)[0]

    def squares(
        self, start: Index, stop: Index, total: Expr, element: Callable[[Index], Number]
    ) -> Expr:
        return self._sum(start, stop, [total], lambda i, state: [element(i).square(state[0])])[0]

    def number(self, index: Index, like: Expr) -> Expr:
        return _index.scalar(self.builder, index).to(like.dtype)

    def fill(self, matrix: Matrix, element: Callable[[Index, Index], Factor]) -> None:
        @self.over(0, matrix.shape[0])
        def _(i: Index) -> None:
            self.columns(matrix)(lambda j: matrix.__setitem__((i, j), element(i, j)))

    def fill_identity(self, matrix: Matrix) -> None:
        dtype = matrix.zero.real.dtype
        self.fill(matrix, lambda i, j: _index.scalar(self.builder, i - j).eq(0).to(dtype))

    def swap(self, flag: Expr, matrix: Matrix, i: Index, j: Index) -> None:
        """Exchange two rows in the lanes of `flag`."""

        @self.columns(matrix)
        def _(k: Index) -> None:
            a, b = matrix[i, k], matrix[j, k]
            matrix[i, k], matrix[j, k] = b.where(flag, a), a.where(flag, b)
