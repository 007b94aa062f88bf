"""The state of JAX around a call: which traces, mesh and settings are active."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from .._base._compat import NO_MESH, get_opaque_trace_state
from ._unmesh import without_mesh

# A user context, unlike a context variable, is part of the key of JAX's own caches. A jitted
# parallel function is therefore traced apart for nested and for top-level use.
_nested: Any = jax.make_user_context(False)
_EMPTY_MESH = jax.sharding.AbstractMesh((), ())

with jax.core.eval_context():
    _TOP_LEVEL = get_opaque_trace_state()


def at_top_level() -> bool:
    """Whether no JAX transformation is active. Concrete arguments do not prove that."""
    return bool(get_opaque_trace_state() == _TOP_LEVEL)


def is_staging() -> bool:
    """Whether operations are being recorded, as under `jit`, and not run, as under `grad`."""
    return isinstance(jax.lax.neg(np.int32(0)), jax.core.Tracer)


def is_nested() -> bool:
    """Whether another parallel function is tracing this call."""
    return bool(_nested.value)


def in_manual_mesh() -> bool:
    """Whether this call is inside the user's `shard_map` or `pmap`."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def trace_apart(
    func: Callable[..., Any], types: Sequence[Any], *, keep_mesh: bool = False
) -> tuple[Any, list[Any]]:
    """Trace `func` outside any mesh. Returns a jaxpr, and the constants that it takes first.

    Equinox, and the solvers built on it, compare abstract values, which differ inside a mesh.
    """
    mesh = jax.sharding.get_abstract_mesh() if keep_mesh else _EMPTY_MESH
    with jax.sharding.use_abstract_mesh(mesh), _nested(True):
        closed = jax.make_jaxpr(func)(*types)
        jaxpr = closed.jaxpr
        jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
        return jaxpr if keep_mesh else without_mesh(jaxpr), list(closed.consts)


def detached() -> contextlib.AbstractContextManager[None]:
    """A context that is at top level, with no ambient mesh."""
    if at_top_level() and jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    return _detach()


@contextlib.contextmanager
def _detach() -> Iterator[None]:
    with jax.core.eval_context(), jax.set_mesh(NO_MESH):
        yield


@jax.tree_util.register_static
class _Token:
    pass


_new_token = jax.jit(lambda: _Token())


def settings_key() -> Hashable:
    """A value that changes whenever `jax.jit` would trace again: 64-bit mode, precision, mesh..."""
    token: Hashable = _new_token() if at_top_level() else _new_token.eval_shape()
    return token
