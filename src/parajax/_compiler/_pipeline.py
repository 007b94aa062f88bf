"""The way from StableHLO through the passes to a program."""

import dataclasses
from collections.abc import Sequence

from . import _passes
from ._frontend._refusals import Refusal, refuse
from ._frontend._stablehlo import StableHlo, read
from ._ir._graph import HALVES, Op, clone
from ._ir._program import Program
from ._passes._complex import can_split
from ._passes._expand import EXPANSIONS
from ._rules import RULES


def read_program(
    lowered: StableHlo, mapped: Sequence[bool], mapped_outputs: Sequence[bool]
) -> Program:
    """The function takes a row's number and the inputs. Raises `UnsupportedError`."""
    graph, refusals = read(lowered, RULES, _compiles)
    summed = (x.dtype for x, own in zip(graph.results, mapped_outputs, strict=True) if not own)
    refusals += [Refusal(f"a sum over the rows in {dtype}") for dtype in summed if dtype in HALVES]
    graph = _passes.run(_passes.checked(graph, "reading"), _passes.COMMON)
    refuse([*refusals, *(op["refusal"] for op in graph.walk() if "refusal" in op.attributes)])
    refuse(Refusal(f"`{op.name}`") for op in graph.walk() if op.name not in RULES)
    return Program(graph, (*mapped, *[False] * len(lowered.data)), tuple(mapped_outputs))


def across_rows(program: Program) -> Program:
    """The program with one row in each lane."""
    graph = clone(program.graph)
    for value, mapped in zip(graph.params, [True, *program.mapped], strict=True):
        value.varying = mapped
    return dataclasses.replace(program, graph=_passes.run(graph, _passes.ACROSS_ROWS))


def _compiles(op: Op) -> bool:
    if op.name in EXPANSIONS:
        return True
    if any(x.dtype.kind == "c" for x in (*op.inputs, *op.outputs)):
        return can_split(op)
    return op.name in RULES or op.name in ("real", "imag")
