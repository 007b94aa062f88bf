"""The way from StableHLO through the passes to a program."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from . import _passes
from ._cost._programs import Timer
from ._frontend._refusals import Refusal, refuse
from ._frontend._stablehlo import StableHlo, read
from ._ir._graph import F32, F64, HALVES, I64, Op, Region, Value, clone
from ._ir._maps import ANY_ROWS, map_op
from ._ir._operations import CALLED
from ._ir._program import Program
from ._llvm._lines import ONE_ROW, Lanes
from ._maps._finder import Finder
from ._passes._complex import can_split
from ._passes._expand import EXPANSIONS
from ._passes._sums import sum_early
from ._rules import RULES


def read_program(
    lowered: StableHlo,
    mapped: Sequence[bool],
    mapped_outputs: Sequence[bool],
    constants: Sequence[int] = (),
    lapack: Collection[str] = (),
    passes: Sequence[_passes.Pass] | None = None,
) -> Program:
    """The row's graph after the common passes. Raises `UnsupportedError`.

    `lapack` has the targets that its kernels can call. Other `passes` may follow the lowering.
    """
    graph, refusals = read(lowered, RULES, _compiles, lapack)
    summed = (x.dtype for x, own in zip(graph.results, mapped_outputs, strict=True) if not own)
    refusals += [Refusal(f"a sum over the rows in {dtype}") for dtype in summed if dtype in HALVES]
    for place in constants:  # a pass keeps no mark on a value, but it does keep an operation
        if (old := graph.params[place]).dtype in (F32, F64):
            graph.params[place] = new = Value(*old.type)
            graph.ops.insert(0, Op("barrier", [new], [new.type], {"constant": True}, outputs=[old]))
    graph = _passes.run(_passes.checked(graph, "reading"), _passes.FIRST)
    graph = _passes.run(sum_early(graph, mapped, mapped_outputs), _passes.LOWERING)
    graph = _passes.run(graph, _passes.OPTIMIZING if passes is None else passes)
    refuse([*refusals, *(op["refusal"] for op in graph.walk() if "refusal" in op.attributes)])
    names = dict.fromkeys(op.name for op in graph.walk() if op.name != "over_rows")
    refuse(Refusal(f"`{name}`") for name in names if name not in RULES)
    return Program(graph, (*mapped, *[False] * len(lowered.data)), tuple(mapped_outputs))


def across_rows(program: Program) -> Program:
    """The program with one row in each lane."""
    graph = clone(program.graph)
    for value, mapped in zip(graph.params, program.mapped_inputs, strict=True):
        value.varying = mapped
    return dataclasses.replace(program, graph=_passes.run(graph, _passes.ACROSS_ROWS))


def as_map(program: Program, lanes: Lanes, length: int = ANY_ROWS) -> Region:
    """The graph for a batch, from its number of rows and the inputs to the outputs.

    What follows from an `over_rows` comes after the map, and what that needs besides before it.
    """
    row, count = program.graph, Value((), I64)
    sums = [op for op in row.ops if op.name == "over_rows"]
    if sums:  # the map takes their outputs over, and the program may be needed again
        row = clone(row)
        sums = [op for op in row.ops if op.name == "over_rows"]
    later, needed, before, after = (
        {op.outputs[0] for op in sums},
        set[Value](),
        set[Op](),
        set[Op](),
    )
    for op in row.ops if sums else ():
        if not later.isdisjoint(op.uses):
            after.add(op)
            later.update(op.outputs)
    for op in reversed(row.ops) if sums else ():
        if op in after or (op not in sums and not needed.isdisjoint(op.outputs)):
            before.update({op} - after)
            needed.update(op.uses)
    pairs = zip(row.params, program.mapped_inputs, strict=True)
    batches = {x: Value((length, *x.shape), x.dtype) for x, mapped in pairs if mapped}
    own = [x for x in zip(row.results, program.mapped_outputs, strict=True) if x[0] not in later]
    own += ((op.inputs[0], False) for op in sums)
    outside = {*before, *after, *sums}
    body = Region([*batches], [op for op in row.ops if op not in outside], [x for x, _ in own])
    op = map_op(count, [*batches.values()], body, [mapped for _, mapped in own], lanes, length)
    outputs = op.outputs[: len(own) - len(sums)]
    op, made = op.but(outputs=[*outputs, *(x.outputs[0] for x in sums)]), iter(outputs)
    ops = [*(x for x in row.ops if x in before), op, *(x for x in row.ops if x in after)]
    results = [x if x in later else next(made) for x in row.results]
    graph = Region([count, *(batches.get(x, x) for x in row.params)], ops, results)
    return _passes.run(graph, _passes.WITH_MAPS)


def with_maps(program: Program, timer: Timer, engines: Sequence[str]) -> Region:
    """The optimized graph of a whole program, in which its maps are `mapped` operations."""
    graph = clone(program.graph)
    graph = _passes.checked(Finder(timer, engines, graph).with_maps(graph), "finding maps")
    return _passes.run(graph, _passes.OPTIMIZING)


def as_kernel(graph: Region) -> Region:
    """A whole program's graph with its maps written out. It takes a number of rows, as all do."""
    return _passes.checked(_written_out(graph.with_params([Value((), I64), *graph.params])), "maps")


def _written_out(region: Region) -> Region:
    return region.with_ops(
        new
        for op in region.ops
        for new in (_as_operations(op) if op.name == "mapped" else [op.within(_written_out)])
    )


def _as_operations(op: Op) -> Iterator[Op]:
    """A `mapped` operation as a map, with what comes before and after that."""
    program, lanes, rows = op["program"], op["lanes"], op["rows"]
    if lanes == ONE_ROW:
        program = dataclasses.replace(program, graph=_written_out(clone(program.graph)))
    graph = as_map(program if lanes == ONE_ROW else across_rows(program), lanes, rows)
    (count, *params), results = graph.params, graph.results
    yield (constant := Op("constant", [], [count.type], {"value": np.array(rows, I64)}))
    arrays = zip((*params, *results), (*op.inputs, *op.outputs), op["strides"], strict=True)
    outer = {x: y.size // (rows * stride) for x, y, stride in arrays if stride}
    given = dict(zip((count, *params), (*constant.outputs, *op.inputs), strict=True))
    given.update((x, y) for x, y in zip(results, op.outputs, strict=True) if x in outer)
    own = next(x for x in graph.ops if x.name == "map" and x.inputs[0] is count)
    copy = clone(graph, given)
    for old, new in zip(graph.ops, copy.ops, strict=True):
        if old is own:
            pieces = tuple(outer.get(x, 1) for x in (*old.inputs[1:], *old.outputs))
            types, attributes = (
                [x.type for x in new.outputs],
                new.attributes | {"outer": pieces, "work": op["time"].instructions},
            )
            new = new.but(types=types, shapes=None, attributes=attributes)
        elif lanes != ONE_ROW:  # it has left the lanes
            for inner in Region([], [new]).walk():
                for value in (*inner.outputs, *(x for own in inner.regions for x in own.params)):
                    value.varying = False
        yield new
    for result, output in zip(copy.results, op.outputs, strict=True):
        if result is not output:
            yield Op("reshape", [result], [output.type], outputs=[output])


def _compiles(op: Op) -> bool:
    if op.name in EXPANSIONS:
        return True
    if op.name in CALLED and "reaches_lapack" not in op.attributes:
        return False
    if any(x.dtype.kind == "c" for x in (*op.inputs, *op.outputs)):
        return can_split(op)
    return op.name in RULES or op.name in ("real", "imag")
