"""Single pytree leaves: which are arrays, which are static, and when two are the same."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._arrays import Array, DType

_PLAIN = np.dtype(int)


def is_array(leaf: object) -> bool:
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return True
    if isinstance(leaf, type | str | bytes):  # `np.float32` and `np.str_` have `__array__`
        return False
    return hasattr(leaf, "__array__") or hasattr(leaf, "__jax_array__") or is_sliceable(leaf)


def is_sliceable(leaf: object) -> bool:
    return all(hasattr(leaf, name) for name in ("shape", "dtype", "__getitem__"))


def can_read_by_slices(leaf: Array) -> bool:
    """Whether slicing `leaf` by position gives rows of a known NumPy dtype, as with h5py."""
    if not is_sliceable(leaf) or hasattr(leaf, "iloc"):
        return False
    try:
        return bool(np.dtype(leaf.dtype).kind != "O")
    except TypeError:
        return False


def is_number(leaf: object) -> bool:
    return isinstance(leaf, int | float | complex) and not isinstance(leaf, bool | enum.Enum)


def is_count(leaf: object) -> bool:
    """Whether `leaf` is a number, or a symbol for the number of rows."""
    return is_number(leaf) or jax.export.is_symbolic_dim(leaf)  # type: ignore[arg-type]


def is_data(leaf: object) -> bool:
    """Whether `jax.vmap` would take `leaf` for an array."""
    return isinstance(leaf, bool) or is_number(leaf) or is_array(leaf)


def is_static(leaf: object) -> bool:
    """Whether `leaf` is of a kind that is static wherever it is."""
    return isinstance(leaf, str | bytes | bool | enum.Enum | np.dtype) or callable(leaf)


def is_key(dtype: DType) -> bool:
    return not isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jax.dtypes.prng_key)


def generator_of(x: Array) -> Any:
    """The generator of an array of keys, or None for any other."""
    return jax.random.key_impl(x) if is_key(getattr(x, "dtype", _PLAIN)) else None


def without_keys(x: Array) -> Array:
    """An array, or its data if it holds keys."""
    if not is_key(getattr(x, "dtype", _PLAIN)):
        return x
    is_abstract = isinstance(x, jax.ShapeDtypeStruct)
    return jax.eval_shape(jax.random.key_data, x) if is_abstract else jax.random.key_data(x)


def with_keys(arrays: Sequence[Array], generators: Sequence[Any]) -> list[Array]:
    return [
        x if generator is None else jax.random.wrap_key_data(x, impl=generator)
        for x, generator in zip(arrays, generators, strict=True)
    ]


def is_float0(leaf: object) -> bool:
    """Whether `leaf` is a derivative with respect to integers, which has a shape and no data."""
    return bool(getattr(leaf, "dtype", None) == jax.dtypes.float0)


def as_output(leaf: Array) -> jax.Array:
    """Flags stand in for float0, on which JAX has no operations."""
    if is_float0(leaf):
        return jnp.zeros(leaf.shape, bool)
    return leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)


def float0_like(array: Array) -> Array:
    make: Any = jax.ShapeDtypeStruct if isinstance(array, jax.ShapeDtypeStruct) else np.zeros
    return make(array.shape, jax.dtypes.float0)


def as_array(leaf: Array, name: str) -> Array:
    """Return a JAX array as it is, and anything else as a NumPy array that JAX accepts."""
    if isinstance(leaf, (jax.Array, jax.ShapeDtypeStruct)):
        return leaf
    if hasattr(leaf, "__jax_array__"):
        return leaf.__jax_array__()
    if np.ma.is_masked(leaf):
        raise ValueError(f"`{name}` has masked values, which JAX cannot hold. Use `.filled()`.")
    if type(leaf) is int:
        try:
            return np.asarray(leaf, jax.dtypes.canonicalize_dtype(int))
        except OverflowError:
            raise OverflowError(
                f"`{name}` is {leaf}, too large for JAX's integers. Pass a float, turn on "
                "jax_enable_x64, or list it in static_argnames."
            ) from None
    array = np.asarray(leaf if hasattr(leaf, "__array__") or is_number(leaf) else leaf[:])
    if array.dtype == object:
        array = np.array(array.tolist())
    return array.astype(jax_dtype(array.dtype, name), copy=False)


def jax_dtype(dtype: DType, name: str) -> DType:
    if dtype.kind not in "biufc" and not jnp.issubdtype(dtype, jnp.number):
        if dtype == jax.dtypes.float0:
            raise TypeError(
                f"`{name}` has dtype float0, which holds no data. Pass None in its place, and "
                "make it inside the function with `np.zeros(shape, jax.dtypes.float0)`."
            )
        raise TypeError(
            f"`{name}` has dtype {dtype}, which does not hold numbers. Convert it with "
            "`.astype(float)`, or pass its numeric fields separately."
        )
    if dtype.type in (np.longdouble, np.clongdouble):
        dtype = np.dtype(float if dtype.kind == "f" else complex)
    return jax.dtypes.canonicalize_dtype(dtype if dtype.isnative else dtype.newbyteorder())


class _Identity:
    """Compares by identity, and keeps the value alive so that its `id` is not reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def static_key(value: object) -> tuple[object, ...] | _Identity:
    """A cache key that tells `1`, `1.0` and `True` apart, and `0.0` from `-0.0`."""
    if isinstance(value, float | complex):
        return type(value), repr(value)
    if not is_hashable(value):
        return _Identity(value)
    if isinstance(value, tuple | frozenset):
        collect = tuple if isinstance(value, tuple) else frozenset
        return type(value), collect(map(static_key, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (
            getattr(value, field.name, None) for field in dataclasses.fields(value) if field.compare
        )
        return type(value), value, tuple(static_key(x) for x in fields if is_hashable(x))
    return type(value), value


def is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
