"""Matrices that change, for algorithms that are written once and run unrolled or as loops."""

from collections.abc import Callable
from typing import TypeAlias

from . import _folds, _index
from ._arrays import Registers, Stored
from ._builder import Builder
from ._folds import State
from ._index import Index, Position
from ._scalar import Scalar

Place: TypeAlias = "Index | tuple[Index, ...]"


class Matrix:
    """One matrix, vector or scalar of a stack."""

    def __init__(self, array: Stored | Registers, outer: Position, flipped: bool = False) -> None:
        self._array, self._outer, self._flipped = array, outer, flipped
        self.shape = array.shape[len(outer) :][:: -1 if flipped else 1]
        self.zero = array.builder.constant(0, array.dtype)

    @property
    def T(self) -> "Matrix":
        return Matrix(self._array, self._outer, not self._flipped)

    def _position(self, place: Place) -> Position:
        own = place if isinstance(place, tuple) else (place,)
        return (*self._outer, *own[:: -1 if self._flipped else 1])

    def __getitem__(self, place: Place) -> Scalar:
        return self._array.get(self._position(place))

    def __setitem__(self, place: Place, value: Scalar) -> None:
        self._array.set(self._position(place), value)


class Loops:
    """Loops that are unrolled if the matrices are in registers."""

    def __init__(self, builder: Builder, unroll: bool, varying: bool) -> None:
        self.builder, self.unroll, self.varying = builder, unroll, varying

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

    def dot(
        self,
        start: Index,
        stop: Index,
        total: Scalar,
        factors: Callable[[Index], tuple[Scalar, Scalar]],
    ) -> Scalar:
        """`total` plus a sum of products."""

        def step(index: Index, state: State) -> State:
            x, y = factors(index)
            return [x.mul_add(y, state[0])]

        return self.carry(start, stop, [total], step)[0]

    def largest(
        self, start: Index, stop: Index, zero: Scalar, size: Callable[[Index], Scalar]
    ) -> Scalar:
        return self.carry(start, stop, [zero], lambda i, state: [state[0].max(size(i))])[0]

    def number(self, index: Index, like: Scalar) -> Scalar:
        return _index.scalar(self.builder, index).to(like.dtype)

    def fill(self, matrix: Matrix, element: Callable[[Index, Index], Scalar]) -> None:
        @self.over(0, matrix.shape[0])
        def _(i: Index) -> None:
            self.over(0, matrix.shape[1])(lambda j: matrix.__setitem__((i, j), element(i, j)))

    def is_diagonal(self, i: Index, j: Index) -> Scalar:
        return _index.scalar(self.builder, i - j).eq(0)

    def swap(self, flag: Scalar, matrix: Matrix, i: Index, j: Index) -> None:
        """Exchange two rows in the lanes of `flag`."""

        @self.over(0, matrix.shape[1])
        def _(k: Index) -> None:
            a, b = matrix[i, k], matrix[j, k]
            matrix[i, k], matrix[j, k] = flag.select(b, a), flag.select(a, b)
