"""The text of the function that computes rows, and what it needs besides the user's arrays."""

from typing import NamedTuple

from ._callbacks import KEY_BYTES
from ._emitter import Emitter
from ._lanes._builder import Builder, Lanes
from ._lanes._memory import Memory
from ._llvm import Processor
from ._one_row import write_one_row
from ._program import Program
from ._rows import write_across_rows
from ._rules import RULES
from ._transfer import caller_array

# The buffers are the inputs, the table of constants, the outputs and the scratch memory. The
# result is 1 if a row has an error, and 2 if the call was ended. The kernel polls the 32-bit number
# at `%stop`, and calls `@attend` if that is set.
SIGNATURE = (
    "ptr %buffers, ptr %cursor, ptr %stop, i64 %stride, i64 %stripe, i64 %end, i64 %offset, "
    "i1 %packed"
)
_MANY_ARRAYS = 64  # inputs and outputs, from which on the time to compile matters most


class Source(NamedTuple):
    text: str  # defines `@rows`
    table: bytes
    scratch_bytes: int


def write_rows(program: Program, processor: Processor, lanes: Lanes) -> Source:
    builder = Builder(processor, lanes)
    count = len(program.mapped)
    scratch, table = (caller_array(builder, i) for i in (count + len(program.by_row) + 1, count))
    memory = Memory(builder, scratch, table)
    if program.calls_back:
        memory.table += bytes(KEY_BYTES)
    builder.compact = sum(program.mapped) + sum(program.by_row) > _MANY_ARRAYS and not any(
        op.name == "while" for op in program.graph.walk()
    )
    (write_one_row if builder.one_row else write_across_rows)(Emitter(memory, RULES), program)
    head = f"define internal i32 @rows({SIGNATURE}) noinline #0"
    function = f"{head} {{\nentry:\n{builder.body()}\nret i32 0\n}}"
    text = "\n".join([function, *builder.definitions.values()])
    return Source(text, bytes(memory.table), memory.scratch_bytes)
