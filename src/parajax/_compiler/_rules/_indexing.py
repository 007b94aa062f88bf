"""Reading and writing at computed positions. Reads clamp them, and a scatter drops bad ones."""

from collections.abc import Sequence

import numpy as np

from .._codegen import _index, _tensors, _vectors
from .._codegen._emitter import Emitter, Mutable
from .._codegen._index import Index, Position
from .._codegen._tensors import Registers, Stored, Tensor
from .._ir._graph import BOOL, Op, is_straight
from .._llvm._values import Expr

_MOST_SELECTS = 128  # for an update in registers


def _starts(indices: Sequence[Tensor], whole: Sequence[int], part: Sequence[int]) -> list[Index]:
    axes = zip(indices, whole, part, strict=True)
    return [_index.clamped(index.at(()), size - length) for index, size, length in axes]


def _shifted(position: Position, starts: Sequence[Index]) -> Position:
    return tuple(index + start for index, start in zip(position, starts, strict=True))


def dynamic_slice(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    x, *indices = inputs
    starts = _starts(indices, x.shape, op.shape)
    moving = not all(isinstance(start, int) for start in starts)
    if moving and x.is_piecewise and not op.outputs[0].varying and x.size <= 3 * op.outputs[0].size:
        # No loop can be partitioned at a point that moves, so each lane would have its own load.
        (x,) = emitter.computed([x])
    cost = 8 if any(map(_index.is_varying, starts)) else 0
    return [emitter.lazy(op, lambda position: x.at(_shifted(position, starts)), [x], cost)]


def _targets(emitter: Emitter, op: Op, indices: Sequence[Tensor], count: int) -> list[Mutable]:
    """The arrays that an operation changes, at `count` positions."""
    known = all(
        isinstance(x, Registers) and all(v.const is not None for v in x.values) for x in indices
    )
    targets: list[Mutable] = []
    for value, output in zip(op.inputs, op.outputs, strict=False):
        array = emitter.arrays[value]
        few = known or count * array.size <= _MOST_SELECTS
        if (
            few
            and not isinstance(array, Stored)
            and _tensors.fits_registers(emitter.builder, array.size, array.cost)
        ):
            targets.append(emitter.mutable(array.reshape(op.shape), output, in_registers=True))
        else:
            buffer = emitter.take_over(value, output.varying).buffer
            targets.append(Stored(emitter.builder, op.shape, buffer))
    return targets


def _current(emitter: Emitter, op: Op) -> list[Tensor]:
    """The inputs once more: taking an array over has computed those that were to read it."""
    return [emitter.arrays[x].reshape(shape) for x, shape in zip(op.inputs, op.shapes, strict=True)]


def dynamic_update_slice(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    starts = _starts(inputs[2:], op.shape, inputs[1].shape)
    (target,) = _targets(emitter, op, inputs[2:], inputs[1].size)
    update, guard = _current(emitter, op)[1], emitter.guard(target)
    unroll = isinstance(target, Registers) or isinstance(update, Registers)
    if unroll and update.pending:
        (update,) = emitter.computed([update])

    def write(position: Position) -> None:
        target.set(_shifted(position, starts), update.at(position), guard)

    _tensors.for_each([update], [target], write, unroll=unroll)
    return [target]


class _Windows:
    """The layout that `gather` and `scatter` share, each under its own names."""

    def __init__(self, op: Op, names: str) -> None:
        self.axes, dropped, self._batch, self._index_batch, self._map = (
            op[x] for x in names.split()
        )
        self._vector: int = op["index_vector_dim"]
        self._rank = len(op.shapes[0])
        self.inner = [i for i in range(self._rank) if i not in dropped and i not in self._batch]

    def locate(self, position: Position, indices: Tensor) -> tuple[list[Index], dict[int, Expr]]:
        """For an element of the windows, its offsets in the array and its window's starts."""
        outer = [index for axis, index in enumerate(position) if axis not in self.axes]
        offsets: list[Index] = [0] * self._rank
        for axis, own in zip(self.inner, self.axes, strict=True):
            offsets[axis] = position[own]
        for axis, own in zip(self._batch, self._index_batch, strict=True):
            offsets[axis] = outer[own - (own > self._vector)]
        before, after = outer[: self._vector], outer[self._vector :]
        listed = self._vector < len(indices.shape)
        return offsets, {
            axis: indices.at((*before, i, *after) if listed else tuple(outer))
            for i, axis in enumerate(self._map)
        }


def gather(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    x, indices = inputs
    x = emitter.reusable(x)
    names = "offset_dims collapsed_slice_dims operand_batching_dims start_indices_batching_dims"
    windows = _Windows(op, names + " start_index_map")
    if any(op.shape[axis] > 1 for axis in windows.axes):
        indices = emitter.reusable(indices)

    def element(position: Position) -> Expr:
        source, starts = windows.locate(position, indices)
        for axis, start in starts.items():
            source[axis] += _index.clamped(start, x.shape[axis] - op["slice_sizes"][axis])
        return x.at(tuple(source))

    # Outside its windows, each lane reads at a place of its own.
    runs = dict(zip(windows.axes, windows.inner, strict=True))
    strides = frozenset(
        tuple(own[runs[axis]] if axis in runs else x.size for axis in range(len(op.shape)))
        for own in x.strides
    )
    return [emitter.lazy(op, element, [x, indices], 8 if indices.varying else 1, strides)]


def scatter(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    count, builder = len(op.outputs), emitter.builder
    shape = inputs[-1].shape
    if inputs[-1].size == 0:
        return inputs[:count]
    targets = _targets(emitter, op, [inputs[count]], inputs[-1].size)
    indices, *updates = _current(emitter, op)[count:]
    names = "update_window_dims inserted_window_dims input_batching_dims"
    windows = _Windows(op, names + " scatter_indices_batching_dims scattered_dims_to_operand_dims")
    lengths = {axis: shape[own] for axis, own in zip(windows.inner, windows.axes, strict=True)}
    unroll = any(isinstance(x, Registers) for x in targets) or inputs[-1].size <= 4
    if unroll or any(length > 1 for length in lengths.values()):
        indices = emitter.reusable(indices)
    if unroll:
        updates = [emitter.reusable(x) for x in updates]

    def write(position: Position) -> None:
        place, starts = windows.locate(position, indices)
        fits = builder.constant(True, BOOL)
        for axis, start in starts.items():
            last = min(op.shape[axis] - lengths.get(axis, 1), np.iinfo(start.dtype).max)
            fits &= (start >= 0) & (start <= last)
            place[axis] += _index.clamped(start, last)
        old = [target.get(tuple(place)) for target in targets]
        new = emitter.apply(op.regions[0], *old, *(x.at(position) for x in updates))
        for target, value in zip(targets, new, strict=True):
            guard = emitter.guard(target)
            target.set(tuple(place), value, fits if guard is None else fits & guard)

    vectorized = None
    if not unroll and not targets[0].varying and is_straight(op.regions[0]):
        # The elements of one window cannot meet.
        runs = {own: (axis, 1) for axis, own in zip(windows.inner, windows.axes, strict=True)}
        writes = _tensors.moved(targets[0].strides, list(map(runs.get, range(len(shape)))))
        cost, reads = _tensors.joint_cost(updates) + 1, _tensors.joint_strides(updates)
        vectorized = _vectors.vectorization(
            builder, shape, _tensors.widest(updates), cost, reads, writes, along=runs
        )
    if vectorized is None:
        _index.for_each(builder, shape, write, unroll=unroll)
    else:
        _vectors.for_each(builder, shape, vectorized, write, cost, partition=False)
    return list(targets)
