"""The program of one row, as a typed graph.

Operations keep StableHLO's names and attributes. A value's shape has no axes of size 1, so the
many reshapes that only add or drop such axes are no operations at all. Each operation remembers
the shapes that its attributes refer to.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = np.dtype[Any]
Data: TypeAlias = NDArray[Any]
Attributes: TypeAlias = dict[str, Any]
Bounds: TypeAlias = tuple[int, int]

BOOL, I32, I64, F32, F64 = map(np.dtype, ("bool", "int32", "int64", "float32", "float64"))

# Operations that change part of their first input, which they may overwrite if nothing needs it.
UPDATES = ("dynamic_update_slice", "scatter")
CONTROL = ("while", "case")
# Operations that only rearrange the elements of their one input.
MOVES = ("broadcast_in_dim", "reshape", "transpose", "slice", "reverse")


class UnsupportedError(Exception):
    """The engine cannot compile something. The message names it."""


class Type(NamedTuple):
    shape: Shape
    dtype: DType


def squeezed(shape: Sequence[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


class Value:
    """An array. It is `varying` if it can differ between rows, and otherwise uniform."""

    __slots__ = ("bounds", "dtype", "op", "region", "shape", "size", "varying")

    def __init__(self, shape: Sequence[int], dtype: DType, op: "Op | None" = None) -> None:
        self.shape, self.dtype, self.op = squeezed(shape), dtype, op
        self.size = math.prod(shape)
        self.varying = False
        self.bounds: Bounds | None = None  # of all elements, for integers and flags
        self.region: Region | None = None  # that defines it; known while a graph is being written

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
        used = [*(value for op in self.ops for value in op.uses()), *self.results]
        return [value for value in dict.fromkeys(used) if value not in own]


class Op:
    """One operation. `shapes` and `types` are those of its inputs and outputs, with all axes."""

    __slots__ = (
        "_captures",
        "attributes",
        "inputs",
        "name",
        "outputs",
        "regions",
        "shapes",
        "types",
    )

    def __init__(
        self,
        name: str,
        inputs: Sequence[Value],
        types: Sequence[Type],
        attributes: Attributes | None = None,
        regions: Sequence[Region] = (),
        shapes: Sequence[Shape] | None = None,
    ) -> None:
        self.name, self.inputs, self.types = name, list(inputs), list(types)
        self.attributes, self.regions = attributes or {}, list(regions)
        self.shapes = [x.shape for x in inputs] if shapes is None else list(shapes)
        self.outputs = [Value(shape, dtype, self) for shape, dtype in types]
        self._captures: list[Value] | None = None

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    @property
    def shape(self) -> Shape:
        return self.types[0].shape

    def captures(self) -> list[Value]:
        if self._captures is None:
            self._captures = list(dict.fromkeys(x for b in self.regions for x in b.captures()))
        return self._captures

    def uses(self) -> list[Value]:
        return self.inputs + self.captures() if self.regions else self.inputs

    def changed(self) -> None:
        """Must follow any change to its regions."""
        self._captures = None


def simple_reducer(region: Region) -> str | None:
    """The name of the operation, if `region` only applies one to its two parameters."""
    if len(region.ops) == 1 and region.results == region.ops[0].outputs:
        (op,) = region.ops
        commutes = op.name in ("add", "multiply", "maximum", "minimum", "and", "or", "xor")
        if commutes and set(op.inputs) == set(region.params):
            return op.name
    return None


def origin(value: Value) -> Value:
    """The array that `value` is an updated version of, following updates, loops and branches."""
    while (op := value.op) is not None:
        place = op.outputs.index(value)
        if op.name in UPDATES and len(op.outputs) == 1:
            value = op.inputs[0]
        elif op.name == "while" and is_updated_in_place(op, place):
            value = op.inputs[place]
        elif op.name == "case" and (common := common_origin(op, place)) is not None:
            value = common
        else:
            break
    return value


def is_updated_in_place(loop: Op, place: int) -> bool:
    body = loop.regions[1]
    return origin(body.results[place]) is body.params[place]


def common_origin(case: Op, place: int) -> Value | None:
    """The outer value that every branch returns at `place`, as it is or updated."""
    branches = [region for region in case.regions if not always_fails(region)]
    found = set()
    for region in branches:
        value = region.results[place]
        inner = {x for op in region.ops for x in op.outputs}
        while value in inner and value.op is not None and value.op.name in UPDATES:
            value = value.op.inputs[0]
        found.add(origin(value) if value in inner else value)
    return found.pop() if len(found) == 1 and found <= set(case.captures()) else None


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
