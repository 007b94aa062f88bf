"""The files of a checkpoint. docs/checkpoint-format.md is the specification."""

import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from .._base import _signals, _totals
from .._base._arrays import DType, HostArray, Shape
from .._base._files import UNFINISHED_SUFFIX, patiently, write_atomically
from .._call._results import Output
from .._core._job import COMPILED
from ._block import Block

FORMAT = "parajax checkpoint"
VERSION = 2
MANIFEST = "manifest.json"

_BLOCK = re.compile(r"rows-(\d+)-(\d+)\.npz")
_LOCK = re.compile(r"parajax-\d+\.lock")
_MADE_BY_THE_SYSTEM = re.compile(r"\..*|Thumbs\.db|desktop\.ini")

Manifest: TypeAlias = dict[str, Any]
Span: TypeAlias = tuple[int, int]  # a start and a stop


def lock_path(folder: Path, process: int) -> Path:
    return folder / f"parajax-{process}.lock"


def lock_paths(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _LOCK.fullmatch(path.name)]


def block_path(folder: Path, start: int, stop: int) -> Path:
    return folder / f"rows-{start:012d}-{stop:012d}.npz"


def list_blocks(folder: Path) -> list[Span]:
    matches = (_BLOCK.fullmatch(path.name) for path in folder.iterdir())
    return sorted((int(match[1]), int(match[2])) for match in matches if match)


def read_manifest(folder: Path, *, alone: bool = True) -> Manifest | None:
    """The manifest, or None if there is no checkpoint yet. If `alone`, refuses other files."""
    if not folder.exists():
        return None
    if not folder.is_dir():
        raise refusal(folder, "is a file, not a folder")
    names = sorted(path.name for path in folder.iterdir())
    manifest = _parse_manifest(folder) if MANIFEST in names else None
    for name in names if alone or manifest is None else ():
        known = _LOCK.fullmatch(name) or _MADE_BY_THE_SYSTEM.fullmatch(name)
        if _BLOCK.fullmatch(name) and manifest is None:
            raise refusal(folder, f"has blocks but no {MANIFEST}")
        if not (
            known or _BLOCK.fullmatch(name) or name == MANIFEST or name.endswith(UNFINISHED_SUFFIX)
        ):
            raise refusal(folder, f"holds other files, such as {name!r}", "Move them, or choose")
    return manifest


def _parse_manifest(folder: Path) -> Manifest:
    try:
        path = folder / MANIFEST
        manifest: Manifest = {} if path.is_dir() else json.loads(patiently(path.read_bytes))
        ours = manifest["format"] == FORMAT
    except (ValueError, TypeError, KeyError, RecursionError):
        ours = False
    if not ours:
        raise refusal(folder, f"has a {MANIFEST} that is damaged or is not a checkpoint's")
    version = manifest.get("version")
    if _is_count(version) and manifest["version"] > VERSION:
        problem = f"has the newer format version {version}, and this parajax reads {VERSION}"
        raise refusal(folder, problem, "Upgrade parajax, or choose")
    manifest = {"engine": "xla", "result": None, **manifest} if version == 1 else manifest
    if (field := next(_bad_fields(manifest), None)) is not None:
        raise refusal(
            folder,
            f"has a {MANIFEST} whose field `{field}` is missing or has a bad value, so it is "
            "damaged or has a newer format",
            "Restore it, or choose",
        )
    return manifest


def _is_count(value: object, least: int = 0) -> bool:
    return type(value) is int and least <= value < 2**63


def _is_dtype(name: object) -> bool:
    try:
        return isinstance(name, str) and bool(
            jnp.issubdtype(np.dtype(name), jnp.number) or name == "bool"
        )
    except (TypeError, ValueError, SyntaxError):
        return False


def _bad_fields(manifest: Manifest) -> Iterator[str]:
    def is_text(value: object) -> bool:
        return isinstance(value, str)

    def check(prefix: str, entry: object, **tests: Callable[[Any], object]) -> Iterator[str]:
        for name, test in tests.items():
            if not isinstance(entry, dict) or name not in entry or not test(entry[name]):
                yield prefix + name

    def is_shape(value: object) -> bool:
        return isinstance(value, list) and all(map(_is_count, value))

    yield from check(
        "",
        manifest,
        version=lambda x: _is_count(x, 1),
        id=is_text,
        build=is_text,
        chunk_size=lambda x: _is_count(x, 1),
        engine=lambda x: x in ("xla", *COMPILED),
        rows=_is_count,
        inputs=lambda x: isinstance(x, dict),
        outputs=lambda x: isinstance(x, list),
        result=lambda x: x is None or isinstance(x, dict),
    )
    for name, entry in manifest["inputs"].items():
        if not (isinstance(entry, dict) and is_text(entry.get("static"))):
            is_axis = lambda x: x is None or _is_count(x)  # noqa: E731
            yield from check(
                f"inputs.{name}.",
                entry,
                axis=is_axis,
                shape=is_shape,
                dtype=is_text,
                sha256=is_text,
            )
            if entry["axis"] is not None and entry["shape"][entry["axis"] :][:1] != [
                manifest["rows"]
            ]:
                yield "rows"
    for i, entry in enumerate(outputs := manifest["outputs"]):
        yield from check(
            f"outputs[{i}].",
            entry,
            name=is_text,
            shape=is_shape,
            dtype=_is_dtype,
            key=lambda x: x is None or is_text(x),
            reduction=lambda x: x in (None, "sum", "mean"),
        )
    if manifest["result"] is not None:

        def each(test: Callable[[Any, Any], bool]) -> Callable[[Any], bool]:
            return lambda xs: (
                isinstance(xs, list) and len(xs) == len(outputs) and all(map(test, xs, outputs))
            )

        yield from check(
            "result.",
            manifest["result"],
            tree=lambda _: True,
            axes=each(lambda x, output: _is_count(x) and x <= len(output["shape"])),
            dtypes=each(lambda x, _: _is_dtype(x)),
        )


def refusal(folder: Path, problem: str, remedy: str = "Choose") -> ValueError:
    return ValueError(f"checkpoint {str(folder)!r} {problem}. {remedy} a new or empty folder.")


def write_manifest(folder: Path, content: Manifest) -> None:
    text = json.dumps({"format": FORMAT, **content, "version": VERSION}, indent=2) + "\n"
    write_atomically(folder / MANIFEST, lambda file: file.write(text.encode()))


def write_block(folder: Path, checkpoint_id: str, block: Block) -> None:
    details = {
        "id": checkpoint_id,
        "rows": [block.start, block.stop],
        "failures": block.failures,
        "samples": list(block.samples),
        "setting": block.setting,
        "program": block.program,
    }
    arrays: dict[str, Any] = {"details": np.frombuffer(json.dumps(details).encode(), np.uint8)}
    for i, values in enumerate(block.values):
        arrays[f"output{i}"] = _plain(values)
        if block.samples:
            arrays[f"sample{i}"] = _plain(np.stack([row[i] for row in block.samples.values()]))
    path = block_path(folder, block.start, block.stop)
    write_atomically(path, lambda file: np.savez(file, **arrays))


def _plain(array: HostArray) -> HostArray:
    """NumPy's files cannot name `bfloat16` and its like, so they hold the bits."""
    return array if array.dtype.type.__module__ == "numpy" else array.view(f"u{array.itemsize}")


class _ForeignBlockError(Exception):
    pass


def read_block(
    folder: Path, checkpoint_id: str, span: Span, outputs: Sequence[Output]
) -> Block | None:
    """A stored block, or None if it is missing or damaged."""
    path = block_path(folder, *span)
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError:  # for a folder, Windows has a `PermissionError`
        if not path.is_dir():
            raise
        problem = f"has a folder where the block {path.name} belongs"
        raise refusal(folder, problem, "Move it away, or choose") from None
    try:
        return _parse_block(content, checkpoint_id, Block(*span, []), outputs)
    except MemoryError:
        raise
    except _ForeignBlockError as error:
        problem = f"holds {path.name}, whose {error} is not that of its {MANIFEST}"
        raise refusal(
            folder, problem, "Restore the manifest, move that file away, or choose"
        ) from None
    except Exception as error:  # damage shows up as almost any error, or as a failed CRC-32
        _signals.raise_if_from_handler(error)
        return None


def sound_blocks(
    folder: Path, manifest: Manifest, outputs: Sequence[Output]
) -> Iterator[tuple[Span, Block | None]]:
    """The blocks in row order, with None for a damaged one. Overlapping ones are left out."""
    end = 0
    for span in list_blocks(folder):
        if span[0] >= end:
            block = read_block(folder, manifest["id"], span, outputs) if span[0] < span[1] else None
            end = end if block is None else span[1]
            yield span, block


def _parse_block(
    content: bytes, checkpoint_id: str, block: Block, outputs: Sequence[Output]
) -> Block | None:
    def typed(array: HostArray, shape: Shape, dtype: DType) -> HostArray:
        if array.shape != shape or array.dtype != _plain(np.empty(0, dtype)).dtype:
            raise _ForeignBlockError("shape or dtype")
        return array.view(dtype)

    with np.load(io.BytesIO(content), allow_pickle=False) as file:
        details = json.loads(file["details"].tobytes())
        if details["id"] != checkpoint_id:
            raise _ForeignBlockError("id")
        if details["rows"] != [block.start, block.stop]:
            return None
        if sum(name.startswith("output") for name in file) > len(outputs):
            raise _ForeignBlockError("number of outputs")
        for i, output in enumerate(outputs):
            values, shape = file[f"output{i}"], output.row.full_shape(block.stop - block.start)
            if output.is_reduced:  # version 1 has the totals for a mean of integers as integers
                like = _totals.zero(output.row.shape, output.dtype)
                values, shape = (
                    values.astype(like.dtype) if values.dtype.kind in "iu" else values,
                    like.shape,
                )
            block.values.append(
                typed(values, shape, like.dtype if output.is_reduced else output.row.dtype)
            )
        if sampled := details["samples"]:
            samples = [
                typed(file[f"sample{i}"], output.row.full_shape(len(sampled)), output.row.dtype)
                for i, output in enumerate(outputs)
            ]
            block.samples = {row: [y[i, ...] for y in samples] for i, row in enumerate(sampled)}
    block.failures = {int(row): message for row, message in details["failures"].items()}
    block.setting, block.program = details["setting"], details.get("program")
    texts = (block.setting, block.program or "", *block.failures.values())
    inside = all(block.start <= row < block.stop for row in (*block.failures, *block.samples))
    return block if inside and all(isinstance(x, str) for x in texts) else None
