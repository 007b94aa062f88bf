"""Sorting by a network, whose comparisons are the same for all lanes."""

import functools
import itertools
from collections.abc import Callable

import numpy as np

from ..._base._arrays import ceil_div
from .._codegen import _index
from .._codegen._emitter import Emitter, Mutable
from .._codegen._index import Index, Position
from .._codegen._tensors import Lazy, Tensor
from .._cost._instructions import SCATTERED, region_cost
from .._ir._graph import I32, I64, Op, Region, Value, is_straight
from .._llvm._values import Expr
from ._elementwise import total_order
from ._networks import Stage, network

Pairs = list[tuple[Expr, Expr]]  # of each array, the two elements that may change places

_MOST_UNROLLED = 6  # elements


def sort(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    if inputs[0].size > _MOST_UNROLLED and _compares_keys(op.regions[0]):
        return _by_keys(emitter, op, inputs)
    count = len(inputs)

    def swaps(pairs: Pairs) -> Expr:
        (swap,) = emitter.apply(op.regions[0], *(x for a, b in pairs[:count] for x in (b, a)))
        if len(pairs) == count:
            return swap
        (ordered,) = emitter.apply(op.regions[0], *(x for pair in pairs[:count] for x in pair))
        return swap | ~ordered & (pairs[-1][1] < pairs[-1][0])

    # In a stable sort, ties are settled by the first position.
    ties = [_positions(emitter, op)] if op.attributes.get("is_stable") else []
    return _network(emitter, op, [*inputs, *ties], swaps)[:count]


def _positions(emitter: Emitter, op: Op) -> Tensor:
    def element(at: Position) -> Expr:
        return _index.scalar(emitter.builder, at[op["dimension"]]).to(I32)

    return Lazy(emitter.builder, op.shape, I32, False, element, [], 0)


def _compares_keys(region: Region) -> bool:
    """Whether the comparator computes one key from each side in the same way, and orders them."""
    last = region.results[0].made_by("compare")
    if last is None or last not in region.ops or not is_straight(region):
        return False
    if last["direction"] not in ("LT", "GT"):
        return False
    kind = last.inputs[0].dtype.kind

    def recipe(x: Value, side: int) -> object:
        if x in region.params[side::2]:
            return region.params[side::2].index(x)
        if x.op is None or x.op not in region.ops or x.op.regions:
            return x if x not in region.params else object()
        return x.op.name, x.op.attributes, x.dtype, [recipe(y, side) for y in x.op.inputs]

    ordered = kind in "iu" or (kind == "f" and last["total_order"])
    return ordered and recipe(last.inputs[0], 0) == recipe(last.inputs[1], 1)


def _by_keys(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    """Compute each key once, sort the keys with their positions, and look the elements up."""
    builder, (region,), axis = emitter.builder, op.regions, op["dimension"] % len(op.shape)
    last, varying = region.results[0].op, op.outputs[0].varying
    assert last is not None
    inputs = [emitter.reusable(x, strictly=True) for x in inputs]

    def key(at: Position) -> Expr:
        elements = (x.at(at) for x in inputs for _ in range(2))
        (x,) = emitter.apply(Region(region.params, region.ops, last.inputs[:1]), *elements)
        return total_order(x) if x.dtype.kind == "f" else x

    def swaps(pairs: Pairs) -> Expr:
        (a, b), *places = pairs
        swap = b.compare(last["direction"], a)
        if places and op.attributes.get("is_stable"):
            swap |= a.eq(b) & (places[0][1] < places[0][0])
        return swap

    dtype = np.dtype(last.inputs[0].dtype.str.replace("f", "i"))
    keys = Lazy(builder, op.shape, dtype, varying, key, inputs, region_cost(region))
    if last.inputs == region.params and dtype == inputs[0].dtype:  # integers are their own keys
        return _network(emitter, op, [keys], swaps)
    order = _network(emitter, op, [keys, _positions(emitter, op)], swaps)[1]

    def look_up(x: Tensor) -> Tensor:
        def element(at: Position) -> Expr:
            place = _index.within(order.at(at), 0, op.shape[axis] - 1)
            return x.at((*at[:axis], place, *at[axis + 1 :]))

        return Lazy(builder, op.shape, x.dtype, varying, element, [x, order], SCATTERED)

    return list(map(look_up, inputs))


def _network(
    emitter: Emitter, op: Op, sources: list[Tensor], swaps: Callable[[Pairs], Expr]
) -> list[Tensor]:
    builder, axis = emitter.builder, op["dimension"] % len(op.shape)
    length, unroll = op.shape[axis], sources[0].size <= _MOST_UNROLLED
    arrays: list[Mutable] = []
    for source in sources:
        like = Value(op.shape, source.dtype)
        like.varying = op.outputs[0].varying
        arrays.append(emitter.mutable(source, like, in_registers=unroll))

    def exchange(others: Position, i: Index, j: Index) -> None:
        first, second = ((*others[:axis], index, *others[axis:]) for index in (i, j))
        pairs = [(x.get(first), x.get(second)) for x in arrays]
        swap = swaps(pairs)
        for array, (a, b) in zip(arrays, pairs, strict=True):
            array.set(first, swap.select(b, a))
            array.set(second, swap.select(a, b))

    stages = network(length)

    def unrolled(others: Position) -> None:
        for bit, match, distance, mirror, pairs in (x for stage in stages for x in stage.passes):
            for n in range(pairs):
                i = n + (n & -bit) + match
                exchange(others, i ^ mirror, i + distance)

    def looped(others: Position) -> None:
        _for_each_pair(emitter, stages, length, functools.partial(exchange, others))

    others = op.shape[:axis] + op.shape[axis + 1 :]
    _index.for_each(builder, others, unrolled if unroll else looped, unroll=unroll)
    return list(arrays)


def _for_each_pair(
    emitter: Emitter, stages: list[Stage], length: int, body: Callable[[Index, Index], None]
) -> None:
    """Loops that read the network from tables, so that their code is the same at any length."""
    builder, passes = emitter.builder, [x for stage in stages for x in stage.passes]
    ends = itertools.pairwise([0, *itertools.accumulate(len(x.passes) for x in stages)])
    most = max((x.pairs for x in passes), default=0)
    lines = [(*own, x.pairs, ceil_div(most, x.pairs)) for own, x in zip(ends, stages, strict=True)]
    pass_table, stage_table = (emitter.memory.constant(np.array(x, I64)) for x in (passes, lines))
    mirrors = any(x.mirror for x in passes)

    def one_pass(number: Index, start: Index, stop: Index) -> None:
        bit, match, distance, mirror, pairs = (pass_table.load(number * 5 + k) for k in range(5))

        def step(index: Index) -> None:
            n = _index.scalar(builder, index)
            i = n + (n & -bit) + match
            pair = i ^ mirror if mirrors else i, i + distance
            body(*(_index.within(x, 0, length - 1) for x in pair))

        last = pairs.min(_index.scalar(builder, stop))
        _index.repeat(builder, start, _index.within(last, 0, length), step)

    def one_stage(number: Index) -> None:
        first, last, pairs, blocks = (stage_table.load(number * 4 + k) for k in range(4))

        def one_block(block: Index) -> None:
            start = _index.scalar(builder, block) * pairs
            span = _index.within(start, 0, length), _index.within(start + pairs, 0, 2 * length)
            low, high = (_index.within(x, 0, len(passes)) for x in (first, last))
            _index.repeat(builder, low, high, lambda number: one_pass(number, *span))

        _index.repeat(builder, 0, _index.within(blocks, 0, length), one_block)

    if len(stages) == 1:
        _index.repeat(builder, 0, len(passes), lambda number: one_pass(number, 0, length))
    else:
        _index.repeat(builder, 0, len(stages), one_stage)
