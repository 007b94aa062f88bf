"""Checks of single values, whose errors name the option and the remedy."""

import math
import numbers
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"


def check_count(name: str, value: Any, otherwise: str = "", least: int = 1) -> int:
    """Return `value` as an `int` of at least `least`. `otherwise` lists the other choices."""
    if is_integer(value) and value >= least:
        return int(value)
    choices = f"an integer of {least} or more" + (f", {otherwise}" if otherwise else "")
    misspelt = isinstance(value, str) and '"' in otherwise
    error = ValueError if is_integer(value) or misspelt else TypeError
    raise error(f"{name} must be {choices}, but got {value!r}.")


def check_amount(name: str, value: Any) -> float | None:
    if value is None:
        return None
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_real and 0 <= value < math.inf:
        return float(value)
    error = ValueError if is_real else TypeError
    raise error(f"{name} must be a finite number of 0 or more, but got {value!r}.")


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"invalid {name}: {value!r}. Choose one of {listed}.")


def check_folder(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be the path of a folder, or None, but got {value!r}.")
    if not os.fspath(value):
        raise ValueError(f"{name} is empty. Name a folder, or pass None.")
    return Path(value).expanduser()
