"""Putting operations back in an order in which each comes after all that it needs."""

import collections
import heapq
import itertools
from collections.abc import Iterator, Mapping

from ._graph import Op


def in_order(ranks: Mapping[Op, float]) -> Iterator[Op]:
    """The operations by their ranks, as far as that allows. Callbacks keep their order."""
    ops = sorted(ranks, key=ranks.__getitem__)
    makers = {value: step for step, op in enumerate(ops) for value in op.outputs}
    needs = [{makers[x] for x in op.uses if x in makers} for op in ops]
    for earlier, later in itertools.pairwise(i for i, op in enumerate(ops) if op.calls_back):
        needs[later].add(earlier)
    users = collections.defaultdict(list)
    for step, own in enumerate(needs):
        for other in own:
            users[other].append(step)
    ready = [step for step, own in enumerate(needs) if not own]
    while ready:
        yield ops[step := heapq.heappop(ready)]
        for user in users[step]:
            needs[user].remove(step)
            if not needs[user]:
                heapq.heappush(ready, user)
