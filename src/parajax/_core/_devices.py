"""Choosing the devices for a call, from its options, its inputs and the ambient mesh."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from .._base._arrays import Array
from .._base._cpu import usable_cores
from .._base._messages import warn_at_caller
from ._job import Port, Task

Device: TypeAlias = Any
AnyMesh: TypeAlias = Any  # a `Mesh`, an `AbstractMesh`, or None

_AXIS = "parajax_rows"


class Layout(NamedTuple):
    """Which devices compute, and how the rows reach them.

    With `split`, each device holds just its own shard of the mapped inputs. Without, each sees
    all rows, and chunks are dealt to the devices in turn, which balances a sorted sweep.
    """

    mesh: AnyMesh  # None for one device
    devices: int  # the first so many of the mesh compute; the others stay idle
    split: bool
    platform: str

    @property
    def rows_spec(self) -> PartitionSpec:
        return PartitionSpec(self.mesh.axis_names)

    def input_spec(self, port: Port) -> PartitionSpec:
        return self.rows_spec if self.split and port.per_row else PartitionSpec()

    def input_sharding(self, port: Port) -> NamedSharding:
        return NamedSharding(self.mesh, self.input_spec(port))


def count_devices(max_devices: int | None, *, local: bool = False) -> int:
    """The devices that a call may use. Refuses too many, and warns if there is only one."""
    available = (jax.local_device_count if local else jax.device_count)(
        jax.config.jax_default_device and _platform()
    )
    if max_devices is not None and max_devices > available:
        raise ValueError(
            f"max_devices={max_devices}, but JAX has only {available} device(s). Lower it, or on "
            f"a CPU call parajax.use_cpu_devices({max_devices}) before the first JAX computation."
        )
    if available == 1 and max_devices != 1 and jax.process_count() == 1:
        warn_at_caller(_one_device_message(_platform()))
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
def mesh_of(devices: tuple[Device, ...]) -> Mesh:
    return Mesh(np.array(devices), (_AXIS,), axis_types=(AxisType.Auto,))


class Home(NamedTuple):
    """Where the results of a top-level call belong."""

    device: Device = None  # that an input is committed to
    rows: NamedSharding | None = None  # of an input that is already spread evenly over the devices


def at_top_level(task: Task, operands: Sequence[Array]) -> tuple[Layout, Home]:
    home = None
    for port, x in zip(task.job.inputs, operands, strict=True):
        sharding = committed_sharding(x)
        if sharding is None:
            continue
        if len(sharding.device_set) == 1:
            (home,) = sharding.device_set
        elif port.per_row and len(order := row_order(sharding, x.shape)) == task.devices:
            layout = Layout(mesh_of(order), task.devices, True, order[0].platform)
            if isinstance(sharding, NamedSharding):
                return layout, Home(
                    None, NamedSharding(sharding.mesh, PartitionSpec(sharding.spec[0]))
                )
            return layout, Home(None, NamedSharding(layout.mesh, layout.rows_spec))
    ambient = ambient_mesh()
    pool = list(ambient.devices.flat) if ambient else jax.devices(_platform(home))
    devices, platform = min(task.devices, len(pool)), pool[0].platform
    if devices == 1:
        return Layout(None, 1, False, platform), Home(home)
    # Every process must have a device in the mesh, if only an idle one, to get the result.
    mesh = mesh_of(tuple(pool if jax.process_count() > 1 else pool[:devices]))
    # CPU devices share their memory, so it costs nothing to show every row to each of them.
    split = not shares_memory(platform) and devices == mesh.size and task.rows % devices == 0
    return Layout(mesh, devices, split, platform), Home(home)


def _platform(home: Device = None) -> str:
    device = home or jax.config.jax_default_device or jax.default_backend()
    return device if isinstance(device, str) else str(device.platform)


def default_device() -> Device:
    """Where `jit` puts the results of inputs that are not committed."""
    device = jax.config.jax_default_device
    return jax.local_devices(backend=device)[0] if isinstance(device, str | None) else device


def ambient_mesh() -> Mesh | None:
    """The mesh of `jax.set_mesh`. JAX tells it only at top level."""
    if jax.sharding.get_abstract_mesh().empty:
        return None
    mesh = jax.sharding.get_mesh()
    return None if mesh.empty else mesh


def shares_memory(platform: str) -> bool:
    """Whether the platform's devices work in the host's memory."""
    return platform == "cpu"


def committed_sharding(x: Array) -> jax.sharding.Sharding | None:
    placed = isinstance(x, jax.ShapeDtypeStruct) or (isinstance(x, jax.Array) and x.committed)
    return x.sharding if placed else None


@functools.lru_cache(maxsize=256)
def row_order(sharding: jax.sharding.Sharding, shape: tuple[int, ...]) -> tuple[Device, ...]:
    """The devices in row order if each holds an equal run of whole rows, and else none."""
    count = len(sharding.device_set)
    if shape[0] % count or sharding.shard_shape(shape) != (shape[0] // count, *shape[1:]):
        return ()
    indices = sharding.devices_indices_map(shape)
    return tuple(sorted(indices, key=lambda device: indices[device][0].start or 0))


def users_mesh(operands: Sequence[Array]) -> AnyMesh:
    """The mesh that the surrounding trace already runs on, if the user chose one."""
    ambient = jax.sharding.get_abstract_mesh()
    if not ambient.empty:
        return ambient
    for x in operands:
        if isinstance(x, jax.Array) and (mesh := _mesh_in_type(x)) is not None:
            return mesh if isinstance(x, jax.core.Tracer) else x.sharding.mesh  # type: ignore[attr-defined]
    return None


def _mesh_in_type(x: Array) -> AnyMesh:
    mesh = jax.typeof(x).sharding.mesh
    return None if mesh.empty or mesh.axis_names == (_AXIS,) else mesh


def in_trace(task: Task, operands: Sequence[Array]) -> Layout:
    """Where a job runs inside a caller's trace.

    A jitted program has one set of devices, so all calls in it share a mesh of all devices, and
    those that want fewer leave the others idle.
    """
    platform = _platform()
    mesh = users_mesh(operands) or mesh_of(tuple(jax.devices(platform)))
    devices = min(task.devices, mesh.size)
    if devices == 1:
        return Layout(None, 1, False, platform)
    pairs = zip(task.job.inputs, operands, strict=True)
    sharded = any(port.per_row and _mesh_in_type(x) is not None for port, x in pairs)
    divides = devices == mesh.size and task.rows % devices == 0
    deal = task.job.root.cost.uneven and platform == "cpu" and not sharded
    return Layout(mesh, devices, divides and not deal, platform)
