"""Running a job under JAX's transformations.

A primitive carries the job through `grad`, `jvp` and `vmap`. Its rules derive a new job, so when
those run without `jit`, every pass ends in a top-level call, with no collective.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .._jaxprs import _context
from . import _derive
from ._derive import merge, opposite, select
from ._devices import site_in_trace
from ._job import Job
from ._launch import launch
from ._planner import agreed_plan
from ._shard import Site, inline_program

_primitive: Any = Primitive("parallelize")
_primitive.multiple_results = True


def run(job: Job, operands: Sequence[Any]) -> list[Any]:
    """Run a job, or add it to the active trace."""
    if _context.at_top_level():
        return launch(job, operands)
    # Written out, the program is open to `checkify` and to whatever else reads jaxprs, but only
    # the primitive can be transposed.
    linear = not job.effects and any(isinstance(x, partial_eval.JaxprTracer) for x in operands)
    return (
        _write_out(job, operands) if _context.is_staging() and not linear else _bind(job, operands)
    )


def _bind(job: Job, operands: Sequence[Any]) -> list[Any]:
    site = site_in_trace(job, operands)
    return list(_primitive.bind(*operands, job=job, site=site, anchor=_anchor(site.mesh)))


def _run_in_rule(job: Job, operands: Sequence[Any]) -> list[Any]:
    # Splitting a loop for reverse mode drops custom rules, so the primitive is safer for higher
    # derivatives. Only effects, such as checks, have to stay visible.
    return run(job, operands) if job.effects else _bind(job, operands)


@functools.lru_cache(maxsize=64)
def _anchor(mesh: Any) -> Any:
    """A jaxpr that names the mesh. `jit` picks its devices by searching jaxprs for shardings."""
    if not isinstance(mesh, Mesh):
        return None
    sharding = NamedSharding(mesh, PartitionSpec())
    constrain = functools.partial(jax.lax.with_sharding_constraint, shardings=sharding)
    with _context.detached():
        return jax.make_jaxpr(constrain)(np.int32(0))


def _inline(*operands: Any, job: Job, site: Site, **_: Any) -> list[Any]:
    return list(inline_program(job, site, agreed_plan(job, site))(*operands))


def _write_out(job: Job, operands: Sequence[Any]) -> list[Any]:
    site = site_in_trace(job, operands)

    @jax.custom_jvp
    def parallelize(*operands: Any) -> list[Any]:
        return _batch_first(_inline(*operands, job=job, site=site), operands)  # type: ignore[no-any-return]

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return _jvp(primals, tangents, job=job, zero=SymbolicZero)

    parallelize.defjvp(rule, symbolic_zeros=True)
    return parallelize(*operands)


@jax.custom_batching.custom_vmap
def _batch_first(outputs: list[Any], operands: Sequence[Any]) -> list[Any]:
    """The identity, which under `vmap` batches all outputs along their first axis, like `_batch`.

    JAX assumes, and does not check, that a `custom_jvp` function and its rule agree on that.
    """
    return outputs


@_batch_first.def_vmap
def _batch_first_rule(
    size: int, batched: Any, outputs: list[Any], operands: Sequence[Any]
) -> tuple[list[Any], list[bool]]:
    pairs = zip(outputs, batched[0], strict=True)
    outputs = [y if is_batched else jax.lax.broadcast(y, (size,)) for y, is_batched in pairs]
    return _batch_first(outputs, operands), [True] * len(outputs)


def _jvp(
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    job: Job,
    zero: Callable[[Any], Any] = ad.Zero,
    **_: Any,
) -> tuple[list[Any], list[Any]]:
    outputs = _run_in_rule(job, primals)
    perturbed = tuple(
        port.is_inexact and type(t) is not zero
        for port, t in zip(job.inputs, tangents, strict=True)
    )
    moving = [port.is_inexact and any(perturbed) for port in job.outputs]
    nonzero = []
    if any(moving):
        nonzero = _bind(_derive.tangent(job, perturbed), [*primals, *select(perturbed, tangents)])
    zeros = [zero(jax.typeof(y).to_tangent_aval()) for y in select(opposite(moving), outputs)]
    return outputs, merge(moving, nonzero, zeros)


def _transpose(cotangents: Sequence[Any], *operands: Any, job: Job, **_: Any) -> list[Any]:
    linear = tuple(map(ad.is_undefined_primal, operands))
    nonzero = tuple(type(x) is not ad.Zero for x in cotangents)
    if not any(nonzero):
        return [None] * len(operands)
    known = select(opposite(linear), operands)
    transposed = _derive.transpose(job, linear, nonzero)
    results = _run_in_rule(transposed, [*known, *select(nonzero, cotangents)])
    return merge(linear, results, [None] * len(known))


def _batch(
    axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, job: Job, **_: Any
) -> tuple[list[Any], list[int | None]]:
    named = any(getattr(effect, "name", None) == axis.name for effect in job.effects)
    batched = tuple(dim is not None for dim in dims)
    if not named and not any(batched):
        return _bind(job, operands), [None] * len(job.outputs)
    moved = [
        x if dim is None else jnp.moveaxis(x, dim, int(port.per_row))
        for port, x, dim in zip(job.inputs, operands, dims, strict=True)
    ]
    bigger = _derive.batch(job, batched, axis.size, axis.name if named else None)
    pairs = zip(job.outputs, _bind(bigger, moved), strict=True)
    return [jnp.moveaxis(y, int(port.per_row), 0) for port, y in pairs], [0] * len(job.outputs)


def _abstract_eval(*_: Any, job: Job, **__: Any) -> tuple[list[Any], set[Any]]:
    avals = [
        jax.core.ShapedArray(port.full_shape(job.rows), port.dtype, weak_type=port.weak)
        for port in job.outputs
    ]
    effects = job.effects and _derive.trace_kernel(job, job.only_chunk or job.probe)[0].effects
    return avals, set(effects)


def _impl(*operands: Any, job: Job, **_: Any) -> list[Any]:
    with jax.core.eval_context():
        return launch(job, operands)


_primitive.def_impl(_impl)
_primitive.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(_primitive, mlir.lower_fun(_inline, multiple_results=True))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = _batch
