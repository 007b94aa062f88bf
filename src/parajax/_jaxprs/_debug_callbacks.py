"""Batching a jaxpr with a loop in place of each `jax.debug` callback.

`vmap` would copy the callback for each row, so the trace would grow with their number.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching

from .._base._arrays import Array
from .._base._compat import DEBUG_PRIMITIVES
from . import _walk
from ._walk import Equation, Jaxpr


class _Looped(Primitive):
    """What stands in for a callback's primitive while its jaxpr is batched."""

    multiple_results = True

    def __init__(self, original: Any) -> None:
        super().__init__(f"looped_{original.name}")
        self.original = original
        this: Any = self
        this.def_effectful_abstract_eval(original.abstract_eval)
        batching.primitive_batchers[self] = self._batch

    def _batch(self, operands: Sequence[Array], dims: Sequence[int | None], **params: Any) -> Any:
        bind: Any = self.bind

        def call(own: dict[int, Array]) -> None:
            bind(*(own.get(i, x) for i, x in enumerate(operands)), **params)

        pairs = enumerate(zip(operands, dims, strict=True))
        jax.lax.map(call, {i: jnp.moveaxis(x, dim, 0) for i, (x, dim) in pairs if dim is not None})
        return [], []


_looped = functools.cache(_Looped)


def looped(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr with a stand-in for each callback. What is traced from it must be `restored`."""
    return _with_primitives(jaxpr, lambda x: _looped(x) if x.name in DEBUG_PRIMITIVES else x)


def restored(jaxpr: Jaxpr) -> Jaxpr:
    return _with_primitives(jaxpr, lambda x: x.original if isinstance(x, _Looped) else x)


def _with_primitives(jaxpr: Jaxpr, change: Callable[[Primitive], Primitive]) -> Jaxpr:
    def equation(eqn: Equation) -> Equation:
        inner = _walk.with_inner(eqn, lambda x: _with_primitives(x, change))
        return inner.replace(primitive=change(eqn.primitive))

    found = _walk.all_equations(jaxpr) if jaxpr.effects else ()
    if all(change(eqn.primitive) is eqn.primitive for eqn in found):
        return jaxpr
    return jaxpr.replace(eqns=[equation(eqn) if eqn.effects else eqn for eqn in jaxpr.eqns])


def count(jaxpr: Jaxpr) -> int:
    found = _walk.all_equations(jaxpr) if jaxpr.effects else ()
    return sum(eqn.primitive.name in DEBUG_PRIMITIVES for eqn in found)
