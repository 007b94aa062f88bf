"""The SIMD engine's task where the rows are counted, all take one time, and none is summed.

Each step then has a row in each lane. The last may repeat some rows of the one before.
"""

from .._codegen import _index
from .._codegen._emitter import Emitter
from .._codegen._index import Index
from .._codegen._transfer import Operand
from .._ir._graph import Value
from .._llvm._spreading import Share
from ._map_simd import MOST_INLINE_OPERANDS
from ._map_tasks import Batches, materialized_together

_MOST_DIRECT = 32  # elements of a row, which go between memory and registers with no copy


def write_task(emitter: Emitter, batches: Batches, rows: int, share: Share) -> None:
    builder, (body, inputs, outputs) = emitter.builder, batches
    arrays = [*inputs.items(), *((body.results[i], batch) for i, batch in outputs.items())]

    def is_direct(value: Value, outer: int) -> bool:
        return value.size == outer <= _MOST_DIRECT

    outlined = sum(not is_direct(x, batch.outer) for x, batch in arrays) > MOST_INLINE_OPERANDS

    def compute(group: Index) -> None:
        first = _index.clamp(builder, group * builder.lanes.total, rows - builder.lanes.total)
        for value, batch in inputs.items():
            if is_direct(value, batch.outer):
                emitter.arrays[value] = batch.load(emitter, value, first)
                continue
            operand = Operand(emitter, value, batch, outlined=outlined)
            emitter.arrays[value] = staged = operand.stage()
            operand.copy(first, None, inward=True)
            staged.buffer.touch()
        results = materialized_together(emitter, emitter.run(body.with_params([]), []))
        for place, batch in outputs.items():
            if is_direct(value := body.results[place], batch.outer):
                batch.store(first, emitter.reusable(results[place]))
                continue
            operand = Operand(emitter, value, batch, outlined=outlined)
            operand.hold(results[place])
            operand.copy(first, None, inward=False)

    _index.repeat(builder, 0, -(-rows // builder.lanes.total), compute, share=share)
