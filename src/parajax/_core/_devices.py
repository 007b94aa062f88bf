"""Choosing the devices for a call, from its options, its inputs and the ambient mesh."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from .._base._cpu import usable_cores
from .._base._messages import warn_at_caller
from ._job import Job
from ._shard import Site

_AXIS = "parajax_rows"


def count_devices(max_devices: int | None, *, local: bool = False) -> int:
    """The devices that a call may use. Refuses too many, and warns if there is only one."""
    available = jax.local_device_count() if local else jax.device_count()
    if max_devices is not None and max_devices > available:
        raise ValueError(
            f"max_devices={max_devices}, but JAX has only {available} device(s). Lower it, or on "
            f"a CPU call parajax.use_cpu_devices({max_devices}) before the first JAX computation."
        )
    if available == 1 and max_devices != 1 and jax.device_count() == 1:
        warn_at_caller(_one_device_message(jax.default_backend()))
    return max_devices or available


@functools.cache
def _one_device_message(platform: str) -> str:
    message = "JAX has only one device, so this call does not run in parallel."
    if platform == "cpu" and (cores := usable_cores()) > 1:
        message += (
            f" To use all {cores} cores, call parajax.use_cpu_devices() or "
            f'jax.config.update("jax_num_cpu_devices", {cores}) before the first JAX computation.'
        )
    return message + " Pass max_devices=1 to silence this warning."


@functools.lru_cache(maxsize=64)
def mesh_of(devices: tuple[Any, ...]) -> Mesh:
    return Mesh(np.array(devices), (_AXIS,), axis_types=(AxisType.Auto,))


class Placement(NamedTuple):
    """Where a top-level call runs, and where its results belong."""

    site: Site
    home: Any = None  # the device that an input is committed to
    rows_sharding: Any = None  # of an input that is already spread evenly over the devices


def place_top_level(job: Job, operands: Sequence[Any]) -> Placement:
    home = None
    for port, x in zip(job.inputs, operands, strict=True):
        sharding = committed_sharding(x)
        if sharding is None:
            continue
        if len(sharding.device_set) == 1:
            (home,) = sharding.device_set
        elif port.per_row and len(order := row_order(sharding, x.shape)) == job.devices:
            site = Site(mesh_of(order), job.devices, True, order[0].platform)
            if isinstance(sharding, NamedSharding):
                kept = NamedSharding(sharding.mesh, PartitionSpec(sharding.spec[0]))
                return Placement(site, None, kept)
            return Placement(site, None, NamedSharding(site.mesh, site.rows_spec))
    if (ambient := ambient_mesh()) is None:
        pool = jax.devices(None if home is None else home.platform)
    else:
        pool = list(ambient.devices.flat)
    devices, platform = min(job.devices, len(pool)), pool[0].platform
    if devices == 1:
        return Placement(Site(None, 1, False, platform), home)
    # Every process must have a device in the mesh, if only an idle one, to get the result.
    mesh = mesh_of(tuple(pool if jax.process_count() > 1 else pool[:devices]))
    # CPU devices share their memory, so it costs nothing to show every row to each of them.
    split = not shares_memory(platform) and devices == mesh.size and job.rows % devices == 0
    return Placement(Site(mesh, devices, split, platform), home)


def ambient_mesh() -> Mesh | None:
    """The mesh of `jax.set_mesh`. JAX tells it only at top level."""
    if jax.sharding.get_abstract_mesh().empty:
        return None
    mesh = jax.sharding.get_mesh()
    return None if mesh.empty else mesh


def shares_memory(platform: str) -> bool:
    """Whether the platform's devices work in the host's memory."""
    return platform == "cpu"


def committed_sharding(x: Any) -> Any:
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.sharding
    return x.sharding if isinstance(x, jax.Array) and x.committed else None


@functools.lru_cache(maxsize=256)
def row_order(sharding: Any, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """The devices in row order if each holds an equal run of whole rows, and else none."""
    count = len(sharding.device_set)
    if shape[0] % count or sharding.shard_shape(shape) != (shape[0] // count, *shape[1:]):
        return ()
    indices = sharding.devices_indices_map(shape)
    return tuple(sorted(indices, key=lambda device: indices[device][0].start or 0))


def users_mesh(operands: Sequence[Any]) -> Any:
    """The mesh that the surrounding trace already runs on, if the user chose one."""
    ambient = jax.sharding.get_abstract_mesh()
    if not ambient.empty:
        return ambient
    for x in operands:
        if isinstance(x, jax.Array) and (mesh := _mesh_in_type(x)) is not None:
            return mesh if isinstance(x, jax.core.Tracer) else x.sharding.mesh  # type: ignore[attr-defined]
    return None


def _mesh_in_type(x: Any) -> Any:
    mesh = jax.typeof(x).sharding.mesh
    return None if mesh.empty or mesh.axis_names == (_AXIS,) else mesh


def site_in_trace(job: Job, operands: Sequence[Any]) -> Site:
    """Where a job runs inside a caller's trace.

    A jitted program has one set of devices, so all calls in it share a mesh of all devices, and
    those that want fewer leave the others idle.
    """
    platform = jax.default_backend()
    mesh = users_mesh(operands) or mesh_of(tuple(jax.devices()))
    devices = min(job.devices, mesh.size)
    if devices == 1:
        return Site(None, 1, False, platform)
    pairs = zip(job.inputs, operands, strict=True)
    sharded = any(port.per_row and _mesh_in_type(x) is not None for port, x in pairs)
    divides = devices == mesh.size and job.rows % devices == 0
    while job.parent is not None:
        job = job.parent
    deal = job.facts.uneven and platform == "cpu" and not sharded
    return Site(mesh, devices, divides and not deal, platform)
