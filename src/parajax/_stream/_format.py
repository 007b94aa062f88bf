"""The files of a checkpoint. docs/checkpoint-format.md is the specification."""

import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._base._files import UNFINISHED_SUFFIX, write_atomically
from .._call._results import Outlet
from ._block import Block

FORMAT = "parajax checkpoint"
VERSION = 1
MANIFEST = "manifest.json"

_BLOCK = re.compile(r"rows-(\d+)-(\d+)\.npz")
_LOCK = re.compile(r"parajax-\d+\.lock")
_MADE_BY_THE_SYSTEM = re.compile(r"\.DS_Store|\._.*|\.nfs.*|Thumbs\.db|desktop\.ini")


def lock_path(folder: Path, process: int) -> Path:
    return folder / f"parajax-{process}.lock"


def lock_paths(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _LOCK.fullmatch(path.name)]


def block_path(folder: Path, start: int, stop: int) -> Path:
    return folder / f"rows-{start:012d}-{stop:012d}.npz"


def list_blocks(folder: Path) -> list[tuple[int, int]]:
    matches = (_BLOCK.fullmatch(path.name) for path in folder.iterdir())
    return sorted((int(match[1]), int(match[2])) for match in matches if match)


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """The manifest, or None if there is no checkpoint yet. Refuses any other folder."""
    if not folder.exists():
        return None
    if not folder.is_dir():
        raise _refusal(folder, "is a file, not a folder")
    names = sorted(path.name for path in folder.iterdir())
    manifest = _parse_manifest(folder) if MANIFEST in names else None
    for name in names:
        known = _LOCK.fullmatch(name) or _MADE_BY_THE_SYSTEM.fullmatch(name)
        if _BLOCK.fullmatch(name) and manifest is None:
            raise _refusal(folder, f"has blocks but no {MANIFEST}")
        if not (
            known or _BLOCK.fullmatch(name) or name == MANIFEST or name.endswith(UNFINISHED_SUFFIX)
        ):
            raise _refusal(folder, f"holds other files, such as {name!r}", "Move them, or choose")
    return manifest


def _parse_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
        ours = manifest["format"] == FORMAT
        newer = manifest["version"] > VERSION
    except (ValueError, TypeError, KeyError):
        ours = newer = False
    if ours and newer:
        problem = (
            f"has the newer format version {manifest['version']}, and this parajax reads {VERSION}"
        )
        raise _refusal(folder, problem, "Upgrade parajax, or choose")
    if not ours or not manifest.keys() >= {
        "rows",
        "inputs",
        "outputs",
        "build",
        "chunk_size",
        "id",
    }:
        raise _refusal(folder, f"has a {MANIFEST} that is damaged or is not a checkpoint's")
    return manifest


def _refusal(folder: Path, problem: str, remedy: str = "Choose") -> ValueError:
    return ValueError(f"checkpoint {str(folder)!r} {problem}. {remedy} a new or empty folder.")


def write_manifest(folder: Path, content: Mapping[str, Any]) -> None:
    text = json.dumps({"format": FORMAT, "version": VERSION, **content}, indent=2) + "\n"
    write_atomically(folder / MANIFEST, lambda file: file.write(text.encode()))


def write_block(folder: Path, checkpoint_id: str, block: Block) -> None:
    details = {
        "id": checkpoint_id,
        "rows": [block.start, block.stop],
        "failures": block.failures,
        "samples": list(block.samples),
        "setting": block.setting,
    }
    arrays: dict[str, Any] = {"details": np.frombuffer(json.dumps(details).encode(), np.uint8)}
    for i, values in enumerate(block.values):
        arrays[f"output{i}"] = _plain(values)
        if block.samples:
            arrays[f"sample{i}"] = _plain(np.stack([row[i] for row in block.samples.values()]))
    path = block_path(folder, block.start, block.stop)
    write_atomically(path, lambda file: np.savez(file, **arrays))


def _plain(array: Any) -> Any:
    """NumPy's files cannot name `bfloat16` and its like, so they hold the bits."""
    return array if array.dtype.type.__module__ == "numpy" else array.view(f"u{array.itemsize}")


def read_block(
    folder: Path, checkpoint_id: str, start: int, stop: int, outlets: Sequence[Outlet]
) -> Block | None:
    """A stored block, or None if it is missing or damaged."""
    try:
        content = block_path(folder, start, stop).read_bytes()
    except FileNotFoundError:
        return None
    try:
        return _parse_block(content, checkpoint_id, Block.empty(start, stop, outlets), outlets)
    except MemoryError:
        raise
    except Exception:  # damage shows up as almost any error, or as a failed CRC-32
        return None


def _parse_block(
    content: bytes, checkpoint_id: str, block: Block, outlets: Sequence[Outlet]
) -> Block | None:
    def typed(array: Any, shape: tuple[int, ...], dtype: Any) -> Any:
        if array.shape != shape or array.dtype != _plain(np.empty(0, dtype)).dtype:
            raise ValueError("the array does not match the manifest")
        return array.view(dtype)

    with np.load(io.BytesIO(content), allow_pickle=False) as file:
        details = json.loads(file["details"].tobytes())
        if details["id"] != checkpoint_id or details["rows"] != [block.start, block.stop]:
            return None
        block.values = [
            typed(file[f"output{i}"], x.shape, x.dtype) for i, x in enumerate(block.values)
        ]
        if sampled := details["samples"]:
            samples = [
                typed(file[f"sample{i}"], outlet.row.full_shape(len(sampled)), outlet.row.dtype)
                for i, outlet in enumerate(outlets)
            ]
            block.samples = {row: [y[i, ...] for y in samples] for i, row in enumerate(sampled)}
    block.failures = {int(row): message for row, message in details["failures"].items()}
    block.setting = details["setting"]
    return block
