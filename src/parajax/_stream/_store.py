"""Where a run keeps its finished blocks: in memory, or in a checkpoint folder."""

import contextlib
import dataclasses
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import jax
import numpy as np

from .._base import _processes
from .._base._files import UNFINISHED_SUFFIX
from .._base._messages import counted, warn_at_caller
from .._core._engines import RefusalError, requested
from .._core._job import COMPILED
from . import _format, _identity, _old_faults
from ._block import Block
from ._evaluator import CHUNKS_OF, Evaluator
from ._format import Manifest, Span
from ._lock import Lock
from ._recheck import DifferenceError, Recheck

_SEE_THE_NOTE = "the manual's upgrade note says which results of 0.1 and 0.2.0 may be wrong"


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


class MemoryStore:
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

    def __init__(self, path: Path, evaluator: Evaluator) -> None:
        self.path, self._evaluator = path, evaluator
        self._locks = contextlib.ExitStack()
        self._id = ""

    @contextlib.contextmanager
    def opened(self) -> Iterator[Contents]:
        """Check that the folder is free and holds this job. A refusal changes nothing in it."""
        first = _processes.is_first()
        with self._locks:
            # The others do not look yet: NFS would remember for a while that there was nothing.
            with _processes.fail_together():
                stored = _format.read_manifest(self.path) if first else None
            rows = int(_processes.gather(stored["rows"] if stored else self._evaluator.rows)[0])
            with _processes.fail_together():
                job, beginning = _identity.describe_job(self._evaluator, rows)
                if first:
                    self._compare(stored, beginning)
                    self._take(job)
            with _processes.fail_together():
                manifest = self._adopt(beginning)
                contents, damaged = self._scan(manifest)
                if not first and not self.lock(jax.process_index()):
                    raise self._in_use()
            with _processes.fail_together():
                if first:
                    leftovers = self.path.glob("*" + UNFINISHED_SUFFIX)
                    for path in [*leftovers, *(_format.block_path(self.path, *x) for x in damaged)]:
                        path.unlink(missing_ok=True)
                if first and manifest["rows"] < job["rows"]:
                    _format.write_manifest(self.path, {**manifest, **job})
            yield contents

    def lock(self, process: int) -> bool:
        lock = Lock(_format.lock_path(self.path, process))
        if taken := lock.acquire():
            self._locks.callback(lock.close)
        return taken

    def _in_use(self) -> ValueError:
        return ValueError(
            f"checkpoint {str(self.path)!r} is in use by another run. Wait for it, stop it, or "
            "choose another folder."
        )

    def _take(self, job: Manifest) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if not self.lock(0):
            raise self._in_use()
        for path in set(_format.lock_paths(self.path)) - {_format.lock_path(self.path, 0)}:
            with contextlib.closing(Lock(path)) as lock:
                if not lock.acquire():
                    raise self._in_use()
        if _format.read_manifest(self.path) is None:
            evaluator = self._evaluator
            chunk = evaluator.chunk if evaluator.engine == "xla" else evaluator.xla_chunk
            origin = {"id": uuid.uuid4().hex, "build": evaluator.build, "engine": evaluator.engine}
            _format.write_manifest(self.path, {**origin, "chunk_size": chunk, **job})

    def _compare(self, manifest: Manifest | None, job: Manifest) -> None:
        if manifest is not None and (found := list(_identity.differences(manifest, job))):
            raise self._another_job("; ".join(found[:5]))

    def _another_job(self, difference: str) -> ValueError:
        return ValueError(
            f"checkpoint {str(self.path)!r} holds a different job: {difference}. Make the same "
            "call as before to resume it, or choose another folder."
        )

    def _adopt(self, beginning: Manifest) -> Manifest:
        """Take on the folder's engine and chunk size, so that the rounding stays the same."""
        manifest, evaluator = _format.read_manifest(self.path), self._evaluator
        if manifest is None:
            raise ValueError(
                f"process {jax.process_index()} cannot see checkpoint {str(self.path)!r}. Put it "
                "on a file system that all processes share."
            )
        self._compare(manifest, beginning)
        self._id, job, engine = manifest["id"], evaluator.job, manifest["engine"]
        if job.engine not in ("auto", engine):
            raise self._another_job(
                f'it was begun with engine="{engine}", and this call has "{job.engine}"'
            )
        if engine in COMPILED and evaluator.engine != engine:
            try:
                if (request := requested(job.engine)).engine == "xla":
                    raise RefusalError(request.source, request.source)
                evaluator.use_compiled(engine)
            except RefusalError as error:
                warn_at_caller(
                    f"checkpoint {str(self.path)!r} was begun on the {engine} engine, and goes on "
                    f"with {evaluator.engine}, which rounds differently: {error.cause}."
                )
        elif engine == "xla":
            free = (
                job.chunk_size == "auto"
                and job.division.only_chunk is None
                and manifest["build"] == evaluator.build
            )
            suits = manifest["chunk_size"] <= min(4 * evaluator.xla_chunk, evaluator.most_rows)
            evaluator.use_xla(manifest["chunk_size"] if free and suits else evaluator.xla_chunk)
        return manifest

    def _scan(self, manifest: Manifest) -> tuple[Contents, list[Span]]:
        contents, damaged, evaluator = Contents([], [], False), [], self._evaluator
        origins = {}
        for span, block in _format.sound_blocks(self.path, manifest, evaluator.outputs):
            if block is None:
                damaged.append(span)
                continue
            if span[1] > manifest["rows"]:
                problem = f"holds rows beyond the {manifest['rows']:,} of its {_format.MANIFEST}"
                raise _format.refusal(self.path, problem, "Restore the latest manifest, or choose")
            contents.finished.append(span)
            if block.failures:
                contents.with_failures.append(span)
            if block.good_rows:
                contents.any_row_worked, origins[span] = True, (block.setting, block.program)
        goes_on = sum(stop - start for start, stop in contents.finished) < evaluator.rows
        self._recheck(origins, goes_on)
        return contents, damaged

    def _recheck(self, origins: dict[Span, tuple[str, str | None]], goes_on: bool) -> None:
        """Refuse stored rows that are not this function's. `origins` has how each was made."""
        evaluator, name = self._evaluator, f"checkpoint {str(self.path)!r}"
        recheck, digest = (
            Recheck(evaluator, lambda span: self.load(*span)),
            evaluator.program_digest,
        )
        releases = {span: _old_faults.faulty_release(x[0]) for span, x in origins.items()}
        early = {span: release for span, release in releases.items() if release}
        changed = [span for span, x in origins.items() if x[1] != digest]

        # No callback gave values to what an engine has computed, so the digest vouches for it.
        rounded = {
            span: setting
            for span, (setting, program) in origins.items()
            if program == digest and setting != evaluator.setting and CHUNKS_OF not in setting
        }
        try:
            recheck.lightly([span for span in origins if span not in rounded])
            recheck.thoroughly(changed)
            checked, old_rows = recheck.rows, recheck.recomputed(list(early))
        except DifferenceError as error:
            doubt = f". If the function is the same, the stored rows are wrong; {_SEE_THE_NOTE}"
            raise self._another_job(str(error) + doubt * bool(early)) from error.__cause__
        try:
            _old_faults.check(evaluator, old_rows)
        except DifferenceError as error:
            raise ValueError(
                f"{name} has wrong rows: {error}. They are from parajax {min(early.values())}; "
                f"{_SEE_THE_NOTE}. Compute them again in a new folder."
            ) from None
        if any(program not in (digest, None) for _, program in origins.values()):
            warn_at_caller(
                "the function, the data that it closes over or the version of JAX has changed "
                f"since rows were stored in {name}. {counted(checked, 'row')} came out the "
                "same when computed again, so the run goes on. If others could differ, choose "
                "another folder."
            )
        if rounded and goes_on:
            warn_at_caller(
                f"the rows in {name} were computed with {next(iter(rounded.values()))}, and the "
                f"rest will be with {evaluator.setting}, which rounds differently. The function is "
                "the same, so the run goes on."
                + f" A sample showed no wrong row, but {_SEE_THE_NOTE}."
                * bool(early)
            )

    def save(self, block: Block) -> None:
        block.setting, block.program = self._evaluator.setting, self._evaluator.program_digest
        try:
            _format.write_block(self.path, self._id, block)
        except OSError as error:
            error.add_note(
                f"The finished blocks in {str(self.path)!r} are safe. Make room or restore access, "
                "and run the same call again to resume."
            )
            raise

    def load(self, start: int, stop: int) -> Block | None:
        return _format.read_block(self.path, self._id, (start, stop), self._evaluator.outputs)
