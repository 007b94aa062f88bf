"""Reading jaxprs: their nesting, what is live in them, and where an equation was written."""

import linecache
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from jax.extend import source_info_util
from jax.extend.core import Literal

from .._base._arrays import Shape
from .._base._compat import ClosedJaxpr, open_jaxpr
from .._base._messages import is_library_file

# These classes differ between the supported versions of JAX.
Jaxpr: TypeAlias = Any
Equation: TypeAlias = Any
Atom: TypeAlias = Any  # a variable or a literal

LOOPS = ("while", "scan")
_SOLVERS = re.compile(r"[/\\](equinox|diffrax|lineax|optimistix)[/\\]")
# Equinox's thin wrappers, which act for whoever called them.
_WRAPPERS = re.compile(r"[/\\]equinox[/\\]_(unvmap|ad|module[/\\]\w+)\.py$")


def _holders(eqn: Equation) -> Iterator[Any]:
    for value in eqn.params.values():
        for item in value if isinstance(value, tuple | list) else [value]:
            if open_jaxpr(item) is not None:
                yield item


def inner_jaxprs(eqn: Equation) -> list[Jaxpr]:
    return list(map(open_jaxpr, _holders(eqn)))


def with_inner(
    eqn: Equation, change: Callable[[Jaxpr], Jaxpr], constant: Callable[[Any], Any] = lambda x: x
) -> Equation:
    """`eqn` with each jaxpr that it holds changed, and each constant of such a jaxpr."""

    def parameter(value: Any) -> Any:
        if isinstance(value, ClosedJaxpr):
            return ClosedJaxpr(change(value.jaxpr), list(map(constant, value.consts)))
        if isinstance(value, tuple) and any(open_jaxpr(item) is not None for item in value):
            return getattr(value, "_make", tuple)(map(parameter, value))
        return value if open_jaxpr(value) is None else change(value)

    return eqn.replace(params={name: parameter(value) for name, value in eqn.params.items()})


def all_equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in inner_jaxprs(eqn):
            yield from all_equations(inner)


def constants(jaxpr: Jaxpr) -> Iterator[Any]:
    """The literals of `jaxpr`, and all constants of the jaxprs within it."""
    yield from (x.val for x in jaxpr.outvars if isinstance(x, Literal))
    for eqn in jaxpr.eqns:
        yield from (x.val for x in eqn.invars if isinstance(x, Literal))
        for holder in _holders(eqn):
            yield from getattr(holder, "consts", ())
            yield from constants(open_jaxpr(holder))


def variables(atoms: Iterable[Atom]) -> list[Atom]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def live_variables(jaxpr: Jaxpr, used: Sequence[bool] | None = None) -> set[Atom]:
    """The variables of `jaxpr` on which its `used` outputs (by default, all) depend."""
    used = [True] * len(jaxpr.outvars) if used is None else used
    live = set(variables(var for var, keep in zip(jaxpr.outvars, used, strict=True) if keep))
    for eqn in reversed(jaxpr.eqns):
        if live.isdisjoint(eqn.outvars):
            continue
        inputs = eqn.invars
        if (callee := called_jaxpr(eqn)) is not None:
            inside = live_variables(callee, [var in live for var in eqn.outvars])
            inputs = [a for a, b in zip(inputs, callee.invars, strict=True) if b in inside]
        live.update(variables(inputs))
    return live


def called_jaxpr(eqn: Equation) -> Jaxpr | None:
    """The jaxpr that `eqn` runs once on its own inputs, as `jit` does, if it is such a call."""
    inner = inner_jaxprs(eqn)
    if len(inner) != 1 or eqn.primitive.name in (*LOOPS, "cond", "reduce", "reduce_window"):
        return None
    same = list(map(shape_of, [*inner[0].invars, *inner[0].outvars])) == list(
        map(shape_of, [*eqn.invars, *eqn.outvars])
    )
    return inner[0] if same else None


def shape_of(atom: Atom) -> Shape:
    return tuple(getattr(atom.aval, "shape", ()))


def is_callback(eqn: Equation) -> bool:
    """Whether `eqn` runs Python, for any other purpose than raising Equinox's errors."""
    return "callback" in eqn.primitive.name and not raises_for_equinox(eqn)


def raises_for_equinox(eqn: Equation) -> bool:
    return bool(re.search(r"equinox[/\\]_errors\.py$", author(eqn)))


def author(eqn: Equation) -> str:
    """The file, outside JAX, whose code asked for `eqn`."""
    traceback = eqn.source_info.traceback
    files = (code.co_filename for code in (traceback.raw_frames()[0] if traceback else ()))
    return next((x for x in files if not is_library_file(x) and not _WRAPPERS.search(x)), "")


def is_from_a_solver(eqn: Equation) -> bool:
    """Whether Equinox or a solver built on it wrote `eqn`, for its own loops."""
    return bool(_SOLVERS.search(author(eqn)))


def is_under_vmap(eqn: Equation) -> bool:
    return any(
        type(entry).__name__ == "Transform" and entry.name == "vmap"
        for entry in eqn.source_info.name_stack.stack
    )


def quote(eqn: Equation) -> str:
    """The user's file and line, and what stands there."""
    place = source_info_util.summarize(eqn.source_info)
    match = re.match(r"(.+?):(\d+)(?::\d+)?(?: \(.*\))?$", place)
    if match is None:
        return place or "an unknown line"
    line = linecache.getline(match[1], int(match[2])).strip()
    return f"{match[1]}:{match[2]}" + (f" ({line})" if line else "")
