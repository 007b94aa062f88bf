"""The SIMD engine's task: fill the lanes, run the region, write the finished rows out.

If the region has a refilled loop, lanes that finish it take new rows while the others go on.
"""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from .._codegen import _index
from .._codegen._emitter import Emitter
from .._codegen._index import Index
from .._codegen._tensors import Tensor
from .._codegen._transfer import Operand
from .._cost._instructions import region_cost
from .._ir._graph import BOOL, I64, Op, Region, Value
from .._ir._maps import refilled
from .._llvm._builder import Variable
from .._llvm._values import Expr
from ._control import Carried, Loop
from ._map_sums import (
    LaneReduction,
    ProductReduction,
    Reduction,
    ScatterReduction,
    factored,
    scattered,
    uses_in,
)
from ._map_tasks import Stripes, Work, anywhere, materialized_together

# From the lanes that have new rows, to those that have finished and their results.
Compute = Callable[[Expr], tuple[Expr, list[Tensor]]]

_REFILL_COST = 250  # instructions, to hand over the rows and for the jumps that are mispredicted
_ENDLESS = 2**62
MOST_INLINE_OPERANDS = 8


def write_task(emitter: Emitter, work: Work) -> None:
    builder, body = emitter.builder, work.body
    outlined = len(body.params) + len(work.outputs) > MOST_INLINE_OPERANDS
    inputs = []
    for value, batch in work.inputs.items():
        inputs.append(Operand(emitter, value, batch, outlined=outlined))
        emitter.arrays[value] = inputs[-1].stage()
    outputs, ops = _outputs(emitter, work, outlined)
    loop, operands = refilled(body), [x for x in outputs if isinstance(x, Operand)]
    feed = _Feed(emitter, work.stripes, inputs, operands, refills=loop is not None)
    region = Region([], ops, [value for values in outputs.values() for value in values])
    compute: Compute = lambda fresh: (fresh, emitter.run(region, []))  # noqa: E731
    if loop is not None:
        compute = _refilling(emitter, feed, region, loop)
    with builder.loop(expected=work.groups, role="group") as go_on_if:
        fresh = feed.fill()
        go_on_if(feed.occupied.get().ne(0))
        builder.active = builder.mask(fresh)
        done, results = compute(fresh)
        arrays = iter(materialized_together(emitter, results))
        for output, values in outputs.items():
            if isinstance(output, Reduction):
                output.add([next(arrays) for _ in values], builder.active)
            else:
                output.hold(next(arrays))
        feed.empty(done)
    for output in outputs:
        if isinstance(output, Reduction):
            output.finish()


def _outputs(
    emitter: Emitter, work: Work, outlined: bool
) -> tuple[dict[Operand | Reduction, list[Value]], list[Op]]:
    """Where each result goes and what it is made from, and the operations that this leaves."""
    uses, left_out = uses_in(work.body), set[Op]()
    outputs: dict[Operand | Reduction, list[Value]] = {}
    for place, value in enumerate(work.body.results):
        if place in work.outputs:
            outputs[Operand(emitter, value, work.outputs[place], outlined=outlined)] = [value]
        elif (op := scattered(value, uses)) is not None:
            outputs[ScatterReduction(emitter, work.sums[place], op)] = op.inputs[1:]
            left_out.add(op)
        elif (found := factored(value, uses)) is None:
            outputs[LaneReduction(emitter, work.sums[place])] = [value]
        else:
            outputs[ProductReduction(emitter, value, work.sums[place], found)] = found.ops[0].inputs
            left_out.update(found.ops)
    return outputs, [op for op in work.body.ops if op not in left_out]


class _Feed:
    """Hands rows to lanes, and remembers where each lane's results belong."""

    def __init__(
        self,
        emitter: Emitter,
        stripes: Stripes,
        inputs: list[Operand],
        outputs: list[Operand],
        *,
        refills: bool,
    ) -> None:
        self._singly = float(refills)  # the chance that rows come and go one by one
        self._builder = builder = emitter.builder
        self._stripes, self._inputs, self._outputs = stripes, inputs, outputs
        self._full = builder.constant((1 << builder.lanes.total) - 1, np.dtype(np.uint64)).view(I64)
        self._next, self._stop, self._first, self.occupied = (
            Variable.of(builder, builder.constant(0, I64)) for _ in range(4)
        )
        self.exhausted, self._together = (
            Variable.of(builder, builder.constant(False, BOOL)) for _ in range(2)
        )
        self._places = emitter.memory.allocate(1, I64, True)

    def _claim(self) -> None:
        """Take the next stripe, if this one is used up."""
        builder = self._builder
        with builder.when(self._next.get().eq(self._stop.get()) & ~self.exhausted.get()):
            start, stop = self._stripes.claim(builder)
            self.exhausted.set(start.eq(stop))
            self._next.set(start)
            self._stop.set(stop)

    @contextlib.contextmanager
    def _each(self, bits: Expr) -> Iterator[tuple[Index, Expr, Callable[[Expr], None]]]:
        """A loop over the lanes in `bits`, each with its own bit."""
        left = Variable.of(self._builder, bits)
        total = self._builder.lanes.total
        with self._builder.loop(total, total * self._singly) as go_on_if:
            go_on_if((rest := left.get()).ne(0))
            left.set(rest & rest - 1)
            lane = rest.call("cttz", more=", i1 true")
            yield _index.within(lane, 0, 63), rest & -rest, go_on_if

    def fill(self) -> Expr:
        """Give rows to the idle lanes, and return the bits of those that got one."""
        builder, width = self._builder, self._builder.lanes.total
        before = self.occupied.get()
        self._claim()
        first = self._next.get()
        together = before.eq(0) & (self._stop.get() - first >= width)
        self._together.set(together)
        with builder.when(together, chance=1 - self._singly):
            for operand in self._inputs:
                operand.copy(anywhere(first), None, inward=True)
            self._first.set(first)
            self._places.store(0, first + builder.lane_numbers().to(I64))
            self._next.set(first + width)
            self.occupied.set(self._full)
        with builder.when(~together), self._each(self._full ^ before) as (lane, bit, go_on_if):
            self._claim()
            go_on_if((row := self._next.get()) < self._stop.get())
            for operand in self._inputs:
                operand.copy(anywhere(row), lane, inward=True)
            self._places.by_lane().store(lane, row)
            self._next.set(row + 1)
            self.occupied.set(self.occupied.get() | bit)
        for buffer in (x.staged.buffer for x in self._inputs if x.staged):
            buffer.touch()
        return self.occupied.get() ^ before

    def empty(self, done: Expr) -> None:
        """Write out the rows of the lanes in `done`."""
        builder = self._builder
        together = self._together.get() & done.eq(self._full)
        with builder.when(together, chance=1 - self._singly):
            for operand in self._outputs:
                operand.copy(anywhere(self._first.get()), None, inward=False)
        with builder.when(~together), self._each(done) as (lane, _, _):
            place = anywhere(self._places.by_lane().load(lane, settled=False))
            for operand in self._outputs:
                operand.copy(place, lane, inward=False)
        self.occupied.set(self.occupied.get() ^ done)


def _refilling(emitter: Emitter, feed: _Feed, region: Region, op: Op) -> Compute:
    builder, ops, results = emitter.builder, region.ops, region.results
    before, after = (
        Region([], ops[: ops.index(op)]),
        Region([], ops[ops.index(op) + 1 :], results),
    )
    later = after.captures()
    own = {x for earlier in before.ops for x in earlier.outputs}
    kept = {x: Carried.of(emitter, x) for x in dict.fromkeys([*op.captures, *later]) if x in own}
    before.results = [*kept, *op.inputs]
    loop = Loop(emitter, op, [x in later for x in op.outputs], take_over=False)
    # Leave the loop once the steps that idle lanes have wasted would have paid for new rows.
    price = region_cost(before) + region_cost(after) + _REFILL_COST / builder.lanes.interleave
    step = max(sum(map(region_cost, op.regions)), 1)
    patience = int(min(builder.lanes.total * price / step, _ENDLESS))

    def compute(fresh: Expr) -> tuple[Expr, list[Tensor]]:
        with builder.when(fresh.ne(0)):
            arrays = materialized_together(emitter, emitter.run(before, []))
            for home, array in zip(kept.values(), arrays, strict=False):
                home.set(array, builder.active)
            loop.start(arrays[len(kept) :], builder.active)
        emitter.arrays.update((value, home.get()) for value, home in kept.items())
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
