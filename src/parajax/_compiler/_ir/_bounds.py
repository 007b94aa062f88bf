"""The range of each integer and flag, which decides comparisons and the length of short loops."""

from collections.abc import Sequence

import numpy as np

from ._graph import Bounds, Op, Region, Value
from ._operations import MOVES


def of_result(op: Op, known: Sequence[Bounds | None]) -> Bounds | None:
    """The bounds of an operation's only output, given those of its inputs."""
    dtype = op.outputs[0].dtype
    if dtype.kind not in "biu":
        return None
    found = _unchecked(op, known)
    if dtype.kind == "b":
        return found if found and 0 <= found[0] <= found[1] <= 1 else (0, 1)
    if found is None:
        return None
    limits = np.iinfo(dtype)
    return found if limits.min <= found[0] and found[1] <= limits.max else None


def union(parts: Sequence[Bounds | None]) -> Bounds | None:
    known = [part for part in parts if part is not None]
    if not known or len(known) < len(parts):
        return None
    return min(low for low, _ in known), max(high for _, high in known)


def _unchecked(op: Op, known: Sequence[Bounds | None]) -> Bounds | None:
    name = op.name
    if name == "constant":
        return (int(op["value"].min()), int(op["value"].max())) if op["value"].size else None
    if name == "select":
        return {(1, 1): known[1], (0, 0): known[2]}.get(known[0] or (0, 1), union(known[1:]))
    ranges = [x for x in known if x is not None]
    if not ranges or len(ranges) < len(known):
        return None
    (a, b), (c, d) = ranges[0], ranges[-1]
    flags = op.inputs[0].dtype.kind == "b"
    if name in MOVES or name == "convert":
        return a, b
    if name == "compare":
        return _compare(op["direction"], a - d, b - c)
    if name in ("add", "subtract") and not flags:
        return (a + c, b + d) if name == "add" else (a - d, b - c)
    if name == "minimum" or (flags and name == "and"):
        return min(a, c), min(b, d)
    if name == "maximum" or (flags and name == "or"):
        return max(a, c), max(b, d)
    if name == "clamp":
        return min(max(a, ranges[1][0]), c), min(max(b, ranges[1][1]), d)
    return (1 - b, 1 - a) if flags and name == "not" else None


def _compare(direction: str, low: int, high: int) -> Bounds:
    """The bounds of a comparison, from those of the difference of its two sides."""
    always, sometimes = {
        "LT": (high < 0, low < 0),
        "LE": (high <= 0, low <= 0),
        "GT": (low > 0, high > 0),
        "GE": (low >= 0, high >= 0),
        "EQ": (low == high == 0, low <= 0 <= high),
        "NE": (not low <= 0 <= high, not low == high == 0),
    }[direction]
    return int(always), int(sometimes)


def steps(
    loop: Op, state: Sequence[Bounds | None], known: dict[Value, Bounds | None], most: int
) -> tuple[int, bool]:
    """How many steps a loop is sure to take, up to `most`, and whether it then surely ends.

    `state` has the bounds of its inputs, and `known` those of the values that it captures.
    """
    cond, body = loop.regions
    for step in range(most + 1):
        (goes_on,) = _evaluate(cond, state, known)
        if goes_on != (1, 1):
            return step, goes_on == (0, 0)
        state = _evaluate(body, state, known)
    return most, False


def _evaluate(
    region: Region, state: Sequence[Bounds | None], outer: dict[Value, Bounds | None]
) -> list[Bounds | None]:
    known = {**outer, **dict(zip(region.params, state, strict=True))}
    for op in region.ops:
        if len(op.outputs) == 1 and not op.regions:
            known[op.outputs[0]] = of_result(op, list(map(known.get, op.inputs)))
    return list(map(known.get, region.results))


def counter_step(loop: Op, place: int) -> int | None:
    """What each step adds to a carried integer, if that is a constant."""
    body = loop.regions[1]
    add = body.results[place].made_by("add")
    if add is None or body.params[place] not in add.inputs:
        return None
    other = add.inputs[1] if add.inputs[0] is body.params[place] else add.inputs[0]
    return other.bounds[0] if other.bounds and other.bounds[0] == other.bounds[1] else None


def counted_steps(loop: Op) -> int | None:
    """The length of a loop that counts from one constant to another, as `scan` does."""
    cond = loop.regions[0]
    test = cond.results[0].made_by("compare")
    if test is None or test["direction"] != "LT" or test.inputs[0] not in cond.params:
        return None
    place = cond.params.index(test.inputs[0])
    start, stop, step = loop.inputs[place].bounds, test.inputs[1].bounds, counter_step(loop, place)
    if start is None or stop is None or not step or step < 0:
        return None
    return max(-((start[0] - stop[1]) // step), 0)
