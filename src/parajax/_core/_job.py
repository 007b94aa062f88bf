"""A job: the flat form in which the core sees a function, or a derivative of one."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp

from .._call._options import ChunkSize
from ._plan import Facts

T = TypeVar("T")

# Computes one chunk: `kernel(index, weight, *inputs) -> outputs`. `index` holds each row's
# position in the batch. `weight` is 1 for real rows, and `Job.padding_weight` for padding.
Kernel: TypeAlias = Callable[..., list[Any]]


class Port(NamedTuple):
    """An input or output of a job.

    One that is not `per_row` is shared if it is an input, and summed over the chunks if it is an
    output. Transposing a job turns each kind of input into the same kind of output.
    """

    shape: tuple[int, ...]  # without the rows
    dtype: Any
    weak: bool
    per_row: bool

    def full_shape(self, rows: int) -> tuple[int, ...]:
        return (rows, *self.shape) if self.per_row else self.shape

    def type(self, rows: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.full_shape(rows), self.dtype, weak_type=self.weak)

    @property
    def is_inexact(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.inexact))


@dataclasses.dataclass(eq=False, repr=False)
class Job:
    """A computation over `rows` rows, which come first in every array that has them."""

    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    rows: int
    devices: int
    chunk_size: ChunkSize
    max_memory: int | None
    make_kernel: Callable[[int], Kernel]
    read_facts: Callable[[], Facts]
    probe: int
    effects: frozenset[Any]
    padding_weight: float
    parent: "Job | None" = None  # the job that this one is a derivative or a batch of
    # Set when the function cannot be traced for any other chunk size.
    only_chunk: int | None = None
    _memo: dict[Hashable, Any] = dataclasses.field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return f"<{self.name} on {self.rows} rows>"

    def remember(self, key: Hashable, make: Callable[[], T]) -> T:
        """Keep a trace, plan or compiled program for as long as this job lives."""
        if key not in self._memo:
            self._memo.setdefault(key, make())
        value: T = self._memo[key]
        return value

    def kernel(self, chunk: int) -> Kernel:
        return self.remember(("kernel", chunk), lambda: self.make_kernel(chunk))

    def pin(self, chunk: int) -> None:
        """Trace the function for this chunk size now, and let go of it."""
        self.only_chunk = chunk
        self.make_kernel = {chunk: self.kernel(chunk)}.__getitem__

    @functools.cached_property
    def facts(self) -> Facts:
        return self.read_facts()


def accumulator_dtype(dtype: Any) -> Any:
    """The dtype in which to add up values of `dtype`."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jnp.dtype(jnp.float32) if narrow else dtype


def along_rows(vector: Any, like: Any) -> Any:
    """Shape a value for each row so that it broadcasts against `like`."""
    return vector.reshape(-1, *(1,) * (like.ndim - 1))


def weigh(rows: Any, weight: Any) -> Any:
    """Scale the derivatives of padding away."""
    weight = along_rows(weight, rows).astype(rows.dtype)
    return jnp.where(weight == 0, 0, rows * weight)
