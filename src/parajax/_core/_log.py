"""The line that is logged for each new plan, and a count of the programs that are compiled."""

import logging
import threading
import time
from collections.abc import Hashable

from ._job import Job, Task
from ._plan import Schedule

_logger = logging.getLogger("parajax")


class _Tally(threading.local):
    programs = 0  # that this thread has found in no cache


compiled = _Tally()


def start_anew(job: Job) -> None:
    """Forget which plans were logged, since they are new to each function that shares the job."""
    job.kept(Entry).cache_clear()


class Entry:
    """A plan in the making. It `is_wanted` if it would be logged, and has not been yet."""

    def __init__(self, task: Task, key: Hashable) -> None:
        self._task, self._key = task, (task.job.name, key)
        self._logged = task.job.root.kept(Entry)
        self.is_wanted = _logger.isEnabledFor(logging.DEBUG) and not self._logged.get(self._key)
        self._start, self._programs = time.perf_counter(), compiled.programs

    @property
    def has_compiled(self) -> bool:
        return compiled.programs > self._programs

    def write(self, schedule: Schedule, threads: int | None = None) -> None:
        if not self.is_wanted:
            return
        self._logged.put(self._key, True)
        _logger.debug(
            "function=%s rows=%d engine=%s threads=%d compile_seconds=%.3f cached=%s reason=%s",
            self._task.job.name,
            self._task.rows,
            schedule.engine,
            threads or schedule.layout.devices * schedule.threads,
            time.perf_counter() - self._start,
            not self.has_compiled,
            schedule.reason.replace("\n", "; "),
        )
