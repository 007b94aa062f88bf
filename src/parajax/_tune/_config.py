"""The configuration file of `python -m parajax tune`."""

import difflib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .._call._options import check_amount, check_count, check_folder
from ._search import check_hyperparams, check_search


class ConfigError(Exception):
    """A one-line message that names the place."""


class Config(NamedTuple):
    function: str
    inputs: str
    hyperparams: dict[str, list[Any]]
    cpu_devices: list[int]
    repeats: int
    search: str
    timeout: float | None
    rtol: float | None
    atol: float | None
    results_folder: Path
    save_best_k: int | None


_DEFAULTS: dict[str, Any] = {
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
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: bad text encoding; save the file as UTF-8.") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path}: {getattr(error, 'strerror', error)}") from None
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
    return Config(**checked)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"the key {repeated[0]!r} is given twice. Keep one.")
    return dict(pairs)


def _checks(folder: Path) -> dict[str, Callable[[str, Any], Any]]:
    def reference(key: str, value: Any) -> str:
        file, _, name = value.rpartition(":") if isinstance(value, str) else ("", "", "")
        if not file or not name.isidentifier():
            raise ValueError(f'{key} must look like "file.py:name", but got {value!r}.')
        if not (folder / file).is_file():
            raise ValueError(f"{key} names {file!r}, which is not in the config's folder.")
        return f"{folder / file}:{name}"

    def hyperparams(key: str, value: Any) -> dict[str, list[Any]]:
        if isinstance(value, dict) and "cpu_devices" in value:
            raise ValueError(f"cpu_devices belongs beside {key}, not in it.")
        return check_hyperparams(frozen(value))

    def counts(key: str, value: Any) -> list[int]:
        listed = [] if value is None else value if isinstance(value, list) else [value]
        return list(dict.fromkeys(check_count(key, count) for count in listed))

    def strategy(key: str, value: Any) -> Any:
        check_search(value)
        return value

    return {
        "function": reference,
        "inputs": reference,
        "hyperparams": hyperparams,
        "cpu_devices": counts,
        "repeats": check_count,
        "search": strategy,
        **dict.fromkeys(("timeout", "rtol", "atol"), check_amount),
        "results_folder": lambda key, value: folder / check_folder(key, value),
        "save_best_k": lambda key, value: None if value is None else check_count(key, value),
    }


def frozen(value: Any) -> Any:
    """Turn JSON's lists into tuples, which can be static."""
    if isinstance(value, dict):
        return {key: frozen(item) for key, item in value.items()}
    return tuple(map(frozen, value)) if isinstance(value, list) else value
