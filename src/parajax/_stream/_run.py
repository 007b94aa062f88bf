"""A run: what calling a streamed function returns."""

import contextlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np

from .._base._messages import counted, warn_at_caller
from .._base._progress import progress_bar
from . import _totals
from ._block import Block
from ._computer import Engine
from ._scheduler import Scheduler
from ._store import Folder, Memory, Store
from ._worker import quiet_callbacks

R = TypeVar("R")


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
    iterating or collecting again computes only the rest.

    Attributes:
        failures: The message for each row that `on_error="skip"` has left out so far, by index.
    """

    def __init__(self, engine: Engine, options: RunOptions) -> None:
        self.failures: dict[int, str] = {}
        self._engine, self._options = engine, options
        self._outlets = engine.program.outlets
        self._dtypes = [outlet.dtype for outlet in self._outlets]
        # The working folder may change before the run starts.
        self._path = options.checkpoint and options.checkpoint.absolute()
        self._memory = Memory()
        self._active = False

    def __iter__(self) -> Iterator[tuple[slice, R]]:
        with contextlib.closing(self._blocks()) as blocks:
            for block in blocks:
                yield slice(block.start, block.stop), self._result(block)

    def collect(self) -> R:
        """Finish the run and return its whole result, as NumPy arrays.

        PRNG keys, which NumPy has no dtype for, come as JAX arrays.
        """
        whole = Block.empty(0, self._engine.rows, self._outlets)
        with contextlib.closing(self._blocks()) as blocks:
            for block in blocks:
                whole.add_block(block, self._outlets)
        return self._result(whole)

    def _blocks(self) -> Generator[Block, None, None]:
        if self._active:
            raise ValueError(
                "this run is in use by a loop that has not ended. Finish that loop, or close its "
                "iterator, first."
            )
        engine, options = self._engine, self._options
        with contextlib.ExitStack() as stack:
            self._active = True
            stack.callback(setattr, self, "_active", False)
            stack.enter_context(quiet_callbacks())
            store: Store
            if self._path is None:
                store, contents = self._memory, self._memory.contents()
            else:
                store = Folder(self._path, engine)
                contents = stack.enter_context(store.opened())
            scheduler = Scheduler(engine, store, contents, options.block_size, options.skip)
            name, done = engine.program.job.name, scheduler.finished_rows
            advance = stack.enter_context(
                progress_bar(options.progress, name, " rows", engine.rows, done)
            )
            for block in stack.enter_context(contextlib.closing(scheduler.blocks(advance))):
                self.failures.update(block.failures)
                yield block
        if self.failures:
            row, message = next(iter(self.failures.items()))
            warn_at_caller(
                f"{len(self.failures):,} of {counted(engine.rows, 'row')} failed; run.failures "
                f"lists them. The first is row {row}: {message}"
            )

    def _result(self, block: Block) -> R:
        arrays = []
        for outlet, dtype, value in zip(self._outlets, self._dtypes, block.values, strict=True):
            if outlet.is_reduced:
                divisor = block.good_rows if outlet.wanted == "mean" else None
                arrays.append(_totals.finish(value, divisor, dtype))
            elif outlet.generator is None:
                arrays.append(np.moveaxis(value, 0, outlet.wanted))
            else:
                arrays.append(outlet.finish(jax.numpy.asarray(value), len(value)))
        result: R = self._engine.program.traces.first.result.fill(arrays)
        return result
