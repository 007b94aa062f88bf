"""A fixed description of a machine, so that parajax chooses the same on every one.

It enters choices alone. Code is still made for the processor at hand.
"""

from parajax._base import _cpu
from parajax._compiler import _driver
from parajax._compiler._cost._estimate import Estimator
from parajax._compiler._cost._widths import Widths
from parajax._compiler._llvm import _target

PROCESSOR = _target.Processor("x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma")
CACHE_BYTES = 1 << 20
CORES = 2


def widths(program, _):
    return Widths(program, PROCESSOR)


def fix_estimates():
    """For auto's choice of an engine and of a chunk size."""
    _driver.Estimator = lambda program, *_: Estimator(
        program, PROCESSOR, Widths(program, PROCESSOR)
    )
    _cpu.cache_bytes = lambda: CACHE_BYTES
