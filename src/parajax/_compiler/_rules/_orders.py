"""What a sorting network moves about in place of a sort's own arrays, and how it compares that.

A network is fastest on single numbers, of which it only takes the least and the largest.
"""

import abc
import math
from collections.abc import Callable, Sequence

import numpy as np

from .._codegen import _index
from .._codegen._emitter import Emitter
from .._codegen._folds import State
from .._codegen._index import Index
from .._cost._instructions import region_cost
from .._ir._graph import BOOL, F64, I32, DType, Op, Region, Value, is_straight
from .._llvm._values import Expr
from ._elementwise import total_order

_U64 = np.dtype(np.uint64)
# A key of 32 bits and a position fill a double below its highest bits, which keep it normal.
_POSITION_BITS, _NORMAL = 29, 1 << 61
# JAX's key for a float, by which both zeros are equal, and so are all NaNs.
_STANDARD_KEY = "select(NE(0, 0), nan, select(EQ(0, 0.0), 0.0, 0))"


class Order(abc.ABC):
    """The order of items, each of which stands for the elements at one position of a line."""

    padding: State  # an item that comes after all others
    cost: float = 2  # of making an item
    looks_up = False  # whether an item has its position in place of its elements

    @abc.abstractmethod
    def item(self, elements: State, index: Index) -> State: ...

    @abc.abstractmethod
    def swaps(self, a: State, b: State) -> Expr:
        """Whether `b` comes before `a`."""

    def exchange(self, a: State, b: State) -> tuple[State, State]:
        """Two items in their order."""
        swap = self.swaps(a, b)
        return list(map(swap.select, b, a)), list(map(swap.select, a, b))

    @abc.abstractmethod
    def element(self, item: State, array: int, look_up: Callable[[Expr], Expr]) -> Expr:
        """An item's element of one array. `look_up` gives that at a position of the line."""


class _OfNumbers(Order):
    def swaps(self, a: State, b: State) -> Expr:
        return b[0] < a[0]

    def exchange(self, a: State, b: State) -> tuple[State, State]:
        return [a[0].min(b[0])], [a[0].max(b[0])]


class OfValues(_OfNumbers):
    """One array's own numbers. Floats lose what tells zeros apart, and NaNs from infinity."""

    def __init__(self, emitter: Emitter, dtype: DType) -> None:
        self._is_float = dtype.kind == "f"
        last = math.inf if self._is_float else np.iinfo(dtype).max
        self.padding = [emitter.builder.constant(last, dtype)]

    def item(self, elements: State, index: Index) -> State:
        (x,) = elements
        return [x.eq(0).select(0, x.ne(x).select(math.inf, x))] if self._is_float else [x]

    def element(self, item: State, array: int, look_up: Callable[[Expr], Expr]) -> Expr:
        return item[0]


class _OfKeys(Order):
    """A key, which is computed once, and a position."""

    looks_up = True

    def __init__(self, emitter: Emitter, region: Region) -> None:
        self._emitter, self._region, self.cost = emitter, region, 4 + region_cost(region) / 2
        self.padding = [emitter.builder.constant(np.iinfo(np.int64).max, np.dtype(np.int64))] * 2

    def _key(self, elements: State) -> Expr:
        """A signed integer that rises along the order."""
        region, last = self._region, self._region.results[0].op
        assert last is not None
        both = (x for x in elements for _ in range(2))
        (key,) = self._emitter.apply(Region(region.params, region.ops, last.inputs[:1]), *both)
        if key.dtype.kind == "u":
            key = (key ^ (1 << 8 * key.dtype.itemsize - 1)).view("i")
        key = total_order(key) if key.dtype.kind == "f" else key
        return ~key if last["direction"] == "GT" else key

    def item(self, elements: State, index: Index) -> State:
        return [
            x.to(np.dtype(np.int64))
            for x in (self._key(elements), _index.scalar(self._emitter.builder, index))
        ]

    def swaps(self, a: State, b: State) -> Expr:
        return (b[0] < a[0]) | a[0].eq(b[0]) & (b[1] < a[1])

    def element(self, item: State, array: int, look_up: Callable[[Expr], Expr]) -> Expr:
        return look_up(item[1])


class _OfPackedKeys(_OfNumbers, _OfKeys):
    """The same in one double, since processors have no least and largest of 64-bit integers."""

    def __init__(self, emitter: Emitter, region: Region) -> None:
        super().__init__(emitter, region)
        self.padding = [emitter.builder.constant(math.inf, F64)]

    def item(self, elements: State, index: Index) -> State:
        key = (self._key(elements).to(I32).view("u") ^ (1 << 31)).to(_U64)
        position = _index.scalar(self._emitter.builder, index).to(_U64)
        return [(key << _POSITION_BITS | position | _NORMAL).view(F64)]

    def element(self, item: State, array: int, look_up: Callable[[Expr], Expr]) -> Expr:
        return look_up((item[0].view(_U64) & (1 << _POSITION_BITS) - 1).to(I32))


class _OfComparator(Order):
    """All elements, and a position, which settles ties and tells padding apart."""

    def __init__(self, emitter: Emitter, op: Op, *, padded: bool) -> None:
        self._emitter, self._region, self._padded = emitter, op.regions[0], padded
        self._is_stable = op.attributes.get("is_stable")
        self.padding = [emitter.builder.constant(0, x.dtype) for x in op.inputs]
        self.padding += [emitter.builder.constant(-1, I32)] * bool(padded or self._is_stable)

    def item(self, elements: State, index: Index) -> State:
        position = _index.scalar(self._emitter.builder, index).to(I32)
        return [*elements, position][: len(self.padding)]

    def _precedes(self, a: State, b: State) -> Expr:
        pairs = [x for pair in zip(a, b, strict=True) for x in pair]
        return self._emitter.apply(self._region, *pairs[: len(self._region.params)])[0]

    def swaps(self, a: State, b: State) -> Expr:
        swap = self._precedes(b, a)
        if self._is_stable:
            swap |= ~self._precedes(a, b) & (b[-1] < a[-1])
        return (swap | (a[-1] < 0)) & (b[-1] >= 0) if self._padded else swap

    def element(self, item: State, array: int, look_up: Callable[[Expr], Expr]) -> Expr:
        return item[array]


def order_of(emitter: Emitter, op: Op, *, padded: bool, in_registers: bool) -> Order:
    """The fastest order for a sort. One that is `padded` will meet its own padding."""
    (region,), length = op.regions, op.shapes[0][op["dimension"]]
    last = region.results[0].made_by("compare")
    if in_registers or last is None or (key := _key_of(region, last)) is None:
        return _OfComparator(emitter, op, padded=padded)
    dtype, is_whole = last.inputs[0].dtype, op.shape == op.shapes[0]
    is_own = key == (_STANDARD_KEY if dtype.kind == "f" else "0") and len(op.inputs) == 1
    if is_own and last["direction"] == "LT" and is_whole:
        return OfValues(emitter, dtype)
    is_narrow = dtype.itemsize <= 4 and length <= 1 << _POSITION_BITS
    return (_OfPackedKeys if is_narrow else _OfKeys)(emitter, region)


def _key_of(region: Region, last: Op) -> str | None:
    """The formula of its key, if the comparator computes one from each side and orders them."""
    dtype = last.inputs[0].dtype
    is_total = dtype.kind in "iu" or (dtype != BOOL and last["total_order"])
    if last not in region.ops or not is_straight(region) or last["direction"] not in ("LT", "GT"):
        return None
    first, second = (_formula(region, last.inputs[i], region.params[i::2]) for i in range(2))
    return first if is_total and first == second and "?" not in first else None


def _formula(region: Region, x: Value, side: Sequence[Value]) -> str:
    """A value as text, in which the parameters of one `side` are numbers."""
    if x in region.params:
        return str(side.index(x)) if x in side else "?"
    if x.op is not None and x.op.name == "constant" and not x.shape:
        value = x.op["value"]
        is_usual = value.dtype.kind == "f" and not np.signbit(value)
        return str(value) if is_usual else f"{value.dtype} {value.tobytes().hex()}"
    if x.op is None or x.op not in region.ops:
        return f"outer {id(x)}"
    name = f"{x.op.name} {x.dtype} {x.op.attributes}"
    if x.op.name == "select" or (x.op.name == "compare" and not x.op["total_order"]):
        name = x.op.attributes.get("direction", x.op.name)
    return f"{name}({', '.join(_formula(region, y, side) for y in x.op.inputs)})"
