"""Copying the NumPy arrays that a trace closes over, which their owner may write to later."""

import functools
import operator
from collections.abc import Sequence

import jax
import numpy as np
from jax.extend.core import Literal

from .._base._arrays import Array
from .._base._compat import open_jaxpr
from . import _walk
from ._walk import Atom, Equation, Jaxpr


def frozen(jaxpr: Jaxpr, consts: Sequence[Array]) -> tuple[Jaxpr, list[Array]]:
    """Inner jaxprs stay the same objects where they can, since JAX caches by their identity."""

    @functools.cache
    def rewrite(jaxpr: Jaxpr) -> Jaxpr:
        return jaxpr.replace(eqns=list(map(equation, jaxpr.eqns)))

    @functools.cache
    def holds_arrays(holder: Jaxpr) -> bool:
        eqns = open_jaxpr(holder).eqns
        own = [x.val for eqn in eqns for x in eqn.invars if isinstance(x, Literal)]
        inner = (x for eqn in eqns for x in _walk.holders(eqn))
        own += getattr(holder, "consts", ())
        return any(map(_can_change, own)) or any(map(holds_arrays, inner))

    def equation(eqn: Equation) -> Equation:
        if any(map(holds_arrays, _walk.holders(eqn))):
            eqn = _walk.with_inner(eqn, rewrite, _copy)
        invars = list(map(_atom, eqn.invars))
        return eqn if all(map(operator.is_, invars, eqn.invars)) else eqn.replace(invars=invars)

    return rewrite(jaxpr), list(map(_copy, consts))


def _can_change(x: object) -> bool:
    fixed = isinstance(x, jax.Array | jax.core.Tracer | jax.Ref | np.generic)
    return not fixed and hasattr(x, "__array__") and not getattr(x, "weak_type", False)


def _copy(x: Array) -> Array:
    return np.array(x) if _can_change(x) else x


def _atom(x: Atom) -> Atom:
    return Literal(_copy(x.val), x.aval) if isinstance(x, Literal) and _can_change(x.val) else x
