"""The digest of a traced program, which a checkpoint stores. Its bytes must never change.

Unlike a fingerprint, it is the same in every process. It cannot see into Python callbacks.
"""

import hashlib
from collections.abc import Hashable, Iterator, Sequence

import jax
import numpy as np
from jax.extend.core import Literal, Var

from .._base import _processes
from .._base._arrays import Array
from .._base._compat import DERIVATIVE_RULES, open_jaxpr
from .._base._describe import describe_static
from .._base._leaves import is_key
from .._call._front_end import Trace
from .._jaxprs._walk import Atom, Jaxpr


def digest(trace: Trace) -> str:
    """Of a batch's trace. The first release gave a function the rows' numbers too."""
    jaxpr, count = trace.jaxpr, len(trace.consts)
    numbers = Var(jax.core.ShapedArray((trace.rows,), np.int32))
    invars = [*jaxpr.invars[:count], numbers, *jaxpr.invars[count:]]
    consts = [x[...] if isinstance(x, jax.Ref) else x for x in trace.consts]
    return _digest(jaxpr.replace(invars=invars), consts)


def _content(x: Array) -> str:
    if not isinstance(x, jax.Array):
        return describe_static(np.asarray(x))
    return describe_static(_processes.to_host(jax.random.key_data(x) if is_key(x.dtype) else x))


def _digest(jaxpr: Jaxpr, consts: Sequence[Array]) -> str:
    text = "\n".join([*map(_content, consts), *_lines(jaxpr)])
    return hashlib.sha256(text.encode()).hexdigest()


def _lines(jaxpr: Jaxpr) -> Iterator[str]:
    numbers: dict[Atom, int] = {}

    def atom(x: Atom) -> Hashable:
        return _content(x.val) if isinstance(x, Literal) else numbers.setdefault(x, len(numbers))

    def atoms(items: Sequence[Atom]) -> str:
        return " ".join(f"{x.aval.str_short()}:{atom(x)}" for x in items)

    def parameter(value: object) -> Iterator[str]:
        if (inner := open_jaxpr(value)) is not None:
            yield _digest(inner, getattr(value, "consts", ()))
        elif isinstance(value, tuple | list):
            yield "(" + ",".join(text for item in value for text in parameter(item)) + ")"
        elif not callable(value):
            yield describe_static(value)

    yield atoms([*jaxpr.constvars, *jaxpr.invars])
    for eqn in jaxpr.eqns:
        yield f"{eqn.primitive.name} {atoms([*eqn.invars, *eqn.outvars])}"
        for name, value in sorted(eqn.params.items()):
            # Names and placements have no bearing on the values.
            if (
                name != "name"
                and name not in DERIVATIVE_RULES
                and not name.endswith(("sharding", "shardings", "mesh", "layouts"))
            ):
                yield from parameter(value)
    yield atoms(jaxpr.outvars)
