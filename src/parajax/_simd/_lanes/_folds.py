"""Loops that accumulate. The order of their steps never depends on the number of rows."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from .._graph import Shape
from . import _arrays, _index, _vectors
from ._builder import Builder, Lanes, Variable
from ._index import Index, Position
from ._scalar import Scalar

State: TypeAlias = list[Scalar]
Step: TypeAlias = Callable[[Position, State], State]

# A long sum is a sum of partial sums, so that no accumulator takes many more steps than this.
_RUN = 128
_MOST_STRAIGHT = 48  # instructions
_CHAINS = 4  # independent accumulators, where a step is too short to hide its latency


class Merge(NamedTuple):
    """For a fold whose steps may be grouped in any way."""

    neutral: State
    combine: Callable[[State, Sequence[Scalar]], State]
    rounds: bool  # whether long runs lose accuracy

    @classmethod
    def each(
        cls, neutral: State, operation: Callable[[Scalar, Scalar], Scalar], rounds: bool
    ) -> "Merge":
        """For a state whose parts have nothing to do with each other."""
        return cls(neutral, lambda a, b: list(map(operation, a, b)), rounds)

    def __call__(self, a: State, b: Sequence[Scalar]) -> State:
        return self.combine(a, b)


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
    chains: int | None = None,
) -> State:
    """Apply `step`, which costs `cost`, at each position of `shape`: if `unroll`, inline."""
    if (unroll and _arrays.unrolls(math.prod(shape), cost)) or 0 in shape:
        for position in _arrays.positions(shape):
            state = step(position, state)
        return state
    chains = math.gcd(chains or (_CHAINS if len(state) == 1 and cost <= 8 else 1), shape[-1])
    if merge is None or chains == 1:
        return _Nest(builder, shape, step, varying, merge, _arrays.may_cut(cost)).run((), state)

    def split(joined: State) -> list[State]:
        return [joined[i : i + len(state)] for i in range(0, len(joined), len(state))]

    def steps(at: Position, joined: State) -> State:
        own = enumerate(split(joined))
        return [x for i, chain in own for x in step((*at[:-1], at[-1] * chains + i), chain)]

    wide, fewer = merge._replace(neutral=merge.neutral * chains), (*shape[:-1], shape[-1] // chains)
    nest = _Nest(builder, fewer, steps, varying, wide, False)
    return _pairwise(merge, split(nest.run((), [*state, *wide.neutral[len(state) :]])))


def _pairwise(merge: Merge, states: list[State]) -> State:
    if len(states) == 1:
        return states[0]
    half = len(states) // 2
    return merge(_pairwise(merge, states[:half]), _pairwise(merge, states[half:]))


def across(
    builder: Builder, shape: Shape, plan: _vectors.Plan, step: Step, cost: float, merge: Merge
) -> State:
    """A fold of uniform arrays with a partial result in each lane, and the lanes merged at last."""
    registers: list[State] = []
    for strip in plan.strips:

        def own(at: Position, state: State, strip: _vectors.Strip = strip) -> State:
            return step(plan.join(at[:-1], strip.at(at[-1])), state)

        with builder.across(strip.lanes, strip.live):
            steps = (*plan.outer(shape), strip.steps)
            unroll = math.prod(steps) * strip.lanes.parts * cost <= _MOST_STRAIGHT
            state = fold(
                builder, steps, merge.neutral, own, cost, True, merge, unroll=unroll, chains=1
            )
            state = [
                builder.spread(builder.active.select(*x))
                for x in zip(state, merge.neutral, strict=True)
            ]
        registers += [
            [Scalar(builder, x.dtype, [x.parts[k]], True, builder.scope) for x in state]
            for k in range(strip.lanes.parts)
        ]
    count = plan.strips[0].lanes.per_part
    with builder.across(Lanes(count, 1), count):
        builder.do("")  # no part may be moved past this point, as the parts now meet
        total = _pairwise(merge, registers)
        for half in (count >> k for k in range(1, count.bit_length())):
            picks = ", ".join(f"i32 {i + half if i < half else 'poison'}" for i in range(count))
            template = f"shufflevector {{T}} {{0}}, {{T}} poison, <{count} x i32> <{picks}>"
            total = merge(total, [builder.pure(x.dtype, template, x) for x in total])
        return list(map(builder.first_lane, total))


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
