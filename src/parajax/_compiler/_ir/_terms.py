"""Arithmetic on the values of a graph, so that a pass's formulas read as usual."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ._graph import Data, DType, Op, Region, Shape, Type, Value, squeezed
from ._writer import Writer

ExprLike: TypeAlias = "Term | Data | float"


class Term:
    """A value, in a shape that may have axes of size 1."""

    def __init__(self, writer: Writer, value: Value, shape: Sequence[int] | None = None) -> None:
        self.writer, self.value, self.dtype = writer, value, value.dtype
        self.shape = value.shape if shape is None else tuple(shape)

    def like(self, other: ExprLike) -> "Term":
        if isinstance(other, Term):
            return other
        return Term(self.writer, self.writer.constant(other, self.dtype))

    def __call__(
        self, name: str, *others: ExprLike, dtype: DType | None = None, **attributes: object
    ) -> "Term":
        """An elementwise operation. Each operand has the result's shape, or is a scalar."""
        terms = [self, *map(self.like, others)]
        value = self.writer.apply(name, *(x.value for x in terms), dtype=dtype, **attributes)
        return Term(self.writer, value, max((x.shape for x in terms), key=math.prod))

    def compare(self, direction: str, other: ExprLike) -> "Term":
        other = self.like(other)
        value = self.writer.compare(direction, self.value, other.value)
        return Term(self.writer, value, max(self.shape, other.shape, key=math.prod))

    def to(self, dtype: DType) -> "Term":
        return self("convert", dtype=dtype)

    __add__ = functools.partialmethod(__call__, "add")
    __sub__ = functools.partialmethod(__call__, "subtract")
    __mul__ = functools.partialmethod(__call__, "multiply")
    __truediv__ = functools.partialmethod(__call__, "divide")
    __neg__ = functools.partialmethod(__call__, "negate")
    __or__ = functools.partialmethod(__call__, "or")
    __xor__ = functools.partialmethod(__call__, "xor")
    __lshift__ = functools.partialmethod(__call__, "shift_left")
    __rshift__ = functools.partialmethod(__call__, "shift_right_logical")

    def _moved(self, name: str, shape: Shape, *more: "Term", **attributes: object) -> "Term":
        return add(name, [self, *more], [Type(shape, self.dtype)], **attributes)[0]

    def reshape(self, *shape: int) -> "Term":
        if squeezed(shape) == self.value.shape:
            return Term(self.writer, self.value, shape)
        return self._moved("reshape", shape)

    def spread(self, shape: Shape, *axes: int) -> "Term":
        """Broadcast to `shape`, in which its own axes are `axes`."""
        return self._moved("broadcast_in_dim", shape, broadcast_dimensions=axes)

    def part(self, axis: int, start: int, stop: int, step: int = 1) -> "Term":
        rank = len(self.shape)
        return self._moved(
            "slice",
            with_axis(self.shape, axis, len(range(start, stop, step))),
            start_indices=with_axis((0,) * rank, axis, start),
            strides=with_axis((1,) * rank, axis, step),
        )

    def reverse(self, axis: int) -> "Term":
        return self._moved("reverse", self.shape, dimensions=(axis,))

    def pad(self, axis: int, before: int, after: int) -> "Term":
        """With zeros."""
        zeros = (0,) * len(self.shape)
        return self._moved(
            "pad",
            with_axis(self.shape, axis, before + self.shape[axis] + after),
            self.like(0),
            edge_padding_low=with_axis(zeros, axis, before),
            interior_padding=zeros,
        )

    def join(self, axis: int, *others: "Term") -> "Term":
        length = sum(x.shape[axis] for x in (self, *others))
        shape = with_axis(self.shape, axis, length)
        return self._moved("concatenate", shape, *others, dimension=axis)


def with_axis(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def add(
    name: str,
    inputs: Sequence[Term],
    types: Sequence[Type],
    regions: Sequence[Region] = (),
    /,
    **attributes: object,
) -> list[Term]:
    """Any operation that has inputs."""
    writer, shapes = inputs[0].writer, [x.shape for x in inputs]
    outputs = writer.add(name, [x.value for x in inputs], types, attributes, regions, shapes)
    return [Term(writer, x, shape) for x, (shape, _) in zip(outputs, types, strict=True)]


def combining(like: Term, name: str) -> Region:
    """The region that applies one operation to two elements."""
    with like.writer.region([Type((), like.dtype)] * 2) as region:
        region.results = [like.writer.apply(name, *region.params)]
    return region


def iota(writer: Writer, length: int, dtype: DType) -> Term:
    (value,) = writer.add("iota", [], [Type((length,), dtype)], {"iota_dimension": 0})
    return Term(writer, value, (length,))


class Rewriter:
    """Copies a graph. `rule` gives an operation's outputs, or None to keep the operation."""

    def __init__(self, rule: "Rule", stored: Callable[[DType], DType] = lambda x: x) -> None:
        """`stored` gives the dtype that stands for each one in the copy."""
        self._rule, self._stored = rule, stored
        self._new: dict[Value, Value] = {}

    def run(self, graph: Region) -> Region:
        self.writer = Writer(self._types([x.type for x in graph.params]))
        self.writer.root.results = self.inline(graph, self.writer.root.params)
        return self.writer.root

    def _types(self, types: Sequence[Type]) -> list[Type]:
        return [Type(shape, self._stored(dtype)) for shape, dtype in types]

    def inline(self, region: Region, arguments: Sequence[Value]) -> list[Value]:
        self._new.update(zip(region.params, arguments, strict=True))
        for op in region.ops:
            pairs = zip(op.inputs, op.shapes, strict=True)
            inputs = [Term(self.writer, self._new[x], shape) for x, shape in pairs]
            outputs = self._rule(self, op, inputs)
            values = self.keep(op, inputs) if outputs is None else [x.value for x in outputs]
            self._new.update(zip(op.outputs, values, strict=True))
        return [self._new[x] for x in region.results]

    def new(self, value: Value) -> Value:
        """What stands for `value` in the copy."""
        return self._new[value]

    def copy(self, region: Region) -> Region:
        with self.writer.region(self._types([x.type for x in region.params])) as copy:
            copy.results = self.inline(region, copy.params)
        return copy

    def keep(self, op: Op, inputs: list[Term]) -> list[Value]:
        """Copy an operation as it is."""
        values, regions = [x.value for x in inputs], list(map(self.copy, op.regions))
        types = self._types(op.types)
        return self.writer.add(op.name, values, types, op.attributes, regions, op.shapes)


Rule: TypeAlias = Callable[[Rewriter, Op, list[Term]], Sequence[Term] | None]
