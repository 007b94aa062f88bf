"""Copies of uniform arrays in the order in which a loop wants to read them."""

import math
from collections.abc import Callable, Hashable

from .._ir._graph import Shape
from .._llvm._lines import Scope
from .._llvm._values import Expr
from . import _index, _tensors
from ._index import Index, Position
from ._memory import Buffer, Memory
from ._tensors import Lazy, Stored, Tensor

_BAND = 8  # lines


def home(x: Tensor) -> Scope:
    """The outermost place at which the elements of `x` are known."""
    if x.view is None:
        return x.builder.scope
    (buffer,) = x.reads
    scope = buffer.written_in
    while not scope.is_open and scope.parent is not None:
        scope = scope.parent
    return scope


def is_invariant(x: Tensor) -> bool:
    """Whether a copy of `x` would be made outside the loop that is being written."""
    scope, outer = x.builder.scope, home(x)
    while scope is not outer and scope.floor is scope and scope.parent is not None:
        scope = scope.parent
    return scope is not outer


def packed(memory: Memory, x: Tensor, axis: int, panel: int | None = None) -> Tensor:
    """`x` in memory with `axis` last, and in panels of `panel` indices of that axis."""
    builder, length = x.builder, x.shape[axis]
    panel = min(panel or length, length)
    others = x.shape[:axis] + x.shape[axis + 1 :]
    shape = (-(-length // panel), *others, panel)
    stored = _copy(memory, x, shape, axis, lambda target: _fill(target, x, axis))

    def element(at: Position) -> Expr:
        number, index = (
            _index.divide(builder, at[axis], shape[-1]) if shape[0] > 1 else (0, at[axis])
        )
        return stored.at((number, *at[:axis], *at[axis + 1 :], index))

    result = Lazy(builder, x.shape, x.dtype, False, element, [stored], 0)
    axes = [(1 + i, 1) for i in range(len(others))]
    result.moves(stored, [*axes[:axis], (len(x.shape), 1), *axes[axis:]])
    return result


def in_fours(memory: Memory, x: Tensor, fields: int) -> Buffer:
    """The memory of a table whose records have been padded from so many `fields` to four."""
    table = x.reshape((x.size // fields, fields))

    def fill(target: Stored) -> None:
        def element(at: Position) -> Expr:
            return table.at((at[0], _index.clamp(x.builder, at[1], fields - 1)))

        source = Lazy(x.builder, target.shape, x.dtype, False, element, [table], 0)
        target.fill(source)

    return _copy(memory, x, (table.shape[0], 4), None, fill).buffer


def _copy(
    memory: Memory, x: Tensor, shape: Shape, layout: Hashable, fill: Callable[[Stored], None]
) -> Stored:
    """A copy that is made once, where the elements of `x` become known."""
    key = (x.view, layout, shape, *(y.version for y in x.reads))
    buffer = memory.copies.get(key)
    if x.view is None or buffer is None or not buffer.is_valid():
        with x.builder.back_in(home(x)):
            buffer = memory.allocate(math.prod(shape), x.dtype, False, fresh=True)
            memory.copies[key] = buffer
            fill(Stored(x.builder, shape, buffer))
            buffer.touch()
    return Stored(x.builder, shape, buffer)


def _fill(target: Stored, x: Tensor, axis: int) -> None:
    _, *others, panel = target.shape
    whole, rest = divmod(x.shape[axis], panel)
    axes = [(axis, panel), *((i, 1) for i in range(len(x.shape)) if i != axis), (axis, 1)]
    # A panel takes a short piece of each line, so a few lines go to all panels before the next.
    bands = 1
    if whole > 1 and axis > 0:
        lines = max(n for n in range(1, _BAND + 1) if others[0] % n == 0)
        bands, others[0] = others[0] // lines, lines

    def fill(band: Index, first: int, count: int, length: int) -> None:
        def place(at: Position) -> Position:
            own = [at[1] + band * others[0], *at[2:]] if bands > 1 else at[1:]
            return at[0] + first, *own

        def element(at: Position) -> Expr:
            number, *own, index = place(at)
            return x.at((*own[:axis], number * panel + index, *own[axis:]))

        part = Lazy(x.builder, (count, *others, length), x.dtype, False, element, [x], 0)
        part.moves(x, axes)
        _tensors.for_each([part], [target], lambda at: target.set(place(at), part.at(at)))

    def fill_band(band: Index) -> None:
        fill(band, 0, whole, panel)
        fill(band, whole, 1, rest)

    _index.for_each(x.builder, [bands], lambda at: fill_band(at[0]), work=x.size * (1 + x.cost) / 4)
