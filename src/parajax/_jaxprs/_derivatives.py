"""Whether a function's own derivative rules can be applied chunk by chunk."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from .._base import _compat, _signals
from .._base._arrays import Array
from . import _context, _dependence, _sizes, _walk
from ._independence import Analysis, Dependence, Mixed, Rows
from ._walk import Equation, Jaxpr


class CustomRules(NamedTuple):
    """What a function's `custom_jvp` and `custom_vjp` rules ask of its derivatives."""

    own_values: bool = False  # a user's rule has a forward pass, which may give other values
    reverse_only: bool = False  # there is a `custom_vjp`, if only a solver's
    backward: bool = False  # there is a rule that need not be linear, and so must see no padding
    on_shared: bool = False  # one gets the cotangent of a shared value, summed over all rows
    mixing: bool = False  # one is not shown to keep the rows apart


def has_rules(jaxpr: Jaxpr) -> bool:
    return any(_compat.DERIVATIVE_RULES & eqn.params.keys() for eqn in _walk.all_equations(jaxpr))


def rules_of_row(jaxpr: Jaxpr, mapped: Sequence[bool]) -> CustomRules:
    return read_rules(
        (eqn, [Rows() if x else None for x in operands], True)
        for eqn, operands, _ in _dependence.labelled(jaxpr, mapped)
        if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call")
    )


def read_rules(calls: Iterable[tuple[Equation, list[Dependence], bool]]) -> CustomRules:
    """What custom rules need, from each call, its operands' states and whether it is vmapped."""
    found = CustomRules()
    for eqn, states, vmapped in calls:
        backward = eqn.primitive.name == "custom_vjp_call"
        trusted = not backward and _compat.is_from_a_library(_walk.inner_jaxprs(eqn)[0])
        found = found._replace(reverse_only=found.reverse_only or backward)
        if trusted or _compat.is_from_a_solver(eqn):
            continue
        consts = eqn.params["num_consts"]
        pairs = zip(states[consts:], eqn.invars[consts:], strict=True)
        shared = any(
            x is None and jnp.issubdtype(atom.aval.dtype, jnp.inexact) for x, atom in pairs
        )
        by_hand = any(states) and not vmapped
        found = CustomRules(
            True,
            found.reverse_only,
            found.backward or backward,
            found.on_shared or (backward and shared and (by_hand or not any(states))),
            found.mixing or (by_hand and not _keeps_rows_apart(eqn, states)),
        )
    return found


def _keeps_rows_apart(eqn: Equation, states: Sequence[Dependence]) -> bool:
    """Trace the derivative of one call with respect to its rows, and follow them through it."""
    moving = [
        place
        for place, (x, atom) in enumerate(zip(states, eqn.invars, strict=True))
        if x is not None
        and place >= eqn.params["num_consts"]
        and jnp.issubdtype(atom.aval.dtype, jnp.inexact)
    ]
    avals = [atom.aval for atom in eqn.invars]
    if not any(_sizes.is_symbolic(aval.shape) for aval in avals):
        return False

    fresh = [Var(aval) for aval in avals]
    alone = _walk.inner_jaxprs(eqn)[0].replace(
        constvars=[], invars=fresh, outvars=eqn.outvars, eqns=[eqn.replace(invars=fresh)]
    )

    def call(operands: Sequence[Array], *moved: Array) -> list[Array]:
        given = dict(zip(moving, moved, strict=True))
        arguments = [given.get(place, x) for place, x in enumerate(operands)]
        results = jax.core.eval_jaxpr(alone, (), *arguments)
        return [y for y in results if jnp.issubdtype(y.dtype, jnp.inexact)]

    def derivative(*operands: Array) -> Sequence[Array]:
        results, pull = jax.vjp(functools.partial(call, operands), *(operands[i] for i in moving))
        return pull(results)  # type: ignore[no-any-return]

    try:
        jaxpr, consts = _context.trace_apart(derivative, avals)
    except Exception as error:  # the rule needs a true number of rows
        _signals.raise_if_from_handler(error)
        return False
    given = [*[None] * len(consts), *(x and Rows() for x in states)]
    return not any(isinstance(x, Mixed) for x in Analysis(_sizes.symbolic()).outputs(jaxpr, given))
