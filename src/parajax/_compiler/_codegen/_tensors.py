"""The three forms of an array: in registers, in memory, or lazy.

Each answers `at(position)`. A rule only says what an element of its result is, and the same rule
then gives straight code for a small array and a fused loop for a large one.
"""

import abc
import collections
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

from ..._jaxprs._guesses import cache_level
from .._ir._graph import Data, DType, Shape, Value, squeezed
from .._ir._operations import LARGE_SIZE
from .._llvm._builder import Builder
from .._llvm._outlining import outlined
from .._llvm._values import Expr
from . import _index, _vectors
from ._index import Index, Position
from ._memory import Buffer, Memory
from ._repeats import LEAST_SIZE
from ._vectors import Strides

MOST_IN_REGISTERS = 64  # elements

_MOST_SCALARS = 4
_MOST_UNROLLED = 400  # instructions
_MOST_SELECTS = 16  # to pick an element from registers; beyond that, it is loaded
# Loops are partitioned at the ends of a concatenation's pieces only if their body is this short.
_MOST_PARTITIONED = 80
# A loop over so many flags or short integers has more of them in a register than it would floats.
_LEAST_NARROW, _MOST_NARROW_LANES = 1024, 32
# The instructions that take as long as it does to read or write a byte that lies so far away.
_BYTE_COSTS: dict[str | None, float] = {"third cache": 3 / 32, "memory": 8 / 32}


def unrolls(size: int, cost: float) -> bool:
    """Whether `size` elements of this cost are better written out than looped over."""
    return size <= 1 or (size <= MOST_IN_REGISTERS and size * cost <= _MOST_UNROLLED)


def most_scalars(builder: Builder) -> int:
    """The largest array whose elements each get a register. One row's are better side by side."""
    return 1 if builder.compact else _MOST_SCALARS if builder.one_row else MOST_IN_REGISTERS


def fits_registers(builder: Builder, size: int, cost: float) -> bool:
    return size <= most_scalars(builder) and unrolls(size, cost)


def may_partition(cost: float) -> bool:
    return cost <= _MOST_PARTITIONED


def positions(shape: Sequence[int]) -> Iterable[tuple[int, ...]]:
    return itertools.product(*map(range, shape))


class Tensor(abc.ABC):
    def __init__(self, builder: Builder, shape: Shape, dtype: DType, varying: bool) -> None:
        self.builder, self.shape, self.dtype, self.varying = builder, shape, dtype, varying
        self.size = math.prod(shape)
        self.pending: dict[object, float] = {}  # the cost of each step that `at` will compute
        self.itemsize = dtype.itemsize  # of the widest value that `at` computes
        self.looped: float = 0  # what loops within `at` add to that
        self.reads: frozenset[Buffer] = frozenset()
        self.strides: frozenset[Strides] = frozenset()  # of the memory that `at` reads
        self.view: Hashable = None  # says how it rearranges one buffer, if that is all that it does
        self.depth = 0  # of the calls that `at` makes
        self.copies = 1  # of the code for its sources, which `at` reads at several positions
        self.has_records = False  # `at` reads all of the short last axis at once, if it is unrolled
        self.is_piecewise = False  # `at` passes from one source to another

    @property
    def cost(self) -> float:
        return sum(self.pending.values())

    @abc.abstractmethod
    def at(self, position: Position) -> Expr: ...

    @abc.abstractmethod
    def _as(self, shape: Shape) -> "Tensor": ...

    def get(self, position: Position) -> Expr:
        """Like `at`, for use while the array is being changed."""
        return self.at(position)

    def reshape(self, shape: Shape) -> "Tensor":
        return self if shape == self.shape else self._as(shape)

    def elements(self) -> list[Expr]:
        return list(map(self.at, positions(self.shape)))


class Stored(Tensor):
    def __init__(self, builder: Builder, shape: Shape, buffer: Buffer) -> None:
        super().__init__(builder, shape, buffer.dtype, buffer.varying)
        self.buffer, self.reads = buffer, frozenset([buffer])
        self.strides, self.view = frozenset([_vectors.row_major(shape)]), shape

    def at(self, position: Position) -> Expr:
        return self.buffer.load(_index.flatten(position, self.shape))

    def _as(self, shape: Shape) -> Tensor:
        return Stored(self.builder, shape, self.buffer)

    def get(self, position: Position) -> Expr:
        return self.buffer.load(_index.flatten(position, self.shape), settled=False)

    def set(self, position: Position, value: Expr, mask: Expr | None = None) -> None:
        self.buffer.store(_index.flatten(position, self.shape), value, mask)

    def fill(self, source: Tensor, mask: Expr | None = None) -> None:
        store_together([self], [source], mask)


def array_at(builder: Builder, like: Value, pointer: Expr) -> Stored:
    """The uniform array that lies at an address."""
    return Stored(builder, like.shape, Buffer(builder, pointer, like.size, like.dtype, False))


def store_together(targets: Sequence[Stored], sources: Sequence[Tensor], mask: Expr | None) -> None:
    """Store arrays of one shape in one loop, so that they share what they have in common."""
    shape, cost = sources[0].shape, joint_cost(sources)

    def store(position: Position) -> None:
        values = [source.at(position) for source in sources]
        for target, value in zip(targets, values, strict=True):
            target.buffer.store(_index.flatten(position, shape), value, mask)

    builder = sources[0].builder
    least, most = (2, math.inf) if builder.compact else (LEAST_SIZE, LARGE_SIZE)
    if builder.outlines and least <= sources[0].size < most:  # a larger one may be a task
        with outlined(builder):
            for_each(sources, targets, store)
        return
    short = sources[0].size * (cost + 2) <= 32 and sources[0].size <= most_scalars(builder)
    for_each(sources, targets, store, unroll=isinstance(sources[0], Registers) or short)


def sharing_work(arrays: Sequence[Tensor]) -> list[list[int]]:
    """The places of all arrays, in groups that are best computed in one loop."""
    sharing = collections.defaultdict(list)
    for i, array in enumerate(arrays):
        for step in array.pending:
            sharing[step, array.shape].append(i)
    groups, done = [], set[int]()
    for i, array in enumerate(arrays):
        found = {i, *(j for step in array.pending for j in sharing.pop((step, array.shape), []))}
        groups += [sorted(found - done)] if found - done else []
        done |= found
    return groups


def for_each(
    sources: Sequence[Tensor],
    targets: Sequence[Tensor],
    body: Callable[[Position], None],
    *,
    unroll: bool = False,
) -> None:
    """Run `body`, which takes an element of each source to the targets, in any order."""
    builder, shape, cost = sources[0].builder, sources[0].shape, joint_cost(sources)
    uniform = all(isinstance(x, Stored) and not x.varying for x in targets)
    size, looped = sources[0].size * uniform, max(x.looped for x in sources)
    accesses = sum(access_costs([*sources, *targets]))
    if uniform and (not unroll or (builder.one_row and sources[0].size > most_scalars(builder))):
        writes = [_vectors.row_major(x.shape) for x in targets]
        itemsize, lanes = max(x.itemsize for x in (*sources, *targets)), None
        if itemsize < 4 and size >= _LEAST_NARROW and not looped:
            lanes = min(builder.processor.vector_bytes // itemsize, _MOST_NARROW_LANES)
        vectorized = _vectors.vectorization(
            builder, shape, widest(sources), cost, joint_strides(sources), writes, lanes=lanes
        )
        if vectorized is not None and not (unroll and vectorized.outer(shape)):
            registers = size / vectorized.strips[0].lanes.width
            work = max(vectorized.cost, registers * (cost + accesses)) + registers * looped
            _vectors.for_each(builder, shape, vectorized, body, cost, may_partition(cost), work)
            return
    if any(x.has_records for x in sources) and not unroll and cost <= _MOST_PARTITIONED:

        def record(at: Position) -> None:
            for number in range(shape[-1]):
                body((*at, number))

        _index.for_each(builder, shape[:-1], record)
        return
    work = size * (cost + accesses + looped)
    _index.for_each(builder, shape, body, unroll=unroll, partition=may_partition(cost), work=work)


def access_costs(arrays: Sequence[Tensor]) -> list[float]:
    """For each buffer that they read, the instructions that take as long as a register's load."""
    buffers, width = {y for x in arrays for y in x.reads}, arrays[0].builder.processor.vector_bytes
    levels = (cache_level(x.size * x.dtype.itemsize) for x in buffers)
    return [max(width * _BYTE_COSTS.get(level, 0), 1) for level in levels]


def widest(arrays: Iterable[Tensor]) -> DType:
    return max((x.dtype for x in arrays), key=lambda dtype: dtype.itemsize)


def joint_strides(arrays: Iterable[Tensor]) -> frozenset[Strides]:
    return frozenset().union(*(x.strides for x in arrays))


def joint_cost(arrays: Iterable[Tensor]) -> float:
    return sum({step: cost for x in arrays for step, cost in x.pending.items()}.values())


class Registers(Tensor):
    """One scalar for each element."""

    def __init__(
        self, memory: Memory, shape: Shape, dtype: DType, varying: bool, values: list[Expr]
    ) -> None:
        super().__init__(memory.builder, shape, dtype, varying)
        self._memory, self.values = memory, values
        self.strides = frozenset([_vectors.row_major(shape)])
        self._copies: list[Buffer] = []  # in memory, once something has needed one

    def _as(self, shape: Shape) -> Tensor:
        other = Registers(self._memory, shape, self.dtype, self.varying, self.values)
        other._copies = self._copies
        return other

    def at(self, position: Position) -> Expr:
        flat = _index.flatten(position, self.shape)
        if isinstance(flat, int):
            return self.values[flat]
        if all(x is self.values[0] for x in self.values):
            return self.values[0]
        if (places := _index.known(flat)) is not None:
            return self.builder.pack([self.values[i] for i in places])
        count = math.prod(len(_candidates(index)) for index in position)
        if flat.offsets or count > (_MOST_SELECTS if _index.is_varying(flat) else 2):
            return self._in_memory().load(flat)
        (_, value), *others = ((flag, self.values[i]) for flag, i in self._places(position))
        for flag, other in others:
            value = flag.select(other, value)
        return value

    def set(self, position: Position, value: Expr, mask: Expr | None = None) -> None:
        for flag, i in self._places(position):
            self.values[i] = (flag if mask is None else flag & mask).select(value, self.values[i])
        self._copies = []

    def _places(self, position: Position) -> Iterable[tuple[Expr, int]]:
        """Each element that `position` may name, with the flag that says whether it does."""
        builder = self.builder
        ranges = [
            [i for i in _candidates(x) if 0 <= i < n]
            for x, n in zip(position, self.shape, strict=True)
        ]
        for place in itertools.product(*ranges):
            flag = _index.scalar(builder, 0).eq(0)
            for index, i in zip(position, place, strict=True):
                flag &= _index.scalar(builder, index).eq(i)
            flat = _index.flatten(place, self.shape)
            assert isinstance(flat, int)
            yield flag, flat

    def _in_memory(self) -> Buffer:
        """The elements are stored as far out as they exist, since a loop is likely to read them."""
        builder = self.builder
        if not self._copies or not self._copies[-1].is_valid():
            if all(x.const is not None for x in self.values):
                self._copies.append(self._memory.constant([x.const for x in self.values]))
            else:
                varying = any(x.varying for x in self.values)
                buffer = self._memory.allocate(self.size, self.dtype, varying, fresh=True)
                with builder.back_in(builder.outermost(*(x.scope for x in self.values))):
                    for i, value in enumerate(self.values):
                        buffer.store(i, value)
                self._copies.append(buffer)
        return self._copies[-1]


def _candidates(index: Index) -> range:
    low, high = _index.bounds(index)
    return range(low, high + 1)


class Lazy(Tensor):
    """Computes each element where it is used. By default, it reads its sources in their order."""

    def __init__(
        self,
        builder: Builder,
        shape: Shape,
        dtype: DType,
        varying: bool,
        element: Callable[[Position], Expr],
        sources: Iterable[Tensor],
        cost: float,
    ) -> None:
        super().__init__(builder, shape, dtype, varying)
        self._element = element
        for source in sources:
            self.pending.update(source.pending)
            self.reads |= source.reads
            self.strides |= source.strides if len(source.shape) == len(shape) else frozenset()
            self.depth = max(self.depth, source.depth + 1)
            self.copies = max(self.copies, source.copies)
            self.looped = max(self.looped, source.looped)
            self.itemsize = max(self.itemsize, source.itemsize)
            self.is_piecewise |= source.is_piecewise
            self.has_records |= source.has_records and source.shape[-1:] == shape[-1:]
        if cost:
            self.pending[element] = cost

    def at(self, position: Position) -> Expr:
        key = self, position, self.builder.lanes, self.builder.live
        found = self.builder.recall(key)
        if found is None:
            found = self.builder.known[key] = self._element(position)
        return found

    def moves(self, source: Tensor, axes: Sequence[tuple[int, int] | None]) -> None:
        """Say for each axis along which axis of `source` it runs, and in what steps."""
        self.strides = moved(source.strides, axes)

    def _as(self, shape: Shape) -> Tensor:
        regrouped = squeezed(shape) != squeezed(self.shape)

        def element(position: Position) -> Expr:
            if regrouped:
                flat = _index.flatten(position, shape)
                return self.at(_index.unflatten(self.builder, flat, self.shape))
            kept = (index for index, size in zip(position, shape, strict=True) if size != 1)
            return self.at(tuple(0 if size == 1 else next(kept) for size in self.shape))

        result = Lazy(self.builder, shape, self.dtype, self.varying, element, [self], 0)
        long = (axis for axis, size in enumerate(self.shape) if size != 1)
        if regrouped:
            result.strides = frozenset([_vectors.row_major(shape)])
        else:
            result.moves(self, [None if size == 1 else (next(long), 1) for size in shape])
        result.view = None if self.view is None else (self.view, shape)
        return result


def moved(strides: Iterable[Strides], axes: Sequence[tuple[int, int] | None]) -> frozenset[Strides]:
    return frozenset(tuple(own[x[0]] * x[1] if x else 0 for x in axes) for own in strides)


def transposed(x: Tensor, order: Sequence[int]) -> Lazy:
    """A view whose axes are those of `x` in this `order`."""
    back = sorted(range(len(order)), key=order.__getitem__)
    shape = tuple(x.shape[axis] for axis in order)
    result = Lazy(
        x.builder, shape, x.dtype, x.varying, lambda at: x.at(tuple(at[i] for i in back)), [x], 0
    )
    result.moves(x, [(axis, 1) for axis in order])
    result.view = None if x.view is None else (x.view, "transposed", *order)
    return result


def in_blocks(x: Tensor, axis: int, start: int, count: int, length: int) -> Lazy:
    """A view of blocks along an axis, from the index `start` on. Its first axis numbers them."""

    def element(position: Position) -> Expr:
        number, *at = position
        at[axis] += number * length + start
        return x.at(tuple(at))

    shape = (count, *x.shape[:axis], length, *x.shape[axis + 1 :])
    result = Lazy(x.builder, shape, x.dtype, x.varying, element, [x], 0)
    result.moves(x, [(axis, length), *((i, 1) for i in range(len(x.shape)))])
    result.view = None if x.view is None else (x.view, "in blocks", axis, start, shape)
    return result


def storing(x: Tensor, sources: Collection[Tensor], targets: Collection[Stored]) -> Lazy:
    """`x`, each of whose elements, when it is read, has those of the `sources` stored."""

    def element(at: Position) -> Expr:
        for target, value in zip(targets, [source.at(at) for source in sources], strict=True):
            target.set(at, value)
        return x.at(at)

    result = Lazy(x.builder, x.shape, x.dtype, False, element, [x, *sources], len(targets))
    result.strides |= {_vectors.row_major(x.shape)}
    return result


def filled(like: Tensor, value: Expr) -> Lazy:
    return Lazy(like.builder, like.shape, like.dtype, False, lambda _: value, [], 0)


def in_lane(x: Stored, lane: Index) -> Lazy:
    """One lane's part of a varying array, as a uniform one."""
    whole = Stored(x.builder, (*x.shape, x.builder.lanes.total), x.buffer.by_lane())
    whole.buffer.touch()
    result = Lazy(x.builder, x.shape, x.dtype, False, lambda at: whole.at((*at, lane)), [x], 0)
    result.moves(whole, [(axis, 1) for axis in range(len(x.shape))])
    return result


def constant(memory: Memory, data: Data) -> Tensor:
    builder = memory.builder
    if data.size > MOST_IN_REGISTERS:
        return Stored(builder, data.shape, memory.constant(data))
    values = [builder.constant(x, data.dtype) for x in data.flat]
    return Registers(memory, data.shape, data.dtype, False, values)
