"""The arithmetic of a fold: how it takes elements in, in what precision, and in what order."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._codegen._emitter import Emitter
from .._codegen._folds import RUN, Merge, State
from .._codegen._numbers import Number
from .._cost._instructions import region_cost, running_axis
from .._ir._graph import F32, F64, Op, simple_reducers
from .._llvm._values import Expr
from ._elementwise import PLAIN
from ._extrema import is_arg_extremum

_NEUTRAL = {
    "add": 0,
    "xor": 0,
    "multiply": 1,
}  # the others may take their start any number of times


class Reducer(NamedTuple):
    """A fold's first state, and its step. The state may be wider than the results."""

    start: State
    step: Callable[[State, Sequence[Expr]], State]  # from the elements at one position
    cost: float
    merge: Merge | None  # None if the steps must be taken one after another


def reducer(emitter: Emitter, op: Op, start: State, length: int) -> Reducer:
    """How a region combines its values, in a fold of `length` elements."""
    found = _reducer(emitter, op, start, length)
    return found._replace(merge=found.merge and found.merge.in_short_runs(length))


def _reducer(emitter: Emitter, op: Op, start: State, length: int) -> Reducer:
    if op.name == "sum_of_products":
        merge = Merge.each([start[0].like(0)], PLAIN["add"], True)
        return Reducer(start, lambda state, pair: [pair[0].mul_add(pair[1], state[0])], 2, merge)
    names = simple_reducers(op.regions[0])
    if op.attributes.get("complex") == "multiply":
        names = ["multiply"] * 2
    running = running_axis(op) if op.name == "reduce_window" else None
    if names is None:
        return _of_region(emitter, op, start, running)

    # No grouping spares a product a rounding, and a running sum is cheaper wide than grouped.
    widened = ("multiply", "add") if running else ("multiply",)
    given, neutral, rounds = start, [], False
    start = [
        x.to(F64) if x.dtype == F32 and name in widened and length > RUN else x
        for x, name in zip(given, names, strict=True)
    ]
    for name, x, narrow in zip(names, start, given, strict=True):
        neutral.append(x.like(_NEUTRAL[name]) if name in _NEUTRAL else x)
        rounds |= name in _NEUTRAL and x.dtype.kind == "f" and x.dtype == narrow.dtype

    def each(a: State, b: Sequence[Expr]) -> State:
        """Also for several states in a row."""
        return [
            PLAIN[names[i % len(names)]](x, y) for i, (x, y) in enumerate(zip(a, b, strict=True))
        ]

    def times(a: State, b: Sequence[Expr]) -> State:
        return (Number(*a) * Number(*b)).parts

    merge, cost = Merge(neutral, each, rounds), len(names)
    if op.attributes.get("complex") == "multiply":
        merge, cost = Merge([neutral[0], neutral[0].like(0)], times, rounds), 4

    def step(state: State, new: Sequence[Expr]) -> State:
        return merge(state, [x.to(y.dtype) for x, y in zip(new, state, strict=True)])

    return Reducer(start, step, cost, merge)


def _of_region(emitter: Emitter, op: Op, start: State, running: tuple[int, bool] | None) -> Reducer:
    """The reducer of any region.

    Like XLA, it regroups a running fold, and a reduction that has one result.
    """
    (region,), merge = op.regions, None

    def step(state: State, new: Sequence[Expr]) -> State:
        backwards = running is not None and running[1]
        return emitter.apply(region, *(*new, *state) if backwards else (*state, *new))

    def in_order(a: State, b: Sequence[Expr]) -> State:
        """Of two NaNs, the one that comes first wins."""
        choose = (a[1] <= b[1]).select
        return step(list(map(choose, a, b)), list(map(choose, b, a)))

    if is_arg_extremum(op):
        merge = Merge(start, in_order, False)
    elif running or (op.name == "reduce" and (len(start) == 1 or "complex" in op.attributes)):
        merge = Merge(start, step, any(x.dtype.kind == "f" for x in start), commutes=False)
    return Reducer(start, step, max(region_cost(region), 1), merge)


def narrowed(op: Op, state: State) -> State:
    """A fold's state in the dtypes of its results."""
    return [x.to(output.dtype) for x, output in zip(state, op.outputs, strict=True)]
