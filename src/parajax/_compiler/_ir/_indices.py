"""What is known, while compiling, about the indices of a gather or a scatter."""

from typing import NamedTuple

from ._graph import Bounds, Op, Value

# The axes of a window; those of the array that it lacks; the batch's axes in the array and in the
# indices; and the array's axis for each part of an index.
WINDOW_ATTRIBUTES = {
    "gather": (
        "offset_dims collapsed_slice_dims operand_batching_dims start_indices_batching_dims "
        "start_index_map"
    ).split(),
    "scatter": (
        "update_window_dims inserted_window_dims input_batching_dims "
        "scatter_indices_batching_dims scattered_dims_to_operand_dims"
    ).split(),
}


class IndexFacts(NamedTuple):
    """The facts about one part of all indices."""

    bounds: Bounds | None = None
    # If they are evenly spaced: the first, and then the step along each axis.
    line: tuple[int, ...] | None = None
    in_runs: bool = False  # along the last axis, each equals the one before or is one more

    def is_within(self, last: int) -> bool:
        return self.bounds is not None and 0 <= self.bounds[0] <= self.bounds[1] <= last


def indices_place(op: Op) -> int:
    """Which of its inputs the indices are."""
    return 1 if op.name == "gather" else len(op.outputs)


def indices_of(op: Op) -> Value:
    return op.inputs[indices_place(op)]
