"""Where a run keeps its finished blocks: in memory, or in a checkpoint folder."""

import contextlib
import dataclasses
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np

from .._base import _processes
from .._base._describe import describe_build
from .._base._files import UNFINISHED_SUFFIX
from . import _format, _identity
from ._block import Block
from ._computer import Engine
from ._lock import try_lock

Span = tuple[int, int]  # a start and a stop


@dataclasses.dataclass
class Contents:
    """What a store holds when a run starts."""

    finished: list[Span]  # in order, with no overlap
    with_failures: list[Span]  # some of `finished`
    any_row_worked: bool


class Store(Protocol):
    def save(self, block: Block) -> None: ...

    def load(self, start: int, stop: int) -> Block | None:
        """The block, or None if it has been lost."""


class Memory:
    def __init__(self) -> None:
        self._blocks: dict[Span, Block] = {}

    def contents(self) -> Contents:
        worked = any(block.good_rows for block in self._blocks.values())
        return Contents(sorted(self._blocks), [], worked)

    def save(self, block: Block) -> None:
        self._blocks[block.start, block.stop] = dataclasses.replace(block, samples={})

    def load(self, start: int, stop: int) -> Block:
        block = self._blocks[start, stop]  # the caller may write to what it gets
        return dataclasses.replace(block, values=[np.array(x) for x in block.values])


class Folder:
    """A checkpoint. Each process holds its own lock file for as long as it works on it."""

    def __init__(self, path: Path, engine: Engine) -> None:
        self.path, self._engine = path, engine
        self._locks = contextlib.ExitStack()
        self._id = ""

    @contextlib.contextmanager
    def opened(self) -> Iterator[Contents]:
        """Check that the folder is free and holds this job. A refusal changes nothing in it."""
        first = _processes.is_first()
        with self._locks:
            with _processes.fail_together():
                _format.read_manifest(self.path)
                job = _identity.describe_job(self._engine)
            with _processes.fail_together():
                if first:
                    self._take(job)
            with _processes.fail_together():
                self._adopt(job)
                contents, unusable = self._scan()
                self._check_function(contents)
                if not first and not self.lock(jax.process_index()):
                    raise self._in_use()
            with _processes.fail_together():
                if first:
                    self._tidy(unusable)
            yield contents

    def lock(self, process: int) -> bool:
        file = try_lock(_format.lock_path(self.path, process))
        return file is not None and self._locks.enter_context(file) is not None

    def _in_use(self) -> ValueError:
        return ValueError(
            f"checkpoint {str(self.path)!r} is in use by another run. Wait for it, stop it, or "
            "choose another folder."
        )

    def _take(self, job: dict[str, Any]) -> None:
        self._compare(_format.read_manifest(self.path), job)
        self.path.mkdir(parents=True, exist_ok=True)
        if not self.lock(0):
            raise self._in_use()
        for path in _format.lock_paths(self.path):
            if path != _format.lock_path(self.path, 0):
                if (file := try_lock(path)) is None:
                    raise self._in_use()
                file.close()
        if _format.read_manifest(self.path) is None:
            build = describe_build(self._engine.devices[0])
            origin = {"id": uuid.uuid4().hex, "build": build, "chunk_size": self._engine.chunk}
            _format.write_manifest(self.path, {**origin, **job})

    def _compare(self, manifest: dict[str, Any] | None, job: dict[str, Any]) -> None:
        if manifest is not None and (found := list(_identity.differences(manifest, job))):
            raise self._another_job("; ".join(found[:5]))

    def _another_job(self, difference: str) -> ValueError:
        return ValueError(
            f"checkpoint {str(self.path)!r} holds a different job: {difference}. Make the same "
            "call as before to resume it, or choose another folder."
        )

    def _adopt(self, job: dict[str, Any]) -> None:
        manifest, engine = _format.read_manifest(self.path), self._engine
        if manifest is None:
            raise ValueError(
                f"process {jax.process_index()} cannot see checkpoint {str(self.path)!r}. Put it "
                "on a file system that all processes share."
            )
        self._compare(manifest, job)
        self._id = manifest["id"]
        # The same chunk size gives the same rounding, whatever the device count and block size.
        same_build = manifest["build"] == describe_build(engine.devices[0])
        free = engine.program.job.chunk_size == "auto" and engine.program.job.only_chunk is None
        if (
            same_build
            and free
            and manifest["chunk_size"] <= min(4 * engine.chunk, engine.most_rows)
        ):
            engine.use_chunk(manifest["chunk_size"])

    def _scan(self) -> tuple[Contents, list[Span]]:
        contents, unusable = Contents([], [], False), []
        for start, stop in _format.list_blocks(self.path):
            end = contents.finished[-1][1] if contents.finished else 0
            block = self.load(start, stop) if end <= start < stop <= self._engine.rows else None
            if block is None:
                unusable.append((start, stop))
                continue
            contents.finished.append((start, stop))
            contents.any_row_worked |= block.good_rows > 0
            if block.failures:
                contents.with_failures.append((start, stop))
        return contents, unusable

    def _check_function(self, contents: Contents) -> None:
        spans = contents.finished
        checked = set()
        for first in (0, len(spans) // 2, len(spans) - 1):
            blocks = (self.load(*span) for span in spans[first:])
            block = next((block for block in blocks if block is not None and block.samples), None)
            if block is not None and block.start not in checked:
                checked.add(block.start)
                if difference := _identity.function_difference(self._engine, block):
                    raise self._another_job(difference)

    def _tidy(self, unusable: list[Span]) -> None:
        leftovers = list(self.path.glob("*" + UNFINISHED_SUFFIX))
        for path in leftovers + [_format.block_path(self.path, *span) for span in unusable]:
            path.unlink(missing_ok=True)

    def save(self, block: Block) -> None:
        block.setting = _identity.describe_setting(self._engine)
        try:
            _format.write_block(self.path, self._id, block)
        except OSError as error:
            error.add_note(
                f"The finished blocks in {str(self.path)!r} are safe. Make room or restore access, "
                "and run the same call again to resume."
            )
            raise

    def load(self, start: int, stop: int) -> Block | None:
        return _format.read_block(self.path, self._id, start, stop, self._engine.program.outlets)
