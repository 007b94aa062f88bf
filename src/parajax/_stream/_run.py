"""A run: what calling a streamed function returns."""

import atexit
import contextlib
import weakref
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
import numpy as np

from .._base._messages import counted, warn_at_caller
from .._base._progress import progress_bar
from ._block import Block
from ._evaluator import Evaluator
from ._scheduler import Scheduler
from ._store import Folder, MemoryStore, Store
from ._worker import quiet_callbacks

R = TypeVar("R")


_iterated: "weakref.WeakSet[Run[Any]]" = weakref.WeakSet()


@atexit.register
def _close_runs() -> None:
    """Later, an unfinished loop could neither import anything nor wait for its threads."""
    for run in list(_iterated):
        with contextlib.suppress(ValueError):  # a daemon thread is still in it
            run.close()


class RunOptions(NamedTuple):
    block_size: int | None
    checkpoint: Path | None
    skip: bool
    progress: bool | None


class Run(Generic[R]):
    """A call of a streamed function. It computes while you iterate over it or collect it.

    Iterating yields `(rows, results)` in row order: a `slice`, and the results for those rows as
    NumPy arrays. A `"sum"` or `"mean"` output is that of those rows alone.

    Finished blocks are kept, in the checkpoint or else in memory. After Ctrl-C or a `break`,
    iterating or collecting again computes only the rest. As a context manager, it calls `close` at
    the end. Printing it shows its progress.

    Attributes:
        failures: The message for each row that `on_error="skip"` has left out so far, by index.
    """

    def __init__(self, evaluator: Evaluator, options: RunOptions) -> None:
        self.failures: dict[int, str] = {}
        self._evaluator, self._options = evaluator, options
        self._outputs = evaluator.outputs
        # The working folder may change before the run starts.
        self._path = options.checkpoint and options.checkpoint.absolute()
        self._memory = MemoryStore()
        self._active, self._finished = False, 0
        self._loops: weakref.WeakSet[Generator[tuple[slice, R], None, None]] = weakref.WeakSet()

    @property
    def finished(self) -> int:
        """The rows that are done. Those in a checkpoint count once the run has started."""
        return self._finished

    def close(self) -> None:
        """End a loop over the run, keep its finished blocks, and let go of the checkpoint."""
        for loop in list(self._loops):
            loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        rows, failed = (
            self._evaluator.rows,
            f", {len(self.failures):,} failed" if self.failures else "",
        )
        share = f"{self._finished * 100 // rows if rows else 100}%"
        done = f"{self._finished:,} of {counted(rows, 'row')} done"
        return f"<Run of {self._evaluator.job.name}: {done} ({share}){failed}>"

    def __iter__(self) -> Iterator[tuple[slice, R]]:
        self._loops.add(loop := self._results())
        _iterated.add(self)
        return loop

    def _results(self) -> Generator[tuple[slice, R], None, None]:
        with contextlib.closing(self._blocks()) as blocks:
            for block in blocks:
                yield slice(block.start, block.stop), self._result(block)

    def collect(self) -> R:
        """Finish the run and return its whole result, as NumPy arrays.

        PRNG keys, which NumPy has no dtype for, come as JAX arrays.
        """
        joined = Block.empty(0, self._evaluator.rows, self._outputs)
        with contextlib.closing(self._blocks()) as blocks:
            for block in blocks:
                joined.add_block(block, self._outputs)
        return self._result(joined)

    def _blocks(self) -> Generator[Block, None, None]:
        if self._active:
            raise ValueError(
                "this run is in use by a loop that has not ended. Finish that loop, or call "
                "run.close(), first."
            )
        evaluator, options = self._evaluator, self._options
        with contextlib.ExitStack() as stack:
            self._active = True
            stack.callback(setattr, self, "_active", False)
            stack.enter_context(quiet_callbacks())
            tests = {np.isnan: jax.config.jax_debug_nans, np.isinf: jax.config.jax_debug_infs}
            evaluator.forbidden = [test for test, wanted in tests.items() if wanted]
            store: Store
            if self._path is None:
                store, contents = self._memory, self._memory.contents()
            else:
                store = Folder(self._path, evaluator)
                contents = stack.enter_context(store.opened())
            scheduler = Scheduler(evaluator, store, contents, options.block_size, options.skip)
            self._finished = scheduler.finished_rows
            bar = progress_bar(
                options.progress, evaluator.job.name, " rows", evaluator.rows, self._finished
            )
            show = stack.enter_context(bar)

            def advance(rows: int) -> None:
                self._finished += rows
                show(rows)

            for block in stack.enter_context(contextlib.closing(scheduler.blocks(advance))):
                self.failures.update(block.failures)
                yield block
        if self.failures:
            row, message = next(iter(self.failures.items()))
            warn_at_caller(
                f"{len(self.failures):,} of {counted(evaluator.rows, 'row')} failed; run.failures "
                f"lists them. The first is row {row}: {message}"
            )

    def _result(self, block: Block) -> R:
        arrays = [
            y
            if output.generator is None
            else jax.random.wrap_key_data(jax.numpy.asarray(y), impl=output.generator)
            for output, y in zip(
                self._outputs, block.finished(self._outputs, block.good_rows), strict=True
            )
        ]
        evaluator = self._evaluator
        result: R = evaluator.specialization.fill(
            arrays, evaluator.unmapped_outputs, block.stop - block.start
        )
        return result
