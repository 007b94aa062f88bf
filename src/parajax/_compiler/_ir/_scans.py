"""Recognising the loops of `scan`, which read and write one row of some arrays in each step."""

import collections

from ._bounds import counted_steps, counter_step
from ._graph import Op, Value


def counter_place(loop: Op) -> int | None:
    """Which state of a loop counts from zero to a constant, if its condition says no more."""
    cond = loop.regions[0]
    if counted_steps(loop) is None or len(cond.ops) != 1:
        return None
    place, stop = cond.params.index(cond.ops[0].inputs[0]), cond.ops[0].inputs[1].bounds
    is_plain = loop.inputs[place].bounds == (0, 0) and counter_step(loop, place) == 1
    return place if is_plain and stop is not None and stop[0] == stop[1] else None


def is_of_row(op: Op, counter: Value, rows: int) -> bool:
    """Whether a dynamic slice or an update takes just the row with the counter's number.

    Its other starts are moved to zero, since the part is as long as the array there.
    """
    is_update, whole = op.name == "dynamic_update_slice", op.shapes[0]
    if whole[:1] != (rows,) or 0 in whole or op.inputs[1 + is_update] is not counter:
        return False
    return (op.shapes[1] if is_update else op.shape) == (1, *whole[1:])


def stacking(loop: Op) -> dict[int, Op]:
    """The states that a loop fills row by row and never reads, each with the update that does."""
    body, place, found = loop.regions[1], counter_place(loop), {}
    if place is None:
        return {}
    uses = collections.Counter([*body.results, *(x for op in body.ops for x in op.uses)])
    for i, (param, result) in enumerate(zip(body.params, body.results, strict=True)):
        write = result.made_by("dynamic_update_slice")
        is_only_use = (
            write is not None and write.inputs[0] is param and uses[param] == uses[result] == 1
        )
        if (
            write is not None
            and is_only_use
            and is_of_row(write, body.params[place], counted_steps(loop) or 0)
        ):
            found[i] = write
    return found
