"""The passes, in the order in which they run."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from .._ir._dump import dump, is_on
from .._ir._graph import Region, show
from .._ir._verify import verify
from ._branches import recover_branches
from ._complex import split_complex
from ._expand import expand
from ._halves import widen_halves
from ._hoist import hoist_shared
from ._increments import add_in_place
from ._indices import study_indices
from ._interiors import select_interiors
from ._nonzero import find_nonzero
from ._order import delay_updates
from ._prune import drop_unused, shorten_sorts
from ._ranks import merge_axes
from ._refill import choose_refilled
from ._rounding import fuse_products, use_constants
from ._siblings import join_siblings
from ._signs import find_signs
from ._simplify import simplify, simplify_rolled
from ._tabulate import tabulate
from ._variance import find_varying

Pass: TypeAlias = Callable[[Region], Region]

FIRST: list[Pass] = [drop_unused]
# After `_sums.sum_early`, which must know what is mapped and what is summed:
LOWERING: list[Pass] = [
    expand,
    find_signs,
    add_in_place,
    merge_axes,
    widen_halves,
    split_complex,
    use_constants,
]
# In a whole program, maps are then found, and each one's row takes the remaining passes by itself:
BEFORE_FINDING: list[Pass] = [simplify_rolled]
OPTIMIZING: list[Pass] = [
    simplify,
    find_nonzero,
    select_interiors,
    join_siblings,
    fuse_products,
    tabulate,
    recover_branches,
    delay_updates,
    shorten_sorts,
    study_indices,
]
# Then, with one row in each lane:
ACROSS_ROWS: list[Pass] = [find_varying, choose_refilled]
# And once that graph is the region of a map:
WITH_MAPS: list[Pass] = [hoist_shared]


def run(graph: Region, passes: Sequence[Pass]) -> Region:
    for step in passes:
        before, graph = graph, step(graph)
        if graph is not before or step in ACROSS_ROWS or is_on():  # those mark values in place
            checked(graph, step.__name__, variance=step in ACROSS_ROWS)
    return graph


def checked(graph: Region, stage: str, *, variance: bool = False) -> Region:
    dump(f"{stage}.txt", lambda: show(graph))
    verify(graph, stage, variance=variance)
    return graph
