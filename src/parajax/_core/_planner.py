"""From a job's options and facts to its plan on a site, within the memory that it may use."""

import math
from typing import Any

import jax

from .._base import _compat, _cpu, _processes
from .._base._messages import format_bytes
from .._jaxprs import _context
from ._devices import mesh_of
from ._job import Job
from ._plan import Choice, Facts, Machine, Plan, ceil_div, choose_for_cpu, make_plan
from ._shard import Site, top_level_program


def local_plan(job: Job, site: Site) -> Plan:
    """The plan as this process sees it, without talking to the others."""
    return job.remember(("plan", site), lambda: _make(job, site))


def agreed_plan(job: Job, site: Site) -> Plan:
    """The plan to run. Unlike hardware needs unlike memory, so the smallest chunk wins."""
    measured = job.max_memory is not None or site.platform != "cpu"
    if site.mesh is None or not measured or jax.process_count() == 1:
        return local_plan(job, site)

    def agree() -> Plan:
        with _processes.fail_together():
            plan = local_plan(job, site)
        chunk = int(_processes.gather(plan.chunk_size).min())
        return make_plan(job.rows, site.devices, Choice(chunk, plan.reason))

    return job.remember(("agreed plan", site), agree)


def _make(job: Job, site: Site) -> Plan:
    choice = choose(job, site, ceil_div(job.rows, site.devices))
    limit, setting = job.max_memory, "max_memory"
    if limit is None and site.platform != "cpu" and job.chunk_size == "auto":
        limit, setting = _device_limit(job, site, choice), "the device's memory"
    if limit is not None:
        choice = _fit(job, site, choice, limit, setting)
    return make_plan(job.rows, site.devices, choice)


def choose(job: Job, site: Site, shard: int) -> Choice:
    """The chunk size before any limit on memory."""
    if job.only_chunk is not None:
        return Choice(job.only_chunk, "the function is traced for this number of rows only")
    if job.chunk_size is None:
        choice = Choice(shard, "chunk_size=None asks for the whole shard")
    elif job.chunk_size != "auto":
        choice = Choice(min(job.chunk_size, shard), f"chunk_size={job.chunk_size} was given")
    elif site.platform != "cpu":
        choice = Choice(shard, "an accelerator is fastest on the whole shard")
    elif job.parent is not None and _root(job).facts.uneven:
        return choose(job.parent, site, shard)  # spares tracing a solver's derivative twice
    else:
        choice = choose_for_cpu(job.facts, shard, machine())
    if lapack_can_hang(site.platform) and job.facts.matrix_work and jax.local_device_count() > 1:
        most = max(Facts.MATRIX_WORK_LIMIT // job.facts.matrix_work, 1)
        if most < choice.chunk_size:
            return Choice(most, "larger batches of matrices can deadlock this version of JAX")
    return choice


def machine() -> Machine:
    # Processes must agree without talking, so they do not look at their own caches.
    cache = _cpu.cache_bytes() if jax.process_count() == 1 else _cpu.TYPICAL_CACHE_BYTES
    return Machine(cache, _compat.SMALL_LOOPS_ARE_FUSED)


def lapack_can_hang(platform: str) -> bool:
    return _compat.BATCHED_LAPACK_CAN_HANG and platform == "cpu"


def _root(job: Job) -> Job:
    return job if job.parent is None else _root(job.parent)


def _device_limit(job: Job, site: Site, choice: Choice) -> int | None:
    """The scratch memory that an accelerator has left, unless the chunk is sure to fit in it."""
    capacity = device_memory(site.platform)
    if capacity is None:
        return None
    own = ceil_div(job.rows, site.devices)
    held = sum(
        math.prod(port.full_shape(rows)) * port.dtype.itemsize
        for ports, rows in ((job.inputs, own if site.split else job.rows), (job.outputs, own))
        for port in ports
    )
    limit = int(0.8 * (capacity - held))  # the rest is for fragmentation and other arrays
    return limit if 0 < limit < job.facts.total_row_bytes * choice.chunk_size else None


def device_memory(platform: str) -> int | None:
    stats = jax.local_devices(backend=platform)[0].memory_stats() or {}
    limit: int | None = stats.get("bytes_limit")
    return limit


def _fit(job: Job, site: Site, choice: Choice, limit: int, setting: str) -> Choice:
    """Shrink the chunk until XLA's own account of its scratch memory is within `limit`."""
    chunk = choice.chunk_size
    while (needed := _scratch_bytes(job, site, chunk)) > limit:
        if chunk == 1:
            raise ValueError(
                f"one row needs {format_bytes(needed)} ({needed} bytes) of scratch memory, more "
                f"than {setting} allows, {format_bytes(limit)}. Raise max_memory, or make each "
                "row smaller, for example with jax.checkpoint under grad."
            )
        if job.only_chunk is not None:
            raise ValueError(
                f"a chunk of {chunk} rows needs {format_bytes(needed)} of scratch memory, more "
                f"than {setting} allows, {format_bytes(limit)}, and the function cannot be "
                "traced for fewer rows. Pass the traced values that it closes over as shared "
                "arguments, or set a smaller chunk_size."
            )
        chunk = max(int(0.9 * chunk * limit / needed), 1)
    if chunk == choice.chunk_size:
        return choice
    return Choice(chunk, f"a larger chunk would not fit in {setting}, {format_bytes(limit)}")


def _scratch_bytes(job: Job, site: Site, chunk: int) -> int:
    if isinstance(site.mesh, jax.sharding.AbstractMesh):
        site = site._replace(mesh=mesh_of(tuple(jax.devices()[: site.mesh.size])))
    plan = make_plan(job.rows, site.devices, Choice(chunk, ""))
    return int(lower(job, site, plan).compile().memory_analysis().temp_size_in_bytes)


def lower(job: Job, site: Site, plan: Plan) -> Any:
    """Lower the program of a top-level call."""
    program = top_level_program(job, site, plan)
    with _context.detached():
        return program.lower(*(port._replace(weak=False).type(job.rows) for port in job.inputs))
