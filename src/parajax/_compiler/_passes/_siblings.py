"""Joining the reductions of one large array, which then take one pass over its memory."""

import collections
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from .._ir._graph import Op, Region, Type, Value, simple_reducer
from .._ir._operations import ELEMENTWISE, LARGE_SIZE, MOVES
from .._ir._ordering import in_order

_MOST_JOINED = 6  # each needs registers of its own
_MOST_SOURCES = 16


def join_siblings(region: Region) -> Region:
    ops = [new for op in region.ops for new in _as_reduction(op.within(join_siblings))]
    # Reductions with as many others before them cannot depend on each other.
    levels: dict[Value, int] = {}
    sources: dict[Value, frozenset[Value]] = {}
    families: dict[Hashable, list[tuple[list[Op], set[Value]]]] = collections.defaultdict(list)
    for op in ops if sum(map(_is_large_reduction, ops)) > 1 else ():
        level, is_large = (
            max((levels.get(x, 0) for x in op.uses), default=0),
            _is_large_reduction(op),
        )
        levels.update(dict.fromkeys(op.outputs, level + is_large))
        read = frozenset().union(*(sources.get(x, [x]) for x in op.inputs if x.size >= LARGE_SIZE))
        if op.name in (*ELEMENTWISE, *MOVES) and len(read) <= _MOST_SOURCES:
            sources[op.outputs[0]] = read or frozenset(op.outputs)
        elif is_large:
            known = families[level, op.shapes[0], op["dimensions"], op.outputs[0].dtype.itemsize]
            fitting = (x for x in known if len(x[0]) < _MOST_JOINED and x[1] & read)
            if (family := next(fitting, None)) is None:
                known.append(family := ([], set()))
            family[0].append(op)
            family[1].update(read)
    ranks = {op: float(i) for i, op in enumerate(ops)}
    joined = [x for known in families.values() for x, _ in known if len(x) > 1]
    for siblings in joined:
        ranks[_joined(siblings)] = max(ranks.pop(op) for op in siblings)
    return region.with_ops(in_order(ranks) if joined else ops)


def _is_large_reduction(op: Op) -> bool:
    is_large = op.name == "reduce" and op.inputs[0].size >= max(LARGE_SIZE, 16 * op.outputs[0].size)
    return is_large and simple_reducer(op.regions[0]) is not None


def _as_reduction(op: Op) -> Iterator[Op]:
    """A product of two long vectors as the sum of their elements' products."""
    if not (
        op.name == "dot_general"
        and op.outputs[0].size == 1
        and op.inputs[0].size >= LARGE_SIZE
        and op.outputs[0].dtype.kind == "f"
        and op.inputs[0].type
        == op.inputs[1].type
        == Type((op.inputs[0].size,), op.outputs[0].dtype)
    ):
        yield op
        return
    scalar = op.outputs[0].type
    yield (terms := Op("multiply", op.inputs, [op.inputs[0].type]))
    yield (zero := Op("constant", [], [scalar], {"value": np.zeros(*scalar)}))
    inputs, region = [*terms.outputs, *zero.outputs], _reducers(["add"], [scalar])
    yield Op("reduce", inputs, [scalar], {"dimensions": (0,)}, [region], outputs=op.outputs)


def _reducers(names: Sequence[str], types: Sequence[Type]) -> Region:
    params = [Value((), dtype) for _ in range(2) for _, dtype in types]
    ops = [Op(name, params[i :: len(names)], [params[i].type]) for i, name in enumerate(names)]
    return Region(params, ops, [op.outputs[0] for op in ops])


def _joined(siblings: Sequence[Op]) -> Op:
    types = [op.types[0] for op in siblings]
    region = _reducers([simple_reducer(op.regions[0]) or "" for op in siblings], types)
    return Op(
        "reduce",
        [op.inputs[k] for k in range(2) for op in siblings],
        types,
        {"dimensions": siblings[0]["dimensions"]},
        [region],
        [op.shapes[k] for k in range(2) for op in siblings],
        [op.outputs[0] for op in siblings],
    )
