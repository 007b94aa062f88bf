"""Map a JAX function over a batch on all of a machine's devices."""

from ._cpu import use_cpu_devices
from ._mixing import RowMixingWarning
from ._parallelize import parallelize
from ._plan import Plan
from ._stream import Run, stream
from ._tune import Report, tune
from ._vectorize import vectorize

__all__ = [
    "Plan",
    "Report",
    "RowMixingWarning",
    "Run",
    "parallelize",
    "stream",
    "tune",
    "use_cpu_devices",
    "vectorize",
]
