"""A function of one row as an optimized graph."""

import dataclasses
from collections.abc import Sequence

from . import _passes
from ._front._refusals import Refusal, refuse
from ._front._stablehlo import Lowered, read
from ._graph import HALVES, Op, Region, clone
from ._passes._complex import can_split
from ._passes._expand import EXPANSIONS
from ._rules import RULES


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    graph: Region  # from a row's number and the inputs to the outputs
    mapped: tuple[bool, ...]  # for each input; the others are shared
    by_row: tuple[bool, ...]  # for each output; the others are summed over the rows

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

    def across_rows(self) -> "Program":
        """The program with one row in each lane."""
        graph = clone(self.graph)
        for value, mapped in zip(graph.params, [True, *self.mapped], strict=True):
            value.varying = mapped
        return dataclasses.replace(self, graph=_passes.run(graph, _passes.ACROSS_ROWS))


def read_program(lowered: Lowered, mapped: Sequence[bool], by_row: Sequence[bool]) -> Program:
    """The function takes a row's number and the inputs. Raises `UnsupportedError`."""
    graph, refusals = read(lowered, RULES, _compiles)
    summed = (x.dtype for x, own in zip(graph.results, by_row, strict=True) if not own)
    refusals += [Refusal(f"a sum over the rows in {dtype}") for dtype in summed if dtype in HALVES]
    graph = _passes.run(_passes.checked(graph, "reading"), _passes.COMMON)
    refuse([*refusals, *(op["refusal"] for op in graph.walk() if "refusal" in op.attributes)])
    refuse(Refusal(f"`{op.name}`") for op in graph.walk() if op.name not in RULES)
    return Program(graph, (*mapped, *[False] * len(lowered.data)), tuple(by_row))


def _compiles(op: Op) -> bool:
    if op.name in EXPANSIONS:
        return True
    if any(x.dtype.kind == "c" for x in (*op.inputs, *op.outputs)):
        return can_split(op)
    return op.name in RULES or op.name in ("real", "imag")
