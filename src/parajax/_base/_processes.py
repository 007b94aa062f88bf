"""Keeping the processes of a `jax.distributed` run in step."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from .._jaxprs import _context


def count() -> int:
    """Like `jax.process_count`, but starts no backend in a lone process."""
    return jax.process_count() if jax.distributed.is_initialized() else 1


def is_first() -> bool:
    return count() == 1 or jax.process_index() == 0


def gather(value: Any) -> Any:
    """Stack a NumPy value from each process. Every process must call this."""
    if count() == 1:
        return np.asarray(value)[None]
    from jax.experimental import multihost_utils

    value = np.asarray(value)
    with _context.detached():  # as bytes, which JAX does not narrow to 32 bits
        gathered = multihost_utils.process_allgather(np.frombuffer(value.tobytes(), np.uint8))
    return np.ascontiguousarray(gathered).view(value.dtype).reshape(-1, *value.shape)


def whole(array: jax.Array) -> Any:
    """All of an array whose shards lie in several processes, in NumPy."""
    if array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(array, tiled=True)


@contextlib.contextmanager
def fail_together() -> Iterator[None]:
    """If the body raises in one process, raise in all, so that none waits for it for good."""
    try:
        yield
    except Exception:
        gather(True)
        raise
    failed = np.flatnonzero(gather(False))
    if failed.size:
        raise RuntimeError(f"the call failed in process {failed[0]}; its output has the cause.")


def check_same(value: Any, what: str) -> None:
    values = gather(value)
    if (values != values[0]).any():
        raise ValueError(
            f"the processes disagree on {what}: {values.tolist()}. Every process must make the "
            "same call, with the same arguments."
        )
