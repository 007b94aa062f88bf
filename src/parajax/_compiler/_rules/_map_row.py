"""The row engine's task. A row is read and written where it lies, with the lanes along it."""

from .._codegen import _index
from .._codegen._emitter import Emitter
from .._codegen._index import Index
from .._ir._graph import Region
from ._map_sums import Reduction, ScatterReduction, scattered, uses_in
from ._map_tasks import Work, anywhere, materialized_together


def write_task(emitter: Emitter, work: Work) -> None:
    builder, body = emitter.builder, work.body.with_params([])
    uses = uses_in(body)
    scatters = {i: op for i in work.sums if (op := scattered(body.results[i], uses))}
    reductions = {
        i: ScatterReduction(emitter, total, scatters[i]) if i in scatters else Reduction(total)
        for i, total in work.sums.items()
    }
    groups = [scatters[i].inputs[1:] if i in scatters else [x] for i, x in enumerate(body.results)]
    ops = [op for op in body.ops if op not in scatters.values()]
    region = Region([], ops, [x for group in groups for x in group])

    def compute(row: Index) -> None:
        builder.scope.role = "group"
        emitter.arrays.update({x: batch.read(builder, x, row) for x, batch in work.inputs.items()})
        arrays = iter(materialized_together(emitter, emitter.run(region, [])))
        for place, group in enumerate(groups):
            if place in reductions:
                reductions[place].add([next(arrays) for _ in group], builder.active)
            else:
                work.outputs[place].write(row, next(arrays))

    with builder.loop() as go_on_if:
        start, stop = work.stripes.claim(builder)
        go_on_if(start < stop)
        _index.repeat(builder, anywhere(start), anywhere(stop), compute, expected=work.groups)
