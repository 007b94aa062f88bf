"""Outputs that are summed over the rows, in more precision than they have."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from .._codegen import _folds, _index, _tensors, _vectors
from .._codegen._emitter import Emitter
from .._codegen._folds import State
from .._codegen._index import Index, Position
from .._codegen._memory import ALIGNMENT, advance
from .._codegen._repeats import signature
from .._codegen._tensors import Lazy, Stored, Tensor, array_at
from .._ir._graph import F64, DType, Op, Region, Shape, Value
from .._llvm._builder import Builder, Variable
from .._llvm._values import Expr
from .._math import _functions
from ._products import Factor, factors_of, uniform_product
from ._scatter import Scatter

_LEAST_PRODUCT = 64  # elements
_GROUPS_AT_A_TIME = 32  # of rows, whose products are added in their own precision


def _zeros(like: Tensor) -> Lazy:
    return _tensors.filled(like, like.builder.constant(0, like.dtype))


def _plus(total: State, value: Expr) -> State:
    """A total of doubles has a second part, which takes what the first has rounded away."""
    (old, *lost), new = total, total[0] + value
    if not lost:
        return [new]
    from_value = new - old
    rest = _functions.is_finite(new).select((old - (new - from_value)) + (value - from_value), 0)
    return [new, lost[0] + rest]


def _accumulate(total: Sequence[Stored], terms: Sequence[Tensor], mask: Expr | None = None) -> None:
    """Add arrays of one shape to a total of their size."""

    def step(at: Position) -> None:
        flat = _index.flatten(at, terms[0].shape)
        values = (x.at(at) if mask is None else mask.select(x.at(at), 0) for x in terms)
        state = [x.buffer.load(flat, settled=False) for x in total]
        for value in values:
            state = _plus(state, value.to(state[0].dtype))
        for part, new in zip(total, state, strict=True):
            part.buffer.store(flat, new)

    _tensors.for_each(terms, [x.reshape(terms[0].shape) for x in total], step)


class Accumulators:
    """The layout of a map's sums, of which each block of rows has a copy, and the map one more.

    Floats are added as doubles, and doubles with a second array for what the first has lost. Sums
    of one dtype lie end to end, so that one loop serves them all.
    """

    def __init__(self, builder: Builder, outputs: Mapping[int, Stored]) -> None:
        self._builder, self._outputs = builder, outputs
        self._sizes: dict[DType, int] = collections.defaultdict(int)
        self._starts: dict[int, int] = {}
        for place, output in outputs.items():
            self._starts[place] = self._sizes[output.dtype]
            self._sizes[output.dtype] += output.size
        self.bytes, self._offsets = 0, collections.defaultdict[DType, list[int]](list)
        for dtype, size in self._sizes.items():
            for _ in range(1 + (dtype == F64)):
                self._offsets[dtype].append(self.bytes)
                self.bytes += -(-size * _wide(dtype).itemsize // ALIGNMENT) * ALIGNMENT

    def allocate(self, emitter: Emitter) -> Expr:
        return emitter.stored(Value((self.bytes // F64.itemsize,), F64)).buffer.pointer

    def _arrays(self, pointer: Expr, dtype: DType, start: int, size: int) -> list[Stored]:
        like = Value((size,), _wide(dtype))
        offsets = (x + start * like.dtype.itemsize for x in self._offsets[dtype])
        builder = self._builder
        arrays = [array_at(builder, like, advance(builder, pointer, x, 1)) for x in offsets]
        for array in arrays:
            array.buffer.touch()
        return arrays

    def _all(self, pointer: Expr) -> list[list[Stored]]:
        return [self._arrays(pointer, dtype, 0, size) for dtype, size in self._sizes.items()]

    def of_outputs(self, pointer: Expr) -> dict[int, list[Stored]]:
        return {
            place: self._arrays(pointer, output.dtype, self._starts[place], output.size)
            for place, output in self._outputs.items()
        }

    def clear(self, pointer: Expr) -> None:
        for arrays in self._all(pointer):
            _tensors.store_together(arrays, list(map(_zeros, arrays)), None)

    def add(self, total: Expr, partial: Expr) -> None:
        for arrays, terms in zip(self._all(total), self._all(partial), strict=True):
            _accumulate(arrays, terms)

    def round(self, total: Expr) -> None:
        """Write the outputs."""
        for place, arrays in self.of_outputs(total).items():
            output = self._outputs[place]
            output.fill(_rounded(arrays, output.dtype).reshape(output.shape))


def _wide(dtype: DType) -> DType:
    return F64 if dtype.kind == "f" else dtype


def _rounded(total: Sequence[Stored], dtype: DType) -> Lazy:
    def element(at: Position) -> Expr:
        high, *low = (x.at(at) for x in total)
        return sum(low, high).to(dtype)

    return Lazy(total[0].builder, total[0].shape, dtype, False, element, total, 1)


class Reduction:
    """The sum of one output over a block's rows, which are added to `total` one by one."""

    def __init__(self, total: list[Stored]) -> None:
        self._total, self._builder = total, total[0].builder

    def add(self, arrays: Sequence[Tensor], mask: Expr) -> None:
        _accumulate(self._total, arrays, mask)

    def finish(self) -> None:
        """Add what has been kept elsewhere so far."""


def scattered(value: Value, uses: dict[Value, int]) -> Op | None:
    """The scatter that adds a row's few terms to zeros, if `value` is that and nothing more."""
    op = value.made_by("scatter")
    return op if op is not None and uses[value] == 1 and "is_summed" in op.attributes else None


class ScatterReduction(Reduction):
    """Each row's terms go straight to their places in the total."""

    def __init__(self, emitter: Emitter, total: list[Stored], op: Op) -> None:
        super().__init__(total)
        self._emitter, self._op = emitter, op

    def add(self, arrays: Sequence[Tensor], mask: Expr) -> None:
        emitter, builder, total = self._emitter, self._builder, self._total[0]
        arrays = [x.reshape(shape) for x, shape in zip(arrays, self._op.shapes[1:], strict=True)]

        def add(indices: Tensor, terms: Tensor) -> None:
            wide = Lazy(
                builder,
                terms.shape,
                total.dtype,
                False,
                lambda at: terms.at(at).to(total.dtype),
                [terms],
                1,
            )
            Scatter(emitter, self._op, indices, [wide]).apply(
                [Stored(builder, self._op.shape, total.buffer)]
            )

        if builder.one_row:
            add(*arrays)
            return
        copies = [emitter.stored(x, varying=True) for x in arrays]
        for copy, array in zip(copies, arrays, strict=True):
            copy.fill(array)
        active = builder.bits(mask)

        def add_lane(lane: Index) -> None:
            with builder.when((active >> _index.scalar(builder, lane) & 1).ne(0)):
                add(*(_tensors.in_lane(x, lane) for x in copies))

        _index.repeat(builder, 0, builder.lanes.total, add_lane)


class LaneReduction(Reduction):
    """Each lane has a sum of its own, and those are added at the block's end."""

    def __init__(self, emitter: Emitter, total: list[Stored]) -> None:
        super().__init__(total)
        self._lanes = [emitter.stored(x, varying=True) for x in total]
        for part in self._lanes:
            part.fill(_zeros(part))

    def add(self, arrays: Sequence[Tensor], mask: Expr) -> None:
        _accumulate(self._lanes, arrays, mask)

    def finish(self) -> None:
        builder, first, width = self._builder, self._total[0], self._builder.lanes.total
        parts, shape = [part.buffer.by_lane() for part in self._lanes], (first.size,)

        def store(at: Position) -> None:
            def step(lane: Index, total: State) -> State:
                own = (x.load(at[0] * width + lane, settled=False) for x in parts)
                return functools.reduce(_plus, own, total)

            start = [builder.constant(0, first.dtype)] * len(parts)
            state = _folds.carry(builder, 0, width, start, step, _index.is_varying(at[0]))
            for part, value in zip(self._total, state, strict=True):
                part.buffer.store(at[0], value)

        writes = [(1,)] * len(parts)
        vectorized = _vectors.vectorization(builder, shape, first.dtype, 8, [(width,)], writes)
        if vectorized is None:
            _index.for_each(builder, shape, store)
        else:
            _vectors.for_each(builder, shape, vectorized, store, 8, partition=False)


class Factored(NamedTuple):
    """A product of two of a row's arrays, such as the gradient of a shared matrix."""

    ops: list[Op]  # the product, and the transposition after it, which nothing else needs
    strides: Shape  # in the result, of each axis of the product


def uses_in(body: Region) -> dict[Value, int]:
    """How often each value that a region makes is used."""
    made = {x for op in body.ops for x in op.outputs}
    used = [*body.results, *(x for op in body.ops for x in op.uses)]
    return collections.Counter(x for x in used if x in made)


def is_added_by_lane(body: Region) -> Callable[[Value], bool]:
    uses = uses_in(body)
    return lambda value: factored(value, uses) is None and scattered(value, uses) is None


def factored(value: Value, uses: dict[Value, int]) -> Factored | None:
    ops = []
    if (move := value.made_by("transpose")) is not None and uses[value] == 1:
        ops, value = [move], move.inputs[0]
    dot = value.made_by("dot_general")
    if dot is None or uses[value] != 1 or value.size < _LEAST_PRODUCT or value.dtype.kind != "f":
        return None
    if not all(x.varying and x.size < value.size for x in dot.inputs):
        return None
    if move is None or not ops:
        return Factored([dot], _vectors.row_major(dot.shape))
    steps = _vectors.row_major(move.shape)
    long = (steps[move["permutation"].index(i)] for i, n in enumerate(move.shapes[0]) if n > 1)
    return Factored([dot, move], tuple(next(long) if n > 1 else 0 for n in dot.shape))


class ProductReduction(Reduction):
    """The sum over the lanes is one more axis of a matrix product.

    Adding in more precision would cost as much as the product, so it is done only now and then.
    """

    def __init__(
        self, emitter: Emitter, value: Value, total: list[Stored], found: Factored
    ) -> None:
        super().__init__(total)
        self._emitter, self._op, self._strides = emitter, found.ops[0], found.strides
        self._recent = emitter.stored(Value(value.shape, value.dtype))
        self._recent.fill(_zeros(self._recent))
        self._groups = Variable.of(self._builder, _index.scalar(self._builder, 0))

    def _pass_on(self) -> None:
        def write(_: Emitter, arrays: list[Stored]) -> None:
            _accumulate(arrays[1:], arrays[:1])
            arrays[0].fill(_zeros(arrays[0]))

        self._emitter.call(("pass_on",), write, arrays := [self._recent, *self._total])
        for array in arrays:
            array.buffer.touch()

    def finish(self) -> None:
        self._pass_on()

    def add(self, arrays: Sequence[Tensor], mask: Expr) -> None:
        emitter, op = self._emitter, self._op
        given = [*emitter.in_memory(arrays, op.inputs), self._recent]
        emitter.call((*signature(op), self._strides), self._write, given, self._builder.bits(mask))
        self._recent.buffer.touch()
        self._groups.set(groups := self._groups.get() + 1)
        with self._builder.when((groups % _GROUPS_AT_A_TIME).eq(0), chance=1 / _GROUPS_AT_A_TIME):
            self._pass_on()

    def _write(self, emitter: Emitter, arrays: list[Stored], active: Expr) -> None:
        """Add the product of the first two arrays to the third, for the lanes that are `active`."""
        op, lanes, mask = self._op, emitter.builder.lanes.total, emitter.builder.mask(active)
        factors, inner = factors_of(op, list(map(Stored.reshape, arrays, op.shapes)))
        recent = arrays[-1].buffer

        def with_lanes(x: Tensor, places: Sequence[int]) -> Factor:
            copy = emitter.stored(x, varying=True)
            copy.fill(
                Lazy(x.builder, x.shape, x.dtype, True, lambda at: mask.select(x.at(at), 0), [x], 1)
            )
            buffer = copy.buffer.by_lane()
            buffer.touch()
            return Factor(
                Stored(x.builder, (*x.shape, lanes), buffer), [*places, len(op.shape) + len(inner)]
            )

        def put(at: Position, value: Expr) -> None:
            flat = sum((i * n for i, n in zip(at, self._strides, strict=True)), 0)
            recent.store(flat, recent.load(flat, settled=False) + value)

        dense = min((i for i, n in enumerate(op.shape) if n > 1), key=self._strides.__getitem__)
        both = [with_lanes(*x) for x in factors]
        uniform_product(
            emitter, both, op.shape, (*inner, lanes), op.outputs[0].dtype, lambda _: put, dense
        )
