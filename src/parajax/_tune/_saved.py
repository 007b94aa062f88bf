"""Tuning results on disk. docs/tuning.md describes the format."""

import ast
import contextlib
import functools
import hashlib
import inspect
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from types import CodeType
from typing import Any, TypeAlias

import jax

from .._base._describe import describe_build, describe_static, earlier_build
from .._base._files import write_atomically
from .._base._messages import warn_at_caller
from .._call._arguments import Call
from .._call._options import Options
from ._report import Candidate, Values

FORMAT = "parajax tuning"
VERSION = 1
_FIRST_OPTIONS = (
    "max_devices",
    "remainder_strategy",
    "in_axes",
    "out_axes",
    "static_argnames",
    "chunk_size",
    "max_memory",
)

Key: TypeAlias = dict[str, Any]


def make_key(
    func: Callable[..., object], call: Call, candidates: Sequence[Candidate], context: object
) -> Key:
    """All that a winner depends on. `context` is anything else that changes the timing."""
    arguments = {
        leaf.name: f"{dtype}{list(shape)}"
        for leaf, (shape, dtype, _) in zip(call.structure.operands, call.types(), strict=True)
    }
    for leaf, value in zip(call.structure.statics, call.statics, strict=True):
        arguments[leaf.name] = describe_static(value)
    return {
        "function": _describe_function(func),
        "candidates": _digest(describe_static([x.values for x in candidates])),
        "arguments": arguments,
        "context": describe_static(context),
        "build": describe_build(jax.local_devices()[0]),
        "devices": jax.device_count(),
    }


def describe_options(options: Options | None) -> object:
    """The options as the key holds them. Later ones appear only if they are set."""
    if options is None:
        return None
    fields = {
        k: v for k, v in vars(options).items() if k in _FIRST_OPTIONS or v != getattr(Options(), k)
    }
    return _Text("Options" + describe_static(fields))


class _Text(str):
    __repr__ = str.__str__


def _describe_function(func: Any) -> str:
    """Its name, and a digest of its code and of the plain values that it closes over."""
    func = inspect.unwrap(func)
    if isinstance(func, functools.partial):
        return f"{_describe_function(func.func)} {_digest(describe_static(func))}"
    if not inspect.isfunction(func):
        return describe_static(func)
    plain = (int, float, str, tuple)
    cells = [x for x in inspect.getclosurevars(func).nonlocals.values() if isinstance(x, plain)]
    return f"{func.__qualname__} {_digest(describe_static((_describe_code(func.__code__), cells)))}"


def _describe_code(code: CodeType) -> tuple[object, ...]:
    consts = [_describe_code(x) if inspect.iscode(x) else x for x in code.co_consts]
    return code.co_code, code.co_names, consts


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _path(folder: Path, key: Key) -> Path:
    return folder / f"v{VERSION}-{_digest(json.dumps(key, sort_keys=True))}.json"


def save(
    folder: Path, key: Key, candidates: Sequence[Candidate], open_names: list[str], note: str
) -> None:
    rows = [
        {**vars(x), "values": {name: describe_static(value) for name, value in x.values.items()}}
        for x in candidates
    ]
    entry = {"format": FORMAT, "version": VERSION, "key": key, "note": note, "rows": rows}
    entry["open"] = open_names
    try:
        folder.mkdir(parents=True, exist_ok=True)
        content = json.dumps(entry, indent=1).encode() + b"\n"
        write_atomically(_path(folder, key), lambda file: file.write(content))
    except OSError as error:
        warn_at_caller(f"the tuning result could not be saved in cache={str(folder)!r}: {error}")


def load(
    folder: Path, key: Key, candidates: Sequence[Candidate], open_names: list[str]
) -> tuple[list[Candidate], str] | None:
    """The stored candidates and note, or None if the entry is missing or damaged.

    Another release may have made up other values for the options in `open_names`. Its entry is
    for the same search all the same.
    """
    keys = [{**key, "build": x} for x in dict.fromkeys([key["build"], earlier_build(key["build"])])]
    paths = [_path(folder, x) for x in keys]
    with contextlib.suppress(OSError):
        paths += sorted(folder.glob(f"v{VERSION}-*.json")) if open_names else []
    return next(filter(None, (_load(x, keys, candidates, open_names) for x in paths)), None)


def _load(
    path: Path, keys: list[Key], candidates: Sequence[Candidate], open_names: list[str]
) -> tuple[list[Candidate], str] | None:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError, SyntaxError):
        entry = json.loads(path.read_bytes())
        if entry["key"] in keys:
            values = [x.values for x in candidates]
        elif {**entry["key"], "candidates": keys[0]["candidates"]} in keys:
            same_search = entry.get("open", open_names) == open_names
            values = _stored_values(entry["rows"], candidates, open_names) if same_search else []
        else:
            return None
        loaded = [
            Candidate(
                own,
                str(row["status"]),
                list(map(float, row["times"])),
                None if row["predicted"] is None else float(row["predicted"]),
                str(row["error"]),
            )
            for own, row in zip(values, entry["rows"], strict=True)
        ]
        if any(x.works and x.times for x in loaded):
            return loaded, str(entry["note"])
    return None


def _stored_values(
    rows: list[dict[str, Any]], candidates: Sequence[Candidate], open_names: list[str]
) -> list[Values]:
    """The rows' values, if they have just the user's own combinations. Options are literals."""

    def given(texts: dict[str, str]) -> frozenset[tuple[str, str]]:
        return frozenset(x for x in texts.items() if x[0] not in open_names)

    wanted = {
        given({k: describe_static(v) for k, v in x.values.items()}): x.values for x in candidates
    }
    if {given(row["values"]) for row in rows} != wanted.keys():
        return []
    return [
        {
            name: ast.literal_eval(text)
            if name in open_names
            else wanted[given(row["values"])][name]
            for name, text in row["values"].items()
        }
        for row in rows
    ]
