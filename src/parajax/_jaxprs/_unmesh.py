"""Taking the mesh out of a trace.

A closed-over sharded array carries its mesh in its type, and passes it on to all that is computed
from it. On a device, that array is whole and the mesh is another one.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax
from jax.extend.core import Literal, Var, primitives

from .._base._cache import cached_weakly
from . import _walk
from ._walk import Atom, Equation, Jaxpr

_PLACEMENTS = ("sharding_constraint", "reshard")


def without_mesh(jaxpr: Jaxpr) -> Jaxpr:
    """Return `jaxpr` with plain types. Call it where no mesh is active."""
    if not _mentions_a_mesh(jaxpr) or any(
        eqn.primitive.name == "shard_map" for eqn in _walk.all_equations(jaxpr)
    ):
        return jaxpr
    (plain,) = jax.make_jaxpr(lambda x: jax.lax.neg(x))(0).eqns
    return _rewrite(jaxpr, plain.ctx)


def _mentions_a_mesh(jaxpr: Jaxpr) -> bool:
    values = [*jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    inner = (x for eqn in jaxpr.eqns for x in _walk.inner_jaxprs(eqn))
    return any(map(_has_mesh, values)) or any(map(_inner_mentions_a_mesh, inner))


_inner_mentions_a_mesh = cached_weakly(_mentions_a_mesh)


def _has_mesh(atom: Atom) -> bool:
    return isinstance(atom.aval, jax.core.ShapedArray) and not atom.aval.sharding.mesh.empty


def _rewrite(jaxpr: Jaxpr, context: object) -> Jaxpr:
    new_variable = functools.cache(lambda var: Var(plain_type(var.aval)))

    def plain_type(aval: Any) -> jax.core.ShapedArray:
        return jax.core.ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type)

    def atoms(items: Iterable[Atom]) -> list[Atom]:
        return [
            x
            if not _has_mesh(x)
            else Literal(x.val, plain_type(x.aval))
            if isinstance(x, Literal)
            else new_variable(x)
            for x in items
        ]

    def equation(eqn: Equation) -> Equation:
        eqn = eqn.replace(invars=atoms(eqn.invars), outvars=atoms(eqn.outvars), ctx=context)
        if eqn.primitive.name in _PLACEMENTS:
            return eqn.replace(primitive=primitives.copy_p, params={})
        placed = [k for k, v in eqn.params.items() if isinstance(v, jax.sharding.NamedSharding)]
        eqn = eqn.replace(params={**eqn.params, **dict.fromkeys(placed)})
        return _walk.with_inner(eqn, functools.partial(_rewrite, context=context))

    return jaxpr.replace(
        constvars=atoms(jaxpr.constvars),
        invars=atoms(jaxpr.invars),
        outvars=atoms(jaxpr.outvars),
        eqns=list(map(equation, jaxpr.eqns)),
    )
