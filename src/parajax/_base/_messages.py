"""Wording and warnings that several modules share."""

import contextlib
import inspect
import os
import re
import warnings
from collections.abc import Sequence
from types import FrameType

import jax
from jax.extend import source_info_util

_LIBRARIES = tuple(
    os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), jax.__file__)
)
_BETWEEN = (*_LIBRARIES, contextlib.__file__)

# Makes JAX attribute operations to the user's line, not to this package's.
source_info_util.register_exclusion(_LIBRARIES[0])


class RowMixingWarning(UserWarning):
    """A function is not shown to treat its rows independently, so it cannot safely be split.

    `x - x.mean(0)` is such a function: each chunk would subtract its own mean. By default it runs
    whole, on one device. Compute the mean outside, and pass it as a shared argument.
    """


def is_library_file(path: str) -> bool:
    """Whether `path` belongs to JAX or to this package, and so is not the user's code."""
    return path.startswith(_LIBRARIES)


def _caller() -> tuple[FrameType | None, int]:
    """The user's frame, however many JAX transformations lie in between, and its depth."""
    frame, depth = inspect.currentframe(), 0
    while frame is not None and frame.f_code.co_filename.startswith(_BETWEEN):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def callers_line() -> tuple[str, int] | None:
    frame, _ = _caller()
    return None if frame is None else (frame.f_code.co_filename, frame.f_lineno)


def warn_at_caller(message: str, category: type[Warning] = UserWarning) -> None:
    warnings.warn(message, category, stacklevel=_caller()[1])


def summarize(error: Exception) -> str:
    """An error's message, without the traceback that XLA wraps around a callback's."""
    text = str(error)
    if "Traceback (most recent call last):" in text:
        text = re.split(r'\n  File ".*(?:\n    .*)*', text)[-1]
    return " ".join(text.strip().split("\n\n")[0].split()).lstrip("_") or type(error).__name__


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def format_bytes(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def as_table(cells: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join([*map(str.rjust, line[:-1], widths), line[-1]]) for line in cells)
