"""Counting what a kernel's code really does: its trips, instructions, waits and bytes.

Each scope of the builder knows how often it is expected to run, and which buffers it touches.
"""

import collections
import functools
import re
from collections.abc import Hashable
from typing import NamedTuple

from ..._jaxprs._guesses import CACHE_BYTES, Counts
from .._ir._tally import Tally
from .._llvm._lines import Line, Name, Scope

_PARTS = "block", "group", "spread"
_BEYOND = "second cache", "third cache", "memory"
_KINDS = {
    **dict.fromkeys(("load", "store"), "access"),
    **dict.fromkeys(("shufflevector", "insertelement", "extractelement"), "shuffle"),
    **dict.fromkeys(("fdiv", "sqrt", "sdiv", "udiv", "srem", "urem", "frem"), "division"),
    **dict.fromkeys(("masked.gather", "masked.scatter"), "gather"),
    **dict.fromkeys(("maximum", "minimum"), "extremum"),
}
_FREE = (
    "bitcast",
    "getelementptr",
    "alloca",
    "br",
    "ret",
    "trunc",
    "call",
    "extractvalue",
    "insertvalue",
)
_LATENCIES = {"access": 6, "shuffle": 3, "division": 14, "gather": 20, "extremum": 6, "float": 3.5}
_OVERLAPPING = "access", "shuffle", "scalar"
_PER_CYCLE = 3  # instructions
_INSTRUCTION = re.compile(r"(?:\S+ = )?(?:call [^@]*@(?:llvm\.)?([\w.]+)|(\w+))")
# A variable, which LLVM keeps in a register.
_VARIABLE = "align 64"


def tally(root: Scope, vector_bytes: int, block_ratio: float) -> Tally:
    counter = _Counter(vector_bytes)
    counter.add(root, "once", 1)
    once, block, group, spread = (dict(counter.parts[x]) for x in ("once", *_PARTS))
    return Tally(once, block, group, spread, block_ratio)


class _Traffic(NamedTuple):
    """What one run of a scope touches."""

    touched: dict[tuple[Hashable, int], float]  # the bytes of each buffer, by that and its size
    missed: list[float]  # for each cache, the bytes that come from beyond it if it starts empty
    spread: float = 0  # of those for the first cache, the ones in loops that threads share


class _Counter:
    def __init__(self, vector_bytes: int) -> None:
        self._vector_bytes = vector_bytes
        self.parts: dict[str, Counts] = collections.defaultdict(
            lambda: collections.defaultdict(float)
        )
        self._own: dict[Scope, Counts] = {}

    def add(self, scope: Scope, part: str, times: float) -> _Traffic:
        """Count a scope that runs so many `times`."""
        if scope.role in _PARTS and part != "spread" and (part, scope.role) != ("once", "spread"):
            part = scope.role
        counts, touched = (
            self.parts[part],
            collections.defaultdict[tuple[Hashable, int], float](float),
        )
        if scope not in self._own:
            self._own[scope] = self._of_lines(scope)
        for kind, count in (*self._own[scope].items(), *scope.unseen.items()):
            counts[kind] += times * count
        for buffer, size, count in scope.accesses:
            touched[buffer, size] += count
        missed, spread = [sum(touched.values())] * len(CACHE_BYTES), 0.0
        for inner in (x for x in scope.inner if x.times):
            counts["loop" if inner.role == "array" else "branch"] += times
            counts["trip"] += times * inner.times * (inner.role != "plain")
            step = self.add(inner, part, times * inner.times)
            whole = {key: min(moved * inner.times, key[1]) for key, moved in step.touched.items()}
            for key, moved in whole.items():
                touched[key] += moved
            # If one step fits a cache, the next finds there what the two have in common.
            before = missed[0]
            for i, most in enumerate(CACHE_BYTES.values()):
                fits = sum(step.touched.values()) <= most
                missed[i] += sum(whole.values()) if fits else inner.times * step.missed[i]
            spread += (missed[0] - before) * step.spread / max(step.missed[0], 1)
        touched.update({key: min(moved, key[1]) for key, moved in touched.items()})
        if scope.role in ("array", "plain", "spread") and scope.parent is not None:
            return _Traffic(touched, missed, missed[0] if part == "spread" else spread)
        # What each step touches stays in a cache if it fits, unless it is part of a long array.
        for level, most, moved in zip(_BEYOND, CACHE_BYTES.values(), missed, strict=True):
            if sum(touched.values()) <= most:
                moved = sum(count for (_, size), count in touched.items() if size > most)
            share = spread / max(missed[0], 1)
            counts[level] += times * moved * (1 - share)
            if share:
                self.parts["spread"][level] += times * moved * share
        return _Traffic({}, [0] * len(CACHE_BYTES))

    def _of_lines(self, scope: Scope) -> Counts:
        """The instructions, and the cycles for which a loop's step waits for the one before."""
        counts: Counts = collections.defaultdict(float)
        ready: dict[Name, float] = {}
        longest, is_sequence = 0.0, scope.role == "sequence"
        for line in scope.own_lines():
            kinds, latency = _read(
                line.template, line.defines and line.defines.type, self._vector_bytes
            )
            for kind, count in kinds:
                counts[kind] += count
            if line.defines is None:
                longest = max([longest, *(ready.get(x, 0) for x in line.uses)])
            elif starts := [ready[x] for x in line.uses if x in ready]:
                ready[line.defines] = max(starts) + latency
            elif _is_carried(line, is_sequence):
                ready[line.defines] = latency
        if scope.role in ("array", "sequence"):
            counts["wait"] = max(longest - sum(counts.values()) / _PER_CYCLE, 0)
        # A core has other units for these, which work while it does arithmetic.
        others = sum(counts[kind] for kind in _OVERLAPPING)
        counts["overlapped"] = min(counts["float"], others)
        for kind in _OVERLAPPING:
            counts[kind] *= 1 - counts["overlapped"] / max(others, 1)
        return counts


def _is_carried(line: Line, is_sequence: bool) -> bool:
    """Whether it loads what the step before may have stored, other than a counter."""
    is_load = "= load " in line.template and line.defines is not None and line.defines.type != "i64"
    return is_load and (is_sequence or line.template.endswith(_VARIABLE))


@functools.lru_cache(maxsize=8192)
def _read(
    template: str, type_: str | None, vector_bytes: int
) -> tuple[tuple[tuple[str, float], ...], float]:
    """The instructions of each kind in a line, and the cycles until its value is ready."""
    counts: Counts = collections.defaultdict(float)
    for text in template.split("\n"):
        found = _INSTRUCTION.match(text)
        name = found and (found[1] or found[2])
        # Masks are widened and tested again, which takes no instruction.
        is_mask = "sext <" in text and " x i1>" in text
        is_idle = is_mask or text.endswith((_VARIABLE, ":", "zeroinitializer"))
        if not name or name in _FREE or is_idle:
            continue
        vector = re.search(r"<(\d+) x (\w+)>", text)
        lanes, element = (int(vector[1]), vector[2]) if vector else (1, "")
        registers = max(lanes * (8 if element in ("double", "i64") else 4) / vector_bytes, 1)
        is_float = "float" in text or "double" in text
        kind = _KINDS.get(name, "float" if is_float else "integer" if vector else "scalar")
        counts[kind] += lanes if kind == "gather" else 1 if "element" in name else registers
    return tuple(counts.items()), max((_LATENCIES.get(x, 1) for x in counts), default=0)
