"""Tridiagonal systems, by elimination with the pivots of LAPACK's `gtsv`.

The factorization is an operation of its own, so that a loop over time steps computes it once.
"""

from collections.abc import Sequence

from .._codegen import _index
from .._codegen._emitter import Emitter
from .._codegen._folds import State
from .._codegen._index import Index, Position
from .._codegen._matrices import Loops, Matrix, matrices
from .._codegen._numbers import Number
from .._codegen._tensors import Tensor
from .._ir._graph import BOOL, Op


def _pair(state: State) -> tuple[Number, Number]:
    return Number(*state[: len(state) // 2]), Number(*state[len(state) // 2 :])


def _eliminate(loops: Loops, bands: Sequence[Matrix], outputs: Sequence[Matrix]) -> None:
    """The upper factor has two bands above its diagonal, which is kept as its inverse."""
    (below, diagonal, above), (factors, swaps, inverses, near, far, info) = bands, outputs
    last, zero = diagonal.shape[0] - 1, diagonal.zero

    def step(i: Index, state: State) -> State:
        old, new = (*_pair(state[1:]), zero), (below[i + 1], diagonal[i + 1], above[i + 1])
        stays = old[0].size() >= new[0].size()
        pivot = [x.where(stays, y) for x, y in zip(old, new, strict=True)]
        other = [y.where(stays, x) for x, y in zip(old, new, strict=True)]
        factors[i] = factor = -other[0] / pivot[0]
        swaps[i], inverses[i], near[i], far[i] = ~stays, pivot[0].inverse(), pivot[1], pivot[2]
        rest = (x for k in (1, 2) for x in factor.mul_add(pivot[k], other[k]).parts)
        return [state[0] | pivot[0].size().eq(0), *rest]

    start = [loops.builder.constant(False, BOOL), *diagonal[0].parts, *above[0].parts]
    singular, *state = loops.carry(0, last, start, step)
    pivot = _pair(state)[0]
    inverses[last], near[last], far[last], far[max(last - 1, 0)] = pivot.inverse(), zero, zero, zero
    info[()] = (singular | pivot.size().eq(0)).to(info.zero.real.dtype)


def _substitute(loops: Loops, factored: Sequence[Matrix], b: Matrix, x: Matrix, j: Index) -> None:
    factors, swaps, inverses, near, far = factored
    last = b.shape[0] - 1

    def forwards(i: Index, state: State) -> State:
        old, new, swap = Number(*state), b[i + 1, j], swaps[i].real
        x[i, j] = pivot = new.where(swap, old)
        return factors[i].mul_add(pivot, old.where(swap, new)).parts

    def backwards(step: Index, state: State) -> State:
        i, (next_, later) = last - step, _pair(state)
        x[i, j] = value = (-near[i]).mul_add(next_, (-far[i]).mul_add(later, x[i, j])) * inverses[i]
        return [*value.parts, *next_.parts]

    x[last, j] = Number(*loops.carry(0, last, b[0, j].parts, forwards))
    loops.carry(0, last + 1, x.zero.parts * 2, backwards)


def _room(emitter: Emitter, op: Op) -> list[Tensor]:
    return [emitter.stored(x, shape) for x, (shape, _) in zip(op.outputs, op.types, strict=True)]


def gttrf(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    inputs, outputs = [emitter.reusable(x) for x in inputs], _room(emitter, op)
    loops = Loops(emitter.builder, op.outputs[0].dtype, False, op.outputs[0].varying)

    def run(outer: Position) -> None:
        found = matrices(op, [*inputs, *outputs], outer)
        _eliminate(loops, found[:3], found[3:])

    _index.for_each(emitter.builder, op.shape[:-1], run)
    return outputs


def gttrs(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    inputs, outputs = [emitter.reusable(x) for x in inputs], _room(emitter, op)
    loops = Loops(emitter.builder, op.outputs[0].dtype, False, op.outputs[0].varying)

    def run(outer: Position) -> None:
        b, *factored, x = matrices(op, [*inputs, *outputs], outer)
        loops.columns(b)(lambda j: _substitute(loops, factored, b, x, j))

    _index.for_each(emitter.builder, op.shape[:-2], run)
    return outputs
