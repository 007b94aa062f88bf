"""Map a JAX function over a batch on all of a machine's devices."""

from ._base import _moved
from ._base._cpu import use_cpu_devices
from ._call._options import Options as _Options
from ._core._plan import Plan
from ._jaxprs._rows import RowMixingWarning
from ._parallelize import parallelize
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

_moved.keep_importable("_cpu", use_cpu_devices=use_cpu_devices)
_moved.keep_importable("_mixing", RowMixingWarning=RowMixingWarning)
_moved.keep_importable("_options", Options=_Options)
_moved.keep_importable("_plan", Plan=Plan)
