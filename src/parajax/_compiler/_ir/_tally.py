"""The work of a kernel with one map, as it is estimated from a graph or counted in the code."""

import math
from typing import NamedTuple

from ..._jaxprs._guesses import Counts

MOST_BLOCKS = 1024
# In instructions: the least for a task, and for a loop that is spread over the threads. A fork and
# a join take a microsecond or two, and the results then lie in another core's cache.
TASK_WORK, LEAST_SPREAD = 10_000, 40_000


class Tally(NamedTuple):
    once: Counts
    block: Counts  # for each block of rows
    group: Counts  # for each time that rows fill the lanes
    spread: Counts  # the same, in loops that several threads can share
    # If the map has a sum: the work of a group over that of one more block.
    block_ratio: float = 0

    def blocks(self, groups: int, threads: int) -> int:
        """As the map's rule divides the rows."""
        if not self.block_ratio:
            return min(groups, threads)
        ratio = min(max(groups * self.block_ratio, 1), MOST_BLOCKS**2)
        return min(1 << int(math.log2(ratio)) // 2, groups)
