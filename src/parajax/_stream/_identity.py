"""Telling whether a checkpoint has this job's inputs and outputs."""

from collections.abc import Iterator, Mapping

from .._base._describe import describe_static
from . import _structure
from ._evaluator import Evaluator
from ._format import Manifest


def describe_job(evaluator: Evaluator, rows: int) -> tuple[Manifest, Manifest]:
    """What two runs must share, for all rows and for the first `rows`. Reads all inputs."""
    entries = {x.name: x.describe(rows) for x in evaluator.inputs}
    pairs = zip(evaluator.call.structure.statics, evaluator.call.statics, strict=True)
    statics = {leaf.name: {"static": describe_static(value)} for leaf, value in pairs}
    outputs = [
        {
            "name": output.name,
            "shape": list(output.row.shape),
            "dtype": output.row.dtype.name,
            "key": None if output.generator is None else str(output.generator),
            "reduction": output.wanted if output.is_reduced else None,
        }
        for output in evaluator.outputs
    ]
    entire, beginning = (
        {
            "rows": count,
            "inputs": {**{k: x[i] for k, x in entries.items()}, **statics},
            "outputs": outputs,
        }
        for i, count in enumerate((evaluator.rows, min(rows, evaluator.rows)))
    )
    return {
        **entire,
        "result": _structure.describe(
            evaluator.specialization.front.first.result, evaluator.outputs
        ),
    }, beginning


def differences(stored: Manifest, job: Manifest) -> Iterator[str]:
    if stored["rows"] != job["rows"]:
        yield f"it has {stored['rows']} rows, and this call has only {job['rows']}"
        return
    yield from _differences("input", stored["inputs"], job["inputs"])
    old, new = ({output["name"]: output for output in x["outputs"]} for x in (stored, job))
    yield from _differences("output", old, new)
    if list(old) != list(new) and set(old) == set(new):
        yield "the outputs come in another order"


def _differences(
    what: str, old: Mapping[str, Manifest], new: Mapping[str, Manifest]
) -> Iterator[str]:
    for name in {**old, **new}:
        if name not in old or name not in new:
            yield f"{what} `{name}` is {'new' if name in new else 'missing'}"
        elif old[name] != new[name]:
            keys = {**old[name], **new[name]}
            key = next((k for k in keys if old[name].get(k) != new[name].get(k)), "sha256")
            label = "value" if key == "static" else key
            change = f"had {label} {old[name].get(key)}, and now has {new[name].get(key)}"
            yield f"{what} `{name}` " + ("has other values" if key == "sha256" else change)
