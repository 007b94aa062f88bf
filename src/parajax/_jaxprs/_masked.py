"""Recognising a loop that was batched by hand, and that leaves its finished rows as they are.

while any(p(state)):
    state = where(p(state), step(state), state)
"""

from collections.abc import Hashable, Sequence

from jax.extend.core import Literal

from . import _walk
from ._walk import Atom, Equation, Jaxpr


def masked_state(loop: Equation) -> tuple[Atom | None, set[int]]:
    """The condition's flags for each row, if it has them, and the state that they guard."""
    cond, body = (loop.params[name].jaxpr for name in ("cond_jaxpr", "body_jaxpr"))
    first, second = loop.params["cond_nconsts"], loop.params["body_nconsts"]
    consts = [_leaf(x) for x in loop.invars[: first + second]]
    state: list[Hashable] = [("state", i) for i in range(len(loop.outvars))]
    last = next((eqn for eqn in cond.eqns if cond.outvars[0] in eqn.outvars), None)
    if last is None or last.primitive.name != "reduce_or":
        return None, set()
    terms, tested = _Terms(), cond.replace(outvars=last.invars)
    (flags,) = terms.of(tested, [*consts[:first], *state])
    kept = set()
    for place, term in enumerate(terms.of(body, [*consts[first:], *state])):
        name, _, operands = terms.definitions.get(term, ("", "", ()))
        if name == "select_n" and (terms.bare(operands[0]), operands[1]) == (flags, state[place]):
            kept.add(place)
    read = {i for i, needed in enumerate(_walk.needed_inputs(tested, [True])[first:]) if needed}
    return (last.invars[0], kept) if read <= kept else (None, set())


def _leaf(atom: Atom) -> Hashable:
    return ("literal", repr(atom.val)) if isinstance(atom, Literal) else atom


class _Terms:
    """Gives equal numbers to values that are computed in the same way."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self.definitions: dict[Hashable, tuple[str, str, tuple[Hashable, ...]]] = {}

    def of(self, jaxpr: Jaxpr, arguments: Sequence[Hashable]) -> list[Hashable]:
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        for eqn in jaxpr.eqns:
            operands = tuple(known.get(_leaf(x), _leaf(x)) for x in eqn.invars)
            if (callee := _walk.called_jaxpr(eqn)) is not None:
                known.update(zip(eqn.outvars, self.of(callee, operands), strict=True))
                continue
            for place, var in enumerate(eqn.outvars):
                definition = eqn.primitive.name, f"{place}{eqn.params}", operands
                known[var] = self._numbers.setdefault(definition, len(self._numbers))
                self.definitions[known[var]] = definition
        return [known.get(_leaf(x), _leaf(x)) for x in jaxpr.outvars]

    def bare(self, term: Hashable) -> Hashable:
        """What a term is a broadcast of."""
        while self.definitions.get(term, ("",))[0] == "broadcast_in_dim":
            term = self.definitions[term][2][0]
        return term
