"""The loop over rows: fill the lanes, run the program, write the finished rows out.

Rows come in stripes, which a call claims by adding to a cursor that other threads may share. If
the program has a refilled loop, lanes that finish it take new rows while the others go on.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from .._codegen import _index
from .._codegen._emitter import Emitter
from .._codegen._index import Index
from .._codegen._stripes import anywhere, claim, materialized_together, run_shared
from .._codegen._tensors import Stored, Tensor
from .._codegen._transfer import Operand, caller_array
from .._cost._instructions import region_cost
from .._ir._graph import BOOL, I32, I64, Op, Region, Value
from .._ir._program import Program
from .._llvm._builder import Variable
from .._llvm._values import Expr
from ._control import Carried, Loop
from ._map_sums import ProductReduction, Reduction, factored

_REFILL_COST = 250  # instructions, to hand over the rows and for the jumps that are mispredicted
_ENDLESS = 2**62
_MOST_INLINE_COLUMNS = 8


def write_across_rows(emitter: Emitter, program: Program) -> None:
    _AcrossRows(emitter, program)


class _Feed:
    """Hands rows to lanes, and remembers where each lane's results belong."""

    def __init__(self, emitter: Emitter, inputs: list[Operand], outputs: list[Operand]) -> None:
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
        with builder.when(self._next.get().eq(self._stop.get()) & ~self.exhausted.get()):
            start, stop, shift = claim(builder)
            self.exhausted.set(start.eq(stop))
            for variable, value in ((self._next, start), (self._stop, stop), (self._shift, shift)):
                variable.set(value)

    @contextlib.contextmanager
    def _each(self, bits: Expr) -> Iterator[tuple[Index, Expr, Callable[[Expr], None]]]:
        """A loop over the lanes in `bits`, each with its own bit."""
        left = Variable.of(self._builder, bits)
        with self._builder.loop(self._builder.lanes.total) as go_on_if:
            go_on_if((rest := left.get()).ne(0))
            left.set(rest & rest - 1)
            lane = rest.call("cttz", more=", i1 true")
            yield _index.within(lane, 0, 63), rest & -rest, go_on_if

    def fill(self) -> Expr:
        """Give rows to the idle lanes, and return the bits of those that got one."""
        builder, width = self._builder, self._builder.lanes.total
        offset, before = builder.argument("%offset", I64), self.occupied.get()
        self._claim()
        first = self._next.get()
        together = before.eq(0) & (self._stop.get() - first >= width)
        self._together.set(together)
        with builder.when(together):
            for column in self._inputs:
                column.copy(anywhere(first), None, inward=True)
            self.numbers.store(0, (first + offset).to(I32) + builder.lane_numbers())
            self._first.set(place := first + self._shift.get())
            self._places.store(0, place + builder.lane_numbers().to(I64))
            self._next.set(first + width)
            self.occupied.set(self._full)
        with builder.when(~together), self._each(self._full ^ before) as (lane, bit, go_on_if):
            self._claim()
            go_on_if((row := self._next.get()) < self._stop.get())
            for column in self._inputs:
                column.copy(anywhere(row), lane, inward=True)
            self.numbers.by_lane().store(lane, (row + offset).to(I32))
            self._places.by_lane().store(lane, row + self._shift.get())
            self._next.set(row + 1)
            self.occupied.set(self.occupied.get() | bit)
        for buffer in (self.numbers, *(x.staged.buffer for x in self._inputs if x.staged)):
            buffer.touch()
        return self.occupied.get() ^ before

    def empty(self, done: Expr) -> None:
        """Write out the rows of the lanes in `done`."""
        builder = self._builder
        together = self._together.get() & done.eq(self._full)
        with builder.when(together):
            for column in self._outputs:
                column.copy(anywhere(self._first.get()), None, inward=False)
        with builder.when(~together), self._each(done) as (lane, _, _):
            place = anywhere(self._places.by_lane().load(lane, settled=False))
            for column in self._outputs:
                column.copy(place, lane, inward=False)
        self.occupied.set(self.occupied.get() ^ done)


class _AcrossRows:
    def __init__(self, emitter: Emitter, program: Program) -> None:
        self._emitter, self._builder = emitter, emitter.builder
        builder, graph = emitter.builder, program.graph
        number, *params = graph.params
        rest = run_shared(emitter, program)
        used, columns = set(rest.captures()), []
        outlined = sum(program.mapped) + sum(program.mapped_outputs) > _MOST_INLINE_COLUMNS
        for place, (value, mapped) in enumerate(zip(params, program.mapped, strict=True)):
            if mapped and value in used:
                columns.append(Operand(emitter, value, place, outlined=outlined))
                emitter.arrays[value] = columns[-1].stage()
        sinks, ops = self._sinks(program, rest, outlined)
        self._feed = feed = _Feed(emitter, columns, [x for x in sinks if isinstance(x, Operand)])
        emitter.arrays[number] = Stored(builder, (), feed.numbers)

        needed = [value for values in sinks.values() for value in values]
        compute = self._whole(ops, needed)
        if program.refilled is not None:
            compute = self._refilling(ops, program.refilled, needed)
        with builder.loop() as go_on_if:
            fresh = feed.fill()
            go_on_if(feed.occupied.get().ne(0))
            builder.active = builder.mask(fresh)
            done, results = compute(fresh)
            arrays = iter(materialized_together(emitter, results))
            for sink, values in sinks.items():
                if isinstance(sink, Reduction):
                    sink.add([next(arrays) for _ in values], builder.active)
                else:
                    sink.hold(next(arrays))
            feed.empty(done)
        for sink in sinks:
            if isinstance(sink, Reduction):
                sink.finish()

    def _sinks(
        self, program: Program, rest: Region, outlined: bool
    ) -> tuple[dict[Operand | Reduction, list[Value]], list[Op]]:
        """Where each result goes and what it is made from, and the operations that this leaves."""
        emitter, builder = self._emitter, self._builder
        uses = collections.Counter([*rest.results, *(x for op in rest.ops for x in op.uses)])
        sinks: dict[Operand | Reduction, list[Value]] = {}
        left_out: set[Op] = set()
        outputs = zip(rest.results, program.mapped_outputs, strict=True)
        for place, (value, mapped_outputs) in enumerate(outputs, len(program.mapped) + 1):
            if mapped_outputs:
                sinks[Operand(emitter, value, place, outlined=outlined)] = [value]
            elif (found := factored(value, uses)) is None:
                sinks[Reduction(emitter, value, caller_array(builder, place), by_lane=True)] = [
                    value
                ]
            else:
                total = ProductReduction(emitter, value, caller_array(builder, place), found)
                sinks[total] = found.ops[0].inputs
                left_out.update(found.ops)
        return sinks, [op for op in rest.ops if op not in left_out]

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
        kept = {
            x: Carried.of(emitter, x) for x in dict.fromkeys([*op.captures, *later]) if x in own
        }
        before.results = [*kept, *op.inputs]
        loop = Loop(emitter, op, [x in later for x in op.outputs], take_over=False)
        # Leave the loop once the steps that idle lanes have wasted would have paid for new rows.
        price = region_cost(before) + region_cost(after) + _REFILL_COST / builder.lanes.interleave
        step = max(sum(map(region_cost, op.regions)), 1)
        patience = int(min(builder.lanes.total * price / step, _ENDLESS))

        def compute(fresh: Expr) -> tuple[Expr, list[Tensor]]:
            with builder.when(fresh.ne(0)):
                arrays = materialized_together(emitter, emitter.run(before, []))
                for cell, array in zip(kept.values(), arrays, strict=False):
                    cell.set(array, builder.active)
                loop.start(arrays[len(kept) :], builder.active)
            emitter.arrays.update((value, cell.get()) for value, cell in kept.items())
            running = Variable.of(builder, builder.mask(feed.occupied.get()))
            left = Variable.of(builder, feed.exhausted.get().select(_ENDLESS, fresh.like(patience)))

            def goes_on(lanes: Expr) -> Expr:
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
Compute = Callable[[Expr], tuple[Expr, list[Tensor]]]
