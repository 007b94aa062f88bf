"""A function of one row as an optimized graph."""

import dataclasses

from ._graph import Region


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """The graph from one row's inputs to its outputs, and which of those the batch has by row."""

    graph: Region
    mapped_inputs: tuple[bool, ...]  # the others are shared
    mapped_outputs: tuple[bool, ...]  # the others are summed over the rows
