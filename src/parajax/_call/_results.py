"""From what the function returns for a chunk to what the caller gets for the batch."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from .._base import _leaves
from .._base._arrays import Array, DType, PyTree, Shape, rows_first, without_axis
from .._core import _sums
from .._core._job import ArgumentSpec
from ._arguments import spread
from ._options import REDUCTIONS

OutAxis: TypeAlias = int | Literal["sum", "mean"] | None
Generator: TypeAlias = Any  # of PRNG keys, or None for any other array


class ResultLeaf(NamedTuple):
    """An array that the function returns."""

    place: int  # among the leaves of the result
    name: str
    wanted: OutAxis
    is_float0: bool


class Result(NamedTuple):
    """A result with its arrays taken out."""

    tree: Any
    statics: list[object]  # with None for each array
    leaves: list[ResultLeaf]

    def fill(self, arrays: Sequence[Array]) -> PyTree:
        values = list(self.statics)
        for leaf, array in zip(self.leaves, arrays, strict=True):
            values[leaf.place] = _leaves.float0_like(array) if leaf.is_float0 else array
        return self.tree.unflatten(values)

    def is_like(self, other: "Result") -> bool:
        """Whether both have the same structure and the same numbers in their static fields."""
        ours, theirs = ([repr(x) for x in r.statics if _leaves.is_count(x)] for r in (self, other))
        try:
            return bool(self.tree == other.tree) and ours == theirs
        except (TypeError, ValueError):  # its structure holds arrays
            return False


def take_apart(
    value: PyTree, out_axes: PyTree, *, all_numbers: bool = False
) -> tuple[list[Array], Result]:
    """Split a result into its arrays and the rest. With `all_numbers`, numbers count as arrays."""
    paths, tree = jax.tree.flatten_with_path(value)
    wanted = spread(out_axes, value, "out_axes")
    arrays, result = [], Result(tree, [], [])
    for place, (path, leaf) in enumerate(paths):
        if _leaves.is_count(leaf) or isinstance(leaf, bool):
            # A number in a field, such as a layer's dropout rate, is a setting, not a row's value.
            in_field = any(isinstance(step, jax.tree_util.GetAttrKey) for step in path)
            is_data = all_numbers or not (in_field or isinstance(leaf, bool))
        else:
            is_data = _leaves.is_array(leaf)
        result.statics.append(None if is_data else leaf)
        if is_data:
            arrays.append(_leaves.as_output(leaf))
            name = "result" + jax.tree_util.keystr(path)
            result.leaves.append(ResultLeaf(place, name, wanted[place], _leaves.is_float0(leaf)))
    return arrays, result


def find_row_axis(
    leaf: ResultLeaf, shape: Shape, rows: object, growing: Sequence[int]
) -> int | None:
    """The axis along which the function returned its rows, of the `growing` ones that may be it."""
    if leaf.wanted is None:
        return None
    if isinstance(leaf.wanted, str):
        candidates = list(range(len(shape)))
    elif -len(shape) <= leaf.wanted < len(shape):
        candidates = [leaf.wanted % len(shape), 0]
    elif shape:
        raise ValueError(
            f"out_axes is {leaf.wanted} for `{leaf.name}`, which has {len(shape)} axes."
        )
    else:
        candidates = []
    for axis in candidates:
        if axis in growing and shape[axis] == rows:
            return int(axis)
    raise not_one_per_row(leaf.name, shape, rows)


def not_one_per_row(name: str, shape: Shape, rows: object) -> ValueError:
    count = f" for {rows} rows" if isinstance(rows, int) else ""
    return ValueError(
        f"output `{name}` has shape {shape}{count}, but every output must have one row per input "
        "row. Return a value for each row, as `jax.vmap` does; to add them up, pass "
        'out_axes="sum" or "mean".'
    )


@functools.lru_cache(maxsize=64)
def key_spec(shape: Shape, dtype: DType, mapped: bool) -> tuple[ArgumentSpec, Generator]:
    """The spec for the raw data of PRNG keys, and the generator that they belong to."""
    generators = []

    def unwrap(key: Array) -> Array:
        generators.append(jax.random.key_impl(key))
        return jax.random.key_data(key)

    data = jax.eval_shape(unwrap, jax.ShapeDtypeStruct(shape, dtype))
    return ArgumentSpec(data.shape, data.dtype, False, mapped), generators[0]


class Output(NamedTuple):
    """How one array leaves the core, which knows only plain arrays with their rows first."""

    name: str
    wanted: int | str  # its entry in `out_axes`
    row_axis: int | None  # in what the function returns, if that is a batch
    row: ArgumentSpec  # one row's value
    generator: Generator
    dtype: DType  # when finished, which for reductions is `jnp.sum`'s or `jnp.mean`'s

    @classmethod
    def of(cls, leaf: ResultLeaf, aval: Array, row_axis: int | None) -> "Output":
        shape = aval.shape if row_axis is None else without_axis(aval.shape, row_axis)
        wanted = leaf.wanted or 0
        if not _leaves.is_key(aval.dtype):
            row, generator = ArgumentSpec(shape, aval.dtype, aval.weak_type, True), None
        elif wanted in REDUCTIONS:
            raise ValueError(
                f"`{leaf.name}` holds PRNG keys, which have no {wanted}. "
                "Give it an integer in out_axes."
            )
        else:
            row, generator = key_spec(shape, aval.dtype, True)
        if not isinstance(wanted, str):
            return cls(leaf.name, wanted % (len(shape) + 1), row_axis, row, generator, row.dtype)
        dtype = (
            row.dtype if row.is_inexact else jax.eval_shape(getattr(jnp, wanted), row.type(1)).dtype
        )
        return cls(leaf.name, wanted, row_axis, row, generator, dtype)

    @property
    def is_reduced(self) -> bool:
        return isinstance(self.wanted, str)

    @property
    def spec(self) -> ArgumentSpec:
        if self.is_reduced:
            return ArgumentSpec(self.row.shape, _sums.accumulator_dtype(self.dtype), False, False)
        return self.row

    def for_job(self, value: Array) -> Array:
        if self.generator is not None:
            return jax.random.key_data(value)
        return value.astype(self.spec.dtype) if self.is_reduced else value

    def from_chunk(self, value: Array, weight: Array) -> Array:
        rows = rows_first(self.for_job(value), self.row_axis)
        return _sums.of_chunk(rows, weight) if self.is_reduced else rows

    def finish(self, value: Array, rows: int) -> Array:
        if isinstance(self.wanted, str):
            return (value / rows if self.wanted == "mean" else value).astype(self.dtype)
        value = jnp.moveaxis(value, 0, self.wanted) if self.wanted else value
        if self.generator is not None:
            value = jax.random.wrap_key_data(value, impl=self.generator)
        return value
