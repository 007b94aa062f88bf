"""Choosing how to run a program in the context of its call."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from .._core import _autodiff, _devices
from .._core._job import Job
from .._core._launch import launch
from .._core._plan import Plan, ceil_div, kept_rows
from .._core._planner import agreed_plan, local_plan
from .._core._shard import Site
from .._jaxprs import _context
from ._arguments import Call
from ._options import Options
from ._program import Program, rows_first, with_keys
from ._results import Outlet
from ._trace import Flat, find_row_axis

_MOST_ROWS = 2_000_000_000  # row indices, with padding, are 32-bit integers


def run(program: Program, call: Call) -> Any:
    job, operands = program.job, program.operands(call)
    if job.rows == 0:
        job.kernel(job.only_chunk or 1)  # checks the outputs
        return program.finish([jnp.zeros(p.full_shape(0), p.dtype) for p in job.outputs])
    if job.rows > _MOST_ROWS:
        raise ValueError(
            f"a call takes at most {_MOST_ROWS:,} rows, but got {job.rows:,}. Use parajax.stream, "
            "or put several items in each row."
        )
    if _context.at_top_level():
        return program.finish(launch(job, operands))
    if _context.in_manual_mesh():
        return program.finish(_run_in_manual_mesh(program, operands))
    if program.closes_over_tracers:
        # They will be gone when a derivative wants the function traced for another chunk size.
        job.pin(agreed_plan(job, _devices.site_in_trace(job, operands)).chunk_size)
    mesh = _devices.users_mesh(operands)
    if mesh is not None and mesh.explicit_axes:
        return program.finish(_run_on_explicit_mesh(job, operands, mesh))
    return program.finish(_autodiff.run(job, operands))


def plan(program: Program, call: Call) -> Plan:
    job = program.job
    if job.rows == 0:
        return Plan(0, 0, 0, 0, "the batch is empty")
    operands = program.operands(call)
    if _context.at_top_level():
        return local_plan(job, _devices.place_top_level(job, operands).site)
    return local_plan(job, _devices.site_in_trace(job, operands))


def _run_on_explicit_mesh(job: Job, operands: Sequence[Any], mesh: Any) -> list[Any]:
    """Hide the shardings in the operands' types from the core, and put them back on the rows."""
    specs = [
        jax.typeof(x).sharding.spec for p, x in zip(job.inputs, operands, strict=True) if p.per_row
    ]
    rows = next((spec[0] for spec in specs if spec and spec[0] is not None), None)
    shardings = [
        NamedSharding(mesh, PartitionSpec(rows) if port.per_row else PartitionSpec())
        for port in job.outputs
    ]
    run = jax.sharding.auto_axes(lambda *xs: _autodiff.run(job, xs), out_sharding=shardings)
    return list(run(*operands))


def _run_in_manual_mesh(program: Program, operands: Sequence[Any]) -> list[Any]:
    """In the user's `shard_map`, types say which values vary, so the function is traced anew."""
    job = program.job
    chunk = local_plan(job, Site(None, 1, False, jax.default_backend())).chunk_size
    job.kernel(chunk)  # checks the outputs
    own = len(program.flat.form.operands)

    def compute(index: Any) -> list[Any]:
        weight = (index < job.rows).astype(jnp.float32)
        index = jnp.minimum(index, job.rows - 1)
        pairs = zip(job.inputs, operands, strict=True)
        inputs = [jnp.asarray(x)[index] if port.per_row else x for port, x in pairs]
        values, _ = program.flat(index, with_keys(inputs, program.generators)[:own])
        outputs = zip(program.outlets, values, strict=True)
        return [outlet.from_chunk(outlet.rows_first(y), weight) for outlet, y in outputs]

    padded = ceil_div(job.rows, chunk) * chunk
    chunks = jax.lax.map(compute, jnp.arange(padded, dtype=jnp.int32).reshape(-1, chunk))
    return [
        y.reshape(padded, *port.shape)[: job.rows] if port.per_row else y.sum(0)
        for port, y in zip(job.outputs, chunks, strict=True)
    ]


def run_directly(func: Callable[..., Any], call: Call, options: Options, devices: int) -> Any:
    """Call the function on the whole batch, untraced, as `jax.disable_jit` asks."""
    rows = kept_rows(call.rows(), devices, options.remainder_strategy)
    operands = [
        (x.item() if leaf.is_number else jnp.asarray(x))
        if leaf.axis is None
        else rows_first(jnp.asarray(x), leaf.axis)[:rows]
        for leaf, x in zip(call.form.operands, call.operands, strict=True)
    ]
    values, result = Flat(func, call, options.out_axes)(jnp.arange(rows), operands)
    finished = []
    for output, y in zip(result.outputs, values, strict=True):
        outlet = Outlet.of(output, jax.typeof(y), find_row_axis(output, y.shape, rows))
        weight = jnp.ones(rows, jnp.float32)
        finished.append(outlet.finish(outlet.from_chunk(outlet.rows_first(y), weight), rows))
    return result.fill(finished)
