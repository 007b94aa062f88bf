"""The order of a function's instructions, which LLVM keeps.

The instructions for a value's registers are interleaved, which hides the latency of long chains,
but keeps the intermediate values of all registers live at once. So where one register's work alone
keeps the processor busy, the registers take turns, and fewer values are spilled.
"""

import itertools
from collections.abc import Iterable, Iterator

from ._lines import Line, Name

_TURN = 64  # lines; a processor looks about this far ahead
_WIDE = 3  # instructions for each link of the longest chain


def interleave(lines: Iterable[Line]) -> Iterator[Line]:
    for movable, group in itertools.groupby(lines, lambda line: line.register is not None):
        run = list(group)
        starts = [i for i, line in enumerate(run) if line.register == 0] if movable else []
        turns = -(-len(starts) // _TURN)
        cuts = [starts[len(starts) * k // turns] for k in range(1, turns)]
        for start, stop in itertools.pairwise([0, *cuts, len(run)]):
            turn = run[start:stop]
            if any(line.register == 1 for line in turn) and _is_wide(turn):
                turn.sort(key=lambda line: line.register or 0)
            yield from turn


def _is_wide(lines: list[Line]) -> bool:
    """Whether one register has enough independent instructions to keep the processor busy."""
    depths: dict[Name | None, int] = {}
    for line in lines:
        if line.register == 0:
            depths[line.defines] = 1 + max((depths.get(x, 0) for x in line.uses), default=0)
    return len(depths) >= _WIDE * max(depths.values())
