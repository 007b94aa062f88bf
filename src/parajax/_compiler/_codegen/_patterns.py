"""Loads and stores of uniform memory at offsets that are known for each lane.

Neighbours are one plain load. Anything else is a few loads and shuffles. No access reaches past
the least or the largest offset of a live lane, or else past the ends of a small buffer.
"""

from collections.abc import Sequence

from .._ir._graph import DType
from .._llvm._builder import Builder
from .._llvm._values import Expr

_Span = tuple[int, int]  # a first offset and a length


def spans(offsets: Sequence[int], width: int, grid: _Span | None = None) -> list[_Span]:
    """Runs of at most `width` elements that cover `offsets`.

    With a `grid`, they are those in which a buffer that lies there was written, since a processor
    waits long for a load that joins two recent stores.
    """
    if grid is not None:
        start, size = grid
        firsts = sorted({(x - start) // width * width for x in offsets})
        return [(start + first, min(width, size - first)) for first in firsts]
    found: list[_Span] = []
    low, high = min(offsets), max(offsets)
    for offset in sorted(offsets):
        if not found or offset >= sum(found[-1]):
            first = max(min(offset, high + 1 - width), low)
            found.append((first, min(width, high + 1 - first)))
    return found


def _pieces(first: int, length: int) -> list[_Span]:
    """A run in lengths that are powers of two. LLVM can abort on a vector of another length."""
    sizes = [1 << bit for bit in reversed(range(length.bit_length())) if length >> bit & 1]
    return [(first + sum(sizes[:i]), size) for i, size in enumerate(sizes)]


def _live(builder: Builder, offsets: Sequence[int], register: int) -> Sequence[int]:
    width = builder.lanes.width
    return offsets[register * width : min((register + 1) * width, builder.live)]


def shuffle(type_: str, a: str, b: str, picks: Sequence[int | str]) -> str:
    listed = ", ".join(f"i32 {pick}" for pick in picks)
    return f"shufflevector {type_} {a}, {type_} {b}, <{len(picks)} x i32> <{listed}>"


def load(
    builder: Builder, dtype: DType, offsets: Sequence[int], grid: _Span | None, register: int
) -> str:
    """The template for one register, whose operand is the pointer. Lanes not live get zero."""
    return load_register(builder, dtype, _live(builder, offsets, register), grid, "{r}")


def load_register(
    builder: Builder, dtype: DType, own: Sequence[int], grid: _Span | None, name: str
) -> str:
    """The template for a register whose first lanes come from the offsets `own`."""
    width, element, whole = builder.lanes.width, builder.type(dtype), builder.type(dtype, True)
    lines: list[str] = []

    def add(instruction: str) -> str:
        lines.append(f"{name}.{len(lines)} = {instruction}")
        return f"{name}.{len(lines) - 1}"

    def read(first: int, type_: str) -> str:
        at = add(f"getelementptr {element}, ptr {{0}}, i64 {first}")
        return add(f"load {type_}, ptr {at}, align {dtype.itemsize}")

    runs, value = spans(own, width, grid), "zeroinitializer"
    if len(set(own)) <= len(runs) or 2 * len(runs) > width:
        runs = [(offset, 1) for offset in sorted(set(own))]
    for first, length in (piece for run in runs for piece in _pieces(*run)):
        if not any(0 <= x - first < length for x in own):
            continue
        run = read(first, type_ := f"<{length} x {element}>")
        if length < width:
            run = add(
                shuffle(type_, run, "poison", [*range(length), *["poison"] * (width - length)])
            )
        picks = [width + x - first if 0 <= x - first < length else i for i, x in enumerate(own)]
        picks += range(len(own), width)
        value = (
            run if picks == [*range(width, 2 * width)] else add(shuffle(whole, value, run, picks))
        )
    return "\n".join([*lines[:-1], lines[-1].partition(" = ")[2]])


def store(
    builder: Builder, pointer: Expr, offsets: Sequence[int], value: Expr, instruction: str
) -> None:
    element, whole = builder.type(value.dtype), builder.type(value.dtype, True)
    for register, content in enumerate(value.registers):
        own = _live(builder, offsets, register)
        starts = [i for i, x in enumerate(own) if not i or x != own[i - 1] + 1]
        runs = zip(starts, [*starts[1:], len(own)], strict=True)
        for start, length in (piece for a, b in runs for piece in _pieces(a, b - a)):
            piece, picks = f"<{length} x {element}>", range(start, start + length)
            picked = builder.define(piece, shuffle(whole, "{0}", "poison", picks), content)
            at = builder.define(
                "ptr", f"getelementptr {element}, ptr {{0}}, i64 {own[start]}", pointer.atom
            )
            builder.do(
                f"{instruction} {piece} {{0}}, ptr {{1}}, align {value.dtype.itemsize}", picked, at
            )
