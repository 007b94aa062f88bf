"""A program: one function, traced for one set of argument types, as a job for the core."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._base import _leaves
from .._base._messages import warn_at_caller
from .._core._job import Job, Kernel, Port
from .._core._plan import Facts, ceil_div, kept_rows
from .._core._planner import lapack_can_hang
from .._jaxprs import _context, _walk
from .._jaxprs._cost import read_facts
from .._jaxprs._rows import RowMixingWarning, find_mixing
from ._arguments import Call
from ._options import Options
from ._results import Outlet, key_port
from ._trace import Flat, Traces, without_axis

# Padding repeats the last row, so it must not add to a shared argument's gradient. A weight of
# zero would turn an infinite gradient into NaN; this one keeps it infinite, and is otherwise far
# below rounding. A `custom_vjp` need not be linear in its cotangent, and gets zero.
_FAINT = 2.0**-80


class Program:
    """Converts between a call's arrays and the job's, which are plain and have their rows first."""

    def __init__(
        self, func: Callable[..., Any], call: Call, options: Options, devices: int
    ) -> None:
        batch = call.rows()
        self.rows = kept_rows(batch, devices, options.remainder_strategy)
        self._drops = self.rows < batch
        manual = _context.in_manual_mesh()
        devices = 1 if manual or _context.is_nested() else max(min(devices, self.rows), 1)
        shard = ceil_div(self.rows, devices)

        self.flat = Flat(func, call, options.out_axes)
        self.traces = traces = Traces(self.flat, call, shard, keep_mesh=manual)
        first = traces.first
        self.outlets = list(map(Outlet.of, first.result.outputs, first.types, traces.row_axes))
        self._axes = [leaf.axis for leaf in call.form.operands] + [None] * len(traces.captured)
        captured = [(x.shape, x.dtype, jax.typeof(x).weak_type) for x in traces.captured]
        ports = list(map(_input_port, call.types() + captured, self._axes))
        self.generators = [generator for _, generator in ports]
        self.closes_over_tracers = any(isinstance(x, jax.core.Tracer) for x in traces.captured)

        facts = Facts() if traces.fixed_size else read_facts(first.jaxpr, first.rows)
        mixes = not traces.fixed_size and self._warn_of_mixing()
        effects = frozenset(first.jaxpr.effects)
        if not traces.fixed_size and _needs_one_device(effects, facts):
            devices = 1
        names = {eqn.primitive.name for eqn in _walk.all_equations(first.jaxpr)}
        self.job = Job(
            name=re.sub(r"\W", "", getattr(func, "__name__", "")) or "function",
            inputs=tuple(port for port, _ in ports),
            outputs=tuple(outlet.port for outlet in self.outlets),
            rows=self.rows,
            devices=devices,
            # Chunks would only add to the ways in which a mixed result can vary.
            chunk_size=None if mixes and options.chunk_size == "auto" else options.chunk_size,
            max_memory=options.max_memory,
            make_kernel=self._kernel,
            read_facts=lambda: facts,
            probe=first.rows,
            effects=effects,
            padding_weight=0.0 if any("custom_vjp" in name for name in names) else _FAINT,
            only_chunk=first.rows if traces.fixed_size else None,
        )

    def operands(self, call: Call) -> list[Any]:
        """The job's inputs."""
        operands = []
        for x, axis, generator, port in zip(
            call.operands + self.traces.captured,
            self._axes,
            self.generators,
            self.job.inputs,
            strict=True,
        ):
            if isinstance(x, jax.ShapeDtypeStruct):
                sharding = None if axis or generator or self._drops else x.sharding
                operands.append(port.type(self.rows).update(sharding=sharding))
                continue
            x = rows_first(x, axis)
            x = x if generator is None else jax.random.key_data(x)
            operands.append(x[: self.rows] if self._drops and axis is not None else x)
        return operands

    def finish(self, outputs: Sequence[Any]) -> Any:
        """The caller's result, from the job's outputs."""
        return self.traces.first.result.fill(self.finish_arrays(outputs))

    def finish_arrays(self, outputs: Sequence[Any]) -> list[Any]:
        return [
            outlet.finish(y, self.rows) for outlet, y in zip(self.outlets, outputs, strict=True)
        ]

    def rows_job(self, rows: int) -> Job:
        """The job for `rows` rows on one device, with no reduction: all outputs come by row."""
        outlets = [outlet._replace(wanted=0) for outlet in self.outlets]
        return dataclasses.replace(
            self.job,
            outputs=tuple(outlet.port for outlet in outlets),
            rows=rows,
            devices=1,
            make_kernel=functools.partial(self._kernel, outlets=outlets),
        )

    def _kernel(self, chunk: int, outlets: Sequence[Outlet] | None = None) -> Kernel:
        try:
            trace = self.traces.at(chunk)
        except Exception:
            if chunk > 1:
                raise
            trace = self.traces.at(2)  # `squeeze` and its like drop the axis of a single row
        # The kernel must not refer to `self`, which may hold tracers.
        evaluate, doubled = self.traces.evaluator(trace), trace.rows > chunk
        inputs, generators, exits = self.job.inputs, self.generators, outlets or self.outlets

        def kernel(index: Any, weight: Any, *operands: Any) -> list[Any]:
            if doubled:
                index = jnp.repeat(index, 2)
                pairs = zip(inputs, operands, strict=True)
                operands = tuple(jnp.repeat(x, 2, 0) if port.per_row else x for port, x in pairs)
            values = evaluate(index, with_keys(operands, generators))
            return [
                outlet.from_chunk(outlet.rows_first(jnp.asarray(y))[:chunk], weight)
                for outlet, y in zip(exits, values, strict=True)
            ]

        return kernel

    def _warn_of_mixing(self) -> bool:
        traces = self.traces
        found = find_mixing(traces.first.jaxpr, traces.first.rows)
        if not found:
            return False
        # An axis or a constant may match the probe by chance, but not two probes.
        again = find_mixing(traces.at(traces.second_probe).jaxpr, traces.second_probe)
        operations = [text for place, text in found.items() if place in again]
        if operations:
            warn_at_caller(
                f"the function mixes rows: {operations[0]} depends on the rest of the batch, so "
                "the result will vary with the number of devices and the chunk size. Compute it "
                "outside and pass it as an argument, or write the function for one row under "
                "jax.vmap.",
                RowMixingWarning,
            )
        return bool(operations)


def with_keys(operands: Sequence[Any], generators: Sequence[Any]) -> list[Any]:
    return [
        x if generator is None else jax.random.wrap_key_data(x, impl=generator)
        for x, generator in zip(operands, generators, strict=True)
    ]


def rows_first(x: Any, axis: int | None) -> Any:
    if not axis:
        return x
    axis %= x.ndim
    return x.transpose(axis, *without_axis(range(x.ndim), axis))


def _input_port(type_: tuple[tuple[int, ...], Any, bool], axis: int | None) -> tuple[Port, Any]:
    shape, dtype, weak = type_
    per_row = axis is not None
    if axis is not None:
        shape = without_axis(shape, axis)
    if _leaves.is_key(dtype):
        return key_port(shape, dtype, per_row)
    return Port(tuple(shape), jax.dtypes.canonicalize_dtype(dtype), weak, per_row), None


def _needs_one_device(effects: frozenset[Any], facts: Facts) -> bool:
    # JAX orders effects on one device only. A stack of matrices within a row cannot be chunked
    # clear of the LAPACK deadlock, but LAPACK then spreads it over the cores by itself.
    ordered = any(type(effect).__name__.startswith("Ordered") for effect in effects)
    return ordered or (facts.matrix_stacks and lapack_can_hang(jax.default_backend()))
