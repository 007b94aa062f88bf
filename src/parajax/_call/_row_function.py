"""The front end for a function of one row. It runs once, and is batched only where XLA runs it."""

import contextlib
import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax

from .._base import _compat, _signals
from .._base._arrays import Array
from .._core import _rows
from .._core._job import Job, JobFunction
from .._core._shared import shared
from .._jaxprs import _context, _debug_callbacks, _dependence, _derivatives, _estimate, _walk
from .._jaxprs._fingerprint import Fingerprint, fingerprint
from .._jaxprs._independence import sees_the_batch
from ._batch_function import BatchFunction, first_traces
from ._flat import Flat
from ._front_end import FrontEnd, Trace, trace
from ._results import Output, Result, find_row_axis


def read(flat: Flat, axis_name: Hashable, rows: int, shard: int) -> FrontEnd:
    """The function's front end. One whose rows can see each other is a function of the batch."""
    # Without the axis, any use of its name is an error, unless an outer map has it too.
    if axis_name is not None and _is_bound(axis_name):
        return BatchFunction(flat, flat, rows, shard, collective=axis_name)
    try:
        row = trace(flat, flat.of_one_row, None)
    except Exception as error:  # any other comes up again under `vmap`, or does not matter
        _signals.raise_if_from_handler(error)
        collective = axis_name if isinstance(error, NameError) else None
        return BatchFunction(flat, flat, rows, shard, collective=collective)
    steps = fingerprint(row.jaxpr)
    usage = flat.mapped, tuple(leaf.wanted is None for leaf in row.result.leaves)
    facts = shared(lambda: _Facts.of(flat, row), _Facts, steps, usage)
    if facts is None:
        return BatchFunction(flat, functools.partial(_batched, flat, row), rows, shard)
    return RowFunction(flat, row, steps, facts)


def _is_bound(axis_name: Hashable) -> bool:
    """Whether a map around this call has an axis of this name."""
    with contextlib.suppress(NameError):
        jax.lax.axis_size(axis_name)
        return True
    return False


def _batched(
    flat: Flat, row: Trace, rows: int | None, operands: Sequence[Array]
) -> tuple[list[Array], Result]:
    """`jax.vmap` of the one trace."""
    consts = [x[...] if _context.is_ref(x) else x for x in row.consts]
    func = functools.partial(jax.core.eval_jaxpr, _debug_callbacks.looped(row.jaxpr), (), *consts)
    in_axes = [0 if mapped else None for mapped in flat.mapped]
    out_axes = [None if leaf.wanted is None else 0 for leaf in row.result.leaves]
    return _compat.jax_vmap(func, in_axes, out_axes, axis_size=rows)(*operands), row.result


class _Facts(NamedTuple):
    """What a row's steps say, whichever function has taken them."""

    results: list[jax.core.ShapedArray]  # for one row
    needs_vmap: bool  # it means something else without
    has_own_derivatives: bool
    known: frozenset[int]

    @classmethod
    def of(cls, flat: Flat, row: Trace) -> "_Facts | None":
        """The facts of a trace, or None if `vmap` could let a row depend on others."""
        equations, jaxpr = list(_walk.all_equations(row.jaxpr)), row.jaxpr
        if any(map(sees_the_batch, equations)):
            return None
        # How many candidates `approx_max_k` leaves depends on the rank of its operand.
        needs_vmap = bool(jaxpr.effects) or any(
            eqn.primitive.name == "custom_vmap_call"
            or (eqn.primitive.name == "approx_top_k" and not eqn.params["aggregate_to_topk"])
            or _compat.is_callback(eqn)
            for eqn in equations
        )
        results, labels = [x.aval for x in jaxpr.outvars], row.mapped(flat)
        fixed = (leaf.wanted is None for leaf in row.result.leaves)
        pairs = zip(fixed, _dependence.of_results(jaxpr, labels), strict=True)
        if needs_vmap or any(map(all, pairs)):  # then `vmap` has the last word, or the error
            batch = trace(flat, functools.partial(_batched, flat, row), 1).jaxpr.outvars
            results = [x.aval.update(shape=x.aval.shape[1:]) for x in batch]
        known = _dependence.known_indices(jaxpr, len(row.consts))
        return cls(results, needs_vmap, _derivatives.has_rules(jaxpr), known)


class RowFunction(FrontEnd):
    """A function of one row, none of whose steps can see another row."""

    def __init__(self, flat: Flat, row: Trace, steps: Fingerprint, facts: _Facts) -> None:
        pairs = zip(row.result.leaves, facts.results, strict=True)
        axes = [find_row_axis(leaf, (1, *aval.shape), 1, [0]) for leaf, aval in pairs]
        super().__init__(flat, row, axes, facts.known)
        self._steps, self._facts, self.has_two_jobs = steps, facts, facts.has_own_derivatives

    def outputs(self) -> list[Output]:
        arrays = zip(self.first.result.leaves, self._facts.results, strict=True)
        return [Output.of(leaf, aval, None) for leaf, aval in arrays if leaf.wanted is not None]

    def job(self, outputs: Sequence[Output], *, at_top_level: bool) -> Job:
        """The job, which functions with one program share unless their derivatives could differ."""
        looped = self.first._replace(jaxpr=_debug_callbacks.looped(self.first.jaxpr))
        evaluate, options = self._evaluator(looped, self._steps), self.flat.options
        kept = tuple(axis is not None for axis in self.row_axes)
        key = Fingerprint(evaluate.key, kept, self.inputs, *outputs)
        make = functools.partial(self._new_job, outputs, _row(evaluate, kept, outputs, key))
        if self.has_two_jobs and not at_top_level:
            return make()
        settings = options.chunk_size, options.max_memory, options.engine, _context.settings_key()
        return shared(make, Job, key, self.flat.name, settings)

    def _new_job(self, outputs: Sequence[Output], row: JobFunction) -> Job:
        specs, program = (
            [x.spec for x in outputs],
            (self.first.jaxpr, self.first.mapped(self.flat)),
        )
        return self._job(
            outputs,
            functools.partial(_rows.function_of, row, self.inputs, specs, self._facts.needs_vmap),
            functools.partial(_estimate.of_row, *program),
            functools.partial(_derivatives.rules_of_row, *program),
        )

    def unmapped(self, rows: int) -> tuple[JobFunction, None]:
        jaxpr = _walk.pruned(self.first.jaxpr, [axis is None for axis in self.row_axes])
        return self._evaluator(self.first._replace(jaxpr=jaxpr), fingerprint(jaxpr)), None

    def batch_trace(self, rows: int, shard: int) -> Trace:
        func = functools.partial(_batched, self.flat, self.first)
        return first_traces(self.flat, func, rows, shard).first


def _row(
    evaluate: JobFunction, kept: Sequence[bool], outputs: Sequence[Output], key: Fingerprint
) -> JobFunction:
    def row(*inputs: Array) -> list[Array]:
        values = itertools.compress(evaluate.call(*inputs), kept)
        return [output.for_job(y) for output, y in zip(outputs, values, strict=True)]

    return JobFunction(row, key)
