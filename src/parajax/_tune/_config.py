"""The configuration file of `python -m parajax tune`."""

import collections
import difflib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from .._base._checks import check_amount, check_count, check_folder
from ._search import check_combinations, check_hyperparams, check_search

Json: TypeAlias = Any


class ConfigError(Exception):
    """A one-line message that names the place."""


class Config(NamedTuple):
    function: str
    inputs: str
    hyperparams: dict[str, list[Json]]
    cpu_devices: list[int]
    repeats: int
    search: str
    timeout: float | None
    rtol: float | None
    atol: float | None
    results_folder: Path
    save_best_k: int | None


_MOST_DEPTH = 32
_TOO_DEEP = f"lists and objects are nested deeper than the limit of {_MOST_DEPTH}. Flatten them."
_DEFAULTS: dict[str, Json] = {
    "hyperparams": {},
    "cpu_devices": None,
    "repeats": 5,
    "search": "exhaustive",
    "timeout": 300,
    "rtol": None,
    "atol": None,
    "results_folder": "results",
    "save_best_k": None,
}


def read_config(path: Path) -> Config:
    try:
        content = path.read_bytes()
        given = json.loads(content, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}:{error.lineno}:{error.colno}: bad JSON: {error.msg}") from None
    except RecursionError:
        raise ConfigError(f"{path}: {_TOO_DEEP}") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: bad text encoding; save the file as UTF-8.") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path}: {getattr(error, 'strerror', error)}") from None
    if _depth(given) > _MOST_DEPTH:
        raise ConfigError(f"{path}: {_TOO_DEEP}")
    if not isinstance(given, dict):
        raise ConfigError(f"{path}:1: expected a JSON object with the keys function and inputs.")

    def place(key: str) -> str:
        text = content.decode(json.detect_encoding(content))
        match = re.search(re.escape(json.dumps(key, ensure_ascii=False)) + r"\s*:", text)
        return f"{path}:{len(text[: match.end()].splitlines())}" if match else str(path)

    for key in given:
        if key not in Config._fields:
            close = difflib.get_close_matches(key.lower(), Config._fields, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Use {', '.join(Config._fields)}."
            raise ConfigError(f"{place(key)}: unknown key {key!r}. {hint}")
    checked = {}
    for key, check in _checks(path.absolute().parent).items():
        try:
            checked[key] = check(key, given.get(key, _DEFAULTS.get(key)))
        except (TypeError, ValueError, ImportError) as error:
            raise ConfigError(f"{place(key)}: {error}") from None
    if not checked["hyperparams"] and not checked["cpu_devices"]:
        raise ConfigError(f"{path}: nothing to tune. List values in hyperparams or cpu_devices.")
    try:
        check_combinations(
            [*map(len, checked["hyperparams"].values()), len(checked["cpu_devices"]) or 1]
        )
    except ValueError as error:
        raise ConfigError(f"{place('hyperparams')}: {error}") from None
    return Config(**checked)


def _depth(value: Json) -> int:
    level, depth = [value], 0
    while level := [x for x in level if isinstance(x, dict | list)]:
        level = [item for x in level for item in (x.values() if isinstance(x, dict) else x)]
        depth += 1
    return depth


def _as_integers(value: Json) -> Json:
    """JSON has one kind of number, so `5.0` is 5."""
    if isinstance(value, list):
        return list(map(_as_integers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _without_repeats(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    counts = collections.Counter(key for key, _ in pairs)
    if repeated := [key for key, count in counts.items() if count > 1]:
        raise ValueError(f"the key {repeated[0]!r} is given twice. Keep one.")
    return dict(pairs)


def _checks(folder: Path) -> dict[str, Callable[[str, Json], Json]]:
    def reference(key: str, value: Json) -> str:
        file, _, name = value.rpartition(":") if isinstance(value, str) else ("", "", "")
        if not file or not name.isidentifier():
            raise ValueError(f'{key} must look like "file.py:name", but got {value!r}.')
        if not (folder / file).is_file():
            raise ValueError(f"{key} names {file!r}, which is not in the config's folder.")
        return f"{folder / file}:{name}"

    def hyperparams(key: str, value: Json) -> dict[str, list[Json]]:
        if isinstance(value, dict) and "cpu_devices" in value:
            raise ValueError(f"cpu_devices belongs beside {key}, not in it.")
        if isinstance(value, dict):
            value = {
                k: _as_integers(v) if k in ("chunk_size", "max_devices") else v
                for k, v in value.items()
            }
        return check_hyperparams(frozen(value))

    def counts(key: str, value: Json) -> list[int]:
        listed = [] if value is None else value if isinstance(value, list) else [value]
        return list(dict.fromkeys(check_count(key, count) for count in _as_integers(listed)))

    def strategy(key: str, value: Json) -> Json:
        check_search(value)
        return value

    return {
        "function": reference,
        "inputs": reference,
        "hyperparams": hyperparams,
        "cpu_devices": counts,
        "repeats": lambda key, value: check_count(key, _as_integers(value)),
        "search": strategy,
        **dict.fromkeys(("timeout", "rtol", "atol"), check_amount),
        "results_folder": lambda key, value: folder / check_folder(key, value),
        "save_best_k": lambda key, value: (
            None if value is None else check_count(key, _as_integers(value))
        ),
    }


def frozen(value: Json) -> Json:
    """Turn JSON's lists into tuples, which can be static."""
    if isinstance(value, dict):
        return {key: frozen(item) for key, item in value.items()}
    return tuple(map(frozen, value)) if isinstance(value, list) else value
