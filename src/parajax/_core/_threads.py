"""Threads that stand for CPU devices, where a call needs no `shard_map`."""

import concurrent.futures
import functools
import os
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_MOST_THREADS = 4096  # they start only when all others are busy


@functools.cache
def _pool() -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(_MOST_THREADS, "rows")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def at_once(work: Callable[[int], T], count: int) -> list[T]:
    """`work(i)` for each `i` below `count`. The calling thread takes part."""
    futures = [_pool().submit(work, i) for i in range(1, count)]
    try:
        first = work(0)
    except Exception:
        concurrent.futures.wait(futures)
        raise
    return [first, *(work(i) if x.cancel() else x.result() for i, x in enumerate(futures, 1))]
