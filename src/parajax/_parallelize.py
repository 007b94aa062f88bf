"""The `parallelize` decorator."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import jax

from ._call import _dispatch
from ._call._arguments import Call
from ._call._lowered import Lowered
from ._call._options import ChunkSize, InAxes, Options, Strategy, check_options
from ._call._program import Program
from ._call._programs import Programs
from ._call._wrapper import Wrapper
from ._core import _devices
from ._core._plan import Plan

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")


class Parallelized(Wrapper, Generic[P, R]):
    """A function that `parallelize` has decorated."""

    def __init__(self, func: Callable[P, R], options: Options) -> None:
        super().__init__(func, options)
        self._func, self._options = func, options
        self._programs = Programs(func, options)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        call = self._sort(args, kwargs)
        devices = _devices.count_devices(self._options.max_devices)
        result: R
        if jax.config.jax_disable_jit:
            result = _dispatch.run_directly(self._func, call, self._options, devices)
            return result
        try:
            result = _dispatch.run(self._programs.get(call, devices), call)
        except FloatingPointError:
            # Under `jax_debug_nans`, a plain run raises at the operation that is at fault.
            _dispatch.run_directly(self._func, call, self._options, devices)
            raise
        return result

    def plan(self, /, *args: P.args, **kwargs: P.kwargs) -> Plan:
        """Say how a call would run, without running it."""
        return _dispatch.plan(*self._prepare(args, kwargs))

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        """Lower the program that the devices would run, like a jitted function's `lower`."""
        program, call = self._prepare(args, kwargs)
        if program.rows == 0:
            return self.trace(*args, **kwargs).lower()
        return Lowered(program, call, self._sort)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        """Trace the call as `jax.jit` around it would."""
        return jax.jit(self).trace(*args, **kwargs)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The shapes and dtypes of the result, without running the call."""
        program, _ = self._prepare(args, kwargs)
        types = [port.type(program.rows) for port in program.job.outputs]
        return program.traces.first.result.fill(jax.eval_shape(program.finish_arrays, types))

    def clear_cache(self) -> None:
        """Forget the traced and compiled programs."""
        self._programs.clear()

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Parallelized[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "Parallelized[Q, R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._bind(instance)

    def _sort(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return self._programs.sorter.sort(self._bound + args, kwargs, method=bool(self._bound))

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Program, Call]:
        call = self._sort(args, kwargs)
        return self._programs.get(call, _devices.count_devices(self._options.max_devices)), call


@overload
def parallelize(
    func: Callable[P, R],
    /,
    *,
    max_devices: int | None = None,
    remainder_strategy: Strategy = "pad",
    in_axes: InAxes = 0,
    out_axes: Any = 0,
    static_argnames: str | Iterable[str] = (),
    chunk_size: ChunkSize = "auto",
    max_memory: float | str | None = None,
) -> Parallelized[P, R]: ...
@overload
def parallelize(
    func: None = None,
    /,
    *,
    max_devices: int | None = None,
    remainder_strategy: Strategy = "pad",
    in_axes: InAxes = 0,
    out_axes: Any = 0,
    static_argnames: str | Iterable[str] = (),
    chunk_size: ChunkSize = "auto",
    max_memory: float | str | None = None,
) -> Callable[[Callable[P, R]], Parallelized[P, R]]: ...
def parallelize(
    func: Callable[P, R] | None = None,
    /,
    *,
    max_devices: int | None = None,
    remainder_strategy: Strategy = "pad",
    in_axes: InAxes = 0,
    out_axes: Any = 0,
    static_argnames: str | Iterable[str] = (),
    chunk_size: ChunkSize = "auto",
    max_memory: float | str | None = None,
) -> Parallelized[P, R] | Callable[[Callable[P, R]], Parallelized[P, R]]:
    """Run a batched function on all devices, a chunk of rows at a time.

    If `func` treats the rows of its batch independently, as any function under `jax.vmap` does,
    the result is `func`'s own. It is computed like this, compiled and in parallel:

        jnp.concatenate([func(x[i : i + chunk_size]) for i in range(0, len(x), chunk_size)])

    Args:
        func: Takes and returns pytrees of arrays with an axis of rows.
        max_devices: The most devices to use. By default, all.
        remainder_strategy: What to do when the rows do not divide evenly over the devices.
            `"pad"` repeats the last row and trims the result, `"drop"` leaves out the last
            `rows % devices` rows, and `"strict"` raises `ValueError`.
        in_axes: Each argument's axis of rows, or `None` to share it whole. One value for all
            arguments, a tuple of pytree prefixes by position, or a dict of them by parameter
            name, in which parameters that are left out are shared.
        out_axes: Each output's axis of rows, or `"sum"` or `"mean"` to reduce over the rows. One
            value for all outputs, or a pytree prefix of the result.
        static_argnames: Hashable parameters that reach `func` as they are. Each new value
            compiles again. Strings, bools, enums, dtypes and functions are always static.
        chunk_size: The most rows that a device computes at once. `None` is its whole shard, and
            `"auto"` chooses from the traced program.
        max_memory: The most scratch memory for each device, in bytes or as text such as `"2GB"`.

    Returns:
        The compiled function. Its `plan` method says how a call would run; `lower`, `trace`,
            `eval_shape` and `clear_cache` are like those of a jitted function.

    Example:
        ```python
        import jax
        import jax.numpy as jnp
        from parajax import parallelize

        @parallelize(in_axes={"x": 0}, out_axes="mean")
        def mean_error(slope, x):
            return (slope * x - 2 * x) ** 2

        assert jax.grad(mean_error)(2.0, jnp.arange(101.0)) == 0
        ```
    """
    options = check_options(
        max_devices=max_devices,
        remainder_strategy=remainder_strategy,
        in_axes=in_axes,
        out_axes=out_axes,
        static_argnames=static_argnames,
        chunk_size=chunk_size,
        max_memory=max_memory,
    )
    if func is None:
        return functools.partial(Parallelized, options=options)
    return Parallelized(func, options)
