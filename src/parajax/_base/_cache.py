"""A bounded cache that threads can share."""

import itertools
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

V = TypeVar("V")


class RecentCache(Generic[V]):
    """Keeps the most recently used values.

    Unlike `functools.lru_cache`, it lets the caller decide what is stored, and make a value from
    arguments (tracers, large arrays) that must not be kept in its key.
    """

    def __init__(self, size: int = 256) -> None:
        self._size = size
        self._entries: dict[Hashable, list[Any]] = {}  # each value, and when it was last used
        self._clock = itertools.count()
        self._lock = threading.RLock()

    def get(self, key: Hashable) -> V | None:
        entry = self._entries.get(key)  # with no lock and one lookup, since every call comes here
        if entry is None:
            return None
        entry[1] = next(self._clock)
        value: V = entry[0]
        return value

    def put(self, key: Hashable, value: V) -> V:
        with self._lock:
            self._entries[key] = [value, next(self._clock)]
            if len(self._entries) > self._size:
                del self._entries[min(self._entries.items(), key=lambda item: item[1][1])[0]]
        return value

    def fetch(self, key: Hashable, make: Callable[[], V]) -> V:
        value = self.get(key)
        return self.put(key, make()) if value is None else value

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
