"""The LLVM source of a kernel."""

from ._codegen._emitter import Emitter
from ._codegen._memory import Memory
from ._codegen._transfer import caller_array
from ._ir._program import Program
from ._llvm._builder import Builder
from ._llvm._lines import Lanes
from ._llvm._outlining import function_text
from ._llvm._target import Processor
from ._rules import RULES
from ._rules._map_row import write_one_row
from ._rules._map_simd import write_across_rows
from ._runtime._callbacks import KEY_BYTES
from ._runtime._kernel import Code
from ._runtime._threads import ATTEND

# The buffers are the inputs, the table of constants, the outputs and the scratch memory. The
# result is 1 if a row has an error, and 2 if the call was ended. The kernel polls the 32-bit number
# at `%stop`, and calls `@attend` if that is set.
_PARAMETERS = (
    "ptr %buffers, ptr %cursor, i64 %stride, i64 %stripe, i64 %end, i64 %offset, i1 %packed"
)
SIGNATURE = _PARAMETERS.replace("ptr %cursor,", "ptr %cursor, ptr %stop,")
_MANY_ARRAYS = 64  # inputs and outputs, from which on the time to compile matters most


def write_code(program: Program, processor: Processor, lanes: Lanes) -> Code:
    builder = Builder(processor, lanes)
    count = len(program.mapped)
    scratch, table = (
        caller_array(builder, i) for i in (count + len(program.mapped_outputs) + 1, count)
    )
    memory = Memory(builder, scratch, table)
    if program.calls_back:
        memory.table += bytes(KEY_BYTES)
    builder.compact = sum(program.mapped) + sum(program.mapped_outputs) > _MANY_ARRAYS and not any(
        op.name == "while" for op in program.graph.walk()
    )
    (write_one_row if builder.one_row else write_across_rows)(Emitter(memory, RULES), program)
    function = "define internal i32 @rows" + function_text([_PARAMETERS], builder.root, {})
    width = 8 * processor.vector_bytes
    attributes = f'nounwind "prefer-vector-width"="{width}" "min-legal-vector-width"="{width}"'
    lines = [function, *builder.definitions.values(), _entry_point(processor)]
    source = "\n".join([*lines, f"attributes #0 = {{ {attributes} }}"])
    return Code(memory.scratch_bytes, program.can_fail, source, bytes(memory.table) or b"\0")


def _entry_point(processor: Processor) -> str:
    """`@enter` flushes subnormal numbers to zero, as XLA's threads do. `@attend` pauses that."""
    return f"""
define i32 @enter({SIGNATURE}) noinline #0 {{
{_in_mode(processor, f"@rows(ptr %stop, {_PARAMETERS})", flush=True)}
}}
declare i32 @{ATTEND}(ptr)
define internal i32 @attend(ptr %stop) cold noinline #0 {{
{_in_mode(processor, f"@{ATTEND}(ptr %stop)", flush=False)}
}}"""


def _in_mode(processor: Processor, call: str, *, flush: bool) -> str:
    """The body of a function that makes one call, with or without flushing."""
    bits = 0x8040 if processor.is_x86 else 1 << 24
    change = f"or {{}} %mode, {bits}" if flush else f"and {{}} %mode, {~bits}"
    if processor.is_x86:
        save = (
            "%old = alloca i32\n%new = alloca i32\ncall void @llvm.x86.sse.stmxcsr(ptr %old)\n"
            f"%mode = load i32, ptr %old\n%changed = {change.format('i32')}\n"
            "store i32 %changed, ptr %new\ncall void @llvm.x86.sse.ldmxcsr(ptr %new)"
        )
        restore = "call void @llvm.x86.sse.ldmxcsr(ptr %old)"
    else:
        save = (
            f"%mode = call i64 @llvm.aarch64.get.fpcr()\n%changed = {change.format('i64')}\n"
            "call void @llvm.aarch64.set.fpcr(i64 %changed)"
        )
        restore = "call void @llvm.aarch64.set.fpcr(i64 %mode)"
    return f"{save}\n%status = call i32 {call}\n{restore}\nret i32 %status"
