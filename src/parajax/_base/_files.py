"""Writing files so that a kill or a full disk never leaves half of one."""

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
    finally:
        unfinished.unlink(missing_ok=True)
