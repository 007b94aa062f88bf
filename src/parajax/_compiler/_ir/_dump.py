"""Writing the compiler's stages to the folder that `PARAJAX_DUMP` names."""

import itertools
import os
from collections.abc import Callable
from pathlib import Path

_numbers = itertools.count(1)


class DumpError(ValueError):
    """The user's setting is at fault, and not the compiler."""


def is_on() -> bool:
    return bool(os.environ.get("PARAJAX_DUMP"))


def dump(name: str, text: Callable[[], str]) -> None:
    """Write a numbered file, if `PARAJAX_DUMP` is set."""
    if not (folder := os.environ.get("PARAJAX_DUMP")):
        return
    try:
        path = Path(folder).expanduser()
        path.mkdir(parents=True, exist_ok=True)
        (path / f"{os.getpid()}-{next(_numbers):04}-{name}").write_text(text(), encoding="utf-8")
    except OSError as error:
        raise DumpError(
            f"PARAJAX_DUMP={folder!r} is not a folder that can be written to ({error.strerror}). "
            "Name another folder, or unset it."
        ) from error
