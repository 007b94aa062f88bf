"""Telling when two traces are the same program."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from .._base._arrays import Array
from .._base._cache import cached_weakly
from .._base._compat import DERIVATIVE_RULES, equation_settings, open_jaxpr
from .._base._leaves import is_key, static_key
from ._freeze import LARGE_BYTES
from ._walk import Atom, Equation, Jaxpr


class Fingerprint:
    """A key that is hashed once. `data_bytes` are those of the large arrays that it keeps alive."""

    __slots__ = ("_hash", "data_bytes", "parts")

    def __init__(self, *parts: Hashable, data_bytes: int = 0) -> None:
        self.parts, self._hash = parts, hash(parts)
        inner = (x.data_bytes for x in parts if type(x) is Fingerprint)
        self.data_bytes: int = data_bytes + sum(inner)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is Fingerprint and (self._hash, self.parts) == (other._hash, other.parts)


def fingerprint(jaxpr: Jaxpr, consts: Sequence[Array] = ()) -> Fingerprint:
    """A key that is equal only for jaxprs that compute the same. Their derivatives may differ.

    What cannot be compared by value is compared by identity, which at worst costs a compile.
    """
    numbers: dict[Atom, int] = {}

    def atom(x: Atom) -> Hashable:
        own = of_constant(x.val) if isinstance(x, Literal) else numbers.setdefault(x, len(numbers))
        return x.aval, own

    inputs = tuple(map(atom, (*jaxpr.constvars, *jaxpr.invars)))
    steps = [
        Fingerprint(tuple(map(atom, (*eqn.invars, *eqn.outvars))), *of_operation(eqn))
        for eqn in jaxpr.eqns
    ]
    return Fingerprint(inputs, tuple(map(atom, jaxpr.outvars)), *map(of_constant, consts), *steps)


def of_operation(eqn: Equation) -> list[Hashable]:
    """All of an equation but its operands."""
    skipped = DERIVATIVE_RULES if eqn.primitive.name.startswith("custom_") else ("computation",)
    named = ((name, _parameter(x)) for name, x in eqn.params.items() if name not in skipped)
    return [eqn.primitive, equation_settings(eqn), *(part for pair in named for part in pair)]


def _parameter(value: Any) -> Hashable:
    if value is None or type(value) is int:
        return value
    if isinstance(value, tuple):
        parts = tuple(map(_parameter, value))
        is_plain = type(value) is tuple and Fingerprint not in map(type, parts)
        return parts if is_plain else Fingerprint(type(value), *parts)
    return static_key(value) if open_jaxpr(value) is None else _of_inner(value)


@cached_weakly
def _of_inner(holder: Any) -> Fingerprint:
    return fingerprint(open_jaxpr(holder), getattr(holder, "consts", ()))


def of_constant(x: Array) -> Hashable:
    """Its content or, if it is large or has none yet, its identity."""
    if isinstance(x, jax.core.Tracer | jax.Ref) or not getattr(x, "is_fully_addressable", True):
        return static_key([x]) if isinstance(x, jax.Ref) else static_key(x)
    if (size := getattr(x, "nbytes", 0)) >= LARGE_BYTES:
        return Fingerprint(static_key(x), data_bytes=size)
    data = np.asarray(jax.random.key_data(x) if is_key(getattr(x, "dtype", np.dtype(int))) else x)
    return data.dtype, data.shape, data.tobytes()
