"""The row engine's task. A row is read and written where it lies, with the lanes along it."""

from .._codegen import _index
from .._codegen._emitter import Emitter
from .._codegen._index import Index
from .._codegen._memory import advance
from .._codegen._tensors import Stored, array_at
from .._ir._graph import Value
from .._llvm._values import Expr
from ._map_sums import Reduction
from ._map_tasks import Work, anywhere, materialized_together


def write_task(emitter: Emitter, work: Work) -> None:
    builder, body = emitter.builder, work.body.with_params([])
    reductions = {place: Reduction(x) for place, x in work.sums.items()}

    def row_of(value: Value, first: Expr, row: Index) -> Stored:
        pointer = advance(builder, first, row, value.size * value.dtype.itemsize)
        return array_at(builder, value, pointer)

    def compute(row: Index) -> None:
        emitter.arrays.update({x: row_of(x, first, row) for x, first in work.inputs.items()})
        for place, array in enumerate(materialized_together(emitter, emitter.run(body, []))):
            if place in reductions:
                reductions[place].add([array], builder.active)
            else:
                row_of(body.results[place], work.outputs[place], row).fill(array)

    with builder.loop() as go_on_if:
        start, stop = work.stripes.claim(builder)
        go_on_if(start < stop)
        _index.repeat(builder, anywhere(start), anywhere(stop), compute)
