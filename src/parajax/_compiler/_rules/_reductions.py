"""Reductions, windows and cumulative operations."""

import functools
import math
from collections.abc import Callable

from .._codegen import _folds, _index, _tensors, _vectors
from .._codegen._emitter import Emitter
from .._codegen._folds import State
from .._codegen._index import Position
from .._codegen._tensors import Lazy, Registers, Tensor
from .._codegen._vectors import Strides
from .._cost._instructions import running_axis
from .._ir._graph import Op, Shape, is_straight
from .._llvm._builder import Builder
from . import _reducers
from ._cumulative import cumulative
from ._reducers import Reducer, narrowed
from ._shapes import locate_in_padded

_MOST_UNROLLED_LOADS = 16
_MOST_SCALAR_RESULTS = 3
_MERGING_LANES = 8  # instructions


def _folded(
    emitter: Emitter,
    op: Op,
    inputs: list[Tensor],
    window: Shape,
    take: Callable[[Reducer, Position, Position, State], State],
    strides: frozenset[Strides],
) -> list[Tensor]:
    """For each position of the outputs, `take` in the elements at each position of `window`.

    The `strides` run over the axes of the outputs, and then over those of the window.
    """
    count, length = len(op.outputs), math.prod(window)
    reducer = _reducers.reducer(emitter, op, [x.at(()) for x in inputs[-count:]], length)
    start, merge, cost = reducer.start, reducer.merge, _tensors.joint_cost(inputs) + reducer.cost
    in_memory = length > _MOST_UNROLLED_LOADS and any(x.reads for x in inputs)
    unroll = _tensors.unrolls(length, cost) and not in_memory

    builder, rank = emitter.builder, len(op.shape)
    outer, inner = (frozenset(x[own] for x in strides) for own in (slice(rank), slice(rank, None)))
    vectorized = None
    in_registers = unroll and (not builder.one_row or all(isinstance(x, Registers) for x in inputs))
    any_order = merge is not None and merge.commutes and op.name != "reduce_window"
    if any_order and not op.outputs[0].varying and not in_registers:
        vectorized = _along_the_window(builder, op, window, cost, outer, inner)

    def reduce_at(position: Position) -> State:
        step = functools.partial(take, reducer, position)
        if vectorized is not None and merge is not None:
            found = _folds.across(builder, window, vectorized, step, cost, merge)
            return narrowed(op, found if start == merge.neutral else merge(start, found))
        varying = op.outputs[0].varying or any(map(_index.is_varying, position))
        found = _folds.fold(builder, window, start, step, cost, varying, merge, unroll=unroll)
        return narrowed(op, found)

    if count == 1 and vectorized is None and all(map(is_straight, op.regions)):
        total = cost * (length if unroll else 16)
        result = emitter.lazy(op, lambda position: reduce_at(position)[0], inputs, total, outer)
        if isinstance(result, Lazy):  # its inputs' steps are within its own
            result.pending = {reduce_at: total}
        return [result]
    if op.outputs[0].size <= (1 if vectorized is None else _MOST_SCALAR_RESULTS):
        columns = zip(*map(reduce_at, _tensors.positions(op.shape)), strict=True)
        return [
            emitter.registers(x, list(values))
            for x, values in zip(op.outputs, columns, strict=True)
        ]
    results = [emitter.stored(x, op.shape) for x in op.outputs]

    def store(position: Position) -> None:
        for result, value in zip(results, reduce_at(position), strict=True):
            result.set(position, value)

    across = None
    if vectorized is None and not op.outputs[0].varying and all(map(is_straight, op.regions)):
        writes = [_vectors.row_major(op.shape)]
        across = _vectors.vectorization(
            builder, op.shape, _tensors.widest(results), cost * length, outer, writes, interleave=2
        )
    if across is None:
        _index.for_each(builder, op.shape, store)
    else:
        _vectors.for_each(builder, op.shape, across, store, cost * length, partition=False)
    return list(results)


def _along_the_window(
    builder: Builder,
    op: Op,
    window: Shape,
    cost: float,
    outer: frozenset[Strides],
    inner: frozenset[Strides],
) -> _vectors.Vectorization | None:
    """The plan for lanes along the window, unless lanes along the output are cheaper."""
    dtype, size, length = op.outputs[0].dtype, op.outputs[0].size, math.prod(window)
    vectorized = _vectors.vectorization(
        builder, window, dtype, cost, inner, interleave=4 if cost <= 40 else 2
    )
    other = _vectors.vectorization(builder, op.shape, dtype, cost, outer)
    rival = length * (other.cost if other else size * (cost + len(inner)))
    return vectorized if vectorized and size * (vectorized.cost + _MERGING_LANES) < rival else None


def reduce(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    """The rule of `reduce`, and of `sum_of_products`, which has two arrays for its one result."""
    shape, sources = inputs[0].shape, inputs[: -len(op.outputs)]
    axes = [axis for axis in sorted(op["dimensions"]) if shape[axis] != 1]
    kept = [axis for axis in range(len(shape)) if axis not in op["dimensions"]]

    def take(reducer: Reducer, position: Position, offset: Position, state: State) -> State:
        indices = dict(zip([*kept, *axes], [*position, *offset], strict=True))
        at = tuple(indices.get(axis, 0) for axis in range(len(shape)))
        return reducer.step(state, [x.at(at) for x in sources])

    strides = _tensors.moved(
        _tensors.joint_strides(sources), [(axis, 1) for axis in (*kept, *axes)]
    )
    return _folded(emitter, op, inputs, tuple(shape[axis] for axis in axes), take, strides)


def window_attribute(op: Op, name: str, rank: int) -> tuple[int, ...]:
    return tuple(op.attributes.get(name) or ((0,) * 2 * rank if name == "padding" else (1,) * rank))


def reduce_window(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    count, rank = len(op.outputs), len(op.shape)
    if (running := running_axis(op)) is not None:
        return cumulative(emitter, op, inputs, *running)
    inputs = [emitter.reusable(x) for x in inputs]
    names = "window_strides", "window_dilations", "base_dilations", "padding"
    strides, dilations, spacing, padding = (window_attribute(op, name, rank) for name in names)

    def take(reducer: Reducer, position: Position, offset: Position, state: State) -> State:
        axes = zip(position, strides, offset, dilations, padding[::2], strict=True)
        at = tuple(i * stride + j * dilation - low for i, stride, j, dilation, low in axes)
        inside, source = locate_in_padded(inputs[0], at, spacing)
        if source is None:
            return state
        # XLA skips the padding. It does not fill it with the initial value.
        new = reducer.step(state, [x.at(source) for x in inputs[:count]])
        return list(map(inside.select, new, state))

    steps = [*enumerate(strides), *enumerate(dilations)]
    reads = _tensors.moved(_tensors.joint_strides(inputs[:count]), steps)
    return _folded(emitter, op, inputs, op["window_dimensions"], take, reads)
