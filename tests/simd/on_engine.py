"""Calling an engine so that XLA cannot stand in for it unnoticed."""

import contextlib
from unittest import mock

import jax
import numpy as np

import parajax
from parajax._base._cache import RecentCache
from parajax._compiler._codegen import _emitter, _repeats, _tensors, _tiles
from parajax._compiler._llvm import _modules, _spreading
from parajax._compiler._maps import _finder, _outlining
from parajax._compiler._passes import _interiors, _ranks, _siblings
from parajax._compiler._rules import _map, _threefry
from parajax._compiler._runtime import _cache
from parajax._core import _choice, _shared


class RefusedError(Exception):
    """The engine says what it cannot compile."""


class StandInError(Exception):
    """The call returned, but XLA computed it."""


@contextlib.contextmanager
def xla_compilations():
    """Yields a list that gets an entry for each program that XLA compiles."""
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name", "a program"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def call_on_engine(func, args, engine, afresh=True):
    """The leaves of `func(*args)`, where `func` is new and was made with `engine=engine`.

    No earlier program is left for it to share, so XLA cannot compute it without compiling one.
    """
    if afresh:
        _shared.cache.cache_clear()
    try:
        with xla_compilations() as compiled:
            results = jax.block_until_ready(func(*args))
    except ValueError as error:
        _, given, reason = str(error).partition(f'engine="{engine}" was given, but ')
        if given:
            raise RefusedError(reason) from error
        raise
    if compiled:
        raise StandInError(f"XLA compiled {', '.join(compiled)} during the call")
    return [np.asarray(x) for x in jax.tree.leaves(results)]


def eagerly():
    """Whatever can be a map is one, and the smallest arrays are treated as large ones are."""
    settings = {
        _finder: {"MARGIN": 1e-9, "LEAST_GAIN": -1, "LEAST_SHARE": 0, "LEAST_SECONDS": 0},
        _spreading: {"LEAST_SPREAD": 8, "TASK_WORK": 2, "_WHOLE_REGISTERS": 4},
        _map: {"LEAST_SPREAD": 8},
        _tensors: {"_LEAST_NARROW": 30},
        _emitter: {"LARGE_SIZE": 70},
        _siblings: {"LARGE_SIZE": 70},
        _outlining: {"LARGE_SIZE": 70},
        _interiors: {"_LEAST_SPACED_SIZE": 70},
    }
    return _with_constants(settings)


def sharing_code():
    """Whatever can be a function of its own is one, and is compiled apart from the others."""
    return _with_constants(
        {
            _repeats: {"LEAST_SIZE": 2, "_MANY_PRODUCTS": -1, "_LEAST_USES": 1},
            _tensors: {"LEAST_SIZE": 8},
            _spreading: {"LEAST_OUTLINED": 1},
            _tiles: {"LEAST_OUTLINED": 1},
            _threefry: {"_MOST_INLINE": {"scalars": 0, "vectors": 0}},
            _ranks: {"_MOST_AXES": 1},
            _modules: {"_LEAST_CHARACTERS": 1},
        }
    )


@contextlib.contextmanager
def _with_constants(settings):
    with contextlib.ExitStack() as stack:
        for module, values in settings.items():
            stack.enter_context(mock.patch.multiple(module, **values))
        stack.enter_context(mock.patch.object(_cache, "recent", RecentCache(1 << 25)))
        stack.enter_context(mock.patch.object(_shared, "cache", RecentCache()))
        yield


def on_threads(func, args, engine, counts=(1, 2, 3, 16)):
    """The leaves of `parajax.jit(func)(*args)`, for each number of threads."""
    results = []
    _shared.cache.cache_clear()
    for count in counts:
        with mock.patch.object(_choice, "thread_counts", return_value=[count]):
            jitted = parajax.jit(func, engine=engine)
            jitted._ways.cache_clear()
            results.append(call_on_engine(jitted, args, engine, afresh=False))
    return results
