"""Merging the neighbouring axes of arrays that have many, such as one for each qubit.

Each axis would be a loop of its own, in the code of every operation.
"""

import math
from collections.abc import Sequence

from .._ir._graph import Op, Region, Shape, Type
from .._ir._operations import ELEMENTWISE
from .._ir._terms import Rewriter, Term, add

_MOST_AXES = 5  # that are left as they are


def merge_axes(graph: Region) -> Region:
    def rule(_: Rewriter, op: Op, inputs: list[Term]) -> list[Term] | None:
        if not _has_many_axes(op):
            return None
        if op.name == "dot_general":
            return [_product(op, inputs).reshape(*op.shape)]
        if op.name == "transpose":
            return [_transposed(op, *inputs).reshape(*op.shape)]
        flat = [x.reshape(x.value.size) for x in inputs]
        types = [Type((op.outputs[0].size,), op.outputs[0].dtype)]
        return [add(op.name, flat, types, **op.attributes)[0].reshape(*op.shape)]

    return Rewriter(rule).run(graph) if any(map(_has_many_axes, graph.walk())) else graph


def _has_many_axes(op: Op) -> bool:
    if op.name not in ELEMENTWISE and op.name not in ("dot_general", "transpose"):
        return False
    arrays = (*op.inputs, *op.outputs)
    return any(len(x.shape) > _MOST_AXES for x in arrays) and all(x.size for x in arrays)


def _starts(*lists: Sequence[int]) -> list[list[int]]:
    """Lists of axes that correspond, without those that follow their neighbour in all of them."""
    kept = [i for i in range(len(lists[0])) if not i or any(x[i] != x[i - 1] + 1 for x in lists)]
    return [[x[i] for i in kept] for x in lists]


def _merged(x: Term, *lists: Sequence[int]) -> tuple[Term, list[tuple[int, ...]]]:
    """`x` with an axis from each listed one up to the next, and the lists for that."""
    starts = sorted(axis for own in lists for axis in own)
    ends = [*starts[1:], len(x.shape)] if starts else []
    shape = (math.prod(x.shape[a:b]) for a, b in zip(starts, ends, strict=True))
    return x.reshape(*shape), [tuple(map(starts.index, own)) for own in lists]


def _sizes(x: Term, axes: Sequence[int]) -> Shape:
    return tuple(x.shape[i] for i in axes)


def _transposed(op: Op, x: Term) -> Term:
    x, (order,) = _merged(x, *_starts(op["permutation"]))
    return add("transpose", [x], [Type(_sizes(x, order), x.dtype)], permutation=order)[0]


def _product(op: Op, inputs: list[Term]) -> Term:
    sides, roles = ("lhs", "rhs"), ("batching", "contracting")
    names = [[f"{side}_{role}_dimensions" for side in sides] for role in roles]
    batch, summed = (_starts(*(op[name] for name in pair)) for pair in names)
    factors, attributes, shape = [], dict(op.attributes), list[int]()
    for i, x in enumerate(inputs):
        taken = *op[names[0][i]], *op[names[1][i]]
        free = _starts([axis for axis in range(len(x.shape)) if axis not in taken])
        x, (own_batch, own_summed, own_free) = _merged(x, batch[i], summed[i], *free)
        attributes.update({names[0][i]: own_batch, names[1][i]: own_summed})
        shape += _sizes(x, own_free if i else own_batch + own_free)
        factors.append(x)
    return add("dot_general", factors, [Type(tuple(shape), op.outputs[0].dtype)], **attributes)[0]
