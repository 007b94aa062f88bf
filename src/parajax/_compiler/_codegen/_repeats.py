"""Which operations are so often repeated, on other arrays, that they share one function."""

import collections
from collections.abc import Hashable

from .._ir._graph import Op, Region

LEAST_SIZE = 128  # elements, from which on a loop takes far longer than a call
# A shared product fuses with nothing, and packs its factors in each call. So it takes a program
# with so many of them, which would be slow to compile.
_MANY_PRODUCTS = 64
_LEAST_USES = 2


def signature(op: Op) -> tuple[str, Hashable]:
    """All that an operation's code depends on, if its arrays lie in memory."""
    arrays = ((x.dtype, x.varying) for x in (*op.inputs, *op.outputs))
    return op.name, (*op.shapes, *op.types, *arrays, *op.attributes.items())


class Repeats:
    """The repeated operations of a graph. If it `is_long`, its other loops are functions too."""

    def __init__(self, graph: Region) -> None:
        large = [
            op
            for op in graph.walk()
            if op.name in ("butterflies", "dot_general", "transpose")
            and max(x.size for x in (*op.inputs, *op.outputs)) >= LEAST_SIZE
        ]
        self.is_long = sum(op.name == "dot_general" for op in large) > _MANY_PRODUCTS
        counts = collections.Counter(map(signature, large))
        self._ops = {op for op in large if counts[signature(op)] >= _LEAST_USES and self._gains(op)}

    def _gains(self, op: Op) -> bool:
        if op.name == "transpose":  # which is free, unless it undoes a reshape element by element
            return self.is_long and op.inputs[0].made_by("reshape") is not None
        return self.is_long or op.name == "butterflies"

    def __contains__(self, op: object) -> bool:
        return op in self._ops
