"""The last touches before code is written: the order of updates, and fused multiplications."""

import collections

from .._graph import CONTROL, MOVES, UPDATES, Op, Region, Value, origin

_WORTH_MOVING = 32  # elements


def delay_updates(region: Region) -> None:
    """Let all reads of an array come before its update, which then needs no copy."""
    for op in list(region.ops):
        for inner in op.regions:
            delay_updates(inner)
        if op.name in (*UPDATES, *CONTROL):
            changed = {origin(x) for x in op.outputs if x.size > _WORTH_MOVING}
            old = {x for x in op.uses() if x.size > _WORTH_MOVING and origin(x) in changed}
            if old:
                _delay(op, old, region)


def _delay(update: Op, old: set[Value], region: Region) -> None:
    start = region.ops.index(update)
    waiting, behind = set(update.outputs), [update]
    ahead: list[Op] = []
    moved = None
    for end, op in enumerate(region.ops[start + 1 :], start + 2):
        if waiting.isdisjoint(op.uses()):
            ahead.append(op)
            if not old.isdisjoint(op.uses()):
                moved = end, len(ahead), len(behind)
        else:
            waiting.update(op.outputs)
            behind.append(op)
    if moved is not None:
        region.ops[start : moved[0]] = ahead[: moved[1]] + behind[: moved[2]]


def mark_fusable_products(region: Region) -> None:
    """Mark the products that may stay unrounded in a following addition.

    One with a second use must be rounded, or `exp(p - max(p))` could overflow. Deciding this here,
    and not in LLVM, makes the rounding the same for any number of lanes.
    """
    uses = collections.Counter([*(x for op in region.ops for x in op.uses()), *region.results * 2])
    shared: set[Value] = set()
    for op in reversed(region.ops):
        single = uses[op.outputs[0]] == 1 and op.outputs[0] not in shared
        if op.name == "multiply" and single:
            op.attributes = {"fusable": True}
        elif op.regions or (not single and op.name in (*MOVES, "concatenate", "select", "pad")):
            shared.update(op.captures() if op.name == "reduce" else op.uses())
        for inner in op.regions:
            mark_fusable_products(inner)
