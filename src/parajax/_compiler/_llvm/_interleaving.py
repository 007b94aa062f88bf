"""The order of a function's instructions, which LLVM keeps.

The parts of a value are written side by side, so all parts' intermediate values would be live at
once. That hides the latency of long chains. But where one part alone keeps the processor busy, the
parts take turns, and fewer values are spilled.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

SHARED = -1  # as a part: the line needs no part, and any part may need it
_TURN = 64  # lines; a processor looks about this far ahead
_WIDE = 3  # instructions for each link of the longest chain


class Line(NamedTuple):
    text: str
    part: int | None = None  # a line without one stays in its place, and no other passes it


def interleave(lines: Iterable[Line]) -> Iterator[str]:
    for movable, group in itertools.groupby(lines, lambda line: line.part is not None):
        run = list(group)
        starts = [i for i, line in enumerate(run) if line.part == 0] if movable else []
        turns = -(-len(starts) // _TURN)
        cuts = [starts[len(starts) * k // turns] for k in range(1, turns)]
        for start, stop in itertools.pairwise([0, *cuts, len(run)]):
            turn = run[start:stop]
            if any(line.part == 1 for line in turn) and _is_wide(turn):
                turn.sort(key=lambda line: line.part or 0)
            yield from (line.text for line in turn)


def _is_wide(lines: list[Line]) -> bool:
    """Whether one part has enough independent instructions to keep the processor busy."""
    depths: dict[str, int] = {}
    for line in lines:
        if line.part == 0:
            name = line.text.rpartition("\n")[2].partition(" ")[0]
            depths[name] = 1 + max(depths.get(x, 0) for x in re.findall(r"%v\d+", line.text))
    return len(depths) >= _WIDE * max(depths.values())


def renamed(text: str) -> tuple[str, dict[str, str]]:
    """Code with its names counted from zero, and the new names of those that it does not define."""
    defined = {x or y for x, y in re.findall(r"^(?:%(v\d+)\S* =|(v\d+):)", text, re.MULTILINE)}
    names: dict[str, str] = {}
    text = re.sub(r"\bv\d+", lambda found: names.setdefault(found[0], f"v{len(names)}"), text)
    return text, {f"%{old}": f"%{new}" for old, new in names.items() if old not in defined}
