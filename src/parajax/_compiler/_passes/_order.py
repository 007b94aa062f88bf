"""Letting all reads of an array come before its update, which then needs no copy."""

import collections
import heapq

from .._ir._graph import Op, Region, Value, aliases

_WORTH_MOVING = 32  # elements


def delay_updates(region: Region) -> Region:
    ops = [op.within(delay_updates) for op in region.ops]
    makers = {value: step for step, op in enumerate(ops) for value in op.outputs}
    needs = [{makers[x] for x in op.uses if x in makers} for op in ops]
    users: list[list[int]] = [[] for _ in ops]
    for step, earlier in enumerate(needs):
        for other in earlier:
            users[other].append(step)
    readers = collections.Counter(x for op in ops for x in set(op.uses))  # that are yet to run
    ready = [step for step, earlier in enumerate(needs) if not earlier]
    delayed: dict[int, None] = {}
    waiting: dict[Value, list[int]] = collections.defaultdict(list)
    order: list[Op] = []
    while ready or delayed:
        # If nothing else is ready, a reader needs the update's result, and the copy stays.
        forced = not ready
        step = next(iter(delayed)) if forced else heapq.heappop(ready)
        if not forced and (old := _still_read(ops[step], readers)) is not None:
            delayed[step] = None
            waiting[old].append(step)
            continue
        delayed.pop(step, None)
        order.append(ops[step])
        for value in set(ops[step].uses):
            readers[value] -= 1
            for update in waiting.pop(value, []) if readers[value] <= 1 else []:
                if update in delayed:
                    del delayed[update]
                    heapq.heappush(ready, update)
        for user in users[step]:
            needs[user].remove(step)
            if not needs[user]:
                heapq.heappush(ready, user)
    return region.with_ops(order)


def _still_read(op: Op, readers: collections.Counter[Value]) -> Value | None:
    """An array that `op` would overwrite if no other operation needed it."""
    replaced = (x.replaces for x in op.outputs if x.size > _WORTH_MOVING)
    names = (name for x in replaced if x is not None for name in aliases(x))
    return next((x for x in names if readers[x] > (x in op.uses)), None)
