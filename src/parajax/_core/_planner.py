"""From a task and its devices to a plan, within the memory that it may use."""

import dataclasses
import math

import jax

from .._base import _processes
from .._base._arrays import ceil_div
from .._base._messages import format_bytes
from . import _chunk_size, _engines, _shard
from ._devices import Layout, mesh_of
from ._job import Job, Task, kept_with_job
from ._plan import Choice, Plan, make_plan


def explained_plan(task: Task, layout: Layout) -> Plan:
    """The plan for a user to read, as this process sees it."""
    plan = local_plan(task.job, task.rows, layout)
    engine = _engines.choose(task.job, task.rows, layout.devices, layout.platform, dry=True)
    reason = f"{engine.reason}\n{plan.reason}"
    return dataclasses.replace(plan, reason=reason, engine=engine.engine)


@kept_with_job
def local_plan(job: Job, rows: int, layout: Layout) -> Plan:
    """XLA's plan as this process sees it, without talking to the others."""
    choice = _chunk_size.choose(job, layout.platform, ceil_div(rows, layout.devices))
    limit, setting = job.max_memory, "max_memory"
    if limit is None and layout.platform != "cpu" and job.chunk_size == "auto" and not job.whole:
        limit, setting = _device_limit(job, rows, layout, choice), "the device's memory"
    if limit is not None:
        choice = _fit(job, rows, layout, choice, limit, setting)
    return make_plan(rows, layout.devices, choice)


@kept_with_job
def agreed_plan(job: Job, rows: int, layout: Layout) -> Plan:
    """The plan to run. Unlike hardware needs unlike memory, so the smallest chunk wins."""
    measured = job.max_memory is not None or layout.platform != "cpu"
    if layout.mesh is None or not measured or jax.process_count() == 1:
        return local_plan(job, rows, layout)
    with _processes.fail_together():
        plan = local_plan(job, rows, layout)
    chunk = int(_processes.gather(plan.chunk_size).min())
    return make_plan(rows, layout.devices, Choice(chunk, plan.reason))


def traced_now(task: Task, layout: Layout) -> Task:
    """The task with all kernels that it or a derivative can need, and no more use for Python."""
    job, rows = task.job, task.rows
    chunk, rules = agreed_plan(job, rows, layout).chunk_size, job.read_rules()
    others = (
        [1] if _engines.choose(job, rows, layout.devices, layout.platform, dry=True).kernel else []
    )
    others += [rows % chunk, rows // layout.devices % chunk] if rules.backward else []
    others += [rows] if rules.on_shared or rules.mixing else []
    return task._replace(job=job.traced_for(chunk, [size for size in others if size]))


def _device_limit(job: Job, rows: int, layout: Layout, choice: Choice) -> int | None:
    """The scratch memory that an accelerator has left, unless the chunk is sure to fit in it."""
    capacity = device_memory(layout.platform)
    if capacity is None:
        return None
    own = ceil_div(rows, layout.devices)
    held = sum(
        math.prod(port.full_shape(count)) * port.dtype.itemsize
        for ports, count in ((job.inputs, own if layout.split else rows), (job.outputs, own))
        for port in ports
    )
    limit = int(0.8 * (capacity - held))  # the rest is for fragmentation and other arrays
    return limit if 0 < limit < job.cost.total_row_bytes * choice.chunk_size else None


def device_memory(platform: str) -> int | None:
    stats = jax.local_devices(backend=platform)[0].memory_stats() or {}
    limit: int | None = stats.get("bytes_limit")
    return limit


def _fit(job: Job, rows: int, layout: Layout, choice: Choice, limit: int, setting: str) -> Choice:
    """Shrink the chunk until XLA's own account of its scratch memory is within `limit`."""
    chunk = choice.chunk_size
    while (needed := _scratch_bytes(job, rows, layout, chunk)) > limit:
        excess = f"of scratch memory, more than {setting} allows, {format_bytes(limit)}"
        if chunk == 1:
            raise ValueError(
                f"one row needs {format_bytes(needed)} ({needed} bytes) {excess}. Raise "
                "max_memory, or make each row smaller, for example with jax.checkpoint under grad."
            )
        if job.whole and job.mixing is None:
            raise ValueError(
                "the function has a derivative rule that must see the whole batch, which needs "
                f"{format_bytes(needed)} {excess}. Raise max_memory, or apply that rule outside."
            )
        if job.only_chunk is not None:
            raise ValueError(
                f"a chunk of {chunk} rows needs {format_bytes(needed)} {excess}, and the function "
                "cannot be traced for fewer rows. Pass the traced values that it closes over as "
                "shared arguments, or set a smaller chunk_size."
            )
        chunk = max(int(0.9 * chunk * limit / needed), 1)
    if chunk == choice.chunk_size:
        return choice
    return Choice(chunk, f"a larger chunk would not fit in {setting}, {format_bytes(limit)}")


def _scratch_bytes(job: Job, rows: int, layout: Layout, chunk: int) -> int:
    if isinstance(layout.mesh, jax.sharding.AbstractMesh):
        layout = layout._replace(mesh=mesh_of(tuple(jax.devices()[: layout.mesh.size])))
    lowered = _shard.lower(job, _shard.Launch(rows, layout, chunk, None))
    return int(lowered.compile().memory_analysis().temp_size_in_bytes)  # type: ignore[union-attr]


def launch_for(job: Job, rows: int, layout: Layout) -> _shard.Launch:
    """All that the program under `shard_map` depends on."""
    engine = _engines.choose(job, rows, layout.devices, layout.platform, in_program=True)
    return _shard.Launch(rows, layout, agreed_plan(job, rows, layout).chunk_size, engine.kernel)
