"""The way from StableHLO through the passes to a program."""

import dataclasses
from collections.abc import Collection, Sequence

from . import _passes
from ._frontend._refusals import Refusal, refuse
from ._frontend._stablehlo import StableHlo, read
from ._ir._graph import F32, F64, HALVES, I64, Op, Region, Value, clone
from ._ir._maps import ANY_ROWS, map_op
from ._ir._operations import CALLED
from ._ir._program import Program
from ._llvm._lines import Lanes
from ._passes._complex import can_split
from ._passes._expand import EXPANSIONS
from ._rules import RULES


def read_program(
    lowered: StableHlo,
    mapped: Sequence[bool],
    mapped_outputs: Sequence[bool],
    constants: Sequence[int] = (),
    lapack: Collection[str] = (),
) -> Program:
    """The row's graph after the common passes. Raises `UnsupportedError`.

    `lapack` has the targets that its kernels can call.
    """
    graph, refusals = read(lowered, RULES, _compiles, lapack)
    summed = (x.dtype for x, own in zip(graph.results, mapped_outputs, strict=True) if not own)
    refusals += [Refusal(f"a sum over the rows in {dtype}") for dtype in summed if dtype in HALVES]
    for place in constants:  # a pass keeps no mark on a value, but it does keep an operation
        if (old := graph.params[place]).dtype in (F32, F64):
            graph.params[place] = new = Value(*old.type)
            graph.ops.insert(0, Op("barrier", [new], [new.type], {"constant": True}, outputs=[old]))
    graph = _passes.run(_passes.checked(graph, "reading"), _passes.COMMON)
    refuse([*refusals, *(op["refusal"] for op in graph.walk() if "refusal" in op.attributes)])
    refuse(Refusal(f"`{op.name}`") for op in graph.walk() if op.name not in RULES)
    return Program(graph, (*mapped, *[False] * len(lowered.data)), tuple(mapped_outputs))


def across_rows(program: Program) -> Program:
    """The program with one row in each lane."""
    graph = clone(program.graph)
    for value, mapped in zip(graph.params, program.mapped_inputs, strict=True):
        value.varying = mapped
    return dataclasses.replace(program, graph=_passes.run(graph, _passes.ACROSS_ROWS))


def as_map(program: Program, lanes: Lanes) -> Region:
    """The graph for a batch, from its number of rows and the inputs to the outputs."""
    row, count = program.graph, Value((), I64)
    pairs = list(zip(row.params, program.mapped_inputs, strict=True))
    batches = {x: Value((ANY_ROWS, *x.shape), x.dtype) for x, mapped in pairs if mapped}
    op = map_op(count, [*batches.values()], row.with_params(batches), program.mapped_outputs, lanes)
    graph = Region([count, *(batches.get(x, x) for x in row.params)], [op], op.outputs)
    return _passes.run(graph, _passes.WITH_MAPS)


def _compiles(op: Op) -> bool:
    if op.name in EXPANSIONS:
        return True
    if op.name in CALLED and "reaches_lapack" not in op.attributes:
        return False
    if any(x.dtype.kind == "c" for x in (*op.inputs, *op.outputs)):
        return can_split(op)
    return op.name in RULES or op.name in ("real", "imag")
