"""Making Python's garbage collector run less often."""

import contextlib
import gc
from collections.abc import Iterator

_ALLOCATIONS = 200_000  # between two collections, which holds back some 30 MB of garbage


@contextlib.contextmanager
def seldom_collecting() -> Iterator[None]:
    """For tracing and compiling, whose many objects collections would visit again and again.

    The setting is the process's, so of several threads the first one makes it and takes it back.
    """
    if is_mine := 0 < (first := gc.get_threshold()[0]) < _ALLOCATIONS:
        gc.set_threshold(_ALLOCATIONS)
    try:
        yield
    finally:
        if is_mine and gc.get_threshold()[0] == _ALLOCATIONS:
            gc.set_threshold(first)
