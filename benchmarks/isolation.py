"""Running a measurement in a fresh process that cannot take the machine down."""

import concurrent.futures
import multiprocessing
import os

import psutil

GIGABYTES = 4


class OverLimitError(Exception):
    pass


def in_new_process(func, *args):
    """Call `func`, and end its process if that passes `GIGABYTES` of memory."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        child = psutil.Process(pool.submit(os.getpid).result())
        future = pool.submit(func, *args)
        try:
            while concurrent.futures.wait([future], 0.1).not_done:
                memory = child.memory_info()
                # The pages of a mapped file are shared, and the system can drop them.
                if memory.rss - getattr(memory, "shared", 0) > GIGABYTES * 1e9:
                    raise OverLimitError(f"over {GIGABYTES} GB")
        finally:
            if not future.done():
                child.kill()
        return future.result()


def on_one_core(func, *args):
    """Call `func` in a process that is pinned from its start, so that all of its threads are."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(allowed)})
    try:
        return in_new_process(func, *args)
    finally:
        os.sched_setaffinity(0, allowed)
