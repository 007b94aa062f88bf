"""Copying the NumPy arrays that a trace closes over, which their owner may write to later."""

import operator
import weakref
from collections.abc import Sequence

import jax
import numpy as np
from jax.extend.core import Literal

from .._base import _cpu, _threads
from .._base._arrays import Array, aligned_empty, same_bits
from .._base._cache import cached_weakly
from .._base._compat import open_jaxpr, without_trace_or_mesh
from . import _walk
from ._walk import Atom, Equation, Jaxpr

# A smaller closed-over array is known by its content, and may be rounded as a constant would be.
LARGE_BYTES = 1 << 20
# Most of a large copy's time goes to page faults, which threads can share.
_BYTES_PER_THREAD, _MOST_THREADS = 1 << 23, 8


def frozen(
    jaxpr: Jaxpr, consts: Sequence[Array], earlier: Sequence[Array]
) -> tuple[Jaxpr, list[Array]]:
    """The trace with copies. A large one of `consts` becomes a JAX array, or an `earlier` one.

    Inner jaxprs stay the same objects where they can, since JAX caches by their identity.
    """

    def constant(x: Array) -> Array:
        if not _can_change(x) or x.size * x.dtype.itemsize < LARGE_BYTES:
            return _copy(x)
        if (same := next((y for y in earlier if _is_copy_of(y, x)), None)) is not None:
            return same
        with without_trace_or_mesh():
            return jax.device_put(_copy(x))

    return _rewritten(jaxpr), list(map(constant, consts))


def _rewritten(jaxpr: Jaxpr) -> Jaxpr:
    def equation(eqn: Equation) -> Equation:
        if any(map(_arrays_in, _walk.holders(eqn))):
            eqn = _walk.with_holders(eqn, _frozen_inner)
        invars = list(map(_atom, eqn.invars))
        return eqn if all(map(operator.is_, invars, eqn.invars)) else eqn.replace(invars=invars)

    eqns = list(map(equation, jaxpr.eqns))
    return jaxpr if all(map(operator.is_, eqns, jaxpr.eqns)) else jaxpr.replace(eqns=eqns)


@cached_weakly
def _arrays_in(holder: Jaxpr) -> list[Array]:
    """The arrays in a jaxpr that can change, however deep."""
    eqns = open_jaxpr(holder).eqns
    own = [x.val for eqn in eqns for x in eqn.invars if isinstance(x, Literal)]
    inner = (x for eqn in eqns for y in _walk.holders(eqn) for x in _arrays_in(y))
    return [*filter(_can_change, [*own, *getattr(holder, "consts", ())]), *inner]


_copies: "weakref.WeakKeyDictionary[Jaxpr, Jaxpr]" = weakref.WeakKeyDictionary()


def _frozen_inner(holder: Jaxpr) -> Jaxpr:
    """An inner jaxpr with copies. JAX keeps such traces, so each is copied only if changed."""
    if not (arrays := _arrays_in(holder)):
        return holder
    copy = _copies.get(holder)
    if copy is None or not all(map(same_bits, map(np.asarray, arrays), _arrays_in(copy))):
        copy = _copies[holder] = _walk.changed(holder, _rewritten, _copy)
    return copy


def _is_copy_of(copy: Array, x: Array) -> bool:
    is_held = isinstance(copy, jax.Array) and not isinstance(copy, jax.core.Tracer)
    if not is_held or (copy.shape, copy.dtype) != (x.shape, x.dtype) or copy.committed:
        return False
    return same_bits(np.asarray(copy), np.asarray(x))


def _can_change(x: object) -> bool:
    fixed = isinstance(x, jax.Array | jax.core.Tracer | jax.Ref | np.generic)
    return not fixed and hasattr(x, "__array__") and not getattr(x, "weak_type", False)


def _copy(x: Array) -> Array:
    if not _can_change(x):
        return x
    copy = aligned_empty(np.shape(x), x.dtype)  # so that compiled code can use it in place
    if (threads := min(copy.nbytes // _BYTES_PER_THREAD, _MOST_THREADS)) > 1:
        threads = min(threads, _cpu.most_threads())
        parts = [np.array_split(y, threads, np.argmax(y.shape)) for y in (copy, np.asarray(x))]
        _threads.at_once(lambda i: np.copyto(parts[0][i], parts[1][i]), threads)
    else:
        copy[...] = x
    copy.flags.writeable = False
    return copy


def _atom(x: Atom) -> Atom:
    return Literal(_copy(x.val), x.aval) if isinstance(x, Literal) and _can_change(x.val) else x
