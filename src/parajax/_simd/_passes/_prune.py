"""Removing operations, loop state and branch results that nothing needs."""

from .._graph import CONTROL, Op, Region, Value


def prune(graph: Region) -> None:
    live = set(graph.results)
    _mark(graph, live)
    _sweep(graph, live)


def _mark(region: Region, live: set[Value]) -> None:
    for op in reversed(region.ops):
        if live.isdisjoint(op.outputs):
            continue
        if op.name == "while":
            _mark_loop(op, live)
            continue
        live.update(op.inputs)
        for inner in op.regions:
            if op.name == "case":
                live.update(x for x, y in zip(inner.results, op.outputs, strict=True) if y in live)
            else:
                live.update(inner.results)
            _mark(inner, live)


def _mark_loop(op: Op, live: set[Value]) -> None:
    cond, body = op.regions
    live.update(cond.results)
    _mark(cond, live)
    done: list[int] = []
    while (needed := _needed(op, live)) != done:
        live.update(x for i in needed for x in (op.inputs[i], body.results[i]))
        _mark(body, live)
        done = needed


def _needed(op: Op, live: set[Value]) -> list[int]:
    places = zip(op.outputs, *(region.params for region in op.regions), strict=True)
    return [i for i, values in enumerate(places) if not live.isdisjoint(values)]


def _sweep(region: Region, live: set[Value]) -> None:
    region.ops = [op for op in region.ops if not live.isdisjoint(op.outputs)]
    for op in region.ops:
        if op.name in CONTROL:
            loop = op.name == "while"
            kept = _needed(op, live) if loop else [i for i, x in enumerate(op.outputs) if x in live]
            op.outputs, op.types = [op.outputs[i] for i in kept], [op.types[i] for i in kept]
            for inner in op.regions[loop:]:
                inner.results = [inner.results[i] for i in kept]
            if loop:
                op.inputs, op.shapes = [op.inputs[i] for i in kept], [op.shapes[i] for i in kept]
                for inner in op.regions:
                    inner.params = [inner.params[i] for i in kept]
        for inner in op.regions:
            _sweep(inner, live)
        op.changed()
