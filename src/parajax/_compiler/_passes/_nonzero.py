"""Recognizing `jnp.nonzero`, which `where`, `argwhere` and `unique` use too.

JAX writes it as `cumsum(bincount(cumsum(flags)))`. Element `k` of that is the position of the set
flag that has `k` others before it, or the number of flags if there is no such one.
"""

from .._cost._instructions import running_axis
from .._ir._graph import Op, Region, Value, simple_reducer
from .._ir._writer import as_flag
from ._prune import prune

_LEAST_FLAGS = 32  # fewer may lie in registers


def find_nonzero(graph: Region) -> Region:
    return prune(_rewritten(graph)) if any(map(_flags, graph.walk())) else graph


def _rewritten(region: Region) -> Region:
    def rewritten(op: Op) -> Op:
        if (flags := _flags(op)) is None:
            return op.within(_rewritten)
        return Op("nonzero", [flags], [op.outputs[0].type], outputs=op.outputs)

    return region.with_ops(map(rewritten, region.ops))


def _flags(op: Op) -> Value | None:
    """The flags whose positions it gives."""
    counts = _summed(op)
    counted = counts and _counted(counts.op)
    terms = counted and _summed(_as_natural(counted).op)
    return as_flag(terms) if terms and terms.size >= _LEAST_FLAGS else None


def _summed(op: Op | None) -> Value | None:
    """The line of integers whose running sum it is."""
    if op is None or op.name != "reduce_window" or simple_reducer(op.regions[0]) != "add":
        return None
    terms, start = op.inputs
    is_forward = (running := running_axis(op)) is not None and not running[1]
    return terms if is_forward and _is_line(terms) and _is_all(start, 0) else None


def _counted(op: Op | None) -> Value | None:
    """The line of integers whose `bincount` it is."""
    if op is None or op.name != "scatter" or simple_reducer(op.regions[0]) != "add":
        return None
    bins, indices, updates = op.inputs
    indexed = [op.shape[axis] for axis in op["scattered_dims_to_operand_dims"]]
    is_plain = indexed == [bins.size] and indices.size == updates.size
    return indices if is_plain and _is_all(bins, 0) and _is_all(updates, 1) else None


def _as_natural(value: Value) -> Value:
    """The value as it was before all steps that leave a natural number as it is."""
    while (op := value.op) is not None and op.inputs and _is_line(value):
        first, last = op.inputs[0], op.inputs[-1]
        test = first.made_by("compare") if op.name == "select" else None
        if op.name == "convert" or (op.name == "maximum" and _is_all(last, 0)):
            value = first
        elif (op.name == "maximum" and _is_all(first, 0)) or (
            test
            and test["direction"] == "LT"
            and test.inputs[0] is last
            and _is_all(test.inputs[1], 0)
        ):
            value = last
        else:
            break
    return value


def _is_line(value: Value) -> bool:
    """Whether it has one axis, and integers that can count any array's elements."""
    return len(value.shape) == 1 and value.dtype.kind in "iu" and value.dtype.itemsize >= 4


def _is_all(value: Value, number: int) -> bool:
    return value.bounds == (number, number)
