"""The `vectorize` decorator."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeAlias, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np

from .._base._arrays import Array, PyTree, Shape
from .._base._checks import check_choice, check_count, is_integer
from .._base._compat import jax_vmap
from .._base._leaves import is_data
from .._call._arguments import Flattener, Parameters
from .._call._flat import name_of
from .._call._options import Options
from .._call._results import Result, take_apart
from .._call._wrapper import Wrapper
from .._core._job import ENGINES, Engine
from ._grid import RowType, map_grid, trace_row

P = ParamSpec("P")
R = TypeVar("R")
Ndim: TypeAlias = int | Sequence[int | None] | Mapping[str, int | None] | None


@overload
def vectorize(
    func: Callable[P, R],
    /,
    *,
    ndim: Ndim = 0,
    batch_size: int | None = 0,
    max_devices: int | None = 1,
    engine: Engine = "auto",
) -> Callable[P, R]: ...
@overload
def vectorize(
    func: None = None,
    /,
    *,
    ndim: Ndim = 0,
    batch_size: int | None = 0,
    max_devices: int | None = 1,
    engine: Engine = "auto",
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def vectorize(
    func: Callable[P, R] | None = None,
    /,
    *,
    ndim: Ndim = 0,
    batch_size: int | None = 0,
    max_devices: int | None = 1,
    engine: Engine = "auto",
) -> Callable[P, R] | Callable[[Callable[P, R]], Callable[P, R]]:
    """Map a function of one row over leading axes that broadcast as in NumPy.

    Args:
        func: A function of one row. Each call sees its globals as they are then.
        ndim: How many trailing axes of each array belong to one row: one value for all
            parameters, a sequence with an entry for each, or a dict by name. `None`, or absence
            from the dict, passes the argument through untouched.
        batch_size: The most rows at once, over the whole grid and all devices. `0` chooses from
            the traced program. `None` is one row at a time on each device, without `jax.vmap`.
        max_devices: The most devices to use, or `None` for all. It bounds the threads of
            parajax's own engines too.
        engine: As for `parallelize`. A `batch_size` other than 0 makes auto choose XLA.

    Returns:
        A function whose outputs start with the broadcast leading axes of its arguments.

    Example:
        ```python
        import jax.numpy as jnp
        from parajax import vectorize

        @vectorize(ndim=(2, 1))
        def apply(matrix, vector):
            return matrix @ vector

        assert apply(jnp.ones((100, 1, 3, 4)), jnp.ones((50, 4))).shape == (100, 50, 3)
        ```
    """
    if batch_size is not None:
        batch_size = check_count("batch_size", batch_size, "or None", least=0)
    if max_devices is not None:
        max_devices = check_count("max_devices", max_devices, "or None for all devices")
    check_choice("engine", engine, ENGINES)

    if func is None:
        return functools.partial(
            Vectorized, ndim=ndim, batch_size=batch_size, max_devices=max_devices, engine=engine
        )
    return Vectorized(func, ndim, batch_size, max_devices, engine)


def _ranks_by_parameter(ndim: Any, parameters: Parameters) -> dict[str, int]:
    names = list(parameters.all)
    if ndim is None or is_integer(ndim):
        ndim = dict.fromkeys(names, ndim if ndim is None else _check_rank("ndim", ndim))
    elif isinstance(ndim, Sequence) and not isinstance(ndim, str | bytes):
        if len(ndim) != len(names):
            raise ValueError(
                f"ndim has {len(ndim)} elements, but expected {len(names)}: "
                f"one for each of {names}."
            )
        ndim = dict(zip(names, ndim, strict=True))
    elif not isinstance(ndim, Mapping):
        raise TypeError(
            "ndim must be an int, None, a sequence of these or a dict of them by parameter name, "
            f"but got {ndim!r}."
        )
    parameters.check_names("ndim", ndim, exact=True)
    return {
        name: _check_rank(f"ndim for {name!r}", rank)
        for name, rank in ndim.items()
        if rank is not None
    }


def _check_rank(name: str, rank: object) -> int:
    return check_count(name, rank, "or None", least=0)


@dataclasses.dataclass(frozen=True, eq=False)
class _Untouched:
    """An argument that is passed through, as one static leaf."""

    value: object


class Vectorized(Wrapper, Generic[P, R]):
    """A function that `vectorize` has decorated."""

    def __init__(
        self,
        func: Callable[P, R],
        ndim: Ndim,
        batch_size: int | None,
        max_devices: int | None,
        engine: Engine = "auto",
    ) -> None:
        super().__init__(func, ndim, batch_size, max_devices, engine)
        self._func, self._limits = func, (batch_size, max_devices, engine)
        self._parameters = Parameters(func)
        self._ranks = _ranks_by_parameter(ndim, self._parameters)
        self._flattener = Flattener(func, Options(in_axes=None), lenient=True)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._bind(instance)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        given = (*self._bound, *args)
        arguments = list(self._parameters.match(given, kwargs))
        values = [x.value if x.parameter in self._ranks else _Untouched(x.value) for x in arguments]
        keywords = dict(zip(sorted(kwargs), values[len(given) :], strict=True))
        call = self._flattener.flatten(tuple(values[: len(given)]), keywords)
        parameters = {x.name: x.parameter for x in arguments}
        leaves = jax.tree.leaves((values[: len(given)], keywords))

        # Only the leaves with leading axes become operands.
        fixed: list[Array] = []
        ranks: dict[int, int] = {}
        shapes: dict[str, Shape] = {}
        for i, (leaf, x) in enumerate(zip(call.structure.operands, call.operands, strict=True)):
            parameter = parameters.get(leaf.parameter, leaf.parameter)
            if x.ndim < (rank := self._ranks[parameter]):
                raise ValueError(
                    f"argument {leaf.name!r} has rank {x.ndim}, but ndim={rank} asks for that "
                    f"many axes in each row. Lower ndim for {parameter!r}, or use None."
                )
            if x.ndim > rank:
                ranks[i], shapes[leaf.name] = rank, x.shape[: x.ndim - rank]
            plain = x.ndim > rank or isinstance(x, jax.Array)
            fixed.append(x if plain else jnp.asarray(leaves[leaf.place] if leaf.is_number else x))
        statics = [
            x.value if isinstance(x, _Untouched) else jnp.asarray(x) if isinstance(x, bool) else x
            for x in call.statics
        ]

        def apply(rows: Sequence[Array]) -> R:
            own = dict(zip(ranks, rows, strict=True))
            args, kwargs = call.structure.rebuild(
                [own.get(i, x) for i, x in enumerate(fixed)], statics
            )
            return self._func(*args, **kwargs)

        if not ranks:
            return apply([])
        _check_names([leaves[call.structure.operands[i].place] for i in ranks], shapes)
        result: R = self._map(apply, [fixed[i] for i in ranks], [*ranks.values()], _grid(shapes))
        return result

    def _map(
        self,
        apply: Callable[[Sequence[Array]], PyTree],
        operands: list[Array],
        ranks: list[int],
        grid: Shape,
    ) -> PyTree:
        types: list[RowType] = [
            (x.shape[x.ndim - rank :], x.dtype, jax.typeof(x).weak_type)
            for x, rank in zip(operands, ranks, strict=True)
        ]
        results: list[Result] = []

        def row(*rows: Array) -> list[Array]:
            arrays, result = take_apart(apply(rows), 0, all_numbers=True)
            results.append(result)
            return arrays

        arrays = map_grid(
            name_of(self._func), trace_row(row, types), operands, ranks, grid, *self._limits
        )
        if "jax.experimental.sparse" not in sys.modules:
            return results[0].fill(arrays)
        # A sparse array has its shape in a static field, which only `vmap` knows how to extend.
        fill = lambda ys: jax.tree.map(lambda x: x if is_data(x) else 0, results[0].fill(ys))  # noqa: E731
        for _ in grid:
            fill = jax_vmap(fill)
        return (
            results[0]._replace(tree=jax.tree.structure(jax.eval_shape(fill, arrays))).fill(arrays)
        )


def _grid(shapes: Mapping[str, Shape]) -> Shape:
    distinct = set(shapes.values())
    try:
        return distinct.pop() if len(distinct) == 1 else np.broadcast_shapes(*distinct)
    except ValueError:
        listed = ", ".join(f"`{name}` has {shape}" for name, shape in shapes.items())
        raise ValueError(
            f"the leading axes do not broadcast: {listed}. Check ndim, or add axes of size 1."
        ) from None


def _check_names(arrays: Sequence[object], shapes: Mapping[str, Shape]) -> None:
    """Axes are matched by position, which for xarray's arrays must agree with their names."""
    named = {
        name: tuple(dims[: len(shape)])
        for x, (name, shape) in zip(arrays, shapes.items(), strict=True)
        if not isinstance(x, jax.Array)
        and (dims := getattr(x, "dims", None))
        and hasattr(x, "coords")
    }
    longest = max(named.values(), key=len, default=())
    if any(dims != longest[len(longest) - len(dims) :] for dims in named.values()):
        listed = ", ".join(f"`{name}` has {dims}" for name, dims in named.items())
        raise ValueError(
            f"vectorize matches axes by position, but their names differ: {listed}. Align them "
            "first with xarray.broadcast."
        )
