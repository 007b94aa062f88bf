"""Keeping the threads busy with blocks, and handing the blocks back in row order."""

import bisect
import concurrent.futures
import functools
import queue
import time
from collections.abc import Callable, Generator

import jax

from .._base._threads import Pool
from .._core._job import row_bytes
from ._block import Block
from ._evaluator import Evaluator
from ._format import Span
from ._pacing import Pacer, gaps
from ._peers import Peers
from ._store import Contents, Folder, Store
from ._worker import Worker

_BLOCKS_PER_THREAD = 2  # in flight: one computing, one ready to start
_MOST_BLOCK_BYTES = 1 << 26
_POLL_SECONDS = 0.2


class Scheduler:
    """One pass over a run. It starts blocks only while the caller is waiting for one."""

    def __init__(
        self,
        evaluator: Evaluator,
        store: Store,
        contents: Contents,
        block_size: int | None,
        skip: bool,
    ) -> None:
        self._evaluator, self._store = evaluator, store
        self._worker = Worker(evaluator, skip=skip, any_row_worked=contents.any_row_worked)
        self._free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for thread in range(evaluator.threads):
            self._free.put(thread)
        kept = [output.row for output in evaluator.outputs if not output.is_reduced]
        most = _MOST_BLOCK_BYTES // row_bytes(kept)
        self._pacer = Pacer(block_size, evaluator.chunk, most, evaluator.threads)
        self._finished = dict(contents.finished)  # from each start to its stop
        self._running: dict[concurrent.futures.Future[float], Span] = {}
        self._unread: set[int] = set()  # the starts of the blocks computed ahead of the caller
        self._errors: dict[int, BaseException] = {}

        self._peers, mine = None, [(0, evaluator.rows)]
        if isinstance(store, Folder) and jax.process_count() > 1:
            self._peers = Peers(store, evaluator.rows, block_size or evaluator.chunk)
            mine = self._peers.stripes(jax.process_index())
        self._pacer.add(gaps(mine, contents.finished))
        # Rows that an earlier run skipped get another try, in every process that needs them.
        self._retry = set() if skip else set(contents.with_failures)
        for start, _ in self._retry:
            del self._finished[start]
        self._pacer.add(self._retry, uncut=True)

    @property
    def finished_rows(self) -> int:
        return sum(stop - start for start, stop in self._finished.items())

    def blocks(self, advance: Callable[[int], object]) -> Generator[Block, None, None]:
        """Yield all blocks in row order. `advance` hears of rows as soon as they are finished."""
        pool = Pool(self._evaluator.threads, "parajax")
        try:
            row = 0
            while row < self._evaluator.rows:
                if row in self._errors:
                    raise self._errors[row]
                ready = row in self._finished
                self._start_blocks(pool, waiting=not ready)
                self._wait(advance, 0 if ready else _POLL_SECONDS)
                if ready:
                    if (block := self._load(row, advance)) is not None:
                        row = block.stop
                        yield block
                elif self._peers is not None:
                    self._hear_from_peers(self._peers, row, advance)
        finally:
            pool.close()  # the blocks being computed finish, and are kept
            self._running = {f: span for f, span in self._running.items() if not f.cancelled()}
            self._wait(advance, 0)

    def _start_blocks(self, pool: Pool, waiting: bool) -> None:
        limit = _BLOCKS_PER_THREAD * self._evaluator.threads
        if not waiting:
            limit -= len(self._unread)
        while self._pacer and len(self._running) < limit:
            # After an error, only the rows before it are still of use.
            if self._errors and self._pacer.next_row() > min(self._errors):
                return
            span = self._pacer.take()
            self._running[pool.submit(functools.partial(self._compute, *span))] = span

    def _compute(self, start: int, stop: int) -> float:
        thread = self._free.get()
        try:
            began = time.monotonic()
            self._store.save(self._worker.compute(thread, start, stop))
            return time.monotonic() - began
        finally:
            self._free.put(thread)

    def _wait(self, advance: Callable[[int], object], seconds: float) -> None:
        if not self._running:
            time.sleep(seconds)
            return
        done, _ = concurrent.futures.wait(self._running, seconds, "FIRST_COMPLETED")
        for future in done:
            start, stop = self._running.pop(future)
            if (error := future.exception()) is not None:
                self._errors[start] = error
                continue
            self._pacer.record(stop - start, future.result())
            self._finished[start] = stop
            self._unread.add(start)
            advance(stop - start)

    def _load(self, start: int, advance: Callable[[int], object]) -> Block | None:
        self._unread.discard(start)
        block = self._store.load(start, self._finished[start])
        if block is None:  # it has been damaged or removed during this run
            stop = self._finished.pop(start)
            self._pacer.add([(start, stop)], uncut=True)
            advance(start - stop)
        return block

    def _hear_from_peers(self, peers: Peers, row: int, advance: Callable[[int], object]) -> None:
        owner = peers.owner(row)
        if peers.is_mine(row) or row in self._finished:
            return
        # The lock comes first: once it is free, the listing has all that its owner ever wrote.
        left = peers.take_over(owner)
        spans = sorted({*self._finished.items(), *self._retry})
        for start, stop in peers.stored():
            # Where nodes do not see each other's locks, two may have computed the same rows.
            place = bisect.bisect(spans, (start, stop))
            new = all(b <= start or stop <= a for a, b in spans[max(place - 1, 0) : place + 1])
            if new and (not peers.is_mine(start) or (left and peers.owner(start) == owner)):
                self._finished[start] = stop
                spans.insert(place, (start, stop))
                advance(stop - start)
        if left:
            self._pacer.add(gaps(peers.stripes(owner), spans))
