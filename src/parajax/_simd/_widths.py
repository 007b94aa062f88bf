"""How many lanes suit a program, and whether it is likely to beat XLA."""

import math
import os

from ._graph import F64, Op, Value
from ._lanes._builder import Lanes
from ._llvm import Processor
from ._operations import ELEMENTWISE, UPDATES
from ._passes import _cost
from ._passes._variance import is_uneven
from ._program import Program

_CACHE_BYTES = 1 << 20  # a core's own
_ALWAYS_AFFORDABLE_BYTES = 64 << 20
_LARGEST_MATRIX = {"syevd": 16, "gesdd": 16}  # columns; Jacobi's method loses to LAPACK early
_LARGEST_OTHER_MATRIX = 96


def scratch_budget(batch_bytes: int) -> int:
    """The scratch memory for all threads together, if all rows at once would take `batch_bytes`.

    `jax.vmap` takes about that much, so a quarter of it is no burden.
    """
    pages = ("SC_PHYS_PAGES", "SC_PAGE_SIZE")
    machine = math.prod(map(os.sysconf, pages)) if hasattr(os, "sysconf") else 8 << 30
    return max(_ALWAYS_AFFORDABLE_BYTES, min(batch_bytes // 4, machine // 8))


class Estimates:
    def __init__(self, program: Program, processor: Processor) -> None:
        self._program, self._processor = program, processor
        self._runs = [(op, times, _cost.op_cost(op)) for op, times in _cost.runs(program.graph)]
        varying = [(op, times * cost) for op, times, cost in self._runs if op.outputs[0].varying]
        self._work = sum(cost for _, cost in varying)
        wide = sum(cost for op, cost in varying if op.outputs[0].dtype.itemsize == F64.itemsize)
        self._native = processor.vector_bytes // (8 if 3 * wide > self._work else 4)
        # What a row keeps in memory: some copies of its largest array that is read out of order.
        stored = (
            x
            for op, _ in varying
            if op.name not in ("reduce", "sum_of_products", "broadcast_in_dim")
            for x in _kept(op)
        )
        self._row_bytes = 2 * max(
            (x.size * x.dtype.itemsize for x in stored if x.varying), default=0
        )

    def lanes(self, rows: int) -> Lanes:
        """For `rows` rows on each device."""
        per_part, parts = self._native, self._most_parts()
        while per_part > 2 and per_part >= 2 * rows:
            per_part //= 2
        # A second part gains so much that it is worth spilling into the shared cache.
        while parts > 1 and (
            2 * parts * per_part > rows
            or parts * per_part * self._row_bytes > _CACHE_BYTES * (4 if parts == 2 else 0.5)
        ):
            parts = min(parts - 1, 2)
        return Lanes(per_part, parts)

    def _most_parts(self) -> int:
        graph, registers = self._program.graph, self._processor.registers
        loops = [op for op in graph.walk() if op.name == "while"]
        # Idle lanes wait for the slowest in a loop that is not refilled, and for any in a branch.
        waiting = [op for op in loops if is_uneven(op) and op is not self._program.refilled]
        waiting += [op for op in graph.walk() if op.name == "case" and op.inputs[0].varying]
        code = sum(min(cost, 8 * _cost.per_element(op.name)) for op, _, cost in self._runs)
        if code >= 4000 or any(_cost.op_cost(op) > 300 for op in waiting):
            return 1
        if code >= 1500 or any(_in_registers(op.outputs) > registers // 4 for op in loops):
            return 2
        parts = 4 if registers >= 32 else 3
        for op in loops:  # a short step has no work behind which to hide a spill
            live = _in_registers([*op.outputs, *op.captures]) + is_uneven(op)
            if sum(map(_cost.region_cost, op.regions)) <= 24 and parts * live > registers - 4:
                parts = 2
        return parts

    def doubt(self, rows: int, lanes: Lanes) -> str | None:
        """Why XLA is the better choice, if it is."""
        for op, _, _ in self._runs:
            if op.attributes.get("vectors"):
                return f"the SIMD engine's vectors from `{op.name}` could differ from XLA's in sign"
            if op.name in _cost.LAPACK and min(op.shapes[0][-2:]) > _LARGEST_MATRIX.get(
                op.name, _LARGEST_OTHER_MATRIX
            ):
                return f"LAPACK is faster at `{op.name}` on a matrix of this size"
        if self._ours(rows, lanes) > self._theirs(rows):
            few = rows < self._native
            return f"XLA is expected to be faster {'on so few rows' if few else 'on these arrays'}"
        return None

    def _ours(self, rows: int, lanes: Lanes) -> float:
        """The time for one device, in vector instructions."""
        program, groups = self._program, math.ceil(rows / lanes.total)
        footprint = lanes.total * self._row_bytes / _CACHE_BYTES
        work = self._work * (1 if footprint <= 2 else 1.5 if footprint <= 16 else 3)
        once = set(program.graph.ops)
        scalar = sum(
            times * cost * (1 if op in once else groups)
            for op, times, cost in self._runs
            if not op.outputs[0].varying
        )
        results = list(zip(program.graph.results, program.by_row, strict=True))
        work += sum(8 * x.size for x, by_row in results if not by_row)
        moved = [x for x in program.graph.params if x.varying] + [
            x for x, by_row in results if by_row
        ]
        return (
            groups * lanes.parts * work
            + scalar
            + rows * sum(3 * x.size for x in moved if x.size > 4)
        )

    def _theirs(self, rows: int) -> float:
        total, width = 0.0, self._native
        for op, times, cost in self._runs:
            size = max(x.size for x in (*op.outputs, *op.inputs))
            if op.name in _cost.LAPACK:
                each = 1000 + cost / min(max(min(op.shapes[0][-2:]) / 8, 1), width)
            elif op.name == "sort":
                each = cost
            elif op.name in ("dot_general", "convolution"):
                each = cost / (width if cost > 2000 else width / 4)
            elif op.name in ("gather", "dynamic_slice", *UPDATES):
                each = min(cost, 2 * size)
            else:  # along a short last axis, XLA fills its vectors badly
                each = cost / (width / 2 if size >= 64 else width / 8)
            start = 20 * math.ceil(rows / 32) if cost else 0
            total += times * (start + each * (rows if op.outputs[0].varying else 1))
        return total


def _in_registers(values: list[Value]) -> int:
    return sum(x.size for x in values if x.varying and x.size <= 16)


def _kept(op: Op) -> list[Value]:
    return [] if op.name in ELEMENTWISE else op.inputs
