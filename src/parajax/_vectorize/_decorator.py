"""The `vectorize` decorator."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np

from .._base import _leaves
from .._call._arguments import Argument, Parameters
from .._call._options import check_count, is_integer
from .._call._trace import take_apart
from .._call._wrapper import check_callable
from ._grid import map_grid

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
) -> Callable[P, R]: ...
@overload
def vectorize(
    func: None = None, /, *, ndim: Ndim = 0, batch_size: int | None = 0, max_devices: int | None = 1
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def vectorize(
    func: Callable[P, R] | None = None,
    /,
    *,
    ndim: Ndim = 0,
    batch_size: int | None = 0,
    max_devices: int | None = 1,
) -> Callable[P, R] | Callable[[Callable[P, R]], Callable[P, R]]:
    """Map a function of one row over leading axes that broadcast as in NumPy.

    Args:
        func: A function of one row. It is traced at each call, and compiled when the trace is new.
        ndim: How many trailing axes of each array belong to one row: one value for all
            parameters, a sequence with an entry for each, or a dict by name. `None`, or absence
            from the dict, passes the argument through untouched.
        batch_size: The most rows at once, over the whole grid and all devices. `0` chooses from
            the traced program. `None` is one row at a time on each device, without `jax.vmap`.
        max_devices: The most devices to use, or `None` for all.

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

    def decorate(func: Callable[P, R]) -> Callable[P, R]:
        check_callable(func)
        parameters = Parameters(func)
        ranks = _ranks_by_parameter(ndim, parameters)

        @functools.wraps(func, updated=())
        def vectorized(*args: P.args, **kwargs: P.kwargs) -> R:
            call = _Call(func, list(parameters.match(args, kwargs)), len(args), ranks)
            result: R = call.run(batch_size, max_devices)
            return result

        return vectorized

    return decorate if func is None else decorate(func)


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


def _check_rank(name: str, rank: Any) -> int:
    return check_count(name, rank, "or None", least=0)


class _Call:
    """The arguments of one call. Only the leaves with leading axes become operands."""

    def __init__(
        self,
        func: Callable[..., Any],
        arguments: list[Argument],
        positional: int,
        ranks: Mapping[str, int],
    ) -> None:
        self._func, self._arguments, self._positional = func, arguments, positional
        self._trees: dict[str, tuple[Any, list[Any]]] = {}
        self._slots: list[tuple[str, int]] = []
        self._operands: list[Any] = []
        self._ranks: list[int] = []
        self._shapes: dict[str, tuple[int, ...]] = {}
        for argument in arguments:
            if argument.parameter in ranks:
                self._add(argument, ranks[argument.parameter])

    def _add(self, argument: Argument, rank: int) -> None:
        paths, tree = jax.tree.flatten_with_path(argument.value)
        leaves = []
        for i, (path, leaf) in enumerate(paths):
            if _is_data(leaf):
                name = argument.name + jax.tree_util.keystr(path)
                leaf = jnp.asarray(_leaves.as_array(leaf, name) if _leaves.is_array(leaf) else leaf)
                if leaf.ndim < rank:
                    raise ValueError(
                        f"argument {name!r} has rank {leaf.ndim}, but ndim={rank} asks for that "
                        f"many axes in each row. Lower ndim for {argument.parameter!r}, or use "
                        "None."
                    )
                if leaf.ndim > rank:
                    self._slots.append((argument.name, i))
                    self._operands.append(leaf)
                    self._ranks.append(rank)
                    self._shapes[name] = leaf.shape[: leaf.ndim - rank]
            leaves.append(leaf)
        self._trees[argument.name] = tree, leaves

    def _apply(self, rows: Sequence[Any]) -> Any:
        leaves = {name: list(values) for name, (_, values) in self._trees.items()}
        for (name, i), row in zip(self._slots, rows, strict=True):
            leaves[name][i] = row
        values = [
            (name, self._trees[name][0].unflatten(leaves[name]) if name in leaves else value)
            for name, _, _, value in self._arguments
        ]
        args = [value for _, value in values[: self._positional]]
        return self._func(*args, **dict(values[self._positional :]))

    def run(self, batch_size: int | None, max_devices: int | None) -> Any:
        if not self._operands:
            return self._apply([])
        try:
            grid = np.broadcast_shapes(*self._shapes.values())
        except ValueError:
            listed = ", ".join(f"`{name}` has {shape}" for name, shape in self._shapes.items())
            raise ValueError(
                f"the leading axes do not broadcast: {listed}. Check ndim, or add axes of size 1."
            ) from None
        results = []

        def row(*rows: Any) -> list[Any]:
            arrays, result = take_apart(jax.tree.map(_with_array, self._apply(rows)), 0)
            results.append(result)
            return arrays

        arrays = map_grid(row, self._operands, self._ranks, grid, batch_size, max_devices)
        return results[0].fill(arrays)


def _with_array(leaf: Any) -> Any:
    """As under `jax.vmap`, every Python number or flag in a result is repeated for each row."""
    return jnp.asarray(leaf) if _is_data(leaf) and not _leaves.is_array(leaf) else leaf


def _is_data(leaf: object) -> bool:
    return _leaves.is_array(leaf) or _leaves.is_number(leaf) or isinstance(leaf, bool)
