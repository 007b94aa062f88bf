"""parajax's own compiler: StableHLO for one row becomes machine code for a batch.

It knows no device and no option. docs/compiler.md follows a program through it.
"""

from ._cost._programs import Time, seconds
from ._cost._widths import scratch_budget
from ._driver import Compiler, ProgramCompiler, unavailable
from ._frontend._refusals import MAP_WITH_OPTIONS
from ._frontend._stablehlo import ANY_ORDER
from ._ir._dump import DumpError
from ._ir._graph import UnsupportedError
from ._ir._tally import Tally
from ._llvm._lines import Lanes
from ._runtime._ffi import call
from ._runtime._kernel import Kernel

__all__ = [
    "ANY_ORDER",
    "MAP_WITH_OPTIONS",
    "Compiler",
    "DumpError",
    "Kernel",
    "Lanes",
    "ProgramCompiler",
    "Tally",
    "Time",
    "UnsupportedError",
    "call",
    "scratch_budget",
    "seconds",
    "unavailable",
]
