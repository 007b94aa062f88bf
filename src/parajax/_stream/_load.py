"""Reading a checkpoint without its function or its inputs."""

import dataclasses
import os

import numpy as np

from .._base._arrays import HostArray, PyTree
from .._base._checks import check_folder
from .._call._results import Output
from .._core._job import ArgumentSpec
from . import _format, _structure
from ._block import Block, missing
from ._format import Manifest


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Saved:
    """What a checkpoint holds. [`load`][parajax.load] returns one.

    Attributes:
        results: NumPy arrays in the result's own dicts, lists and tuples or, if it has other
            containers, in a dict by output name. Missing and failed rows hold NaN, or zero if the
            dtype has none. Sums and means are over the good rows so far. PRNG keys are raw data.
        done: For each row, whether it has been computed. That includes rows that failed.
        failures: The message for each failed row, by index.
    """

    results: PyTree
    done: HostArray
    failures: dict[int, str]

    def __repr__(self) -> str:
        done = f"{self.done.sum():,} of {len(self.done):,} rows done"
        return f"<Saved: {done}, {len(self.failures):,} failed>"


def load(folder: str | os.PathLike[str]) -> Saved:
    """Read the results so far from a checkpoint of [`stream`][parajax.stream].

    It needs neither the function nor the inputs, changes nothing, and works while a run is writing.

    Args:
        folder: The checkpoint.

    Raises:
        ValueError: If the folder holds no checkpoint.

    Example:
        ```python
        import numpy as np
        import parajax

        parajax.stream(lambda x: {"double": 2 * x}, checkpoint="runs/twice")(np.arange(9)).collect()
        saved = parajax.load("runs/twice")
        assert saved.done.all() and saved.results["double"][4] == 8
        ```
    """
    path = check_folder("folder", folder)
    manifest = _format.read_manifest(path, alone=False)
    if manifest is None:
        raise ValueError(
            f"there is no checkpoint in {str(path)!r}. Name the folder that was given to stream; "
            "it is made when the run is first iterated or collected."
        )
    outputs, rows = _outputs(manifest), manifest["rows"]
    try:
        joined, done = Block.empty(0, rows, outputs), np.zeros(rows, bool)
    except (MemoryError, ValueError):
        raise ValueError(
            f"checkpoint {str(path)!r} has {rows:,} rows by its {_format.MANIFEST}, which do not "
            "fit in memory. Read its blocks one by one with NumPy, or restore the manifest."
        ) from None
    for output, values in zip(outputs, joined.values, strict=True):
        if not output.is_reduced:
            values[...] = missing(values.dtype)
    for (start, stop), block in _format.sound_blocks(path, manifest, outputs):
        if block is not None and stop <= rows:  # the run may have been extended meanwhile
            joined.add_block(block, outputs)
            done[start:stop] = True
    arrays, names = (
        joined.finished(outputs, int(done.sum()) - len(joined.failures)),
        [x.name for x in outputs],
    )
    tree = manifest["result"]["tree"] if manifest["result"] else _structure.from_names(names)
    try:
        return Saved(_structure.rebuild(tree, names, arrays), done, joined.failures)
    except (AttributeError, LookupError, TypeError, ValueError):
        problem = f"has a {_format.MANIFEST} whose field `result.tree` has a bad value"
        raise _format.refusal(path, problem, "Restore it, or choose") from None


def _outputs(manifest: Manifest) -> list[Output]:
    outputs = []
    for i, entry in enumerate(manifest["outputs"]):
        row = ArgumentSpec(tuple(entry["shape"]), np.dtype(entry["dtype"]), False, True)
        axis, dtype = 0, row.dtype
        if manifest["result"]:
            axis, dtype = manifest["result"]["axes"][i], manifest["result"]["dtypes"][i]
        elif (
            entry["reduction"] and not row.is_inexact
        ):  # version 1 does not say, so none is narrowed
            dtype = "f8" if entry["reduction"] == "mean" else "u8" if dtype.kind == "u" else "i8"
        outputs.append(
            Output(entry["name"], entry["reduction"] or axis, 0, row, entry["key"], np.dtype(dtype))
        )
    return outputs
