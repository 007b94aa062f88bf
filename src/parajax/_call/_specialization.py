"""A function that is traced for one type of call, and the way from a call's arrays to its job's."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .._base._arrays import Array, PyTree, ceil_div, rows_first
from .._base._cache import RecentCache
from .._base._collector import seldom_collecting
from .._base._compat import jax_jit
from .._base._leaves import with_keys
from .._base._messages import RowMixingWarning, warn_at_caller
from .._core import _log, _planner
from .._core._devices import Resources
from .._core._engines import requested
from .._core._job import COMPILED, Job, JobFunction, Task
from .._core._shared import shared
from .._jaxprs import _context
from . import _row_function
from ._arguments import Call
from ._batch_function import BatchFunction
from ._flat import Flat
from ._front_end import FrontEnd, Trace
from ._options import Options


class Specialization:
    """A function for one type of call. Its job's arrays are plain, and have their rows first."""

    @seldom_collecting()
    def __init__(
        self, func: Callable[..., PyTree], call: Call, options: Options, rows: int, devices: int
    ) -> None:
        flat = Flat(func, call, options)
        self._nested = flat.in_manual_mesh or _context.is_nested()
        self._sizes = max(rows, 1), max(ceil_div(rows, 1 if self._nested else devices), 1)
        self.front: FrontEnd
        if options.one_row is None or flat.in_manual_mesh:
            self.front = BatchFunction(flat, flat, *self._sizes)
        else:
            self.front = _row_function.read(flat, options.one_row.axis_name, *self._sizes)
        self.outputs = self.front.outputs()
        self._mapped = [axis is not None for axis in self.front.row_axes]
        self._axes = [leaf.axis for leaf in call.structure.operands]
        self._generators = self.front.generators[: len(self._axes)]
        self._jobs: dict[bool, Job] = {}
        self._unmapped: RecentCache[tuple[JobFunction, int | None]] = RecentCache(4)

    def task(self, rows: int, resources: Resources) -> Task:
        top_level = _context.at_top_level()
        if (job := self._jobs.get(kind := top_level or not self.front.has_two_jobs)) is None:
            job = self.front.job(self.outputs, at_top_level=top_level)
            self._jobs[kind] = job
            _log.start_anew(job)
        # Under `jit`, a mutable array ties the program to its own device.
        is_tied = self.front.reads_refs and not top_level
        return _planner.task(job, rows, resources, nested=self._nested, is_tied=is_tied)

    def takes_as_given(self, call: Call, rows: int) -> bool:
        """Whether the call's arrays are the job's first inputs."""
        abstract = any(type(x) is jax.ShapeDtypeStruct for x in call.operands)
        return rows == call.rows and not (abstract or any(self._axes) or any(self._generators))

    def plain_result(self, rows: int) -> PyTree | None:
        """The result's structure, if the job's outputs are its leaves."""
        result = self.front.result(rows)
        changed = any(x.wanted or x.generator is not None for x in self.outputs)
        changed = changed or any(x.is_float0 for x in result.leaves)
        return None if changed or len(self.outputs) < len(result.statics) else result.tree

    def operands(self, call: Call, rows: int) -> list[Array]:
        """The job's inputs."""
        operands, drops = [], rows < call.rows
        for x, axis, generator, spec in zip(
            call.operands, self._axes, self._generators, self.front.inputs, strict=False
        ):
            if isinstance(x, jax.ShapeDtypeStruct):
                sharding = None if axis or generator or drops else x.sharding
                operands.append(spec.type(rows).update(sharding=sharding))
                continue
            x = rows_first(x, axis)
            x = x if generator is None else jax.random.key_data(x)
            operands.append(x[:rows] if drops and axis is not None else x)
        return operands + self.front.captured()

    def finish(self, outputs: Sequence[Array], operands: Sequence[Array], rows: int) -> PyTree:
        """The caller's result, from the job's outputs."""
        arrays = [output.finish(y, rows) for output, y in zip(self.outputs, outputs, strict=True)]
        return self.fill(arrays, self.unmapped_outputs(operands, rows), rows)

    def result_types(self, rows: int) -> PyTree:
        division = self.front.division
        self.front.check(division.only_chunk or (rows if division.mixing else 2))
        inputs = [spec.type(rows) for spec in self.front.inputs]
        outputs = [output.spec.type(rows) for output in self.outputs]

        def arrays(xs: list[Array], ys: list[Array]) -> tuple[list[Array], list[Array]]:
            finished = [output.finish(y, rows) for output, y in zip(self.outputs, ys, strict=True)]
            return finished, self.unmapped_outputs(xs, rows)

        mapped, unmapped = jax.eval_shape(arrays, inputs, outputs)
        return self.fill(mapped, unmapped, rows)

    def fill(self, mapped: Sequence[Array], unmapped: Sequence[Array], rows: int) -> PyTree:
        sources = iter(unmapped), iter(mapped)
        return self.front.result(rows).fill([next(sources[x]) for x in self._mapped])

    def unmapped_outputs(self, operands: Sequence[Array], rows: int) -> list[Array]:
        """The arrays with None in `out_axes`. Unless they come from the rows, any rows will do."""
        if all(self._mapped):
            return []
        function, size = self._unmapped.fetch(rows, lambda: self.front.unmapped(rows))
        real = self.front.unmapped_need_all_rows
        inputs = [
            x if real or not spec.mapped else jnp.zeros(spec.full_shape(size), spec.dtype)
            for spec, x in zip(self.front.inputs, operands, strict=True)
        ]
        for place, (spec, x) in enumerate(zip(self.front.inputs, inputs, strict=True)):
            if spec.weak and isinstance(x, np.ndarray) and not x.ndim:  # a Python number
                inputs[place] = x.item()
        if not _context.at_top_level():
            return function.call(*inputs)
        return list(shared(lambda: jax_jit(function.call), jax_jit, function.key)(*inputs))

    @functools.cached_property
    def streamed_job(self) -> Job:
        """The job with no reduction, whose outputs all come by row, and which never runs whole."""
        job = self.front.job([x._replace(wanted=0) for x in self.outputs], at_top_level=True)
        _log.start_anew(job)
        if not job.division.whole:
            return job
        # Small chunks would only add to the ways in which a mixed result can vary.
        chunk_size = None if job.chunk_size == "auto" else job.chunk_size
        division = job.division._replace(whole=False)
        return dataclasses.replace(job, chunk_size=chunk_size, division=division)

    def batch_trace(self) -> Trace:
        return self.front.batch_trace(*self._sizes)

    def traced_anew(self, weight: Array, *operands: Array) -> list[Array]:
        """A chunk in the user's `shard_map`, where types say which values vary."""
        own = with_keys(operands[: len(self._axes)], self._generators)
        values = itertools.compress(self.front.flat(len(weight), own)[0], self._mapped)
        return [
            output.from_chunk(y, weight) for output, y in zip(self.outputs, values, strict=True)
        ]

    def warn_of_mixing(self, streamed: bool = False) -> None:
        division, options = self.front.division, self.front.flat.options
        if division.mixing is None or requested(options.engine).engine in COMPILED:
            return
        if whole := division.whole and not streamed:
            outcome = (
                "So it runs whole, on one device, which gives the right result but no speed-up"
            )
            if options.max_memory:
                outcome += "; if that exceeds max_memory, each chunk sees only its own rows"
        else:
            outcome = "Each chunk sees only its own rows, so the result may be wrong"
        warn_at_caller(
            f"the function may mix rows, through {division.mixing}. {outcome}. Compute that "
            "outside and pass it as an argument, or write the function for one row and use "
            "parajax.vmap."
            + " If the rows are independent after all, set chunk_size."
            * (whole and not self.front.has_collective),
            RowMixingWarning,
        )
