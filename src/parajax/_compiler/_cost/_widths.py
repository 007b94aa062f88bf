"""How many rows the SIMD engine computes at once."""

import math
import os

from .._ir._graph import F64, Op, Region, Value, is_uneven
from .._ir._maps import refilled
from .._ir._operations import CONTROL, ELEMENTWISE, REDUCTIONS
from .._ir._program import Program
from .._llvm._lines import Lanes
from .._llvm._target import Processor
from . import _instructions

CACHE_BYTES = 1 << 20  # a core's own
_ALWAYS_AFFORDABLE_BYTES = 64 << 20
_FLOAT_LATENCY = 3.5  # cycles; that of an integer instruction is 1
PER_CYCLE = 3.3  # vector instructions that a core can start
_MOST_UNROLLED = 64  # elements
_LARGE_MATRIX = 4096  # elements
_SHORT_ROW, _SHORT_CHAIN = 400, 200  # instructions, and cycles


def scratch_budget(batch_bytes: int) -> int:
    """The scratch memory for all threads together, if all rows at once would take `batch_bytes`.

    `jax.vmap` takes about that much, so a quarter of it is no burden.
    """
    pages = ("SC_PHYS_PAGES", "SC_PAGE_SIZE")
    machine = math.prod(map(os.sysconf, pages)) if hasattr(os, "sysconf") else 8 << 30
    return max(_ALWAYS_AFFORDABLE_BYTES, min(batch_bytes // 4, machine // 8))


class Widths:
    def __init__(self, program: Program, processor: Processor, *, in_place: bool = False) -> None:
        """With `in_place`, the rows lie in memory as they do in the lanes, and need no copy."""
        self._program, self._processor = program, processor
        self._runs = [
            (op, times, _instructions.op_cost(op))
            for op, times in _instructions.runs(program.graph)
        ]
        varying = [(op, times * cost) for op, times, cost in self._runs if op.outputs[0].varying]
        work = sum(cost for _, cost in varying)
        wide = sum(cost for op, cost in varying if op.outputs[0].dtype.itemsize == F64.itemsize)
        self.native = processor.vector_bytes // (8 if 3 * wide > work else 4)  # lanes in a register
        # A row keeps some copies of its largest array that is read again or out of order.
        streamed = (*ELEMENTWISE, *REDUCTIONS, "broadcast_in_dim", "transpose")
        stored = [x for op, _ in varying if op.name not in streamed for x in op.inputs]
        stored += (x for op in program.graph.walk() if op.name == "while" for x in op.uses)
        self.row_bytes = 2 * max(
            (x.size * x.dtype.itemsize for x in stored if x.varying), default=0
        )
        small = sum(cost for op, cost in varying if _is_small_matrix_work(op))
        # Unrolled matrix code fills the registers, and has enough to do meanwhile.
        self._most_interleaved = 1 if 2 * small > work else self._interleave_for_latency()
        graph = program.graph
        if in_place and work <= _SHORT_ROW and longest_chain(graph) <= _SHORT_CHAIN:
            # The core itself starts on the next rows meanwhile, and spills nothing for that.
            fitting = processor.registers // max(_in_registers([*graph.params, *graph.results]), 1)
            self._most_interleaved = min(self._most_interleaved, max(fitting, 1))

    def choices(self, rows: int) -> list[Lanes]:
        """The lanes that may suit `rows` rows on each thread. The first seldom leaves any idle."""
        # With few rows to refill from, most lanes wait for the slowest.
        counts = [2, 1, 0.6] if refilled(self._program.graph) is None else [6]
        return list(dict.fromkeys(self._lanes(rows, groups) for groups in counts))

    def _lanes(self, rows: int, groups: float) -> Lanes:
        """The most lanes that the rows fill so many times."""
        width, interleave = self.native, self._most_interleaved
        while width > 2 and width >= 2 * rows:
            width //= 2
        # A second part gains so much that it is worth spilling into the shared cache.
        while interleave > 1 and (
            groups * interleave * width > rows
            or interleave * width * self.row_bytes > CACHE_BYTES * (4 if interleave == 2 else 0.5)
        ):
            interleave -= 1
        return Lanes(width, interleave)

    def waiting(self) -> list[Op]:
        """The loops in which idle lanes wait for the slowest, and the branches."""
        return [
            op
            for op in self._program.graph.walk()
            if (op.name == "while" and is_uneven(op) and not op.attributes.get("refilled"))
            or (op.name == "case" and op.inputs[0].varying)
        ]

    def _interleave_for_latency(self) -> int:
        graph, registers = self._program.graph, self._processor.registers
        loops = [op for op in graph.walk() if op.name == "while"]
        code = sum(_code_of(op, cost) for op, _, cost in self._runs)
        if code >= 4000 or any(_instructions.op_cost(op) > 300 for op in self.waiting()):
            return 1
        if code >= 1500 or any(_in_registers(op.outputs) > registers // 4 for op in loops):
            return 2
        hottest = max(loops, key=_instructions.op_cost).regions[1] if loops else graph
        wanted = PER_CYCLE * longest_chain(hottest) / max(_instructions.region_cost(hottest), 1)
        interleave = min(max(math.ceil(wanted), 2), 4)
        if registers < 32 and any(op.name in ("dot_general", "sort") for op, _, _ in self._runs):
            interleave = min(interleave, 3)
        shared = (x for op, _, _ in self._runs if op.name == "dot_general" for x in op.inputs)
        if registers < 32 and any(not x.varying and x.size > _LARGE_MATRIX for x in shared):
            interleave = 2  # which leaves room for the widest tile
        for op in loops:  # a short step has no work behind which to hide a spill
            live = _in_registers([*op.outputs, *op.captures]) + is_uneven(op)
            if (
                sum(map(_instructions.region_cost, op.regions)) <= 24
                and interleave * live > registers - 4
            ):
                interleave = 2
        return interleave


def longest_chain(region: Region) -> float:
    """The cycles for its longest chain of instructions, each of which waits for the one before."""
    ready: dict[Value, float] = {}
    for op in region.ops:
        size = max((x.size for x in op.outputs), default=1)
        together = size if 0 < size <= _MOST_UNROLLED and op.name not in CONTROL else 1
        latency = _FLOAT_LATENCY if any(x.dtype.kind == "f" for x in op.outputs) else 1
        start = max((ready.get(x, 0) for x in op.uses), default=0)
        ready.update(
            dict.fromkeys(op.outputs, start + latency * _instructions.op_cost(op) / together)
        )
    return max(ready.values(), default=0)


def _code_of(op: Op, cost: float) -> float:
    """About how many instructions are written for an operation that runs so many."""
    if op.name == "butterflies":
        return cost / max(op.outputs[0].size, 1) * op.shape[1] * 2
    return min(cost, 8 * _instructions.per_element(op.name))


def _is_small_matrix_work(op: Op) -> bool:
    is_product = op.name == "dot_general" and len(op.outputs[0].shape) == 2
    return is_product and all(x.size <= _MOST_UNROLLED for x in (*op.inputs, *op.outputs))


def _in_registers(values: list[Value]) -> int:
    return sum(x.size for x in values if x.varying and x.size <= 16)
