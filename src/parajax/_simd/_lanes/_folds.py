"""Loops that accumulate. The order of their steps depends on shapes alone, never on the lanes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from .._graph import Shape
from . import _arrays, _index
from ._builder import Builder, Variable
from ._index import Index, Position
from ._scalar import Scalar

State: TypeAlias = list[Scalar]
Step: TypeAlias = Callable[[Position, State], State]

# A long sum is a sum of partial sums, so that no accumulator takes many more steps than this.
_RUN = 128
_CHAINS = 4  # independent accumulators, where a step is too short to hide its latency


class Merge(NamedTuple):
    """For a fold whose steps may be grouped in any way."""

    neutral: State
    combine: Callable[[Scalar, Scalar], Scalar]
    rounds: bool  # whether long runs lose accuracy

    def __call__(self, a: State, b: Sequence[Scalar]) -> State:
        return list(map(self.combine, a, b))


def carry(
    builder: Builder,
    start: Index,
    stop: Index,
    state: Sequence[Scalar],
    step: Callable[[Index, State], State],
    varying: bool,
    *,
    cut: bool = False,
) -> State:
    """A loop that passes `state` from each step to the next."""
    variables = [Variable.of(builder, x, varying) for x in state]

    def body(index: Index) -> None:
        for variable, value in zip(
            variables, step(index, [x.get() for x in variables]), strict=True
        ):
            variable.set(value)

    _index.repeat(builder, start, stop, body, cut=cut)
    return [x.get() for x in variables]


def fold(
    builder: Builder,
    shape: Shape,
    state: State,
    step: Step,
    cost: float,
    varying: bool,
    merge: Merge | None = None,
    *,
    unroll: bool = True,
) -> State:
    """Apply `step`, which costs `cost`, at each position of `shape`: if `unroll`, inline."""
    if (unroll and _arrays.unrolls(math.prod(shape), cost)) or 0 in shape:
        for position in _arrays.positions(shape):
            state = step(position, state)
        return state
    if merge is not None and len(state) == 1 and cost <= 8 and shape[-1] % _CHAINS == 0:

        def steps(at: Position, chains: State) -> State:
            return [step((*at[:-1], at[-1] * _CHAINS + i), [x])[0] for i, x in enumerate(chains)]

        wide, fewer = merge._replace(neutral=merge.neutral * _CHAINS), shape[-1] // _CHAINS
        a, b, c, d = _Nest(builder, (*shape[:-1], fewer), steps, varying, wide, False).run(
            (), [*state, *wide.neutral[1:]]
        )
        return merge(merge([a], [b]), merge([c], [d]))
    return _Nest(builder, shape, step, varying, merge, _arrays.may_cut(cost)).run((), state)


class _Nest(NamedTuple):
    builder: Builder
    shape: Shape
    step: Step
    varying: bool
    merge: Merge | None
    cut: bool

    def run(self, outer: Position, state: State) -> State:
        if len(outer) == len(self.shape):
            return self.step(outer, state)
        size = self.shape[len(outer)]
        return self._span(outer, 0, size, size, state)

    def _span(self, outer: Position, start: Index, stop: Index, most: int, state: State) -> State:
        builder, merge = self.builder, self.merge
        inner = math.prod(self.shape[len(outer) + 1 :])
        if merge is None or not merge.rounds or most * inner <= _RUN:

            def step(index: Index, state: State) -> State:
                return self.run((*outer, index), state)

            cut = self.cut and len(self.shape) - len(outer) <= _index.MOST_CUT_AXES
            return carry(builder, start, stop, state, step, self.varying, cut=cut)
        length = max(_RUN // inner, 1)
        while length * _RUN < most:
            length *= _RUN
        size = self.shape[len(outer)]

        def partial(number: Index, state: State) -> State:
            first = start + number * length
            if length == 1:
                return merge(
                    state, self.run((*outer, _index.clamp(builder, first, size - 1)), merge.neutral)
                )
            last = _index.clamp(builder, first + length, size)
            return merge(state, self._span(outer, first, last, length, merge.neutral))

        count: Index = -(-most // length)
        if not isinstance(stop - start, int):  # the last span of its kind is shorter
            left = _index.clamp(builder, stop - start, most)
            count = _index.divide(builder, left + (length - 1), length)[0]
        return carry(builder, 0, count, state, partial, self.varying)
