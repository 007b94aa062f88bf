"""Writing files so that a kill or a full disk never leaves half of one."""

import contextlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

UNFINISHED_SUFFIX = ".parajax-tmp"


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    unfinished = path.with_name(uuid.uuid4().hex + UNFINISHED_SUFFIX)
    try:
        with unfinished.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
        _sync_folder(path.parent)
    finally:
        unfinished.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    """Make a new name outlast a power cut. Windows and some file systems cannot."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            getattr(os, "fdatasync", os.fsync)(descriptor)
        finally:
            os.close(descriptor)
