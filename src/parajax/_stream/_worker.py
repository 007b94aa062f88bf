"""Computing a block, and narrowing an error down to the rows that cause it."""

import contextlib
import logging
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from .._base._messages import summarize
from ._block import Block
from ._computer import Engine

# How many rows, from all over the batch, must fail alike for the run to count as hopeless.
_WITNESSES = 64


class Worker:
    """Computes blocks. One is shared by the threads of a run."""

    def __init__(self, engine: Engine, *, skip: bool, any_row_worked: bool) -> None:
        self._engine, self._skip = engine, skip
        self._outlets = engine.program.outlets
        self._hopeful = any_row_worked
        self._lock = threading.Lock()

    def compute(self, device: Any, start: int, stop: int) -> Block:
        block = Block.empty(start, stop, self._outlets)
        for first in range(start, stop, self._engine.capacity):
            pieces = self._engine.read(first, min(first + self._engine.capacity, stop))
            self._narrow(device, block, first, pieces)
        return block

    def _narrow(self, device: Any, block: Block, start: int, pieces: Sequence[Any]) -> None:
        outcome, count = self._attempt(device, pieces), len(pieces[0])
        if not isinstance(outcome, Exception):
            block.add_rows(start, outcome, self._outlets)
        elif count > 1:
            half = count // 2
            self._narrow(device, block, start, [x[:half] for x in pieces])
            self._narrow(device, block, start + half, [x[half:] for x in pieces])
        elif self._skip:
            self._check_hope(device, start, outcome)
            block.add_failure(start, summarize(outcome), self._outlets)
        else:
            raise RuntimeError(
                f'row {start} failed: {summarize(outcome)}\nPass on_error="skip" to keep the '
                "other rows."
            ) from outcome

    def _attempt(self, device: Any, pieces: Sequence[Any]) -> list[Any] | Exception:
        try:
            outputs = self._engine.compute(device, pieces)
        except (jax.errors.JaxRuntimeError, FloatingPointError, ValueError) as error:
            # A program that has run before reports a callback's error as a `ValueError`.
            return error
        self._hopeful = True
        return outputs

    def _check_hope(self, device: Any, row: int, error: Exception) -> None:
        """Raise if no row has worked yet, and rows from all over the batch fail in this way."""
        with self._lock:
            spread = np.linspace(self._engine.rows - 1, 0, _WITNESSES).round().astype(int)
            for other in dict.fromkeys(spread.tolist()):
                if self._hopeful:
                    return
                outcome = self._attempt(device, self._engine.read(other, other + 1))
                if not isinstance(outcome, Exception) or _kind(outcome) != _kind(error):
                    self._hopeful = True
            if not self._hopeful:
                raise RuntimeError(
                    f"every row that was tried fails as row {row} does, so the fault is not in "
                    f"single rows: {summarize(error)}"
                ) from error


def _kind(error: Exception) -> str:
    return re.sub(r"-?\d[\d.e+-]*", "#", summarize(error))


@contextlib.contextmanager
def quiet_callbacks() -> Iterator[None]:
    """Keep JAX from logging a traceback each time that the search hits a failing callback."""

    def keep(record: logging.LogRecord) -> bool:
        return record.exc_info is None

    loggers = [
        logging.getLogger(name)
        for name in list(logging.root.manager.loggerDict)
        if name.startswith("jax.") and name.endswith((".callback", ".debugging"))
    ]
    for logger in loggers:
        logger.addFilter(keep)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(keep)
