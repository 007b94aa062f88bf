"""How long a program takes to compile, for parajax and for XLA, judged by its graph."""

import collections
from typing import NamedTuple

from ..._jaxprs._guesses import Counts
from .._ir._graph import Op, Region
from .._ir._operations import CONTROL, ELEMENTWISE
from ._instructions import FREE

# Milliseconds for each operation of a kind: ours and XLA's. tools/fit_compile_times.py prints them.
# These are from 2 cores of Emerald Rapids and JAX 0.12.2, where estimates were 0.3 to 1.4 times the
# truth.
MILLISECONDS = {
    "program": (38, 42),
    "elementwise": (0.088, 0.27),
    "control": (0, 5.8),
    "product": (2.2, 0),
    "random": (16, 90),
    "other": (1.2, 5.5),
}


class CompileTime(NamedTuple):
    """Seconds to compile a program that has been read: to write and compile a kernel, or in XLA."""

    kernel: float
    xla: float


def kinds(graph: Region) -> Counts:
    return {
        "program": 1,
        **collections.Counter(_kind(op) for op in graph.walk() if op.name not in FREE),
    }


def _kind(op: Op) -> str:
    if op.name == "threefry":
        return "random"
    if op.name in ELEMENTWISE:
        return "elementwise"
    if op.name in CONTROL:
        return "control"
    return "product" if op.name in ("dot_general", "convolution", "butterflies") else "other"


def compile_time(graph: Region) -> CompileTime:
    counts = kinds(graph).items()
    return CompileTime(*(1e-3 * sum(n * MILLISECONDS[x][i] for x, n in counts) for i in range(2)))
