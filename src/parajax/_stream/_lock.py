"""File locks that end with their run, or when their process dies."""

import errno
import os
import sys
import weakref
from pathlib import Path

from .._base._messages import warn_at_caller

_TAKEN = (errno.EAGAIN, errno.EWOULDBLOCK, errno.EACCES, errno.EDEADLK)
_held: "weakref.WeakSet[Lock]" = weakref.WeakSet()


class Lock:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)
        _held.add(self)

    def acquire(self) -> bool:
        """Take the lock until `close`, or return False if someone else holds it."""
        try:
            self._set(locked=True)
        except OSError as error:
            if error.errno in _TAKEN:
                self.forget()
                return False
            warn_at_caller(
                f"the file system of {str(self._path.parent)!r} has no locks ({error}), so a "
                "second run on this checkpoint would go unnoticed."
            )
            self.forget()
        return True

    def _set(self, *, locked: bool) -> None:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(self._file.fileno(), msvcrt.LK_NBLCK if locked else msvcrt.LK_UNLCK, 1)
        else:
            import fcntl

            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB if locked else fcntl.LOCK_UN)

    def close(self) -> None:
        if not self._file.closed:
            with self._file:
                self._set(locked=False)

    def forget(self) -> None:
        self._file.close()


def _forget_all() -> None:
    """A forked child shares its parent's locks, and would keep them after the parent's death."""
    for lock in list(_held):
        lock.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)
