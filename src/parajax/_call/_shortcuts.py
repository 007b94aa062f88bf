"""A short way for a top-level call that is like an earlier one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np

from .._base import _compat, _leaves
from .._base._arrays import Array, PyTree
from .._base._cache import RecentCache
from .._core import _launch
from .._core._job import Task
from .._core._xla import XlaExecutor
from .._jaxprs import _context, _walk
from ._arguments import Call
from ._specialization import Specialization

Shortcut = Callable[[Sequence[Array]], PyTree]  # takes the leaves of the arguments

Key = list[Any]

_config, _nans, _infs = cast(Any, (jax.config, jax.debug_nans, jax.debug_infs))
_engine, _threads = map(_compat.environment_reader, ("PARAJAX_ENGINE", "PARAJAX_NUM_THREADS"))


class Shortcuts:
    """The latest calls of one function, by all that their ways depend on.

    A small call under `jit` takes as long as a dozen calls in Python, so this makes few.
    """

    def __init__(self) -> None:
        self._known: RecentCache[Shortcut] = RecentCache(16)
        self._last: tuple[Key | None, Shortcut | None] = None, None  # which takes no hashing
        self._static_places: tuple[int, ...] = ()  # at which a number has been static
        self._array: Any = _compat.array_class()
        self._leaf_types = {self._array, np.ndarray, float, int}
        self._settings = _context.settings_reader()

    def find(
        self, bound: tuple[object, ...], args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
    ) -> tuple[Shortcut | None, Sequence[Array], Key | None]:
        """A call's shortcut if it has one, its leaves, and its key if it can have a shortcut."""
        is_traced = _compat.find_top_trace(()) is not _context.TOP_LEVEL
        if is_traced or _nans.value or _infs.value or _config.jax_disable_jit:
            return None, (), None
        key: Key = [self._settings(), _context.generation.number, _engine(), _threads()]
        leaves: Sequence[Array] = args
        if bound or kwargs or not self._leaf_types.issuperset(map(type, args)):
            leaves, tree = jax.tree_util.tree_flatten((bound, args, kwargs))
            key.append(tree)
        for x in leaves:
            if (kind := type(x)) is self._array:
                key += x.aval, x.committed and x.sharding
            elif kind is float or kind is int:
                key.append(kind)
            elif (kind is np.ndarray or isinstance(x, np.number)) and not x.dtype.hasobject:
                key.append((x.shape, x.dtype))
            elif isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
                key += jax.typeof(x), x.committed and x.sharding
            elif not _leaves.is_array(x):
                key.append(_leaves.static_key(x))
            else:
                return None, (), None
        for place in self._static_places:
            key += map(_leaves.static_key, leaves[place : place + 1])
        last_key, shortcut = self._last
        if key != last_key and (shortcut := self._known.get(tuple(key))) is not None:
            self._last = key, shortcut
        return shortcut, leaves, key

    def add(
        self,
        key: Key,
        leaves: Sequence[Array],
        specialization: Specialization,
        task: Task,
        call: Call,
    ) -> None:
        """Remember a call that has just succeeded, unless each such call needs more than arrays."""
        job, structure, given, rows = task.job, call.structure, call.rows, task.rows
        if job.division.mixing or not (rows and job.outputs):
            return
        static = {*self._static_places, *(x.place for x in structure.statics if x.named_static)}
        if len(static) > len(self._static_places):  # then the key does not tell all
            self._static_places = tuple(static)
            self._known.cache_clear()
            self._last = None, None
            return
        operands = specialization.operands(call, rows)
        run, tree = _launch.prepared(task, operands), specialization.plain_result(rows)
        program = None
        if isinstance(run, XlaExecutor) and run.needs_no_placing(operands):
            program, run = run.program, run.compute
        captured = operands[len(call.operands) :]
        is_plain = specialization.takes_as_given(call, rows) and not specialization.front.reads_refs

        steps = [
            (leaf.place, _converter(leaves[leaf.place], x, leaf.name))
            for leaf, x in zip(structure.operands, call.operands, strict=True)
        ]

        def in_general(leaves: Sequence[Array]) -> PyTree:
            arrays = [convert(leaves[place]) for place, convert in steps]
            if is_plain and tree is not None:
                return tree.unflatten(run(arrays + captured))
            operands = specialization.operands(Call(structure, arrays, [], given), rows)
            return specialization.finish(run(operands), operands, rows)

        shortcut: Shortcut = in_general
        if is_plain and tree is not None and all(map(_needs_no_converting, leaves)):
            shortcut = lambda leaves: tree.unflatten(run((*leaves, *captured)))  # noqa: E731
            if program is not None and _needs_no_waiting(specialization, leaves):
                shortcut = lambda leaves: tree.unflatten(program(*leaves, *captured))  # noqa: E731
        self._known.put(tuple(key), shortcut)


def _needs_no_waiting(specialization: Specialization, leaves: Sequence[Array]) -> bool:
    """Whether nothing can raise, and no input can be written to, while the program runs."""
    steps = _walk.all_equations(specialization.front.first.jaxpr)
    return all(isinstance(x, jax.Array) for x in leaves) and not any(map(_compat.may_raise, steps))


def _needs_no_converting(leaf: Array) -> bool:
    """Whether an executor takes this leaf as it is. It narrows 64 bits to 32 by itself."""
    is_usual = type(leaf) is np.ndarray and leaf.dtype.isnative and leaf.dtype.char in "?bBhHiIlLfd"
    return is_usual or isinstance(leaf, jax.Array)


def _converter(leaf: Array, operand: Array, name: str) -> Callable[[Array], Array]:
    """What makes an operand like this one of a leaf like this one."""
    if type(leaf) is float or type(leaf) is np.ndarray or isinstance(leaf, np.number):
        return functools.partial(np.asarray, dtype=operand.dtype)
    return (lambda x: x) if leaf is operand else functools.partial(_leaves.as_array, name=name)
