"""Running sums, and other cumulative operations."""

import functools
from collections.abc import Callable, Sequence

from .._codegen import _index, _tensors, _vectors
from .._codegen._emitter import Emitter
from .._codegen._folds import RUN, Merge, Span, State
from .._codegen._index import Index, Position
from .._codegen._tensors import Tensor
from .._ir._graph import Op, is_straight
from .._llvm._builder import Builder
from .._llvm._lines import Lanes
from .._llvm._values import Expr
from . import _reducers
from ._reducers import Reducer, narrowed

_LANES = 16  # along one line. They take long enough to hide the wait for the lanes before them.
_LEAST_ALONG = 64  # elements


def cumulative(
    emitter: Emitter, op: Op, inputs: list[Tensor], axis: int, backwards: bool
) -> list[Tensor]:
    builder, count, length = emitter.builder, len(op.outputs), op.shape[axis]
    sources, varying = inputs[:count], op.outputs[0].varying
    reducer = _reducers.reducer(emitter, op, [x.at(()) for x in inputs[count:]], length)
    cost, merge = _tensors.joint_cost(sources) + reducer.cost, reducer.merge
    unroll = _tensors.fits_registers(builder, sources[0].size, cost)
    results = [] if unroll else [emitter.stored(x, op.shape) for x in op.outputs]
    values: dict[Position, State] = {}

    lines, vectorized, is_along = op.shape[:axis] + op.shape[axis + 1 :], None, False
    if results and not varying and is_straight(op.regions[0]):
        kept = [(i, 1) for i in range(len(op.shape)) if i != axis]
        reads, writes = (
            _tensors.moved(_tensors.joint_strides(x), kept) for x in (sources, results)
        )
        dtype = max((x.dtype for x in reducer.start), key=lambda dtype: dtype.itemsize)
        is_along = length >= _LEAST_ALONG and _vectors.row_major(op.shape)[axis] == 1
        if not is_along:
            vectorized = _vectors.vectorization(builder, lines, dtype, cost, reads, writes)

    def line(others: Position) -> None:
        def place(index: Index) -> Position:
            return *others[:axis], length - 1 - index if backwards else index, *others[axis:]

        def take(index: Index, state: State) -> State:
            return reducer.step(state, [x.at(place(index)) for x in sources])

        def put(index: Index, state: State) -> None:
            values[place(index)] = narrowed(op, state)
            for result, value in zip(results, values[place(index)], strict=False):
                result.set(place(index), value)

        if unroll:
            functools.reduce(lambda x, i: _putting(take, put)(i, x), range(length), reducer.start)
        elif is_along:
            _along(builder, reducer, length, take, put)
        else:
            is_varying = varying or any(map(_index.is_varying, others))
            _scan(Span.of(builder, 0, length, is_varying), reducer.start, take, merge, put, RUN)

    if vectorized is None:
        work = sources[0].size * (1 + cost / _LANES) * is_along
        _index.for_each(builder, lines, line, unroll=unroll, work=work)
    else:
        _vectors.for_each(builder, lines, vectorized, line, cost, False, vectorized.cost * length)
    return [*results] or [
        emitter.registers(x, [values[at][i] for at in _tensors.positions(op.shape)])
        for i, x in enumerate(op.outputs)
    ]


Take = Callable[[Index, State], State]
Put = Callable[[Index, State], None]


def _putting(take: Take, put: Put) -> Take:
    def step(index: Index, state: State) -> State:
        put(index, state := take(index, state))
        return state

    return step


def _scan(span: Span, start: State, take: Take, merge: Merge | None, put: Put, run: int) -> State:
    """The last state. If steps round, an accumulator takes no more than a `run` of them."""
    if merge is not None and merge.rounds and span.most > run:
        return merge(start, span.scan(start, take, merge, put))
    return span.fold(start, _putting(take, put), None)


def _along(builder: Builder, reducer: Reducer, length: int, take: Take, put: Put) -> None:
    """Lay the lanes along a line. A state then has the fold up to each lane's element."""
    merge, (whole, rest) = reducer.merge, divmod(length, _LANES)
    assert merge is not None

    def after(a: State, b: Sequence[Expr]) -> State:
        return merge([builder.shuffle(x, x, [_LANES - 1] * _LANES) for x in a], b)

    def positions(number: Index) -> Index:
        return number * _LANES + _index.by_lane([min(i, builder.live - 1) for i in range(_LANES)])

    def take_lanes(number: Index, before: State) -> State:
        state = take(positions(number), merge.neutral)
        for bit in (1 << k for k in range(_LANES.bit_length() - 1)):
            # Each lane in the upper half of a group takes in the last of the lower half.
            picks = [(i & -bit) - 1 if i & bit else _LANES + i for i in range(_LANES)]
            earlier = [builder.shuffle(*x, picks) for x in zip(state, merge.neutral, strict=True)]
            state = merge(earlier, state)
        return after(before, state)

    def put_lanes(number: Index, state: State) -> None:
        put(positions(number), state)

    with builder.across(Lanes(_LANES, 1), _LANES):
        span, by_lanes = Span.of(builder, 0, whole, True), merge._replace(combine=after)
        state = _scan(span, reducer.start, take_lanes, by_lanes, put_lanes, _LANES)
    if rest:
        with builder.across(Lanes(_LANES, 1), rest):
            put_lanes(whole, take_lanes(whole, state))
