"""A program as a typed graph.

Operations keep StableHLO's names and attributes. A value's shape has no axes of size 1, so the
many reshapes that only add or drop such axes are no operations at all. Each operation remembers
the shapes that its attributes refer to.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np
from numpy.typing import NDArray

from ._operations import COMMUTATIVE, UPDATES

Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = np.dtype[Any]
Data: TypeAlias = NDArray[Any]
Attributes: TypeAlias = dict[str, Any]
Bounds: TypeAlias = tuple[int, int]
T = TypeVar("T")

BOOL, I32, I64, F32, F64 = map(np.dtype, ("bool", "int32", "int64", "float32", "float64"))
U16 = np.dtype(np.uint16)
HALVES = np.dtype(np.float16), np.dtype(jax.dtypes.bfloat16)


class UnsupportedError(Exception):
    """The engine cannot compile something. The message names it."""


class Type(NamedTuple):
    shape: Shape
    dtype: DType


def squeezed(shape: Sequence[int]) -> Shape:
    return tuple(size for size in shape if size != 1) if 1 in shape else tuple(shape)


class Value:
    """An array. It is `varying` if it can differ between lanes, and otherwise uniform."""

    __slots__ = ("bounds", "dtype", "op", "region", "replaces", "shape", "size", "varying")

    def __init__(self, shape: Sequence[int], dtype: DType, op: "Op | None" = None) -> None:
        self.shape, self.dtype, self.op = squeezed(shape), dtype, op
        self.size = math.prod(shape)
        self.varying = False
        self.bounds: Bounds | None = None  # of all elements, for integers and flags
        self.region: Region | None = None  # that defines it; known while a graph is being written
        self.replaces: Value | None = None  # the array that it is an updated version of

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    def made_by(self, name: str) -> "Op | None":
        return self.op if self.op is not None and self.op.name == name else None


@dataclasses.dataclass(eq=False)
class Region:
    """A function body. Its operations may also use values from the regions around it."""

    params: list[Value]
    ops: "list[Op]" = dataclasses.field(default_factory=list)
    results: list[Value] = dataclasses.field(default_factory=list)

    def walk(self) -> "Iterator[Op]":
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()

    def captures(self) -> list[Value]:
        """The values that it uses from outside."""
        own = {*self.params, *(value for op in self.ops for value in op.outputs)}
        used = [*(value for op in self.ops for value in op.uses), *self.results]
        return [value for value in dict.fromkeys(used) if value not in own]

    def with_ops(self, ops: "Iterable[Op]") -> "Region":
        return Region(self.params, list(ops), self.results)

    def with_params(self, params: Iterable[Value]) -> "Region":
        return Region(list(params), self.ops, self.results)


class Op:
    """One operation, which never changes: a pass makes a new one that takes over its `outputs`.

    `shapes` and `types` are those of its inputs and outputs, with all axes.
    """

    __slots__ = (
        "attributes",
        "calls_back",
        "can_fail",
        "captures",
        "inputs",
        "is_verified",
        "name",
        "outputs",
        "regions",
        "shapes",
        "types",
        "uses",
    )

    def __init__(
        self,
        name: str,
        inputs: Sequence[Value],
        types: Sequence[Type],
        attributes: Attributes | None = None,
        regions: Sequence[Region] = (),
        shapes: Sequence[Shape] | None = None,
        outputs: Sequence[Value] | None = None,
    ) -> None:
        self.name, self.inputs, self.types = name, list(inputs), list(types)
        self.attributes, self.regions = attributes or {}, list(regions)
        self.shapes = [x.shape for x in inputs] if shapes is None else list(shapes)
        self.outputs = [Value(*type_) for type_ in types] if outputs is None else list(outputs)
        self.captures: list[Value] = []
        self.calls_back, self.can_fail = name == "callback", name in ("fail", "callback")
        self.is_verified = False  # whether its types are known to fit
        if regions or name == "mapped":
            self.captures += dict.fromkeys(x for region in regions for x in region.captures())
            inner = [x for region in regions or [self["program"].graph] for x in region.ops]
            self.calls_back |= any(x.calls_back for x in inner)
            self.can_fail |= any(x.can_fail for x in inner)
        self.uses = self.inputs + self.captures
        for value, replaced in zip(self.outputs, _replaced(self), strict=True):
            value.op, value.replaces = self, replaced

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    @property
    def shape(self) -> Shape:
        return self.types[0].shape

    def but(self, **changes: Any) -> "Op":
        """A changed operation to stand in this one's place."""
        fields = ("name", "inputs", "types", "attributes", "regions", "shapes", "outputs")
        return Op(*[changes[x] if x in changes else getattr(self, x) for x in fields])

    def within(self, change: Callable[[Region], Region]) -> "Op":
        return self.but(regions=list(map(change, self.regions))) if self.regions else self


def _replaced(op: Op) -> Sequence[Value | None]:
    """For each output, the array that it is an updated version of."""
    if op.name in UPDATES:
        return op.inputs[: len(op.outputs)]
    if op.name == "while":
        body = op.regions[1]
        places = zip(op.inputs, body.params, _first_versions(body), strict=True)
        return [value if first is param else None for value, param, first in places]
    if op.name == "case" and (branches := [x for x in op.regions if not always_fails(x)]):
        outer = set(op.captures)
        columns = map(set, zip(*map(_first_versions, branches), strict=True))
        return [found.pop() if len(found) == 1 and found <= outer else None for found in columns]
    return [None] * len(op.outputs)


def _first_versions(region: Region) -> list[Value]:
    """Its results as they were before it updated or reshaped them."""
    first: dict[Value, Value] = {}
    for op in region.ops:
        for value in op.outputs:
            if (old := op.inputs[0] if op.name == "reshape" else value.replaces) is not None:
                first[value] = first.get(old, old)
    return [first.get(value, value) for value in region.results]


def aliases(value: Value) -> list[Value]:
    """It and the arrays that it was reshaped from, all of which may have one buffer."""
    op = value.made_by("reshape")
    return [value] if op is None else [value, *aliases(op.inputs[0])]


def invariants(loop: Op) -> Iterator[tuple[Value, Value]]:
    """Each input that a loop never changes, with each parameter that stands for it."""
    cond, body = loop.regions
    places = zip(loop.inputs, cond.params, body.params, body.results, strict=True)
    for value, tested, param, result in places:
        if result is param:
            yield from ((value, tested), (value, param))


def clone(graph: Region, given: Mapping[Value, Value] | None = None) -> Region:
    """A graph that shares only its captures with the first. Some new values may be `given`."""
    new: dict[Value, Value] = dict(given or {})

    def define(values: Sequence[Value]) -> list[Value]:
        for old in (x for x in values if x not in new):
            value = new[old] = Value(*old.type)
            value.varying, value.bounds = old.varying, old.bounds
        return [new[x] for x in values]

    def copy(region: Region) -> Region:
        params = define(region.params)
        ops = [
            op.but(
                inputs=[new.get(x, x) for x in op.inputs],
                regions=list(map(copy, op.regions)),
                outputs=define(op.outputs),
            )
            for op in region.ops
        ]
        return Region(params, ops, [new.get(x, x) for x in region.results])

    return copy(graph)


def grouped_by_array(op: Op, items: Sequence[T]) -> list[list[T]]:
    """An item for each input and then each output, with a complex array's parts together."""
    left = iter(items)
    return [[next(left) for _ in range(n)] for n in op.attributes.get("parts", [1] * len(items))]


def is_straight(region: Region) -> bool:
    """Whether a reducer or a comparator is plain arithmetic on scalars."""
    return all(not op.regions and not op.can_fail and op.outputs[0].size == 1 for op in region.ops)


def simple_reducers(region: Region) -> list[str] | None:
    """The operations' names, if each result only applies one to its own two parameters."""
    count, names = len(region.results), []
    for place, result in enumerate(region.results):
        op = result.op
        if (
            op is None
            or op.name not in COMMUTATIVE
            or {*op.inputs} != {*region.params[place::count]}
        ):
            return None
        names.append(op.name)
    return names if len(region.ops) == count else None


def simple_reducer(region: Region) -> str | None:
    """The same for a region with one result."""
    names = simple_reducers(region) if len(region.results) == 1 else None
    return names[0] if names else None


def is_uneven(loop: Op) -> bool:
    """Whether the lanes may leave a loop at different times."""
    return loop.regions[0].results[0].varying


def always_fails(region: Region) -> bool:
    return any(op.name == "fail" for op in region.ops)


def show(region: Region) -> str:
    """The graph as text, for those who work on the compiler."""
    numbers: dict[Value, int] = {}

    def names(values: Sequence[Value], typed: bool = False) -> str:
        return ", ".join(
            f"{'v' if x.varying else 'u'}{numbers.setdefault(x, len(numbers))}"
            + (f": {x.dtype}{list(x.shape)}" if typed else "")
            for x in values
        )

    def lines(region: Region, indent: str) -> Iterator[str]:
        yield f"{indent}({names(region.params, True)}):"
        for op in region.ops:
            details = " ".join(str(op.attributes or "").split())[:100]
            yield f"{indent}  {names(op.outputs, True)} = {op.name}({names(op.inputs)}) {details}"
            for inner in op.regions:
                yield from lines(inner, indent + "    ")
        yield f"{indent}  return {names(region.results)}"

    return "\n".join(lines(region, ""))
