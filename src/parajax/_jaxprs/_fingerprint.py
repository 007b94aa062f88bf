"""Telling when two traces are the same program."""

import hashlib
from collections.abc import Hashable, Iterator, Sequence

import jax
import numpy as np
from jax.extend.core import Literal

from .._base._arrays import Array
from .._base._compat import DERIVATIVE_RULES, open_jaxpr
from .._base._describe import describe_static
from .._base._leaves import static_key
from ._walk import Atom, Equation, Jaxpr


def fingerprint(jaxpr: Jaxpr, *, with_rules: bool) -> Hashable:
    """A key that is equal only for jaxprs that compute the same.

    What cannot be compared by value is compared by identity, which at worst costs a compile.
    Without `with_rules`, the jaxprs may still differ in their custom derivatives.
    """
    numbers: dict[Atom, int] = {}

    def atom(x: Atom) -> Hashable:
        if isinstance(x, Literal):
            return x.aval, np.asarray(x.val).tobytes()
        return x.aval, numbers.setdefault(x, len(numbers))

    def parameter(value: object) -> Hashable:
        if (inner := open_jaxpr(value)) is not None:
            consts = tuple(map(static_key, getattr(value, "consts", ())))
            return fingerprint(inner, with_rules=with_rules), consts
        return tuple(map(parameter, value)) if type(value) is tuple else static_key(value)

    def equation(eqn: Equation) -> Hashable:
        skipped = (
            () if with_rules or not eqn.primitive.name.startswith("custom_") else DERIVATIVE_RULES
        )
        params = tuple((k, parameter(v)) for k, v in eqn.params.items() if k not in skipped)
        return eqn.primitive, tuple(map(atom, (*eqn.invars, *eqn.outvars))), params

    inputs = tuple(map(atom, (*jaxpr.constvars, *jaxpr.invars)))
    return inputs, tuple(map(equation, jaxpr.eqns)), tuple(map(atom, jaxpr.outvars))


def content_digest(constant: Array) -> Hashable:
    if isinstance(constant, jax.core.Tracer | jax.Ref):
        return id(constant)
    return describe_static(constant if isinstance(constant, jax.Array) else np.asarray(constant))


def digest(jaxpr: Jaxpr, consts: Sequence[Array]) -> str:
    """Like `fingerprint`, but the same in every process. It cannot see into Python callbacks."""
    text = "\n".join([*map(str, map(content_digest, consts)), *_lines(jaxpr)])
    return hashlib.sha256(text.encode()).hexdigest()


def _lines(jaxpr: Jaxpr) -> Iterator[str]:
    numbers: dict[Atom, int] = {}

    def atom(x: Atom) -> Hashable:
        return (
            content_digest(x.val) if isinstance(x, Literal) else numbers.setdefault(x, len(numbers))
        )

    def atoms(items: Sequence[Atom]) -> str:
        return " ".join(f"{x.aval.str_short()}:{atom(x)}" for x in items)

    def parameter(value: object) -> Iterator[str]:
        if (inner := open_jaxpr(value)) is not None:
            yield digest(inner, getattr(value, "consts", ()))
        elif isinstance(value, tuple | list):
            yield "(" + ",".join(text for item in value for text in parameter(item)) + ")"
        elif not callable(value):
            yield describe_static(value)

    yield atoms([*jaxpr.constvars, *jaxpr.invars])
    for eqn in jaxpr.eqns:
        yield f"{eqn.primitive.name} {atoms([*eqn.invars, *eqn.outvars])}"
        for name, value in sorted(eqn.params.items()):
            # Names and placements have no bearing on the values.
            if (
                name != "name"
                and name not in DERIVATIVE_RULES
                and not name.endswith(("sharding", "shardings", "mesh", "layouts"))
            ):
                yield from parameter(value)
    yield atoms(jaxpr.outvars)
