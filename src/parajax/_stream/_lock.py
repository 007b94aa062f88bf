"""File locks that the operating system releases when their process dies."""

import errno
import os
import sys
from pathlib import Path
from typing import BinaryIO

from .._base._messages import warn_at_caller

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def try_lock(path: Path) -> BinaryIO | None:
    """Lock `path` until the returned file is closed, or return None if someone else holds it."""
    file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b")
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            file.close()
            return None
        warn_at_caller(
            f"the file system of {str(path.parent)!r} has no locks, so a second run on this "
            "checkpoint would go unnoticed."
        )
    return file
