"""Choosing the devices for a call, from its options, its inputs and the ambient mesh."""

import functools
import sys
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from .._base import _compat, _cpu
from .._base._arrays import Array
from .._base._messages import warn_at_caller
from .._jaxprs import _context
from ._job import ArgumentSpec, Task

Device: TypeAlias = Any
AnyMesh: TypeAlias = Any  # a `Mesh`, an `AbstractMesh`, or None

AXIS = "parajax_rows"


class Layout(NamedTuple):
    """Which devices compute, and how the rows reach them.

    With `split`, each device holds just its own shard of the mapped inputs. Without, each sees
    all rows, and they take the chunks in turn, which balances a sorted sweep.
    """

    mesh: AnyMesh  # None for one device
    devices: int  # the first so many of the mesh compute; the others stay idle
    split: bool
    platform: str

    @classmethod
    def one(cls, platform: str) -> "Layout":
        return cls(None, 1, False, platform)

    def alone(self) -> "Layout":
        return self.one(self.platform)

    @property
    def by_rows(self) -> PartitionSpec:
        return PartitionSpec(self.mesh.axis_names)

    def partition_of(self, spec: ArgumentSpec) -> PartitionSpec:
        return self.by_rows if self.split and spec.mapped else PartitionSpec()

    def input_sharding(self, spec: ArgumentSpec) -> NamedSharding:
        return NamedSharding(self.mesh, self.partition_of(spec))


class Context(NamedTuple):
    """All that surrounds a call, as far as the planner may go by it."""

    layout: Layout  # with all devices that the call may use
    threads: int  # the most that a kernel may have
    keeps_mesh: bool  # the rows lie on several devices or processes, or not in the host's memory
    # At top level, in a user's trace, there among the axes of another map, or for `f.lower`.
    place: Literal["call", "trace", "map", "lowering"]
    nested: bool = False  # within another job
    is_sharded: bool = False  # in a trace, the rows' types say that they are spread over the mesh
    compiles: bool = True  # or else planning makes no machine code, and talks to no other process


class Resources(NamedTuple):
    """What the machine offers a call."""

    devices: int
    threads: int


def resources(max_devices: int | None, *, local: bool = False) -> Resources:
    """The devices and threads on offer. Threads need no devices, unless the user has set those."""
    devices, is_cpu, is_free = _machine(jax.config.jax_default_device, local)
    threads = min(_cpu.most_threads(), sys.maxsize if is_free else devices if is_cpu else 1)
    if max_devices is None:
        return Resources(devices, threads)
    most = _cpu.usable_cores() if is_free else devices
    if max_devices > most:
        raise ValueError(
            f"max_devices={max_devices}, but JAX has only {devices} device(s)"
            + f", and this process {most} cores" * (most > devices)
            + f". Lower it, or on a CPU call parajax.use_cpu_devices({max_devices}) before the "
            "first JAX computation."
        )
    return Resources(min(devices, max_devices), min(threads, max_devices))


@functools.cache
def _machine(default: Device, local: bool) -> tuple[int, bool, bool]:
    """The number of devices, whether they are CPUs, and whether that number is JAX's default."""
    platform = _platform(default)
    devices, is_cpu = (
        (jax.local_device_count if local else jax.device_count)(platform),
        platform == "cpu",
    )
    return devices, is_cpu, is_cpu and devices == 1 and not _cpu.has_chosen_device_count()


def warn_of_idle_cores(cores: int) -> None:
    if jax.local_device_count("cpu") == 1:
        warn_at_caller(
            "JAX has only one device, and this call runs on XLA, so it does not run in parallel. "
            f"To use {cores} cores, call parajax.use_cpu_devices() or "
            f'jax.config.update("jax_num_cpu_devices", {cores}) before the first JAX computation. '
            "Pass max_devices=1 to silence this warning."
        )


def kept_rows(rows: int, devices: int, strategy: str) -> int:
    """The rows that are computed, under a remainder strategy."""
    remainder = rows % devices if rows > devices else 0
    if remainder and strategy == "strict":
        raise ValueError(
            f'remainder_strategy="strict" needs a batch that divides evenly, but {rows} rows over '
            f'{devices} devices leave {remainder}. Use "pad", or a multiple of {devices} rows.'
        )
    return rows - remainder if strategy == "drop" else rows


@functools.lru_cache(maxsize=64)
def mesh_of(devices: tuple[Device, ...]) -> Mesh:
    return Mesh(np.array(devices), (AXIS,), axis_types=(AxisType.Auto,))


class Destination(NamedTuple):
    """Where the results of a top-level call belong."""

    device: Device
    committed: bool = False  # as an input is; if not, the results combine with any other array
    rows: NamedSharding | None = None  # of an input that is already spread evenly over the devices

    def put(self, spec: ArgumentSpec, y: Array) -> Array:
        if isinstance(y, jax.Array):
            y = jax.device_put(y, self.device)
            return _compat.retyped(y, weak=spec.weak, committed=self.committed)
        return _compat.from_numpy(y, self.device, weak=spec.weak, committed=self.committed)


def at_top_level(task: Task, operands: Sequence[Array]) -> tuple[Context, Destination]:
    device = None
    for spec, x in zip(task.job.inputs, operands, strict=True):
        sharding = committed_sharding(x)
        if sharding is None:
            continue
        if len(sharding.device_set) == 1:
            (device,) = sharding.device_set
        elif spec.mapped and len(order := row_order(sharding, x.shape)) == task.devices:
            layout = Layout(mesh_of(order), task.devices, True, order[0].platform)
            rows = NamedSharding(layout.mesh, layout.by_rows)
            if isinstance(sharding, NamedSharding):
                rows = NamedSharding(sharding.mesh, PartitionSpec(sharding.spec[0]))
            return Context(layout, 1, True, "call"), Destination(default_device(), False, rows)
    ambient = ambient_mesh()
    pool = list(ambient.devices.flat) if ambient else jax.devices(_platform(device))
    devices, platform = min(task.devices, len(pool)), pool[0].platform
    threads = min(task.threads, ambient.size) if ambient else task.threads
    layout = Layout.one(platform)
    if devices > 1:
        # Every process must have a device in the mesh, if only an idle one, to get the result.
        mesh = mesh_of(tuple(pool if jax.process_count() > 1 else pool[:devices]))
        # CPU devices share their memory, so it costs nothing to show every row to each of them.
        split = not shares_memory(platform) and devices == mesh.size and task.rows % devices == 0
        layout = Layout(mesh, devices, split, platform)
    context = Context(layout, threads, _is_apart(platform), "call", task.nested)
    return context, Destination(device or default_device(), device is not None)


def _is_apart(platform: str) -> bool:
    return not shares_memory(platform) or jax.process_count() > 1


def _platform(device: Device = None) -> str:
    device = device or jax.config.jax_default_device or jax.default_backend()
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
    return None if mesh.empty or mesh.axis_names == (AXIS,) else mesh


def in_trace(task: Task, operands: Sequence[Array]) -> Context:
    """The context of a job inside a caller's trace.

    A jitted program has one set of devices, so all calls in it share a mesh of all devices, and
    those that want fewer leave the others idle.
    """
    platform, own = _platform(), users_mesh(operands)
    if _context.in_manual_mesh() or "axis" in task.job.effects:
        return Context(Layout.one(platform), 1, False, "map")
    mesh = own or mesh_of(tuple(jax.devices(platform)))
    devices, layout = min(task.devices, mesh.size), Layout.one(platform)
    if devices > 1:
        layout = Layout(mesh, devices, devices == mesh.size and task.rows % devices == 0, platform)
    pairs = zip(task.job.inputs, operands, strict=True)
    is_sharded = any(spec.mapped and _mesh_in_type(x) is not None for spec, x in pairs)
    keeps_mesh = own is not None or _is_apart(platform)
    return Context(layout, task.threads, keeps_mesh, "trace", task.nested, is_sharded)
