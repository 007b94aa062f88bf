"""The decorators' options, checked once, at decoration."""

import dataclasses
import math
import numbers
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax

from .._base._arrays import PyTree
from .._base._checks import check_choice, check_count, is_auto, is_integer
from .._core._job import ENGINES, ChunkSize, Engine

Strategy: TypeAlias = Literal["pad", "drop", "strict"]
InAxes: TypeAlias = int | Sequence[Any] | Mapping[str, Any] | None

REDUCTIONS = ("sum", "mean")


class OneRow(NamedTuple):
    """Says that a function takes one row, and holds the rest of `jax.vmap`'s arguments."""

    axis_name: Hashable
    axis_size: int | None


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of `parallelize`, in normal form."""

    max_devices: int | None = None
    remainder_strategy: Strategy = "pad"
    in_axes: InAxes = 0
    out_axes: PyTree = 0
    static_argnames: tuple[str, ...] = ()
    chunk_size: ChunkSize = "auto"
    max_memory: int | None = None
    engine: Engine = "auto"
    one_row: OneRow | None = None


def check_options(
    *,
    max_devices: int | None = None,
    remainder_strategy: Strategy = "pad",
    in_axes: InAxes = 0,
    out_axes: PyTree = 0,
    static_argnames: str | Iterable[str] = (),
    chunk_size: ChunkSize = "auto",
    max_memory: float | str | None = None,
    engine: Engine = "auto",
    one_row: OneRow | None = None,
) -> Options:
    if max_devices is not None:
        max_devices = check_count("max_devices", max_devices, "or None for all devices")
    if chunk_size is not None and not is_auto(chunk_size):
        chunk_size = check_count("chunk_size", chunk_size, 'None or "auto"')
    check_choice("remainder_strategy", remainder_strategy, ("pad", "drop", "strict"))
    check_choice("engine", engine, ENGINES)
    _check_out_axes(out_axes)
    return Options(
        max_devices=max_devices,
        remainder_strategy=remainder_strategy,
        in_axes=_check_in_axes(in_axes),
        out_axes=out_axes,
        static_argnames=_check_names(static_argnames),
        chunk_size=chunk_size,
        max_memory=None if max_memory is None else _parse_bytes(max_memory),
        engine=engine,
        one_row=one_row,
    )


def _check_in_axes(in_axes: Any) -> InAxes:
    if type(in_axes) is int:
        return in_axes
    if isinstance(in_axes, list):
        in_axes = tuple(in_axes)
    elif isinstance(in_axes, Mapping):
        in_axes = dict(in_axes)
    nested = isinstance(in_axes, tuple | dict)
    for axis in jax.tree.leaves(in_axes) if nested or in_axes is None else [in_axes]:
        if not is_integer(axis):
            raise TypeError(
                "in_axes must be an integer, None, a tuple with an entry per argument or a dict "
                f"by parameter name, and hold only integers and None, but got {axis!r}."
            )
    return in_axes  # type: ignore[no-any-return]


def _check_out_axes(out_axes: PyTree) -> None:
    for axis in () if type(out_axes) is int else jax.tree.leaves(out_axes):
        if not is_integer(axis) and not (isinstance(axis, str) and axis in REDUCTIONS):
            error = ValueError if isinstance(axis, str) else TypeError
            raise error(f'out_axes must hold integers, None, "sum" or "mean", but got {axis!r}.')


def _check_names(names: Any) -> tuple[str, ...]:
    listed = (
        tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    )
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f"static_argnames must be parameter names, but got {names!r}.")
    return listed


def _parse_bytes(value: object) -> int:
    advice = f'a number of bytes or text such as "2GB" or "512 MiB", but got {value!r}.'
    if isinstance(value, str):
        pattern = r"((?:\d+\.?\d*|\.\d+)(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?b?"
        match = re.fullmatch(pattern, value.strip().lower())
        if match is None:
            raise ValueError(f"max_memory must be {advice}")
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix) + 1 if prefix else 0
        size: float = float(number) * (1024 if binary else 1000) ** power
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        size = float(value)
    else:
        raise TypeError(f"max_memory must be {advice}")
    if not 1 <= size < math.inf:
        raise ValueError(f"max_memory must be positive and finite: {advice}")
    return round(size)
