"""The SIMD engine: StableHLO for one row becomes machine code with one row in each lane.

It knows no device and no option. docs/architecture.md follows a program through it.
"""

from ._compiler import Compiler, unavailable
from ._dump import DumpError
from ._ffi import call
from ._graph import UnsupportedError
from ._kernel import Kernel, Sink
from ._model import fastest

__all__ = [
    "Compiler",
    "DumpError",
    "Kernel",
    "Sink",
    "UnsupportedError",
    "call",
    "fastest",
    "unavailable",
]
