"""The cost model: how long each engine, and `jit(vmap)`, is expected to take.

A time is a sum of counts, which are read from the graph, times the nanoseconds in `_fitted.py`.
A loop of unknown length counts with one guess for all engines, so the times are only good for
comparing them.
"""

import collections
import math
from typing import NamedTuple, TypeAlias

from ._fitted import NANOSECONDS
from ._graph import Op, Region
from ._lanes._builder import Lanes
from ._llvm import Processor
from ._operations import ELEMENTWISE, MOVES, UPDATES
from ._passes import _cost
from ._passes._variance import is_uneven
from ._program import Program
from ._widths import CACHE_BYTES, Widths

Counts: TypeAlias = dict[str, float]

_KINDS = {
    **dict.fromkeys(("reduce", "sum_of_products"), "fold"),
    **dict.fromkeys(("gather", "scatter"), "index"),
    **dict.fromkeys(("reduce_window", "gttrf", "gttrs"), "sequence"),
    **dict.fromkeys(_cost.LAPACK, "factor"),
    **dict.fromkeys(("syevd", "gesdd"), "spectrum"),
    "butterflies": "fourier",
    "convolution": "convolution",
    "dot_general": "product",
    "sort": "sort",
}
_MARGIN = 1.25  # about the error of a ratio between two estimates
_LARGE_BYTES = 4 << 20  # of an array that XLA has to fetch from memory


class _Step(NamedTuple):
    """One operation, with how often it runs for each row or, unless it is `own`, for the call."""

    op: Op
    kind: str
    times: float
    cost: float
    own: bool

    @property
    def size(self) -> int:
        is_part = self.op.name in ("gather", "dynamic_slice", *UPDATES)
        sizes = [x.size for x in (*self.op.outputs, *self.op.inputs)]
        return max(min(sizes[0], int(self.cost)) if is_part else max(sizes), 1)

    @property
    def side(self) -> int:
        """The smaller side of a factorization's matrix."""
        return min(self.op.shapes[0][-2:])


def _kind(op: Op) -> str:
    if op.name in ELEMENTWISE:
        return "math" if ELEMENTWISE[op.name].cost > 8 else "plain"
    return _KINDS.get(op.name, "move")


def fastest(times: dict[str, float]) -> str:
    """Where the model is unsure, XLA it is: that is what the user had before."""
    return min(times, key=lambda engine: times[engine] * (1 if engine == "xla" else _MARGIN))


class Model:
    def __init__(self, program: Program, processor: Processor, widths: Widths) -> None:
        self._program, self._processor, self._widths = program, processor, widths
        self._steps = [
            _Step(op, _kind(op), times, _cost.op_cost(op), op.outputs[0].varying)
            for op, times in _cost.runs(program.graph)
            if op.name not in (*MOVES, "constant", "iota", "fail")
        ]
        graph = program.graph
        results = list(zip(graph.results, program.by_row, strict=True))
        self._moved = [x for x in graph.params if x.varying] + [x for x, own in results if own]
        self._summed = [x for x, own in results if not own]
        self._divergent = _within(widths.waiting())
        self._uneven = _within([x for x in graph.walk() if x.name == "while" and is_uneven(x)])
        self._branched = _within(
            [x for x in graph.walk() if x.name == "case" and x.inputs[0].varying]
        )

    def seconds(self, rows: int, threads: int, in_trace: bool) -> dict[str, float]:
        return {
            engine: 1e-9 * sum(NANOSECONDS[engine][name] * count for name, count in counts.items())
            for engine, counts in self.counts(rows, threads, in_trace).items()
        }

    def counts(self, rows: int, threads: int, in_trace: bool) -> dict[str, Counts]:
        """A call `in_trace` is part of the user's own program, and so does not pass Python."""
        share = -(-rows // threads)
        size = rows * sum(x.size * x.dtype.itemsize for x in self._moved)
        common = {"inner call" if in_trace else "call": 1.0, "byte": size / math.sqrt(threads)}
        return {
            "simd": common | self._simd(share, self._widths.lanes(share)),
            "row": common | self._row(share),
            "xla": common | self._xla(rows, threads),
        }

    def _width(self, op: Op) -> int:
        return self._processor.vector_bytes // max(op.outputs[0].dtype.itemsize, 4)

    def _simd(self, rows: int, lanes: Lanes) -> Counts:
        counts: Counts = collections.defaultdict(float)
        groups = -(-rows // lanes.total)
        spills = math.log2(max(lanes.total * self._widths.row_bytes / CACHE_BYTES, 0.5) * 2)
        for step in self._steps:
            work, op = step.times * step.cost, step.op
            if not step.own:
                counts["shared"] += (
                    work / min(step.size, self._width(op)) * (groups if step.times > 1 else 1)
                )
                continue
            registers = groups * lanes.parts * max(lanes.per_part / self._width(op), 1)
            if step.kind == "index" and any(x.varying for x in op.inputs[1:2]):
                counts["index"] += groups * lanes.total * step.times * step.size
            else:
                counts["move" if step.kind == "index" else step.kind] += registers * work
            if step.size <= 4 or step.kind in ("math", "fold", "factor"):
                counts["wait"] += groups * work * max(3 - lanes.parts, 0) / 2
            if step.kind in ("product", "factor") and all(x.varying for x in op.inputs):
                counts["matrix spill"] += registers * work * spills
            counts["spill"] += registers * step.times * min(step.cost, step.size) * spills
            idle = 1 if op in self._divergent else 2 / (1 + groups) if op in self._uneven else 0
            counts["idle"] += registers * work * idle * math.log2(min(rows, lanes.total))
            counts["matrix"] += groups * step.times * _shared_bytes(op)
        counts["transpose"] += rows * sum(x.size for x in self._moved if x.size > 4)
        sums = (
            x.size
            for x in self._summed
            if not x.made_by("dot_general") and not x.made_by("transpose")
        )
        counts["sum"] += groups * lanes.parts * sum(sums)
        return counts

    def _row(self, rows: int) -> Counts:
        counts: Counts = collections.defaultdict(float)
        for step in self._steps:
            times, op, size = (
                step.times * (rows if step.own or step.times > 1 else 1),
                step.op,
                step.size,
            )
            width = self._width(op)
            if step.kind in ("sort", "sequence"):
                counts[step.kind] += times * step.cost
            elif step.kind == "index":
                counts["index"] += times * size
            elif step.kind in ("factor", "spectrum"):
                counts[step.kind] += times * step.cost / min(max(step.side / 4, 1), width)
            elif size <= 4:
                counts["scalar math" if step.kind == "math" else "scalar"] += times * step.cost
            else:
                counts[step.kind] += times * step.cost / size * -(-size // width)
                counts["array"] += times * (1 if step.kind in ("plain", "move") else 10)
                shape = max((x.shape for x in (*op.outputs, *op.inputs)), key=math.prod)
                counts["shuffle"] += times * size / width * (len(shape) > 1 and shape[-1] < width)
            counts["matrix"] += times * _shared_bytes(op)
        counts["row"] += rows * len(self._moved)
        counts["sum"] += rows * sum(x.size for x in self._summed) / self._widths.native
        return counts

    def _xla(self, rows: int, threads: int) -> Counts:
        """XLA gives its threads only operations that are large."""
        counts: Counts = collections.defaultdict(float)
        for step in self._steps:
            op, count, width = step.op, rows if step.own else 1, self._width(step.op)
            large = count * step.size * op.outputs[0].dtype.itemsize
            times = step.times * (1 + math.log2(rows) / 5 * (op in self._uneven))
            work = times * count * step.cost / min(max(count * step.cost / 2e5, 1), threads)
            counts["start" if step.kind in ("plain", "math") else "kernel"] += times
            if step.kind in ("factor", "spectrum"):
                # LAPACK works better on larger matrices, and needs no sweeps for a spectrum.
                counts[step.kind] += work / min(max(step.side / 4, 1), 4 * width)
                counts["routine"] += times * count * step.side
            elif step.kind == "product":
                dense = rows > 1 and not all(x.varying for x in op.inputs) and step.cost >= 32
                counts["product" if dense or step.cost > 8000 else "small product"] += work / width
                counts["matrix"] += times * _shared_bytes(op)
            elif step.kind == "index":
                counts["index"] += times * count * step.size
            else:
                counts[step.kind] += work / (1 if step.kind in ("sort", "sequence") else width)
            counts["masked"] += (
                work / width * (op in self._uneven or op in self._branched) * (rows > 1)
            )
            if step.kind not in ("plain", "math"):
                counts["memory"] += times * large * (large > _LARGE_BYTES)
                counts["narrow"] += times * count * step.size * (step.size < 2 * width)
        return counts


def _within(ops: list[Op]) -> set[Op]:
    found: set[Op] = set()
    for op in ops:
        if op not in found:
            found.update(Region([], [op]).walk())
    return found


def _shared_bytes(op: Op) -> int:
    """The size of a product's shared factor, if it has to come from beyond the fastest cache."""
    shared = (x.size * x.dtype.itemsize for x in op.inputs if not x.varying)
    size = max(shared, default=0) if op.name == "dot_general" else 0
    return size if size > CACHE_BYTES // 4 else 0
