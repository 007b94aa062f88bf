"""Batcher's sorting networks, whose exchanges depend on the length alone, and so suit all lanes."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..._base._arrays import ceil_div
from .._codegen import _index
from .._codegen._index import Index
from .._codegen._memory import Memory
from .._ir._graph import I64

_LONGEST_IN_CACHE = 1 << 15  # elements
_BLOCK = 1 << 11


class Pass(NamedTuple):
    """One pass of a sorting network.

    It compares `i ^ mirror` with `i + distance`, for the first `pairs` of `i & bit == match`.
    """

    bit: int
    match: int
    distance: int
    mirror: int
    pairs: int

    @classmethod
    def of(cls, length: int, bit: int, match: int, distance: int, mirror: int = 0) -> "Pass":
        groups, rest = divmod(length - distance, 2 * bit)
        return cls(bit, match, distance, mirror, groups * bit + min(max(rest - match, 0), bit))


class Stage(NamedTuple):
    """Passes that may all be made on one block of so many `pairs`, and then on the next."""

    passes: list[Pass]
    pairs: int


def network(length: int) -> list[Stage]:
    """The sorting network for a length.

    Merge exchange has the fewest comparisons, but each of its passes goes over all elements.
    """
    if length <= _LONGEST_IN_CACHE:
        return [Stage(list(_merge_exchange(length)), max(length, 1))]
    runs = itertools.groupby(_bitonic(length), lambda x: x.bit < _BLOCK)
    return [Stage(list(run), _BLOCK // 2 if is_local else length) for is_local, run in runs]


def _halvings(top: int) -> list[int]:
    return [top >> n for n in range(top.bit_length())]


def _merge_exchange(length: int) -> Iterator[Pass]:
    bits = _halvings(1 << (length - 1).bit_length() >> 1)
    for bit in bits:
        yield Pass.of(length, bit, 0, bit)
        yield from (Pass.of(length, bit, bit, x - bit) for x in bits if x > bit)


def _bitonic(length: int) -> Iterator[Pass]:
    """Each merge begins with one half mirrored, so that all comparisons go the same way."""
    for half in reversed(_halvings(1 << (length - 1).bit_length() >> 1)):
        yield Pass.of(length, half, 0, half, half - 1)
        yield from (Pass.of(length, bit, 0, bit) for bit in _halvings(half >> 1))


def for_each_pair(
    memory: Memory, length: int, body: Callable[[Index, Index], None], *, unroll: bool
) -> None:
    """Run `body` for each exchange. Loops read those from tables, so their code has one size."""
    stages = network(length)
    builder, passes = memory.builder, [x for stage in stages for x in stage.passes]
    if unroll or not passes:
        for bit, match, distance, mirror, pairs in passes:
            for i in (n + (n & -bit) + match for n in range(pairs)):
                body(i ^ mirror, i + distance)
        return
    ends = itertools.pairwise([0, *itertools.accumulate(len(x.passes) for x in stages)])
    most = max((x.pairs for x in passes), default=0)
    lines = [(*own, x.pairs, ceil_div(most, x.pairs)) for own, x in zip(ends, stages, strict=True)]
    pass_table, stage_table = (memory.constant(np.array(x, I64)) for x in (passes, lines))
    # The mean length of each of the three loops.
    blocks = sum(x[3] for x in lines)
    runs = sum(x[3] * (x[1] - x[0]) for x in lines)
    means = blocks / len(lines), runs / blocks, sum(x.pairs for x in passes) / runs
    mirrors = any(x.mirror for x in passes)

    def one_pass(number: Index, start: Index, stop: Index) -> None:
        bit, match, distance, mirror, pairs = (pass_table.load(number * 5 + k) for k in range(5))

        def step(index: Index) -> None:
            n = _index.scalar(builder, index)
            i = n + (n & -bit) + match
            pair = i ^ mirror if mirrors else i, i + distance
            body(*(_index.within(x, 0, length - 1) for x in pair))

        last = pairs.min(_index.scalar(builder, stop))
        _index.repeat(builder, start, _index.within(last, 0, length), step, expected=means[2])

    def one_stage(number: Index) -> None:
        first, last, pairs, blocks = (stage_table.load(number * 4 + k) for k in range(4))

        def one_block(block: Index) -> None:
            start = _index.scalar(builder, block) * pairs
            span = _index.within(start, 0, length), _index.within(start + pairs, 0, 2 * length)
            low, high = (_index.within(x, 0, len(passes)) for x in (first, last))
            _index.repeat(
                builder, low, high, lambda number: one_pass(number, *span), expected=means[1]
            )

        _index.repeat(builder, 0, _index.within(blocks, 0, length), one_block, expected=means[0])

    if len(stages) == 1:
        _index.repeat(builder, 0, len(passes), lambda number: one_pass(number, 0, length))
    else:
        _index.repeat(builder, 0, len(stages), one_stage)
