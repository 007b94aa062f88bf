"""Ahead-of-time lowering and compiling of a top-level call."""

from collections.abc import Callable
from typing import Any

from .._base._arrays import PyTree
from .._core import _devices, _planner, _shard
from .._core._job import Task
from .._core._xla import XlaExecutor
from ._arguments import Call
from ._specialization import Specialization


class _Stage:
    """Passes what it does not define on to one of JAX's `jax.stages` objects."""

    _inner: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._inner, name)


class Lowered(_Stage):
    """The program that the devices run, with the interface of `jax.stages.Lowered`."""

    def __init__(
        self, specialization: Specialization, task: Task, call: Call, flatten: Callable[..., Call]
    ) -> None:
        self._specialization, self._task = specialization, task
        self._flatten, self._key = flatten, call.key()
        context, self._destination = _devices.at_top_level(
            task, specialization.operands(call, task.rows)
        )
        self._schedule = _planner.schedule(task.job, task.rows, context._replace(place="lowering"))
        self._inner = _shard.lower(task.job, self._schedule)

    def compile(self, *args: Any, **kwargs: Any) -> "Compiled":
        return Compiled(self._inner.compile(*args, **kwargs), self._execute)

    def _execute(
        self, compiled: _shard.Function, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
    ) -> PyTree:
        call, specialization = self._flatten(args, kwargs), self._specialization
        job, rows = self._task.job, self._task.rows
        if call.key() != self._key:
            raise TypeError(
                "the arguments differ in structure, shape, dtype or static value from those that "
                "this program was compiled for. Lower the function again for them, and "
                "pass its static arguments to each call."
            )
        operands = specialization.operands(call, rows)
        outputs = XlaExecutor(job, self._schedule, rows, self._destination, compiled)(operands)
        return specialization.finish(outputs, operands, rows)


class Compiled(_Stage):
    """Like `jax.stages.Compiled`. Calling it also joins the devices' results."""

    def __init__(self, inner: Any, execute: Callable[..., PyTree]) -> None:
        self._inner, self._execute = inner, execute

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self._execute(self._inner, args, kwargs)
