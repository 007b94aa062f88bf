"""What all decorated functions share: their identity, pickling and use as methods."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, Self

from .._base._arrays import PyTree


def check_callable(func: object) -> None:
    if not callable(func):
        raise TypeError(f"expected a function, but got {func!r}. Pass options by keyword.")


class Wrapper:
    """Stands in for `func`. Subclasses take `func` and their options, in that order."""

    __name__: str
    __qualname__: str
    __wrapped__: Callable[..., PyTree]

    def __init__(self, func: Callable[..., PyTree], *options: object) -> None:
        check_callable(func)
        # Copying `__dict__` would bring along a jitted function's own `lower` and `trace`.
        functools.update_wrapper(self, func, updated=())  # type: ignore[arg-type]
        self._recipe: tuple[Any, ...] = (func, *options)
        self._bound: tuple[object, ...] = ()

    def _bind(self, instance: object) -> Self:
        """This function as a method of `instance`, with the same caches."""
        if instance is None or self._bound:
            return self
        method = object.__new__(type(self))
        vars(method).update(vars(self), _bound=(instance,))
        method.__wrapped__ = functools.partial(self.__wrapped__, instance)
        return method

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self._recipe[0]!r}>"

    def __reduce__(self) -> str | tuple[object, ...]:
        if self._bound:
            return getattr, (*self._bound, self.__name__)
        found: Any = sys.modules.get(self.__module__)
        for name in getattr(self, "__qualname__", "?").split("."):
            found = getattr(found, name, None)
        # Used as a decorator, it has taken over the name by which `func` would be pickled.
        if found is not self:
            return type(self), self._recipe
        return (_remade, (self._maker,)) if self.__module__ == "__main__" else self.__qualname__

    @functools.cached_property
    def _maker(self) -> Callable[[], "Wrapper"]:
        """A plain function, which `pickle` sends by its name, and cloudpickle with all it needs."""
        kind, recipe = type(self), self._recipe

        def make() -> Wrapper:
            return kind(*recipe)

        make.__module__, make.__qualname__ = self.__module__, f"{self.__qualname__}._maker"
        _owners[make] = weakref.ref(self)
        return make


_owners: "weakref.WeakKeyDictionary[object, weakref.ref[Wrapper]]" = weakref.WeakKeyDictionary()


def _remade(make: Callable[[], Wrapper]) -> Wrapper:
    """Unpickle a wrapper. Pickles name this function. A maker sent by name gives its owner."""
    owner = _owners[make]() if make in _owners else None
    return make() if owner is None else owner
