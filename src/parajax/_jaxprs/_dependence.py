"""Which of a jaxpr's inputs each of its values depends on, through loops, branches and calls.

Each input has a set of labels, as the bits of an integer. A value has those of all its sources.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from jax.extend.core import Literal

from .._base._cache import cached_weakly
from . import _walk
from ._walk import Atom, Equation, Jaxpr

Labels: TypeAlias = Sequence[int]

_UNKNOWN = 1  # the label of what a compiler cannot know


def labelled(jaxpr: Jaxpr, inputs: Labels) -> Iterator[tuple[Equation, Labels, Labels]]:
    """Each equation, however deep, with the labels of its operands and of its results."""
    left, seen = [(jaxpr, inputs)], set()
    while left:
        jaxpr, inputs = left.pop()
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        for eqn in jaxpr.eqns:
            inner, results = _flow(eqn, operands := _read(known, eqn.invars))
            known.update(zip(eqn.outvars, results, strict=True))
            yield eqn, operands, results
            for body, labels in inner:
                if (key := (id(body), *labels)) not in seen:
                    seen.add(key)
                    left.append((body, labels))


def known_indices(jaxpr: Jaxpr, consts: int) -> frozenset[int]:
    """Of its first so many inputs, the arrays from which alone it computes indices.

    A compiler that sees those can leave out their checks, and keep what they pick in registers.
    """
    inputs = [
        1 << place + 1 if place < consts and _may_be_indices(x.aval) else _UNKNOWN
        for place, x in enumerate(jaxpr.invars)
    ]
    found = 0
    for eqn, operands, _ in labelled(jaxpr, inputs) if union(inputs) > _UNKNOWN else ():
        name = eqn.primitive.name
        if name == "gather" or name.startswith("scatter"):
            found |= 0 if operands[1] & _UNKNOWN else operands[1]
    return frozenset(place for place in range(consts) if found >> place + 1 & 1)


def _may_be_indices(aval: Any) -> bool:
    """Whether it is an array of bools or signed integers. Unsigned ones are likely a PRNG key."""
    return getattr(aval.dtype, "kind", "") in ("i", "b") and aval.size > 1


def union(labels: Labels) -> int:
    return functools.reduce(operator.or_, labels, 0)


def _read(known: dict[Atom, int], atoms: Sequence[Atom]) -> list[int]:
    return [0 if isinstance(x, Literal) else known.get(x, 0) for x in atoms]


@cached_weakly
def _sources(jaxpr: Jaxpr) -> list[list[int]]:
    """For each output, the places of the inputs that it depends on."""
    known = {x: 1 << place for place, x in enumerate(jaxpr.invars)}
    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, _flow(eqn, _read(known, eqn.invars))[1], strict=True))
    return [[i for i in range(x.bit_length()) if x >> i & 1] for x in _read(known, jaxpr.outvars)]


def of_results(jaxpr: Jaxpr, inputs: Labels) -> list[int]:
    return [union([inputs[i] for i in places]) for places in _sources(jaxpr)]


def _flow(eqn: Equation, operands: Labels) -> tuple[list[tuple[Jaxpr, Labels]], Labels]:
    """The labels that the jaxprs within an equation are given, and those of its results."""
    name, inner = eqn.primitive.name, _walk.inner_jaxprs(eqn)
    if name == "cond":
        index, *rest = operands
        columns = zip(*(of_results(x, rest) for x in inner), strict=True)
        return [(x, rest) for x in inner], [index | union(column) for column in columns]
    if name == "while":
        cond, body = (eqn.params[x].jaxpr for x in ("cond_jaxpr", "body_jaxpr"))
        first, second = eqn.params["cond_nconsts"], len(operands) - len(eqn.outvars)
        state, new = None, list(operands[second:])
        while new != state:
            state = new
            given = [(cond, [*operands[:first], *state]), (body, [*operands[first:second], *state])]
            (goes_on,), stepped = (of_results(*pair) for pair in given)
            new = [a | b | goes_on for a, b in zip(state, stepped, strict=True)]
        return list(given), new
    if name == "scan":
        consts, carried = _walk.scan_counts(eqn)
        labels, new = None, list(operands)
        while new != labels:
            labels, stepped = new, of_results(inner[0], new)
            state = list(map(operator.or_, labels[consts:], stepped[:carried]))
            new = [*labels[:consts], *state, *labels[consts + carried :]]
        return [(inner[0], new)], [*new[consts : consts + carried], *stepped[carried:]]
    if inner and "scatter" not in name and (callee := _walk.called_jaxpr(eqn)) is not None:
        return [(callee, operands)], of_results(callee, operands)
    every = union(operands)
    return [(x, [every] * len(x.invars)) for x in inner], [every] * len(eqn.outvars)
