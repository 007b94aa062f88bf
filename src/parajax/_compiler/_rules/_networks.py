"""Batcher's sorting networks, as passes of comparisons that depend on the length alone."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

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
