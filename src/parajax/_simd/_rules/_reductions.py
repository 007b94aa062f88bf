"""Reductions, windows and cumulative operations."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .._emitter import Emitter
from .._graph import F32, F64, Op, Shape, is_straight, simple_reducer
from .._lanes import _arrays, _folds, _index, _vectors
from .._lanes._arrays import Lazy, Registers, Tensor
from .._lanes._builder import Builder
from .._lanes._folds import Merge, State
from .._lanes._index import Index, Position
from .._lanes._scalar import Scalar
from .._lanes._vectors import Strides
from .._passes._cost import region_cost, running_axis
from ._elementwise import PLAIN
from ._extrema import is_arg_extremum
from ._shapes import locate_in_padded

_LONG_RUN = 128  # beyond it, a running sum of floats is kept in double precision
_MOST_UNROLLED_LOADS = 16
_MOST_SCALAR_RESULTS = 3
_MERGING_LANES = 8  # instructions


class _Reducer(NamedTuple):
    """How to take the elements at one position into the state."""

    step: Callable[[State, Sequence[Scalar]], State]
    cost: float
    merge: Merge | None


def _reducer(emitter: Emitter, op: Op, start: State) -> _Reducer:
    if op.name == "sum_of_products":
        merge = Merge.each([start[0].like(0)], PLAIN["add"], True)
        return _Reducer(lambda state, pair: [pair[0].mul_add(pair[1], state[0])], 2, merge)
    (region,), name = op.regions, simple_reducer(op.regions[0])
    if name is None or name == "xor":

        def step(state: State, new: Sequence[Scalar]) -> State:
            return emitter.apply(region, *state, *new)

        def in_order(a: State, b: Sequence[Scalar]) -> State:
            """Of two NaNs, the one that comes first wins."""
            choose = (a[1] <= b[1]).select
            return step(list(map(choose, a, b)), list(map(choose, b, a)))

        found = Merge(start, in_order, False) if is_arg_extremum(op) else None
        return _Reducer(step, max(region_cost(region), 1), found)
    neutral = {"add": 0, "multiply": 1}.get(name)
    rounds = name == "add" and start[0].dtype.kind == "f"
    merge = Merge.each(start if neutral is None else [start[0].like(neutral)], PLAIN[name], rounds)
    return _Reducer(merge.__call__, 1, merge)


def _folded(
    emitter: Emitter,
    op: Op,
    inputs: list[Tensor],
    window: Shape,
    take: Callable[[_Reducer, Position, Position, State], State],
    strides: frozenset[Strides],
) -> list[Tensor]:
    """For each position of the outputs, `take` in the elements at each position of `window`.

    The `strides` run over the axes of the outputs, and then over those of the window.
    """
    count, length = len(op.outputs), math.prod(window)
    start = [x.at(()) for x in inputs[-count:]]
    reducer = _reducer(emitter, op, start)
    cost = _arrays.joint_cost(inputs) + reducer.cost
    in_memory = length > _MOST_UNROLLED_LOADS and any(x.reads for x in inputs)
    unroll = _arrays.unrolls(length, cost) and not in_memory

    builder, rank = emitter.builder, len(op.shape)
    outer, inner = (frozenset(x[own] for x in strides) for own in (slice(rank), slice(rank, None)))
    plan = None
    in_registers = unroll and (not builder.one_row or all(isinstance(x, Registers) for x in inputs))
    if (
        reducer.merge
        and not op.outputs[0].varying
        and not in_registers
        and op.name != "reduce_window"
    ):
        plan = _along_the_window(builder, op, window, cost, outer, inner)

    def reduce_at(position: Position) -> State:
        step = functools.partial(take, reducer, position)
        if plan is not None and reducer.merge is not None:
            found = _folds.across(builder, window, plan, step, cost, reducer.merge)
            return found if start[0] is reducer.merge.neutral[0] else reducer.merge(start, found)
        varying = op.outputs[0].varying or any(map(_index.is_varying, position))
        return _folds.fold(
            builder, window, start, step, cost, varying, reducer.merge, unroll=unroll
        )

    if count == 1 and plan is None and all(map(is_straight, op.regions)):
        total = cost * (length if unroll else 16)
        result = emitter.lazy(op, lambda position: reduce_at(position)[0], inputs, total, outer)
        if isinstance(result, Lazy):  # its inputs' steps are within its own
            result.pending = {reduce_at: total}
        return [result]
    if op.outputs[0].size <= (1 if plan is None else _MOST_SCALAR_RESULTS):
        columns = zip(*map(reduce_at, _arrays.positions(op.shape)), strict=True)
        return [
            emitter.registers(x, list(values))
            for x, values in zip(op.outputs, columns, strict=True)
        ]
    results = [emitter.stored(x, op.shape) for x in op.outputs]

    def store(position: Position) -> None:
        for result, value in zip(results, reduce_at(position), strict=True):
            result.set(position, value)

    across = None
    if plan is None and not op.outputs[0].varying and all(map(is_straight, op.regions)):
        writes = [_vectors.row_major(op.shape)]
        across = _vectors.plan(
            builder, op.shape, _arrays.widest(results), cost * length, outer, writes, parts=2
        )
    if across is None:
        _index.for_each(builder, op.shape, store)
    else:
        _vectors.for_each(builder, op.shape, across, store, cost * length, cut=False)
    return list(results)


def _along_the_window(
    builder: Builder,
    op: Op,
    window: Shape,
    cost: float,
    outer: frozenset[Strides],
    inner: frozenset[Strides],
) -> _vectors.Plan | None:
    """The plan for lanes along the window, unless lanes along the output are cheaper."""
    dtype, size, length = op.outputs[0].dtype, op.outputs[0].size, math.prod(window)
    plan = _vectors.plan(builder, window, dtype, cost, inner, parts=4 if cost <= 40 else 2)
    other = _vectors.plan(builder, op.shape, dtype, cost, outer)
    rival = length * (other.cost if other else size * (cost + len(inner)))
    return plan if plan and size * (plan.cost + _MERGING_LANES) < rival else None


def reduce(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    """Also for `sum_of_products`, which has two arrays for its one result."""
    shape, sources = inputs[0].shape, inputs[: -len(op.outputs)]
    axes = [axis for axis in sorted(op["dimensions"]) if shape[axis] != 1]
    kept = [axis for axis in range(len(shape)) if axis not in op["dimensions"]]

    def take(reducer: _Reducer, position: Position, offset: Position, state: State) -> State:
        indices = dict(zip([*kept, *axes], [*position, *offset], strict=True))
        at = tuple(indices.get(axis, 0) for axis in range(len(shape)))
        return reducer.step(state, [x.at(at) for x in sources])

    strides = _arrays.moved(_arrays.joint_strides(sources), [(axis, 1) for axis in (*kept, *axes)])
    return _folded(emitter, op, inputs, tuple(shape[axis] for axis in axes), take, strides)


def window_attribute(op: Op, name: str, rank: int) -> tuple[int, ...]:
    return tuple(op.attributes.get(name) or ((0,) * 2 * rank if name == "padding" else (1,) * rank))


def reduce_window(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    count, rank = len(op.outputs), len(op.shape)
    if count == 1 and (running := running_axis(op)) is not None:
        return [_cumulative(emitter, op, inputs, *running)]
    inputs = [emitter.reusable(x) for x in inputs]
    names = "window_strides", "window_dilations", "base_dilations", "padding"
    strides, dilations, spacing, padding = (window_attribute(op, name, rank) for name in names)

    def take(reducer: _Reducer, position: Position, offset: Position, state: State) -> State:
        axes = zip(position, strides, offset, dilations, padding[::2], strict=True)
        at = tuple(i * stride + j * dilation - low for i, stride, j, dilation, low in axes)
        inside, source = locate_in_padded(inputs[0], at, spacing)
        if source is None:
            return state
        # XLA skips the padding. It does not fill it with the initial value.
        new = reducer.step(state, [x.at(source) for x in inputs[:count]])
        return list(map(inside.select, new, state))

    steps = [*enumerate(strides), *enumerate(dilations)]
    reads = _arrays.moved(_arrays.joint_strides(inputs[:count]), steps)
    return _folded(emitter, op, inputs, op["window_dimensions"], take, reads)


def _cumulative(
    emitter: Emitter, op: Op, inputs: list[Tensor], axis: int, backwards: bool
) -> Tensor:
    (x, start), output, length = inputs, op.outputs[0], op.shape[axis]
    builder, cost = emitter.builder, x.cost + region_cost(op.regions[0])
    unroll = _arrays.fits_registers(builder, x.size, cost)
    name = simple_reducer(op.regions[0])
    dtype = F64 if name == "add" and x.dtype == F32 and length > _LONG_RUN else np.dtype(x.dtype)
    result = emitter.stored(output, op.shape) if not unroll else None
    values: dict[Position, Scalar] = {}

    def line(others: Position) -> None:
        def step(index: Index, state: State) -> State:
            at = (*others[:axis], length - 1 - index if backwards else index, *others[axis:])
            value = x.at(at).to(dtype)
            state = (
                [PLAIN[name](state[0], value)]
                if name
                else emitter.apply(op.regions[0], *state, value)
            )
            if result is None:
                values[at] = state[0]
            else:
                result.set(at, state[0].to(x.dtype))
            return state

        state = [start.at(()).to(dtype)]
        if not unroll:
            varying = output.varying or any(map(_index.is_varying, others))
            _folds.carry(builder, 0, length, state, step, varying)
        for index in range(length if unroll else 0):
            state = step(index, state)

    lines, plan = op.shape[:axis] + op.shape[axis + 1 :], None
    if result is not None and not output.varying and is_straight(op.regions[0]):
        kept = [(i, 1) for i in range(len(op.shape)) if i != axis]
        reads, writes = (_arrays.moved(y.strides, kept) for y in (x, result))
        plan = _vectors.plan(builder, lines, dtype, cost, reads, writes)
    if plan is None:
        _index.for_each(builder, lines, line, unroll=unroll)
    else:
        _vectors.for_each(builder, lines, plan, line, cost, cut=False)
    return result or emitter.registers(output, [values[at] for at in _arrays.positions(op.shape)])
