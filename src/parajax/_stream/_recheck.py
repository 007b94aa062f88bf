"""Telling whether a checkpoint's rows are this function's, by computing some of them again."""

import copy
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._base import _totals
from .._base._arrays import HostArray
from .._base._messages import summarize
from .._call._results import Output
from ._block import Block
from ._evaluator import CHUNKS_OF, Evaluator
from ._format import Span

# For a function that is not known to be the same: so many rows, or as many as fit in this time.
_ROWS, _SECONDS = 256, 30.0

Load = Callable[[Span], Block | None]


class DifferenceError(Exception):
    pass


class Row(NamedTuple):
    """A row's value for each output, as it was stored and as it comes out now."""

    number: int
    setting: str  # of its block
    old: list[HostArray]
    new: list[HostArray]


class Recheck:
    """Each method raises `DifferenceError` at the first stored value that it cannot repeat."""

    def __init__(self, evaluator: Evaluator, load: Load) -> None:
        self._evaluator, self._load = evaluator, load
        self.rows = 0  # that have been computed again

    def lightly(self, spans: Sequence[Span]) -> None:
        """Six rows. Even an unchanged program may call Python code that has changed."""
        checked = set()
        for first in (0, len(spans) // 2, len(spans) - 1):
            blocks = map(self._load, spans[first:])
            block = next((block for block in blocks if block is not None and block.samples), None)
            if block is not None and block.start not in checked:
                checked.add(block.start)
                for row, stored in block.samples.items():
                    self._compare_row(block, row, stored)

    def thoroughly(self, spans: Sequence[Span]) -> None:
        """Rows from all over the blocks, and the sums of the blocks that they are in."""
        outputs, summed = self._evaluator.outputs, set()
        for block, row in self._sample(spans):
            if not all(x.is_reduced for x in outputs):
                stored = zip(outputs, block.values, strict=True)
                self._compare_row(
                    block, row, [None if x.is_reduced else y[row - block.start] for x, y in stored]
                )
            if any(x.is_reduced for x in outputs) and block.start not in summed:
                summed.add(block.start)
                self._compare_totals(block)

    def recomputed(self, spans: Sequence[Span]) -> list[Row]:
        """Rows from all over the blocks. A block with a sum has only its samples to offer."""
        found, has_sums = dict[int, Row](), any(x.is_reduced for x in self._evaluator.outputs)
        for block, row in self._sample(spans):
            rows = (
                block.samples if has_sums else {row: [y[row - block.start] for y in block.values]}
            )
            for number in rows.keys() - found.keys():
                new = [y[0] for y in self._compute(self._evaluator, number, number + 1)]
                found[number] = Row(number, block.setting, list(map(np.array, rows[number])), new)
        return list(found.values())

    def _sample(self, spans: Sequence[Span]) -> Iterator[tuple[Block, int]]:
        """Good rows, in an order that covers the blocks evenly whenever the time is up."""
        if not spans:
            return
        deadline, block = time.monotonic() + _SECONDS, None
        ends = np.cumsum([stop - start for start, stop in spans])
        places = np.unique(np.linspace(0, ends[-1] - 1, _ROWS).round().astype(int))
        for place in places[list(_spread(len(places)))]:
            number = int(np.searchsorted(ends, place, "right"))
            span, row = spans[number], int(spans[number][1] - (ends[number] - place))
            block = block if block is not None and block.start == span[0] else self._load(span)
            if time.monotonic() > deadline:
                return
            if block is not None and row not in block.failures:
                yield block, row

    def _like(self, block: Block) -> Evaluator:
        """With the same rounding, even chaos repeats itself."""
        evaluator = self._evaluator
        build, _, chunk = block.setting.rpartition(CHUNKS_OF)
        if (
            build == evaluator.build
            and chunk.isdecimal()
            and evaluator.job.division.only_chunk is None
            and block.setting != evaluator.setting
        ):
            evaluator = copy.copy(evaluator)
            evaluator.use_xla(int(chunk))
        return evaluator

    def _compute(self, evaluator: Evaluator, start: int, stop: int) -> list[HostArray]:
        pieces = evaluator.read(start, stop)
        self.rows += stop - start
        try:
            return evaluator.compute(0, pieces, stop - start)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            raise DifferenceError(
                f"the function now fails from row {start} on: {summarize(error)}"
            ) from error

    def _compare_row(self, block: Block, row: int, stored: Sequence[HostArray | None]) -> None:
        evaluator = self._like(block)
        new = self._compute(evaluator, row, row + 1)
        for i, (output, old) in enumerate(zip(evaluator.outputs, stored, strict=True)):
            if old is not None:
                others = (
                    np.stack([x[i] for x in block.samples.values()])
                    if output.is_reduced
                    else block.values[i]
                )
                _compare(f"row {row}", output, block, evaluator, old, new[i][0], others[:_ROWS])

    def _compare_totals(self, block: Block) -> None:
        """A sum keeps no rows, so it takes the whole block to check it."""
        evaluator, again = (
            self._like(block),
            Block.empty(block.start, block.stop, self._evaluator.outputs),
        )
        edges = [block.start - 1, *sorted(block.failures), block.stop]
        for before, stop in itertools.pairwise(edges):
            for start in range(before + 1, stop, evaluator.capacity):
                values = self._compute(evaluator, start, min(start + evaluator.capacity, stop))
                again.add_rows(start, values, evaluator.outputs)
        for i, output in enumerate(evaluator.outputs):
            if output.is_reduced:
                old, new = (_totals.finish(x.values[i], x.values[i].dtype) for x in (block, again))
                others = (
                    np.stack([x[i] for x in block.samples.values()]).astype(old.dtype)
                    * block.good_rows**0.5
                )
                where = f"the sum of rows {block.start} to {block.stop - 1}"
                _compare(where, output, block, evaluator, old, new, others)


def _spread(count: int) -> Iterator[int]:
    """The numbers below `count`, ordered by their reversed bits."""
    return iter(sorted(range(count), key=lambda i: f"{i:016b}"[::-1]))


def _compare(
    where: str,
    output: Output,
    block: Block,
    evaluator: Evaluator,
    old: HostArray,
    new: HostArray,
    others: HostArray,
) -> None:
    """Element by element. `others` are more rows, which tell each element's usual size."""
    same_rounding, inexact = block.setting == evaluator.setting, output.row.is_inexact
    if np.array_equal(old, new):
        return
    if output.generator is None and (inexact or not same_rounding):
        # Solvers amplify rounding, even into their step counts, so another build gets more room.
        epsilon = float(jnp.finfo(output.row.dtype if inexact else np.float32).eps)
        rtol = epsilon ** (2 / 3 if same_rounding else 1 / 4)
        wide = np.complex128 if output.row.dtype.kind == "c" else np.float64
        usual = np.median(np.nan_to_num(np.abs(others.astype(wide)), posinf=0), 0)
        atol = usual * (4 * epsilon if same_rounding else rtol)
        if np.isclose(
            np.asarray(new, wide), np.asarray(old, wide), rtol, atol, equal_nan=True
        ).all():
            return
    raise DifferenceError(
        f"the function gives other values: for {where}, `{output.name}` was {brief(old)} "
        f"({block.setting}), and is now {brief(new)}"
    )


def brief(value: HostArray) -> str:
    return np.array2string(np.asarray(value).ravel(), threshold=6)
