"""Removing operations, loop state and branch results that nothing needs."""

from .._ir._graph import Op, Region, Value, grouped_by_array
from .._ir._operations import CONTROL

# Counted from the end, the outputs that hold vectors, whose signs may differ from LAPACK's.
_VECTORS = {"syevd": slice(-3, -2), "gesdd": slice(-3, -1)}


def drop_unused(graph: Region) -> Region:
    """Remove what the user's results do not depend on. As in XLA, that includes an `error_if`."""
    return _Pruner(keep_errors=False).run(graph)


def prune(graph: Region) -> Region:
    """Remove what other passes have left unused, but nothing that can raise."""
    return _Pruner(keep_errors=True).run(graph)


class _Pruner:
    def __init__(self, keep_errors: bool) -> None:
        self._keep_errors = keep_errors
        self._live: set[Value] = set()

    def run(self, graph: Region) -> Region:
        self._live.update(graph.results)
        self._mark(graph)
        return self._sweep(graph)

    def _stays(self, op: Op) -> bool:
        has_effect = op.can_fail if self._keep_errors else op.calls_back
        return has_effect or not self._live.isdisjoint(op.outputs)

    def _mark(self, region: Region) -> None:
        live = self._live
        for op in filter(self._stays, reversed(region.ops)):
            if op.name == "while":
                self._mark_loop(op)
                continue
            live.update(op.inputs)
            for inner in op.regions:
                kept = self._kept(op) if op.name == "case" else range(len(inner.results))
                live.update(inner.results[i] for i in kept)
                self._mark(inner)

    def _mark_loop(self, op: Op) -> None:
        cond, body = op.regions
        self._live.update(cond.results)
        self._mark(cond)
        done = None
        while (needed := self._kept(op)) != done:
            self._live.update(x for i in needed for x in (op.inputs[i], body.results[i]))
            self._mark(body)
            done = needed

    def _kept(self, op: Op) -> list[int]:
        """The places of a loop's or a branch's results that are needed, inside or out."""
        places = zip(op.outputs, *(x.params for x in op.regions if x.params), strict=True)
        return [i for i, values in enumerate(places) if not self._live.isdisjoint(values)]

    def _sweep(self, region: Region) -> Region:
        return region.with_ops(
            self._narrowed(op) if op.name in CONTROL else op.within(self._sweep)
            for op in filter(self._stays, region.ops)
        )

    def _narrowed(self, op: Op) -> Op:
        kept, loop = self._kept(op), op.name == "while"

        def pick(values: list[Value]) -> list[Value]:
            return [values[i] for i in kept] if values else []

        regions = [
            Region(
                pick(x.params), self._sweep(x).ops, x.results if loop and not i else pick(x.results)
            )
            for i, x in enumerate(op.regions)
        ]
        inputs, outputs = pick(op.inputs) if loop else op.inputs, pick(op.outputs)
        return Op(op.name, inputs, [x.type for x in outputs], op.attributes, regions, None, outputs)


def skip_unused_vectors(graph: Region) -> Region:
    """Tell `eigh` and `svd` whether anything reads their vectors."""
    used = {*graph.results, *(x for op in graph.walk() for x in op.inputs)}
    used.update(x for op in graph.walk() for region in op.regions for x in region.results)

    def marked(op: Op) -> Op:
        if op.name not in _VECTORS:
            return op.within(lambda region: region.with_ops(map(marked, region.ops)))
        wanted = op["mode"] != ord("N") and any(
            not used.isdisjoint(parts)
            for parts in grouped_by_array(op, [*op.inputs, *op.outputs])[_VECTORS[op.name]]
        )
        return op.but(attributes={**op.attributes, "vectors": wanted})

    return graph.with_ops(map(marked, graph.ops))
