"""Dividing a run among the processes that share its checkpoint."""

import jax

from .._base import _processes
from .._base._arrays import ceil_div
from . import _format
from ._format import Span
from ._store import Folder

_STRIPES_PER_PROCESS = 32


class Peers:
    """Stripes of rows go to the processes in turn, and each reads the others' from the folder."""

    def __init__(self, folder: Folder, rows: int, unit: int) -> None:
        self._folder, self._rows, self._count = folder, rows, _processes.count()
        unit = int(_processes.gather(unit).max())
        self._stripe: int = max(ceil_div(rows, _STRIPES_PER_PROCESS * self._count * unit), 1) * unit
        self._mine = {jax.process_index()}

    def owner(self, row: int) -> int:
        return row // self._stripe % self._count

    def is_mine(self, row: int) -> bool:
        return self.owner(row) in self._mine

    def stripes(self, process: int) -> list[Span]:
        starts = range(process * self._stripe, self._rows, self._count * self._stripe)
        return [(start, min(start + self._stripe, self._rows)) for start in starts]

    def take_over(self, process: int) -> bool:
        """Take on the stripes of a process that has left the run, which frees its lock."""
        if process in self._mine or not self._folder.lock(process):
            return False
        self._mine.add(process)
        return True

    def stored(self) -> list[Span]:
        return _format.list_blocks(self._folder.path)
