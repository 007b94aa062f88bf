"""The one cache through which functions with the same traced program share what is prepared."""

import contextlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax.extend.backend

from .._base._cache import RecentCache
from .._jaxprs._fingerprint import Fingerprint

T = TypeVar("T")

_MOST_ENTRIES = 256  # a function takes two or three
_BYTES_PER_ENTRY = 1 << 20  # a program that holds large constants counts as so many more

cache: RecentCache[Any] = RecentCache(_MOST_ENTRIES)
jax.extend.backend.register_backend_cache(cache, "parajax's prepared calls")


def shared(make: Callable[[], T], *key: Hashable) -> T:
    """What `make` gives, or gave for an equal key. That must not lead to the user's function."""
    whole = Fingerprint(*key)
    found: T | None = cache.get(whole)
    if found is None:
        cache.put(whole, found := make(), 1 + whole.data_bytes // _BYTES_PER_ENTRY)
    return found


def while_alive(func: object, make: Callable[[], T], *key: Hashable) -> T:
    """The same for what belongs to one function. It goes when the function does."""
    whole = id(func), *key
    found: T | None = cache.get(whole)
    if found is None:
        found = make()
        with contextlib.suppress(TypeError):  # it may allow no weak references
            weakref.finalize(func, cache.drop, whole).atexit = False
            cache.put(whole, found)
    return found
