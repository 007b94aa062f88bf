"""What a map's task is given, whichever engine writes it."""

from collections.abc import Sequence
from typing import NamedTuple

from .._codegen import _index
from .._codegen._emitter import Emitter
from .._codegen._index import Index
from .._codegen._tensors import Stored, Tensor, sharing_work
from .._codegen._transfer import Batch
from .._ir._graph import I64, Region, Value
from .._llvm._builder import Builder
from .._llvm._lines import Name
from .._llvm._values import Expr


class Stripes(NamedTuple):
    """Runs of `length` rows up to `end`. `cursor` has the next one's start, and may be shared."""

    cursor: Name
    length: Expr
    end: Expr

    @classmethod
    def starting_at(cls, builder: Builder, start: Expr, length: Expr, end: Expr) -> "Stripes":
        cursor = builder.allocate("[16 x i64]")  # with cache lines of its own
        builder.do("store i64 {0}, ptr {1}", start.atom, cursor)
        return cls(cursor, length, end)

    def claim(self, builder: Builder) -> tuple[Expr, Expr]:
        """Take the next stripe. Gives its start and its stop, which are equal if none is left."""
        template = "atomicrmw add ptr {0}, i64 {1} monotonic"
        start = builder.uniform(I64, template, self.cursor, self.length.atom)
        return start.min(self.end), (start + self.length).min(self.end)


class Batches(NamedTuple):
    """A map's region, where its rows lie, and where their results go."""

    body: Region
    inputs: dict[Value, Batch]  # for each parameter that is used
    outputs: dict[int, Batch]  # for each mapped result, by its place


class Work(NamedTuple):
    """The same, with the rows that a task computes."""

    body: Region
    inputs: dict[Value, Batch]
    outputs: dict[int, Batch]
    stripes: Stripes
    sums: dict[int, list[Stored]]  # for each other result, the zeros to which the rows are added
    groups: int  # how often rows fill the lanes in all tasks, or 1 if that is not known


def anywhere(row: Expr) -> Index:
    return _index.within(row, 0, 2**40)


def materialized_together(emitter: Emitter, arrays: Sequence[Tensor]) -> list[Tensor]:
    """Compute lazy arrays that share work in one loop."""
    done = list(arrays)
    for group in (x for x in sharing_work(arrays) if len(x) > 1):
        for i, computed in zip(group, emitter.computed([arrays[i] for i in group]), strict=True):
            done[i] = computed
    return done
