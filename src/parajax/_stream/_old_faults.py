"""Finding rows that an earlier release's engines got wrong. docs/upgrading.md lists the causes.

Stored rows may differ from today's by rounding, which chaos amplifies without limit. So they count
as wrong only if they are far further from XLA's than today's are.
"""

from collections.abc import Sequence

import numpy as np

from .._base._arrays import HostArray
from .._call._check import Reference, distance, plain_rounding
from ._evaluator import Evaluator
from ._recheck import DifferenceError, Row, brief

# By how a block's setting ends: the release, and what it got wrong most often.
_FAULTY = {
    ", SIMD engine": "0.1, which could misread an array of bools that the function closes over",
    " engine of parajax 0.2.0": "0.2.0, which could get long sums and products wrong",
}
_MOST_ROWS = 16  # that XLA computes
_MARGIN = 8
_CHAOS = 0.01  # of a row's size; beyond it, today's rows and XLA's tell nothing about each other


def faulty_release(setting: str) -> str | None:
    return next((words for end, words in _FAULTY.items() if setting.endswith(end)), None)


def check(evaluator: Evaluator, rows: Sequence[Row]) -> None:
    """Raises `DifferenceError` if the stored values of `rows` are wrong."""
    changed = [x for x in rows if any(distance(*y).any() for y in zip(x.old, x.new, strict=True))]
    if not changed:
        return
    count = min(len(changed), _MOST_ROWS, Reference.most_rows(evaluator.job))
    picked = [changed[i * len(changed) // count] for i in range(count)]
    numbers = [x.number for x in picked]
    reference = Reference(evaluator.job, evaluator.inputs_of(numbers), count)
    # On another build, a row on an edge may jump by luck. A fault shows in many more.
    same_build = all(x.setting.startswith(evaluator.build) for x in rows)
    share = 0.25 * (1 if same_build else len(rows) / len(changed))
    for place, output in enumerate(evaluator.outputs):
        expected = reference.outputs[place].reshape(count, -1)
        old, new = (
            np.stack([x.old[place] for x in picked]),
            np.stack([x.new[place] for x in picked]),
        )
        right = [x[place] for x in reference.trials] if evaluator.engine == "xla" else [new]
        wrong = _are_wrong(old, right, expected)
        if wrong.mean() > share:
            first = int(wrong.argmax())
            raise DifferenceError(
                f"for row {numbers[first]}, `{output.name}` was {brief(old[first])}, where XLA "
                f"gives {brief(expected[first])}"
            )


def _are_wrong(old: HostArray, right: Sequence[HostArray], expected: HostArray) -> HostArray:
    """For each row. `right` are results that differ from the `expected` by rounding alone."""
    size = distance(expected, np.zeros_like(expected))
    size = np.where(np.isfinite(size), size, 0).max(1, initial=np.finfo(float).tiny)

    def error(values: HostArray) -> HostArray:
        gap = distance(values.reshape(expected.shape), expected)
        with np.errstate(over="ignore"):
            return np.asarray(gap.max(1, initial=0) / size)

    noise = max((error(x).max() for x in right), default=np.inf)
    return (error(old) > _MARGIN * (noise + plain_rounding(old.dtype))) & (noise < _CHAOS)
