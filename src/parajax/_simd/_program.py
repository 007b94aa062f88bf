"""A function of one row as an optimized graph, and what can be told from that graph."""

import dataclasses
from collections.abc import Callable, Sequence

from ._front._complex import without_complex
from ._front._stablehlo import read
from ._graph import Op, Region, UnsupportedError, Value
from ._passes import _cost, optimize
from ._passes._variance import find_varying, is_uneven
from ._rules import ELEMENTWISE, RULES

# For each routine, the outputs that hold vectors, whose signs may differ from LAPACK's.
_VECTORS = {"syevd": slice(0, 1), "gesdd": slice(2, 4)}
_NAMES = {"fft": "an FFT (`fft`)", "xla_ffi_python_cpu_callback": "a Python callback"}


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    graph: Region  # from a row's number and the inputs to the outputs
    mapped: tuple[bool, ...]  # for each input; the others are shared
    by_row: tuple[bool, ...]  # for each output; the others are summed over the rows
    refilled: Op | None  # the loop in which finished lanes take new rows

    @property
    def can_fail(self) -> bool:
        return any(op.name == "fail" for op in self.graph.walk())


def read_program(
    func: Callable[..., object],
    types: Sequence[object],
    mapped: Sequence[bool],
    by_row: Sequence[bool],
) -> Program:
    """`func` takes a row's number and the inputs. Raises `UnsupportedError`."""
    graph = optimize(without_complex(read(func, types, RULES), ELEMENTWISE), ELEMENTWISE)
    used = {*graph.results, *(x for op in graph.walk() for x in _needs(op))}
    for op in graph.walk():
        if op.name not in RULES:
            what = _NAMES.get(op.name, f"the operation `{op.name}`")
            raise UnsupportedError(what + op.attributes.get("place", ""))
        if op.name in _VECTORS:
            wanted = op["mode"] != ord("N") and not used.isdisjoint(op.outputs[_VECTORS[op.name]])
            op.attributes = {**op.attributes, "vectors": wanted}
    for value, varying in zip(graph.params, [True, *mapped], strict=True):
        value.varying = varying
    find_varying(graph)
    return Program(graph, tuple(mapped), tuple(by_row), _choose_refilled(graph))


def _needs(op: Op) -> list[Value]:
    return [*op.inputs, *(x for region in op.regions for x in region.results)]


def _choose_refilled(graph: Region) -> Op | None:
    """The costliest uneven loop, unless it relies on its lanes being in step."""
    loops = [op for op in graph.ops if op.name == "while" and is_uneven(op)]
    if not loops:
        return None
    loop = max(loops, key=_cost.op_cost)
    values = [
        x for op in graph.walk() for x in (*op.outputs, *(p for b in op.regions for p in b.params))
    ]
    uniform, in_step = [x for x in values if not x.varying], _cost.op_cost(loop)
    for region in loop.regions:
        for param in region.params:
            param.varying = True
    find_varying(graph)
    if _cost.op_cost(loop) <= 1.5 * in_step:
        return loop
    for value in uniform:
        value.varying = False
    return None
