"""Telling whether a checkpoint belongs to this job."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base._describe import describe_build, describe_static
from .._base._messages import summarize
from ._block import Block
from ._computer import Engine

_CHUNKS_OF = ", chunks of "


def describe_job(engine: Engine) -> dict[str, Any]:
    """What two runs must have in common to share a checkpoint. Reads all inputs once."""
    inputs = {x.name: x.describe() for x in engine.inputs}
    for leaf, value in zip(engine.call.form.statics, engine.call.statics, strict=True):
        inputs[leaf.name] = {"static": describe_static(value)}
    outputs = [
        {
            "name": outlet.name,
            "shape": list(outlet.row.shape),
            "dtype": outlet.row.dtype.name,
            "key": None if outlet.generator is None else str(outlet.generator),
            "reduction": outlet.wanted if outlet.is_reduced else None,
        }
        for outlet in engine.program.outlets
    ]
    return {"rows": engine.rows, "inputs": inputs, "outputs": outputs}


def differences(stored: Mapping[str, Any], job: Mapping[str, Any]) -> Iterator[str]:
    if stored["rows"] != job["rows"]:
        yield f"it has {stored['rows']} rows, and this call has {job['rows']}"
        return
    yield from _differences("input", stored["inputs"], job["inputs"])
    old, new = ({output["name"]: output for output in x["outputs"]} for x in (stored, job))
    yield from _differences("output", old, new)
    if list(old) != list(new) and set(old) == set(new):
        yield "the outputs come in another order"


def _differences(what: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for name in {**old, **new}:
        if name not in old or name not in new:
            yield f"{what} `{name}` is {'new' if name in new else 'missing'}"
        elif old[name] != new[name]:
            key = next(
                k for k in {**old[name], **new[name]} if old[name].get(k) != new[name].get(k)
            )
            label = "value" if key == "static" else key
            change = f"had {label} {old[name].get(key)}, and now has {new[name].get(key)}"
            yield f"{what} `{name}` " + ("has other values" if key == "sha256" else change)


def describe_setting(engine: Engine) -> str:
    return f"{describe_build(engine.devices[0])}{_CHUNKS_OF}{engine.chunk}"


def function_difference(engine: Engine, block: Block) -> str | None:
    """Recompute a block's sample rows, and say how they differ, if they do."""
    build, _, chunk = block.setting.rpartition(_CHUNKS_OF)
    if build == describe_build(engine.devices[0]) and engine.program.job.only_chunk is None:
        engine = copy.copy(engine)
        engine.use_chunk(int(chunk))  # with the same rounding, even chaos repeats itself
    same_rounding = block.setting == describe_setting(engine)
    for row, stored in block.samples.items():
        pieces = engine.read(row, row + 1)
        try:
            outputs = engine.compute(engine.devices[0], pieces)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            return f"the function now fails on row {row}: {summarize(error)}"
        for outlet, old, new in zip(engine.program.outlets, stored, outputs, strict=True):
            exact = outlet.generator is not None
            if not np.array_equal(old, new[0]) and (
                exact or not _close(old, new[0], same_rounding)
            ):
                return (
                    f"the function gives other values: for row {row}, `{outlet.name}` was "
                    f"{_brief(old)} ({block.setting}), and is now {_brief(new[0])}"
                )
    return None


def _close(old: Any, new: Any, same_rounding: bool) -> bool:
    inexact = jnp.issubdtype(old.dtype, jnp.inexact)
    if same_rounding and not inexact:
        return False
    # Solvers amplify rounding, even into their step counts, so another build gets more room.
    epsilon = float(jnp.finfo(old.dtype if inexact else np.float32).eps)
    tolerance = epsilon ** (2 / 3 if same_rounding else 1 / 4)
    wide = np.complex128 if old.dtype.kind == "c" else np.float64
    old, new = old.astype(wide), new.astype(wide)
    scale = np.abs(old[np.isfinite(old)]).max(initial=0)
    return bool(np.allclose(new, old, rtol=0, atol=tolerance * scale, equal_nan=True))


def _brief(value: Any) -> str:
    return np.array2string(np.asarray(value).ravel(), threshold=6)
