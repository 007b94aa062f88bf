"""Keeping the processes of a `jax.distributed` run in step."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import ArrayLike

from ._arrays import HostArray
from ._compat import jax_jit, without_trace_or_mesh


def count() -> int:
    """Like `jax.process_count`, but starts no backend in a lone process."""
    return jax.process_count() if jax.distributed.is_initialized() else 1


def is_first() -> bool:
    return count() == 1 or jax.process_index() == 0


def gather(value: ArrayLike) -> HostArray:
    """Stack a NumPy value from each process. Every process must call this."""
    value = np.asarray(value)
    if count() == 1:
        return value[None]
    # One device speaks for each process, however many it has. JAX does not narrow bytes to 32 bits.
    speakers = {device.process_index: device for device in reversed(jax.devices())}
    mesh = Mesh(np.array([speakers[i] for i in sorted(speakers)]), ("processes",))
    own = np.frombuffer(value.tobytes(), np.uint8)[None]
    with without_trace_or_mesh():
        sharding = NamedSharding(mesh, PartitionSpec("processes"))
        gathered = to_host(
            jax.make_array_from_callback((mesh.size, own.size), sharding, lambda _: own)
        )
    return np.ascontiguousarray(gathered).view(value.dtype).reshape(-1, *value.shape)


def to_host(array: jax.Array) -> HostArray:
    """All of an array whose shards lie in several processes, in NumPy."""
    if not array.is_fully_addressable and not array.is_fully_replicated:
        assert isinstance(array.sharding, NamedSharding)
        with without_trace_or_mesh():
            array = jax_jit(
                _same, out_shardings=NamedSharding(array.sharding.mesh, PartitionSpec())
            )(array)
    return np.asarray(array)


def _same(array: jax.Array) -> jax.Array:
    return array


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


def check_same(value: ArrayLike, what: str) -> None:
    values = gather(value)
    if (values != values[0]).any():
        raise ValueError(
            f"the processes disagree on {what}: {values.tolist()}. Every process must make the "
            "same call, with the same arguments."
        )
