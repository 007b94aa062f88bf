"""A job: the flat form in which the core sees a function, or a derivative of one."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Concatenate, Literal, NamedTuple, ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp

from .._base._arrays import Array, DType, Shape
from .._base._cache import RecentCache
from .._base._compat import EffectKind
from .._jaxprs._derivatives import CustomRules
from .._jaxprs._estimate import Cost

P = ParamSpec("P")
T = TypeVar("T")

ChunkSize: TypeAlias = int | Literal["auto"] | None
Engine: TypeAlias = Literal["auto", "xla", "simd", "row"]
COMPILED = ("simd", "row")  # the engines of parajax's own compiler
ENGINES = ("auto", "xla", *COMPILED)
# Computes one chunk: `function(index, weight, *inputs) -> outputs`. `index` holds each row's
# position in the batch. `weight` is 1 for real rows, and next to nothing for padding.
ChunkFunction: TypeAlias = Callable[..., list[Array]]

# Traces and compiled programs that a job keeps of each kind.
_KEPT = 64
# With less work for each element that a row reads or writes, the speed of memory is the limit.
_LEAST_WORK_PER_ELEMENT = 8


class ArgumentSpec(NamedTuple):
    """An input or output of a job.

    One that is not `mapped` is shared if it is an input, and summed over the chunks if it is an
    output. Transposing a job turns each kind of input into the same kind of output.
    """

    shape: Shape  # without the rows
    dtype: DType
    weak: bool
    mapped: bool

    def full_shape(self, rows: int) -> Shape:
        return (rows, *self.shape) if self.mapped else self.shape

    def type(self, rows: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.full_shape(rows), self.dtype, weak_type=self.weak)

    @property
    def is_inexact(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.inexact))


def row_bytes(specs: Iterable[ArgumentSpec]) -> int:
    return max(sum(math.prod(p.shape) * p.dtype.itemsize for p in specs if p.mapped), 1)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Job:
    """A computation over any number of rows, which come first in every array that has them."""

    name: str
    inputs: tuple[ArgumentSpec, ...]
    outputs: tuple[ArgumentSpec, ...]
    chunk_size: ChunkSize
    max_memory: int | None
    engine: Engine
    make_function: Callable[[int], ChunkFunction]
    read_cost: Callable[[], Cost]
    read_rules: Callable[[], CustomRules]
    effects: frozenset[EffectKind]
    mixing: str | None = None  # what keeps its rows from being shown independent
    whole: bool = False  # it must run as one chunk, on one device, if memory allows
    pads: bool = True  # or else its last chunk is shorter, and has a trace of its own
    only_chunk: int | None = None  # if the function cannot be traced for another
    uses_refs: bool = False  # mutable arrays, which JAX refuses inside a `custom_jvp`
    nested: bool = False  # within another job
    effort: float = 1.0  # its work over that of its root
    parent: "Job | None" = None  # the job that this one is a derivative or a batch of
    _kept: dict[object, RecentCache[Any]] = dataclasses.field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def __call__(self, index: Array, weight: Array, *inputs: Array) -> list[Array]:
        """Compute one chunk."""
        return self.function(len(index))(index, weight, *inputs)

    def function(self, chunk: int) -> ChunkFunction:
        return _function(self, chunk)

    @functools.cached_property
    def cost(self) -> Cost:
        return self.read_cost()

    @property
    def root(self) -> "Job":
        return self if self.parent is None else self.parent.root

    @functools.cached_property
    def _elements(self) -> int:
        return sum(math.prod(spec.shape) for spec in (*self.inputs, *self.outputs) if spec.mapped)

    def work(self, rows: int) -> float:
        """In additions, as far as that can be told without tracing a derivative."""
        return rows * (self.effort * self.root.cost.row_work + self._elements)

    @property
    def is_copy(self) -> bool:
        """Whether it does so little with its rows that it is as fast as copying them."""
        return self.root.cost.row_work < _LEAST_WORK_PER_ELEMENT * self.root._elements

    def traced_for(self, chunk: int, others: Sequence[int]) -> "Job":
        """This job with its functions traced now, so that it no longer needs the function."""
        functions = {size: self.function(size) for size in (chunk, *others)}
        cost, rules = self.cost, self.read_rules()

        def make_function(size: int) -> ChunkFunction:
            if size not in functions:
                raise UntracedError("it closes over traced values")
            return functions[size]

        return dataclasses.replace(
            self,
            make_function=make_function,
            read_cost=lambda: cost,
            read_rules=lambda: rules,
            only_chunk=chunk,
        )


class UntracedError(ValueError):
    """A trace is wanted for a number of rows that can no longer be traced."""


class Task(NamedTuple):
    """A job for one batch."""

    job: Job
    rows: int
    most_devices: int
    threads: int  # the most that a kernel may have

    @property
    def devices(self) -> int:
        return 1 if self.job.whole else self.most_devices


def kept_with_job(func: Callable[Concatenate[Job, P], T]) -> Callable[Concatenate[Job, P], T]:
    """Keep the latest results of a function for as long as the job, its first argument, lives."""

    @functools.wraps(func)
    def kept(job: Job, /, *args: P.args, **kwargs: P.kwargs) -> T:
        cache: RecentCache[tuple[T]] = job._kept.get(func) or job._kept.setdefault(
            func, RecentCache(_KEPT)
        )
        key = (*args, *kwargs.items())
        return (cache.get(key) or cache.put(key, (func(job, *args, **kwargs),)))[0]

    return kept


@kept_with_job
def _function(job: Job, chunk: int) -> ChunkFunction:
    return job.make_function(chunk)
