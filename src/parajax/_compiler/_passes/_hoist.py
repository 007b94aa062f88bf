"""Moving what depends on no row out of a map, so that it runs once and not on each thread."""

import math
from collections.abc import Iterator

from .._cost._instructions import op_cost
from .._ir._graph import Op, Region, Value
from .._ir._indices import WINDOW_ATTRIBUTES, indices_of
from .._ir._operations import ELEMENTWISE, MOVES, REDUCTIONS

# An array of this size comes from beyond a core's own cache, and a few instructions take less time.
_LARGE_BYTES, _FEW = 1 << 18, 4


def hoist_shared(region: Region) -> Region:
    return region.with_ops(new for op in region.ops for new in _hoisted(op.within(hoist_shared)))


def _hoisted(op: Op) -> Iterator[Op]:
    if op.name != "map":
        yield op
        return
    (body,) = op.regions
    from_rows, stays = set(body.params), set[Op]()
    for inner in body.ops:
        if not from_rows.isdisjoint(inner.uses):
            stays.add(inner)
            from_rows.update(inner.outputs)
    if math.prod(op["lanes"]) == 1:
        stays |= _cheaper_than_memory(body, stays)
    yield from (x for x in body.ops if x not in stays)
    yield op.but(regions=[body.with_ops(x for x in body.ops if x in stays)])


def _cheaper_than_memory(body: Region, of_rows: set[Op]) -> set[Op]:
    """The shared operations that each row had better fuse into its own loops."""
    found, needed_whole = set[Op](), set[Value](body.results)
    for op in reversed(body.ops):
        if op not in of_rows and needed_whole.isdisjoint(op.outputs) and _is_light(op):
            found.add(op)
        else:
            needed_whole.update(x for x in op.uses if op not in of_rows or not _fuses(op, x))
    return found


def _is_light(op: Op) -> bool:
    if op.name not in (*ELEMENTWISE, *MOVES) and "is_index" not in op.attributes:
        return False
    (output,) = op.outputs
    return 4 * output.size >= _LARGE_BYTES and op_cost(op) <= _FEW * output.size


def _fuses(op: Op, value: Value) -> bool:
    """Whether an operation reads each element of `value` once, within its own loop."""
    if op.name in WINDOW_ATTRIBUTES:
        return value is not op.inputs[0] or value is indices_of(op)
    return op.name in (*ELEMENTWISE, *REDUCTIONS) or "is_index" in op.attributes
