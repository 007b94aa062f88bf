"""Run a JAX function, or its map over a batch, on all of a machine's cores or devices."""

from . import tune_jax
from ._base import _moved
from ._base._cpu import use_cpu_devices
from ._base._messages import RowMixingWarning
from ._call import _options as _call_options
from ._call._check import Check
from ._core._plan import Plan
from ._jit import jit
from ._parallelize import parallelize
from ._stream import Run, Saved, load, stream
from ._tune import Report, tune
from ._vectorize import vectorize
from ._vmap import vmap

__all__ = [
    "Check",
    "Plan",
    "Report",
    "RowMixingWarning",
    "Run",
    "Saved",
    "jit",
    "load",
    "parallelize",
    "stream",
    "tune",
    "tune_jax",
    "use_cpu_devices",
    "vectorize",
    "vmap",
]

_moved.keep_importable("_cpu", use_cpu_devices=use_cpu_devices)
_moved.keep_importable("_mixing", RowMixingWarning=RowMixingWarning)
_moved.keep_importable("_options", Options=_call_options.Options)
_moved.keep_importable("_plan", Plan=Plan)
