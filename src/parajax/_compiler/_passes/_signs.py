"""Finding out whether results depend on the signs of eigenvectors or singular vectors.

Each vector is defined only up to a sign or a phase. Our own code, which is far faster on small
matrices, picks others than LAPACK, so it serves only where they cancel, as in `(v * w) @ v.T`.
"""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from .._ir._graph import Op, Region, Shape, Value, simple_reducer
from .._ir._operations import MOVES

# The outputs that hold vectors, each with the axis that counts them, and the power of their phase.
_VECTORS = {"syevd": {0: (-1, 1)}, "gesdd": {2: (-1, 1), 3: (-2, -1)}}


class _Run(NamedTuple):
    """Places from `start` on in steps, which lie along one axis of a value."""

    axis: int | None  # None if the value has just one of them
    start: int = 0
    step: int = 1


class _Phases(NamedTuple):
    """Those of one operation's vectors: a run for each axis of its stack, and one of vectors."""

    source: Op
    runs: tuple[_Run, ...]

    def mapped(self, change: Callable[[_Run], _Run]) -> "_Phases":
        return self._replace(runs=tuple(map(change, self.runs)))


_Factors: TypeAlias = Mapping[_Phases, int]  # the phases in a value, each with its power


def find_signs(graph: Region) -> Region:
    """Tell `eigh` and `svd` whether anything reads their vectors, and whether their signs show."""
    if not any(op.name in _VECTORS for op in graph.walk()):
        return graph
    used = {*graph.results, *(x for op in graph.walk() for x in op.inputs)}
    used.update(x for op in graph.walk() for region in op.regions for x in region.results)
    tracker = _Tracker(used)
    tracker.follow(graph)

    def marked(op: Op) -> Op:
        if op.name not in _VECTORS:
            return op.within(lambda region: region.with_ops(map(marked, region.ops)))
        is_read = op["mode"] != ord("N") and any(op.outputs[i] in used for i in _VECTORS[op.name])
        facts = {"vectors": is_read, "shows_signs": is_read and op in tracker.shown}
        return op.but(attributes=op.attributes | facts)

    return graph.with_ops(map(marked, graph.ops))


class _Tracker:
    def __init__(self, used: set[Value]) -> None:
        self._used, self.shown = used, set[Op]()
        self._factors: dict[Value, _Factors] = {}  # with the axes that a value has
        self._parts: set[Value] = set()  # real or imaginary, which have no phase as a whole

    def follow(self, region: Region) -> None:
        for op in region.ops:
            for inner in op.regions:
                self.follow(inner)
            if any(x in self._factors for x in op.inputs):
                if (found := self._of_result(op)) is None:
                    self._show(op.inputs)
                elif found:
                    self._factors[op.outputs[0]] = _moved(found, _without_ones(op.shape))
            if op.name in _VECTORS:
                self._begin(op)
        self._show(region.results)

    def _show(self, values: Iterable[Value]) -> None:
        self.shown.update(x.source for value in values for x in self._factors.get(value, ()))

    def _begin(self, op: Op) -> None:
        for place, (axis, power) in _VECTORS[op.name].items():
            shape = op.types[place].shape
            if len(shape) < 2 or op.outputs[place] not in self._used:
                continue
            if shape[axis] != min(op.shapes[0][-2:]):  # further vectors are any basis of the rest
                self.shown.add(op)
            runs = tuple(map(_Run, (*range(len(shape) - 2), len(shape) + axis)))
            phases = {_Phases(op, runs): power}
            self._factors[op.outputs[place]] = _moved(phases, _without_ones(shape))

    def _of_result(self, op: Op) -> _Factors | None:
        """The factors of its one output, with all axes, or None if the phases do not factor out."""
        name, inputs = op.name, []
        for x, shape in zip(op.inputs, op.shapes, strict=True):
            axes = {new: old for old, new in _without_ones(shape).items()}
            inputs.append(_moved(self._factors.get(x, {}), axes))
        first, is_complex = inputs[0], op.inputs[0].dtype.kind == "c"
        if name == "complex" and _is_conjugate(op):
            return _product(first, power=-1)
        if name == "complex" and _is_scaled(op):
            return first
        if name == "multiply" and op.inputs[0] in self._parts and not inputs[1]:
            self._parts.update(op.outputs)
            return first
        if any(x in self._parts for x in op.inputs) and name != "negate":
            return None
        if name in ("real", "imag", "negate"):
            self._parts.update(
                op.outputs
                if (is_complex and name != "negate") or op.inputs[0] in self._parts
                else ()
            )
            return first
        if name in ("multiply", "divide", "square"):
            return _product(first, _product(inputs[-1], power=-1 if name == "divide" else 1))
        if name in ("add", "subtract") or (name == "select" and not first):
            pairs = zip(op.inputs[-2:], inputs[-2:], strict=True)
            terms = [_product(own) for x, own in pairs if own or not _has_any_phase(x)]
            return terms[0] if terms[0] == terms[-1] else None
        if name == "convert":
            return first if op.types[0].dtype.kind in ("c", op.inputs[0].dtype.kind) else None
        if (
            name == "reduce"
            and simple_reducer(op.regions[0]) == "add"
            and _has_any_phase(op.inputs[1])
        ):
            kept = [i for i in range(len(op.shapes[0])) if i not in op["dimensions"]]
            return _summed(first, {axis: i for i, axis in enumerate(kept)})
        if name == "dot_general":
            return _of_product(op, *inputs)
        return {} if name == "abs" else _of_move(op, first) if name in MOVES else None


def _without_ones(shape: Shape) -> dict[int, int]:
    """For each axis that a value has, its place among those."""
    return {axis: i for i, axis in enumerate(i for i, size in enumerate(shape) if size != 1)}


def _moved(factors: _Factors, axes: Mapping[int, int]) -> _Factors:
    """With other numbers for the axes. One that has none has a single element."""

    def moved(x: _Run) -> _Run:
        if x.axis is not None and x.axis in axes:
            return x._replace(axis=axes[x.axis])
        return _Run(None, x.start)

    return _product(*({x.mapped(moved): power} for x, power in factors.items()))


def _product(*factors: _Factors, power: int = 1) -> _Factors:
    total: dict[_Phases, int] = collections.defaultdict(int)
    for phases, own in (item for x in factors for item in x.items()):
        total[phases] += own * power
        if phases.source.inputs[0].dtype.kind != "c":  # a sign is its own inverse
            total[phases] %= 2
    return {x: n for x, n in total.items() if n}


def _summed(factors: _Factors, kept: Mapping[int, int]) -> _Factors | None:
    are_kept = all(run.axis in (None, *kept) for x in factors for run in x.runs)
    return _moved(factors, kept) if are_kept else None


def _of_product(op: Op, left: _Factors, right: _Factors) -> _Factors | None:
    sides, free = [], len(op["lhs_batching_dimensions"])
    for side, factors, shape in zip(("lhs", "rhs"), (left, right), op.shapes, strict=True):
        axes = {axis: i for i, axis in enumerate(op[f"{side}_batching_dimensions"])}
        axes |= {axis: -1 - i for i, axis in enumerate(op[f"{side}_contracting_dimensions"])}
        others = [axis for axis in range(len(shape)) if axis not in axes]
        sides.append(_moved(factors, axes | {axis: free + i for i, axis in enumerate(others)}))
        free += len(others)
    return _summed(_product(*sides), {axis: axis for axis in range(free)})


def _of_move(op: Op, factors: _Factors) -> _Factors | None:
    if op.name == "transpose":
        return _moved(factors, {axis: i for i, axis in enumerate(op["permutation"])})
    if op.name == "broadcast_in_dim":
        return _moved(factors, dict(enumerate(op["broadcast_dimensions"])))
    if op.name == "reshape":
        axes = dict(zip(_without_ones(op.shapes[0]), _without_ones(op.shape), strict=False))
        return _summed(factors, axes if op.inputs[0].shape == op.outputs[0].shape else {})

    def shifted(x: _Run) -> _Run:
        if x.axis is None or (op.name == "reverse" and x.axis not in op["dimensions"]):
            return x
        first, step = op.shape[x.axis] - 1, -1
        if op.name == "slice":
            first, step = op["start_indices"][x.axis], op["strides"][x.axis]
        return x._replace(start=x.start + first * x.step, step=x.step * step)

    return {x.mapped(shifted): power for x, power in factors.items()}


def _is_conjugate(op: Op) -> bool:
    """Whether a `complex` operation makes the conjugate of a complex value."""
    real, negated = op.inputs[0].made_by("real"), op.inputs[1].made_by("negate")
    imaginary = negated and negated.inputs[0].made_by("imag")
    return bool(real and imaginary and real.inputs == imaginary.inputs)


def _is_scaled(op: Op) -> bool:
    """Whether it makes a complex value times a real one, as JAX writes that from 0.12."""
    first, second = (x.made_by("multiply") for x in op.inputs)
    if first is None or second is None:
        return False
    real, imaginary = first.inputs[0].made_by("real"), second.inputs[0].made_by("imag")
    scales = [(x, x.made_by("broadcast_in_dim")) for x in (first.inputs[1], second.inputs[1])]
    one, other = ((y.inputs, y.shapes, y.attributes) if y else x for x, y in scales)
    return bool(real and imaginary and real.inputs == imaginary.inputs and one == other)


def _has_any_phase(value: Value) -> bool:
    """Whether it is all zeros or NaNs."""
    while value.op is not None and value.op.name in (*MOVES, "convert"):
        value = value.op.inputs[0]
    constant = value.made_by("constant")
    return constant is not None and bool(
        np.all((constant["value"] == 0) | (constant["value"] != constant["value"]))
    )
