"""Ahead-of-time lowering and compiling of a top-level call."""

from collections.abc import Callable
from typing import Any

from .._core import _devices, _launch, _planner
from ._arguments import Call
from ._program import Program


class _Stage:
    """Passes what it does not define on to one of JAX's `jax.stages` objects."""

    _inner: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._inner, name)


class Lowered(_Stage):
    """The program that the devices run, with the interface of `jax.stages.Lowered`."""

    def __init__(self, program: Program, call: Call, sort: Callable[..., Call]) -> None:
        self._program, self._sort, self._key = program, sort, call.key()
        self._placement = _devices.place_top_level(program.job, program.operands(call))
        self._plan = _planner.agreed_plan(program.job, self._placement.site)
        self._inner = _planner.lower(program.job, self._placement.site, self._plan)

    def compile(self, *args: Any, **kwargs: Any) -> "Compiled":
        return Compiled(self._inner.compile(*args, **kwargs), self._execute)

    def _execute(self, compiled: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, program = self._sort(args, kwargs), self._program
        if call.key() != self._key:
            raise TypeError(
                "the arguments differ in structure, shape, dtype or static value from those that "
                "this program was compiled for. Lower the function again for them."
            )
        operands = program.operands(call)
        return program.finish(
            _launch.execute(program.job, self._placement, self._plan, compiled, operands)
        )


class Compiled(_Stage):
    """Like `jax.stages.Compiled`. Calling it also joins the devices' results."""

    def __init__(self, inner: Any, execute: Callable[..., Any]) -> None:
        self._inner, self._execute = inner, execute

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._execute(self._inner, args, kwargs)
