"""A traced call: one function, for one set of argument types, as a job for the core."""

import dataclasses
import functools
import re
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp

from .._base import _leaves
from .._base._arrays import Array, DType, PyTree, Shape, ceil_div, rows_first, without_axis
from .._base._cache import RecentCache
from .._base._compat import effect_kind
from .._base._messages import RowMixingWarning, warn_at_caller
from .._core._chunk_size import lapack_can_hang
from .._core._chunks import in_groups_of
from .._core._devices import Resources, kept_rows
from .._core._engines import requested
from .._core._job import COMPILED, ArgumentSpec, ChunkFunction, Job, Task
from .._jaxprs import _context, _walk
from .._jaxprs._derivatives import read_rules
from .._jaxprs._estimate import has_costly_branches, read_cost
from ._arguments import Call, Flattener
from ._flat import Flat
from ._options import Options
from ._results import Generator, Output, key_spec
from ._traces import Traces


class Specialization:
    """Converts between a call's arrays and the job's, which are plain and have their rows first."""

    def __init__(
        self, func: Callable[..., PyTree], call: Call, options: Options, rows: int, devices: int
    ) -> None:
        manual = _context.in_manual_mesh()
        self._one_device = nested = manual or _context.is_nested()
        shard = ceil_div(rows, 1 if nested else devices)
        self.flat = Flat(func, call, options)
        self.traces = traces = Traces(self.flat, call, rows, shard, keep_mesh=manual)
        first = traces.first
        arrays = list(zip(first.result.leaves, first.jaxpr.outvars, traces.row_axes, strict=True))
        self.outputs = [
            Output.of(leaf, var.aval, axis) for leaf, var, axis in arrays if axis is not None
        ]
        self._unmapped: RecentCache[Callable[..., list[Array]]] = RecentCache(4)
        self._is_mapped = [axis is not None for axis in traces.row_axes]
        self._axes = [leaf.axis for leaf in call.structure.operands] + [None] * len(traces.captured)
        captured = [(x.shape, x.dtype, jax.typeof(x).weak_type) for x in self.captured()]
        specs = list(map(_input_spec, call.types() + captured, self._axes))
        self.generators = [generator for _, generator in specs]
        self._plain = not any(self._axes) and not any(self.generators) and not captured
        self._reads_refs = any(map(_context.is_ref, traces.captured))
        self.closes_over_tracers = any(isinstance(x, jax.core.Tracer) for x in traces.captured)

        cost = read_cost(first.jaxpr, traces.sizes)
        if traces.single_row is not None:
            cost = dataclasses.replace(cost, branches=has_costly_branches(traces.single_row.jaxpr))
        effects = frozenset(map(effect_kind, first.jaxpr.effects))
        # JAX orders effects on one device only. A stack of matrices within a row cannot be chunked
        # clear of the LAPACK deadlock, but LAPACK then spreads it over the cores by itself.
        stacks = cost.matrix_stacks and lapack_can_hang(jax.default_backend())
        self._one_device |= "axis" in effects
        self._one_device |= traces.only is None and ("ordered" in effects or stacks)
        must_run_whole = traces.has_collective or options.chunk_size == "auto"
        self.job = Job(
            name=re.sub(r"\W", "", getattr(func, "__name__", "")) or "function",
            inputs=tuple(spec for spec, _ in specs),
            outputs=tuple(output.spec for output in self.outputs),
            chunk_size=options.chunk_size,
            max_memory=options.max_memory,
            engine=options.engine,
            make_function=functools.partial(self._function, self.outputs),
            read_cost=lambda: cost,
            read_rules=functools.cache(lambda: read_rules(traces.analysis())),
            effects=effects - {"local"},
            mixing=traces.mixing,
            whole=traces.mixing is not None and must_run_whole,
            only_chunk=traces.only,
            uses_refs="local" in effects,
            nested=nested,
        )

    def task(self, rows: int, resources: Resources) -> Task:
        # Under `jit`, a mutable array ties the program to its own device.
        tied = self._reads_refs and not _context.at_top_level()
        devices = 1 if self._one_device or tied else max(min(resources.devices, rows), 1)
        alone = self.job.nested or tied or (self._one_device and self.job.effects)
        return Task(self.job, rows, devices, 1 if alone else max(min(resources.threads, rows), 1))

    def captured(self) -> list[Array]:
        return [x[...] if _context.is_ref(x) else x for x in self.traces.captured]

    def takes_as_given(self, call: Call, rows: int) -> bool:
        """Whether the call's arrays are the job's inputs."""
        abstract = any(type(x) is jax.ShapeDtypeStruct for x in call.operands)
        return self._plain and rows == call.rows and not abstract

    def plain_result(self, rows: int) -> PyTree | None:
        """The result's structure, if the job's outputs are its leaves."""
        result = self.traces.result(rows)
        changed = any(x.wanted or x.generator is not None for x in self.outputs)
        changed = changed or any(x.is_float0 for x in result.leaves)
        return None if changed or len(self.outputs) < len(result.statics) else result.tree

    def operands(self, call: Call, rows: int) -> list[Array]:
        """The job's inputs."""
        if self.takes_as_given(call, rows):
            return call.operands
        operands, drops = [], rows < call.rows
        given = call.operands + self.captured()
        for x, axis, generator, spec in zip(
            given, self._axes, self.generators, self.job.inputs, strict=True
        ):
            if isinstance(x, jax.ShapeDtypeStruct):
                sharding = None if axis or generator or drops else x.sharding
                operands.append(spec.type(rows).update(sharding=sharding))
                continue
            x = rows_first(x, axis)
            x = x if generator is None else jax.random.key_data(x)
            operands.append(x[:rows] if drops and axis is not None else x)
        return operands

    def finish(self, outputs: Sequence[Array], operands: Sequence[Array], rows: int) -> PyTree:
        """The caller's result, from the job's outputs."""
        arrays = [output.finish(y, rows) for output, y in zip(self.outputs, outputs, strict=True)]
        return self.fill(arrays, self.unmapped_outputs(operands, rows), rows)

    def result_types(self, rows: int) -> PyTree:
        self.job.function(
            self.job.only_chunk or (rows if self.job.mixing else 2)
        )  # checks the result
        has_rows = jax.eval_shape(
            lambda ys: [x.finish(y, rows) for x, y in zip(self.outputs, ys, strict=True)],
            [spec.type(rows) for spec in self.job.outputs],
        )
        inputs = [spec.type(rows) for spec in self.job.inputs]
        return self.fill(
            has_rows, jax.eval_shape(lambda xs: self.unmapped_outputs(xs, rows), inputs), rows
        )

    def fill(self, has_rows: Sequence[Array], unmapped: Sequence[Array], rows: int) -> PyTree:
        sources = iter(unmapped), iter(has_rows)
        return self.traces.result(rows).fill([next(sources[x]) for x in self._is_mapped])

    @property
    def unmapped_need_all_rows(self) -> bool:
        pairs = zip(self.traces.states, self._is_mapped, strict=True)
        return any(state is not None for state, has_rows in pairs if not has_rows)

    def unmapped_outputs(self, operands: Sequence[Array], rows: int) -> list[Array]:
        """The arrays with None in `out_axes`. Unless they come from the rows, any two will do."""
        if all(self._is_mapped):
            return []
        real = self.unmapped_need_all_rows
        size = self.traces.for_chunk(2).rows if self.traces.any_size and not real else rows
        inputs = [
            x if real or not spec.mapped else jnp.zeros(spec.full_shape(size), spec.dtype)
            for spec, x in zip(self.job.inputs, operands, strict=True)
        ]
        return list(self._unmapped.fetch(size, lambda: self._unmapped_function(size))(*inputs))

    def _unmapped_function(self, rows: int) -> Callable[..., list[Array]]:
        trace = self.traces.for_chunk(rows) if self.traces.any_size else self.traces.at(rows)
        trace = trace if trace.rows == rows else self.traces.at(rows)
        jaxpr = _walk.pruned(trace.jaxpr, [not x for x in self._is_mapped])
        evaluate, generators = self.traces.evaluator(trace._replace(jaxpr=jaxpr)), self.generators
        return jax.jit(
            lambda *xs: evaluate(jnp.arange(rows, dtype=jnp.int32), with_keys(xs, generators))
        )

    @functools.cached_property
    def rows_job(self) -> Job:
        """The job with no reduction, whose outputs all come by row, and which never runs whole."""
        outputs = [output._replace(wanted=0) for output in self.outputs]
        auto = self.job.chunk_size == "auto"
        return dataclasses.replace(
            self.job,
            outputs=tuple(output.spec for output in outputs),
            make_function=functools.partial(self._function, outputs),
            # Small chunks would only add to the ways in which a mixed result can vary.
            chunk_size=None if self.job.whole and auto else self.job.chunk_size,
            whole=False,
        )

    def _function(self, outputs: Sequence[Output], chunk: int) -> ChunkFunction:
        row = self.traces.single_row if chunk == 1 else None
        trace, single = row or self.traces.for_chunk(chunk), row is not None
        # The function must not refer to `self`, which may hold tracers.
        evaluate, mapped = self.traces.evaluator(trace), [spec.mapped for spec in self.job.inputs]
        generators, has_rows = self.generators, self._is_mapped

        def function(index: Array, weight: Array, *operands: Array) -> list[Array]:
            if single:
                operands = tuple(x[0] if m else x for m, x in zip(mapped, operands, strict=True))
            values = evaluate(index[0] if single else index, with_keys(operands, generators))
            kept = (jnp.asarray(y) for y, keep in zip(values, has_rows, strict=True) if keep)
            return [
                output.from_chunk(output.rows_first(y[None] if single else y), weight)
                for output, y in zip(outputs, kept, strict=True)
            ]

        if trace.rows == chunk:
            return function
        return in_groups_of(function, trace.rows, self.job.inputs, [x.spec for x in outputs])

    def traced_anew(self, index: Array, weight: Array, *operands: Array) -> list[Array]:
        """A chunk in the user's `shard_map`, where types say which values vary."""
        own = len(self.flat.structure.operands)
        values, _ = self.flat(index, with_keys(operands, self.generators)[:own])
        kept = (y for y, keep in zip(values, self._is_mapped, strict=True) if keep)
        pairs = zip(self.outputs, kept, strict=True)
        return [output.from_chunk(output.rows_first(y), weight) for output, y in pairs]

    def warn_of_mixing(self, streamed: bool = False) -> None:
        job = self.job
        if job.mixing is None or requested(job.engine).engine in COMPILED:
            return
        if job.whole and not streamed:
            outcome = (
                "So it runs whole, on one device, which gives the right result but no speed-up"
            )
            outcome += "; if that exceeds max_memory, each chunk sees only its own rows" * bool(
                job.max_memory
            )
        else:
            outcome = "Each chunk sees only its own rows, so the result may be wrong"
        warn_at_caller(
            f"the function may mix rows, through {job.mixing}. {outcome}. Compute that outside and "
            "pass it as an argument, or write the function for one row and use parajax.vmap."
            + " If the rows are independent after all, set chunk_size."
            * (job.whole and not streamed and not self.traces.has_collective),
            RowMixingWarning,
        )


def with_keys(operands: Sequence[Array], generators: Sequence[Generator]) -> list[Array]:
    return [
        x if generator is None else jax.random.wrap_key_data(x, impl=generator)
        for x, generator in zip(operands, generators, strict=True)
    ]


def _input_spec(
    type_: tuple[Shape, DType, bool], axis: int | None
) -> tuple[ArgumentSpec, Generator]:
    shape, dtype, weak = type_
    shape = shape if axis is None else without_axis(shape, axis)
    if _leaves.is_key(dtype):
        return key_spec(shape, dtype, axis is not None)
    return ArgumentSpec(
        tuple(shape), jax.dtypes.canonicalize_dtype(dtype), weak, axis is not None
    ), None


class Dispatcher:
    """The traced calls of one decorated function, looked up by the type of one row."""

    def __init__(self, func: Callable[..., PyTree], options: Options) -> None:
        self.func, self.options = func, options
        self.flattener = Flattener(func, options)
        self._any_size: RecentCache[Specialization] = RecentCache()
        self._one_size: RecentCache[Specialization] = RecentCache(32)
        self.repeats: RecentCache[Callable[[Sequence[Array]], PyTree]] = RecentCache(16)

    def flatten(
        self,
        bound: tuple[object, ...],
        args: tuple[PyTree, ...],
        kwargs: dict[str, PyTree],
        *,
        lazy: bool = False,
    ) -> Call:
        """`bound` holds a method's `self`. With `lazy`, the rows are left unread."""
        call = self.flattener.flatten(bound + args, kwargs, method=bool(bound), lazy=lazy)
        return call.counted(self.options.one_row.axis_size if self.options.one_row else None)

    def get(self, call: Call, resources: Resources) -> tuple[Specialization, Task]:
        devices = resources.devices
        rows = kept_rows(call.rows, devices, self.options.remainder_strategy)
        key: Hashable = call.key(with_rows=False), _context.settings_key()
        specialization = self._any_size.get(key) or self._one_size.get((key, rows, devices))
        if specialization is None:
            specialization = Specialization(self.func, call, self.options, rows, devices)
            if not specialization.closes_over_tracers:
                any_size = specialization.traces.any_size
                (self._any_size if any_size else self._one_size).put(
                    key if any_size else (key, rows, devices), specialization
                )
        return specialization, specialization.task(rows, resources)

    def clear(self) -> None:
        self._any_size.clear()
        self._one_size.clear()
        self.repeats.clear()
