"""Cutting the missing rows into blocks of a good size."""

import collections
import time
from collections.abc import Iterable, Iterator, Sequence

from ._format import Span

# Blocks start short, for quick progress, and grow with the run, for few files.
_SHORTEST_SECONDS = 0.25
_LONGEST_SECONDS = 3.0
_MOST_GROWTH = 4


class Pacer:
    """Hands out blocks in row order. Automatic sizes follow the time that blocks have taken."""

    def __init__(self, block_size: int | None, chunk: int, most: int, threads: int) -> None:
        self._fixed, self._chunk, self._most, self._threads = block_size, chunk, most, threads
        self._size = chunk
        self._started = time.monotonic()
        self._pending: collections.deque[tuple[Span, bool]] = collections.deque()
        self._rows_left = 0

    def __bool__(self) -> bool:
        return bool(self._pending)

    def add(self, spans: Iterable[Span], *, uncut: bool = False) -> None:
        """Add rows to compute. An `uncut` span replaces a stored block."""
        merged = sorted([*self._pending, *((span, uncut) for span in spans)])
        self._pending = collections.deque(merged)
        self._rows_left = sum(stop - start for (start, stop), _ in merged)

    def next_row(self) -> int:
        return self._pending[0][0][0]

    def take(self) -> Span:
        (start, stop), uncut = self._pending.popleft()
        end = stop if uncut else min(stop, start + (self._fixed or self._automatic_size()))
        if end < stop:
            self._pending.appendleft(((end, stop), False))
        self._rows_left -= end - start
        return start, end

    def _automatic_size(self) -> int:
        # Near the end, blocks shrink so that the threads finish together.
        size = min(self._size, self._most, self._rows_left // (2 * self._threads))
        return max(size // self._chunk, 1) * self._chunk

    def record(self, rows: int, seconds: float) -> None:
        elapsed = time.monotonic() - self._started
        target = min(max(elapsed / 30, _SHORTEST_SECONDS), _LONGEST_SECONDS)
        self._size = int(
            min(rows * target / max(seconds, 1e-6), _MOST_GROWTH * max(rows, self._size))
        )


def gaps(wanted: Iterable[Span], finished: Sequence[Span]) -> Iterator[Span]:
    """The parts of `wanted` outside `finished`, which is in order and has no overlap."""
    for start, stop in wanted:
        for first, last in finished:
            if first < stop and start < last:
                if start < first:
                    yield start, first
                start = last
        if start < stop:
            yield start, stop
