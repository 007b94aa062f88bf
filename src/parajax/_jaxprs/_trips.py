"""How many steps a loop takes, as far as its trace shows."""

import operator

import numpy as np
from jax.extend.core import Literal

from . import _walk
from ._guesses import UNKNOWN_STEPS
from ._sizes import Sizes
from ._walk import Atom, Equation, Jaxpr, shape_of


def steps_of(loop: Equation, sizes: Sizes) -> tuple[float, bool]:
    """The steps of a `scan` or a `while`, and whether that is more than a guess."""
    if loop.primitive.name == "scan":
        return (1, False) if sizes.runs_over_rows(loop) else (loop.params["length"], True)
    cond, body = (loop.params[name].jaxpr for name in ("cond_jaxpr", "body_jaxpr"))
    count = len(loop.outvars)
    counters = {
        place: step
        for place, (old, new) in enumerate(zip(body.invars[-count:], body.outvars, strict=False))
        if (step := _other_operand(body, new, "add", old))
    }
    for place, step in counters.items():
        start = _number(loop.invars[place - count])
        stop = _other_operand(cond, cond.outvars[0], "lt", cond.invars[place - count])
        if start is not None and stop is not None and step > 0:
            return max(-((start - stop) // step), 0), True
    walk = _longest_walk(body, {id(body.invars[place - count]) for place in counters})
    return max(UNKNOWN_STEPS, walk / 2), False


def _number(atom: Atom) -> int | None:
    is_number = isinstance(atom, Literal) and not shape_of(atom)
    return int(atom.val) if is_number and np.issubdtype(atom.aval.dtype, np.integer) else None


def _other_operand(jaxpr: Jaxpr, result: Atom, name: str, first: Atom) -> int | None:
    """The integer `n`, if `result` is `name(first, n)`."""
    found = (x for x in jaxpr.eqns if x.primitive.name == name and x.outvars[0] is result)
    return next((_number(x.invars[1]) for x in found if x.invars[0] is first), None)


def _longest_walk(body: Jaxpr, counters: set[int]) -> int:
    """The longest axis that a loop reads at a counter, as it does with a padded series."""
    longest = 0
    for eqn in body.eqns:
        name = eqn.primitive.name
        if counters.isdisjoint(map(id, eqn.invars)):
            continue
        if name in ("add", "sub", "select_n", "convert_element_type", "broadcast_in_dim"):
            counters.update(map(id, eqn.outvars))
        elif name in ("dynamic_slice", "gather"):
            axes = zip(shape_of(eqn.invars[0]), eqn.params["slice_sizes"], strict=True)
            longest = max([longest, *(n for n, size in axes if size == 1 and isinstance(n, int))])
    return longest


def is_uneven(loop: Equation, sizes: Sizes) -> bool:
    """Whether a loop's condition reads rows, directly or through its state."""
    if loop.primitive.name != "while":
        return False
    cond, body = (loop.params[name].jaxpr for name in ("cond_jaxpr", "body_jaxpr"))
    first, second = loop.params["cond_nconsts"], loop.params["body_nconsts"]
    needed = _walk.needed_inputs(cond, [True])
    read = needed[first:]
    used = [x for x, keep in zip(cond.invars, needed, strict=True) if keep]
    while not any(map(sizes.of, used)):
        needed = _walk.needed_inputs(body, read)
        used = [x for x, keep in zip(body.invars, needed, strict=True) if keep]
        more = list(map(operator.or_, read, needed[second:]))
        if more == read:
            return any(map(sizes.of, used))
        read = more
    return True
