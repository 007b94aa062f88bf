"""The map: how its rows are divided into tasks. The other `_map` modules write one task."""

import math
from collections.abc import Callable

from .._codegen import _index
from .._codegen._emitter import Emitter
from .._codegen._index import Index
from .._codegen._memory import APART_BYTES, advance
from .._codegen._tensors import Stored, Tensor
from .._codegen._transfer import Batch
from .._cost._instructions import op_cost, region_cost
from .._ir._bounds import counted_steps
from .._ir._graph import F64, I64, Op, Region
from .._ir._maps import ANY_ROWS, refilled
from .._ir._tally import LEAST_SPREAD, MOST_BLOCKS
from .._llvm import _tasks
from .._llvm._builder import Variable
from .._llvm._lines import ONE_ROW, Lanes, Role
from .._llvm._spreading import shared_out
from .._llvm._values import Expr
from . import _map_even, _map_row, _map_simd
from ._map_sums import Accumulators, is_added_by_lane
from ._map_tasks import Batches, Stripes, Work, anywhere

# With this many, the last stripes to finish leave few threads idle.
_STRIPES_PER_THREAD = 64
_LINE_ROWS = 64  # so many rows of any dtype fill whole cache lines
_BLOCK_COST = 500  # instructions, to start a task and to set up its loops
# For each thread: how many blocks' sums may wait for their turn to be added, and in what memory.
_WAITING, _WAITING_BYTES = (2, 64), 1 << 16

WriteTask = Callable[[Stripes, dict[int, list[Stored]]], None]


def map_(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    (body,), lanes, rows = op.regions, Lanes(*op["lanes"]), inputs[0].at(()).to(I64)
    used = set(body.with_params([]).captures())
    given = zip(body.params, inputs[1:], strict=True)
    stored = {param: _in_memory(emitter, x) for param, x in given if param in used}
    outputs, length = list(map(emitter.destination, op.outputs)), op["length"]
    outer, groups = dict(zip(body.params, op["outer"], strict=False)), -(-length // lanes.total)
    work = op.attributes.get("work", math.inf)
    # The tasks only read what they share, so it is computed before them.
    before = {x: emitter.arrays[x] for x in op.captures}
    emitter.arrays.update({x: emitter.reusable(y, strictly=True) for x, y in before.items()})

    summed = {i: y for i, y in enumerate(outputs) if not op["mapped"][i]}
    pairs = enumerate(zip(outputs, op["outer"][len(body.params) :], strict=True))
    batches = Batches(
        body,
        {x: Batch(y.buffer.pointer, outer[x], length) for x, y in stored.items()},
        {i: Batch(y.buffer.pointer, n, length) for i, (y, n) in pairs if i not in summed},
    )
    builder = emitter.builder
    role: Role = "spread" if work >= LEAST_SPREAD else "plain"

    def write_task(stripes: Stripes, sums: dict[int, list[Stored]]) -> None:
        if length != ANY_ROWS:  # all of its tasks are counted as one
            builder.scope.role = role
        engine = _map_row if lanes == ONE_ROW else _map_simd
        engine.write_task(emitter, Work(*batches, stripes, sums, max(groups, 1)))

    if summed:
        _in_blocks(emitter, op, rows, summed, write_task)
    elif work >= LEAST_SPREAD and (length == ANY_ROWS or not _is_even(body)):
        _in_stripes(emitter, lanes, rows, write_task)
    else:  # each task has rows of its own, and so the same thread has them each time
        with shared_out(builder, work * (work >= LEAST_SPREAD), groups, lanes) as share:
            if (
                lanes != ONE_ROW
                and length >= lanes.total
                and refilled(body) is None
                and not op.calls_back
            ):
                builder.scope.role = role
                _map_even.write_task(emitter, batches, length, share)
            else:
                start, stop = ((x * lanes.total).min(length) for x in share.ends(groups))
                write_task(Stripes.starting_at(builder, start, stop - start, stop), {})
    emitter.arrays.update(before)
    for output in outputs:
        output.buffer.touch()
    return list(outputs)


def _in_memory(emitter: Emitter, array: Tensor) -> Stored:
    if isinstance(array, Stored):
        return array
    copy = emitter.stored(array)
    copy.fill(array)
    return copy


def _groups(rows: Expr, lanes: Lanes) -> Expr:
    """How often the rows fill the lanes."""
    return (rows + (lanes.total - 1)) / lanes.total


def _is_even(body: Region) -> bool:
    """Whether all rows take the same time."""
    loops = (op for op in body.walk() if op.name == "while")
    return all(counted_steps(op) is not None for op in loops) and not any(
        op.name == "case" and op_cost(op) > region_cost(body) / 4 for op in body.walk()
    )


def _in_stripes(emitter: Emitter, lanes: Lanes, rows: Expr, write_task: WriteTask) -> None:
    """A task for each thread. All take stripes from one cursor, which balances uneven rows."""
    builder, lines = emitter.builder, math.lcm(lanes.total, _LINE_ROWS)
    threads = _tasks.threads(builder)
    share = rows / (threads * _STRIPES_PER_THREAD)
    length = (share >= lines).select(
        share / lines * lines, (share / lanes.total).max(1) * lanes.total
    )
    stripes = Stripes.starting_at(builder, rows.like(0), threads.eq(1).select(rows, length), rows)
    with _tasks.parallel_for(builder, _groups(rows, lanes).min(threads), lanes):
        write_task(stripes, {})


def _in_blocks(
    emitter: Emitter, op: Op, rows: Expr, outputs: dict[int, Stored], write_task: WriteTask
) -> None:
    """A task for each block of rows, with sums of its own, which are then added in order.

    The blocks follow from the rows alone, so the bits of a sum do not depend on the threads. Those
    only decide how many blocks run between two rounds of adding.
    """
    builder, memory, lanes = emitter.builder, emitter.memory, Lanes(*op["lanes"])
    sums, groups = Accumulators(builder, outputs), _groups(rows, lanes)
    blocks, step = _block_count(op, groups), sums.bytes + -sums.bytes % APART_BYTES
    each = min(max(_WAITING_BYTES // max(step, 1), _WAITING[0]), _WAITING[1])
    partials, at_once = memory.for_each_thread(each * step), _tasks.threads(builder) * each
    total = sums.allocate(emitter)
    sums.clear(total)
    done = Variable.of(builder, rows.like(0))
    with builder.loop() as go_on_if:
        go_on_if((first := done.get()) < blocks)
        count = (blocks - first).min(at_once)
        with _tasks.parallel_for(builder, count, lanes) as number:
            ends = ((first + number + k) * groups / blocks * lanes.total for k in range(2))
            start, stop = (x.min(rows) for x in ends)
            sums.clear(own := advance(builder, partials, anywhere(number), step))
            write_task(
                Stripes.starting_at(builder, start, stop - start, stop), sums.of_outputs(own)
            )

        def add(block: Index) -> None:
            builder.scope.role = "block"
            sums.add(total, advance(builder, partials, block, step))

        _index.repeat(builder, 0, _index.within(count, 0, MOST_BLOCKS), add, expected=1)
        done.set(first + count)
    sums.round(total)


def _group_work(op: Op) -> float:
    """The instructions for each time that rows fill the lanes."""
    lanes = Lanes(*op["lanes"])
    return max(region_cost(op.regions[0]), 1) * (lanes.interleave if lanes != ONE_ROW else 1 / 4)


def block_ratio(op: Op) -> float:
    """The work of a group of rows over what one more block costs, or zero if there is no sum."""
    (body,), lanes = op.regions, Lanes(*op["lanes"])
    work = _group_work(op)
    summed = [x for x, mapped in zip(body.results, op["mapped"], strict=True) if not mapped]
    by_lane = is_added_by_lane(body) if lanes != ONE_ROW else lambda _: False
    cost: float = _BLOCK_COST + sum(x.size * (lanes.total if by_lane(x) else 1) for x in summed)
    cost += 0 if refilled(body) is None else work / 2  # at its end, lanes wait for the slowest
    return work / cost if summed else 0


def _block_count(op: Op, groups: Expr) -> Expr:
    """A power of two near the square root of all work over what one more block costs.

    More blocks would cost few threads more than they give many.
    """
    ratio = (groups.to(F64) * block_ratio(op)).max(1).min(MOST_BLOCKS**2).to(I64)
    exponent = 63 - ratio.call("ctlz", more=", i1 true")
    return (groups.like(1) << (exponent >> 1)).min(groups)
