"""The cost model: how long each engine, and `jit(vmap)`, is expected to take.

A time is a sum of counts, which are read from the graph, times the nanoseconds in `_fitted.py`.
A loop of unknown length counts with one guess for all engines, so the times are only good for
comparing them.
"""

import collections
import math
from typing import NamedTuple, TypeAlias

from .._ir._graph import Op, Region, Value, is_uneven
from .._ir._operations import CONTROL, ELEMENTWISE, UPDATES
from .._ir._program import Program
from .._llvm._lines import Lanes
from .._llvm._target import Processor
from . import _instructions
from ._fitted import NANOSECONDS
from ._widths import CACHE_BYTES, Widths

Counts: TypeAlias = dict[str, float]

_KINDS = {
    **dict.fromkeys(("reduce", "sum_of_products"), "fold"),
    **dict.fromkeys(("gather", "scatter"), "index"),
    **dict.fromkeys(("dynamic_slice", "dynamic_update_slice"), "slice"),
    **dict.fromkeys(("reduce_window", "gttrf", "gttrs"), "sequence"),
    **dict.fromkeys(_instructions.LAPACK, "factor"),
    **dict.fromkeys(("syevd", "gesdd"), "spectrum"),
    "butterflies": "fourier",
    "convolution": "convolution",
    "dot_general": "product",
    "sort": "sort",
}
_MARGIN = 1.25  # about the error of a ratio between two estimates
_LARGE_BYTES = 4 << 20  # of an array that XLA has to fetch from memory
_MAPPED_BYTES = 32 << 20  # of one for which the system has to clear new pages in each call
# Powers of the threads. Two cores make a long operation 1.75 times as fast, and a short one 1.4.
_XLA_SCALING, _XLA_SHORT_SCALING = 0.8, 0.5
_LONG_WORK = 5e7  # about a millisecond or more
_XLA_VECTOR_BYTES = 32  # only its library for products has wider ones
_SHORT_FOLD = 32  # elements


class _Step(NamedTuple):
    """One operation, with how often it runs for each row or, unless it is `own`, for the call."""

    op: Op
    kind: str
    times: float
    cost: float
    own: bool
    pooled: bool  # XLA adds the rows up before it

    @property
    def size(self) -> int:
        """How many elements it touches."""
        op, arrays = self.op, [*self.op.outputs, *self.op.inputs]
        if op.name in UPDATES:
            arrays = [_instructions.update_of(op)]
        elif op.name in ("gather", "dynamic_slice"):
            arrays = op.outputs
        return max(1, *(x.size for x in arrays))

    @property
    def window(self) -> int:
        """How many neighbours a gather or a scatter takes for each index."""
        if self.op.name == "gather":
            return max(math.prod(self.op["slice_sizes"]), 1)
        return max(math.prod(self.op.shapes[-1][i] for i in self.op["update_window_dims"]), 1)

    @property
    def own_size(self) -> int:
        """The size without what a product has only once for all rows."""
        if self.kind != "product" or not self.own:
            return self.size
        arrays = self.op.inputs + ([] if self.pooled else self.op.outputs)
        return max(x.size for x in arrays if x.varying)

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


class CostModel:
    def __init__(self, program: Program, processor: Processor, widths: Widths) -> None:
        self._program, self._processor, self._widths = program, processor, widths
        graph = program.graph
        results = list(zip(graph.results, program.mapped_outputs, strict=True))
        self._moved = [x for x in graph.params if x.varying] + [x for x, own in results if own]
        self._summed = [x for x, own in results if not own]
        pooled = _pooled(self._summed)
        self._steps = [
            _Step(
                op, _kind(op), times, _instructions.op_cost(op), op.outputs[0].varying, op in pooled
            )
            for op, times in _instructions.runs(graph)
            if op.name not in _instructions.FREE
        ]
        self._indices = {step.op.inputs[1].op for step in self._steps if step.op.name == "gather"}
        self._divergent = _within(widths.waiting())
        self._uneven = _within([x for x in graph.walk() if x.name == "while" and is_uneven(x)])
        self._branched = _within(
            [x for x in graph.walk() if x.name == "case" and x.inputs[0].varying]
        )

    def seconds(self, rows: int, threads: int, in_trace: bool) -> dict[str, float]:
        return {
            engine: 1e-9 * sum(NANOSECONDS[engine][name] * count for name, count in counts.items())
            for engine, counts in self.counts(rows, threads, in_trace).items()
            if engine != "simd" or rows > threads  # or else it has nothing to fill its lanes with
        }

    def counts(self, rows: int, threads: int, in_trace: bool) -> dict[str, Counts]:
        """A call `in_trace` is part of the user's own program, and so does not pass Python."""
        share = -(-rows // threads)
        size = rows * sum(x.size * x.dtype.itemsize for x in self._moved)
        common = {"inner call" if in_trace else "call": 1.0, "byte": size / math.sqrt(threads)}
        # Shared matrices are packed, and each block has sums of its own, which are added at last.
        ours = common | {
            "packing": sum(_shared_bytes(step.op) for step in self._steps),
            "total": sum(x.size for x in self._summed) * math.sqrt(threads),
        }
        return {
            "simd": ours | self._simd(share, self._widths.lanes(share)),
            "row": ours | self._row(share),
            "xla": common | self._xla(rows, threads),
        }

    def _width(self, op: Op) -> int:
        return self._processor.vector_bytes // max(op.outputs[0].dtype.itemsize, 4)

    def _simd(self, rows: int, lanes: Lanes) -> Counts:
        counts: Counts = collections.defaultdict(float)
        groups = -(-rows // lanes.total)
        refilled = 0.3 + 2 / (1 + groups)  # lanes wait for new rows, and at last for the slowest
        spills = math.log2(max(lanes.total * self._widths.row_bytes / CACHE_BYTES, 0.5) * 2)
        for step in self._steps:
            work, op = step.times * step.cost, step.op
            if not step.own:
                counts["shared"] += (
                    work / min(step.size, self._width(op)) * (groups if step.times > 1 else 1)
                )
                continue
            registers = groups * lanes.interleave * max(lanes.width / self._width(op), 1)
            if op.attributes.get("chirped"):
                counts["chirp"] += registers * work
            if step.kind in ("index", "slice") and _instructions.is_scattered(op):
                counts["index"] += groups * lanes.total * step.times * step.size
            else:
                counts["move" if step.kind == "index" else step.kind] += registers * work
            if step.size <= 4 or step.kind in ("math", "fold", "factor"):
                counts["wait"] += groups * work * max(3 - lanes.interleave, 0) / 2
            if step.kind in ("product", "factor") and all(x.varying for x in op.inputs):
                counts["matrix spill"] += registers * work * spills
            counts["spill"] += registers * step.times * min(step.cost, step.size) * spills
            idle = 1 if op in self._divergent else refilled if op in self._uneven else 0
            counts["idle"] += registers * work * idle * math.log2(min(rows, lanes.total))
            counts["matrix"] += groups * step.times * _shared_bytes(op)
        counts["transpose"] += rows * sum(x.size for x in self._moved if x.size > 4)
        sums = (
            x.size
            for x in self._summed
            if not x.made_by("dot_general") and not x.made_by("transpose")
        )
        counts["sum"] += groups * lanes.interleave * sum(sums)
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
            if op.name == "concatenate" and op in self._indices:  # the gather reads its parts
                continue
            if step.kind in ("sort", "sequence"):
                counts[step.kind] += times * step.cost
            elif step.kind == "index":
                counts[op.name] += times * size / min(step.window, width)
            elif step.kind in ("factor", "spectrum"):
                counts[step.kind] += times * step.cost / min(max(step.side / 4, 1), width)
            elif size <= 4:
                counts["scalar math" if step.kind == "math" else "scalar"] += times * step.cost
            else:
                counts[step.kind] += times * step.cost / size * -(-size // width)
                counts["array"] += times * (1 if step.kind in ("plain", "move") else 10)
                shape = max((x.shape for x in (*op.outputs, *op.inputs)), key=math.prod)
                counts["partition"] += times * size / shape[-1] * (step.kind == "move")
                counts["shuffle"] += times * size / width * (len(shape) > 1 and shape[-1] < width)
            if op.attributes.get("chirped"):
                counts["chirp"] += times * step.cost / width
            counts["matrix"] += times * _shared_bytes(op)
        counts["row"] += rows * len(self._moved)
        counts["sum"] += rows * sum(x.size for x in self._summed) / self._widths.native
        return counts

    def _xla(self, rows: int, threads: int) -> Counts:
        """The counts for XLA, whose threads get only large operations, and meet after each one.

        XLA gives its threads only operations that are large, and they meet after each one.
        """
        counts: Counts = collections.defaultdict(float)
        for step in self._steps:
            op, width = step.op, self._width(step.op)
            if step.kind != "product" and self._processor.vector_bytes > _XLA_VECTOR_BYTES:
                width //= self._processor.vector_bytes // _XLA_VECTOR_BYTES
            count = rows if step.own and (step.kind == "product" or not step.pooled) else 1
            large = count * step.own_size * op.outputs[0].dtype.itemsize
            times = step.times * (1 + math.log2(rows) / 5 * (op in self._uneven))
            is_long = step.kind in ("factor", "spectrum", "sort") or count * step.cost > _LONG_WORK
            gain = threads ** (_XLA_SCALING if is_long else _XLA_SHORT_SCALING)
            work = times * count * step.cost / min(max(count * step.cost / 2e5, 1), gain)
            counts["start" if step.kind in ("plain", "math") else "kernel"] += times
            if step.kind in ("factor", "spectrum"):
                # LAPACK works better on larger matrices, and needs no sweeps for a spectrum.
                counts[step.kind] += work / min(max(step.side / 4, 1), 4 * width)
                counts["routine"] += times * count * step.side
            elif step.kind == "product":
                shared = step.pooled or not all(x.varying for x in op.inputs)
                dense = rows > 1 and shared and step.cost >= 32
                counts["product" if dense or step.cost > 8000 else "small product"] += work / width
                counts["matrix"] += times * _shared_bytes(op)
            elif step.kind == "index":
                counts["index"] += times * count * step.size
            elif step.kind == "fold":
                counts[_kind_of_fold(op)] += work / width
            elif op.attributes.get("chirped"):  # XLA has better ways for most such lengths
                counts["chirp"] += work / width
            else:
                counts[step.kind] += work / (1 if step.kind in ("sort", "sequence") else width)
            counts["masked"] += (
                work / width * (op in self._uneven or op in self._branched) * (rows > 1)
            )
            if step.kind not in ("plain", "math"):
                counts["memory"] += times * large * (large > _LARGE_BYTES)
                counts["pages"] += large * (large > _MAPPED_BYTES)
                counts["narrow"] += times * count * step.size * (step.size < 2 * width)
        return counts


def _pooled(summed: list[Value]) -> set[Op]:
    """What leads from a product to a sum over the rows, as in the gradient of a shared matrix."""
    found: set[Op] = set()
    left, seen = list(summed), set[Value]()
    while left:
        if (value := left.pop()) in seen or (op := value.op) is None:
            continue
        seen.add(value)
        if op.name in CONTROL:
            regions = op.regions[1:] if op.name == "while" else op.regions
            left += (region.results[op.outputs.index(value)] for region in regions)
        elif op.name in ("add", "transpose", "reshape", "pad", "dot_general"):
            found.add(op)
            left += op.inputs if op.name != "dot_general" else ()
    return found


def _kind_of_fold(op: Op) -> str:
    """How XLA computes a fold.

    XLA unrolls a short fold along the last axis, and has a library for a plain long one.
    """
    shape = op.shapes[0]
    if len(shape) - 1 not in op["dimensions"]:
        return "fold"
    if math.prod(shape[axis] for axis in op["dimensions"]) <= _SHORT_FOLD:
        return "short fold"
    return "long fold" if len(op.outputs) == 1 else "fold"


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
