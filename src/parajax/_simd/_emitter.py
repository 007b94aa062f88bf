"""The loop over a region's operations, which decides where each array lives."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from ._graph import CONTROL, MOVES, Op, Region, Shape, Value
from ._lanes import _arrays
from ._lanes._arrays import Lazy, Registers, Stored, Tensor
from ._lanes._index import Position
from ._lanes._memory import Buffer, Memory
from ._lanes._scalar import Scalar

# From an operation and its inputs, in the shapes that it declares, to its outputs.
Rule: TypeAlias = Callable[["Emitter", Op, list[Tensor]], Sequence[Tensor]]
Mutable: TypeAlias = Stored | Registers

_ALWAYS_IN_REGISTERS = 4  # elements
_FITS_THE_CACHE = 512  # elements; a larger array is worth more recomputing


@dataclasses.dataclass
class _Frame:
    """The state of the region that is being written."""

    last_use: dict[Value, int]
    owned: set[Buffer]  # that nothing outside it needs, so that it may overwrite them
    step: int = 0
    op: Op | None = None
    live: dict[Value, None] = dataclasses.field(default_factory=dict)


class Emitter:
    def __init__(
        self, memory: Memory, rules: Mapping[str, Rule], elementwise: Iterable[str]
    ) -> None:
        self.builder, self.memory = memory.builder, memory
        self._rules, self._elementwise = rules, frozenset(elementwise)
        self.arrays: dict[Value, Tensor] = {}
        self._frames = [_Frame({}, set())]

    def run(
        self,
        region: Region,
        arguments: Sequence[Tensor],
        lent: Mapping[Value, Tensor] | None = None,
    ) -> list[Tensor]:
        """Write a region. It may overwrite the arrays that are `lent` to it."""
        last_use = {x: step for step, op in enumerate(region.ops) for x in op.uses()}
        last_use.update(dict.fromkeys(region.results, len(region.ops)))
        lent = lent or {}
        borrowed = {x.buffer for x in lent.values() if isinstance(x, Stored)}
        frame = _Frame(last_use, set(borrowed))
        self._frames.append(frame)
        try:
            for value, array in [*zip(region.params, arguments, strict=True), *lent.items()]:
                self._define(value, array)
            for frame.step, frame.op in enumerate(region.ops):
                self._step(frame.op, frame, borrowed)
        finally:
            self._frames.pop()
        self._frames[-1].owned |= frame.owned - borrowed
        return [self.arrays[x] for x in region.results]

    def apply(self, region: Region, *scalars: Scalar) -> list[Scalar]:
        """Write a region of scalars, such as a reduction's."""
        for op in region.ops:
            for value in op.outputs:
                value.varying = True
        arguments = [Registers(self.memory, (), x.dtype, True, [x]) for x in scalars]
        return [x.at(()) for x in self.run(region, arguments)]

    def _define(self, value: Value, array: Tensor) -> None:
        array = self.arrays[value] = array.reshape(value.shape)
        if (array.pending or array.reads) and value in self._frames[-1].last_use:
            self._frames[-1].live[value] = None

    def _step(self, op: Op, frame: _Frame, borrowed: set[Buffer]) -> None:
        if op.name not in self._elementwise and frame.live:
            self._materialize_shared(op, frame)
        inputs = [
            self.arrays[x].reshape(shape) for x, shape in zip(op.inputs, op.shapes, strict=True)
        ]
        for value, array in zip(op.outputs, self._rules[op.name](self, op, inputs), strict=True):
            self._define(value, array)
        if not frame.live and not frame.owned:
            return
        for value in op.uses():
            if frame.last_use[value] == frame.step:
                frame.live.pop(value, None)
        if unused := frame.owned - borrowed:
            for buffer in unused.difference(*(self.arrays[x].reads for x in frame.live)):
                frame.owned.remove(buffer)
                self.memory.release(buffer)

    def _materialize_shared(self, op: Op, frame: _Frame) -> None:
        """Compute the lazy inputs whose work something else would otherwise repeat.

        Elementwise operations share work within one loop. Any other has a loop of its own.
        """
        for value in op.uses():
            array = self.arrays[value]
            if value not in frame.live or _is_cheap(array, array.cost):
                continue
            others = [
                other
                for other in frame.live
                if other.shape == value.shape
                and (other is not value or frame.last_use[value] > frame.step)
                and not _is_cheap(array, _shared_cost(array, self.arrays[other]))
            ]
            if others or op.name in CONTROL or op.uses().count(value) > 1:
                self.materialize([value, *others])

    def materialize(self, values: Sequence[Value]) -> None:
        """Compute values of one shape now, together."""
        values = list(dict.fromkeys(values))
        self.arrays.update(
            zip(values, self.computed([self.arrays[x] for x in values]), strict=True)
        )

    def computed(self, arrays: Sequence[Tensor]) -> list[Tensor]:
        """Copies of arrays of one shape, which depend on no other array."""
        if _arrays.unrolls(arrays[0].size, _arrays.joint_cost(arrays)):
            return [self.registers(x, x.elements()) for x in arrays]
        targets = [self.stored(x) for x in arrays]
        _arrays.store_together(targets, arrays, None)
        return list(targets)

    def reusable(self, array: Tensor, *, strictly: bool = False) -> Tensor:
        """The array in a form in which its elements can be read again and again."""
        free = not array.pending if strictly else _is_cheap(array, array.cost)
        return array if free else self.computed([array])[0]

    def registers(self, like: Tensor | Value, values: list[Scalar]) -> Registers:
        return Registers(self.memory, like.shape, like.dtype, like.varying, values)

    def stored(
        self, like: Tensor | Value, shape: Shape | None = None, varying: bool = False
    ) -> Stored:
        """Room for an array."""
        shape = like.shape if shape is None else shape
        buffer = self.memory.allocate(math.prod(shape), like.dtype, varying or like.varying)
        self._frames[-1].owned.add(buffer)
        return Stored(self.builder, shape, buffer)

    def is_used(self, value: Value) -> bool:
        return value in self._frames[-1].last_use

    def adopt(self, buffer: Buffer) -> None:
        self._frames[-1].owned.add(buffer)

    def lazy(
        self,
        op: Op,
        element: Callable[[Position], Scalar],
        sources: Sequence[Tensor],
        cost: float = 0,
    ) -> Tensor:
        """The output of `op`, given as a function from a position to its element."""
        (shape, dtype), varying = op.types[0], op.outputs[0].varying
        size = op.outputs[0].size
        moves = op.name in (*MOVES, "concatenate", "pad") and size <= _arrays.MOST_IN_REGISTERS
        if (size <= _ALWAYS_IN_REGISTERS and (size <= 1 or cost < 200)) or (
            moves and all(isinstance(x, Registers) for x in sources)
        ):
            values = list(map(element, _arrays.positions(shape)))
            return Registers(self.memory, shape, dtype, varying, values)
        return Lazy(self.builder, shape, dtype, varying, element, sources, cost)

    def mutable(self, source: Tensor, like: Value, *, in_registers: bool) -> Mutable:
        """A copy of `source` that may be changed."""
        if in_registers:
            return Registers(self.memory, source.shape, like.dtype, like.varying, source.elements())
        target = self.stored(like, source.shape)
        target.fill(source)
        return target

    def take_over(self, value: Value, varying: bool, *, captured: bool = False) -> Stored:
        """`value` in memory that the current operation may overwrite: its own, if possible."""
        frame, array = self._frames[-1], self.arrays[value]
        assert frame.op is not None
        if not (
            isinstance(array, Stored)
            and array.buffer in frame.owned
            and array.varying == varying
            and frame.last_use[value] == frame.step
            and frame.op.uses().count(value) == 1
            and captured == (value in frame.op.captures())
        ):
            copy = self.stored(array, varying=varying)
            copy.fill(array)
            return copy
        for other in list(frame.live):
            if other is not value and array.buffer in self.arrays[other].reads:
                self.materialize([other])
        frame.live.pop(value, None)
        # Another output of this operation must not take it over as well.
        frame.last_use[value] = -1
        return array

    def guard(self, target: Mutable) -> Scalar | None:
        """The mask for a write that must leave the idle lanes as they are, if any."""
        if isinstance(target, Stored) and target.buffer.mask is not self.builder.active:
            return self.builder.active if target.varying else None
        return None


def _is_cheap(array: Tensor, cost: float) -> bool:
    return cost <= (1 if array.size <= _FITS_THE_CACHE else 4)


def _shared_cost(a: Tensor, b: Tensor) -> float:
    return sum(a.pending[step] for step in a.pending.keys() & b.pending.keys())
