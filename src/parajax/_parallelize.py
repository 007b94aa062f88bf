"""The `parallelize` decorator."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Self, TypeVar, overload

from ._base._arrays import PyTree
from ._base._compat import jax_jit
from ._call import _dispatch
from ._call._arguments import Call
from ._call._check import Check, check
from ._call._dispatch import Dispatcher
from ._call._lowered import Lowered
from ._call._options import InAxes, Options, Strategy, check_options
from ._call._specialization import Specialization
from ._call._wrapper import Wrapper
from ._core import _devices
from ._core._job import ChunkSize, Engine, Task
from ._core._plan import Plan

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")


class Parallelized(Wrapper, Generic[P, R]):
    """A function that `parallelize` has decorated."""

    def __init__(self, func: Callable[P, R], options: Options) -> None:
        super().__init__(func, options)
        self._dispatcher = Dispatcher(func, options)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self._dispatcher.run(self._bound, args, kwargs)
        return result

    def plan(self, /, *args: P.args, **kwargs: P.kwargs) -> Plan:
        """Say how a call would run, without running it."""
        return _dispatch.plan(*prepare(self, args, kwargs))

    def check(self, /, *args: P.args, **kwargs: P.kwargs) -> Check:
        """Compute some of a call's rows as the call would, and with plain XLA, and compare."""
        return check(*prepare(self, args, kwargs))

    def lower(self, /, *args: PyTree, **kwargs: PyTree) -> Any:
        """Lower the program that the devices would run, like a jitted function's `lower`."""
        specialization, task, call = prepare(self, args, kwargs)
        if task.rows == 0:
            return self.trace(*args, **kwargs).lower()
        specialization.warn_of_mixing()
        return Lowered(specialization, task, call, self._flatten)

    def trace(self, /, *args: PyTree, **kwargs: PyTree) -> Any:
        """Trace the call as `jax.jit` around it would."""
        return jax_jit(self).trace(*args, **kwargs)

    def eval_shape(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        """The shapes and dtypes of the result, without running the call."""
        specialization, task, _ = prepare(self, args, kwargs)
        return specialization.result_types(task.rows)

    def clear_cache(self) -> None:
        """Forget this function's traces, and the code that no other function is using."""
        self._dispatcher.clear()

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Parallelized[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "Parallelized[Q, R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._bind(instance)

    def _flatten(self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> Call:
        return self._dispatcher.flatten(self._bound, args, kwargs)


class Recipe(NamedTuple):
    """What a parallelized function is made of, for the features that build on one."""

    func: Callable[..., PyTree]
    options: Options
    bound: tuple[object, ...]  # a method's `self`, or nothing

    @classmethod
    def of(cls, parallel: Parallelized[..., PyTree]) -> "Recipe":
        return cls(parallel._dispatcher.func, parallel._dispatcher.options, parallel._bound)


def prepare(
    parallel: Parallelized[..., PyTree], args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
) -> tuple[Specialization, Task, Call]:
    """Flatten and trace a call, without running it."""
    call, dispatcher = parallel._flatten(args, kwargs), parallel._dispatcher
    return *dispatcher.specialize(call, _devices.resources(dispatcher.options.max_devices)), call


@overload
def parallelize(
    func: Callable[P, R],
    /,
    *,
    max_devices: int | None = None,
    remainder_strategy: Strategy = "pad",
    in_axes: InAxes = 0,
    out_axes: PyTree = 0,
    static_argnames: str | Iterable[str] = (),
    chunk_size: ChunkSize = "auto",
    max_memory: float | str | None = None,
    engine: Engine = "auto",
) -> Parallelized[P, R]: ...
@overload
def parallelize(
    func: None = None,
    /,
    *,
    max_devices: int | None = None,
    remainder_strategy: Strategy = "pad",
    in_axes: InAxes = 0,
    out_axes: PyTree = 0,
    static_argnames: str | Iterable[str] = (),
    chunk_size: ChunkSize = "auto",
    max_memory: float | str | None = None,
    engine: Engine = "auto",
) -> Callable[[Callable[P, R]], Parallelized[P, R]]: ...
def parallelize(
    func: Callable[P, R] | None = None,
    /,
    *,
    max_devices: int | None = None,
    remainder_strategy: Strategy = "pad",
    in_axes: InAxes = 0,
    out_axes: PyTree = 0,
    static_argnames: str | Iterable[str] = (),
    chunk_size: ChunkSize = "auto",
    max_memory: float | str | None = None,
    engine: Engine = "auto",
) -> Parallelized[P, R] | Callable[[Callable[P, R]], Parallelized[P, R]]:
    """Run a batched function on all devices, a chunk of rows at a time.

    The result is `func`'s own. If `func` is shown to treat the rows of its batch independently, as
    functions under `jax.vmap` do, it is computed like this, compiled and in parallel:

        jnp.concatenate([func(x[i : i + chunk_size]) for i in range(0, len(x), chunk_size)])

    Any other function gets a `RowMixingWarning`. It runs whole, on one device, unless `chunk_size`
    or `max_memory` makes it run in chunks, each of which then sees only its own rows.

    Args:
        func: Takes and returns pytrees of arrays with an axis of rows.
        max_devices: The most devices to use, or threads for parajax's own engines. By default, all.
        remainder_strategy: What to do when the rows do not divide evenly over the devices.
            `"pad"` repeats the last row and trims the result, `"drop"` leaves out the last
            `rows % devices` rows, and `"strict"` raises `ValueError`.
        in_axes: Each argument's axis of rows, or `None` to share it whole. One value for all
            arguments, a tuple of pytree prefixes by position, or a dict of them by parameter
            name, in which parameters that are left out are shared.
        out_axes: Each output's axis of rows, `"sum"` or `"mean"` to reduce over the rows, or
            `None` if it has no rows. One value for all outputs, or a pytree prefix of the result.
        static_argnames: Hashable parameters that reach `func` as they are. Each new value
            compiles again. Strings, bools, enums, dtypes and functions are always static.
        chunk_size: The most rows that a device computes at once. `None` is its whole shard, and
            `"auto"` chooses from the traced program. Setting it makes auto choose XLA.
        max_memory: The most scratch memory for each device, in bytes or as text such as `"2GB"`.
        engine: `"xla"`, or one of parajax's own for CPUs: `"simd"` with a row in each vector lane,
            or `"row"` with the lanes along a row's arrays. These raise `ValueError` if they cannot
            compile `func`. `"auto"` takes the one that it expects to be fastest.

    Returns:
        The compiled function. Its `plan` method says how a call would run, and `check` compares
            its results with plain XLA's. `lower`, `trace`, `eval_shape` and `clear_cache` are like
            those of a jitted function.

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
        engine=engine,
    )
    if func is None:
        return functools.partial(Parallelized, options=options)
    return Parallelized(func, options)
