"""Reductions, windows and cumulative operations."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._codegen import _folds, _index, _tensors, _vectors
from .._codegen._emitter import Emitter
from .._codegen._folds import Merge, State
from .._codegen._index import Position
from .._codegen._tensors import Lazy, Registers, Stored, Tensor
from .._codegen._vectors import Strides
from .._cost._instructions import running_axis
from .._ir._graph import DType, Op, Shape, Value, is_straight
from .._ir._terms import with_axis
from .._llvm._builder import Builder
from .._llvm._spreading import Blocks
from . import _reducers
from ._cumulative import cumulative
from ._reducers import Reducer, narrowed
from ._shapes import locate_in_padded

_MOST_UNROLLED_LOADS = 16
_MOST_SCALAR_RESULTS = 3
_MERGING_LANES = 8  # instructions


class _Fold(NamedTuple):
    """For each position of `shape`, the fold of what `take` takes in at each one of `window`.

    The `strides` run over the axes of the first, and then over those of the second.
    """

    builder: Builder
    shape: Shape
    window: Shape
    start: State
    take: Callable[[Position, Position, State], State]
    merge: Merge | None
    cost: float
    strides: frozenset[Strides]
    varying: bool
    unroll: bool = False
    access: float = 1  # the cost of its slowest load
    vectorized: _vectors.Vectorization | None = None  # if the lanes lie along the window

    @property
    def outer(self) -> frozenset[Strides]:
        return frozenset(x[: len(self.shape)] for x in self.strides)

    @property
    def work(self) -> float:
        count = math.prod(self.shape) * math.prod(self.window)
        return count * (self.cost + self.access) / _vectors.width(self.builder, self.start[0].dtype)

    def with_lanes(self, dtype: DType) -> "_Fold":
        """With the lanes along the window, unless lanes along the result are cheaper."""
        builder, size, cost = self.builder, math.prod(self.shape), self.cost
        inner = frozenset(x[len(self.shape) :] for x in self.strides)
        vectorized = _vectors.vectorization(
            builder, self.window, dtype, cost, inner, interleave=4 if cost <= 40 else 2
        )
        other = _vectors.vectorization(builder, self.shape, dtype, cost, self.outer)
        rival = math.prod(self.window) * (other.cost if other else size * (cost + len(inner)))
        is_cheaper = vectorized and size * (vectorized.cost + _MERGING_LANES) < rival
        return self._replace(vectorized=vectorized if is_cheaper else None)

    def at(self, position: Position) -> State:
        builder, window, start, merge = self.builder, self.window, self.start, self.merge
        step = functools.partial(self.take, position)
        if self.vectorized is not None and merge is not None:
            found = _folds.across(builder, window, self.vectorized, step, self.cost, merge)
            return found if start == merge.neutral else merge(start, found)
        varying = self.varying or any(map(_index.is_varying, position))
        return _folds.fold(
            builder, window, start, step, self.cost, varying, merge, unroll=self.unroll
        )

    def store(self, results: Sequence[Stored], first: int = 0, *, straight: bool = True) -> None:
        """Write the results, from the index `first` of their first axis on."""
        builder, shape, cost = self.builder, self.shape, self.cost * math.prod(self.window)

        def store(at: Position) -> None:
            for result, value in zip(results, self.at(at), strict=True):
                result.set((at[0] + first, *at[1:]) if first else at, value.to(result.dtype))

        across, work = None, self.work * (straight and not self.varying)
        if self.vectorized is None and work:
            dtype, writes = _tensors.widest(results), [_vectors.row_major(shape)]
            across = _vectors.vectorization(
                builder, shape, dtype, cost, self.outer, writes, interleave=2
            )
        if across is None:
            _index.for_each(builder, shape, store, work=work)
        else:
            _vectors.for_each(builder, shape, across, store, cost, False, work)

    def of_blocks(self, emitter: Emitter, dtype: DType) -> "_Fold":
        """The fold of partial results, which threads have computed, if it has too few results."""
        builder, rank, merge = self.builder, len(self.shape), self.merge
        results = math.prod(self.shape) / (1 if self.vectorized else 16)
        blocks = Blocks.of(builder, self.window, self.work, results)
        if blocks is None or merge is None:
            return self
        axis, shape = blocks.axis, (blocks.total, *self.shape)
        partials = [emitter.stored(Value(shape, x.dtype), shape) for x in merge.neutral]
        for first, count, length in blocks.runs:

            def take(at: Position, offset: Position, state: State, first: int = first) -> State:
                index = offset[axis] + (at[0] + first) * blocks.length
                return self.take(at[1:], (*offset[:axis], index, *offset[axis + 1 :]), state)

            own = self._replace(
                shape=(count, *self.shape),
                window=with_axis(self.window, axis, length),
                start=merge.neutral,
                take=take,
                strides=frozenset((x[rank + axis] * blocks.length, *x) for x in self.strides),
            )
            own.with_lanes(dtype).store(partials, first)

        def join(at: Position, offset: Position, state: State) -> State:
            return merge(state, [x.at((*offset, *at)) for x in partials])

        strides = frozenset([(*_vectors.row_major(self.shape), math.prod(self.shape))])
        joined = self._replace(
            window=shape[:1], take=join, cost=len(partials), strides=strides, access=1
        )
        return joined.with_lanes(dtype)


def _folded(
    emitter: Emitter,
    op: Op,
    inputs: list[Tensor],
    window: Shape,
    take: Callable[[Reducer, Position, Position, State], State],
    strides: frozenset[Strides],
) -> list[Tensor]:
    """The outputs of an operation that is a `_Fold`."""
    builder, count, length, first = (
        emitter.builder,
        len(op.outputs),
        math.prod(window),
        op.outputs[0],
    )
    reducer = _reducers.reducer(emitter, op, [x.at(()) for x in inputs[-count:]], length)
    merge, cost = reducer.merge, _tensors.joint_cost(inputs) + reducer.cost
    in_memory = length > _MOST_UNROLLED_LOADS and any(x.reads for x in inputs)
    unroll = _tensors.unrolls(length, cost) and not in_memory
    step, straight = functools.partial(take, reducer), all(map(is_straight, op.regions))
    whole = fold = _Fold(
        builder, op.shape, window, reducer.start, step, merge, cost, strides, first.varying, unroll
    )._replace(access=max(_tensors.access_costs(inputs), default=1))
    in_registers = unroll and (not builder.one_row or all(isinstance(x, Registers) for x in inputs))
    any_order = merge is not None and merge.commutes and op.name != "reduce_window"
    if any_order and not first.varying and not in_registers:
        whole = fold.with_lanes(first.dtype)
        fold = whole.of_blocks(emitter, first.dtype)

    def reduce_at(position: Position) -> State:
        return narrowed(op, fold.at(position))

    if count == 1 and fold is whole and fold.vectorized is None and straight:
        total = cost * (length if unroll else 16)
        result = emitter.lazy(op, lambda at: reduce_at(at)[0], inputs, total, fold.outer)
        if isinstance(result, Lazy):  # its inputs' steps are within its own
            result.pending, result.looped = {reduce_at: total}, max(cost * length - total, 0)
        return [result]
    if first.size <= (1 if fold.vectorized is None else _MOST_SCALAR_RESULTS):
        columns = zip(*map(reduce_at, _tensors.positions(op.shape)), strict=True)
        return [
            emitter.registers(x, list(values))
            for x, values in zip(op.outputs, columns, strict=True)
        ]
    results = [emitter.stored(x, op.shape) for x in op.outputs]
    fold.store(results, straight=straight)
    return list(results)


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
