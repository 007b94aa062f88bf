"""Reading a small uniform array at an index for each lane, by permuting whole registers.

A processor's own gather takes a cycle or more for each lane.
"""

from .._ir._graph import I32, DType
from .._llvm._builder import Builder
from . import _patterns

_MOST_REGISTERS = 8
# By the lanes, for floats and for integers.
_PERMUTES = {
    8: ("avx2.permps", "avx2.permd"),
    16: ("avx512.permvar.sf.512", "avx512.permvar.si.512"),
}


def suits(builder: Builder, size: int, dtype: DType) -> bool:
    width, processor = builder.lanes.width, builder.processor
    has_permute = processor.is_x86 and width in _PERMUTES and 4 * width <= processor.vector_bytes
    return (
        has_permute and dtype.itemsize == 4 and 0 < size <= min(_MOST_REGISTERS, width // 2) * width
    )


def look_up(builder: Builder, size: int, dtype: DType) -> str:
    """The template for one register, whose operands are the table and the indices.

    A permutation reads only the low bits of an index.
    """
    name, index = "{r}", "{1}"
    width, type_, indices = (
        builder.lanes.width,
        builder.type(dtype, True),
        builder.type(I32, True),
    )
    lines: list[str] = []

    def add(text: str) -> str:
        steps, _, last = text.rpartition("\n")
        lines.append(f"{steps}\n{name}.{len(lines)} = {last}")
        return f"{name}.{len(lines) - 1}"

    found = ""
    for start in range(0, size, width):
        own = range(start, min(start + width, size))
        entries = add(_patterns.load_register(builder, dtype, own, None, f"{name}.t{start}"))
        permute = _PERMUTES[width][dtype.kind != "f"]
        picked = add(f"call {type_} @llvm.x86.{permute}({type_} {entries}, {indices} {index})")
        if start:
            later = add(f"icmp sge {indices} {index}, splat (i32 {start})")
            picked = add(
                f"select {builder.vector('i1')} {later}, {type_} {picked}, {type_} {found}"
            )
        found = picked
    return "\n".join([*lines, f"bitcast {type_} {found} to {type_}"])
