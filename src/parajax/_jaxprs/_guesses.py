"""What is assumed of what no trace shows, alike for all engines: loops, caches and LAPACK."""

from typing import TypeAlias

Counts: TypeAlias = dict[str, float]  # of each kind of work that has a price

UNKNOWN_STEPS = 50
# The caches of a usual core, each with the most bytes that it holds.
CACHE_BYTES = {None: 32 << 10, "second cache": 512 << 10, "third cache": 16 << 20}


def cache_level(size: float) -> str | None:
    """Where so many bytes lie, unless that is the first cache."""
    return next((name for name, most in CACHE_BYTES.items() if size <= most), "memory")


def slowest_of(rows: int) -> float:
    """How many times the mean number of steps the slowest of so many rows takes."""
    return float(rows**0.15)


def factorization_counts(
    matrices: float, side: int, work: float, itemsize: int, is_spectrum: bool
) -> Counts:
    """What LAPACK does for a stack: calls, steps that go along a side, and arithmetic in bulk."""
    kind = "spectrum" if is_spectrum else "factor"
    return {"routine": matrices, f"{kind} steps": work / max(side, 1), kind: work * itemsize / 4}
