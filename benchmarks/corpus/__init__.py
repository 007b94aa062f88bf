"""Programs of many kinds, on which `engine="auto"` is fitted, and others on which it is judged.

Each takes `jit(vmap)` about 1 to 60 ms on two cores.

    program = CORPUS["Lorenz"]()
    ours, rival = program.run(parajax.vmap), program.run(jit_vmap)
    program.check("Lorenz", ours(), rival())
"""

import importlib.util
from collections.abc import Callable

from . import (
    arrays,
    awkward,
    judged_many,
    judged_one,
    libraries,
    losses,
    matrices,
    networks,
    shortened,
    transformed,
)
from .program import Program, jit_vmap

__all__ = ["CORPUS", "JUDGED", "LOSSES", "Program", "jit_vmap"]

CORPUS: dict[str, Callable[[], Program]] = {
    **shortened.PROGRAMS,
    **arrays.PROGRAMS,
    **matrices.PROGRAMS,
    **transformed.PROGRAMS,
    **{name: make for found in libraries.PROGRAMS.values() for name, make in found.items()},
    **networks.PROGRAMS,
    **awkward.PROGRAMS,
    **losses.PROGRAMS,
}
LOSSES = list(losses.PROGRAMS)
JUDGED = judged_one.PROGRAMS | judged_many.PROGRAMS

for _library, _programs in libraries.PROGRAMS.items():
    if importlib.util.find_spec(_library) is None:
        print(f"{_library} is not installed. Skipping: {', '.join(_programs)}")
        CORPUS = {name: make for name, make in CORPUS.items() if name not in _programs}
