"""Naming what the engine lacks in the user's words, with their line."""

import linecache
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..._base._messages import is_library_file
from .._ir._graph import UnsupportedError

_MOST_LISTED = 8
# For JAX's primitives whose names the user has not written.
_WORDS = {
    "geqp3": "`qr` with pivoting",
    "tridiagonal_solve": "`tridiagonal_solve` with `perturb_singular`",
    "pure_callback": "a Python callback (`pure_callback`)",
    "io_callback": "a Python callback (`io_callback`)",
    "debug_callback": "a Python callback (`debug.callback`)",
    "debug_print": "a Python callback (`debug.print`)",
}
MAP_WITH_OPTIONS = "parajax.map_with_options"  # the target of a call that stands for one
_TYPES = {"f": "float", "i": "int", "ui": "uint"}


class Refusal(NamedTuple):
    what: str
    place: str = ""


def refuse(refusals: Iterable[Refusal]) -> None:
    """Raise one error for all of them, if there are any."""
    if not (texts := [what + place for what, place in dict.fromkeys(refusals)]):
        return
    if len(texts) > _MOST_LISTED:
        texts[_MOST_LISTED:] = [f"{len(texts) - _MOST_LISTED} more"]
    raise UnsupportedError("; nor ".join(texts))


def primitive(location: str) -> str:
    """The name of the primitive that an operation comes from, which JAX puts in its location."""
    found = re.match(r'loc\("([^"]*)"', location)
    return found[1].rpartition("/")[2].rstrip(":") if found else ""


def of_operation(name: str, target: str | None, location: str, *, is_complex: bool) -> str:
    if target == MAP_WITH_OPTIONS:
        return 'a map that has `max_memory`, a `chunk_size` or `engine="xla"` into a whole program'
    source = primitive(location) or target or name
    if source == "ffi_call":
        return f"the foreign function `{target}`"
    return _WORDS.get(source, f"`{source}`") + " on complex numbers" * is_complex


def of_type(element: str) -> str:
    """The refusal of a dtype. `element` is MLIR's name, such as `f8E4M3FN` or `ui4`."""
    found = re.fullmatch(r"(f|i|ui)(\d+)(\w*)", element)
    if found is None:
        return "ordered side effects" if "token" in element else f"values of type {element}"
    variant = f"_{found[3].lower()}" if found[3] else ""
    return f"values of type {_TYPES[found[1]]}{found[2]}{variant}"


def place(locations: Sequence[str]) -> str:
    """The user's line, from those of the calls around an operation and then its own.

    A library's inner function has the line of its first caller ever, so the outermost counts.
    """
    for location in locations:
        found = re.search(r'"([^"]+)":(\d+):\d+', location)
        if found and not is_library_file(found[1]):
            text = linecache.getline(found[1], int(found[2])).strip()
            return f" at {found[1]}:{found[2]}" + (f" ({text})" if text else "")
    return ""
