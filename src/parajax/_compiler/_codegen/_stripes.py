"""What the loops over rows of both engines share."""

import collections
from collections.abc import Sequence

from .._ir._graph import BOOL, I64, Op, Region, Value
from .._ir._program import Program
from .._llvm._builder import Builder
from .._llvm._values import Expr
from . import _index
from ._emitter import Emitter
from ._index import Index
from ._memory import Buffer
from ._tensors import Stored, Tensor
from ._transfer import caller_array


def anywhere(row: Expr) -> Index:
    return _index.within(row, 0, 2**40)


def claim(builder: Builder) -> tuple[Expr, Expr, Expr]:
    """Take a stripe of rows. Gives its start, its stop, and how far on from them results belong."""
    stride, stripe, end = (builder.argument(f"%{x}", I64) for x in ("stride", "stripe", "end"))
    start = builder.uniform(I64, "atomicrmw add ptr %cursor, i64 %stride monotonic")
    packed = builder.argument("%packed", BOOL)  # or else each result is at its row's place
    return (
        start.min(end),
        (start + stripe).min(end),
        packed.select(start / stride * stripe - start, 0),
    )


def run_shared(emitter: Emitter, program: Program) -> Region:
    """Compute what depends on no row, and return the rest."""
    builder, graph = emitter.builder, program.graph
    number, *params = graph.params
    late, used = {number}, set(Region([], graph.ops, graph.results).captures())
    for place, (value, mapped) in enumerate(zip(params, program.mapped, strict=True)):
        if mapped:
            late.add(value)
        elif value in used:
            emitter.arrays[value] = array_at(builder, value, caller_array(builder, place))
    once, rest = list[Op](), Region([], [], graph.results)
    for op in graph.ops:
        needs_rows = not late.isdisjoint(op.uses)
        (rest.ops if needs_rows else once).append(op)
        late.update(op.outputs if needs_rows else ())
    own = {x for op in once for x in op.outputs}
    region = Region([], once, [x for x in rest.captures() if x in own])
    for value, array in zip(region.results, emitter.run(region, []), strict=True):
        emitter.arrays[value] = emitter.reusable(array, strictly=True)
    return rest


def array_at(builder: Builder, like: Value, pointer: Expr) -> Stored:
    return Stored(builder, like.shape, Buffer(builder, pointer, like.size, like.dtype, False))


def materialized_together(emitter: Emitter, arrays: Sequence[Tensor]) -> list[Tensor]:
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
