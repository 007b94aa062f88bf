"""Entries in the folder of JAX's compilation cache, if the user has turned that on.

They are named as JAX names its own, so that either side makes room by dropping the least recently
used of both. This is no stored format: an entry of any other build is never found.
"""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import time
from collections.abc import Iterator
from pathlib import Path

import jax

from ..._base import _signals
from ..._base._files import UNFINISHED_SUFFIX, patiently
from ..._base._messages import warn_at_caller

_ENTRY, _USED = "-cache", "-atime"
_CHECKSUM_BYTES = 32
_LOCK_SECONDS = 10

_warned: set[Path] = set()


def folder() -> Path | None:
    """A folder on another machine, such as `gs://...`, is left to JAX."""
    name, enabled = jax.config.jax_compilation_cache_dir, jax.config.jax_enable_compilation_cache
    if not name or not enabled or "://" in str(name) or _limit() == 0:
        return None
    return Path(name)


def _limit() -> int:
    """The most bytes that the folder may hold, or -1."""
    return int(jax.config.jax_compilation_cache_max_size)


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def load(key: str) -> bytes | None:
    if (place := folder()) is None:
        return None
    try:
        entry = (place / f"parajax-{key}{_ENTRY}").read_bytes()
    except OSError as error:
        _signals.raise_if_from_handler(error)
        return None
    if entry[:_CHECKSUM_BYTES] != _checksum(key, content := entry[_CHECKSUM_BYTES:]):
        return None
    if _limit() > 0:
        with contextlib.suppress(OSError):  # a folder that is only read still serves
            _mark_used(place / f"parajax-{key}{_ENTRY}")
    return content


def save(key: str, content: bytes) -> None:
    entry = _checksum(key, content) + content
    if (place := folder()) is None or 0 < _limit() < len(entry):
        return
    path = place / f"parajax-{key}{_ENTRY}"
    try:
        place.mkdir(parents=True, exist_ok=True)
        _remove_unfinished(place)
        with _room(path, len(entry)):
            _mark_used(path)  # first, since JAX fails on an entry that has no mark
            _write(path, entry)
    except OSError as error:
        _signals.raise_if_from_handler(error)
        with contextlib.suppress(OSError):
            path.unlink(missing_ok=True)
            _mark_of(path).unlink()
        if place not in _warned:
            _warned.add(place)
            warn_at_caller(
                f"parajax cannot keep its machine code in {place} ({error.strerror or error}), so "
                "the next process will compile it again. Make room there, or set "
                "jax_compilation_cache_dir to a folder that can be written to."
            )


def _write(path: Path, entry: bytes) -> None:
    """Write an entry in place, with no wait for the disk: half of one fails its checksum."""
    patiently(lambda: path.unlink(missing_ok=True))
    with contextlib.suppress(FileExistsError), path.open("xb") as file:  # another process's will do
        file.write(entry)


@functools.cache
def _remove_unfinished(place: Path) -> None:
    """Remove the temporary files that a killed process of release 0.2.0 has left."""
    for path in place.glob(f"*{UNFINISHED_SUFFIX}"):
        with contextlib.suppress(OSError):
            path.unlink()


def _mark_of(path: Path) -> Path:
    return path.with_name(path.name.removesuffix(_ENTRY) + _USED)


def _mark_used(path: Path) -> None:
    _mark_of(path).write_bytes(time.time_ns().to_bytes(8, "little"))


@contextlib.contextmanager
def _room(path: Path, size: int) -> Iterator[None]:
    """Drop old entries until one of `size` bytes fits at `path`."""
    if _limit() < 0:
        yield
        return
    with _lock(path.parent):
        entries = sorted(_entries(path), reverse=True)
        total = size + sum(length for _, length, _ in entries)
        while total > _limit():
            _, length, oldest = entries.pop()
            oldest.unlink(missing_ok=True)
            _mark_of(oldest).unlink(missing_ok=True)
            total -= length
        yield


def _entries(new: Path) -> Iterator[tuple[int, int, Path]]:
    """Each other one, after the time of its last use and its size."""
    for path in new.parent.glob(f"*{_ENTRY}"):
        with contextlib.suppress(FileNotFoundError):  # another process has dropped it
            status, mark = path.stat(), _mark_of(path)
            used = int.from_bytes(mark.read_bytes(), "little") if mark.exists() else 0
            if path != new and path.is_file():
                yield used or status.st_mtime_ns, status.st_size, path


def _lock(place: Path) -> contextlib.AbstractContextManager[object]:
    """JAX's own lock. Without `filelock`, JAX keeps no cache of limited size, and needs none."""
    if importlib.util.find_spec("filelock") is None:
        return contextlib.nullcontext()
    lock: contextlib.AbstractContextManager[object] = importlib.import_module("filelock").FileLock(
        place / ".lockfile", timeout=_LOCK_SECONDS
    )
    return lock
