"""Reductions, windows and cumulative operations."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .._emitter import Emitter
from .._graph import F32, F64, Op, Shape, is_straight, simple_reducer
from .._lanes import _arrays, _folds, _index
from .._lanes._arrays import Lazy, Tensor
from .._lanes._folds import Merge, State
from .._lanes._index import Index, Position
from .._lanes._scalar import Scalar
from .._passes._cost import region_cost, running_axis
from ._elementwise import PLAIN
from ._shapes import locate_in_padded

_LONG_RUN = 128  # beyond it, a running sum of floats is kept in double precision
_MOST_UNROLLED_LOADS = 16


class _Reducer(NamedTuple):
    """How to take the elements at one position into the state."""

    step: Callable[[State, Sequence[Scalar]], State]
    cost: float
    merge: Merge | None


def _reducer(emitter: Emitter, op: Op, start: State) -> _Reducer:
    if op.name == "sum_of_products":
        merge = Merge([start[0].like(0)], PLAIN["add"], True)
        return _Reducer(lambda state, pair: [pair[0].mul_add(pair[1], state[0])], 2, merge)
    (region,), name = op.regions, simple_reducer(op.regions[0])
    if name is None or name == "xor":
        cost = max(region_cost(region), 1)
        return _Reducer(lambda state, new: emitter.apply(region, *state, *new), cost, None)
    neutral = {"add": 0, "multiply": 1}.get(name)
    rounds = name == "add" and start[0].dtype.kind == "f"
    merge = Merge(start if neutral is None else [start[0].like(neutral)], PLAIN[name], rounds)
    return _Reducer(merge.__call__, 1, merge)


def _folded(
    emitter: Emitter,
    op: Op,
    inputs: list[Tensor],
    window: Shape,
    take: Callable[[_Reducer, Position, Position, State], State],
) -> list[Tensor]:
    """For each position of the outputs, `take` in the elements at each position of `window`."""
    count, length = len(op.outputs), math.prod(window)
    start = [x.at(()) for x in inputs[-count:]]
    reducer = _reducer(emitter, op, start)
    cost = _arrays.joint_cost(inputs) + reducer.cost
    in_memory = length > _MOST_UNROLLED_LOADS and any(x.reads for x in inputs)
    unroll = _arrays.unrolls(length, cost) and not in_memory

    def reduce_at(position: Position) -> State:
        step = functools.partial(take, reducer, position)
        varying = op.outputs[0].varying or any(map(_index.is_varying, position))
        return _folds.fold(
            emitter.builder, window, start, step, cost, varying, reducer.merge, unroll=unroll
        )

    if count == 1 and all(map(is_straight, op.regions)):
        total = cost * (length if unroll else 16)
        result = emitter.lazy(op, lambda position: reduce_at(position)[0], inputs, total)
        if isinstance(result, Lazy):  # its inputs' steps are within its own
            result.pending = {reduce_at: total}
        return [result]
    if not op.outputs[0].shape:
        values = reduce_at((0,) * len(op.shape))
        return [emitter.registers(x, [value]) for x, value in zip(op.outputs, values, strict=True)]
    results = [emitter.stored(x, op.shape) for x in op.outputs]

    def store(position: Position) -> None:
        for result, value in zip(results, reduce_at(position), strict=True):
            result.set(position, value)

    _index.for_each(emitter.builder, op.shape, store)
    return list(results)


def reduce(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    """Also for `sum_of_products`, which has two arrays for its one result."""
    shape, sources = inputs[0].shape, inputs[: -len(op.outputs)]
    axes = [axis for axis in sorted(op["dimensions"]) if shape[axis] != 1]
    kept = [axis for axis in range(len(shape)) if axis not in op["dimensions"]]

    def take(reducer: _Reducer, position: Position, offset: Position, state: State) -> State:
        indices = dict(zip([*kept, *axes], [*position, *offset], strict=True))
        at = tuple(indices.get(axis, 0) for axis in range(len(shape)))
        return reducer.step(state, [x.at(at) for x in sources])

    return _folded(emitter, op, inputs, tuple(shape[axis] for axis in axes), take)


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

    return _folded(emitter, op, inputs, op["window_dimensions"], take)


def _cumulative(
    emitter: Emitter, op: Op, inputs: list[Tensor], axis: int, backwards: bool
) -> Tensor:
    (x, start), output, length = inputs, op.outputs[0], op.shape[axis]
    unroll = _arrays.unrolls(x.size, x.cost + region_cost(op.regions[0]))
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
            _folds.carry(emitter.builder, 0, length, state, step, output.varying)
        for index in range(length if unroll else 0):
            state = step(index, state)

    _index.for_each(emitter.builder, op.shape[:axis] + op.shape[axis + 1 :], line, unroll=unroll)
    return result or emitter.registers(output, [values[at] for at in _arrays.positions(op.shape)])
