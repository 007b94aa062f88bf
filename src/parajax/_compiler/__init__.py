"""The SIMD engine: StableHLO for one row becomes machine code with one row in each lane.

It knows no device and no option. docs/architecture.md follows a program through it.
"""

from ._cost._model import fastest
from ._driver import Compiler, unavailable
from ._ir._dump import DumpError
from ._ir._graph import UnsupportedError
from ._runtime._ffi import call
from ._runtime._kernel import Kernel, Output

__all__ = [
    "Compiler",
    "DumpError",
    "Kernel",
    "Output",
    "UnsupportedError",
    "call",
    "fastest",
    "unavailable",
]
