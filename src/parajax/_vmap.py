"""`vmap`, for functions of one row."""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar, overload

from ._base._arrays import PyTree
from ._base._checks import check_count
from ._call._options import InAxes, OneRow, Strategy, check_options
from ._core._job import ChunkSize, Engine
from ._parallelize import Parallelized

R = TypeVar("R")


@overload
def vmap(
    fun: Callable[..., R],
    in_axes: InAxes = 0,
    out_axes: PyTree = 0,
    axis_name: Hashable = None,
    axis_size: int | None = None,
    *,
    max_devices: int | None = None,
    remainder_strategy: Strategy = "pad",
    static_argnames: str | Iterable[str] = (),
    chunk_size: ChunkSize = "auto",
    max_memory: float | str | None = None,
    engine: Engine = "auto",
) -> Parallelized[..., R]: ...
@overload
def vmap(
    fun: None = None,
    in_axes: InAxes = 0,
    out_axes: PyTree = 0,
    axis_name: Hashable = None,
    axis_size: int | None = None,
    *,
    max_devices: int | None = None,
    remainder_strategy: Strategy = "pad",
    static_argnames: str | Iterable[str] = (),
    chunk_size: ChunkSize = "auto",
    max_memory: float | str | None = None,
    engine: Engine = "auto",
) -> Callable[[Callable[..., R]], Parallelized[..., R]]: ...
def vmap(
    fun: Callable[..., R] | None = None,
    in_axes: InAxes = 0,
    out_axes: PyTree = 0,
    axis_name: Hashable = None,
    axis_size: int | None = None,
    *,
    max_devices: int | None = None,
    remainder_strategy: Strategy = "pad",
    static_argnames: str | Iterable[str] = (),
    chunk_size: ChunkSize = "auto",
    max_memory: float | str | None = None,
    engine: Engine = "auto",
) -> Parallelized[..., R] | Callable[[Callable[..., R]], Parallelized[..., R]]:
    """Map a function of one row over a batch, on all cores or devices.

    It gives the values of `jax.jit(jax.vmap(fun, in_axes, out_axes, axis_name, axis_size))`, and as
    there, values that `fun` closes over are read once. Unlike there, a `cond` or `switch` stays a
    branch, so a costly one is paid for only where rows take it.

    Args:
        fun: A function of one row. Without it, the result is a decorator.
        in_axes: As for `jax.vmap`, where keyword arguments are mapped along their first axis. It
            may also be a dict by parameter name, in which parameters that are left out are shared.
        out_axes: As for `jax.vmap`, or `"sum"` or `"mean"` to reduce over the rows.
        axis_name: The name of the rows' axis. A collective over it makes the batch run whole, on
            one device, with a `RowMixingWarning`.
        axis_size: The number of rows, which is needed only if no argument is mapped.
        max_devices: As for `parallelize`.
        remainder_strategy: As for `parallelize`.
        static_argnames: As for `parallelize`.
        chunk_size: As for `parallelize`.
        max_memory: As for `parallelize`.
        engine: As for `parallelize`.

    Returns:
        The same kind of object as `parallelize` does.

    Example:
        ```python
        import jax.numpy as jnp
        import parajax

        @parajax.vmap(in_axes=(0, None))
        def distances(point, centre):
            return jnp.hypot(*(point - centre))

        assert distances(jnp.full((100, 2), 4.0), jnp.array([1.0, 0.0]))[0] == 5
        ```
    """
    if axis_size is not None:
        axis_size = check_count("axis_size", axis_size, "or None", least=0)
    options = check_options(
        max_devices=max_devices,
        remainder_strategy=remainder_strategy,
        in_axes=in_axes,
        out_axes=out_axes,
        static_argnames=static_argnames,
        chunk_size=chunk_size,
        max_memory=max_memory,
        engine=engine,
        one_row=OneRow(axis_name, axis_size),
    )
    if fun is None:
        return functools.partial(Parallelized, options=options)
    return Parallelized(fun, options)
