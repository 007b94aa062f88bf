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
from .._jaxprs._fingerprint import Fingerprint

P = ParamSpec("P")
T = TypeVar("T")

ChunkSize: TypeAlias = int | Literal["auto"] | None
Engine: TypeAlias = Literal["auto", "xla", "simd", "row"]
COMPILED = ("simd", "row")  # the engines of parajax's own compiler
ENGINES = ("auto", "xla", *COMPILED)

# Traces and compiled programs that a job keeps of each kind.
_KEPT = 64


class ArgumentSpec(NamedTuple):
    """An input or output of a job.

    One that is not `mapped` is shared if it is an input, and summed over the chunks if it is an
    output. Transposing a job turns each kind of input into the same kind of output.
    """

    shape: Shape  # without the rows
    dtype: DType
    weak: bool
    mapped: bool
    is_constant: bool = False  # a small array that the function closes over

    def full_shape(self, rows: int | None) -> Shape:
        """The shape with so many rows, or with None for one row that has no axis for them."""
        return (rows, *self.shape) if self.mapped and rows is not None else self.shape

    def type(self, rows: int | None) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.full_shape(rows), self.dtype, weak_type=self.weak)

    @property
    def is_inexact(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.inexact))


def row_bytes(specs: Iterable[ArgumentSpec]) -> int:
    return max(sum(math.prod(p.shape) * p.dtype.itemsize for p in specs if p.mapped), 1)


def argument_types(inputs: Iterable[ArgumentSpec], chunk: int | None) -> list[jax.ShapeDtypeStruct]:
    """The types of a `JobFunction`'s arguments."""
    weights = [] if chunk is None else [jax.ShapeDtypeStruct((chunk,), jnp.float32)]
    return [*weights, *(spec.type(chunk) for spec in inputs)]


class JobFunction(NamedTuple):
    """A job's function of one row or of a chunk, which is traced already.

    That of a row takes the inputs, and gives a term for each sum. That of a chunk first takes a
    weight for each row, which is 1, or next to nothing for padding.
    """

    call: Callable[..., list[Array]]
    key: Fingerprint  # which is equal only for functions that compute the same


class Division(NamedTuple):
    """What limits the ways in which a job's rows may be divided. For most, nothing does."""

    mixing: str | None = None  # what keeps its rows from being shown independent
    whole: bool = False  # it must run as one chunk, on one device, if memory allows
    pads: bool = True  # or else its last chunk is shorter, and has a trace of its own
    only_chunk: int | None = None  # if the function cannot be traced for another


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Job:
    """A computation over any number of rows, which come first in every array that has them."""

    name: str
    inputs: tuple[ArgumentSpec, ...]
    outputs: tuple[ArgumentSpec, ...]
    chunk_size: ChunkSize
    max_memory: int | None
    engine: Engine
    make_function: Callable[[int | None], JobFunction]
    read_cost: Callable[[], Cost]
    read_rules: Callable[[], CustomRules]
    effects: frozenset[EffectKind]
    division: Division
    uses_refs: bool = False  # mutable arrays, which JAX refuses inside a `custom_jvp`
    is_program: bool = False  # it is a whole program, and has one row
    donated: tuple[bool, ...] = ()  # of a program's inputs, the ones that XLA may overwrite
    effort: float = 1.0  # its work over that of its root
    parent: "Job | None" = None  # the job that this one is a derivative or a batch of
    perturbed: tuple[bool, ...] = ()  # of its parent's inputs, if it is a tangent
    runs_as: "Job | None" = None  # a cheaper job with the same values, but other derivatives
    _kept: dict[object, RecentCache[Any]] = dataclasses.field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def kept(self, kind: object) -> RecentCache[Any]:
        """The latest things of one kind that were made for this job."""
        return self._kept.get(kind) or self._kept.setdefault(kind, RecentCache(_KEPT))

    def function(self, chunk: int | None) -> JobFunction:
        """The job's function of a chunk, or with None of one row."""
        found: JobFunction = self.kept(JobFunction).fetch(chunk, lambda: self.make_function(chunk))
        return found

    __call__ = function  # JAX's caches hold on to a primitive's parameter, unless it is callable

    @functools.cached_property
    def cost(self) -> Cost:
        return self.read_cost()

    @property
    def root(self) -> "Job":
        return self if self.parent is None else self.parent.root

    def traced_for(self, chunk: int, others: Sequence[int | None]) -> "Job":
        """This job with its functions traced now, so that it no longer needs the function."""
        functions = {size: self.function(size) for size in (chunk, *others)}
        cost, rules = self.cost, self.read_rules()

        def make_function(size: int | None) -> JobFunction:
            if size not in functions:
                raise ValueError("it closes over traced values")
            return functions[size]

        return dataclasses.replace(
            self,
            make_function=make_function,
            read_cost=lambda: cost,
            read_rules=lambda: rules,
            division=self.division._replace(only_chunk=chunk),
        )


class Task(NamedTuple):
    """A job for one batch."""

    job: Job
    rows: int
    most_devices: int
    threads: int  # the most that a kernel may have
    nested: bool  # within another job

    @property
    def as_run(self) -> "Task":
        return self._replace(job=self.job.runs_as or self.job)

    @property
    def devices(self) -> int:
        return 1 if self.job.division.whole else self.most_devices


def kept_with_job(func: Callable[Concatenate[Job, P], T]) -> Callable[Concatenate[Job, P], T]:
    """Keep the latest results of a function for as long as the job, its first argument, lives."""

    @functools.wraps(func)
    def kept(job: Job, /, *args: P.args, **kwargs: P.kwargs) -> T:
        key = (*args, *kwargs.items())
        result: T = job.kept(func).fetch(key, lambda: func(job, *args, **kwargs))
        return result

    return kept
