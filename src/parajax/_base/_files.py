"""Writing files so that a kill or a full disk never leaves half of one."""

import contextlib
import os
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, TypeVar

from . import _signals

T = TypeVar("T")

UNFINISHED_SUFFIX = ".parajax-tmp"
_ATTEMPTS = 10  # which take two seconds in all


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    unfinished = path.with_name(uuid.uuid4().hex + UNFINISHED_SUFFIX)
    try:
        with unfinished.open("wb") as file:
            write(file)
            file.flush()
            _sync(file.fileno())
        patiently(lambda: unfinished.replace(path))
        _sync_folder(path.parent)
    finally:
        unfinished.unlink(missing_ok=True)


def patiently(action: Callable[[], T]) -> T:
    """Windows refuses to replace a file while it is read, and to read it while it is replaced."""
    for attempt in range(_ATTEMPTS if sys.platform == "win32" else 0):
        with contextlib.suppress(PermissionError):
            return action()
        time.sleep(0.002 * 2**attempt)
    return action()


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # where `fsync` leaves the data in the drive's own cache
        import fcntl

        with contextlib.suppress(OSError):  # some file systems cannot do more
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def _sync_folder(folder: Path) -> None:
    """Make a new name outlast a power cut. Windows and some file systems cannot."""
    with _signals.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            getattr(os, "fdatasync", os.fsync)(descriptor)
        finally:
            os.close(descriptor)
