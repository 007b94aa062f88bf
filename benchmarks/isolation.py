"""Running a measurement in a fresh process that cannot take the machine down."""

import concurrent.futures
import math
import multiprocessing
import os
import time

import psutil

GIGABYTES = 4


class OverLimitError(Exception):
    pass


def in_new_process(func, *args, seconds=math.inf):
    """Call `func`, and end its process if that passes `seconds` or `GIGABYTES` of memory."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        child = psutil.Process(pool.submit(os.getpid).result())
        future, deadline = pool.submit(func, *args), time.monotonic() + seconds
        try:
            while concurrent.futures.wait([future], 0.1).not_done:
                memory = child.memory_info()
                # The pages of a mapped file are shared, and the system can drop them.
                if memory.rss - getattr(memory, "shared", 0) > GIGABYTES * 1e9:
                    raise OverLimitError(f"over {GIGABYTES} GB")
                if time.monotonic() > deadline:
                    raise OverLimitError(f"over {seconds} s")
        finally:
            if not future.done():
                child.kill()
        return future.result()
