"""Programs of many kinds, on which `engine="auto"` is fitted and judged.

Each takes `jit(vmap)` about 1 to 60 ms on two cores.

    program = CORPUS["Lorenz"]()
    ours, rival = program.run(parajax.vmap), program.run(jit_vmap)
    program.check("Lorenz", ours(), rival())
"""

import importlib.util
from collections.abc import Callable

from . import arrays, awkward, libraries, matrices, networks, shortened, transformed
from .program import Program, jit_vmap

__all__ = ["CORPUS", "HELD_OUT", "SLOW_TO_COMPILE", "Program", "jit_vmap"]

CORPUS: dict[str, Callable[[], Program]] = {
    **shortened.PROGRAMS,
    **arrays.PROGRAMS,
    **matrices.PROGRAMS,
    **transformed.PROGRAMS,
    **{name: make for found in libraries.PROGRAMS.values() for name, make in found.items()},
}
# Chosen before any is skipped, so that it is the same third on every machine.
HELD_OUT = frozenset(sorted(CORPUS)[2::3])
# The model was shaped on these, so they cannot judge it.
CORPUS |= networks.PROGRAMS | awkward.PROGRAMS
# XLA compiles each of these in 4 to 8 s, and any other in under 4.
SLOW_TO_COMPILE = frozenset(
    ["MJX: falling arm", "ODE gradient", "chains x 4", "eight schools", "tau leaping"]
)

for _library, _programs in libraries.PROGRAMS.items():
    if importlib.util.find_spec(_library) is None:
        print(f"{_library} is not installed. Skipping: {', '.join(_programs)}")
        CORPUS = {name: make for name, make in CORPUS.items() if name not in _programs}
