"""Bounded caches that threads can share."""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

V = TypeVar("V")


class Usage(NamedTuple):
    currsize: int  # the number of entries, under the name that JAX looks for
    weight: int


class RecentCache(Generic[V]):
    """The most recently used values, up to a total weight. The latest stays whatever it weighs.

    Unlike `functools.lru_cache`, it lets the caller decide what is stored, and make a value from
    arguments (tracers, large arrays) that must not be kept in its key. JAX can clear one with its
    own caches.
    """

    def __init__(self, size: int = 256) -> None:
        self.size, self._weight = size, 0
        self._entries: dict[Hashable, list[Any]] = {}  # each value, its last use and its weight
        self._clock = itertools.count()
        self._lock = threading.RLock()

    def get(self, key: Hashable) -> V | None:
        entry = self._entries.get(key)  # with no lock and one lookup, since every call comes here
        if entry is None:
            return None
        entry[1] = next(self._clock)
        value: V = entry[0]
        return value

    def put(self, key: Hashable, value: V, weight: int = 1) -> V:
        with self._lock:
            self.drop(key)
            self._entries[key] = [value, next(self._clock), weight]
            self._weight += weight
            while self._weight > self.size and len(self._entries) > 1:
                self.drop(min(self._entries.items(), key=lambda item: item[1][1])[0])
        return value

    def fetch(self, key: Hashable, make: Callable[[], V]) -> V:
        value = self.get(key)
        return self.put(key, make()) if value is None else value

    def drop(self, key: Hashable) -> None:
        with self._lock:
            if (entry := self._entries.pop(key, None)) is not None:
                self._weight -= entry[2]

    def cache_clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._weight = 0

    def cache_keys(self) -> list[Hashable]:
        return list(self._entries)

    def cache_info(self) -> Usage:
        return Usage(len(self._entries), self._weight)


def cached_weakly(func: Callable[[Any], V]) -> Callable[[Any], V]:
    """Keep each result for as long as the argument lives. It must not refer to that."""
    results: weakref.WeakKeyDictionary[Any, V] = weakref.WeakKeyDictionary()

    @functools.wraps(func)
    def cached(argument: Any) -> V:
        if argument not in results:
            results[argument] = func(argument)
        return results[argument]

    return cached
