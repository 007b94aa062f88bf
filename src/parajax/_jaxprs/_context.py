"""The state of JAX around a call: which traces, mesh and settings are active."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.extend.backend
import numpy as np

from .._base import _compat
from .._base._arrays import Array
from .._base._cache import RecentCache
from .._base._compat import effect_kind, find_top_trace, without_trace_or_mesh
from ._debug_callbacks import restored
from ._unmesh import without_mesh
from ._walk import Jaxpr

# A user context, unlike a context variable, is part of the key of JAX's own caches. A jitted
# parallel function is therefore traced apart for nested and for top-level use.
_nested: Any = jax.make_user_context(False)
# The same for the trace of a whole program, in which a map stays one step until it is lowered.
in_program: Any = jax.make_user_context(False)
_EMPTY_MESH = jax.sharding.AbstractMesh((), ())

with jax.core.eval_context():
    TOP_LEVEL = find_top_trace(())


def at_top_level() -> bool:
    """Whether no JAX transformation is active. Concrete arguments do not prove that."""
    return find_top_trace(()) is TOP_LEVEL


def is_staging() -> bool:
    """Whether operations are being recorded, as under `jit`, and not run, as under `grad`."""
    return isinstance(jax.lax.neg(np.int32(0)), jax.core.Tracer)


def transformations() -> tuple[str, ...]:
    """The kinds of the active traces, from the innermost to the first that records a program."""
    trace, kinds = find_top_trace(()), []
    while trace is not None and trace is not TOP_LEVEL:
        kinds.append(kind := _compat.trace_kind(trace))
        trace = None if kind == "staging" else getattr(trace, "parent_trace", None)
    return tuple(kinds)


def is_nested() -> bool:
    """Whether another parallel function is tracing this call."""
    return bool(_nested.value)


def looks_for_nans() -> bool:
    """Whether JAX is to raise an error at a NaN or an infinity."""
    return bool(jax.config.jax_debug_nans or jax.config.jax_debug_infs)


def in_manual_mesh() -> bool:
    """Whether this call is inside the user's `shard_map` or `pmap`."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def trace_apart(
    func: Callable[..., Sequence[Array]],
    types: Sequence[Array],
    names: tuple[str, Sequence[str] | None] = ("a job", None),
    *,
    keep_mesh: bool = False,
) -> tuple[Jaxpr, list[Array]]:
    """Trace `func` outside any mesh. Returns a jaxpr, and the constants that it takes first.

    Equinox, and the solvers built on it, compare abstract values, which differ inside a mesh.
    `names` are the function's and its arguments', for JAX's errors.
    """
    mesh = jax.sharding.get_abstract_mesh() if keep_mesh else _EMPTY_MESH
    with jax.sharding.use_abstract_mesh(mesh), _nested(True):
        avals = [x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x) for x in types]
        jaxpr, consts = _compat.trace_flat(func, avals, *names)
        if jaxpr.constvars:
            jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
        jaxpr = restored(jaxpr)
        if any(map(is_ref, consts)):
            jaxpr = _on_values(jaxpr, [*map(is_ref, consts), *[False] * len(types)])
        return jaxpr if keep_mesh else without_mesh(jaxpr), consts


def trace_program(
    func: Callable[..., Sequence[Array]], types: Sequence[Array]
) -> tuple[Jaxpr, list[Array]]:
    """The same for a whole program, whose maps may have all threads."""
    with in_program(True):
        avals = [x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x) for x in types]
        jaxpr, consts = _compat.trace_flat(func, avals, "a program", None)
    return jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars]), consts


def is_ref(value: object) -> bool:
    return type(value) is not _compat.array_class() and isinstance(value, jax.Ref)


def _on_values(jaxpr: Jaxpr, refs: Sequence[bool]) -> Jaxpr:
    """The same jaxpr, taking the value of each mutable array in its place."""
    if any(effect_kind(effect) == "write" for effect in jaxpr.effects):
        raise ValueError(
            "the function writes to a mutable array (jax.new_ref) that it closes over, which "
            "devices cannot share. Return the values, and write them outside."
        )

    def run(*values: Array) -> list[Array]:
        arguments = (jax.new_ref(x) if ref else x for x, ref in zip(values, refs, strict=True))
        return jax.core.eval_jaxpr(jaxpr, (), *arguments)

    avals = (
        x.aval.inner_aval if ref else x.aval for x, ref in zip(jaxpr.invars, refs, strict=True)
    )
    return jax.make_jaxpr(run)(*avals).jaxpr


def is_detached() -> bool:
    """Whether this is at top level, with no ambient mesh."""
    return at_top_level() and jax.sharding.get_abstract_mesh().empty


def detached() -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if is_detached() else without_trace_or_mesh()


@jax.tree_util.register_static
class _Token:
    pass


_new_token = jax.jit(lambda: _Token())


class _Generation(RecentCache[object]):
    """A count of how often JAX's caches have been cleared."""

    number = 0

    def cache_clear(self) -> None:
        self.number += 1


generation = _Generation()
jax.extend.backend.register_backend_cache(generation, "parajax's traces")


@functools.cache
def settings_reader() -> Callable[[], Hashable]:
    """A function whose value changes whenever `jax.jit` would trace again, as for 64-bit mode."""
    return _compat.quick_settings() or (
        lambda: _new_token() if at_top_level() else _new_token.eval_shape()
    )


def settings_key() -> Hashable:
    return settings_reader()(), generation.number
