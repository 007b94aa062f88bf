"""From a call to its job, and from there to the way that suits the context of the call."""

import contextlib
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp

from .._base import _compat
from .._base._arrays import Array, PyTree, rows_first
from .._base._cache import RecentCache
from .._core import _autodiff, _devices, _explain, _launch, _log, _planner, _shared
from .._core._chunks import in_groups_of
from .._core._devices import Context, Resources, kept_rows
from .._core._job import Task
from .._core._plan import Plan
from .._jaxprs import _context, _sizes
from . import _recompiles
from ._arguments import Call, flattener_of
from ._flat import Flat
from ._options import Options
from ._results import Output, find_row_axis
from ._shortcuts import Shortcuts
from ._specialization import Specialization

_MOST_ROWS = 2_000_000_000  # row indices, with padding, are 32-bit integers


class Dispatcher:
    """One decorated function, with its traces by the type of one row."""

    def __init__(self, func: Callable[..., PyTree], options: Options) -> None:
        self.func, self.options = func, options
        self._flattener = flattener_of(func, options)
        self._specializations: RecentCache[Specialization] = RecentCache()
        self._shortcuts: Shortcuts | None = None  # until the second call, which many never have

    def clear(self) -> None:
        self._specializations.cache_clear()
        self._shortcuts = None
        _shared.cache.cache_clear()  # other functions keep what they use

    def flatten(
        self,
        bound: tuple[object, ...],
        args: tuple[PyTree, ...],
        kwargs: dict[str, PyTree],
        *,
        lazy: bool = False,
    ) -> Call:
        """Flatten a call. `bound` holds a method's `self`. With `lazy`, rows are left unread."""
        call = self._flattener.flatten(bound + args, kwargs, method=bool(bound), lazy=lazy)
        return call.counted(self.options.one_row.axis_size if self.options.one_row else None)

    def specialize(self, call: Call, resources: Resources) -> tuple[Specialization, Task]:
        rows = kept_rows(call.rows, resources.devices, self.options.remainder_strategy)
        key: Hashable = call.key(with_rows=False), _context.settings_key()
        with_size = key, rows, resources.devices
        found = self._specializations.get(key) or self._specializations.get(with_size)
        if found is None:
            found = Specialization(self.func, call, self.options, rows, resources.devices)
            if not found.front.closes_over_tracers:
                # One that serves a single size has several traces, so it counts for more.
                any_size = found.front.any_size
                self._specializations.put(
                    key if any_size else with_size, found, 1 if any_size else 8
                )
        return found, found.task(rows, resources)

    def run(
        self, bound: tuple[object, ...], args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
    ) -> PyTree:
        if (shortcuts := self._shortcuts) is not None:
            shortcut, leaves, key = shortcuts.find(bound, args, kwargs)
            if shortcut is not None:
                return shortcut(leaves)
        resources = _devices.resources(self.options.max_devices)
        call, top_level = self.flatten(bound, args, kwargs), _context.at_top_level()
        if jax.config.jax_disable_jit or not (top_level or _has_known_shapes(call.operands)):
            return self._run_plainly(call, resources)
        specialization, task = self.specialize(call, resources)
        if not (top_level or _has_known_shapes(specialization.front.first.consts)):
            return self._run_plainly(call, resources)
        specialization.warn_of_mixing()
        operands = specialization.operands(call, task.rows)
        programs = _log.compiled.programs
        try:
            outputs = _compute(specialization, task, operands, top_level)
        except FloatingPointError:
            # Under `jax_debug_nans`, a plain run raises at the operation that is at fault.
            self._run_plainly(call, resources)
            raise
        if _log.compiled.programs > programs and (top_level or not _context.is_staging()):
            _recompiles.note(specialization.front)
        if shortcuts is None:
            self._shortcuts = Shortcuts()
        elif key is not None and not specialization.front.closes_over_tracers:
            shortcuts.add(key, leaves, specialization, task, call)
        return specialization.finish(outputs, operands, task.rows)

    def _run_plainly(self, call: Call, resources: Resources) -> PyTree:
        """Call the function on the whole batch, untraced, as `jax.disable_jit` asks."""
        strategy, known = self.options.remainder_strategy, not _sizes.is_symbolic([call.rows])
        rows = kept_rows(call.rows, resources.devices, strategy) if known else call.rows
        operands = []
        for leaf, x in zip(call.structure.operands, call.operands, strict=True):
            x = x.item() if leaf.is_number else rows_first(jnp.asarray(x), leaf.axis)
            operands.append(x if leaf.axis is None or rows == call.rows else x[:rows])
        values, result = Flat(self.func, call, self.options)(rows, operands)
        pairs = list(zip(result.leaves, values, strict=True))
        axes = [find_row_axis(leaf, y.shape, rows, range(y.ndim)) for leaf, y in pairs]
        if known and any(leaf.wanted and y.shape.count(rows) > 1 for leaf, y in pairs):
            # Only a trace can tell which of two equal axes has the rows.
            with contextlib.suppress(jax.errors.JAXTypeError), jax.disable_jit(False):
                axes = self.specialize(call, resources)[0].front.row_axes
        finished = []
        for (array, y), axis in zip(pairs, axes, strict=True):
            if axis is not None:
                output = Output.of(array, jax.typeof(y), axis)
                y = output.finish(output.from_chunk(y, jnp.ones(rows, jnp.float32)), rows)
            finished.append(y)
        return result.fill(finished)


def _has_known_shapes(arrays: Sequence[Array]) -> bool:
    """Whether no size is a symbol, as under `jax.export` or an outer map's examination."""
    return not any(_sizes.is_symbolic(getattr(x, "shape", ())) for x in arrays)


def _compute(
    specialization: Specialization, task: Task, operands: Sequence[Array], top_level: bool
) -> list[Array]:
    job, rows = task.job, task.rows
    if rows == 0:
        return [jnp.zeros(spec.full_shape(0), spec.dtype) for spec in job.outputs]
    if rows > _MOST_ROWS:
        raise ValueError(
            f"a call takes at most {_MOST_ROWS:,} rows, but got {rows:,}. Use parajax.stream, "
            "or put several items in each row."
        )
    if not job.outputs and not job.effects:
        return []
    if top_level:
        return _launch.launch(task, operands)
    context = _devices.in_trace(task, operands)
    if context.place == "map":  # JAX itself must transform the loop over chunks
        entry = _log.Entry(task, (rows, context.place))
        entry.write(schedule := _planner.schedule(job, rows, context))
        chunk, front = schedule.chunk, specialization.front
        if front.flat.in_manual_mesh:
            function, chunk = specialization.traced_anew, front.check(chunk)
        else:
            function = job.function(chunk).call
        compute = in_groups_of(function, chunk, job.inputs, job.outputs)
        return compute(jnp.ones(rows, jnp.float32), *operands)
    if specialization.front.must_trace_now:
        task = _planner.traced_now(task, context)
    return _autodiff.run_in_mesh(task, operands)


def context_of(specialization: Specialization, task: Task, call: Call) -> Context:
    operands = specialization.operands(call, task.rows)
    if _context.at_top_level():
        return _devices.at_top_level(task, operands)[0]._replace(compiles=False)
    return _devices.in_trace(task, operands)._replace(compiles=False)


def plan(specialization: Specialization, task: Task, call: Call) -> Plan:
    specialization.warn_of_mixing()
    if task.rows == 0:
        return Plan(0, 0, 0, 0, "the batch is empty")
    operands = zip(task.job.inputs, specialization.operands(call, task.rows), strict=True)
    perturbed = tuple(spec.is_inexact and _compat.is_differentiated(x) for spec, x in operands)
    found = _explain.plan(task, context_of(specialization, task, call), perturbed)
    if found.engine == "xla":
        specialization.front.check(found.chunk_size)  # from now on, the plan is for this function
    return found
