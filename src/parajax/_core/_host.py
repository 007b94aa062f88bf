"""The executor for threads on the host: NumPy arrays, and code that takes any number of rows."""

import threading
from collections.abc import Sequence

import jax
import numpy as np

from .._base._arrays import Array, HostArray, with_capacity
from .._jaxprs import _context
from . import _shard
from ._chunks import make_control
from ._devices import Device
from ._job import Job, kept_with_job
from ._plan import Schedule

# A CPU device runs this many calls at once, so that many threads can share one executable.
_CALLS_PER_DEVICE = 32


def run_kernel(
    job: Job, schedule: Schedule, operands: Sequence[Array], rows: int
) -> list[HostArray] | None:
    """The results for `rows` rows, or None if one has an error."""
    assert schedule.kernel is not None
    # On a CPU, these are views.
    inputs = [np.asarray(x, spec.dtype) for spec, x in zip(job.inputs, operands, strict=True)]
    types = [(spec.full_shape(rows), spec.dtype) for spec in job.outputs]
    return schedule.kernel.run(inputs, types, rows, schedule.threads)


def device_for(thread: int, devices: Sequence[Device]) -> Device:
    place = thread // _CALLS_PER_DEVICE if devices[0].platform == "cpu" else thread
    return devices[place % len(devices)]


class PieceProgram:
    """A flexible program of XLA's for one device, which any thread may call on any device."""

    def __init__(self, job: Job, schedule: Schedule) -> None:
        self._capacity, self._inputs = schedule.capacity, job.inputs
        self._x64: bool = jax.config.values["jax_enable_x64"]  # settings belong to a thread
        self._run = _shard.top_level_program(job, schedule)
        self._first_calls: dict[Device, threading.Lock] = {}
        self._compiled: set[Device] = set()

    def compute(
        self, device: Device, operands: Sequence[Array], rows: int, offset: int
    ) -> list[HostArray]:
        pairs = zip(self._inputs, operands, strict=True)
        inputs = [with_capacity(x, self._capacity) if spec.mapped else x for spec, x in pairs]
        with jax.enable_x64(self._x64), _context.detached():
            if device not in self._compiled:
                # JAX makes other threads wait until a first call has ended, so that has no rows.
                with self._first_calls.setdefault(device, threading.Lock()):
                    if device not in self._compiled:
                        self._run(jax.device_put(make_control(0), device), *inputs)
                        self._compiled.add(device)
            outputs = self._run(jax.device_put(make_control(rows, offset), device), *inputs)
            return [np.asarray(y)[:rows] for y in outputs]


@kept_with_job
def piece_program(job: Job, schedule: Schedule) -> PieceProgram:
    return PieceProgram(job, schedule)
