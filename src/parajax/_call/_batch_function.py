"""The front end for a function of a batch, which has to show that its rows are independent."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._base import _signals
from .._base._arrays import Array
from .._base._cache import RecentCache
from .._base._messages import warn_at_caller
from .._core import _rows
from .._core._chunks import in_groups_of
from .._core._job import Division, Job, JobFunction
from .._jaxprs import _debug_callbacks, _dependence, _sizes, _walk
from .._jaxprs._derivatives import read_rules
from .._jaxprs._estimate import Cost, read_cost
from .._jaxprs._fingerprint import Fingerprint, fingerprint, of_constant
from .._jaxprs._formulas import Formulas
from .._jaxprs._independence import Analysis, Dependence, Mixed, Rows
from ._flat import Flat
from ._front_end import FlatFunction, FrontEnd, Trace, trace
from ._results import Output, Result, find_row_axis, not_one_per_row

_PRIMES = (53, 59, 61, 67, 71, 79, 83, 89, 97, 101, 103, 107, 109, 113, 127, 131)
_MOST_UNROLLED_ROWS = 32  # of a trace that has a `jax.debug` callback for each


class FirstTraces(NamedTuple):
    """The trace that is examined and, unless its size is a symbol, one to compare it with."""

    first: Trace
    other: Trace | None = None
    only: int | None = None  # the one size for which it can be traced, if not the batch's


def first_traces(flat: Flat, func: FlatFunction, rows: int, shard: int) -> FirstTraces:
    """Trace a batch with a symbol for its size or, if it calls `len`, with a prime."""
    earlier: list[Array] = []

    def attempt(rows: int) -> Trace | None:
        with _signals.suppress(Exception):
            earlier.extend((found := trace(flat, func, rows, earlier)).consts)
            return found
        return None

    if (symbolic := attempt(_sizes.symbol())) and not _sizes.is_irregular(symbolic.jaxpr):
        return FirstTraces(symbolic)
    sizes = [rows, *(size for shape, _, _ in flat.types for size in shape if size)]
    prime = next((p for p in _PRIMES if all(size % p for size in sizes)), _PRIMES[0])
    first = next(filter(None, (attempt(n) for n in (prime, 2 * prime, shard) if n != rows)), None)
    if first is not None and _is_unrolled(first):
        rows = min(rows, 2 * first.rows)
    try:
        real = trace(flat, func, rows, earlier)
    except Exception as error:
        _signals.raise_if_from_handler(error)
        # A function may insist on its shard's size, say to reshape it.
        if shard == rows or (only := attempt(shard)) is None:
            raise
        return FirstTraces(only, only=shard)
    is_comparable = first is not None and not _changes_otherwise(first, real)
    return FirstTraces(first, real) if first and is_comparable else FirstTraces(real)


def _is_unrolled(trace: Trace) -> bool:
    """Whether `jax.vmap` has copied a `jax.debug` callback for each row."""
    return not _sizes.is_symbolic([trace.rows]) and 1 < trace.rows <= _debug_callbacks.count(
        trace.jaxpr
    )


class BatchFunction(FrontEnd):
    """A function of a batch. It runs again for each size of chunk.

    A trace that shows it to have changed meanwhile is not used. One that has a `collective` over
    the axis of that name is traced for the whole batch.
    """

    def __init__(
        self, flat: Flat, func: FlatFunction, rows: int, shard: int, collective: Hashable = None
    ) -> None:
        self.flat, self._func, self.has_collective = flat, func, collective is not None
        self.first, other, only = (
            FirstTraces(trace(flat, func, rows))
            if self.has_collective
            else first_traces(flat, func, rows, shard)
        )
        first, self.any_size = self.first, _sizes.is_symbolic([self.first.rows])
        self._traces: RecentCache[Trace] = RecentCache(8)
        for found in filter(None, () if self.any_size else (other, first)):
            self._traces.put(found.rows, found)
        self._reference: Trace | None = None  # the first that results have come from
        self._result_varies = not (self.any_size or self.has_collective)
        self._is_unrolled = not self.has_collective and _is_unrolled(first)
        known = _dependence.known_indices(first.jaxpr, len(first.consts))
        super().__init__(flat, first, self._find_row_axes(other), known)
        self.must_trace_now, self._examined = self.closes_over_tracers, self._quiet(first)

        sizes = _sizes.symbolic() if self.any_size else other and self._compared(other)
        self._sizes = sizes or _sizes.guessed(first.rows)
        self._analysis = Analysis(self._sizes)
        states = self._follow_rows(self._analysis) if sizes else [Rows()] * len(self.row_axes)
        pairs = list(zip(states, self.row_axes, strict=True))
        self.unmapped_need_all_rows = any(x is not None for x, axis in pairs if axis is None)
        mixing = next(
            filter(None, (self._mixing(x) for x, axis in pairs if axis is not None)), None
        )
        if self.has_collective:
            mixing = f"a collective over the axis {collective!r}"
        elif only is None and not self.any_size and (sizes is None or mixing):
            unknown = "steps that change with the number of rows, in " + self._function_place()
            mixing = None if other and self._same_formulas(other) else mixing or unknown
        must_run_whole = self.has_collective or flat.options.chunk_size == "auto"
        self.division = Division(mixing, mixing is not None and must_run_whole, only_chunk=only)

    def outputs(self) -> list[Output]:
        arrays = zip(self.first.result.leaves, self.first.jaxpr.outvars, self.row_axes, strict=True)
        return [Output.of(leaf, x.aval, axis) for leaf, x, axis in arrays if axis is not None]

    def job(self, outputs: Sequence[Output], *, at_top_level: bool) -> Job:
        cost: Cost = read_cost(self._examined.jaxpr, self._sizes)
        if self._is_unrolled:
            cost = dataclasses.replace(cost, bounded=False)
        return self._job(
            outputs,
            functools.partial(self._function, outputs),
            lambda: cost,
            lambda: read_rules(self._analysis.custom.values()),
        )

    def _function(self, outputs: Sequence[Output], chunk: int | None) -> JobFunction:
        specs = [output.spec for output in outputs]
        if chunk is None:
            return _rows.row_of(self._function(outputs, 1), self.inputs, specs)
        found, kept = self._for_chunk(chunk), tuple(x is not None for x in self.row_axes)
        evaluate = self._evaluator(found, fingerprint(found.jaxpr))

        def function(weight: Array, *inputs: Array) -> list[Array]:
            values = itertools.compress(evaluate.call(*inputs), kept)
            return [x.from_chunk(y, weight) for x, y in zip(outputs, values, strict=True)]

        key = Fingerprint(evaluate.key, kept, self.inputs, chunk, *outputs)
        return JobFunction(in_groups_of(function, found.rows, self.inputs, specs), key)

    def unmapped(self, rows: int) -> tuple[JobFunction, int]:
        if self.any_size and not self.unmapped_need_all_rows:
            rows = self._for_chunk(2).rows
        found = self._for_chunk(rows) if self.any_size else self._at(rows)
        found = found if found.rows == rows else self._at(rows)
        jaxpr = _walk.pruned(found.jaxpr, [axis is None for axis in self.row_axes])
        return self._evaluator(found._replace(jaxpr=jaxpr), fingerprint(jaxpr)), rows

    def batch_trace(self, rows: int, shard: int) -> Trace:
        return self.first

    def result(self, rows: int) -> Result:
        """The result for so many rows, whose number a sparse array has in a static field."""
        varies = self._result_varies and self.division.only_chunk is None and rows
        if varies and self._is_unrolled:
            varies = not self._at(2 * self.first.rows).result.is_like(self.first.result)
        return self._at(rows).result if varies else self.first.result

    def check(self, chunk: int) -> int:
        return self._for_chunk(chunk).rows

    def _find_row_axes(self, other: Trace | None) -> list[int | None]:
        first, axes = self.first, []
        if self.flat.options.one_row is not None:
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

    def _quiet(self, trace: Trace) -> Trace:
        """The steps that can be compared from one size to another."""
        every = [True] * len(trace.jaxpr.outvars)
        return (
            trace._replace(jaxpr=_walk.pruned(trace.jaxpr, every)) if self._is_unrolled else trace
        )

    def _compared(self, other: Trace) -> _sizes.Sizes | None:
        return _compared(self._examined, self._quiet(other))

    def _follow_rows(self, analysis: Analysis) -> list[Dependence]:
        given = [Rows() if x else None for x in self.first.mapped(self.flat)]
        return analysis.outputs(self._examined.jaxpr, given)

    def _mixing(self, state: Dependence) -> str | None:
        """What keeps an output in this state from having a value of its own for each row."""
        if isinstance(state, Mixed):
            return str(state)
        is_apart = isinstance(state, Rows) and not state.flat and (state.before or 1) == 1
        return None if is_apart else "a reshape through the rows, in " + self._function_place()

    def _same_formulas(self, other: Trace) -> bool:
        formulas, found = Formulas(), []
        for x in (self._examined, self._quiet(other)):
            names = [*map(of_constant, x.consts), *range(len(self.flat.types))]
            found.append(formulas.of(x.jaxpr, names, x.mapped(self.flat), x.rows))
        return found[0] is not None and found[0] == found[1] and not any(self.row_axes)

    def _function_place(self) -> str:
        last = self.first.jaxpr.eqns[-1:]
        return _walk.quote(last[0]) if last else "the function"

    def _at(self, rows: int) -> Trace:
        return self._traces.fetch(rows, lambda: self._checked(self._trace(rows)))

    def _trace(self, rows: int) -> Trace:
        return trace(self.flat, self._func, rows, self.first.consts)

    def _for_chunk(self, rows: int) -> Trace:
        """A trace for `rows` rows, or for another number if the function differs at this one."""
        if self.division.mixing is not None or self.division.only_chunk is not None:
            return self._at(rows)
        try:
            found = self._at(min(rows, _MOST_UNROLLED_ROWS) if self._is_unrolled else rows)
        except Exception as error:  # `squeeze` and its like drop the axis of a single row
            _signals.raise_if_from_handler(error)
            if self.any_size and rows > 1:
                raise
            return self._for_chunk(2) if rows == 1 else self.first
        if self.any_size:
            return self._unless_changed(found)
        if found is self.first or self._does_the_same(found):
            return found
        return self._for_chunk(2) if rows == 1 else self.first

    def _unless_changed(self, trace: Trace) -> Trace:
        self._reference = reference = self._reference or trace
        if self._func is not self.flat or trace is reference or _are_alike(reference, trace):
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
        with _signals.suppress(Exception):
            if _are_alike(old, new := self._trace(old.rows)):
                return True
            # Some traces never repeat: `checkify` gives each check a new number.
            return _floats(old) == _floats(new) and not _are_alike(new, self._trace(old.rows))
        return False

    def _does_the_same(self, trace: Trace) -> bool:
        if (sizes := self._compared(trace)) is not None:
            states = zip(self._follow_rows(Analysis(sizes)), self.row_axes, strict=True)
            if not any(isinstance(x, Mixed) for x, axis in states if axis is not None):
                return True
        return self._same_formulas(trace)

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


def _changes_otherwise(a: Trace, b: Trace) -> bool:
    """Whether an output has rows, and another axis whose size is no multiple of their number."""
    pairs = (x for x in zip(a.shapes, b.shapes, strict=False) if len(x[0]) == len(x[1]))
    factors = (set(_sizes.between(*pair, (a.rows, b.rows)).values()) for pair in pairs)
    return {1, None} in factors


def _compared(a: Trace, b: Trace) -> _sizes.Sizes | None:
    return _sizes.compared((a.jaxpr, b.jaxpr), (a.consts, b.consts), (a.rows, b.rows))


def _are_alike(a: Trace, b: Trace) -> bool:
    """Whether two traces have the same steps and constants."""
    return (sizes := _compared(a, b)) is not None and not sizes.counts


def _floats(trace: Trace) -> set[Hashable]:
    constants = (*trace.consts, *_walk.constants(trace.jaxpr))
    return {of_constant(x) for x in constants if jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)}
