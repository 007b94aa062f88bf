"""Slices and gathers at computed positions, which are moved into the array if they lie outside."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from ..._jaxprs._guesses import cache_level
from .._codegen import _index, _lookups, _packing, _tensors, _vectors
from .._codegen._emitter import Emitter, Mutable
from .._codegen._index import Index, Position
from .._codegen._memory import Buffer
from .._codegen._tensors import Lazy, Registers, Stored, Tensor
from .._cost._instructions import GATHER
from .._ir._graph import BOOL, Op, Shape
from .._ir._indices import WINDOW_ATTRIBUTES, IndexFacts
from .._llvm._builder import Builder
from .._llvm._values import Expr

T = TypeVar("T")

_MOST_SELECTS = 128  # for an update in registers
_MOST_COPIED_PER_READ = 16  # elements of a table, for each one that the lanes look up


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


def targets_of(emitter: Emitter, op: Op, indices: Sequence[Tensor], count: int) -> list[Mutable]:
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


def current_inputs(emitter: Emitter, op: Op) -> list[Tensor]:
    """The inputs once more: taking an array over has computed those that were to read it."""
    return [emitter.arrays[x].reshape(shape) for x, shape in zip(op.inputs, op.shapes, strict=True)]


def dynamic_update_slice(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    starts = _starts(inputs[2:], op.shape, inputs[1].shape)
    (target,) = targets_of(emitter, op, inputs[2:], inputs[1].size)
    update, guard = current_inputs(emitter, op)[1], emitter.guard(target)
    unroll = isinstance(target, Registers) or isinstance(update, Registers)
    if unroll and update.pending:
        (update,) = emitter.computed([update])

    def write(position: Position) -> None:
        target.set(_shifted(position, starts), update.at(position), guard)

    _tensors.for_each([update], [target], write, unroll=unroll)
    return [target]


class Windows:
    """The layout that `gather` and `scatter` share."""

    def __init__(self, op: Op) -> None:
        self.axes, dropped, self._batch, self._index_batch, self.indexed = (
            op[x] for x in WINDOW_ATTRIBUTES[op.name]
        )
        self._op, self._vector, self._rank = op, op["index_vector_dim"], len(op.shapes[0])
        self.inner = [i for i in range(self._rank) if i not in dropped and i not in self._batch]
        self.facts: Sequence[IndexFacts] = op.attributes.get(
            "facts", [IndexFacts()] * len(self.indexed)
        )

    def outer(self, position: Sequence[T]) -> list[T]:
        """Of the items for each axis of the windows' array, those of the indices' axes."""
        return [index for axis, index in enumerate(position) if axis not in self.axes]

    def offsets(self, position: Position) -> list[Index]:
        """For an element of the windows, how far it lies from its window's start."""
        offsets: list[Index] = [0] * self._rank
        for axis, own in zip(self.inner, self.axes, strict=True):
            offsets[axis] = position[own]
        for axis, own in zip(self._batch, self._index_batch, strict=True):
            offsets[axis] = self.outer(position)[own - (own > self._vector)]
        return offsets

    def start(
        self, position: Position, indices: Tensor, part: int, last: int
    ) -> tuple[Index, Expr]:
        """A `part` of a window's start, moved into the range up to `last`, and if it was there."""
        builder, outer, facts = indices.builder, self.outer(position), self.facts[part]
        is_inside, fits = facts.is_within(last), builder.constant(True, BOOL)
        if is_inside and facts.line is not None:
            return sum(
                (i * n for i, n in zip(outer, facts.line[1:], strict=True)), facts.line[0]
            ), fits
        before, after = outer[: self._vector], outer[self._vector :]
        listed = self._vector < len(indices.shape)
        value = indices.at((*before, part, *after) if listed else tuple(outer))
        # Lanes that are idle, or past an array's end, may hold anything.
        if is_inside and not indices.varying and (not value.varying or builder.active.const):
            return _index.within(value, 0, last), fits
        unsigned = value.view("u")
        if not is_inside:
            fits = unsigned <= min(last, np.iinfo(value.dtype).max)
        if self._op.name == "scatter":  # which drops it, so any place will do
            return _index.within(
                unsigned.min(min(last, np.iinfo(unsigned.dtype).max)), 0, last
            ), fits
        return _index.clamped(value, last), fits


def gather(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    (x, indices), builder, windows = inputs, emitter.builder, Windows(op)
    x = emitter.reusable(x)
    has_windows = any(op.shape[axis] > 1 for axis in windows.axes)
    indices = emitter.reusable(indices) if has_windows else indices
    lasts = [x.shape[axis] - op["slice_sizes"][axis] for axis in windows.indexed]
    width = _vectors.width(builder, x.dtype)
    in_runs = (
        [facts.in_runs for facts in windows.facts] == [True]
        and x.shape[windows.indexed[0]] == x.size >= width
        and not (has_windows or x.varying)
        and x.size <= op.outputs[0].size
        and _lookups.can_permute(builder, width, x.dtype)
    )
    if in_runs and not isinstance(x, Stored):
        x = emitter.mutable(x, op.inputs[0], in_registers=False)
    records = _records(emitter, op, x)

    def element(position: Position) -> Expr:
        source = windows.offsets(position)
        for part, axis in enumerate(windows.indexed):
            source[axis] += windows.start(position, indices, part, lasts[part])[0]
        if not _index.is_computed_by_lane(flat := _index.flatten(tuple(source), x.shape)):
            return x.at(tuple(source))
        if in_runs and isinstance(x, Stored) and _are_neighbours(builder, windows.outer(position)):
            return x.buffer.load_run(_index.scalar(builder, flat))
        if records is not None and isinstance(field := source[-1], int):
            first = _index.flatten(tuple(source[:-1]), x.shape[:-1]) * 4
            count_lookups(x, builder.lanes.total * (field == 0))
            return records.load_record(_index.scalar(builder, first))[field]
        count_lookups(x, builder.lanes.total)
        return x.at(tuple(source))

    lines = [f.line if f.is_within(n) else None for f, n in zip(windows.facts, lasts, strict=True)]
    strides = frozenset(_strides(op, windows, lines, own) for own in x.strides)
    is_quick = has_windows or in_runs or all(lines) or not builder.one_row
    is_quick |= _lookups.is_small_table(builder, x.size, x.dtype, width)
    cost = 8 if indices.varying else 1 if is_quick else GATHER
    result = emitter.lazy(op, element, [x, indices], cost, strides)
    result.has_records = records is not None and isinstance(result, Lazy)
    return [result]


def _records(emitter: Emitter, op: Op, x: Tensor) -> Buffer | None:
    """A shared table of points or the like, if each lane had better read one with a single load."""
    builder, (output,) = emitter.builder, op.outputs
    if len(op.shape) - 1 not in op["offset_dims"] or not output.varying or x.varying:
        return None
    fields = op.shapes[0][-1]
    if (
        not (fields in (3, 4) and op["slice_sizes"][-1] == op.shape[-1] == fields)
        or x.dtype.itemsize != 4
        or builder.lanes.width < 4
        or _lookups.is_small_table(builder, x.size, x.dtype)
    ):
        return None
    if fields == 4 and isinstance(x, Stored):
        return x.buffer
    repays = x.size <= _MOST_COPIED_PER_READ * output.size * builder.lanes.total
    return (
        _packing.in_fours(emitter.memory, x, fields)
        if repays and _packing.is_invariant(x)
        else None
    )


def _strides(
    op: Op, windows: Windows, lines: Sequence[Shape | None], own: _vectors.Strides
) -> _vectors.Strides:
    """Those of a gather whose array has its `own`. Indices on no line may go anywhere."""
    found = {axis: own[inner] for axis, inner in zip(windows.axes, windows.inner, strict=True)}
    for place, axis in enumerate(windows.outer(range(len(op.shape))), 1):
        steps = (x[place] * own[i] for x, i in zip(lines, windows.indexed, strict=True) if x)
        found[axis] = sum(steps) if all(lines) else op.inputs[0].size
    return tuple(found[axis] for axis in range(len(op.shape)))


def _are_neighbours(builder: Builder, position: Sequence[Index]) -> bool:
    """Whether whole registers of lanes take one element after another along the last axis."""
    *others, last = (x for x in position if x != 0)
    is_whole = builder.lanes.width * 4 == builder.processor.vector_bytes
    return (
        is_whole
        and _index.are_neighbours(last, builder.live)
        and not any(map(_index.is_varying, others))
    )


def count_lookups(x: Tensor, count: int) -> None:
    """Note accesses that go anywhere in an array, and so may miss a cache."""
    size = x.size * x.dtype.itemsize * (x.builder.lanes.total if x.varying else 1)
    if (level := cache_level(size)) is not None:
        x.builder.scope.unseen[f"lookup in {level}"] += count
