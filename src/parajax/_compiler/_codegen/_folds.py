"""Loops that accumulate. The order of their steps never depends on the number of rows."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from .._ir._graph import Shape
from .._llvm._builder import Builder, Variable
from .._llvm._lines import Lanes
from .._llvm._values import Expr
from . import _index, _tensors, _vectors
from ._index import Index, Position

State: TypeAlias = list[Expr]
Step: TypeAlias = Callable[[Position, State], State]
IndexStep: TypeAlias = Callable[[Index, State], State]

# A long fold is a tree of partial results. An accumulator takes at most `RUN` elements, or else
# `_FAN_IN` partial results. Equal terms round alike, so its error grows with their number.
RUN, _FAN_IN = 128, 16
_SHORT_RUN = 32  # elements; XLA has longer ones only in products with a matrix
_MOST_STRAIGHT = 48  # instructions
_CHAINS = 4  # independent accumulators, where a step is too short to hide its latency


class Merge(NamedTuple):
    """How to join the results of two parts of a fold, whose steps may be grouped in any way."""

    neutral: State
    combine: Callable[[State, Sequence[Expr]], State]
    rounds: bool  # whether long runs lose accuracy
    commutes: bool = True  # or else the elements must stay in their order
    run: int = RUN

    @classmethod
    def each(cls, neutral: State, operation: Callable[[Expr, Expr], Expr], rounds: bool) -> "Merge":
        """The merge for a state whose parts have nothing to do with each other."""
        return cls(neutral, lambda a, b: list(map(operation, a, b)), rounds)

    def in_short_runs(self, length: int) -> "Merge":
        """For a fold of `length` elements that is to be as accurate as one of XLA's reductions."""
        return self if length <= RUN else self._replace(run=_SHORT_RUN)

    def __call__(self, a: State, b: Sequence[Expr]) -> State:
        return self.combine(a, b)


def carry(
    builder: Builder,
    start: Index,
    stop: Index,
    state: Sequence[Expr],
    step: IndexStep,
    varying: bool,
    *,
    partition: bool = False,
    most: int | None = None,
    expected: float | None = None,
) -> State:
    """A loop that passes `state` from each step to the next."""
    variables = [Variable.of(builder, x, varying) for x in state]

    def body(index: Index) -> None:
        for variable, value in zip(
            variables, step(index, [x.get() for x in variables]), strict=True
        ):
            variable.set(value)

    _index.repeat(builder, start, stop, body, partition=partition, most=most, expected=expected)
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
    if (unroll and _tensors.unrolls(math.prod(shape), cost)) or 0 in shape:
        for position in _tensors.positions(shape):
            state = step(position, state)
        return state
    chains = math.gcd(chains or (_CHAINS if len(state) == 1 and cost <= 8 else 1), shape[-1])
    if merge is None or chains == 1 or not merge.commutes:
        return _nest(
            builder, shape, state, step, varying, merge, partition=_tensors.may_partition(cost)
        )

    def split(joined: State) -> list[State]:
        return [joined[i : i + len(state)] for i in range(0, len(joined), len(state))]

    def steps(at: Position, joined: State) -> State:
        own = enumerate(split(joined))
        return [x for i, chain in own for x in step((*at[:-1], at[-1] * chains + i), chain)]

    wide, fewer = merge._replace(neutral=merge.neutral * chains), (*shape[:-1], shape[-1] // chains)
    start = [*state, *wide.neutral[len(state) :]]
    return _pairwise(
        merge, split(_nest(builder, fewer, start, steps, varying, wide, partition=False))
    )


def _pairwise(merge: Merge, states: list[State]) -> State:
    if len(states) == 1:
        return states[0]
    half = len(states) // 2
    return merge(_pairwise(merge, states[:half]), _pairwise(merge, states[half:]))


def across(
    builder: Builder,
    shape: Shape,
    vectorized: _vectors.Vectorization,
    step: Step,
    cost: float,
    merge: Merge,
) -> State:
    """A fold of uniform arrays with a partial result in each lane, and the lanes merged at last."""
    registers: list[State] = []
    for strip in vectorized.strips:

        def own(at: Position, state: State, strip: _vectors.Strip = strip) -> State:
            return step(vectorized.join(at[:-1], strip.at(at[-1])), state)

        with builder.across(strip.lanes, strip.live):
            steps = (*vectorized.outer(shape), strip.steps)
            unroll = math.prod(steps) * strip.lanes.interleave * cost <= _MOST_STRAIGHT
            state = fold(
                builder, steps, merge.neutral, own, cost, True, merge, unroll=unroll, chains=1
            )
            state = [
                builder.spread(builder.active.select(*x))
                for x in zip(state, merge.neutral, strict=True)
            ]
        registers += [
            [Expr(builder, x.dtype, [x.registers[k]], True, builder.scope) for x in state]
            for k in range(strip.lanes.interleave)
        ]
    count = vectorized.strips[0].lanes.width
    with builder.across(Lanes(count, 1), count):
        builder.do("")  # no line may be moved past this point, as the registers now meet
        total = _pairwise(merge, registers)
        for half in (count >> k for k in range(1, count.bit_length())):
            picks = ", ".join(f"i32 {i + half if i < half else 'poison'}" for i in range(count))
            template = f"shufflevector {{T}} {{0}}, {{T}} poison, <{count} x i32> <{picks}>"
            total = merge(total, [builder.pure(x.dtype, template, x) for x in total])
        return list(map(builder.lane, total))


def _nest(
    builder: Builder,
    shape: Shape,
    state: State,
    step: Step,
    varying: bool,
    merge: Merge | None,
    *,
    partition: bool,
) -> State:
    def run(outer: Position, state: State) -> State:
        if (axis := len(outer)) == len(shape):
            return step(outer, state)
        return Span.of(builder, 0, shape[axis], varying).fold(
            state,
            lambda index, state: run((*outer, index), state),
            merge,
            weight=math.prod(shape[axis + 1 :]),
            partition=partition and len(shape) - axis <= _index.MOST_PARTITIONED_AXES,
        )

    return run((), state)


class Span(NamedTuple):
    """The indices from `start` up to `stop`, of which there are at most `most`."""

    builder: Builder
    start: Index
    stop: Index
    most: int
    mean: float
    end: Index  # of the span that this one is a block of
    varying: bool  # whether the state of its loops is

    @classmethod
    def of(cls, builder: Builder, start: Index, stop: Index, varying: bool) -> "Span":
        length = stop - start
        return cls(
            builder, start, stop, _index.bounds(length)[1], _index.mean(length), stop, varying
        )

    def fold(
        self,
        state: State,
        step: IndexStep,
        merge: Merge | None,
        *,
        weight: int = 1,
        partition: bool = False,
    ) -> State:
        """Apply `step`, which takes `weight` elements in, at each index."""
        if merge is None or not merge.rounds or self.most * weight <= merge.run:
            return self._carry(state, step, partition=partition)
        if (leaf := merge.run // weight) < 2 and self.most <= _FAN_IN:
            return self._carry(state, lambda i, state: merge(state, step(i, merge.neutral)))

        def block(span: Span, state: State) -> State:
            return merge(state, span.fold(merge.neutral, step, merge, weight=weight))

        return self._by_block(_FAN_IN if leaf < 2 else leaf, state, block)

    def scan(
        self, before: State, step: IndexStep, merge: Merge, put: Callable[[Index, State], None]
    ) -> State:
        """The fold of its own indices. `put` gets the fold up to each, on top of `before`."""

        def element(index: Index, state: State) -> State:
            put(index, merge(before, state := step(index, state)))
            return state

        def block(span: Span, state: State) -> State:
            return merge(state, span.scan(merge(before, state), step, merge, put))

        if self.most <= _FAN_IN:
            return self._carry(merge.neutral, element)
        return self._by_block(_FAN_IN, merge.neutral, block)

    def _carry(self, state: State, step: IndexStep, *, partition: bool = False) -> State:
        builder, start, stop, most, mean, _, varying = self
        return carry(
            builder,
            start,
            stop,
            state,
            step,
            varying,
            partition=partition,
            most=most,
            expected=mean,
        )

    def _by_block(self, leaf: int, state: State, step: "Callable[[Span, State], State]") -> State:
        """Pass `state` through the largest blocks of a tree whose least have `leaf` indices."""
        builder, length = self.builder, leaf
        while length * _FAN_IN < self.most:
            length *= _FAN_IN
        blocks = max(math.ceil(self.mean / length), 1)

        def block(number: Index, state: State) -> State:
            first = self.start + number * length
            last = _index.minimum(builder, first + length, self.end)
            span = self._replace(start=first, stop=last, most=length, mean=self.mean / blocks)
            return step(span, state)

        left = _index.clamp(builder, self.stop - self.start, self.most)
        count = _index.divide(builder, left + (length - 1), length)[0]
        return carry(builder, 0, count, state, block, self.varying, expected=blocks)
