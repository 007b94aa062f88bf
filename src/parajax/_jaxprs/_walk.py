"""Reading jaxprs: their nesting, what is live in them, and where an equation was written."""

import linecache
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from jax.extend import source_info_util
from jax.extend.core import Literal
from jax.interpreters import partial_eval

from .._base._arrays import Shape
from .._base._compat import JAXPR_CLASSES, ClosedJaxpr, effect_kind, open_jaxpr

# These classes differ between the supported versions of JAX.
Jaxpr: TypeAlias = Any
Equation: TypeAlias = Any
Atom: TypeAlias = Any  # a variable or a literal

LOOPS = ("while", "scan")
_SEQUENCES = (tuple, list)


def holders(eqn: Equation) -> Iterator[Any]:
    """The parameters that are jaxprs, with or without constants."""
    for value in eqn.params.values():
        for item in value if isinstance(value, _SEQUENCES) else (value,):
            if isinstance(item, JAXPR_CLASSES):
                yield item


def inner_jaxprs(eqn: Equation) -> list[Jaxpr]:
    return list(map(open_jaxpr, holders(eqn)))


def with_holders(eqn: Equation, change: Callable[[Any], Any]) -> Equation:
    """`eqn` with each of its `holders` changed."""

    def parameter(value: Any) -> Any:
        if isinstance(value, tuple) and any(open_jaxpr(item) is not None for item in value):
            return getattr(value, "_make", tuple)(map(parameter, value))
        return value if open_jaxpr(value) is None else change(value)

    return eqn.replace(params={name: parameter(value) for name, value in eqn.params.items()})


def with_inner(eqn: Equation, change: Callable[[Jaxpr], Jaxpr]) -> Equation:
    """`eqn` with each jaxpr that it holds changed."""
    return with_holders(eqn, lambda holder: changed(holder, change))


def changed(
    holder: Any, change: Callable[[Jaxpr], Jaxpr], constant: Callable[[Any], Any] = lambda x: x
) -> Any:
    """A holder with its jaxpr changed, and each of its constants."""
    if isinstance(holder, ClosedJaxpr):
        return ClosedJaxpr(change(holder.jaxpr), list(map(constant, holder.consts)))
    return change(holder)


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
        for holder in holders(eqn):
            yield from getattr(holder, "consts", ())
            yield from constants(open_jaxpr(holder))


def pruned(jaxpr: Jaxpr, wanted: Sequence[bool]) -> Jaxpr:
    """The same inputs, only what the `wanted` outputs need, and no callback for its own sake."""

    def quiet(eqn: Equation) -> Equation:
        kept = {x for x in eqn.effects if effect_kind(x) not in ("callback", "ordered")}
        if kept != eqn.effects:
            eqn = with_inner(eqn, lambda inner: pruned(inner, [True] * len(inner.outvars)))
        return eqn.replace(effects=kept)

    jaxpr = jaxpr.replace(eqns=list(map(quiet, jaxpr.eqns)))
    return partial_eval.dce_jaxpr(jaxpr, list(wanted), instantiate=True)[0]


def divided(
    jaxpr: Jaxpr, count: int, first: Sequence[Atom], second: Sequence[Atom]
) -> tuple[Jaxpr, Jaxpr]:
    """The equations that need only the first `count` inputs, and the others.

    The former give the results `first`, and then what else the latter need. Those take that, and
    what they need of the first inputs and results, before the other inputs, and give `second`.
    """
    later, eqns = set(map(id, jaxpr.invars[count:])), ([], [])  # type: ignore[var-annotated]
    for eqn in jaxpr.eqns:
        eqns[is_late := not later.isdisjoint(map(id, eqn.invars))].append(eqn)
        later.update(map(id, eqn.outvars if is_late else ()))
    used = (*(x for eqn in eqns[1] for x in eqn.invars), *second)
    passed = {id(x): x for x in used if id(x) not in later and not isinstance(x, Literal)}
    known = {*map(id, jaxpr.invars), *map(id, first)}
    results = [*first, *(x for key, x in passed.items() if key not in known)]
    return (
        jaxpr.replace(invars=jaxpr.invars[:count], eqns=eqns[0], outvars=results),
        jaxpr.replace(
            invars=[*passed.values(), *jaxpr.invars[count:]], eqns=eqns[1], outvars=list(second)
        ),
    )


def without_unused(jaxpr: Jaxpr, wanted: Sequence[bool], kept: int) -> tuple[Jaxpr, list[bool]]:
    """Only the `wanted` outputs, and the inputs that they need or that are among the first `kept`.

    It also says which of the later inputs are left.
    """
    stays = [i < kept for i in range(len(jaxpr.invars))]
    jaxpr, needed = partial_eval.dce_jaxpr(jaxpr, list(wanted), instantiate=stays)
    return jaxpr, list(needed[kept:])


def needed_inputs(jaxpr: Jaxpr, wanted: Sequence[bool]) -> list[bool]:
    return list(partial_eval.dce_jaxpr(jaxpr, list(wanted))[1])


def called_jaxpr(eqn: Equation) -> Jaxpr | None:
    """The jaxpr that `eqn` runs once on its own inputs, as `jit` does, if it is such a call."""
    inner = inner_jaxprs(eqn)
    if len(inner) != 1 or eqn.primitive.name in (*LOOPS, "cond", "reduce", "reduce_window"):
        return None
    same = list(map(shape_of, [*inner[0].invars, *inner[0].outvars])) == list(
        map(shape_of, [*eqn.invars, *eqn.outvars])
    )
    return inner[0] if same else None


def scan_counts(scan: Equation) -> tuple[int, int]:
    """How many of its operands are constants, and how many are carried. The rest are sliced."""
    (body,) = inner_jaxprs(scan)
    given, carried = (
        sum(len(shape_of(a)) == len(shape_of(b)) for a, b in zip(outer, inner, strict=True))
        for outer, inner in ((scan.invars, body.invars), (scan.outvars, body.outvars))
    )
    return given - carried, carried


def shape_of(atom: Atom) -> Shape:
    return tuple(getattr(atom.aval, "shape", ()))


def quote(eqn: Equation) -> str:
    return quote_source(eqn.source_info)


def quote_source(source_info: Any) -> str:
    """The user's file and line, and what stands there."""
    place = source_info_util.summarize(source_info)
    match = re.match(r"(.+?):(\d+)(?::\d+)?(?: \(.*\))?$", place)
    if match is None:
        return place or "an unknown line"
    line = linecache.getline(match[1], int(match[2])).strip()
    return f"{match[1]}:{match[2]}" + (f" ({line})" if line else "")
