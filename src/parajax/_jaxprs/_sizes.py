"""Which axes of a traced program grow with the number of rows."""

import enum
import functools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.core import Literal

from .._base._arrays import Array, Shape
from .._base._leaves import is_key
from ._walk import Atom, Equation, Jaxpr, all_equations, inner_jaxprs, shape_of

# For each axis that depends on the number of rows: its size for each row, or None if that is not
# a whole number.
Factors: TypeAlias = dict[int, int | None]

# Parameters that only repeat the shapes of their equation's arrays, or say where those lie.
_SHAPE_PARAMETERS = frozenset(
    "shape new_sizes limit_indices slice_sizes sizes result_avals out_avals feature_group_count "
    "batch_group_count ft_in ft_out".split()
)


@functools.cache
def symbol() -> Any:
    """The number of rows, in a trace that holds for any number."""
    return jax.export.symbolic_shape("rows")[0]


def is_symbolic(shape: Sequence[Any]) -> bool:
    return any(type(size) is not int and jax.export.is_symbolic_dim(size) for size in shape)


class Sizes:
    """Tells the axes of rows. `counts` are the atoms and equations that reveal their number."""

    def __init__(self, factors: Callable[[Atom], Factors]) -> None:
        self.factors = functools.lru_cache(maxsize=None)(factors)
        self.counts: set[int] = set()  # by `id`, since literals are not hashable
        self.over_rows: set[int] = set()  # the scans whose length follows the rows

    def of(self, atom: Atom) -> Factors:
        return {} if isinstance(atom, Literal) and not shape_of(atom) else self.factors(_Key(atom))

    def row_shape(self, atom: Atom) -> Shape:
        factors = self.of(atom)
        return tuple(factors[i] or 1 if i in factors else n for i, n in enumerate(shape_of(atom)))

    def size(self, atom: Atom) -> int:
        """Its elements for one row, or all of them if it has no rows."""
        return math.prod(self.row_shape(atom))

    def bytes(self, atom: Atom) -> int:
        return self.size(atom) * int(getattr(getattr(atom.aval, "dtype", None), "itemsize", 0))

    def runs_over_rows(self, scan: Equation) -> bool:
        return id(scan) in self.over_rows or is_symbolic([scan.params["length"]])


class _Key:
    """An atom by identity."""

    def __init__(self, atom: Atom) -> None:
        self.atom, self.aval = atom, atom.aval

    def __hash__(self) -> int:
        return id(self.atom)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and other.atom is self.atom


@functools.lru_cache(maxsize=1024)
def _factor(size: Any) -> int | None:
    try:
        factor, rest = divmod(size, symbol())
    except ValueError:  # it has other symbols
        return None
    return None if is_symbolic([factor, rest]) or rest else int(factor)


def symbolic() -> Sizes:
    """For a trace whose number of rows is `symbol()`."""
    return Sizes(lambda x: {i: _factor(n) for i, n in enumerate(shape_of(x)) if is_symbolic([n])})


def is_irregular(jaxpr: Jaxpr) -> bool:
    """Whether a symbolic trace has a size that is no multiple of the rows where that matters.

    A loop over groups of rows only guesses its remainder, and the rows of such an output have no
    one shape.
    """
    sizes = [eqn.params["length"] for eqn in all_equations(jaxpr) if eqn.primitive.name == "scan"]
    sizes += [size for x in jaxpr.outvars if symbol() in shape_of(x) for size in shape_of(x)]
    return any(is_symbolic([size]) and _factor(size) is None for size in sizes)


def guessed(rows: int) -> Sizes:
    """Good enough for costs: an axis holds rows if their number divides it. A prime is best."""
    return Sizes(lambda x: {i: n // rows for i, n in enumerate(shape_of(x)) if n and n % rows == 0})


def of_one_row(own: Container[int] | None = None) -> Sizes:
    """The sizes in a single row's trace. The atoms with these ids are the row's, or else all."""
    return Sizes(lambda key: {-1: 1} if own is None or id(key.atom) in own else {})


def between(a: Shape, b: Shape, rows: tuple[int, int]) -> Factors:
    """From the shapes that one array has for two numbers of rows."""
    return {
        axis: x // rows[0] if x % rows[0] == 0 and x * rows[1] == y * rows[0] else None
        for axis, (x, y) in enumerate(zip(a, b, strict=True))
        if x != y
    }


def compared(
    jaxprs: tuple[Jaxpr, Jaxpr],
    consts: tuple[Sequence[Array], Sequence[Array]],
    rows: tuple[int, int],
) -> Sizes | None:
    """For the first of two traces with different numbers of rows. None if their steps differ."""
    found: dict[int, Factors] = {}
    sizes = Sizes(lambda key: found.get(id(key.atom), {}))

    def atoms(ours: Sequence[Atom], theirs: Sequence[Atom], partners: dict[Atom, Atom]) -> bool:
        for a, b in zip(ours, theirs, strict=True):
            if isinstance(a, Literal) != isinstance(b, Literal) or len(shape_of(a)) != len(
                shape_of(b)
            ):
                return False
            factors = between(shape_of(a), shape_of(b), rows)
            if found.setdefault(id(a), factors) != factors or _dtype(a) != _dtype(b):
                return False
            if not isinstance(a, Literal):
                if partners.setdefault(a, b) is not b:
                    return False
            elif not same_content(a.val, b.val):
                sizes.counts.add(id(a))
        return True

    def match(ours: Jaxpr, theirs: Jaxpr) -> bool:
        partners: dict[Atom, Atom] = {}
        if not atoms(
            [*ours.constvars, *ours.invars], [*theirs.constvars, *theirs.invars], partners
        ):
            return False
        for a, b in zip(ours.eqns, theirs.eqns, strict=True):
            arrays = [*a.invars, *a.outvars], [*b.invars, *b.outvars]
            if a.primitive is not b.primitive or not atoms(*arrays, partners):
                return False
            for name in a.params.keys() - _SHAPE_PARAMETERS:
                if not same_parameter(a.params[name], b.params[name]):
                    (sizes.over_rows if name == "length" else sizes.counts).add(id(a))
            if not all(match(*pair) for pair in zip(inner_jaxprs(a), inner_jaxprs(b), strict=True)):
                return False
        return atoms(ours.outvars, theirs.outvars, partners)

    try:
        for var, a, b in zip(jaxprs[0].invars[: len(consts[0])], *consts, strict=True):
            if not same_content(a, b):
                sizes.counts.add(id(var))
        return sizes if match(*jaxprs) else None
    except ValueError:  # some list is longer in one of them
        return None


def _dtype(atom: Atom) -> object:
    return getattr(atom.aval, "dtype", None)


def same_content(a: Array, b: Array) -> bool:
    """Whether two constants are equal, or are both filled with one and the same value."""
    if a is b or not all(map(_is_concrete, (a, b))):
        return a is b
    a, b = (
        np.asarray(jax.random.key_data(x) if isinstance(x, jax.Array) and is_key(x.dtype) else x)
        for x in (a, b)
    )
    if a.shape == b.shape:
        return bool(a.tobytes() == b.tobytes())
    return np.unique(np.concatenate([a.ravel(), b.ravel()])).size == 1


def _is_concrete(x: object) -> bool:
    """In JAX 0.8, a literal's value is of a class that only converts to an array."""
    known = isinstance(x, jax.Array | int | float | complex) or hasattr(type(x), "__array__")
    return known and not isinstance(x, jax.core.Tracer | jax.Ref)


def same_parameter(a: object, b: object) -> bool:
    """Functions and other objects that are new in every trace cannot be compared, and pass."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(same_parameter, a, b))
    if hasattr(a, "consts") and hasattr(b, "consts"):
        return all(map(same_content, a.consts, b.consts))
    plain = isinstance(a, int | float | complex | str | np.generic | np.dtype | enum.Enum)
    return not plain or repr(a) == repr(b)
