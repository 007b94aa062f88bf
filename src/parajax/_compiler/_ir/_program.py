"""A function of one row as an optimized graph."""

import dataclasses

from ._graph import Op, Region


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    graph: Region  # from a row's number and the inputs to the outputs
    mapped: tuple[bool, ...]  # for each input; the others are shared
    mapped_outputs: tuple[bool, ...]  # for each output; the others are summed over the rows

    @property
    def can_fail(self) -> bool:
        return any(op.can_fail for op in self.graph.ops)

    @property
    def calls_back(self) -> bool:
        return any(op.calls_back for op in self.graph.ops)

    @property
    def refilled(self) -> Op | None:
        """The loop in which finished lanes take new rows."""
        return next((op for op in self.graph.ops if op.attributes.get("refilled")), None)
