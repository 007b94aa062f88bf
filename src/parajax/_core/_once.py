"""One run of a kernel for all the devices of a program, which share the host's memory.

Each device comes with the same inputs. The first computes, on all threads, and the others wait for
it with no limit, where XLA would end the process at a collective. One that comes too late for a run
starts its own, so none waits for a device that may never come.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from .._base._arrays import HostArray, same_bits

Results = list[HostArray] | None


class Once:
    """Calls `compute`, unless that is already running on inputs with the same bits."""

    def __init__(self, compute: Callable[[Sequence[HostArray]], Results]) -> None:
        self._compute, self._lock = compute, threading.Lock()
        self._running: dict[Future[Results], Sequence[HostArray]] = {}

    def __call__(self, inputs: Sequence[HostArray]) -> Results:
        own = Future[Results]()
        with self._lock:  # which also keeps the first device's inputs alive
            runs = (run for run, x in self._running.items() if all(map(same_bits, x, inputs)))
            if (run := next(runs, own)) is own:
                self._running[own] = inputs
        if run is own:
            try:
                own.set_result(self._compute(inputs))
            except BaseException as error:
                own.set_exception(error)
            with self._lock:
                del self._running[own]
        return run.result()
