"""What operations cost, in vector instructions."""

import math
from collections.abc import Iterator

from ..._jaxprs._guesses import UNKNOWN_STEPS, slowest_of
from .._ir._bounds import counted_steps, counter_step
from .._ir._graph import Op, Region, Value, always_fails, is_uneven
from .._ir._operations import CONTROL, ELEMENTWISE, MOVES, REDUCTIONS, UPDATES

_REFILLED = 1.25  # steps for each one that a row needs, since lanes wait for new rows
_CALLBACK = 100  # what it takes to get to Python, where XLA spends as long as we do
FREE = (*MOVES, "constant", "iota", "fail", "over_rows")
# Reading or writing where each lane has an index of its own.
SCATTERED = 24
GATHER = 6  # the same for lanes along an array, as a reason to keep the elements
# Operations for each element and each column.
LAPACK = {
    **dict.fromkeys(("potrf", "trsm"), 0.5),
    "getrf": 1.25,
    **dict.fromkeys(("geqrf", "geqp3", "gehrd", "orgqr", "ormqr", "sytrd"), 3),
    **dict.fromkeys(("geev", "gees", "gesdd", "gesvd", "syevd"), 100),
}
_TRIDIAGONAL = {"gttrf": 30, "gttrs": 16}  # for each element; a step waits for the one before


def _parts(op: Op) -> int:
    return int(op.attributes.get("parts", [1])[0])


def per_element(name: str) -> int:
    return ELEMENTWISE[name].cost if name in ELEMENTWISE else int(name not in FREE)


def is_scattered(op: Op) -> bool:
    """Whether each lane of a slice, a gather or an update has an index of its own."""
    if op.name == "scatter":
        return op.inputs[len(op.outputs)].varying
    return any(x.varying for x in op.inputs[2 if op.name == "dynamic_update_slice" else 1 :])


def update_of(op: Op) -> Value:
    """What one of the `UPDATES` writes."""
    return op.inputs[-1 if op.name == "scatter" else 1]


def region_cost(region: Region) -> float:
    return sum(map(op_cost, region.ops))


def op_cost(op: Op) -> float:
    """The instructions for one run of the operation, with the loops in it."""
    if op.name in CONTROL:
        return sum(times * op_cost(inner) for inner, times in runs(Region([], [op])))
    name, size = op.name, op.outputs[0].size if op.outputs else 0
    inner = max(region_cost(op.regions[0]), 1) if op.regions else 1
    if name in ("gather", "dynamic_slice", *UPDATES):
        if name in UPDATES:
            size = update_of(op).size
        each = min(SCATTERED, op.inputs[0].size / max(size, 1)) if is_scattered(op) else 1
        return size * inner * each
    if name in REDUCTIONS or (name == "reduce_window" and running_axis(op) is not None):
        return op.inputs[0].size * inner
    if name == "reduce_window":
        return size * math.prod(op["window_dimensions"]) * inner
    if name == "nonzero":
        return op.inputs[0].size + SCATTERED * min(size, op.inputs[0].size)
    if name == "dot_general":
        return (
            size * max(math.prod(op.shapes[0][i] for i in op["lhs_contracting_dimensions"]), 1) / 2
        )
    if name == "convolution":
        return size * op.inputs[1].size / int(op.shapes[1][op["kernel_output_feature_dimension"]])
    if name == "sort":
        length, kept = op.shapes[0][op["dimension"]], op.shape[op["dimension"]]
        if kept < length:
            return op.inputs[0].size * (inner + int(kept))
        return size * math.log2(length + 1) ** 2 * (inner + 2 * len(op.inputs)) / 2
    if name == "map":
        return inner * max(op["length"], 1)
    if name == "mapped":
        return float(op["rows"] * region_cost(op["program"].graph))
    if name == "callback":
        return _CALLBACK
    if name == "butterflies":
        radix = op.shape[1]
        return size * (6 + (3 * math.log2(radix) if radix % 2 == 0 else radix + 1))
    if name in LAPACK:
        work = max(size, op.inputs[0].size) * min(op.shapes[0][-2:])
        return LAPACK[name] * work * _parts(op) ** 2
    if name in _TRIDIAGONAL:
        return _TRIDIAGONAL[name] * size * _parts(op)
    return size * per_element(name)


def steps_of(loop: Op) -> float:
    counted = counted_steps(loop)
    return max(UNKNOWN_STEPS, _longest_walk(loop) / 2) if counted is None else counted


def waiting_factor(loop: Op, lanes: int) -> float:
    """The steps that so many lanes take together, over those of one."""
    if not is_uneven(loop):
        return 1
    return _REFILLED if loop.attributes.get("refilled") else slowest_of(lanes)


def branch_chance(op: Op) -> float:
    """How likely one row is to take each branch of a `case`, apart from those that raise."""
    return 1 / max(sum(not always_fails(x) for x in op.regions), 1)


def _longest_walk(loop: Op) -> int:
    """The longest axis that a loop reads at its counter, as it does with a padded series."""
    body, longest = loop.regions[1], 0
    counters = {x for place, x in enumerate(body.params) if counter_step(loop, place)}
    for op in body.ops:
        if op.name in ("add", "subtract", "select", "convert") and counters & {*op.inputs}:
            counters.update(op.outputs)
        elif op.name == "dynamic_slice":
            axes = zip(op.inputs[1:], op.shapes[0], op["slice_sizes"], strict=True)
            longest = max([longest, *(n // max(size, 1) for i, n, size in axes if i in counters)])
    return longest


def runs(region: Region, times: float = 1) -> Iterator[tuple[Op, float]]:
    """Each operation other than loops and branches, with how often it is expected to run."""
    for op in region.ops:
        if op.name not in CONTROL:
            yield op, times
            continue
        for inner in op.regions:
            if not always_fails(inner):
                yield from runs(inner, times * steps_of(op) if op.name == "while" else times)


def running_axis(op: Op) -> tuple[int, bool] | None:
    """If a `reduce_window` is a cumulative operation, its axis and whether it runs backwards."""
    window, shape = op["window_dimensions"], op.shapes[0]
    axes = [axis for axis, size in enumerate(window) if size > 1]
    others = ("window_strides", "base_dilations", "window_dilations")
    if len(axes) != 1 or any(x != 1 for name in others for x in op.attributes.get(name, ())):
        return None
    (axis,) = axes
    for backwards in (False, True):
        padding = [0] * (2 * len(shape))
        padding[2 * axis + backwards] = shape[axis] - 1
        if window[axis] == shape[axis] and list(op.attributes.get("padding", ())) == padding:
            return axis, backwards
    return None
