"""Loads and stores at an index that is computed for each lane.

Each function gives the template for one register, whose operands are the array and the indices. A
gather takes about a cycle for each lane, so whole registers are permuted where that will do.
"""

from .._ir._graph import I32, DType
from .._llvm._builder import Builder
from . import _patterns

_MOST_REGISTERS = 8
_PURE = "memory(none) nounwind willreturn"
# By the lanes, for floats and for integers.
_PERMUTES = {
    8: ("avx2.permps", "avx2.permd"),
    16: ("avx512.permvar.sf.512", "avx512.permvar.si.512"),
}


def can_permute(builder: Builder, width: int, dtype: DType) -> bool:
    processor = builder.processor
    has_permute = processor.is_x86 and width in _PERMUTES and 4 * width <= processor.vector_bytes
    return has_permute and dtype.itemsize == 4


def is_small_table(builder: Builder, size: int, dtype: DType, width: int | None = None) -> bool:
    width = width or builder.lanes.width
    return (
        can_permute(builder, width, dtype) and 0 < size <= min(_MOST_REGISTERS, width // 2) * width
    )


def look_up(builder: Builder, size: int, dtype: DType) -> str:
    """Read a small table. A permutation reads only the low bits of an index."""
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


def look_up_run(builder: Builder, size: int, dtype: DType) -> str:
    """Read elements that all lie within a register's length from the first lane's on."""
    width, type_, indices = builder.lanes.width, builder.type(dtype, True), builder.type(I32, True)
    permute = _PERMUTES[width][dtype.kind != "f"]
    return f"""{{r}}.a = extractelement {indices} {{1}}, i64 0
{{r}}.b = call i32 @llvm.umin(i32 {{r}}.a, i32 {size - width})
{{r}}.p = getelementptr {builder.type(dtype)}, ptr {{0}}, i32 {{r}}.b
{{r}}.t = load {type_}, ptr {{r}}.p, align 4
{{r}}.c = insertelement {indices} poison, i32 {{r}}.b, i64 0
{{r}}.d = shufflevector {indices} {{r}}.c, {indices} poison, {indices} zeroinitializer
{{r}}.i = sub {indices} {{1}}, {{r}}.d
call {type_} @llvm.x86.{permute}({type_} {{r}}.t, {indices} {{r}}.i)"""


def _addresses(builder: Builder, dtype: DType) -> list[str]:
    """Lines that name each lane's address. Two indices at a time leave the vector registers."""
    width, element = builder.lanes.width, builder.type(dtype)
    pairs = f"<{width // 2} x i64>"
    lines = [f"{{r}}.w = bitcast {builder.type(I32, True)} {{1}} to {pairs}"]
    for i in range(0, width, 2):
        lines += [
            f"{{r}}.d{i} = extractelement {pairs} {{r}}.w, i64 {i // 2}",
            # If LLVM knows that the indices are small, it forgets to cut the pair's upper one off.
            f'{{r}}.e{i} = call i64 asm "", "=r,0"(i64 {{r}}.d{i}) {_PURE}',
            f"{{r}}.l{i} = trunc i64 {{r}}.e{i} to i32",
            f"{{r}}.h{i} = ashr i64 {{r}}.e{i}, 32",
            f"{{r}}.p{i} = getelementptr {element}, ptr {{0}}, i32 {{r}}.l{i}",
            f"{{r}}.p{i + 1} = getelementptr {element}, ptr {{0}}, i64 {{r}}.h{i}",
        ]
    return lines


def _for_all_lanes(builder: Builder, dtype: DType) -> tuple[str, str]:
    """The line that names all lanes' addresses, and the operands of an intrinsic that uses them."""
    line = (
        f"{{r}}.p = getelementptr {builder.type(dtype)}, ptr {{0}}, {builder.type(I32, True)} {{1}}"
    )
    return line, f"{builder.vector('ptr')} {{r}}.p, i32 1, {builder.vector('i1')} splat (i1 true)"


def gather(builder: Builder, dtype: DType) -> str:
    type_, element = builder.type(dtype, True), builder.type(dtype)
    if builder.processor.has_gather:
        line, operands = _for_all_lanes(builder, dtype)
        return f"{line}\ncall {type_} @llvm.masked.gather({operands}, {type_} poison)"
    lines, found = _addresses(builder, dtype), "poison"
    for i in range(builder.lanes.width):
        lines += [
            f"{{r}}.x{i} = load {element}, ptr {{r}}.p{i}, align {dtype.itemsize}",
            f"{{r}}.v{i} = insertelement {type_} {found}, {element} {{r}}.x{i}, i64 {i}",
        ]
        found = f"{{r}}.v{i}"
    return "\n".join([*lines, f"bitcast {type_} {found} to {type_}"])


def records(builder: Builder, dtype: DType) -> str:
    """Read four neighbours for each lane, whose index is the first one's. `field` picks from that.

    Its value has four registers, in which each group of four lanes holds one lane's neighbours.
    """
    width, element = builder.lanes.width, builder.type(dtype)
    lines, length = _addresses(builder, dtype), 4
    order = [4 * group + k for k in range(4) for group in range(width // 4)]
    lines += (f"{{r}}.x{i} = load <4 x {element}>, ptr {{r}}.p{i}, align 4" for i in order)
    names = [f"{{r}}.x{i}" for i in order]
    while len(names) > 1:
        pairs, type_ = zip(names[::2], names[1::2], strict=True), f"<{length} x {element}>"
        names, length = [f"{x}.j" for x in names[::2]], 2 * length
        lines += (f"{a}.j = {_patterns.shuffle(type_, a, b, range(length))}" for a, b in pairs)
    return "\n".join(
        [*lines, f"bitcast <{length} x {element}> {names[0]} to <{length} x {element}>"]
    )


def field(builder: Builder, dtype: DType, number: int) -> str:
    """One of the four neighbours for each lane, from the value of `records`."""
    width, type_ = builder.lanes.width, builder.type(dtype, True)
    whole, groups = f"<{4 * width} x {builder.type(dtype)}>", range(0, width, 4)
    parts = (range(k * width, (k + 1) * width) for k in range(4))
    lines = [
        f"{{r}}.r{k} = {_patterns.shuffle(whole, '{0}', 'poison', x)}" for k, x in enumerate(parts)
    ]
    woven = [g + (number & 2) + i for g in groups for i in (0, width, 1, width + 1)]
    for k in (0, 2):
        lines.append(
            f"{{r}}.w{k} = {_patterns.shuffle(type_, f'{{r}}.r{k}', f'{{r}}.r{k + 1}', woven)}"
        )
    picks = [g + 2 * (number & 1) + i for g in groups for i in (0, 1, width, width + 1)]
    return "\n".join([*lines, _patterns.shuffle(type_, "{r}.w0", "{r}.w2", picks)])


def scatter(builder: Builder, dtype: DType) -> str:
    """Store a third operand. The template's own value means nothing."""
    type_, element = builder.type(dtype, True), builder.type(dtype)
    if builder.has_mask_registers:
        line, operands = _for_all_lanes(builder, dtype)
        lines = [line, f"call void @llvm.masked.scatter({type_} {{2}}, {operands})"]
    else:
        lines = _addresses(builder, dtype)
        for i in range(builder.lanes.width):
            lines += [
                f"{{r}}.x{i} = extractelement {type_} {{2}}, i64 {i}",
                f"store {element} {{r}}.x{i}, ptr {{r}}.p{i}, align {dtype.itemsize}",
            ]
    return "\n".join([*lines, "add i64 0, 0"])
