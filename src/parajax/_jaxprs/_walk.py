"""Reading jaxprs: their nesting, what is live in them, and which axes hold rows."""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

from jax.extend.core import Literal

from .._base._compat import open_jaxpr

LOOPS = ("while", "scan")


def inner_jaxprs(eqn: Any) -> list[Any]:
    found = []
    for value in eqn.params.values():
        for item in value if isinstance(value, tuple | list) else [value]:
            if (jaxpr := open_jaxpr(item)) is not None:
                found.append(jaxpr)
    return found


def all_equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in inner_jaxprs(eqn):
            yield from all_equations(inner)


def variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def live_variables(jaxpr: Any, used: Sequence[bool] | None = None) -> set[Any]:
    """The variables of `jaxpr` on which its `used` outputs (by default, all) depend."""
    used = [True] * len(jaxpr.outvars) if used is None else used
    live = set(variables(var for var, keep in zip(jaxpr.outvars, used, strict=True) if keep))
    for eqn in reversed(jaxpr.eqns):
        if live.isdisjoint(eqn.outvars):
            continue
        inputs = eqn.invars
        if (callee := called_jaxpr(eqn)) is not None:
            inside = live_variables(callee, used_outputs(eqn, live))
            inputs = [a for a, b in zip(inputs, callee.invars, strict=True) if b in inside]
        live.update(variables(inputs))
    return live


def used_outputs(eqn: Any, live: Container[Any]) -> list[bool]:
    return [var in live for var in eqn.outvars]


def called_jaxpr(eqn: Any) -> Any:
    """The jaxpr that `eqn` runs once on its own inputs, as `jit` does, if it is such a call."""
    inner = inner_jaxprs(eqn)
    if len(inner) != 1 or eqn.primitive.name in LOOPS:
        return None
    same = len(inner[0].invars) == len(eqn.invars) and len(inner[0].outvars) == len(eqn.outvars)
    return inner[0] if same else None


def shape_of(atom: Any) -> tuple[int, ...]:
    return tuple(getattr(atom.aval, "shape", ()))


def size_of(atom: Any) -> int:
    return math.prod(shape_of(atom))


def bytes_of(atom: Any) -> int:
    return size_of(atom) * int(getattr(getattr(atom.aval, "dtype", None), "itemsize", 0))


def row_axes(atom: Any, probe: int) -> set[int]:
    """The axes that hold rows, in a trace for `probe` rows.

    `probe` is a prime that divides no axis of the arguments, so it marks the rows through
    transposes and reshapes.
    """
    return {i for i, size in enumerate(shape_of(atom)) if size and size % probe == 0}
