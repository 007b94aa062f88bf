"""Tracing the function for a number of rows, and finding out whether that number matters."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._base import _signals
from .._base._arrays import Array, Shape, without_axis
from .._base._cache import RecentCache
from .._base._messages import warn_at_caller
from .._jaxprs import _context, _sizes, _walk
from .._jaxprs._fingerprint import content_digest
from .._jaxprs._formulas import Formulas
from .._jaxprs._freeze import LARGE_BYTES, frozen
from .._jaxprs._independence import Analysis, Dependence, Mixed, Rows
from .._jaxprs._walk import Jaxpr
from ._advice import add_advice
from ._arguments import Call
from ._flat import Flat
from ._one_row import RowTrace, is_bound
from ._results import Result, find_row_axis, not_one_per_row

_PRIMES = (53, 59, 61, 67, 71, 79, 83, 89, 97, 101, 103, 107, 109, 113, 127, 131)


class Trace(NamedTuple):
    rows: int
    jaxpr: Jaxpr  # from the constants, the row indices and the operands to the arrays
    consts: list[Array]
    result: Result

    @property
    def shapes(self) -> list[Shape]:
        return list(map(_walk.shape_of, self.jaxpr.outvars))


class Traces:
    """The traces of a function. The first is the one that is examined.

    If the function allows it, that one has a symbol for the number of rows, and holds for any
    batch. If not, as when it calls `len`, it has a prime, and is compared with the real size's.

    A function of one row runs once. One of a batch has to run again for each chunk size, and a
    trace that shows it to have changed meanwhile is not used.
    """

    def __init__(self, flat: Flat, call: Call, rows: int, shard: int, *, keep_mesh: bool) -> None:
        self._flat, self._keep_mesh, self._types = flat, keep_mesh, call.types()
        self._traces: RecentCache[Trace] = RecentCache(8)
        self._first_consts: list[Array] = []
        self._reference: Trace | None = None  # the first that results have come from
        self._result_varies, self.any_size = False, False
        self.only: int | None = None  # the one size for which it can be traced, if not the batch's
        self.mixing: str | None = None
        self.has_collective = False  # over its own axis
        self._row: RowTrace | None = None
        if flat.one_row is not None and not keep_mesh:
            self._read_row(flat.one_row.axis_name)
        self.first, other = self._first_traces(max(rows, 1), max(shard, 1))
        self.row_axes = self._find_row_axes(other)
        self.captured = [x for x in self.first.consts if _is_passed_in(x)]
        sizes = _sizes.symbolic() if self.any_size else other and self._compared(other)
        self.sizes = sizes or _sizes.guessed(self.first.rows)
        self._analysis, self._knows_sizes = Analysis(self.sizes), sizes is not None
        self.states: list[Dependence] = [Rows()] * len(self.row_axes)
        self._trusted = self._row is not None and self._row.keeps_rows_apart
        if self._knows_sizes and not self._trusted:
            self._follow_rows()
        if self._trusted:
            self.mixing, self.states = None, [x if x is None else Rows() for x in self.row_axes]
        elif self.only is None and (sizes is None or self.mixing) and not self.any_size:
            alike = other is not None and self._same_formulas(other)
            unknown = "steps that change with the number of rows, in " + self._function_place()
            self.mixing = None if alike else self.mixing or unknown

    def _read_row(self, axis_name: Hashable) -> None:
        """Without the axis, any use of its name is an error, unless an outer map has it too."""
        self.has_collective = axis_name is not None and is_bound(axis_name)
        if not self.has_collective:
            try:
                trace = self._run(self._flat.of_one_row, None)
                self._row = RowTrace(*trace[1:], self._mapped(trace)[len(trace.consts) + 1 :])
            except Exception as error:  # any other comes up again under `vmap`, or does not matter
                _signals.raise_if_from_handler(error)
                self.has_collective = axis_name is not None and isinstance(error, NameError)
        if self.has_collective:
            self.mixing = f"a collective over the axis {axis_name!r}"

    def _first_traces(self, rows: int, shard: int) -> tuple[Trace, Trace | None]:
        if self.has_collective:
            return self._traces.put(rows, self._trace(rows)), None
        symbolic = self._attempt(_sizes.symbol())
        if symbolic and not _sizes.is_irregular(symbolic.jaxpr):
            self.any_size = True
            return symbolic, None
        first, real = self._concrete(rows, shard)
        if real is not None and _changes_otherwise(first, real):
            return real, None
        return first, real

    def _attempt(self, rows: int) -> Trace | None:
        with _signals.suppress(Exception):
            return self._trace(rows)
        return None

    def _concrete(self, rows: int, shard: int) -> tuple[Trace, Trace | None]:
        """A trace to examine, and another at the batch's own size."""
        try:
            real = self._traces.put(rows, self._trace(rows))
        except Exception as error:
            _signals.raise_if_from_handler(error)
            # A function may insist on its shard's size, say to reshape it.
            if shard == rows or (only := self._attempt(shard)) is None:
                raise
            self.only = shard
            return self._traces.put(shard, only), None
        self._result_varies = True
        sizes = [rows, *(size for shape, _, _ in self._types for size in shape if size)]
        prime = next((p for p in _PRIMES if all(size % p for size in sizes)), _PRIMES[0])
        for probe in (prime, 2 * prime, shard):
            if probe != rows and (trace := self._attempt(probe)) is not None:
                return self._traces.put(probe, trace), real
        return real, None

    def _find_row_axes(self, other: Trace | None) -> list[int | None]:
        first, axes = self.first, []
        if self._flat.one_row is not None:
            return [
                find_row_axis(x, y, first.rows, [0])
                for x, y in zip(first.result.leaves, first.shapes, strict=True)
            ]
        if other is not None and list(map(len, other.shapes)) != list(map(len, first.shapes)):
            first, other = other, None
        for place, (leaf, shape) in enumerate(zip(first.result.leaves, first.shapes, strict=True)):
            growing = [i for i, size in enumerate(shape) if _sizes.is_symbolic([size])]
            if other is not None:
                growing = list(_sizes.between(shape, other.shapes[place], (first.rows, other.rows)))
            if leaf.wanted is None and growing:
                raise ValueError(
                    f"out_axes is None for `{leaf.name}`, which has a value for each row. "
                    'Give it an integer, "sum" or "mean".'
                )
            if len(growing) > 1:
                raise not_one_per_row(leaf.name, shape, first.rows)
            shown, candidates = (
                other or first,
                growing if other or self.any_size else range(len(shape)),
            )
            axes.append(find_row_axis(leaf, shown.shapes[place], shown.rows, candidates))
        return axes

    def _compared(self, other: Trace) -> _sizes.Sizes | None:
        first = self.first
        return _sizes.compared(
            (first.jaxpr, other.jaxpr), (first.consts, other.consts), (first.rows, other.rows)
        )

    def _mapped(self, trace: Trace) -> list[bool]:
        own = (leaf.axis is not None for leaf in self._flat.structure.operands)
        return [*[False] * len(trace.consts), True, *own]

    def analysis(self) -> Analysis:
        """Rows that are known to be apart are followed only now, since that can take a second."""
        if not (self._trusted and self._knows_sizes):
            return self._analysis
        self._outputs(analysis := Analysis(self.sizes))
        return analysis

    def _outputs(self, analysis: Analysis) -> list[Dependence]:
        first = self.first
        return analysis.outputs(first.jaxpr, [Rows() if x else None for x in self._mapped(first)])

    def _follow_rows(self) -> None:
        self.states = self._outputs(self._analysis)
        for state, axis in zip(self.states, self.row_axes, strict=True):
            if axis is not None and isinstance(state, Mixed):
                self.mixing = self.mixing or str(state)
            elif axis is not None and (
                not isinstance(state, Rows) or state.flat or (state.before or 1) > 1
            ):
                self.mixing = (
                    self.mixing or "a reshape through the rows, in " + self._function_place()
                )

    def _same_formulas(self, other: Trace) -> bool:
        formulas, found = Formulas(), []
        for trace in (self.first, other):
            names = [*map(content_digest, trace.consts), *range(len(self._types) + 1)]
            found.append(formulas.of(trace.jaxpr, names, self._mapped(trace), trace.rows))
        return found[0] is not None and found[0] == found[1] and not any(self.row_axes)

    def _function_place(self) -> str:
        last = self.first.jaxpr.eqns[-1:]
        return _walk.quote(last[0]) if last else "the function"

    def at(self, rows: int) -> Trace:
        return self._traces.fetch(rows, lambda: self._checked(self._trace(rows)))

    def for_chunk(self, rows: int) -> Trace:
        """A trace for `rows` rows, or for another number if the function differs at this one."""
        if self.mixing is not None or self.only is not None or self._trusted:
            return self.at(rows)
        try:
            trace = self.at(rows)
        except Exception as error:  # `squeeze` and its like drop the axis of a single row
            _signals.raise_if_from_handler(error)
            if self.any_size and rows > 1:
                raise
            return self.for_chunk(2) if rows == 1 else self.first
        if self.any_size:
            return self._unless_changed(trace)
        if trace is self.first or self._does_the_same(trace):
            return trace
        return self.for_chunk(2) if rows == 1 else self.first

    def _unless_changed(self, trace: Trace) -> Trace:
        self._reference = reference = self._reference or trace
        if self._row is not None or trace is reference or _are_alike(reference, trace):
            return trace
        # A jitted function remembers its trace at the old size, so the constants must be looked at.
        kept = _floats(self.first) & _floats(reference) <= _floats(trace)
        if kept and self._repeats(reference):  # then its steps merely follow the size
            return trace
        warn_at_caller(
            "the function, or a value that it closes over, has changed since it was first traced. "
            "All results are those of the old function, and may come more slowly. Pass what "
            "changes as an argument, or call clear_cache()."
        )
        return reference

    def _repeats(self, old: Trace) -> bool:
        if (new := self._attempt(old.rows)) is None or _are_alike(old, new):
            return new is not None
        # Some traces never repeat: `checkify` gives each check a new number.
        return _floats(old) == _floats(new) and not _are_alike(new, self._trace(old.rows))

    def _does_the_same(self, trace: Trace) -> bool:
        if (sizes := self._compared(trace)) is not None:
            given: list[Dependence] = [Rows() if x else None for x in self._mapped(self.first)]
            states = zip(
                Analysis(sizes).outputs(self.first.jaxpr, given), self.row_axes, strict=True
            )
            if not any(isinstance(x, Mixed) for x, axis in states if axis is not None):
                return True
        return self._same_formulas(trace)

    def result(self, rows: int) -> Result:
        """A static field, such as a sparse array's shape, may hold the number of rows."""
        varies = self._result_varies and self.only is None and rows
        return self.at(rows).result if varies else self.first.result

    def _checked(self, trace: Trace) -> Trace:
        first = self.first
        if len(trace.shapes) != len(first.shapes):
            raise ValueError("the structure of the result changes with the number of rows.")
        for leaf, axis, a, b in zip(
            first.result.leaves, self.row_axes, first.shapes, trace.shapes, strict=True
        ):
            if b != (a if axis is None else (*a[:axis], trace.rows, *a[axis + 1 :])):
                raise not_one_per_row(leaf.name, b, trace.rows)
        self._result_varies |= not first.result.is_like(trace.result)
        return trace

    @functools.cached_property
    def single_row(self) -> Trace | None:
        """The function of one row without `vmap`, unless that gives it a meaning of its own."""
        if self._row is None or self.mixing is not None or not self._row.needs_no_vmap:
            return None
        row = Trace(1, *self._row[:3])
        pairs = zip(self.first.shapes, self.row_axes, strict=True)
        return row if row.shapes == [x if axis is None else x[1:] for x, axis in pairs] else None

    def evaluator(self, trace: Trace) -> Callable[[Array, Sequence[Array]], list[Array]]:
        """A trace as a function of the row indices and the operands, then the captured arrays."""
        jaxpr, count = trace.jaxpr, len(self._types)
        places = {id(x): count + i for i, x in enumerate(self.captured)}
        sources = [places.get(id(x)) for x in trace.consts]
        fixed = [None if id(x) in places else x for x in trace.consts]

        def evaluate(index: Array, operands: Sequence[Array]) -> list[Array]:
            consts = [x if i is None else operands[i] for i, x in zip(sources, fixed, strict=True)]
            return jax.core.eval_jaxpr(jaxpr, (), *consts, index, *operands[:count])

        return evaluate

    def _trace(self, rows: int) -> Trace:
        return self._run(self._flat if self._row is None else self._row.vmapped, rows)

    def _run(self, func: Callable[..., tuple[list[Array], Result]], rows: int | None) -> Trace:
        """With None for `rows`, on one row that has no axis for them."""
        lead, results = () if rows is None else (rows,), []
        types = [jax.ShapeDtypeStruct(lead, jnp.int32)]
        for leaf, (shape, dtype, weak) in zip(
            self._flat.structure.operands, self._types, strict=True
        ):
            shape = shape if leaf.axis is None else (*lead, *without_axis(shape, leaf.axis))
            types.append(jax.ShapeDtypeStruct(shape, dtype, weak_type=weak))

        def arrays(index: Array, *operands: Array) -> list[Array]:
            values, result = func(index, operands)
            results.append(result)
            return values

        try:
            jaxpr, consts = _context.trace_apart(arrays, types, keep_mesh=self._keep_mesh)
        except Exception as error:
            add_advice(error, self._flat.structure.operands, self._types)
            raise
        if self._row is None:
            jaxpr, consts = frozen(jaxpr, consts, self._first_consts)
            self._first_consts = self._first_consts or consts
        return Trace(1 if rows is None else rows, jaxpr, consts, results[0])


def _changes_otherwise(a: Trace, b: Trace) -> bool:
    """Whether an output has rows, and another axis whose size is no multiple of their number."""
    pairs = (x for x in zip(a.shapes, b.shapes, strict=False) if len(x[0]) == len(x[1]))
    factors = (set(_sizes.between(*pair, (a.rows, b.rows)).values()) for pair in pairs)
    return {1, None} in factors


def _are_alike(a: Trace, b: Trace) -> bool:
    """Whether two traces have the same steps and constants."""
    sizes = _sizes.compared((a.jaxpr, b.jaxpr), (a.consts, b.consts), (a.rows, b.rows))
    return sizes is not None and not sizes.counts


def _floats(trace: Trace) -> set[Hashable]:
    constants = (*trace.consts, *_walk.constants(trace.jaxpr))
    floats = (x for x in constants if jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact))
    return {id(x) if isinstance(x, jax.Array) else content_digest(x) for x in floats}


def _is_passed_in(constant: Array) -> bool:
    """Whether a closed-over value becomes a shared operand."""
    if _context.is_ref(constant) or isinstance(constant, jax.core.Tracer):
        return _context.is_ref(constant) or isinstance(constant, jax.Array)
    if not isinstance(constant, jax.Array):
        return False
    size = constant.size * constant.dtype.itemsize
    return size >= LARGE_BYTES or len(constant.sharding.device_set) > 1
