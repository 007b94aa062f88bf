"""The row engine's loop over rows. A row is read and written where the caller has it."""

from .._codegen import _index
from .._codegen._emitter import Emitter
from .._codegen._index import Index
from .._codegen._memory import advance
from .._codegen._stripes import anywhere, array_at, claim, materialized_together, run_shared
from .._codegen._tensors import Stored
from .._codegen._transfer import caller_array
from .._ir._graph import I32, I64, Value
from .._ir._program import Program
from ._map_sums import Reduction


def write_one_row(emitter: Emitter, program: Program) -> None:
    builder, (number, *params) = emitter.builder, program.graph.params
    rest = run_shared(emitter, program)
    used, outputs = set(rest.captures()), list(enumerate(rest.results, len(params) + 1))
    totals = {
        place: Reduction(emitter, value, caller_array(builder, place), by_lane=False)
        for (place, value), mapped_outputs in zip(outputs, program.mapped_outputs, strict=True)
        if not mapped_outputs
    }

    def row_of(value: Value, place: int, row: Index) -> Stored:
        pointer = advance(
            builder, caller_array(builder, place), row, value.size * value.dtype.itemsize
        )
        return array_at(builder, value, pointer)

    def compute(row: Index) -> None:
        own = _index.scalar(builder, row)
        emitter.arrays[number] = emitter.registers(
            number, [(own + builder.argument("%offset", I64)).to(I32)]
        )
        for place, (value, mapped) in enumerate(zip(params, program.mapped, strict=True)):
            if mapped and value in used:
                emitter.arrays[value] = row_of(value, place, row)
        arrays = materialized_together(emitter, emitter.run(rest, []))
        for (place, value), array in zip(outputs, arrays, strict=True):
            if place in totals:
                totals[place].add([array], builder.active)
            else:
                row_of(value, place, anywhere(own + shift)).fill(array)

    with builder.loop() as go_on_if:
        start, stop, shift = claim(builder)
        go_on_if(start < stop)
        _index.repeat(builder, anywhere(start), anywhere(stop), compute)
    for total in totals.values():
        total.finish()
