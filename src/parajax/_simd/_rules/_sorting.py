"""Sorting by Batcher's network, whose comparisons are the same for all lanes."""

from collections.abc import Callable, Iterator

import numpy as np

from .._emitter import Emitter, Mutable
from .._graph import I32, Op, Region, Value, is_straight
from .._lanes import _index
from .._lanes._arrays import Lazy, Tensor
from .._lanes._index import Index, Position
from .._lanes._scalar import Scalar
from .._passes._cost import SCATTERED, region_cost
from ._elementwise import total_order

Pairs = list[tuple[Scalar, Scalar]]  # of each array, the two elements that may change places

_MOST_UNROLLED = 6  # elements


def _passes(length: int) -> Iterator[tuple[int, int, int, int]]:
    """Each pass compares `i` and `i + distance` for the first `count` of `i & bit == match`."""
    top = 1 << (length - 1).bit_length() >> 1
    for bit in (top >> n for n in range(top.bit_length())):
        distances = [(top >> n) - bit for n in range((top // bit).bit_length() - 1)]
        for match, distance in [(0, bit), *((bit, distance) for distance in distances)]:
            pairs, rest = divmod(length - distance, 2 * bit)
            yield bit, match, distance, pairs * bit + min(max(rest - match, 0), bit)


def sort(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    if inputs[0].size > _MOST_UNROLLED and _compares_keys(op.regions[0]):
        return _by_keys(emitter, op, inputs)
    count = len(inputs)

    def swaps(pairs: Pairs) -> Scalar:
        (swap,) = emitter.apply(op.regions[0], *(x for a, b in pairs[:count] for x in (b, a)))
        if len(pairs) == count:
            return swap
        (ordered,) = emitter.apply(op.regions[0], *(x for pair in pairs[:count] for x in pair))
        return swap | ~ordered & (pairs[-1][1] < pairs[-1][0])

    # In a stable sort, ties are settled by the first position.
    ties = [_positions(emitter, op)] if op.attributes.get("is_stable") else []
    return _network(emitter, op, [*inputs, *ties], swaps)[:count]


def _positions(emitter: Emitter, op: Op) -> Tensor:
    def element(at: Position) -> Scalar:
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

    def key(at: Position) -> Scalar:
        elements = (x.at(at) for x in inputs for _ in range(2))
        (x,) = emitter.apply(Region(region.params, region.ops, last.inputs[:1]), *elements)
        return total_order(x) if x.dtype.kind == "f" else x

    def swaps(pairs: Pairs) -> Scalar:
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
        def element(at: Position) -> Scalar:
            place = _index.within(order.at(at), 0, op.shape[axis] - 1)
            return x.at((*at[:axis], place, *at[axis + 1 :]))

        return Lazy(builder, op.shape, x.dtype, varying, element, [x, order], SCATTERED)

    return list(map(look_up, inputs))


def _network(
    emitter: Emitter, op: Op, sources: list[Tensor], swaps: Callable[[Pairs], Scalar]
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

    passes = list(_passes(length))

    def unrolled(others: Position) -> None:
        for bit, match, distance, count in passes:
            for n in range(count):
                i = n + (n & -bit) + match
                exchange(others, i, i + distance)

    def looped(others: Position) -> None:
        def one_pass(number: Index) -> None:
            bit, match, distance, count = (table.load(number * 4 + k) for k in range(4))

            def step(index: Index) -> None:
                n = _index.scalar(builder, index)
                i = n + (n & -bit) + match
                exchange(others, *(_index.within(x, 0, length - 1) for x in (i, i + distance)))

            _index.repeat(builder, 0, _index.within(count, 0, length), step)

        table = emitter.memory.constant(np.array(passes, np.int64))
        _index.repeat(builder, 0, len(passes), one_pass)

    others = op.shape[:axis] + op.shape[axis + 1 :]
    _index.for_each(builder, others, unrolled if unroll else looped, unroll=unroll)
    return list(arrays)
