"""The warning for a line of the user's code that keeps compiling, which says what changes."""

import dataclasses
import functools
import inspect
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal

from .._base import _leaves
from .._base._cache import RecentCache
from .._base._messages import callers_line, warn_at_caller
from .._jaxprs import _walk
from .._jaxprs._fingerprint import of_operation
from ._front_end import FrontEnd

# The compiles before the warning. A sweep over shapes or settings may well mean to have several.
_MOST_UNMEANT, _MOST_MEANT = 8, 16


class _Step(NamedTuple):
    name: str
    numbers: list[str]
    parameters: int  # hashed
    source: Any


class _Sketch(NamedTuple):
    """Enough of a traced call to tell how another differs. It keeps none of its arrays alive."""

    types: dict[str, object]  # of one row, by argument
    statics: dict[str, int]  # hashed
    steps: list[_Step]

    @classmethod
    def of(cls, front: FrontEnd) -> "_Sketch":
        structure, statics = front.flat.structure, front.flat.statics
        pairs = zip(structure.statics, statics, strict=True)
        return cls(
            {leaf.name: x for leaf, x in zip(structure.operands, front.inputs, strict=False)},
            {leaf.name: hash(_leaves.static_key(x)) for leaf, x in pairs if not callable(x)},
            list(map(_step, _walk.all_equations(front.first.jaxpr))),
        )


def _step(eqn: _walk.Equation) -> _Step:
    literals = (x.val for x in eqn.invars if isinstance(x, Literal) and not _walk.shape_of(x))
    parameters = hash(tuple(of_operation(_walk.with_holders(eqn, lambda _: None))))
    return _Step(
        eqn.primitive.name, [str(np.asarray(x)) for x in literals], parameters, eqn.source_info
    )


@dataclasses.dataclass
class _History:
    last: _Sketch
    program: Hashable
    compiles: int = 1


_histories: RecentCache[_History] = RecentCache(64)
_warned_lines: set[Hashable] = set()


def note(front: FrontEnd) -> None:
    """Count a call that had to compile. One that only has a new number of rows does not count."""
    func = inspect.unwrap(front.flat.func)
    while isinstance(func, functools.partial):
        func = inspect.unwrap(func.func)
    code: object = getattr(func, "__code__", type(func))
    key = (line := callers_line()), code, repr(front.flat.options)
    history = _histories.get(key)
    if line in _warned_lines or (history is not None and history.program == front.program_hash):
        return
    sketch = _Sketch.of(front)
    if history is None:
        _histories.put(key, _History(sketch, front.program_hash))
        return
    cause, most = _change(history.last, sketch)
    history.last, history.program = sketch, front.program_hash
    history.compiles += 1
    if history.compiles >= most:
        _warned_lines.add(line)
        warn_at_caller(
            f"this line has compiled `{front.flat.name}` {history.compiles} times, because {cause}"
        )


def _change(old: _Sketch, new: _Sketch) -> tuple[str, int]:
    """What has changed, with the remedy, and how many compiles that excuses."""
    remedy = "Pass it as an argument, with None in in_axes, or close over it as a JAX array."
    if name := next((x for x in new.statics if new.statics[x] != old.statics.get(x)), None):
        cause = f"the static argument `{name}` changes. If it sets no shape, let it be traced."
        return cause, _MOST_MEANT
    if name := next((x for x in new.types if new.types[x] != old.types.get(x)), None):
        return f"the shape or dtype of `{name}` changes. Pad it to a few sizes.", _MOST_MEANT
    if [x.name for x in old.steps] != [x.name for x in new.steps]:
        return "its steps change. Write a loop of changing length with jax.lax.", _MOST_MEANT
    for a, b in zip(old.steps, new.steps, strict=True):
        if a.numbers != b.numbers:
            was, now = (", ".join(x.numbers) for x in (a, b))
            where = _walk.quote_source(b.source)
            return (
                f"a Python number changes, from {was} to {now}, at {where}. {remedy}",
                _MOST_UNMEANT,
            )
        if a.parameters != b.parameters:
            where = _walk.quote_source(b.source)
            if "callback" in b.name:
                return f"the callback at {where} is new each time. Define it once.", _MOST_UNMEANT
            return f"a size or setting changes at {where}. Keep to a few values.", _MOST_MEANT
    return (
        "it closes over a changing array that is part of its program: indices, a sparse matrix, "
        "one with a new shape, or one inside a jitted function. Pass it as an argument, with None "
        "in in_axes."
    ), _MOST_UNMEANT
