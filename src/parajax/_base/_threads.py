"""Python threads that do not keep a script from ending, and still start while it ends."""

import concurrent.futures
import contextlib
import functools
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.1  # a signal need not end a wait
_GRACE_SECONDS = 0.5


class Pool:
    """Like `ThreadPoolExecutor`, which joins its threads at exit and refuses work from then on."""

    def __init__(self, size: int, name: str) -> None:
        self._size, self._name = size, name
        self.forget()

    def forget(self) -> None:
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._tasks, self._idle = queue.SimpleQueue(), threading.Semaphore(0)
        self._threads: list[threading.Thread] = []

    def submit(self, work: Callable[[], T]) -> Future[T]:
        self._tasks.put((future := Future[T](), work))
        if not self._idle.acquire(blocking=False) and len(self._threads) < self._size:
            thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
            try:
                thread.start()
                self._threads.append(thread)
            except RuntimeError:  # some versions of Python start none once the script has ended
                self._run_next(is_worker=False)
        return future

    def close(self) -> None:
        """Cancel what has not begun, and wait for the rest."""
        with contextlib.suppress(queue.Empty):
            while task := self._tasks.get_nowait():
                task[0].cancel()
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        while self._run_next(is_worker=True):
            pass

    def _run_next(self, *, is_worker: bool) -> bool:
        if (task := self._tasks.get()) is None:
            return False
        future, work = task
        finish: Callable[[Any], None]
        try:
            finish, outcome = future.set_result, work()
        except BaseException as error:
            finish, outcome = future.set_exception, error
        if is_worker:  # before the result is known, so that its next task finds this thread
            self._idle.release()
        finish(outcome)
        return True


_shared = Pool(4096, "rows")  # they start only when all others are busy
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.forget)


def at_once(work: Callable[[int], object], count: int) -> None:
    """`work(i)` for each `i` below `count`. The calling thread takes part."""
    futures = [_shared.submit(functools.partial(work, i)) for i in range(1, count)]
    work(0)
    for future in futures:
        future.result()


def interruptibly(
    work: Callable[[], T],
    cancel: Callable[[], object] = lambda: None,
    meanwhile: Callable[[], object] = lambda: None,
) -> T:
    """The result of `work`, for which the main thread waits in a way that lets it handle signals.

    If a handler raises, `cancel` is called, and the work is left to end by itself. The calling
    thread does `meanwhile` too.
    """
    if threading.current_thread() is not threading.main_thread():
        meanwhile()
        return work()
    future = None
    try:
        future = _shared.submit(work)
        meanwhile()
        while not _ends(future, _POLL_SECONDS):
            pass
    except BaseException:
        cancel()
        if future is not None:  # a thread that returns to Python while that ends may abort it
            _ends(future, _GRACE_SECONDS)
        raise
    return future.result()


def _ends(future: Future[Any], seconds: float) -> bool:
    """Unlike `future.exception`, it cannot take a handler's `TimeoutError` for its own."""
    return bool(concurrent.futures.wait([future], seconds).done)
