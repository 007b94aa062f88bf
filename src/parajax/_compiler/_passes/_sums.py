"""Summing over the rows as early as possible.

A row's share in the gradient of a shared table is zero but for a few entries, and that of a shared
matrix is a product of two vectors. Both are cheap to add up. So the linear steps that follow them
are taken once, on their sum, which the operation `over_rows` stands for.
"""

import collections
from collections.abc import Container, Sequence

from .._cost._instructions import update_of
from .._ir._graph import Op, Region, Type, Value, simple_reducer
from .._ir._indices import WINDOW_ATTRIBUTES
from .._ir._operations import MOVES
from .._ir._terms import Rewriter, Term, add, combining
from ._increments import find_zeros

_LEAST_SIZE, _LEAST_RATIO = 256, 8  # of an array, and of its size to a row's part in it


def sum_early(graph: Region, mapped: Sequence[bool], mapped_outputs: Sequence[bool]) -> Region:
    if all(mapped_outputs):
        return graph
    own = {x for x, is_mapped in zip(graph.params, mapped, strict=False) if is_mapped}
    users: dict[Value, list[Op | None]] = collections.defaultdict(list)
    for op in graph.ops:
        own.update(() if own.isdisjoint(op.uses) else op.outputs)
        for value in op.uses:
            users[value].append(op)
    for value, is_mapped in zip(graph.results, mapped_outputs, strict=True):
        users[value] += [None] * is_mapped
    zeros = find_zeros(graph, set())
    roots = {op for op in graph.ops if _is_cheap_to_sum(op, own, zeros)}
    while roots:
        sums: dict[Value, set[Op]] = {}  # each value that follows from roots alone, with those
        for op in graph.ops:
            if op in roots:
                sums[op.outputs[0]] = {op}
            elif own.intersection(op.inputs) <= sums.keys() and is_linear(op, own, zeros):
                sums[op.outputs[0]] = set().union(*(sums.get(x, ()) for x in op.inputs))
        is_needed_by_row = (
            x
            for x in sums
            if not all(op and op not in roots and op.outputs[0] in sums for op in users[x])
        )
        if not (spoilt := set().union(*(sums[x] for x in is_needed_by_row))):
            break
        roots -= spoilt
    # The sum of a product can be transposed for free.
    roots = {
        op
        for op in roots
        if op.name != "dot_general" or not _is_only_transposed(op.outputs[0], users)
    }

    def rule(rewriter: Rewriter, op: Op, inputs: list[Term]) -> list[Term] | None:
        if op not in roots:
            return None
        if op.name == "dynamic_update_slice":
            return add("over_rows", [_as_scatter(*inputs)], op.types)
        attributes = op.attributes | ({"is_summed": True} if op.name == "scatter" else {})
        terms = add(op.name, inputs, op.types, list(map(rewriter.copy, op.regions)), **attributes)
        return add("over_rows", terms, op.types)

    return Rewriter(rule).run(graph) if roots else graph


def _is_cheap_to_sum(op: Op, own: set[Value], zeros: set[Value]) -> bool:
    if len(op.outputs) != 1 or op.outputs[0] not in own or op.outputs[0].dtype.kind != "f":
        return False
    if op.name == "dot_general":
        parts = op.inputs if own.issuperset(op.inputs) else op.outputs
    elif op.name == "dynamic_update_slice" or (op.name == "scatter" and _adds(op)):
        parts = [update_of(op)] if op.inputs[0] in zeros else op.outputs
    else:
        return False
    return op.outputs[0].size >= max(_LEAST_SIZE, *(_LEAST_RATIO * x.size for x in parts))


def _adds(op: Op) -> bool:
    return simple_reducer(op.regions[0]) == "add"


def is_linear(op: Op, own: set[Value], zeros: Container[Value]) -> bool:
    """Whether it has inputs from the row, and their sum gives the sum of its results."""
    moving = [x in own for x in op.inputs]
    if not any(moving) or len(op.outputs) != 1 or op.captures:
        return False
    if op.name in ("multiply", "dot_general"):
        return not all(moving)
    if op.name in ("divide", "gather"):
        return not moving[1] and (op.name == "gather" or op.outputs[0].dtype.kind == "f")
    terms = op.inputs
    if op.name == "select" or (op.name == "scatter" and _adds(op)):
        fixed = int(op.name == "scatter")
        terms = [x for i, x in enumerate(terms) if i != fixed]
        if moving[fixed]:
            return False
    elif op.name not in (*MOVES, "add", "subtract", "negate", "concatenate", "pad") and not (
        op.name == "reduce" and _adds(op)
    ):
        return False
    return all(x in own or x in zeros for x in terms)


def _is_only_transposed(value: Value, users: dict[Value, list[Op | None]]) -> bool:
    return all(op and op.name == "transpose" and not users[op.outputs[0]] for op in users[value])


def _as_scatter(zeros: Term, part: Term, *starts: Term) -> Term:
    axes = tuple(range(len(zeros.shape)))
    first, *others = (
        x("maximum", 0)("minimum", min(n - size, 2 ** (8 * x.dtype.itemsize - 1) - 1)).reshape(1)
        for x, n, size in zip(starts, zeros.shape, part.shape, strict=True)
    )
    layout = dict(zip(WINDOW_ATTRIBUTES["scatter"], (axes, (), (), (), axes), strict=True))
    inputs, types = [zeros, first.join(0, *others), part], [Type(zeros.shape, zeros.dtype)]
    return add(
        "scatter",
        inputs,
        types,
        [combining(zeros, "add")],
        index_vector_dim=0,
        is_summed=True,
        **layout,
    )[0]
