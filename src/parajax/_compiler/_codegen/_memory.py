"""Buffers, in which the lanes of each element lie side by side, and the scratch memory for them."""

import collections
from collections.abc import Hashable

import numpy as np
from numpy.typing import ArrayLike

from .._ir._graph import BOOL, DType, UnsupportedError
from .._llvm import _tasks
from .._llvm._builder import Builder, Instruction
from .._llvm._lines import Access, Scope
from .._llvm._tasks import Scratch
from .._llvm._values import POINTER, Expr
from . import _index, _lookups, _patterns
from ._index import Affine, Index

ALIGNMENT = 64
# Threads write no nearer to each other than this, since processors fetch cache lines in pairs.
APART_BYTES = 128
_SMALL = 64  # elements
_BYTE = np.dtype(np.uint8)


def advance(builder: Builder, pointer: Expr, index: Index, step: int) -> Expr:
    """The address `index * step` bytes further on. Each lane's own offset is left out."""
    terms = index.terms if isinstance(index, Affine) else {}
    offsets = [x * (terms[x] * step) for x in sorted(terms, key=lambda x: x.scope.depth)]
    if constant := index.constant if isinstance(index, Affine) else index:
        offsets.append(_index.scalar(builder, constant * step))
    for offset in offsets:
        pointer = builder.pure(POINTER, "getelementptr i8, ptr {0}, i64 {1}", pointer, offset)
    return pointer


class Buffer:
    """`size` elements in memory. Flags take a byte each."""

    def __init__(
        self, builder: Builder, pointer: Expr, size: int, dtype: DType, varying: bool
    ) -> None:
        if size * (builder.lanes.total if varying else 1) >= 2**31:
            raise UnsupportedError(f"an array of {size:,} elements")
        self._builder, self.pointer = builder, pointer
        self.size, self.dtype, self.varying = size, dtype, varying
        self._stored = _BYTE if dtype == BOOL else dtype
        self._width = builder.lanes.total if varying else 1
        self.extents: list[tuple[int, int, int]] = []  # of scratch memory: pool, offset and length
        self.mask = builder.active  # the lanes whose content anyone will look at
        self.version, self.written_in = object(), pointer.scope

    def touch(self) -> None:
        """Say that the content may have changed here."""
        self.version, self.written_in = object(), self._builder.scope

    def is_valid(self) -> bool:
        """Whether the code that is being written is sure to run after the last write."""
        return self.written_in.is_open

    def load(self, index: Index, *, settled: bool = True) -> Expr:
        """An element. Unless `settled`, the loop around may be writing to this buffer."""
        builder = self._builder
        key = self.version, index, _index.is_varying(index) and (builder.lanes, builder.live)
        if settled and (found := builder.recall(key)) is not None:
            return found
        pointer, offsets = self._address(index)
        pattern = self._pattern(index)
        is_table = not self.varying and _lookups.is_small_table(builder, self.size, self.dtype)
        if is_table and offsets is not None:
            pointer, offsets = self.pointer, _index.scalar(builder, index)
        varying = self.varying or _index.is_varying(index)
        type_ = builder.type(self._stored, varying)
        align = f"align {self.dtype.itemsize}"

        def instruction(register: int) -> Instruction:
            if pattern is not None:
                is_small = not pattern.terms and self.size <= _SMALL
                grid = (-pattern.constant, self.size) if is_small else None
                template = _patterns.load(builder, self._stored, pattern.offsets, grid, register)
                return template, pointer.atom
            if is_table and offsets is not None:
                template = _lookups.look_up(builder, self.size, self.dtype)
                return template, pointer.atom, offsets.registers[register]
            if offsets is not None:
                template = _lookups.gather(builder, self._stored)
                return template, pointer.atom, offsets.registers[register]
            at = self._at(register)
            return f"{{r}}.p = {at}\nload {type_}, ptr {{r}}.p, {align}", pointer.atom

        needed = [x.scope for x in (pointer, offsets) if x is not None]
        scope = builder.outermost(self.written_in, *needed) if settled else None
        value = builder.write(self._stored, varying, instruction, scope).to(self.dtype)
        self._count(value.scope, varying)
        if settled:
            builder.known[key] = value
        return value

    def load_run(self, index: Expr) -> Expr:
        """The elements at an index that from each lane to the next stays or grows by one."""
        template = _lookups.look_up_run(self._builder, self.size, self.dtype)
        return self._builder.write(
            self.dtype, True, lambda k: (template, self.pointer.atom, index.registers[k])
        )

    def load_record(self, index: Expr) -> list[Expr]:
        """Four neighbours, from an index that is computed for each lane."""
        builder, dtype = self._builder, self.dtype
        keys = [(self.version, index, number) for number in range(4)]
        if builder.recall(keys[0]) is None:
            type_ = f"<{4 * builder.lanes.width} x {builder.type(dtype)}>"
            template = _lookups.records(builder, dtype)
            read = [builder.define(type_, template, self.pointer.atom, x) for x in index.registers]
            for number, key in enumerate(keys):
                picks = [(_lookups.field(builder, dtype, number), x) for x in read]
                builder.known[key] = builder.write(dtype, True, picks.__getitem__)
        return [builder.known[key] for key in keys]

    def _count(self, scope: Scope, varying: bool) -> None:
        lanes = self._builder.lanes.total if varying else 1
        place = self.extents[0] if self.extents else self.pointer
        size = self.size * self._width * self.dtype.itemsize
        scope.accesses.append(Access(place, size, lanes * self.dtype.itemsize))

    def store(self, index: Index, value: Expr, mask: Expr | None = None) -> None:
        builder = self._builder
        mask = None if mask is None or mask.const else mask
        pointer, offsets = self._address(index)
        if mask is not None:
            value = mask.select(value, self.load(index, settled=False))
        value = value.to(self._stored)
        self._count(builder.scope, self.varying or _index.is_varying(index))
        if (pattern := self._pattern(index)) is not None:
            plain = mask is None or builder.has_mask_registers
            instruction = "store" if plain else "store volatile"
            _patterns.store(builder, pointer, pattern.offsets, builder.spread(value), instruction)
            self.touch()
            return
        if builder.live == 1:  # the end of an array, whose position is then the same in all lanes
            value = builder.lane(value)
        assert self.varying or not (value.varying or offsets is not None)
        value = builder.spread(value) if self.varying else value
        type_ = builder.type(self._stored, self.varying)
        # LLVM would make a select and a store into AVX's masked store, which is slow on AMD.
        store = "store volatile" if self.varying and not builder.has_mask_registers else "store"
        for register, content in enumerate(value.registers):
            if offsets is None:
                at = builder.define("ptr", self._at(register), pointer.atom)
                builder.do(
                    f"{store} {type_} {{0}}, ptr {{1}}, align {self.dtype.itemsize}", content, at
                )
            else:
                template = _lookups.scatter(builder, self._stored)
                builder.define("i64", template, pointer.atom, offsets.registers[register], content)
        self.touch()

    def _pattern(self, index: Index) -> Affine | None:
        """The index, if its lanes are at known offsets from each other."""
        known = (
            isinstance(index, Affine) and index.offsets and not any(x.varying for x in index.terms)
        )
        return index if known and isinstance(index, Affine) else None

    def _address(self, index: Index) -> tuple[Expr, Expr | None]:
        """A pointer, and if the lanes have computed indices, each one's offset from it."""
        builder, step = self._builder, self._width * self.dtype.itemsize
        if isinstance(index, int) or not any(x.varying for x in index.terms):
            return advance(builder, self.pointer, index, step), None
        own = Affine({x: n for x, n in index.terms.items() if x.varying}, 0, index.offsets)
        offsets = _index.scalar(builder, own * self._width)
        offsets = offsets + builder.lane_numbers() if self.varying else offsets
        return advance(builder, self.pointer, index - own, step), offsets

    def _at(self, register: int) -> str:
        """The template for the address of one register's elements."""
        element, first = self._builder.type(self._stored), register * self._builder.lanes.width
        return f"getelementptr {element}, ptr {{0}}, i64 {first}"

    def by_lane(self) -> "Buffer":
        """The same memory as uniform elements: that of `lane` is at `index * lanes + lane`."""
        return Buffer(self._builder, self.pointer, self.size * self._width, self.dtype, False)


class _Pool:
    """The scratch memory at one function's pointer. What grows with the threads lies below it."""

    def __init__(self) -> None:
        self.above = self.below = 0  # in bytes; the latter for each thread
        self.free: dict[int, list[int]] = collections.defaultdict(list)  # offsets, by length


class Memory:
    """Lays out a call's scratch memory and its table of constants.

    The kernel's own function has one pool of scratch memory. Each thread has another for all tasks,
    which share it as nested loops would.
    """

    def __init__(self, builder: Builder, table: Expr) -> None:
        self.builder, self.table_pointer, self.table = builder, table, bytearray()
        self.copies: dict[Hashable, Buffer] = {}  # of arrays in another order
        self._pools = _Pool(), _Pool()
        self._root_pool, self._is_shared = 0, False

    def of_function(self, builder: Builder, table: Expr, scratch: Expr) -> "Memory":
        """That of a function which is called from here, and from other places with this pool."""
        own = Memory(builder, table)
        own.table, own._pools, builder.scratch[builder.root] = self.table, self._pools, scratch
        own._root_pool, own._is_shared = self.place()[0], True
        return own

    @property
    def scratch(self) -> Scratch:
        shared, own = ((x.below, x.above + -x.above % APART_BYTES) for x in self._pools)
        return Scratch(*shared, *own)

    def place(self) -> tuple[int, Expr]:
        """The number of the pool in use here, and its pointer."""
        scope, pointers = self.builder.scope, self.builder.scratch
        while scope not in pointers and scope.parent is not None:
            scope = scope.parent
        return self._root_pool if scope is self.builder.root else 1, pointers[scope]

    def allocate(self, size: int, dtype: DType, varying: bool, *, fresh: bool = False) -> Buffer:
        """A buffer. A `fresh` one shares its memory with no earlier one."""
        builder, (number, pointer) = self.builder, self.place()
        pool, length = self._pools[number], size * dtype.itemsize
        length *= builder.lanes.total if varying else 1
        # An odd number of cache lines keeps equal positions of two buffers from colliding.
        length = (-(-length // ALIGNMENT) | 1) * ALIGNMENT
        if pool.free[length] and not (fresh or self._is_shared):
            offset = pool.free[length].pop()
        else:
            offset, pool.above = pool.above, pool.above + length
        buffer = Buffer(builder, builder.address(pointer, offset), size, dtype, varying)
        if not self._is_shared:  # or else any caller may have anything else in use
            buffer.extents.append((number, offset, length))
        return buffer

    def for_each_thread(self, length: int) -> Expr:
        """The address of `length` bytes times the number of threads."""
        builder, (number, pointer) = self.builder, self.place()
        self._pools[number].below += length
        threads = _index.within(_tasks.threads(builder), 1, 2**20)
        return advance(builder, pointer, threads, -self._pools[number].below)

    def release(self, buffer: Buffer) -> None:
        for number, offset, length in buffer.extents:
            self._pools[number].free[length].append(offset)
        buffer.extents = []

    def constant(self, content: ArrayLike) -> Buffer:
        data = np.asarray(content)
        self.table += bytes(-len(self.table) % ALIGNMENT)
        pointer = self.builder.address(self.table_pointer, len(self.table))
        self.table += data.tobytes()
        return Buffer(self.builder, pointer, data.size, data.dtype, False)
