"""A function of one row as an optimized graph."""

import dataclasses
from collections.abc import Callable, Sequence

from . import _passes
from ._front._stablehlo import read
from ._graph import Op, Region, UnsupportedError, clone
from ._rules import RULES

_NAMES = {"fft": "an FFT (`fft`)", "xla_ffi_python_cpu_callback": "a Python callback"}


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    graph: Region  # from a row's number and the inputs to the outputs
    mapped: tuple[bool, ...]  # for each input; the others are shared
    by_row: tuple[bool, ...]  # for each output; the others are summed over the rows

    @property
    def can_fail(self) -> bool:
        return any(op.can_fail for op in self.graph.ops)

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


def read_program(
    func: Callable[..., object],
    types: Sequence[object],
    mapped: Sequence[bool],
    by_row: Sequence[bool],
) -> Program:
    """`func` takes a row's number and the inputs. Raises `UnsupportedError`."""
    graph = _passes.run(_passes.checked(read(func, types, RULES), "reading"), _passes.COMMON)
    for op in graph.walk():
        if op.name not in RULES:
            name = op.attributes.get("call_target_name", op.name)
            what = _NAMES.get(name, f"the operation `{name}`")
            raise UnsupportedError(what + op.attributes.get("place", ""))
    return Program(graph, tuple(mapped), tuple(by_row))
