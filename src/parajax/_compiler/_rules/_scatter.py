"""Scatters. An update whose window does not fit in the array is dropped.

An update has to wait for the one before if both go to one place, as most do with few bins or sorted
indices. So where their order does not matter, neighbours go to copies of a small array, and the
updates of a large one, if they come in runs, are taken from several places in turn.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from .._codegen import _folds, _index, _tensors, _vectors
from .._codegen._emitter import Emitter, Mutable
from .._codegen._folds import Merge, State
from .._codegen._index import Index, Position
from .._codegen._tensors import Registers, Stored, Tensor
from .._ir._graph import BOOL, DType, Op, is_straight, simple_reducers
from .._llvm._lines import Lanes
from .._llvm._values import Expr
from ._elementwise import PLAIN
from ._indexing import Windows, count_lookups, current_inputs, targets_of

_LEAST_LONG = 64  # updates
_STREAMS, _COPIES = 4, 8
_SAMPLES = 0.113, 0.379, 0.617, 0.859  # places along an axis, off the ends of runs of equal length
_MOST_COPIED_BYTES = 1 << 13  # of an array of which lanes have copies
_UPDATES_PER_COPIED = 16  # for each element, which repay clearing and adding up the copies
_MOST_CODE = 100  # instructions for the updates of all streams


def scatter(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    count = len(op.outputs)
    if inputs[-1].size == 0:
        return inputs[:count]
    targets = targets_of(emitter, op, [inputs[count]], inputs[-1].size)
    indices, *updates = current_inputs(emitter, op)[count:]
    Scatter(emitter, op, indices, updates).apply(targets)
    return list(targets)


class Scatter:
    """The updates of a scatter, and the ways to apply them."""

    def __init__(self, emitter: Emitter, op: Op, indices: Tensor, updates: list[Tensor]) -> None:
        self._emitter, self._builder, self._op = emitter, emitter.builder, op
        self._indices, self._updates, self._windows = indices, updates, Windows(op)
        self._shape, windows = updates[0].shape, self._windows
        self._lengths = {
            i: self._shape[j] for i, j in zip(windows.inner, windows.axes, strict=True)
        }
        self._reducers = simple_reducers(op.regions[0])

    def apply(self, targets: Sequence[Mutable]) -> None:
        emitter, shape, size = self._emitter, self._shape, self._updates[0].size
        unroll = any(isinstance(x, Registers) for x in targets) or size <= 4
        has_windows = any(length > 1 for length in self._lengths.values())
        if unroll or has_windows:
            self._indices = emitter.reusable(self._indices)
        if unroll:
            self._updates = [emitter.reusable(x) for x in self._updates]
        if unroll or not is_straight(self._op.regions[0]):
            _index.for_each(self._builder, shape, self._writer(targets, masked=True), unroll=unroll)
        elif not (self._along_windows(targets) or self._into_few_bins(targets)):
            self._one_by_one(targets)

    def _locate(self, position: Position) -> tuple[Position, Expr]:
        """Where an update goes, and whether its window fits."""
        place, fits = self._windows.offsets(position), self._builder.constant(True, BOOL)
        for part, axis in enumerate(self._windows.indexed):
            last = self._op.shape[axis] - self._lengths.get(axis, 1)
            start, is_inside = self._windows.start(position, self._indices, part, last)
            place[axis] += start
            fits &= is_inside
        return tuple(place), fits

    def _writer(self, targets: Sequence[Mutable], *, masked: bool) -> Callable[[Position], None]:
        """A function that applies one update. Unless `masked`, it may jump over a bad one."""
        emitter, builder = self._emitter, self._builder

        def write(position: Position) -> None:
            place, fits = self._locate(position)
            values = [x.at(position) for x in self._updates]

            def combine(mask: Expr) -> None:
                olds = [x.get(place) for x in targets]
                new = emitter.apply(self._op.regions[0], *olds, *values)
                for target, old, value in zip(targets, olds, new, strict=True):
                    guard = emitter.guard(target)
                    kept = mask if guard is None else mask & guard
                    if any(map(_index.is_computed_by_lane, place)) and isinstance(target, Stored):
                        target.set(place, kept.select(value, old))  # with no second gather
                    else:
                        target.set(place, value, kept)

            count_lookups(targets[0], builder.lanes.total if self._indices.varying else 1)
            if masked or fits.varying or fits.const is not None:
                combine(fits)
                return
            with builder.when(fits):
                combine(builder.constant(True, BOOL))

        return write

    def _along_windows(self, targets: Sequence[Mutable]) -> bool:
        """Lay lanes along the windows if that pays. The elements of one window cannot meet."""
        if targets[0].varying:
            return False
        builder, shape, updates, windows = self._builder, self._shape, self._updates, self._windows
        runs = {own: (axis, 1) for axis, own in zip(windows.inner, windows.axes, strict=True)}
        writes = _tensors.moved(targets[0].strides, list(map(runs.get, range(len(shape)))))
        cost, reads = _tensors.joint_cost(updates) + 1, _tensors.joint_strides(updates)
        vectorized = _vectors.vectorization(
            builder, shape, _tensors.widest(updates), cost, reads, writes, along=runs
        )
        if vectorized is not None:
            write = self._writer(targets, masked=False)
            _vectors.for_each(builder, shape, vectorized, write, cost, partition=False)
        return vectorized is not None

    def _merge(self, repeats: int) -> Merge:
        """The reducers, for a state that has so many elements of each array."""
        assert self._reducers is not None
        names = [name for name in self._reducers for _ in range(repeats)]
        dtypes = [x.dtype for x in self._updates for _ in range(repeats)]
        neutral = [
            self._builder.constant(_neutral(*x), x[1]) for x in zip(names, dtypes, strict=True)
        ]

        def combine(a: State, b: Sequence[Expr]) -> State:
            return [PLAIN[name](x, y) for name, x, y in zip(names, a, b, strict=True)]

        return Merge(neutral, combine, any(x.kind == "f" for x in dtypes))

    def _into_few_bins(self, targets: Sequence[Mutable]) -> bool:
        """If a register for each bin will do, fold all updates into each, but for a mask."""
        builder, sources, bins = self._builder, [*self._updates, self._indices], targets[0].size
        dtype, size = _tensors.widest(self._updates), self._updates[0].size
        few = bins * len(targets) <= 2 * _vectors.width(builder, dtype)
        if (
            targets[0].varying
            or self._reducers is None
            or not few
            or size < max(_LEAST_LONG, 8 * bins)
        ):
            return False
        cost, reads = _tensors.joint_cost(sources) + 3 * bins, _tensors.joint_strides(self._updates)
        vectorized = _vectors.vectorization(builder, self._shape, dtype, cost, reads, interleave=1)
        if vectorized is None:
            return False
        exact = self._merge(bins)
        # A zero without its sign is quicker to choose. It gets the sign back in the end.
        merge = exact._replace(neutral=[x.like(0) if x.const == 0 else x for x in exact.neutral])

        def step(position: Position, state: State) -> State:
            place, fits = self._locate(position)
            key = _index.scalar(builder, _index.flatten(place, self._op.shape))
            key = fits.select(key.to(np.dtype(f"i{max(dtype.itemsize, 4)}")), -1)
            values = ((key.eq(i), x.at(position)) for x in self._updates for i in range(bins))
            pairs = zip(values, merge.neutral, strict=True)
            return merge(state, [flag.select(value, neutral) for (flag, value), neutral in pairs])

        totals = _folds.across(builder, self._shape, vectorized, step, cost, merge)
        places = [(x, at) for x in targets for at in _tensors.positions(self._op.shape)]
        old = [x.get(at) for x, at in places]
        pairs = zip(totals, exact.neutral, strict=True)
        totals = [x.eq(y).select(y, x) if x.dtype.kind == "f" else x for x, y in pairs]
        for (target, at), value in zip(places, exact(old, totals), strict=True):
            target.set(at, value)
        return True

    def _one_by_one(self, targets: Sequence[Mutable]) -> None:
        builder, shape, sources = self._builder, self._shape, [self._indices, *self._updates]
        axis = max(self._windows.outer(range(len(shape))), key=shape.__getitem__, default=None)
        if axis is None or shape[axis] < _LEAST_LONG or self._indices.varying:
            _index.for_each(builder, shape, self._writer(targets, masked=False))
            return
        may_meet = self._reducers is not None and not self._op.attributes.get("unique_indices")
        is_small = sum(x.size * x.dtype.itemsize for x in targets) <= _MOST_COPIED_BYTES
        is_dense = sources[-1].size >= _UPDATES_PER_COPIED * targets[0].size
        streams = int(min(_MOST_CODE // (_tensors.joint_cost(sources) + 1), _STREAMS))
        if may_meet and is_small and is_dense and not targets[0].varying:
            copies = [targets, *(self._cleared(targets) for _ in range(_COPIES - 1))]
            self._in_streams(copies, axis, 1)
            self._add_copies(copies)
        elif may_meet and streams > 1:  # which slow down updates in random order
            has_runs = self._has_runs(axis)
            for flag, count in ((has_runs, streams), (~has_runs, 1)):
                with builder.when(flag, chance=0.5):
                    self._in_streams([targets], axis, count)
        else:
            self._in_streams([targets], axis, 1)

    def _has_runs(self, axis: int) -> Expr:
        """Whether neighbours along an axis go to one place, by a few of them."""
        builder, shape = self._builder, self._shape

        def place(at: int) -> Expr:
            position = tuple(at * (i == axis) for i in range(len(shape)))
            return _index.scalar(builder, _index.flatten(self._locate(position)[0], self._op.shape))

        starts = (int(share * (shape[axis] - 1)) for share in _SAMPLES)
        return functools.reduce(Expr.__or__, (place(at).eq(place(at + 1)) for at in starts))

    def _in_streams(self, copies: Sequence[Sequence[Mutable]], axis: int, streams: int) -> None:
        """Take a long axis in steps, each of which has some updates from each stream."""
        builder, shape, is_uniform = self._builder, self._shape, not copies[0][0].varying
        write = self._writer(copies[0], masked=False)
        width = _vectors.width(builder, _tensors.widest(self._updates)) if is_uniform else 1
        lanes = Lanes(width, max(len(copies) // width, 1))
        steps = shape[axis] // (streams * lanes.total)
        # With a power of two between them, the streams would compete for places in the cache.
        steps -= streams > 1 and steps % 32 == 0 < steps

        def step(outer: Position, number: Index, inner: Position) -> None:
            starts = [(number + k * steps) * lanes.total for k in range(streams)]
            if not is_uniform:
                for start in starts:
                    write((*outer, start, *inner))
                return
            own = _index.by_lane(range(lanes.total))
            self._write_lanes(copies, [(*outer, start + own, *inner) for start in starts])

        def line(outer: Position) -> None:
            def each(start: int, stop: int, body: Callable[[Position], None]) -> None:
                _index.repeat(
                    builder,
                    start,
                    stop,
                    lambda i: _index.for_each(
                        builder, shape[axis + 1 :], lambda inner: body((i, *inner))
                    ),
                )

            with builder.across(lanes, lanes.total) if is_uniform else contextlib.nullcontext():
                each(0, steps, lambda at: step(outer, at[0], at[1:]))
            each(streams * steps * lanes.total, shape[axis], lambda at: write((*outer, *at)))

        _index.for_each(builder, shape[:axis], line)

    def _write_lanes(self, copies: Sequence[Sequence[Mutable]], streams: list[Position]) -> None:
        """Compute updates in lanes, and apply them one by one. The lanes take `copies` in turn."""
        builder, size, found = self._builder, copies[0][0].size, []
        for position in streams:
            place, fits = self._locate(position)
            flat = _index.scalar(builder, _index.flatten(place, self._op.shape))
            values = [x.at(position) for x in self._updates]
            if self._reducers is not None:  # a bad update then does nothing, and needs no jump
                values = list(map(fits.select, values, self._merge(1).neutral))
            elif fits.const is None:
                flat = fits.select(flat, -1)
            found.append((flat, values, self._reducers is None and fits.const is None))
        for lane in range(builder.lanes.total):
            buffers = [x.buffer for x in copies[lane % len(copies)] if isinstance(x, Stored)]
            for flat, values, may_be_bad in found:
                own, new = builder.lane(flat, lane), [builder.lane(x, lane) for x in values]
                with builder.when(own >= 0) if may_be_bad else contextlib.nullcontext():
                    at = _index.within(own.view("u"), 0, size - 1)
                    old = [x.load(at, settled=False) for x in buffers]
                    for buffer, value in zip(
                        buffers, self._emitter.apply(self._op.regions[0], *old, *new), strict=True
                    ):
                        buffer.store(at, value)
        count_lookups(copies[0][0], len(found) * builder.lanes.total)

    def _cleared(self, targets: Sequence[Mutable]) -> list[Stored]:
        """Arrays like the targets, which hold the reducers' neutral elements."""
        copies = [self._emitter.stored(x) for x in targets]
        for copy, value in zip(copies, self._merge(1).neutral, strict=True):
            copy.fill(_tensors.filled(copy, value))
        return copies

    def _add_copies(self, copies: Sequence[Sequence[Mutable]]) -> None:
        targets, merge = copies[0], self._merge(1)

        def add(at: Position) -> None:
            totals = functools.reduce(
                merge.combine, ([x.get(at) for x in arrays] for arrays in copies)
            )
            for target, value in zip(targets, totals, strict=True):
                target.set(at, value)

        _tensors.for_each(targets, targets, add)


def _neutral(reducer: str, dtype: DType) -> object:
    if reducer == "add":
        return -0.0 if dtype.kind == "f" else 0
    if reducer in ("or", "xor", "multiply"):
        return int(reducer == "multiply")
    if reducer == "and" or dtype.kind == "b":
        return dtype.type(0) if reducer == "maximum" else ~dtype.type(0)
    limits = (
        (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return limits[reducer == "minimum"]
