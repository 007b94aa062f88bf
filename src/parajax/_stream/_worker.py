"""Computing a block, and narrowing an error down to the rows that cause it."""

import contextlib
import logging
import re
import threading
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from .._base._arrays import HostArray
from .._base._compat import callback_loggers
from .._base._messages import summarize
from ._block import Block
from ._evaluator import Evaluator

# How many rows, from all over the batch, must fail alike for the run to count as hopeless.
_WITNESSES = 64
_OUT_OF_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|Out of memory|MemoryError|bad_alloc")


class _InvalidValueError(RuntimeError, FloatingPointError):
    """A failing row under `jax.debug_nans`."""


class Worker:
    """Computes blocks. One is shared by the threads of a run."""

    def __init__(self, evaluator: Evaluator, *, skip: bool, any_row_worked: bool) -> None:
        self._evaluator, self._skip = evaluator, skip
        self._outputs = evaluator.outputs
        self._some_row_can_work = any_row_worked
        self._lock = threading.Lock()

    def compute(self, thread: int, start: int, stop: int) -> Block:
        block = Block.empty(start, stop, self._outputs)
        for first in range(start, stop, self._evaluator.capacity):
            last = min(first + self._evaluator.capacity, stop)
            self._narrow(thread, block, self._evaluator.read(first, last), first, last - first)
        return block

    def _narrow(
        self, thread: int, block: Block, pieces: Sequence[HostArray], start: int, count: int
    ) -> None:
        outcome = self._attempt(thread, pieces, start, count)
        if not isinstance(outcome, Exception):
            block.add_rows(start, outcome, self._outputs)
        elif count > 1:
            half = count // 2
            self._narrow(thread, block, [x[:half] for x in pieces], start, half)
            self._narrow(thread, block, [x[half:] for x in pieces], start + half, count - half)
        elif self._skip:
            self._stop_if_all_rows_fail(thread, start, outcome)
            block.add_failure(start, summarize(outcome), self._outputs)
        else:
            error = _InvalidValueError if isinstance(outcome, FloatingPointError) else RuntimeError
            raise error(
                f'row {start} failed: {summarize(outcome)}\nPass on_error="skip" to keep the '
                "other rows."
            ) from outcome

    def _attempt(
        self, thread: int, pieces: Sequence[HostArray], start: int, count: int
    ) -> list[HostArray] | Exception:
        try:
            outputs = self._evaluator.compute(thread, pieces, count)
        except (jax.errors.JaxRuntimeError, FloatingPointError, ValueError) as error:
            # A program that has run before reports a callback's error as a `ValueError`.
            if _OUT_OF_MEMORY.search(str(error)):  # which is no fault of the row's
                error.add_note("The run is out of memory. Set a smaller chunk_size or max_devices.")
                raise
            return error
        self._some_row_can_work = True
        return outputs

    def _stop_if_all_rows_fail(self, thread: int, row: int, error: Exception) -> None:
        """Raise if no row has worked yet, and rows from all over the batch fail in this way."""
        with self._lock:
            spread = np.linspace(self._evaluator.rows - 1, 0, _WITNESSES).round().astype(int)
            for other in dict.fromkeys(spread.tolist()):
                if self._some_row_can_work:
                    return
                outcome = self._attempt(thread, self._evaluator.read(other, other + 1), other, 1)
                if not isinstance(outcome, Exception) or _kind(outcome) != _kind(error):
                    self._some_row_can_work = True
            if not self._some_row_can_work:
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

    loggers = callback_loggers()
    for logger in loggers:
        logger.addFilter(keep)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(keep)
