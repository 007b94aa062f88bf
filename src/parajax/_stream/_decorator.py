"""The `stream` decorator."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, Generic, Literal, ParamSpec, Self, TypeVar, overload

from .._base._arrays import PyTree
from .._base._checks import check_choice, check_count, check_folder, is_auto
from .._base._progress import check_progress
from .._call._dispatch import Dispatcher
from .._call._options import InAxes, Options, check_options
from .._call._wrapper import Wrapper
from .._core._job import ChunkSize, Engine
from .._jaxprs import _context
from .._parallelize import Parallelized, Recipe
from ._evaluator import Evaluator
from ._run import Run, RunOptions

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")


class Streamed(Wrapper, Generic[P, R]):
    """A function that `stream` has decorated."""

    def __init__(self, func: Callable[P, R], options: Options, run_options: RunOptions) -> None:
        super().__init__(func, options, run_options)
        if isinstance(func, Parallelized) and (recipe := Recipe.of(func)).options.one_row:
            # What `parajax.vmap` was given holds, unless `stream` is given something else.
            given = {k: v for k, v in vars(options).items() if v != getattr(Options(), k)}
            self._dispatcher = Dispatcher(recipe.func, dataclasses.replace(recipe.options, **given))
            self._own_bound = recipe.bound
        else:
            self._dispatcher, self._own_bound = Dispatcher(func, options), ()
        self._run_options = run_options

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Run[R]:
        if not _context.at_top_level():
            raise TypeError(
                "stream runs from Python, so it cannot be called under jit, grad, vmap or another "
                "JAX transformation. Use parallelize there."
            )
        call = self._dispatcher.flatten(self._bound or self._own_bound, args, kwargs, lazy=True)
        return Run(
            Evaluator(self._dispatcher, call, self._run_options.block_size), self._run_options
        )

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Streamed[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "Streamed[Q, R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._bind(instance)


@overload
def stream(
    func: Callable[P, R],
    /,
    *,
    max_devices: int | None = None,
    in_axes: InAxes = 0,
    out_axes: PyTree = 0,
    static_argnames: str | Iterable[str] = (),
    chunk_size: ChunkSize = "auto",
    block_size: int | Literal["auto"] = "auto",
    checkpoint: str | os.PathLike[str] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    progress: bool | None = None,
    engine: Engine = "auto",
) -> Streamed[P, R]: ...
@overload
def stream(
    func: None = None,
    /,
    *,
    max_devices: int | None = None,
    in_axes: InAxes = 0,
    out_axes: PyTree = 0,
    static_argnames: str | Iterable[str] = (),
    chunk_size: ChunkSize = "auto",
    block_size: int | Literal["auto"] = "auto",
    checkpoint: str | os.PathLike[str] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    progress: bool | None = None,
    engine: Engine = "auto",
) -> Callable[[Callable[P, R]], Streamed[P, R]]: ...
def stream(
    func: Callable[P, R] | None = None,
    /,
    *,
    max_devices: int | None = None,
    in_axes: InAxes = 0,
    out_axes: PyTree = 0,
    static_argnames: str | Iterable[str] = (),
    chunk_size: ChunkSize = "auto",
    block_size: int | Literal["auto"] = "auto",
    checkpoint: str | os.PathLike[str] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    progress: bool | None = None,
    engine: Engine = "auto",
) -> Streamed[P, R] | Callable[[Callable[P, R]], Streamed[P, R]]:
    """Run a batched function block by block, with progress, resuming and failing rows.

    Calling the result checks the arguments, traces `func` and returns a [`Run`][parajax.Run],
    which computes when it is iterated or collected.

    Args:
        func: As for `parallelize`, or the result of `parajax.vmap`, whose options hold unless
            they are set here. A mapped argument may be anything with `shape`, `dtype` and slicing,
            such as a `np.memmap`, and is read piece by piece.
        max_devices: The most devices or threads to use in this process. By default, all.
        in_axes: As for `parallelize`.
        out_axes: As for `parallelize`.
        static_argnames: As for `parallelize`.
        chunk_size: As for `parallelize`. A chunk is never larger than a block.
        block_size: The rows that are scheduled and saved at once. `"auto"` aims at a fraction of
            a second at first, and a few seconds in a long run.
        checkpoint: A folder that keeps finished blocks. The same call then computes only what is
            missing, and so does a call with more rows at the end.
        on_error: `"raise"` stops at the first failing row. `"skip"` lists failing rows in
            `Run.failures`, and fills them with NaN, or zero if the dtype has no NaN.
        progress: Whether to show a tqdm bar. By default, it shows in a terminal or notebook if
            tqdm is installed.
        engine: As for `parallelize`. A checkpoint resumes on the engine that began it.

    Example:
        ```python
        import numpy as np
        from parajax import stream

        run = stream(lambda x: x**2, out_axes="sum")(np.arange(1000))
        assert run.collect() == 999 * 1000 * 1999 // 6
        ```
    """
    options = check_options(
        max_devices=max_devices,
        in_axes=in_axes,
        out_axes=out_axes,
        static_argnames=static_argnames,
        chunk_size=chunk_size,
        engine=engine,
    )
    check_choice("on_error", on_error, ("raise", "skip"))
    check_progress(progress)
    run_options = RunOptions(
        block_size=None
        if is_auto(block_size)
        else check_count("block_size", block_size, 'or "auto"'),
        checkpoint=None if checkpoint is None else check_folder("checkpoint", checkpoint),
        skip=on_error == "skip",
        progress=progress,
    )
    if func is None:
        return functools.partial(Streamed, options=options, run_options=run_options)
    return Streamed(func, options, run_options)
