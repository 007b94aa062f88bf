"""What a kernel is expected to do, as far as its graph tells before any code is written."""

import collections
import math
from typing import NamedTuple

from ..._jaxprs._guesses import Counts, cache_level
from .._ir._graph import Op, Region, is_uneven
from .._ir._operations import ELEMENTWISE, REDUCTIONS, UPDATES
from .._ir._program import Program
from .._ir._tally import LEAST_SPREAD, Tally
from .._llvm._lines import ONE_ROW, Lanes
from .._llvm._target import Processor
from . import _instructions
from ._routines import calls_lapack, lapack_counts
from ._widths import CACHE_BYTES, PER_CYCLE, Widths, longest_chain

_KINDS = {
    **dict.fromkeys(REDUCTIONS, "fold"),
    **dict.fromkeys(("gather", "scatter"), "index"),
    **dict.fromkeys(("dynamic_slice", "dynamic_update_slice"), "slice"),
    **dict.fromkeys(("reduce_window", "nonzero", "gttrf", "gttrs"), "sequence"),
    **dict.fromkeys(_instructions.LAPACK, "own factor"),
    **dict.fromkeys(("syevd", "gesdd"), "own spectrum"),
    "butterflies": "fourier",
    "convolution": "convolution",
    "dot_general": "product",
    "sort": "sort",
}
_SERIAL = "sequence", "own factor", "own spectrum", "sort"
_BLOCK_COST = 500  # instructions
_FUSED = 10  # instructions for each element of a usual loop


class _Step(NamedTuple):
    """One operation, with how often it runs for each row or, unless it is `own`, for the call."""

    op: Op
    kind: str
    times: float
    cost: float
    own: bool
    width: int  # of a register, in its elements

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


def _kind(op: Op) -> str:
    if op.name in ELEMENTWISE:
        return "math" if ELEMENTWISE[op.name].cost > 8 and op.name != "threefry" else "plain"
    return _KINDS.get(op.name, "move")


class Estimator:
    """Estimates the tally of a program's kernel, for any lanes."""

    def __init__(self, program: Program, processor: Processor, widths: Widths) -> None:
        self._widths, graph = widths, program.graph
        results = list(zip(graph.results, program.mapped_outputs, strict=True))
        self._moved = [x for x in graph.params if x.varying] + [x for x, own in results if own]
        self._summed = [x for x, own in results if not own and x.varying]
        self._summed += (op.inputs[0] for op in graph.ops if op.name == "over_rows")
        self._steps = _steps(graph, processor)
        self._once = _within([op for op in graph.ops if not any(x.varying for x in op.outputs)])
        self._divergent = _within(widths.waiting())
        self._uneven = _within([x for x in graph.walk() if x.name == "while" and is_uneven(x)])
        self._branched = _within([x for x in graph.walk() if x.name == "case"])
        times = {x.op: x.times for x in self._steps}
        self._loops = [  # the innermost ones on scalars, each with its steps for a row
            (op, max(times.get(x, 0) for x in op.regions[1].ops))
            for op in graph.walk()
            if op.name == "while" and op not in self._once and _is_on_scalars(op.regions[1])
        ]

    def plain_work(self) -> Counts:
        counts: Counts = collections.defaultdict(float)
        for step in (x for x in self._steps if x.op not in self._once):
            if step.kind in ("index", "sequence"):
                counts["hidden element"] += step.times * step.size
            elif step.kind in ("plain", "math", "fold", "move", "slice", "sort"):
                counts["hidden instruction"] += step.times * step.cost
        return dict(counts)

    def tally(self, lanes: Lanes) -> Tally:
        once, group, spread = (collections.defaultdict[str, float](float) for _ in range(3))
        for step in self._steps:
            once["packing"] += _shared_bytes(step.op)
            if step.op in self._once:
                once["once"] += step.times * step.cost / min(step.size, step.width)
            elif lanes == ONE_ROW:
                chance = 0.5 if step.op in self._branched else 1
                _add_for_row(spread if _is_spread(step) else group, step, chance * step.times)
            else:
                self._add_for_simd(group, step, lanes)
        for op, times in self._loops:
            cost = _instructions.region_cost(op.regions[1]) * lanes.interleave
            group["latency"] += times * max(longest_chain(op.regions[1]) - cost / PER_CYCLE, 0)
        dense = [x.size for x in self._summed if not x.made_by("scatter")]
        if lanes == ONE_ROW:
            group["row"], group["sum"] = len(self._moved), sum(dense) / self._widths.native
        else:
            group["transpose"] = lanes.total * sum(x.size for x in self._moved if x.size > 4)
            others = ("dot_general", "transpose", "scatter")
            by_lane = (x for x in self._summed if x.op is None or x.op.name not in others)
            group["sum"] = lanes.interleave * sum(x.size for x in by_lane)
        total = sum(x.size for x in self._summed)
        work = sum(x.times * x.cost for x in self._steps if x.own)
        work *= lanes.interleave if lanes != ONE_ROW else 1 / 4
        ratio = max(work, 1) / (_BLOCK_COST + total) if self._summed else 0
        block: Counts = {"total": sum(dense), "scattered total": total - sum(dense)}
        return Tally(dict(once), block, dict(group), dict(spread), ratio)

    def _add_for_simd(self, counts: Counts, step: _Step, lanes: Lanes) -> None:
        work, op = step.times * step.cost, step.op
        if not step.own:
            counts["shared"] += work / min(step.size, step.width)
            return
        if calls_lapack(op, True):
            _add_call(counts, step, lanes.total)
            return
        registers = lanes.interleave * max(lanes.width / step.width, 1)
        spills = math.log2(max(lanes.total * self._widths.row_bytes / CACHE_BYTES, 0.5) * 2)
        if op.attributes.get("chirped"):
            counts["chirp"] += registers * work
        if step.kind in ("index", "slice") and _instructions.is_scattered(op):
            counts["index"] += lanes.total * step.times * step.size
        else:
            counts["move" if step.kind == "index" else step.kind] += registers * work
        if step.kind in ("math", "fold", "own factor"):
            counts["wait"] += work * max(3 - lanes.interleave, 0) / 2
        if step.kind in ("product", "own factor") and all(x.varying for x in op.inputs):
            counts["matrix spill"] += registers * work * spills
        counts["spill"] += registers * step.times * min(step.cost, step.size) * spills
        idle = 1 if op in self._divergent else 0.3 if op in self._uneven else 0
        counts["idle"] += registers * work * idle * math.log2(lanes.total)
        counts["matrix"] += step.times * _shared_bytes(op)


def array_counts(region: Region, processor: Processor) -> tuple[Counts, Counts]:
    """A region's work with the lanes along its arrays: on one thread, and in loops for several."""
    own, spread = (collections.defaultdict[str, float](float) for _ in range(2))
    for step in _steps(region, processor):
        if step.op.name != "mapped":
            _add_for_row(spread if _is_spread(step) else own, step, step.times)
    return own, spread


def _steps(region: Region, processor: Processor) -> list[_Step]:
    return [
        _Step(
            op,
            _kind(op),
            times,
            _instructions.op_cost(op),
            op.outputs[0].varying,
            processor.vector_bytes // max(op.outputs[0].dtype.itemsize, 4),
        )
        for op, times in _instructions.runs(region)
        if op.name not in _instructions.FREE and "is_index" not in op.attributes and op.outputs
    ]


def _is_spread(step: _Step) -> bool:
    """Whether threads are likely to share its loop, in which a few operations are fused."""
    is_large = max(step.cost, _FUSED * step.size) >= LEAST_SPREAD * step.width
    return is_large and step.kind not in _SERIAL and step.op.name != "scatter"


def _add_for_row(counts: Counts, step: _Step, times: float) -> None:
    op, size, width = step.op, step.size, step.width
    if calls_lapack(op, False):
        _add_call(counts, step, 1)
    elif step.kind in ("sort", "sequence"):
        counts[step.kind] += times * step.cost / min(max(size / 16, 1), width)
    elif step.kind == "index":
        is_small = op.name == "gather" and op.inputs[0].size <= 4 * width
        counts[op.name] += times * size / (width if is_small else min(step.window, width))
    elif step.kind in ("own factor", "own spectrum"):
        counts[step.kind] += times * step.cost / min(max(min(op.shapes[0][-2:]) / 4, 1), width)
    elif size <= 4:
        counts["scalar math" if step.kind == "math" else "scalar"] += times * step.cost
    else:  # a slice is scattered only where each lane has a row
        each = 1 if step.kind == "slice" else step.cost / size
        counts[step.kind] += times * each * -(-size // width)
        counts["array"] += times * (1 if step.kind in ("plain", "move") else 10)
        shape = max((x.shape for x in (*op.outputs, *op.inputs)), key=math.prod)
        counts["partition"] += times * size / shape[-1] * (step.kind == "move")
        counts["shuffle"] += times * size / width * (len(shape) > 1 and shape[-1] < width)
        counts["spill"] += (
            times * size / width * (cache_level(4 * size) in ("third cache", "memory"))
        )
    if op.attributes.get("chirped"):
        counts["chirp"] += times * step.cost / width
    counts["matrix"] += times * _shared_bytes(op)


def _is_on_scalars(body: Region) -> bool:
    return bool(body.ops) and all(not op.regions and op.outputs[0].size <= 4 for op in body.ops)


def _add_call(counts: Counts, step: _Step, matrices: int) -> None:
    for kind, count in (lapack_counts(step.op) | {"copied": step.size}).items():
        counts[kind] += matrices * step.times * count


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
