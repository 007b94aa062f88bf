"""Telling when two traces are the same program."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from jax.extend.core import Literal

from .._base._compat import open_jaxpr
from .._base._leaves import static_key

# The parameters of `custom_jvp` and `custom_vjp` calls that are new objects in every trace.
_RULES = frozenset(("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"))


def fingerprint(jaxpr: Any, *, with_rules: bool) -> Hashable:
    """A key that is equal only for jaxprs that compute the same.

    What cannot be compared by value is compared by identity, which at worst costs a compile.
    Without `with_rules`, the jaxprs may still differ in their custom derivatives.
    """
    numbers: dict[Any, int] = {}

    def atom(x: Any) -> Hashable:
        if isinstance(x, Literal):
            return x.aval, np.asarray(x.val).tobytes()
        return x.aval, numbers.setdefault(x, len(numbers))

    def parameter(value: Any) -> Hashable:
        if (inner := open_jaxpr(value)) is not None:
            consts = tuple(map(static_key, getattr(value, "consts", ())))
            return fingerprint(inner, with_rules=with_rules), consts
        return tuple(map(parameter, value)) if type(value) is tuple else static_key(value)

    def equation(eqn: Any) -> Hashable:
        skipped = () if with_rules or not eqn.primitive.name.startswith("custom_") else _RULES
        params = tuple((k, parameter(v)) for k, v in eqn.params.items() if k not in skipped)
        return eqn.primitive, tuple(map(atom, (*eqn.invars, *eqn.outvars))), params

    inputs = tuple(map(atom, (*jaxpr.constvars, *jaxpr.invars)))
    return inputs, tuple(map(equation, jaxpr.eqns)), tuple(map(atom, jaxpr.outvars))
