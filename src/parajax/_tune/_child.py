"""Measuring one combination, as `python -m parajax._tune._child SETTINGS OUTCOME REFERENCE`."""

import faulthandler
import functools
import json
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._base._files import write_atomically
from ._bench import Bench, Rules
from ._config import frozen
from ._decorator import Tuned
from ._report import Candidate
from ._subject import Arguments, make_subject


@functools.cache
def _run_file(file: str) -> dict[str, Any]:
    sys.path.insert(0, str(Path(file).parent))
    return runpy.run_path(file, run_name=Path(file).stem)


def _load(reference: str) -> Any:
    file, _, name = reference.rpartition(":")
    if name not in _run_file(file):
        raise NameError(f"{file} does not define {name!r}.")
    return _run_file(file)[name]


def _make_inputs(reference: str) -> Arguments:
    made = _load(reference)()
    if isinstance(made, dict):
        return (), made
    return tuple(made) if isinstance(made, tuple | list) else (made,), {}


def measure(settings: dict[str, Any], reference_path: Path) -> Candidate:
    candidate = Candidate(frozen(settings["values"]))

    def prepare(values: dict[str, Any]) -> Any:
        func = _load(settings["function"])
        subject = make_subject(func.__wrapped__ if isinstance(func, Tuned) else func, list(values))
        return subject.prepare(values, _make_inputs(settings["inputs"]), (), None)

    reference = list(np.load(reference_path).values()) if reference_path.exists() else None
    bench = Bench(prepare, Rules(**settings["rules"]), reference)
    bench.measure([candidate])
    if bench.first_error is not None:
        traceback.print_exception(bench.first_error)
    elif reference is None:
        arrays = list(map(_storable, bench.reference or []))
        write_atomically(reference_path, lambda file: np.savez(file, *arrays))
    return candidate


def _storable(array: Any) -> Any:
    if array.dtype.type.__module__ == "numpy":
        return array
    return array.astype(np.float32 if jnp.issubdtype(array.dtype, jnp.floating) else np.int32)


if __name__ == "__main__":
    faulthandler.enable()
    settings_path, outcome_path, reference_path = map(Path, sys.argv[1:])
    result = measure(json.loads(settings_path.read_bytes()), reference_path)
    outcome = {"status": result.status, "times": result.times, "error": result.error}
    print(json.dumps(outcome))
    outcome_path.write_text(json.dumps(outcome))
