"""Taking large constants out of a traced function, so that its kernel reads them where they are.

StableHlo, they would be copied, printed, hashed and stored with the code.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, Var

from ..._base._arrays import Array
from ..._base._compat import ClosedJaxpr, open_jaxpr
from ..._jaxprs import _walk
from ..._jaxprs._walk import Atom, Equation, Jaxpr
from .._ir._graph import Data

# With an array's number, the target of the custom call that stands for it.
TARGET = "parajax.data."

# Passes make use of the constants that they see, so these many bytes stay, and all small ones.
_MOST_KEPT_BYTES, _SMALL_BYTES = 1 << 20, 1 << 12


def without_data(closed: Jaxpr) -> tuple[Jaxpr, list[Data]]:
    """The jaxpr with a custom call in place of each large constant, and those constants."""
    finder = _Finder()
    return finder.rewritten(closed), finder.data


class _Finder:
    def __init__(self) -> None:
        self.data: list[Data] = []
        self._room = _MOST_KEPT_BYTES
        self._numbers: dict[int, int | None] = {}  # by a constant's identity; None if it stays
        self._done: dict[int, Any] = {}

    def rewritten(self, holder: Any) -> Any:
        """A jaxpr, with or without constants. It stays the same object if it has no data."""
        if id(holder) not in self._done:
            self._done[id(holder)] = self._rewrite(holder)
        return self._done[id(holder)]

    def _rewrite(self, holder: Any) -> Any:
        jaxpr, calls = open_jaxpr(holder), list[Equation]()

        def is_taken(var: Atom, constant: Array) -> bool:
            if (number := self._number(constant, var.aval)) is not None:
                calls.append(_call(number, var))
            return number is not None

        def atom(x: Atom) -> Atom:
            is_array = isinstance(x, Literal) and _walk.shape_of(x)
            return var if is_array and is_taken(var := Var(x.aval), x.val) else x

        def equation(eqn: Equation) -> Equation:
            if any(self.rewritten(x) is not x for x in _walk.holders(eqn)):
                eqn = _walk.with_holders(eqn, self.rewritten)
            count, invars = len(calls), list(map(atom, eqn.invars))
            return eqn if len(calls) == count else eqn.replace(invars=invars)

        consts = zip(jaxpr.constvars, getattr(holder, "consts", ()), strict=False)
        kept = {var: x for var, x in consts if not is_taken(var, x)}
        eqns, outvars = list(map(equation, jaxpr.eqns)), list(map(atom, jaxpr.outvars))
        if not calls and all(new is old for new, old in zip(eqns, jaxpr.eqns, strict=True)):
            return holder
        new = functools.partial(jaxpr.replace, eqns=[*calls, *eqns], outvars=outvars)
        if not getattr(holder, "consts", ()):
            return ClosedJaxpr(new(), []) if isinstance(holder, ClosedJaxpr) else new()
        return ClosedJaxpr(new(constvars=list(kept)), list(kept.values()))

    def _number(self, constant: Array, aval: Any) -> int | None:
        if id(constant) not in self._numbers:
            is_plain = isinstance(getattr(aval, "dtype", None), np.dtype)
            size = aval.size * aval.dtype.itemsize if is_plain else 0
            if size <= max(self._room, _SMALL_BYTES):
                self._numbers[id(constant)], self._room = None, self._room - size
            else:
                self._numbers[id(constant)] = len(self.data)
                data = np.ascontiguousarray(constant, aval.dtype)
                self.data.append(data.copy() if data.flags.writeable else data)
        return self._numbers[id(constant)]


def _call(number: int, result: Atom) -> Equation:
    type_ = jax.ShapeDtypeStruct(result.aval.shape, result.aval.dtype)
    (eqn,) = jax.make_jaxpr(jax.ffi.ffi_call(f"{TARGET}{number}", type_))().eqns
    return eqn.replace(outvars=[result])
