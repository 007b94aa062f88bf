"""The order of a function's instructions, which LLVM keeps.

The instructions for a value's registers are interleaved, which hides the latency of long chains,
but keeps the intermediate values of all registers live at once. So where one register's work alone
keeps the processor busy, the registers take turns, and fewer values are spilled.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

SHARED = -1  # as a register: the line needs no register, and any register may need it
_TURN = 64  # lines; a processor looks about this far ahead
_WIDE = 3  # instructions for each link of the longest chain


class Line(NamedTuple):
    text: str
    register: int | None = None  # a line without one stays in its place, and no other passes it


def interleave(lines: Iterable[Line]) -> Iterator[str]:
    for movable, group in itertools.groupby(lines, lambda line: line.register is not None):
        run = list(group)
        starts = [i for i, line in enumerate(run) if line.register == 0] if movable else []
        turns = -(-len(starts) // _TURN)
        cuts = [starts[len(starts) * k // turns] for k in range(1, turns)]
        for start, stop in itertools.pairwise([0, *cuts, len(run)]):
            turn = run[start:stop]
            if any(line.register == 1 for line in turn) and _is_wide(turn):
                turn.sort(key=lambda line: line.register or 0)
            yield from (line.text for line in turn)


def _is_wide(lines: list[Line]) -> bool:
    """Whether one register has enough independent instructions to keep the processor busy."""
    depths: dict[str, int] = {}
    for line in lines:
        if line.register == 0:
            name = line.text.rpartition("\n")[2].partition(" ")[0]
            depths[name] = 1 + max(depths.get(x, 0) for x in re.findall(r"%v\d+", line.text))
    return len(depths) >= _WIDE * max(depths.values())


def renamed(text: str) -> tuple[str, dict[str, str]]:
    """Code with its names counted from zero, and the new names of those that it does not define."""
    defined = {x or y for x, y in re.findall(r"^(?:%(v\d+)\S* =|(v\d+):)", text, re.MULTILINE)}
    names: dict[str, str] = {}
    text = re.sub(r"\bv\d+", lambda found: names.setdefault(found[0], f"v{len(names)}"), text)
    return text, {f"%{old}": f"%{new}" for old, new in names.items() if old not in defined}
