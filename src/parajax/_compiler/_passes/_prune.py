"""Removing operations, loop state and branch results that nothing needs."""

import math

from .._ir._graph import Op, Region, Shape, Type, Value
from .._ir._operations import CONTROL
from .._ir._terms import with_axis

_MOST_SELECTED = 32  # elements; each new one is compared with all of them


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


def shorten_sorts(region: Region) -> Region:
    """Let a sort give only its first few elements, if no others are read, as in `top_k`."""
    ops = [op.within(shorten_sorts) for op in region.ops]
    sorts = {x: op for op in ops if op.name == "sort" for x in op.outputs}
    needed = {sorts[x]: math.inf for x in region.results if x in sorts}
    for op in ops:
        for sort in (sorts[x] for x in op.uses if x in sorts):
            axis, end = sort["dimension"], math.inf
            if op.name == "slice" and op.shapes[0] == sort.shape:
                end = op["start_indices"][axis] + (op.shape[axis] - 1) * op["strides"][axis] + 1
            needed[sort] = max(needed.get(sort, 0), end)
    shorter: dict[Value, tuple[Value, Shape]] = {}

    def shortened(op: Op) -> Op:
        if op.name == "slice" and op.inputs[0] in shorter:
            value, shape = shorter[op.inputs[0]]
            return op.but(inputs=[value], shapes=[shape])
        if op not in needed or needed[op] > min(_MOST_SELECTED, op.shape[op["dimension"]] / 8):
            return op
        shape = with_axis(op.shape, op["dimension"] % len(op.shape), int(needed[op]))
        new = op.but(types=[Type(shape, x.dtype) for x in op.outputs], outputs=None)
        shorter.update((old, (x, shape)) for old, x in zip(op.outputs, new.outputs, strict=True))
        return new

    return region.with_ops(map(shortened, ops))
