"""Marking where a solver looks at its whole batch, to ask whether any row has work left.

Equinox's solvers do that only to skip work, and give each row the result that it has by itself. So
a map may answer the question for each row.
"""

import functools
from typing import Any

import jax
import numpy as np

from ..._base import _compat
from ..._jaxprs import _walk
from ..._jaxprs._walk import Equation, Jaxpr
from .._ir._graph import Op, Region, Shape, Type, Value

# With the name of a reducer, the target of the custom call that stands for such a question.
TARGET = "parajax.over_batch."
_REDUCERS = {"unvmap_any": "or", "unvmap_all": "and", "unvmap_max": "maximum"}


def marked(closed: Jaxpr) -> Jaxpr:
    """The jaxpr with a custom call for each question. It stays the same object if it has none."""
    done: dict[int, Any] = {}

    def equation(eqn: Equation) -> Equation:
        if eqn.primitive.name in _REDUCERS and _is_of_a_batch(eqn):
            call = _call(_REDUCERS[eqn.primitive.name], eqn.invars[0].aval, eqn.outvars[0].aval)
            return call.replace(invars=eqn.invars, outvars=eqn.outvars, source_info=eqn.source_info)
        is_same = all(rewritten(x) is x for x in _walk.holders(eqn))
        return eqn if is_same else _walk.with_holders(eqn, rewritten)

    def rewritten(holder: Any) -> Any:
        if id(holder) not in done:
            old = _compat.open_jaxpr(holder).eqns
            eqns = list(map(equation, old))
            is_same = all(x is y for x, y in zip(eqns, old, strict=True))
            done[id(holder)] = (
                holder if is_same else _walk.changed(holder, lambda x: x.replace(eqns=eqns))
            )
        return done[id(holder)]

    return rewritten(closed)


def _is_of_a_batch(eqn: Equation) -> bool:
    (x,), (y,) = eqn.invars, eqn.outvars
    return x.aval.size > 1 and x.aval.dtype == y.aval.dtype and _compat.is_from_a_solver(eqn)


@functools.lru_cache(maxsize=64)
def _call(reducer: str, operand: Any, result: Any) -> Equation:
    call = jax.ffi.ffi_call(TARGET + reducer, jax.ShapeDtypeStruct((), result.dtype))
    (eqn,) = jax.make_jaxpr(call)(jax.ShapeDtypeStruct(operand.shape, operand.dtype)).eqns
    return eqn


def as_reduction(target: str, x: Value, shape: Shape) -> list[Op]:
    """The operations for such a custom call."""
    reducer, type_ = target.removeprefix(TARGET), Type((), x.dtype)
    neutral = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else reducer == "and"
    start = Op("constant", [], [type_], {"value": np.array(neutral, x.dtype)})
    step = Op(reducer, params := [Value(*type_), Value(*type_)], [type_])
    attributes = {"dimensions": tuple(range(len(shape))), "of_solver": True}
    region = Region(params, [step], step.outputs)
    return [start, Op("reduce", [x, *start.outputs], [type_], attributes, [region], [shape, ()])]
