"""What is tuned: a plain function, or a parallelized one with its own options."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping

import jax
import jax.numpy as jnp

from .._base import _signals
from .._base._arrays import Array, PyTree, ceil_div
from .._base._cache import RecentCache
from .._base._compat import jax_jit
from .._base._leaves import static_key
from .._call._arguments import Call, CallStructure, Flattener, Parameters
from .._call._dispatch import context_of
from .._call._options import Options, check_options
from .._core._chunk_size import worth_trying
from .._core._devices import Context
from .._core._engines import requested
from .._core._explain import close_rivals
from .._core._job import COMPILED, Task
from .._core._launch import compiler
from .._core._plan import Plan
from .._core._planner import exact_chunk
from .._parallelize import Parallelized, Recipe, prepare
from ._report import Values
from ._search import combinations

Arguments = tuple[tuple[PyTree, ...], dict[str, PyTree]]
Bound = tuple[object, ...]  # a method's `self`, or nothing
Lists = Mapping[str, list[object]]
Prepared = tuple[Callable[[], object], Callable[[], PyTree]]

_OPTIONS = ("chunk_size", "max_devices", "engine")


def values_key(values: Values) -> Hashable:
    return tuple((name, static_key(value)) for name, value in values.items())


class Plain:
    """Each candidate is the function under `jit`, with its values as keyword arguments."""

    def __init__(
        self, func: Callable[..., PyTree], names: list[str], static: tuple[str, ...]
    ) -> None:
        Parameters(func).check_names("hyperparams", names)
        self.func, self.options = func, None
        self._flattener = Flattener(func, Options(in_axes=None, static_argnames=static))
        self._jitted: RecentCache[jax.stages.Wrapped] = RecentCache(64)

    def flatten(self, arguments: Arguments, bound: Bound) -> Call:
        return self._flattener.flatten(bound + arguments[0], arguments[1], method=bool(bound))

    def open_names(self, lists: Lists) -> list[str]:
        return []

    def space(self, lists: Lists, arguments: Arguments, bound: Bound) -> list[Values]:
        return combinations(lists)

    def call(self, values: Values, arguments: Arguments, bound: Bound) -> PyTree:
        call = self.flatten(arguments, bound)
        return self._cached(values, call)(*_weak_numbers(call))

    def prepare(
        self, values: Values, arguments: Arguments, bound: Bound, out_shardings: PyTree
    ) -> Prepared:
        call = self.flatten(arguments, bound)
        jitted = self._cached(values, call)
        if out_shardings is not None:
            jitted = jax_jit(jitted, out_shardings=out_shardings)
        operands = [jnp.asarray(x) for x in _weak_numbers(call)]
        return jitted.lower(*operands).compile, functools.partial(jitted, *operands)

    def _cached(self, values: Values, call: Call) -> jax.stages.Wrapped:
        key = values_key(values), call.structure, tuple(map(static_key, call.statics))
        return self._jitted.get(key) or self._jitted.put(
            key, self._jit(values, call.structure, call.statics)
        )

    def _jit(
        self, values: Values, structure: CallStructure, statics: list[object]
    ) -> jax.stages.Wrapped:
        def candidate(*operands: Array) -> PyTree:
            args, kwargs = structure.rebuild(operands, statics)
            return self.func(*args, **kwargs, **values)

        return jax_jit(candidate)


def _weak_numbers(call: Call) -> list[Array]:
    pairs = zip(call.structure.operands, call.operands, strict=True)
    return [x.item() if leaf.is_number else x for leaf, x in pairs]


class Parallel:
    """Each candidate is the function parallelized anew. Other values are static arguments."""

    def __init__(
        self, parallel: Parallelized[..., PyTree], names: list[str], static: tuple[str, ...]
    ) -> None:
        self.func, options, self._own_bound = Recipe.of(parallel)
        # A function may have a parameter of its own that is called `engine`.
        self._settable = _OPTIONS[:2] if "engine" in Parameters(self.func).all else _OPTIONS
        for name in self._settable:
            if name in names and getattr(options, name) != getattr(Options(), name):
                raise ValueError(f"{name} is fixed by parallelize, so it cannot be in hyperparams.")
        if "max_devices" in names and options.remainder_strategy == "drop":
            raise ValueError('max_devices cannot be tuned under "drop": it decides the rows.')
        own = [name for name in names if name not in self._settable]
        Parameters(self.func).check_names("hyperparams", own)
        static_argnames = (*options.static_argnames, *static, *own)
        self.options: Options = dataclasses.replace(options, static_argnames=static_argnames)
        self._variants: RecentCache[Parallelized[..., PyTree]] = RecentCache(64)
        self._flattener = Flattener(self.func, self.options)

    def flatten(self, arguments: Arguments, bound: Bound) -> Call:
        bound = bound or self._own_bound
        return self._flattener.flatten(bound + arguments[0], arguments[1], method=bool(bound))

    def space(self, lists: Lists, arguments: Arguments, bound: Bound) -> list[Values]:
        """Auto's own choice comes first, so that its output is the reference."""
        if "engine" not in lists or "engine" not in self._settable:
            return self._space(lists, {}, arguments, bound)
        spaces = (self._space(lists, {"engine": x}, arguments, bound) for x in lists["engine"])
        return [values for space in spaces for values in space]

    def _space(
        self, lists: Lists, engine: Values, arguments: Arguments, bound: Bound
    ) -> list[Values]:
        others = combinations({k: v for k, v in lists.items() if k not in self._settable})
        forced = requested(str(engine.get("engine", self.options.engine))).engine in COMPILED
        # Whether that engine can compile it is for the search to find out.
        task, context, plan = self._first_plan(
            others, {"engine": "xla"} if forced else engine, arguments, bound
        )
        job, devices = task.job, context.layout.devices
        free = (
            self.options.chunk_size == "auto"
            and task.rows > 0
            and not job.division.whole
            and not forced
        )
        chunks: list[object] = [self.options.chunk_size]
        if free:
            chunks = [auto := exact_chunk(job, task.rows, context.layout, agreed=False).chunk_size]
            if job.division.only_chunk is None:
                chunks += worth_trying(job.cost, ceil_div(task.rows, devices), auto)
        threads = context.threads if forced or plan.engine in COMPILED else 1
        counts: list[object] = [most := self.options.max_devices or max(devices, threads)]
        if self.options.max_devices is None and self.options.remainder_strategy == "pad":
            counts += sorted({most // 2, most // 4, 1} - {0, most}, reverse=True)
        chunks, counts = lists.get("chunk_size", chunks), lists.get("max_devices", counts)
        # A chunk size means XLA, so auto's engine is the candidate that leaves it to auto.
        compiled = ["auto"] if plan.engine in COMPILED and "chunk_size" not in lists else []
        space = [
            {"chunk_size": chunk, "max_devices": count, **engine, **other}
            for i, count in enumerate(counts)
            # Fewer devices win only where overhead rules, and the chunk matters little there.
            for chunk in [*compiled, *(chunks if i == 0 or "max_devices" in lists else chunks[:1])]
            for other in others
        ]
        if not free or engine or "chunk_size" in lists or "engine" not in self._settable:
            return space
        return space + [
            {"chunk_size": "auto", "max_devices": counts[0], "engine": rival, **other}
            for rival in close_rivals(job, task.rows, context, plan.engine)
            for other in others
        ]

    def open_names(self, lists: Lists) -> list[str]:
        """The options whose candidates parajax makes up."""
        return [name for name in self._settable if name not in lists]

    def call(self, values: Values, arguments: Arguments, bound: Bound) -> PyTree:
        args, kwargs = self._with(values, arguments)
        return self._variant(values, bound)(*args, **kwargs)

    def prepare(
        self, values: Values, arguments: Arguments, bound: Bound, out_shardings: PyTree
    ) -> Prepared:
        func, (args, kwargs) = self._variant(values, bound), self._with(values, arguments)
        plan, wanted = func.plan(*args, **kwargs), values.get("chunk_size")
        searched = self.options.chunk_size == "auto" and isinstance(wanted, int)
        if (
            searched
            and plan.engine == "xla"
            and plan.chunk_size < min(wanted or 0, plan.rows_per_device)
        ):
            raise ValueError(plan.reason)

        def run() -> PyTree:
            result = func(*args, **kwargs)
            return result if out_shardings is None else jax.device_put(result, out_shardings)

        specialization, task, call = prepare(func, args, kwargs)
        if task.rows == 0 or not (task.job.outputs or task.job.effects):
            return lambda: None, run
        return compiler(task, specialization.operands(call, task.rows)), run

    def _first_plan(
        self, others: list[Values], engine: Values, arguments: Arguments, bound: Bound
    ) -> tuple[Task, Context, Plan]:
        """Auto's plan for the first of the user's combinations that can be traced."""
        func = self._variant(engine, bound)

        def plan(values: Values) -> tuple[Task, Context, Plan]:
            args, kwargs = self._with(values, arguments)
            prepared = prepare(func, args, kwargs)
            if prepared[0].front.closes_over_tracers:
                raise TypeError(
                    "tune has to run the function, but that closes over a traced value. Pass the "
                    "value as an argument, with None in in_axes."
                )
            return prepared[1], context_of(*prepared), func.plan(*args, **kwargs)

        for values in others[:-1]:
            with _signals.suppress(Exception):  # the search records it
                return plan(values)
        return plan(others[-1])

    def _with(self, values: Values, arguments: Arguments) -> Arguments:
        args, kwargs = arguments
        return args, {**kwargs, **{k: v for k, v in values.items() if k not in self._settable}}

    def _variant(self, values: Values, bound: Bound) -> Parallelized[..., PyTree]:
        chosen = {name: values[name] for name in self._settable if name in values}
        if (variant := self._variants.get(key := values_key(chosen))) is None:
            checked = check_options(**chosen)
            options = dataclasses.replace(self.options, **{k: getattr(checked, k) for k in chosen})
            variant = self._variants.put(key, Parallelized(self.func, options))
        bound = bound or self._own_bound
        return variant.__get__(bound[0]) if bound else variant


def make_subject(
    func: Callable[..., PyTree], names: list[str], static: tuple[str, ...] = ()
) -> Plain | Parallel:
    if isinstance(func, Parallelized):
        return Parallel(func, names, static)
    return Plain(func, names, static)
