"""Matrix products: where the lanes lie, and which factor is packed."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .._codegen import _packing, _tensors, _tiles, _vectors
from .._codegen._emitter import Emitter
from .._codegen._index import Position
from .._codegen._tensors import Lazy, Registers, Stored, Tensor
from .._codegen._tiles import Product, Put, Tiling
from .._codegen._vectors import Strides
from .._ir._graph import DType, Op, Shape, Value
from .._ir._terms import with_axis
from .._llvm._spreading import Blocks
from .._llvm._values import Expr
from ._elementwise import convert, multiply

_FIRST_CACHE_BYTES = 32 << 10
_MERGING_LANES = 6  # instructions


class Factor(NamedTuple):
    array: Tensor
    # For each of its axes, which that is among the result's and then the summed ones; or -1.
    places: Sequence[int]

    def strides(self, count: int) -> frozenset[Strides]:
        axes = [(self.places.index(i), 1) if i in self.places else None for i in range(count)]
        return _tensors.moved(self.array.strides, axes)

    def is_dense(self, place: int) -> bool:
        return all(abs(x[self.places.index(place)]) <= 1 for x in self.array.strides)

    def is_large(self) -> bool:
        return self.array.size * self.array.dtype.itemsize > _FIRST_CACHE_BYTES

    def packing_cost(self, place: int) -> float:
        free = place not in self.places or self.is_dense(place) or _packing.is_invariant(self.array)
        return 0 if free else 1.5 * self.array.size

    def packed(self, emitter: Emitter, place: int, panel: int | None = None) -> "Factor":
        axis = self.places.index(place)
        return self._replace(array=_packing.packed(emitter.memory, self.array, axis, panel))

    def own_axis(self, other: "Factor", shape: Shape) -> int | None:
        """Its last axis in the result that the other factor does not have."""
        own = (
            i
            for i, size in enumerate(shape)
            if size > 1 and i in self.places and i not in other.places
        )
        return max(own, default=None)


def factors_of(op: Op, inputs: Sequence[Tensor]) -> tuple[list[Factor], Shape]:
    """The two factors of a `dot_general`, and the sizes of the axes that it sums over."""
    batch = [op[f"{side}_batching_dimensions"] for side in ("lhs", "rhs")]
    summed = [op[f"{side}_contracting_dimensions"] for side in ("lhs", "rhs")]
    long = [i for i, axis in enumerate(summed[0]) if op.shapes[0][axis] != 1]
    factors, start = [], len(batch[0])
    for x, own_batch, own_summed in zip(inputs, batch, summed, strict=True):
        free = [axis for axis in range(len(x.shape)) if axis not in (*own_batch, *own_summed)]
        place = {axis: i for i, axis in [*enumerate(own_batch), *enumerate(free, start)]}
        place.update((own_summed[i], len(op.shape) + k) for k, i in enumerate(long))
        factors.append(Factor(x, [place.get(axis, -1) for axis in range(len(x.shape))]))
        start += len(free)
    return factors, tuple(op.shapes[0][summed[0][i]] for i in long)


def _product(factors: Sequence[Factor], shape: Shape, inner: Shape, dtype: DType) -> Product:
    def pair(position: Position, offset: Position) -> tuple[Expr, Expr]:
        indices = (*position, *offset, 0)
        x, y = (convert(x.at(tuple(indices[i] for i in places)), dtype) for x, places in factors)
        return x, y

    of_vectors = all(x.own_axis(y, shape) is None for x, y in (factors, factors[::-1]))
    return Product(factors[0].array.builder, shape, inner, dtype, pair, of_vectors)


def dot_general(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    output, rank = op.outputs[0], len(op.shape)
    inner = factors_of(op, inputs)[1]
    uses = output.size * math.prod(inner)
    inputs = [emitter.reusable(x, strictly=bool(inner)) if uses > x.size else x for x in inputs]
    factors = factors_of(op, inputs)[0]
    product = _product(factors, op.shape, inner, output.dtype)
    strides = frozenset().union(*(x.strides(rank) for x in factors))
    if not inner:
        return [emitter.lazy(op, lambda at: multiply(*product.factors(at, ())), inputs, 1, strides)]
    if is_short(product, inputs):
        return [lazy_sums(emitter, op, product, inputs, strides)]
    if not output.varying:
        result = UniformResult(emitter, op)
        results = output.size / (4 if product.of_vectors or 1 in _own_sizes(factors, op) else 64)
        if (blocks := Blocks.of(emitter.builder, inner, product.work, results)) is not None:
            factors, inner = _of_blocks(emitter, product, factors, blocks), (blocks.total,)
        uniform_product(emitter, factors, op.shape, inner, output.dtype, result.put_along)
        return [result.finish()]
    axes = [x.own_axis(y, op.shape) for x, y in (factors, factors[::-1])]
    if axes == [None, None]:
        return [lazy_sums(emitter, op, product, inputs, strides)]
    sides, stored = _sides(emitter, factors, axes), emitter.stored(output, op.shape)
    factors = [
        x.packed(emitter, axis, sides[axis])
        if axis in sides and not x.array.varying and x.is_large() and _packing.is_invariant(x.array)
        else x
        for x, axis in zip(factors, axes, strict=True)
    ]
    _tiles.across_rows(_product(factors, op.shape, inner, output.dtype), sides, True, stored.set)
    return [stored]


def _own_sizes(factors: Sequence[Factor], op: Op) -> list[int]:
    """For each factor, the elements along the axes of the result that only it has."""
    return [
        math.prod(n for i, n in enumerate(op.shape) if i in x.places and i not in y.places)
        for x, y in (factors, factors[::-1])
    ]


def _of_blocks(
    emitter: Emitter, product: Product, factors: Sequence[Factor], blocks: Blocks
) -> list[Factor]:
    """Compute a long sum block by block. Gives the factors whose product adds those up."""
    rank, shape = len(product.shape), (blocks.total, *product.shape)
    partials = emitter.stored(Value(shape, product.dtype), shape)

    def compute(first: int, count: int, length: int) -> None:
        views = []
        for x, places in factors:
            axis = places.index(rank + blocks.axis)
            view = _tensors.in_blocks(x, axis, first * blocks.length, count, length)
            views.append(Factor(view, [0, *(i + (i >= 0) for i in places)]))

        def put(at: Position, value: Expr) -> None:
            partials.set((at[0] + first, *at[1:]), value)

        inner = with_axis(product.inner, blocks.axis, length)
        own = (count, *product.shape)
        uniform_product(emitter, views, own, inner, product.dtype, lambda _: put)

    for run in blocks.runs:
        compute(*run)
    ones = Stored(
        emitter.builder, shape[:1], emitter.memory.constant(np.ones(shape[0], product.dtype))
    )
    return [Factor(partials, [rank, *range(rank)]), Factor(ones, [rank])]


def is_short(product: Product, inputs: Sequence[Tensor]) -> bool:
    """Whether each sum is best written out where it is used."""
    builder, length, size = product.builder, math.prod(product.inner), math.prod(product.shape)
    if length <= 3:
        return True
    in_registers = not builder.one_row or all(isinstance(x, Registers) for x in inputs)
    return in_registers and _tensors.unrolls(size, length * (1 + _tensors.joint_cost(inputs)))


def lazy_sums(
    emitter: Emitter,
    op: Op,
    product: Product,
    inputs: Sequence[Tensor],
    strides: frozenset[Strides],
) -> Tensor:
    cost, length = 1 + _tensors.joint_cost(inputs), math.prod(product.inner)
    total = cost * min(length, _tensors.MOST_IN_REGISTERS)

    def element(position: Position) -> Expr:
        return product.sums([position], op.outputs[0].varying, cost)[0]

    result = emitter.lazy(op, element, inputs, total, strides)
    if isinstance(result, Lazy) and length > 1:  # its inputs' steps are within its own
        result.pending, result.looped = {element: total}, cost * length - total
    return result


def _sides(
    emitter: Emitter, factors: Sequence[Factor], axes: Sequence[int | None]
) -> dict[int, int]:
    """The tile for one row in each lane. A shared factor needs no more than one register."""
    builder, own = emitter.builder, [axis for axis in axes if axis is not None]
    for x, axis in zip(factors, axes, strict=True):
        if axis is not None and not x.array.varying and (len(own) == 1 or x.is_large()):
            return {axis: _tiles.tile_side(builder, builder.lanes.interleave)}
    room = max(builder.processor.registers // (2 * builder.lanes.interleave), 4)
    return dict.fromkeys(own, room) if len(own) == 1 else {own[0]: room // 4, own[1]: 4}


class UniformResult:
    """A result that lies in memory in the order in which it is computed."""

    def __init__(self, emitter: Emitter, op: Op) -> None:
        self._emitter, self._op = emitter, op
        self._values: dict[Position, Expr] = {}
        self._array: Tensor | None = None

    def put_along(self, axis: int | None) -> Put:
        emitter, shape = self._emitter, self._op.shape
        if self._op.outputs[0].size == 1:
            return self._values.__setitem__
        order = sorted(range(len(shape)), key=lambda i: i == axis)
        if axis is None or math.prod(shape[axis + 1 :]) == 1:
            order.sort()
        stored = emitter.stored(self._op.outputs[0], tuple(shape[i] for i in order))
        back = sorted(range(len(order)), key=order.__getitem__)
        self._array = stored if order == sorted(order) else _tensors.transposed(stored, back)
        return lambda at, value: stored.set(tuple(at[i] for i in order), value)

    def finish(self) -> Tensor:
        return self._array or self._emitter.registers(self._op.outputs[0], [*self._values.values()])


def uniform_product(
    emitter: Emitter,
    factors: Sequence[Factor],
    shape: Shape,
    inner: Shape,
    dtype: DType,
    put_along: Callable[[int | None], Put],
    dense: int | None = None,
) -> None:
    """Lay the lanes where that is cheapest. `put_along` learns on which axis of the result.

    If the result must lie in memory along one axis, `dense` names it.
    """
    width, size, length = _vectors.width(emitter.builder, dtype), math.prod(shape), math.prod(inner)
    last, work = len(shape) + len(inner) - 1, 1 + _tensors.joint_cost(x.array for x in factors)

    def cost(place: int) -> float:
        packing = sum(x.packing_cost(place) for x in factors)
        along = (*shape, *inner)[place]
        registers = size * length / along * -(-along // width) * work
        if place == last:
            return packing + registers + size * _MERGING_LANES
        shared = any(
            place in x.places and y.own_axis(x, shape) is not None
            for x, y in (factors, factors[::-1])
        )
        return (
            packing
            + registers * (0.6 if shared else 1)
            + size * (math.prod(shape[place + 1 :]) > 1)
        )

    long = [i for i in reversed(range(len(shape))) if shape[i] > 1 and dense in (None, i)]
    place = min([*long, last], key=cost)
    if place == last:
        factors = [
            x if x.is_dense(last) or x.array.size < 2 * width else x.packed(emitter, last)
            for x in factors
        ]
        side = 1 if size == 1 else 4
        strips = _vectors.strips(inner[-1:], width, 4 if size == 1 else 2, 3)
        vectorized = _vectors.Vectorization(range(len(inner) - 1, len(inner)), strips, 0)
        _tiles.along_sum(_product(factors, shape, inner, dtype), vectorized, side, put_along(None))
        return
    first, other = factors if place in factors[0].places else factors[::-1]
    second = None if place in other.places else other.own_axis(first, shape)
    tiling = Tiling.of(_product(factors, shape, inner, dtype), place, second)
    panel = tiling.strips[0].length
    reused = second is not None and shape[second] > 2 * tiling.rows

    def prepared(x: Factor) -> Factor:
        in_panels = (
            x.is_large() and panel < shape[place] and (reused or _packing.is_invariant(x.array))
        )
        if place in x.places:
            return x.packed(emitter, place, panel) if in_panels or not x.is_dense(place) else x
        scattered = second is not None and x.is_large() and not x.is_dense(last)
        return (
            x.packed(emitter, second or 0, tiling.rows)
            if scattered and shape[place] > 2 * panel
            else x
        )

    product = _product(list(map(prepared, factors)), shape, inner, dtype)
    _tiles.along_result(product, tiling, put_along(place))
