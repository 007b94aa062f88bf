"""The programs of one decorated function, one for each kind of call."""

from collections.abc import Callable
from typing import Any

from .._base._cache import RecentCache
from .._jaxprs import _context
from ._arguments import Call, Sorter
from ._options import Options
from ._program import Program


class Programs:
    def __init__(self, func: Callable[..., Any], options: Options) -> None:
        self.func, self.options = func, options
        self.sorter = Sorter(func, options)
        self._cache: RecentCache[Program] = RecentCache()

    def get(self, call: Call, devices: int) -> Program:
        key = call.key(), _context.settings_key()
        program = self._cache.get(key)
        if program is None:
            program = Program(self.func, call, self.options, devices)
            if not program.closes_over_tracers:
                self._cache.put(key, program)
        return program

    def clear(self) -> None:
        self._cache.clear()
