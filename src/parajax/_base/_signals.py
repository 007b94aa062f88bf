"""Telling what a signal handler has raised from the errors of the code that it interrupted.

A time-out raises an ordinary exception at any line. Code that recovers from all errors would take
it for one of its own, and go on.
"""

import contextlib
import inspect
import itertools
import traceback
from collections.abc import Iterator
from types import FrameType


def raise_if_from_handler(error: BaseException) -> None:
    if any(_is_handler(frame) for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error


@contextlib.contextmanager
def suppress(*kinds: type[Exception]) -> Iterator[None]:
    """`contextlib.suppress`, except for what a signal handler raises."""
    try:
        yield
    except kinds as error:
        raise_if_from_handler(error)


def _is_handler(frame: FrameType) -> bool:
    """Whether it was called with a signal's number and a frame. It need not still be installed."""
    names, rest, _, values = inspect.getargvalues(frame)
    more = values.get(rest or "")
    given = [*map(values.get, names), *(more if isinstance(more, tuple) else ())]
    pairs = itertools.pairwise(map(type, given))
    return any(issubclass(first, int) and second is FrameType for first, second in pairs)
