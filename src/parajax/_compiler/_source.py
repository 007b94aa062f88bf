"""From a graph to the LLVM source of its kernel."""

from ._codegen._emitter import Emitter
from ._codegen._memory import Buffer, Memory
from ._codegen._repeats import Repeats
from ._codegen._tensors import Tensor, array_at
from ._cost._tally import tally
from ._ir._graph import Region
from ._ir._maps import ANY_ROWS
from ._llvm import _tasks
from ._llvm._builder import Builder
from ._llvm._lines import Lanes
from ._llvm._target import Processor
from ._llvm._values import POINTER, Expr
from ._rules import RULES
from ._rules._map import block_ratio
from ._runtime import _lapack
from ._runtime._callbacks import KEY_BYTES
from ._runtime._kernel import ENTRY_POINT, Code

_MANY_ARRAYS = 64  # inputs and outputs, from which on the time to compile matters most


def write_code(graph: Region, processor: Processor, lanes: Lanes) -> Code:
    """The graph takes the number of rows, and the inputs. Outside its maps, it has `lanes`.

    A call's buffers are the inputs, the table of constants, the outputs and the scratch memory.
    """
    builder, (rows, *inputs) = Builder(processor, lanes), graph.params
    arrays = sum(len(op.inputs) - 1 + len(op.outputs) for op in graph.walk() if op.name == "map")
    builder.uses.update(op.name for op in graph.walk())
    builder.compact = arrays > _MANY_ARRAYS and not builder.uses["while"]
    buffers = Buffer(
        builder, Expr(builder, POINTER, ["%closure"], False, builder.root), 0, POINTER, False
    )
    memory = Memory(builder, buffers.load(len(inputs)))
    builder.scratch[builder.root] = _tasks.scratch(builder)
    if any(op.calls_back for op in graph.ops):
        memory.table += bytes(KEY_BYTES)
    emitter = Emitter(memory, RULES, repeats := Repeats(graph))
    builder.outlines = builder.compact or repeats.is_long
    arguments: list[Tensor] = [emitter.registers(rows, [_tasks.number(builder)])]
    arguments += (array_at(builder, x, buffers.load(place)) for place, x in enumerate(inputs))
    places = enumerate(graph.results, len(inputs) + 1)
    outputs = [array_at(builder, x, buffers.load(place)) for place, x in places]
    emitter.run_into(graph, arguments, outputs)

    _tasks.define(builder, ENTRY_POINT, builder.root)
    width = 8 * processor.vector_bytes
    attributes = f'nounwind "prefer-vector-width"="{width}" "min-legal-vector-width"="{width}"'
    lines = [*builder.definitions.values(), _tasks.runtime_calls(processor)]
    source = "\n".join([*lines, f"attributes #0 = {{ {attributes} }}"])
    can_fail = any(op.can_fail for op in graph.ops) or _lapack.CALL in builder.definitions
    batch = next((op for op in graph.ops if op.name == "map" and op["length"] == ANY_ROWS), None)
    builder.root.role, ratio = ("group", 0.0) if batch is None else ("plain", block_ratio(batch))
    counted = tally(builder.root, processor.vector_bytes, ratio)
    return Code(memory.scratch, can_fail, counted, source, bytes(memory.table) or b"\0")
