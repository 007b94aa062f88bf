"""Showing that a function which takes its batch apart treats every row alike.

A Python loop over the rows, or `lax.map` with a batch size, has other steps for each number of
rows, so two traces cannot be compared step by step. Here each array is described by the rows along
its leading axes, and by a formula that says what it holds for one of them.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import Literal

from .._base._arrays import HostArray
from . import _axes, _walk
from ._walk import Atom, Equation, Jaxpr, shape_of

_ANY_ROW = -1


class _Part(NamedTuple):
    rows: HostArray  # a row's number at each place of the leading axes; `_ANY_ROW` if shared
    formula: int


class _NotShownError(Exception):
    pass


class Formulas:
    """Numbers the formulas, so that those of several traces can be compared."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def of(
        self, jaxpr: Jaxpr, names: Sequence[Hashable], mapped: Sequence[bool], rows: int
    ) -> list[int] | None:
        """The formula for each output's rows, or None if those are not all alike and in order."""
        every, none = np.arange(rows), np.array(_ANY_ROW)
        pairs = zip(names, mapped, strict=True)
        try:
            outputs = self._run(jaxpr, [self._part(every if m else none, x) for x, m in pairs])
        except _NotShownError:
            return None
        in_order = all(
            any(np.array_equal(x.rows, y) for y in (every, np.full(rows, _ANY_ROW)))
            for x in outputs
        )
        return [x.formula for x in outputs] if in_order else None

    def _part(self, rows: HostArray, *formula: Hashable) -> _Part:
        return _Part(rows, self._numbers.setdefault(formula, len(self._numbers)))

    def _run(self, jaxpr: Jaxpr, arguments: Sequence[_Part]) -> list[_Part]:
        known = dict(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Atom) -> _Part:
            if isinstance(atom, Literal):
                return self._part(
                    np.array(_ANY_ROW), np.asarray(atom.val).tobytes(), atom.aval.str_short()
                )
            if atom not in known:
                raise _NotShownError
            return known[atom]

        for eqn in jaxpr.eqns:
            known.update(
                zip(eqn.outvars, self._equation(eqn, list(map(read, eqn.invars))), strict=True)
            )
        return list(map(read, jaxpr.outvars))

    def _equation(self, eqn: Equation, inputs: list[_Part]) -> list[_Part]:
        if (callee := _walk.called_jaxpr(eqn)) is not None:
            return self._run(callee, inputs)
        if eqn.primitive.name == "scan" and any(x.rows.ndim for x in inputs):
            return self._map(eqn, inputs)
        if (moved := _rearrange(eqn, inputs)) is not None:
            return [_Part(rows, inputs[0].formula) for rows in moved]
        own = [x.rows for x in inputs if x.rows.ndim or x.rows != _ANY_ROW] or [np.array(_ANY_ROW)]
        depth, params = own[0].ndim, dict(eqn.params)
        if any(not np.array_equal(rows, own[0]) for rows in own):
            raise _NotShownError
        for place, (x, atom) in enumerate(zip(inputs, eqn.invars, strict=True) if depth else ()):
            touched = _axes.touched(eqn, place) if shape_of(atom) else ()
            alike = eqn.primitive.name in _axes.ELEMENTWISE or params.keys() & {"axes", "axis"}
            shared_rows = not x.rows.ndim and math.prod(shape_of(atom)[:depth]) > 1
            if (
                not alike
                or touched is None
                or shared_rows
                or any(i in touched for i in range(depth))
            ):
                raise _NotShownError
        if any(shape_of(x)[:depth] != own[0].shape for x in eqn.outvars):
            raise _NotShownError
        for name in params.keys() & {"axes", "axis"} if depth else ():
            params[name] = (
                tuple(i - depth for i in params[name]) if name == "axes" else params[name] - depth
            )
        step = eqn.primitive.name, repr(sorted(params.items())), *(x.formula for x in inputs)
        return [self._part(own[0], step, place) for place in range(len(eqn.outvars))]

    def _map(self, eqn: Equation, inputs: list[_Part]) -> list[_Part]:
        (body,) = _walk.inner_jaxprs(eqn)
        pairs = zip([*eqn.invars, *eqn.outvars], [*body.invars, *body.outvars], strict=True)
        sliced = [len(shape_of(a)) > len(shape_of(b)) for a, b in pairs]
        rows = next(x.rows for x in inputs if x.rows.ndim)
        given = zip(inputs, sliced, strict=False)
        if not all(sliced[len(inputs) :]) or any(
            not np.array_equal(x.rows, rows if is_sliced else _ANY_ROW) for x, is_sliced in given
        ):
            raise _NotShownError
        first = [_Part(rows[0, ...], x.formula) if x.rows.ndim else x for x in inputs]
        results = self._run(body, first)
        if any(not np.array_equal(x.rows, rows[0]) for x in results):
            raise _NotShownError
        return [_Part(rows, x.formula) for x in results]


def _rearrange(eqn: Equation, inputs: list[_Part]) -> list[HostArray] | None:
    """The rows of each output, if `eqn` only takes rows apart or puts them together."""
    name, params = eqn.primitive.name, eqn.params
    if not inputs or len({(x.formula, x.rows.ndim) for x in inputs}) > 1:
        return None
    rows, before = inputs[0].rows, shape_of(eqn.invars[0])
    tail, after = before[rows.ndim :], shape_of(eqn.outvars[0]) if eqn.outvars else ()
    lead = after[: len(after) - len(tail)]
    if (*lead, *tail) != after:
        return None
    axis = params.get("axis", params.get("dimension"))
    if name == "stack" and axis == 0:
        return [np.stack([x.rows for x in inputs])]
    if name == "broadcast_in_dim" and lead == (1, *rows.shape):
        return (
            [rows[None]] if params["broadcast_dimensions"] == tuple(range(1, len(after))) else None
        )
    if not rows.ndim:
        return None
    if name in ("reshape", "squeeze") and math.prod(lead) == rows.size:
        return None if name == "reshape" and params["dimensions"] else [rows.reshape(lead)]
    if name == "slice":
        steps = params["strides"] or (1,) * len(before)
        return [
            rows[
                tuple(map(slice, params["start_indices"], params["limit_indices"], steps))[
                    : rows.ndim
                ]
            ]
        ]
    if axis == 0 and name in ("concatenate", "unstack", "split"):
        if name == "concatenate":
            return [np.concatenate([x.rows for x in inputs])]
        return (
            list(map(np.asarray, rows))
            if name == "unstack"
            else np.split(rows, np.cumsum(params["sizes"])[:-1])
        )
    return None
