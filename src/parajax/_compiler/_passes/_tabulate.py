"""Computing `f(table[indices])` as `f(table)[indices]`, where the table is far shorter.

The likelihood of `level[group]` then takes its logarithms once for each group. The operations stay
the same, and so do their bits.
"""

from collections.abc import Iterator
from typing import NamedTuple

from .._cost._instructions import per_element
from .._ir._graph import BOOL, Op, Region, Type, Value
from .._ir._operations import ELEMENTWISE
from ._prune import prune

_LEAST_RATIO = 8  # of the elements that are looked up to those of the table
_SMALL_TABLE = 32  # elements
_LOOKUP, _LOOKUP_IN_SMALL_TABLE = 16, 4  # instructions


class _Lookup(NamedTuple):
    """A value as it could be gathered from a table, and the `cost` of computing it otherwise."""

    gather: Op
    table: Value
    cost: int


def tabulate(graph: Region) -> Region:
    return prune(_tabulated(graph)) if any(map(_is_lookup, graph.walk())) else graph


def _is_lookup(op: Op) -> bool:
    return op.name == "gather" and op.outputs[0].size >= _LEAST_RATIO * op.inputs[0].size


def _tabulated(region: Region) -> Region:
    lookups: dict[Value, _Lookup] = {}

    def rewritten(op: Op) -> Iterator[Op]:
        if _is_lookup(op):
            lookups[op.outputs[0]] = _Lookup(op, op.inputs[0], 0)
        arrays = [x for x in op.inputs if x.shape]
        found = [lookups[x] for x in arrays if x in lookups]
        if (
            op.name not in ELEMENTWISE
            or not found
            or len(found) < len(arrays)
            or not all(_are_alike(x.gather, found[0].gather) for x in found)
        ):
            yield op.within(_tabulated)
            return
        (gather, like, _), (output,) = found[0], op.outputs
        inputs = [lookups[x].table if x.shape else x for x in op.inputs]
        yield (on_table := Op(op.name, inputs, [Type(like.shape, output.dtype)], op.attributes))
        (table,), cost = on_table.outputs, per_element(op.name) + sum(x.cost for x in found)
        is_small = table.size <= _SMALL_TABLE and output.dtype.itemsize == 4
        if output.dtype != BOOL and cost >= (_LOOKUP_IN_SMALL_TABLE if is_small else _LOOKUP):
            types = [Type(gather.shape, output.dtype)]
            op, cost = (
                gather.but(inputs=[table, gather.inputs[1]], types=types, outputs=[output]),
                0,
            )
        lookups[output] = _Lookup(gather, table, cost)
        yield op

    return region.with_ops(new for op in region.ops for new in rewritten(op))


def _are_alike(a: Op, b: Op) -> bool:
    return (a.inputs[1], a.shapes, a.attributes) == (b.inputs[1], b.shapes, b.attributes)
