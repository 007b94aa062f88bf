"""What is tuned: a plain function, or a parallelized one with its own options."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from .._base._cache import RecentCache
from .._base._leaves import static_key
from .._call._arguments import Call, Form, Parameters, Sorter
from .._call._options import Options, check_options
from .._call._program import Program
from .._core import _planner
from .._core._plan import Facts, Plan, ceil_div
from .._parallelize import Parallelized
from ._search import combinations

Values = dict[str, Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Bound = tuple[Any, ...]  # a method's `self`, or nothing
Prepared = tuple[Callable[[], object], Callable[[], Any]]

_OPTIONS = ("chunk_size", "max_devices")


def values_key(values: Mapping[str, Any]) -> Hashable:
    return tuple((name, static_key(value)) for name, value in values.items())


class Plain:
    """Each candidate is the function under `jit`, with its values as keyword arguments."""

    def __init__(self, func: Callable[..., Any], names: list[str], static: tuple[str, ...]) -> None:
        Parameters(func).check_names("hyperparams", names)
        self.func, self.options = func, None
        self._sorter = Sorter(func, Options(in_axes=None, static_argnames=static))
        self._jitted: RecentCache[Any] = RecentCache(64)

    def sort(self, arguments: Arguments, bound: Bound) -> Call:
        return self._sorter.sort(bound + arguments[0], arguments[1], method=bool(bound))

    def space(
        self, lists: Mapping[str, list[Any]], arguments: Arguments, bound: Bound
    ) -> list[Values]:
        return combinations(lists)

    def call(self, values: Values, arguments: Arguments, bound: Bound) -> Any:
        call = self.sort(arguments, bound)
        return self._cached(values, call)(*_weak_numbers(call))

    def prepare(
        self, values: Values, arguments: Arguments, bound: Bound, out_shardings: Any
    ) -> Prepared:
        call = self.sort(arguments, bound)
        jitted = self._cached(values, call)
        if out_shardings is not None:
            jitted = jax.jit(jitted, out_shardings=out_shardings)
        operands = [jnp.asarray(x) for x in _weak_numbers(call)]
        return jitted.lower(*operands).compile, functools.partial(jitted, *operands)

    def _cached(self, values: Values, call: Call) -> Any:
        key = values_key(values), call.form, tuple(map(static_key, call.statics))
        return self._jitted.get(key) or self._jitted.put(
            key, self._jit(values, call.form, call.statics)
        )

    def _jit(self, values: Values, form: Form, statics: list[Any]) -> Any:
        def candidate(*operands: Any) -> Any:
            args, kwargs = form.rebuild(operands, statics, None)
            return self.func(*args, **kwargs, **values)

        return jax.jit(candidate)


def _weak_numbers(call: Call) -> list[Any]:
    pairs = zip(call.form.operands, call.operands, strict=True)
    return [x.item() if leaf.is_number else x for leaf, x in pairs]


class Parallel:
    """Each candidate is the function parallelized anew. Other values are static arguments."""

    def __init__(
        self, parallel: Parallelized[..., Any], names: list[str], static: tuple[str, ...]
    ) -> None:
        self.func, options = parallel._recipe
        self._own_bound = parallel._bound
        for name in _OPTIONS:
            if name in names and getattr(options, name) != getattr(Options(), name):
                raise ValueError(f"{name} is fixed by parallelize, so it cannot be in hyperparams.")
        if "max_devices" in names and options.remainder_strategy == "drop":
            raise ValueError('max_devices cannot be tuned under "drop": it decides the rows.')
        own = [name for name in names if name not in _OPTIONS]
        Parameters(self.func).check_names("hyperparams", own)
        static_argnames = (*options.static_argnames, *static, *own)
        self.options: Options = dataclasses.replace(options, static_argnames=static_argnames)
        self._variants: RecentCache[Parallelized[..., Any]] = RecentCache(64)
        self._sorter = Sorter(self.func, self.options)

    def sort(self, arguments: Arguments, bound: Bound) -> Call:
        bound = bound or self._own_bound
        return self._sorter.sort(bound + arguments[0], arguments[1], method=bool(bound))

    def space(
        self, lists: Mapping[str, list[Any]], arguments: Arguments, bound: Bound
    ) -> list[Values]:
        """Auto's own choice comes first, so that its output is the reference."""
        others = combinations({k: v for k, v in lists.items() if k not in _OPTIONS})
        program, plan = self._first_plan(others, arguments, bound)
        facts = program.job.facts
        free = self.options.chunk_size == "auto" and program.rows > 0
        chunks = [plan.chunk_size if free else self.options.chunk_size]
        if free and program.job.chunk_size == "auto" and program.job.only_chunk is None:
            chunks += _chunk_sizes(ceil_div(program.rows, plan.devices), facts, plan.chunk_size)
        counts = [self.options.max_devices or max(plan.devices, 1)]
        if self.options.max_devices is None and self.options.remainder_strategy == "pad":
            counts += sorted({counts[0] // 2, counts[0] // 4, 1} - {0, counts[0]}, reverse=True)
        chunks, counts = lists.get("chunk_size", chunks), lists.get("max_devices", counts)
        return [
            {"chunk_size": chunk, "max_devices": count, **other}
            for i, count in enumerate(counts)
            # Fewer devices win only where overhead rules, and the chunk matters little there.
            for chunk in (chunks if i == 0 or "max_devices" in lists else chunks[:1])
            for other in others
        ]

    def call(self, values: Values, arguments: Arguments, bound: Bound) -> Any:
        args, kwargs = self._with(values, arguments)
        return self._variant(values, bound)(*args, **kwargs)

    def prepare(
        self, values: Values, arguments: Arguments, bound: Bound, out_shardings: Any
    ) -> Prepared:
        func, (args, kwargs) = self._variant(values, bound), self._with(values, arguments)
        plan, wanted = func.plan(*args, **kwargs), values.get("chunk_size")
        searched = self.options.chunk_size == "auto" and isinstance(wanted, int)
        if searched and plan.chunk_size < min(wanted or 0, plan.rows_per_device):
            raise ValueError(plan.reason)

        def run() -> Any:
            result = func(*args, **kwargs)
            return result if out_shardings is None else jax.device_put(result, out_shardings)

        return func.lower(*args, **kwargs).compile, run

    def _first_plan(
        self, others: list[Values], arguments: Arguments, bound: Bound
    ) -> tuple[Program, Plan]:
        """Auto's plan for the first of the user's combinations that can be traced."""
        func = self._variant({}, bound)

        def plan(values: Values) -> tuple[Program, Plan]:
            args, kwargs = self._with(values, arguments)
            return func._prepare(args, kwargs)[0], func.plan(*args, **kwargs)

        for values in others[:-1]:
            with contextlib.suppress(Exception):  # the search records it
                return plan(values)
        return plan(others[-1])

    @staticmethod
    def _with(values: Values, arguments: Arguments) -> Arguments:
        args, kwargs = arguments
        return args, {**kwargs, **{k: v for k, v in values.items() if k not in _OPTIONS}}

    def _variant(self, values: Values, bound: Bound) -> Parallelized[..., Any]:
        chosen = {name: values[name] for name in _OPTIONS if name in values}
        if (variant := self._variants.get(key := values_key(chosen))) is None:
            checked = check_options(**chosen)
            options = dataclasses.replace(self.options, **{k: getattr(checked, k) for k in chosen})
            variant = self._variants.put(key, Parallelized(self.func, options))
        bound = bound or self._own_bound
        return variant._bind(*bound) if bound else variant


def _chunk_sizes(shard: int, facts: Facts, auto: int) -> list[int]:
    """Powers of two, from a vector register's worth of rows to several caches' worth."""
    row_bytes = max(facts.row_bytes, 1)
    least = 1 if facts.uneven else 64 // row_bytes
    most = max(16 * _planner.machine().cache_bytes // row_bytes, 2 * auto)
    powers = [2**n for n in range(31) if n <= 10 or n % 2 == 0]
    sizes = [size for size in powers if least <= size < shard] + [shard]
    return [size for size in sizes if size <= most and size != auto]


def make_subject(
    func: Callable[..., Any], names: list[str], static: tuple[str, ...] = ()
) -> Plain | Parallel:
    if isinstance(func, Parallelized):
        return Parallel(func, names, static)
    return Plain(func, names, static)
