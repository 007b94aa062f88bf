"""Calling an engine so that XLA cannot stand in for it unnoticed."""

import contextlib

import jax
import numpy as np

from parajax._core import _shared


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


def call_on_engine(func, args, engine):
    """The leaves of `func(*args)`, where `func` is new and was made with `engine=engine`.

    No earlier program is left for it to share, so XLA cannot compute it without compiling one.
    """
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
