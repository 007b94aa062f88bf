"""Passes over the graph, and the order in which they run."""

from collections.abc import Container

from .._graph import Region
from ._branches import recover_branches
from ._order import delay_updates, mark_fusable_products
from ._prune import prune
from ._simplify import simplify

_MOST_ROUNDS = 4


def optimize(graph: Region, elementwise: Container[str]) -> Region:
    size = None
    for _ in range(_MOST_ROUNDS):  # a round sees which loop state the last one left unchanged
        graph = simplify(graph, elementwise)
        prune(graph)
        before, size = size, sum(1 + len(op.outputs) for op in graph.walk())
        if size == before or not any(op.regions for op in graph.ops):
            break
    recover_branches(graph)
    delay_updates(graph)
    mark_fusable_products(graph)
    return graph
