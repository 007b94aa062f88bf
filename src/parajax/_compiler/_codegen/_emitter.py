"""The loop over a region's operations, which decides where each array lives."""

import collections
import itertools
import math
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import TypeAlias

from .._ir._graph import Op, Region, Shape, Value
from .._ir._operations import CONTROL, ELEMENTWISE, LARGE_SIZE, MOVES, REDUCTIONS
from .._llvm._builder import Builder
from .._llvm._outlining import call_shared
from .._llvm._values import Expr
from . import _tensors, _vectors
from ._index import Position
from ._memory import Buffer, Memory
from ._repeats import signature
from ._tensors import Lazy, Registers, Stored, Tensor

# From an operation and its inputs, in the shapes that it declares, to its outputs.
Rule: TypeAlias = Callable[["Emitter", Op, list[Tensor]], Sequence[Tensor]]
Mutable: TypeAlias = Stored | Registers

_ALWAYS_IN_REGISTERS = 4  # elements
_DEEPEST = 140  # lazy arrays within each other, each of which costs Python three frames
_FITS_THE_CACHE = 512  # elements; a larger array is worth more recomputing


class _Frame:
    """The state of the region that is being written."""

    def __init__(self, last_use: dict[Value, int], borrowed: set[Buffer]) -> None:
        self.last_use, self.step = last_use, 0
        self.op: Op | None = None
        self.borrowed = borrowed  # it may overwrite these, but they outlive it
        self.owned = set(borrowed)  # nothing outside it needs these
        self.maybe_unused: dict[Buffer, None] = {}
        self.live: dict[Value, Tensor] = {}  # what is yet to be used, unless it is in registers
        # For each buffer and each pending step, the live values that need it.
        self.needed_by: dict[object, dict[Value, None]] = collections.defaultdict(dict)

    def remember(self, value: Value, array: Tensor) -> None:
        self.forget(value)
        if (array.pending or array.reads) and self.last_use.get(value, -1) >= self.step:
            self.live[value] = array
            for need in (*array.pending, *array.reads):
                self.needed_by[need][value] = None

    def forget(self, value: Value) -> None:
        if (array := self.live.pop(value, None)) is not None:
            for need in (*array.pending, *array.reads):
                del self.needed_by[need][value]
            self.maybe_unused.update(dict.fromkeys(sorted(array.reads, key=lambda x: x.extents)))

    def adopt(self, buffer: Buffer) -> None:
        self.owned.add(buffer)
        self.maybe_unused[buffer] = None


class Emitter:
    def __init__(
        self, memory: Memory, rules: Mapping[str, Rule], repeated: Container[Op] = ()
    ) -> None:
        self._repeated = repeated
        self.builder, self.memory, self._rules = memory.builder, memory, rules
        self.arrays: dict[Value, Tensor] = {}
        self.destinations: dict[Value, Stored] = {}  # where the results of a region belong
        self._frames = [_Frame({}, set())]

    def run(
        self,
        region: Region,
        arguments: Sequence[Tensor],
        lent: Mapping[Value, Tensor] | None = None,
    ) -> list[Tensor]:
        """Write a region. It may overwrite the arrays that are `lent` to it."""
        last_use = {x: step for step, op in enumerate(region.ops) for x in op.uses}
        last_use.update(dict.fromkeys(region.results, len(region.ops)))
        lent = lent or {}
        frame = _Frame(last_use, {x.buffer for x in lent.values() if isinstance(x, Stored)})
        self._frames.append(frame)
        try:
            for value, array in [*zip(region.params, arguments, strict=True), *lent.items()]:
                self._define(value, array)
            for frame.step, frame.op in enumerate(region.ops):
                self._step(frame.op, frame)
        finally:
            self._frames.pop()
        for buffer in sorted(frame.owned - frame.borrowed, key=lambda x: x.extents):
            self.adopt(buffer)
        return [self.arrays[x] for x in region.results]

    def run_into(
        self, region: Region, arguments: Sequence[Tensor], outputs: Sequence[Stored]
    ) -> None:
        """Write a function's region, whose results end up in `outputs`."""
        self.destinations.update(zip(region.results, outputs, strict=True))
        results = self.run(region, arguments)
        for group in _tensors.sharing_work(results):
            if left := [
                i
                for i in group
                if not (isinstance(results[i], Stored) and results[i].reads == outputs[i].reads)
            ]:
                _tensors.store_together(
                    [outputs[i] for i in left], [results[i] for i in left], None
                )

    def call(
        self,
        key: tuple[str, *tuple[Hashable, ...]],
        write: Callable[..., None],
        arrays: Sequence[Stored],
        *scalars: Expr,
    ) -> None:
        """Do `write(emitter, arrays, *scalars)` in a function that calls with one `key` share.

        The key begins with a name. Whoever has had an array changed must `touch` its buffer.
        """
        builder, memory, (pool, scratch) = self.builder, self.memory, self.memory.place()

        def body(own: Builder, table: Expr, scratch: Expr, *operands: Expr) -> None:
            given = [
                Stored(own, x.shape, Buffer(own, pointer, x.size, x.dtype, x.varying))
                for x, pointer in zip(arrays, operands, strict=False)
            ]
            emitter = Emitter(memory.of_function(own, table, scratch), self._rules)
            write(emitter, given, *operands[len(arrays) :])

        whole = *key, pool, *((x.shape, x.dtype, x.varying) for x in arrays)
        name = builder.outlined.setdefault(whole, f"{key[0]}.{len(builder.outlined)}")
        pointers = (x.buffer.pointer for x in arrays)
        call_shared(builder, name, body, [memory.table_pointer, scratch, *pointers, *scalars])

    def _repeat(self, op: Op, inputs: list[Tensor]) -> list[Stored]:
        """The rule for an operation that shares its code with all that have its signature."""

        def write(emitter: Emitter, arrays: list[Stored]) -> None:
            values = [Value(*x.type) for x in (*op.inputs, *op.outputs)]
            for value, old in zip(values, (*op.inputs, *op.outputs), strict=True):
                value.varying = old.varying
            params, results = values[: len(inputs)], values[len(inputs) :]
            region = Region(params, [op.but(inputs=params, outputs=results)], results)
            emitter.run_into(region, arrays[: len(inputs)], arrays[len(inputs) :])

        arrays, outputs = self.in_memory(inputs, op.inputs), list(map(self.destination, op.outputs))
        self.call(signature(op), write, [*arrays, *outputs])
        for output in outputs:
            output.buffer.touch()
        return outputs

    def in_memory(self, arrays: Sequence[Tensor], values: Sequence[Value]) -> list[Stored]:
        """The arrays of some values, each of which is copied unless it lies in memory as it is."""
        arrays = [
            Stored(self.builder, y.shape, self.memory.constant([z.const for z in x.values]))
            if isinstance(x, Registers) and x.size and all(z.const is not None for z in x.values)
            else x.reshape(y.shape)
            for x, y in zip(arrays, values, strict=True)
        ]
        found = [
            x if isinstance(x, Stored) and x.varying == y.varying else self.stored(y)
            for x, y in zip(arrays, values, strict=True)
        ]
        for group in _tensors.sharing_work(arrays):
            if left := [i for i in group if found[i] is not arrays[i]]:
                _tensors.store_together([found[i] for i in left], [arrays[i] for i in left], None)
        return found

    def apply(self, region: Region, *scalars: Expr) -> list[Expr]:
        """Write a region of scalars, such as a reduction's."""
        arguments = [Registers(self.memory, (), x.dtype, True, [x]) for x in scalars]
        return [x.at(()) for x in self.run(region, arguments)]

    def _define(self, value: Value, array: Tensor) -> None:
        self.arrays[value] = array.reshape(value.shape)
        self._frames[-1].remember(value, self.arrays[value])

    def _step(self, op: Op, frame: _Frame) -> None:
        passing: dict[Value, Tensor] = {}  # what the operation's own loop is to store
        for value in op.uses if frame.live else ():
            if (
                value in frame.live
                and value not in passing
                and (due := self._due(value, op, frame))
            ):
                if (
                    _is_one_pass(op)
                    and self.builder.one_row
                    and value.size >= LARGE_SIZE
                    and self.arrays[value].depth <= _DEEPEST
                ):
                    passing.update((x, self.arrays[x]) for x in due)
                else:
                    self.materialize(due)
        targets = {x: self.destination(x) for x in passing}
        first = next((x for x in op.inputs if x in passing), None)
        given = (
            {first: _tensors.storing(passing[first], passing.values(), targets.values())}
            if first
            else {}
        )
        inputs = [
            given.get(x, self.arrays[x]).reshape(shape)
            for x, shape in zip(op.inputs, op.shapes, strict=True)
        ]
        # A stage of a transform would rather compute its inputs in its own loop.
        is_fused = op.name == "butterflies" and any(
            x.pending and not x.is_piecewise for x in inputs
        )
        rule = Emitter._repeat if op in self._repeated and not is_fused else self._rules[op.name]
        outputs = zip(op.outputs, rule(self, op, inputs), strict=True)
        for value, array in (*targets.items(), *outputs):
            self._define(value, array)
        for value in op.uses:
            if frame.last_use[value] == frame.step:
                frame.forget(value)
        for buffer in frame.maybe_unused:
            if (
                buffer in frame.owned
                and buffer not in frame.borrowed
                and not frame.needed_by[buffer]
            ):
                frame.owned.remove(buffer)
                self.memory.release(buffer)
        frame.maybe_unused.clear()

    def _due(self, value: Value, op: Op, frame: _Frame) -> list[Value]:
        """What to store now, if a lazy input is too deep or something else would repeat its work.

        Elementwise operations share work within one loop. Any other has a loop of its own.
        """
        array = self.arrays[value]
        deep = array.depth > _DEEPEST
        if not deep and (op.name in ELEMENTWISE or _is_cheap(array, array.cost)):
            return []
        # A reduction reads all of its arrays at one position.
        together = op.inputs if op.name in REDUCTIONS else [value]
        sharing = dict.fromkeys(x for step in array.pending for x in frame.needed_by[step])
        others = [
            other
            for other in sharing
            if other.shape == value.shape
            and (other not in together or frame.last_use[other] > frame.step)
            and not _is_cheap(array, _shared_cost(array, self.arrays[other]))
        ]
        is_read_again = op.uses.count(value) > 1 and op.name not in REDUCTIONS
        if others or deep or op.name in (*CONTROL, "map") or is_read_again:
            return [value, *others]
        return []

    def materialize(self, values: Sequence[Value]) -> None:
        """Compute values of one shape now, together."""
        values = list(dict.fromkeys(values))
        arrays, places = [self.arrays[x] for x in values], list(map(self.destinations.get, values))
        for value, array in zip(values, self.computed(arrays, places=places), strict=True):
            self._define(value, array)

    def computed(
        self,
        arrays: Sequence[Tensor],
        *,
        any_order: bool = True,
        places: Sequence[Stored | None] = (),
    ) -> list[Tensor]:
        """Copies of arrays of one shape, which depend on no other array. Some may have `places`."""
        shape, cost = arrays[0].shape, _tensors.joint_cost(arrays)
        if _tensors.fits_registers(self.builder, arrays[0].size, cost):
            return [self.registers(x, x.elements()) for x in arrays]
        if any_order and len(shape) > 1 and not any(x.varying for x in arrays):
            # The copies may lie in memory in the order in which their sources do.
            details = (
                self.builder,
                shape,
                _tensors.widest(arrays),
                cost,
                _tensors.joint_strides(arrays),
            )
            free, fixed = (
                _vectors.vectorization(*details, x) for x in ([], [_vectors.row_major(shape)])
            )
            if (
                free
                and free.axes.stop < len(shape)
                and not (fixed and fixed.cost < 1.5 * free.cost)
            ):
                order = sorted(range(len(shape)), key=lambda axis: axis in free.axes)
                copies = self.computed(
                    [_tensors.transposed(x, order) for x in arrays], any_order=False
                )
                back = sorted(range(len(order)), key=order.__getitem__)
                return [_tensors.transposed(x, back) for x in copies]
        targets = [place or self.stored(x) for x, place in itertools.zip_longest(arrays, places)]
        _tensors.store_together(targets, arrays, None)
        return list(targets)

    def reusable(self, array: Tensor, *, strictly: bool = False) -> Tensor:
        """The array in a form in which its elements can be read again and again."""
        free = not array.pending if strictly else _is_cheap(array, array.cost)
        return array if free else self.computed([array])[0]

    def registers(self, like: Tensor | Value, values: list[Expr]) -> Registers:
        return Registers(self.memory, like.shape, like.dtype, like.varying, values)

    def stored(
        self, like: Tensor | Value, shape: Shape | None = None, varying: bool = False
    ) -> Stored:
        """Room for an array."""
        shape = like.shape if shape is None else shape
        buffer = self.memory.allocate(math.prod(shape), like.dtype, varying or like.varying)
        self.adopt(buffer)
        return Stored(self.builder, shape, buffer)

    def destination(self, value: Value) -> Stored:
        """Room for an operation's output, which for a region's result may be where that belongs."""
        return self.destinations.get(value) or self.stored(value)

    def is_used(self, value: Value) -> bool:
        return value in self._frames[-1].last_use

    def adopt(self, buffer: Buffer) -> None:
        self._frames[-1].adopt(buffer)

    def lazy(
        self,
        op: Op,
        element: Callable[[Position], Expr],
        sources: Sequence[Tensor],
        cost: float = 0,
        strides: frozenset[_vectors.Strides] | None = None,
    ) -> Tensor:
        """The output of `op`, given as a function from a position to its element."""
        (shape, dtype), varying = op.types[0], op.outputs[0].varying
        size = op.outputs[0].size
        moves = op.name in (*MOVES, "concatenate", "pad") and size <= _tensors.MOST_IN_REGISTERS
        most = min(_ALWAYS_IN_REGISTERS, _tensors.most_scalars(self.builder))
        if (size <= most and (size <= 1 or cost < 200)) or (
            moves and all(isinstance(x, Registers) for x in sources)
        ):
            values = list(map(element, _tensors.positions(shape)))
            return Registers(self.memory, shape, dtype, varying, values)
        result = Lazy(self.builder, shape, dtype, varying, element, sources, cost)
        result.strides = result.strides if strides is None else strides
        if op.name in MOVES and sources[0].view is not None:
            result.view = sources[0].view, op
        return result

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
            and frame.op.uses.count(value) == 1
            and captured == (value in frame.op.captures)
        ):
            copy = self.stored(array, varying=varying)
            copy.fill(array)
            return copy
        for other in list(frame.needed_by[array.buffer]):
            if other is not value:
                self.materialize([other])
        frame.forget(value)
        # Another output of this operation must not take it over as well.
        frame.last_use[value] = -1
        return array

    def guard(self, target: Mutable) -> Expr | None:
        """The mask for a write that must leave the idle lanes as they are, if any."""
        if isinstance(target, Stored) and target.buffer.mask is not self.builder.active:
            return self.builder.active if target.varying else None
        return None


def _is_one_pass(op: Op) -> bool:
    """Whether its rule reads each element of its arrays now, and not when its result is used."""
    return op.name in REDUCTIONS and op.outputs[0].size == 1


def _is_cheap(array: Tensor, cost: float) -> bool:
    return cost <= (1 if array.size <= _FITS_THE_CACHE else 4)


def _shared_cost(a: Tensor, b: Tensor) -> float:
    return sum(a.pending[step] for step in a.pending.keys() & b.pending.keys())
