"""The loop over rows: fill the lanes, run the program, write the finished rows out.

Rows come in stripes, which a call claims by adding to a cursor that other threads may share. If
the program has a refilled loop, lanes that finish it take new rows while the others go on.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ._emitter import Emitter
from ._graph import BOOL, I32, I64, Op, Region, Value
from ._lanes import _index
from ._lanes._arrays import Stored, Tensor
from ._lanes._builder import Builder, Lanes, Variable
from ._lanes._index import Index
from ._lanes._memory import Buffer, Memory
from ._lanes._scalar import Scalar
from ._llvm import Processor
from ._passes._cost import region_cost
from ._program import Program
from ._rules import RULES
from ._rules._control import Cell, Loop
from ._totals import Total
from ._transfer import Column, caller_array

# The buffers are the inputs, the table of constants, the outputs and the scratch memory. The
# result is 1 if a row has an error, and 2 if the 32-bit number at `%stop` has turned nonzero.
SIGNATURE = (
    "ptr %buffers, ptr %cursor, ptr %stop, i64 %stride, i64 %stripe, i64 %end, i64 %offset, "
    "i1 %packed"
)
_REFILL_COST = 250  # instructions, to hand over the rows and for the jumps that are mispredicted
_ENDLESS = 2**62
_MOST_INLINE_COLUMNS = 8


class Source(NamedTuple):
    text: str  # defines `@rows`
    table: bytes
    scratch_bytes: int


def write_rows(program: Program, processor: Processor, lanes: Lanes) -> Source:
    builder = Builder(processor, lanes)
    count = len(program.mapped)
    scratch, table = (caller_array(builder, i) for i in (count + len(program.by_row) + 1, count))
    memory = Memory(builder, scratch, table)
    _Rows(Emitter(memory, RULES), program)
    function = (
        f"define internal i32 @rows({SIGNATURE}) noinline #0 {{\n{builder.body()}\nret i32 0\n}}"
    )
    text = "\n".join([function, *builder.definitions.values()])
    return Source(text, bytes(memory.table), memory.scratch_bytes)


def _anywhere(value: Scalar) -> Index:
    return _index.within(value, 0, 2**40)


class _Feed:
    """Hands rows to lanes, and remembers where each lane's results belong."""

    def __init__(self, emitter: Emitter, inputs: list[Column], outputs: list[Column]) -> None:
        self._builder = builder = emitter.builder
        self._inputs, self._outputs = inputs, outputs
        self._full = builder.constant((1 << builder.lanes.total) - 1, np.dtype(np.uint64)).view(I64)
        self._next, self._stop, self._shift, self._first, self.occupied = (
            Variable.of(builder, builder.constant(0, I64)) for _ in range(5)
        )
        self.exhausted, self._together = (
            Variable.of(builder, builder.constant(False, BOOL)) for _ in range(2)
        )
        self.numbers, self._places = (emitter.memory.allocate(1, t, True) for t in (I32, I64))

    def _claim(self) -> None:
        """Take the next stripe, if this one is used up."""
        builder = self._builder
        stride, stripe, end = (builder.argument(f"%{x}", I64) for x in ("stride", "stripe", "end"))
        with builder.when(self._next.get().eq(self._stop.get()) & ~self.exhausted.get()):
            start = builder.write(
                I64, False, lambda *_: "atomicrmw add ptr %cursor, i64 %stride monotonic"
            )
            self.exhausted.set(start >= end)
            self._next.set(start.min(end))
            self._stop.set((start + stripe).min(end))
            packed = builder.argument("%packed", BOOL)  # or else each result is at its row's place
            self._shift.set(packed.select(start / stride * stripe - start, 0))

    @contextlib.contextmanager
    def _each(self, bits: Scalar) -> Iterator[tuple[Index, Scalar, Callable[[Scalar], None]]]:
        """A loop over the lanes in `bits`, each with its own bit."""
        left = Variable.of(self._builder, bits)
        with self._builder.forever() as go_on_if:
            go_on_if((rest := left.get()).ne(0))
            left.set(rest & rest - 1)
            lane = rest.call("cttz", more=", i1 true")
            yield _index.within(lane, 0, 63), rest & -rest, go_on_if

    def fill(self) -> Scalar:
        """Give rows to the idle lanes, and return the bits of those that got one."""
        builder, width = self._builder, self._builder.lanes.total
        offset, before = builder.argument("%offset", I64), self.occupied.get()
        self._claim()
        first = self._next.get()
        together = before.eq(0) & (self._stop.get() - first >= width)
        self._together.set(together)
        with builder.when(together):
            for column in self._inputs:
                column.copy(_anywhere(first), None, inward=True)
            self.numbers.store(0, (first + offset).to(I32) + builder.lane_numbers())
            self._first.set(place := first + self._shift.get())
            self._places.store(0, place + builder.lane_numbers().to(I64))
            self._next.set(first + width)
            self.occupied.set(self._full)
        with builder.when(~together), self._each(self._full ^ before) as (lane, bit, go_on_if):
            self._claim()
            go_on_if((row := self._next.get()) < self._stop.get())
            for column in self._inputs:
                column.copy(_anywhere(row), lane, inward=True)
            self.numbers.by_lane().store(lane, (row + offset).to(I32))
            self._places.by_lane().store(lane, row + self._shift.get())
            self._next.set(row + 1)
            self.occupied.set(self.occupied.get() | bit)
        for buffer in (self.numbers, *(x.staged.buffer for x in self._inputs if x.staged)):
            buffer.touch()
        return self.occupied.get() ^ before

    def empty(self, done: Scalar) -> None:
        """Write out the rows of the lanes in `done`."""
        builder = self._builder
        together = self._together.get() & done.eq(self._full)
        with builder.when(together):
            for column in self._outputs:
                column.copy(_anywhere(self._first.get()), None, inward=False)
        with builder.when(~together), self._each(done) as (lane, _, _):
            place = _anywhere(self._places.by_lane().load(lane, settled=False))
            for column in self._outputs:
                column.copy(place, lane, inward=False)
        self.occupied.set(self.occupied.get() ^ done)


class _Rows:
    def __init__(self, emitter: Emitter, program: Program) -> None:
        self._emitter, self._builder = emitter, emitter.builder
        builder, graph = emitter.builder, program.graph
        number, *params = graph.params
        used, columns = set(Region([], graph.ops, graph.results).captures()), []
        outlined = sum(program.mapped) + sum(program.by_row) > _MOST_INLINE_COLUMNS
        for place, (value, mapped) in enumerate(zip(params, program.mapped, strict=True)):
            if mapped and value in used:
                columns.append(Column(emitter, value, place, outlined=outlined))
                emitter.arrays[value] = columns[-1].stage()
            elif value in used:
                buffer = Buffer(
                    builder, caller_array(builder, place), value.size, value.dtype, False
                )
                emitter.arrays[value] = Stored(builder, value.shape, buffer)
        outputs = enumerate(zip(graph.results, program.by_row, strict=True), len(params) + 1)
        sinks = [
            Column(emitter, value, place, outlined=outlined)
            if by_row
            else Total(emitter, value, caller_array(builder, place))
            for place, (value, by_row) in outputs
        ]
        self._feed = feed = _Feed(emitter, columns, [x for x in sinks if isinstance(x, Column)])
        emitter.arrays[number] = Stored(builder, (), feed.numbers)

        once, ops = _split(graph)
        self._run_once(once, Region([], ops, graph.results))
        compute = self._whole(ops, graph.results)
        if program.refilled is not None:
            compute = self._refilling(ops, program.refilled, graph.results)
        with builder.forever() as go_on_if:
            builder.leave_if_stopped()
            fresh = feed.fill()
            go_on_if(feed.occupied.get().ne(0))
            builder.active = builder.mask(fresh)
            done, results = compute(fresh)
            for sink, array in zip(sinks, _materialized_together(emitter, results), strict=True):
                if isinstance(sink, Total):
                    sink.add(array, builder.active)
                else:
                    sink.hold(array)
            feed.empty(done)
        for sink in sinks:
            if isinstance(sink, Total):
                sink.finish()

    def _run_once(self, ops: list[Op], rest: Region) -> None:
        """Compute what depends on no row."""
        emitter, needed = self._emitter, rest.captures()
        own = {x for op in ops for x in op.outputs}
        region = Region([], ops, [x for x in needed if x in own])
        for value, array in zip(region.results, emitter.run(region, []), strict=True):
            emitter.arrays[value] = emitter.reusable(array, strictly=True)

    def _whole(self, ops: list[Op], results: list[Value]) -> "Compute":
        return lambda fresh: (fresh, self._emitter.run(Region([], ops, results), []))

    def _refilling(self, ops: list[Op], op: Op, results: list[Value]) -> "Compute":
        emitter, builder, feed = self._emitter, self._builder, self._feed
        before, after = (
            Region([], ops[: ops.index(op)]),
            Region([], ops[ops.index(op) + 1 :], results),
        )
        later = after.captures()
        own = {x for earlier in before.ops for x in earlier.outputs}
        kept = {x: Cell.of(emitter, x) for x in dict.fromkeys([*op.captures, *later]) if x in own}
        before.results = [*kept, *op.inputs]
        loop = Loop(emitter, op, [x in later for x in op.outputs], take_over=False)
        # Leave the loop once the steps that idle lanes have wasted would have paid for new rows.
        price = region_cost(before) + region_cost(after) + _REFILL_COST / builder.lanes.parts
        step = max(sum(map(region_cost, op.regions)), 1)
        patience = int(min(builder.lanes.total * price / step, _ENDLESS))

        def compute(fresh: Scalar) -> tuple[Scalar, list[Tensor]]:
            with builder.when(fresh.ne(0)):
                arrays = _materialized_together(emitter, emitter.run(before, []))
                for cell, array in zip(kept.values(), arrays, strict=False):
                    cell.set(array, builder.active)
                loop.start(arrays[len(kept) :], builder.active)
            emitter.arrays.update((value, cell.get()) for value, cell in kept.items())
            running = Variable.of(builder, builder.mask(feed.occupied.get()))
            left = Variable.of(builder, feed.exhausted.get().select(_ENDLESS, fresh.like(patience)))

            def goes_on(lanes: Scalar) -> Scalar:
                count = builder.count(lanes)
                left.set(rest := left.get() + count - builder.lanes.total)
                return count.ne(0) & (rest >= 0)

            loop.run(running, goes_on)
            done = feed.occupied.get() ^ builder.bits(running.get())
            builder.active = builder.mask(done)
            emitter.arrays.update(zip(op.outputs, loop.results(final=False), strict=True))
            return done, emitter.run(after, [])

        return compute


# From the lanes that have new rows, to those that have finished and their results.
Compute = Callable[[Scalar], tuple[Scalar, list[Tensor]]]


def _split(graph: Region) -> tuple[list[Op], list[Op]]:
    """The operations that need no row, and the others. A loop may have outputs of both kinds."""
    late, parts = {x for x in graph.params if x.varying}, (list[Op](), list[Op]())
    for op in graph.ops:
        needs_rows = not late.isdisjoint(op.uses)
        parts[needs_rows].append(op)
        late.update(op.outputs if needs_rows else ())
    return parts


def _materialized_together(emitter: Emitter, arrays: Sequence[Tensor]) -> list[Tensor]:
    """Compute lazy arrays that share work in one loop."""
    sharing = collections.defaultdict(list)
    for i, array in enumerate(arrays):
        for step in array.pending:
            sharing[step, array.shape].append(i)
    done = list(arrays)
    for array in done:
        found = {i for step in array.pending for i in sharing.pop((step, array.shape), [])}
        if len(group := sorted(i for i in found if done[i].pending)) > 1:
            for i, computed in zip(group, emitter.computed([done[i] for i in group]), strict=True):
                done[i] = computed
    return done
