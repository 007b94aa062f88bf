"""Showing that rows are independent, by following their axis forward from the mapped arguments.

Each value is the same for all rows (None), holds `Rows` that are still apart, or is `Mixed`.
Whatever has no rule that keeps the rows apart makes its results mixed, which matters only if they
reach an output.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax.extend.core import Literal

from .._base import _compat
from . import _axes, _masked, _walk
from ._sizes import Sizes
from ._walk import Atom, Equation, Jaxpr, shape_of


class Rows(NamedTuple):
    """An array with one axis that grows with the rows, which may be merged with other axes."""

    before: int | None = 1  # the size of what is merged in ahead of them; None if any would do
    flat: bool = False  # a reshape has cut through the rows; `before` is then of the whole array
    # The places along the last axis that hold each row's own number, or `_ALL_PLACES`.
    numbers: frozenset[int] = frozenset()
    never: bool = False  # all are false


class Mixed(NamedTuple):
    operation: str
    eqn: Equation

    def __str__(self) -> str:
        return self.operation + (f" at {_walk.quote(self.eqn)}" if self.eqn else "")


Dependence: TypeAlias = Rows | Mixed | None
_ALL_PLACES = frozenset([-1])
_COUNT = "the number of rows"


class Analysis:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._numbered: Mixed | None = None  # the latest source of row numbers
        self.escaped: Mixed | None = None  # into a mutable array
        # Each call of a custom derivative, with its operands' states and whether it is vmapped.
        self.custom: dict[int, tuple[Equation, list[Dependence], bool]] = {}

    def outputs(self, jaxpr: Jaxpr, states: Sequence[Dependence]) -> list[Dependence]:
        return [self.escaped or self._as_data(x) for x in self._run(jaxpr, states, False)]

    def _as_data(self, state: Dependence) -> Dependence:
        """A row's number may pick that row from an array, and must be used for nothing else."""
        if isinstance(state, Rows):
            return self._numbered if state.numbers else state._replace(never=False)
        return state

    def _run(self, jaxpr: Jaxpr, states: Sequence[Dependence], vmapped: bool) -> list[Dependence]:
        known: dict[Atom, Dependence] = dict(zip(jaxpr.invars, states, strict=True))

        def read(atom: Atom, eqn: Equation) -> Dependence:
            if id(atom) in self._sizes.counts:
                return Mixed(_COUNT, eqn)
            if isinstance(atom, Literal) or atom not in known:
                return Rows(None) if self._sizes.of(atom) else None
            return known[atom]

        for eqn in jaxpr.eqns:
            inputs = [read(x, eqn) for x in eqn.invars]
            results = self._equation(eqn, inputs, vmapped or _compat.is_under_vmap(eqn))
            known.update(zip(eqn.outvars, results, strict=True))
        return [read(x, jaxpr.eqns[-1] if jaxpr.eqns else None) for x in jaxpr.outvars]

    def _equation(self, eqn: Equation, inputs: list[Dependence], vmapped: bool) -> list[Dependence]:
        name = eqn.primitive.name
        if name == "dim_as_value" or id(eqn) in self._sizes.counts:
            return [Mixed(_COUNT, eqn)] * len(eqn.outvars)
        if name in ("custom_jvp_call", "custom_vjp_call"):
            self.custom[id(eqn)] = eqn, inputs, vmapped
        control: dict[str, Callable[[Equation, list[Dependence], bool], list[Dependence]]] = {
            "cond": self._cond,
            "custom_linear_solve": self._linear_solve,
            "scan": self._scan,
            "while": self._while,
        }
        if name in control:
            return control[name](eqn, [self._as_data(x) for x in inputs], vmapped)
        if (callee := _walk.called_jaxpr(eqn)) is not None and "scatter" not in name:
            return self._call(eqn, callee, inputs, vmapped)
        if not any(inputs) and not any(map(self._sizes.of, eqn.outvars)):
            return [None] * len(eqn.outvars)
        if (numbers := self._follow_numbers(eqn, inputs)) is not None:
            return [numbers]
        indices = inputs[1] if name == "gather" or name.startswith("scatter") else None
        data = [self._as_data(x) for x in inputs]
        if isinstance(indices, Rows) and self._picks_own_rows(eqn, indices):
            data[1] = Rows(indices.before)
        mixed = next((x for x in data if isinstance(x, Mixed)), None)
        if name in _axes.WRITES and (mixed or not self._writes_own_rows(eqn, inputs)):
            self.escaped = mixed = mixed or Mixed("a write to a mutable array", eqn)
        if mixed is not None:
            return [mixed] * len(eqn.outvars)
        if _compat.sees_all_rows(eqn) and _compat.is_from_a_solver(eqn):
            return [None]  # which steers a loop whose finished rows are left as they are
        return self._plain(eqn, inputs, vmapped)

    def _writes_own_rows(self, eqn: Equation, inputs: list[Dependence]) -> bool:
        array, value, *indices = inputs
        axis = self._axis(eqn.invars[0], array)
        plain = all(x in (None, Rows(), Rows(None)) for x in (array, value)) and not any(indices)
        return plain and axis is not None and axis not in _compat.indexed_axes(eqn)

    def _steers(self, eqn: Equation, control: Dependence) -> None:
        """What decides whether or how often a body runs, also decides what that writes."""
        if isinstance(control, Mixed) and "write" in map(_compat.effect_kind, eqn.effects):
            self.escaped = control

    def _call(
        self, eqn: Equation, callee: Jaxpr, inputs: list[Dependence], vmapped: bool
    ) -> list[Dependence]:
        numbered, results = self._numbered, self._run(callee, inputs, vmapped)
        if not _compat.is_from_a_library(callee):
            return results
        # JAX caches the traces of its own functions, with their first caller's line.
        name = eqn.params.get("name", "_")

        def blame(mixed: Mixed) -> Mixed:
            return Mixed(mixed.operation if name.startswith("_") else f"`{name}`", eqn)

        if self._numbered is not numbered and self._numbered is not None:
            self._numbered = blame(self._numbered)
        return [blame(x) if isinstance(x, Mixed) and not _among(x, inputs) else x for x in results]

    def _axis(self, atom: Atom, state: Dependence = None) -> int | None:
        """The one axis that holds whole rows."""
        factors = self._sizes.of(atom)
        exact = len(factors) == 1 and None not in factors.values()
        return (
            next(iter(factors)) if exact and not (isinstance(state, Rows) and state.flat) else None
        )

    def _plain(self, eqn: Equation, inputs: list[Dependence], vmapped: bool) -> list[Dependence]:
        name, sizes = eqn.primitive.name, self._sizes
        mixed = Mixed(f"`{name}`", eqn)
        rows = {place: x for place, x in enumerate(inputs) if isinstance(x, Rows)}
        befores = {x.before for x in rows.values()} - {None}
        if name == "reshape" and rows:
            return [self._reshape(eqn, rows[0]) or mixed]
        if name in _axes.ELEMENTWISE and rows and all(x.flat for x in rows.values()):
            alike = len(befores) == 1 and len({shape_of(eqn.invars[place]) for place in rows}) == 1
            scalars = all(
                x or not shape_of(atom) for x, atom in zip(inputs, eqn.invars, strict=True)
            )
            return [Rows(befores.pop(), True) if alike and scalars else mixed] * len(eqn.outvars)
        axes = {place: self._axis(eqn.invars[place], x) for place, x in rows.items()}
        if "callback" in name and _compat.raises_for_equinox(eqn):
            return [Rows(None) if sizes.of(x) else None for x in eqn.outvars]
        if None in axes.values() or len(befores) > 1 or _compat.uses_one_key(eqn):
            return [mixed] * len(eqn.outvars)
        if name == "optimization_barrier":
            return inputs
        if name == "conv_general_dilated" and axes == {0: eqn.params["dimension_numbers"][0][0]}:
            # Groups of the batch axis become features, so each row needs a place in every group.
            before, rest = divmod(rows[0].before or 0, eqn.params["batch_group_count"])
            return [mixed if rest else Rows(before or None)]
        factors = {sizes.of(eqn.invars[place])[axis or 0] for place, axis in axes.items()}
        apart = self._keeps_apart(eqn, axes, inputs) if rows else self._fills(eqn)
        if apart is None or (name == "conv_general_dilated" and 1 in rows):
            # `vmap` is trusted with what has no rule here, and a callback is taken at its word.
            trusted = (vmapped or "callback" in name) and befores <= {1}
            return [Rows() if trusted and self._axis(x) is not None else mixed for x in eqn.outvars]

        def result(atom: Atom) -> Dependence:
            kept = self._axis(atom) is not None and factors <= set(sizes.of(atom).values())
            return Rows(next(iter(befores), None)) if apart and kept else mixed

        return list(map(result, eqn.outvars))

    def _fills(self, eqn: Equation) -> bool:
        """Whether `eqn`, whose operands have no rows, makes the same value for every row."""
        if eqn.primitive.name == "iota":
            return eqn.params["dimension"] not in self._sizes.of(eqn.outvars[0])
        return eqn.primitive.name in ("broadcast_in_dim", "empty", "empty2")

    def _keeps_apart(
        self, eqn: Equation, axes: dict[int, int | None], inputs: list[Dependence]
    ) -> bool | None:
        """Whether the operands' rows, on these axes, pass straight through. None if unknown."""
        name = eqn.primitive.name
        if name == "gather" or name.startswith("scatter"):
            return self._indexes_apart(eqn, axes, inputs[1])
        if name == "dynamic_update_slice" and axes.get(0) != axes.get(1):
            return False
        touched = {place: _axes.touched(eqn, place) for place in axes}
        if None in touched.values():
            return None
        return not any(axis in (touched[place] or ()) for place, axis in axes.items())

    def _reshape(self, eqn: Equation, rows: Rows) -> Rows | None:
        """A reshape keeps the number of elements that lie before the rows in memory."""
        (source, *_), (result,) = eqn.invars, eqn.outvars
        order = eqn.params["dimensions"] or range(len(shape_of(source)))
        before = rows.before or 1
        if not rows.flat:
            if (axis := self._axis(source)) is None:
                return None
            ahead = list(order)[: list(order).index(axis)]
            before *= math.prod(shape_of(source)[i] for i in ahead)
        elif eqn.params["dimensions"]:
            return None
        if (axis := self._axis(result)) is not None:
            inside, rest = divmod(before, max(math.prod(shape_of(result)[:axis]), 1))
            if not rest and (self._sizes.of(result)[axis] or 1) % max(inside, 1) == 0:
                return Rows(max(inside, 1))
        return Rows(before, True)

    def _follow_numbers(self, eqn: Equation, inputs: list[Dependence]) -> Rows | None:
        """Follow `arange(len(x))` on its way to being an index, as in `x[arange(len(x)), i]`."""
        if not eqn.outvars:
            return None
        name, result = eqn.primitive.name, eqn.outvars[0]
        if name == "iota" and self._sizes.of(result) == {eqn.params["dimension"]: 1}:
            self._numbered = Mixed("a row's position", eqn)
            return Rows(numbers=_ALL_PLACES)
        marked = [x for x in inputs if isinstance(x, Rows) and (x.numbers or x.never)]
        if not marked or self._axis(result) is None:
            return None
        if name == "select_n" and marked[0].never and marked[0] is inputs[0]:
            return inputs[1] if isinstance(inputs[1], Rows) else None
        if name == "concatenate" and eqn.params["dimension"] == len(shape_of(result)) - 1:
            columns = all(isinstance(x, Rows) and x.before in (1, None) for x in inputs)
            if columns and all(shape_of(x)[-1] == 1 for x in eqn.invars):
                places = (i for i, x in enumerate(inputs) if isinstance(x, Rows) and x.numbers)
                return Rows(numbers=frozenset(places))
        if marked[0].numbers != _ALL_PLACES or list(self._sizes.of(result).values()) != [1]:
            return None
        literals = [
            x.val for x in eqn.invars if isinstance(x, Literal) and id(x) not in self._sizes.counts
        ]
        if name == "lt" and literals == [0] and isinstance(eqn.invars[1], Literal):
            return Rows(never=True)
        same = name in ("broadcast_in_dim", "reshape", "squeeze", "convert_element_type", "stage")
        neutral = (name, literals) in (("add", [0]), ("mul", [1]))
        wide = jnp.issubdtype(result.aval.dtype, jnp.integer) and result.aval.dtype.itemsize >= 4
        in_order = name != "reshape" or self._reshape(eqn, marked[0]) == Rows()
        return marked[0] if (same or neutral) and wide and in_order else None

    def _picks_own_rows(self, eqn: Equation, indices: Rows) -> bool:
        """Whether the row numbers among the indices are just those for the operand's rows."""
        numbers, axis = eqn.params["dimension_numbers"], self._axis(eqn.invars[0])
        indexed = numbers.start_index_map if eqn.primitive.name == "gather" else numbers[2]
        columns = range(len(indexed)) if indices.numbers == _ALL_PLACES else indices.numbers
        return [indexed[i] for i in columns] == [axis] and self._sizes.of(eqn.invars[0]) == {
            axis: 1
        }

    def _indexes_apart(
        self, eqn: Equation, axes: dict[int, int | None], indices: Dependence
    ) -> bool:
        numbers, axis = eqn.params["dimension_numbers"], axes.get(0)
        windows, dropped, _, batching, _ = numbers  # the same order for gathers and scatters
        gathers, shape = eqn.primitive.name == "gather", shape_of(eqn.invars[0])
        if axes.get(1) == len(shape_of(eqn.invars[1])) - 1:
            return False
        if axis is None:
            return bool(gathers)
        if axis in batching:
            return True
        if axis in dropped:
            return isinstance(indices, Rows) and self._picks_own_rows(eqn, indices)
        if gathers:
            return 1 not in axes and bool(eqn.params["slice_sizes"][axis] == shape[axis])
        kept = [i for i in range(len(shape)) if i not in (*dropped, *batching)]
        return 1 not in axes and axes.get(2) == windows[kept.index(axis)]

    def _cond(self, eqn: Equation, inputs: list[Dependence], vmapped: bool) -> list[Dependence]:
        index, *operands = inputs
        self._steers(eqn, index)
        branches = [self._run(x, operands, vmapped) for x in _walk.inner_jaxprs(eqn)]
        return [self._join(eqn, index, *states) for states in zip(*branches, strict=True)]

    def _join(self, eqn: Equation, *states: Dependence) -> Dependence:
        known = [x for x in map(self._as_data, states) if x is not None]
        rows = [x for x in known if isinstance(x, Rows)]
        if len(rows) < len(known):
            return next(x for x in known if isinstance(x, Mixed))
        layouts = {x for x in rows if x.before is not None}
        if len(layouts) > 1:
            return Mixed(f"`{eqn.primitive.name}`", eqn)
        return next(iter(layouts), rows[0]) if rows else None

    def _settle(
        self,
        eqn: Equation,
        state: list[Dependence],
        step: Callable[[list[Dependence]], list[Dependence]],
    ) -> tuple[list[Dependence], list[Dependence]]:
        """Repeat a loop's step until its state stands still. Returns that, and the last results."""
        while True:
            results = step(state)
            joined = [self._join(eqn, a, b) for a, b in zip(state, results, strict=False)]
            if all(
                a is b or (isinstance(a, Rows) and a == b)
                for a, b in zip(state, joined, strict=True)
            ):
                return state, results
            state = joined

    def _scan(self, eqn: Equation, inputs: list[Dependence], vmapped: bool) -> list[Dependence]:
        (body,), (count, carried) = _walk.inner_jaxprs(eqn), _walk.scan_counts(eqn)
        given = count + carried
        consts, state, sliced = inputs[:count], inputs[count:given], inputs[given:]
        mixed = Mixed("`scan`", eqn)
        if not self._sizes.runs_over_rows(eqn):
            state, results = self._settle(
                eqn, state, lambda x: self._run(body, [*consts, *x, *sliced], vmapped)
            )
            return [*state, *map(self._as_data, results[carried:])]
        # As in `lax.map`: each step has a row of its own, and must pass nothing on to the next.
        self._steers(eqn, mixed)
        layout = self._join(eqn, Rows(None), *sliced)
        if any(self._axis(x, s) != 0 for x, s in zip(eqn.invars[given:], sliced, strict=True)):
            layout = mixed
        results = self._run(body, [*consts, *[mixed] * carried, *[None] * len(sliced)], vmapped)
        stacked = [layout if x is None else x if isinstance(x, Mixed) else mixed for x in results]
        return [*[mixed] * carried, *stacked[carried:]]

    def _while(self, eqn: Equation, inputs: list[Dependence], vmapped: bool) -> list[Dependence]:
        cond, body = (eqn.params[name].jaxpr for name in ("cond_jaxpr", "body_jaxpr"))
        first, second = (
            eqn.params["cond_nconsts"],
            eqn.params["cond_nconsts"] + eqn.params["body_nconsts"],
        )
        state, _ = self._settle(
            eqn, inputs[second:], lambda x: self._run(body, [*inputs[first:second], *x], vmapped)
        )
        given = [*inputs[:first], *state]
        (goes_on,) = map(self._as_data, self._run(cond, given, vmapped))
        if not isinstance(goes_on, Mixed):  # with a flag for each row, JAX stops each on its own
            return state
        self._steers(eqn, goes_on)
        flags, kept = _masked.masked_state(eqn)
        if flags is not None:
            (own,) = map(self._as_data, self._run(cond.replace(outvars=[flags]), given, vmapped))
            if own in (Rows(), Rows(None)):
                return [x if i in kept and x is not None else goes_on for i, x in enumerate(state)]
        return [goes_on] * len(state)

    def _linear_solve(
        self, eqn: Equation, inputs: list[Dependence], vmapped: bool
    ) -> list[Dependence]:
        lengths = eqn.params["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        operands = [*inputs[start : start + lengths.solve], *inputs[sum(lengths) :]]
        return self._run(eqn.params["jaxprs"].solve.jaxpr, operands, vmapped)


def _among(state: Mixed, states: Sequence[Dependence]) -> bool:
    return any(state is x for x in states)


def sees_the_batch(eqn: Equation) -> bool:
    """Whether `vmap` could let this step of one row depend on other rows."""
    name = eqn.primitive.name
    if name == "custom_vmap_call":
        return not _compat.is_from_a_library(_walk.inner_jaxprs(eqn)[0])
    return _compat.uses_one_key(eqn) or (
        _compat.sees_all_rows(eqn) and not _compat.is_from_a_solver(eqn)
    )
