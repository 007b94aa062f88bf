"""LAPACK's factorizations and solves, with its conventions for pivots, reflectors and failure.

Each serves real and complex matrices, under the real routine's name.
"""

import math
from collections.abc import Callable, Iterable

from ..._base._compat import CHOLESKY_FAILS_AT_NAN
from .._codegen import _index, _tensors
from .._codegen._emitter import Emitter, Rule
from .._codegen._folds import State
from .._codegen._index import Index, Position
from .._codegen._matrices import Loops, Matrix
from .._codegen._numbers import Number
from .._codegen._tensors import Lazy, Tensor
from .._cost._routines import calls_lapack
from .._ir._graph import Op, Shape, Value, grouped_by_array
from .._llvm._values import Expr
from .._math import _functions
from . import _lapack

_MOST_UNROLLED = 300  # multiplications, roughly


def routine(
    algorithm: Callable[..., None],
    overwritten: int = 0,
    workspace: Callable[[int, int], list[tuple[int, ...]]] | None = None,
    by_columns: Callable[[Op], bool] = lambda _: False,
) -> Rule:
    """A rule that runs `algorithm` on each matrix of a stack, unless LAPACK itself is called.

    The first output starts as a copy of the input `overwritten`. The algorithm gets the loops, the
    operation, and matrices for the outputs, the other inputs and the shapes of its `workspace`.
    If lanes lie along the first output, `by_columns` says whether they lie down its columns.
    """

    def rule(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
        if calls_lapack(op, op.outputs[0].varying):
            return _lapack.call(emitter, op, inputs)
        builder, stack, sides = emitter.builder, op.shape[:-2], op.shape[-2:]
        values = grouped_by_array(op, [*op.inputs, *op.outputs])
        count = sum(parts[0] not in op.outputs for parts in values)
        first = values[count]
        work = max(x.size for x in inputs) * min(op.shapes[0][-2:]) * len(first) ** 2
        unroll = workspace is None and work <= _MOST_UNROLLED

        def blank(shape: Shape, like: Value) -> Tensor:
            zero = builder.constant(0, like.dtype)
            return Lazy(builder, shape, like.dtype, False, lambda _: zero, [], 0)

        def copy(sources: Iterable[Tensor], like: list[Value]) -> list[Tensor]:
            return [
                emitter.mutable(emitter.reusable(x) if unroll else x, part, in_registers=unroll)
                for x, part in zip(sources, like, strict=True)
            ]

        blanks = (blank(type_.shape, x) for type_, x in zip(op.types, op.outputs, strict=True))
        sources = grouped_by_array(op, [*inputs, *blanks])
        flip = not unroll and not first[0].varying and by_columns(op)
        order = [*range(len(stack)), len(stack) + 1, len(stack)]

        def flipped(parts: list[Tensor]) -> list[Tensor]:
            return [_tensors.transposed(x, order) if flip else x for x in parts]

        sources[count] = flipped(sources[overwritten])
        arrays = list(map(copy, sources[count:], values[count:]))
        outputs = [x for parts in (flipped(arrays[0]), *arrays[1:]) for x in parts]
        for i in range(count):
            if i != overwritten:  # the others are only read
                stored = all(x.view is not None for x in sources[i])
                arrays.append(sources[i] if stored else copy(sources[i], values[i]))
        for shape in workspace(*sides) if workspace else []:
            arrays.append(copy([blank((*stack, *shape), x) for x in first], first))

        def run(outer: Position) -> None:
            loops = Loops(builder, first[0].dtype, unroll, first[0].varying)
            algorithm(loops, op, *(Matrix(x, outer, flip and x is arrays[0]) for x in arrays))

        _index.for_each(builder, stack, run, unroll=unroll)
        return outputs

    return rule


def _report(loops: Loops, info: Matrix, failed: Expr, column: Index) -> None:
    old = info[()].real
    info[()] = (failed & old.eq(0)).select(loops.number(column + 1, old), old)


def cholesky(loops: Loops, op: Op, a: Matrix, info: Matrix) -> None:
    a = a if op["uplo"] == ord("L") else a.T

    def reduced(i: Index, j: Index) -> Number:
        return loops.dot(0, j, a[i, j], lambda k: (-a[i, k], a[j, k].conj()))

    @loops.over(0, a.shape[0])
    def _(j: Index) -> None:
        pivot = reduced(j, j).real
        _report(loops, info, ~(pivot > 0) if CHOLESKY_FAILS_AT_NAN else pivot <= 0, j)
        a[j, j] = root = pivot.call("sqrt")
        inverse = 1 / root
        loops.columns(a.T, j + 1)(lambda i: a.__setitem__((i, j), reduced(i, j) * inverse))


def lu(loops: Loops, op: Op, a: Matrix, pivots: Matrix, info: Matrix) -> None:
    rows, columns = a.shape

    @loops.over(0, min(rows, columns))
    def _(k: Index) -> None:
        def search(i: Index, best: State) -> State:
            larger = a[i, k].size() > best[0]
            return [
                larger.select(a[i, k].size(), best[0]),
                larger.select(loops.number(i, best[1]), best[1]),
            ]

        size, row = loops.carry(
            k + 1, rows, [a[k, k].size(), loops.number(k, info.zero.real)], search
        )
        pivots[k] = row + 1
        if loops.has_free_lanes:
            loops.swap(row.like(0).eq(0), a, k, _index.within(row, 0, rows - 1))
        else:
            loops.over(k + 1, rows)(lambda i: loops.swap(row.eq(loops.number(i, row)), a, k, i))
        _report(loops, info, size.eq(0), k)
        pivot = a[k, k].where(size.ne(0), 1)

        @loops.over(k + 1, rows)
        def _(i: Index) -> None:
            a[i, k] = factor = a[i, k] / pivot

            @loops.columns(a, k + 1)
            def _(j: Index) -> None:
                a[i, j] = (-factor).mul_add(a[k, j], a[i, j])


def triangular_solve(loops: Loops, op: Op, b: Matrix, a: Matrix) -> None:
    right = op["side"] == ord("R")
    flip = right != (op["trans_x"] != ord("N"))
    a = a.H.T if op["trans_x"] == ord("C") else a
    a, b = a.T if flip else a, b.T if right else b
    size, lower = a.shape[0], (op["uplo"] == ord("L")) != flip

    def place(step: Index) -> Index:
        return step if lower else size - 1 - step

    @loops.over(0, size)
    def _(step: Index) -> None:
        i = place(step)
        inverse = 1 if op["diag"] == ord("U") else a[i, i].inverse()

        def from_above(j: Index) -> None:
            total = loops.dot(0, step, b[i, j], lambda k: (-a[i, place(k)], b[place(k), j]))
            b[i, j] = total * inverse

        def to_below(j: Index) -> None:
            b[i, j] = x = b[i, j] * inverse

            @loops.across(i + 1 if lower else 0, size if lower else i, size)
            def _(k: Index) -> None:
                b[k, j] = a[k, i].mul_add(-x, b[k, j])

        # With one column, the lanes lie along it. The arithmetic is the same.
        loops.columns(b)(to_below if loops.has_free_lanes and b.shape[1] == 1 else from_above)


def reflect(loops: Loops, a: Matrix, tau: Number, k: Index, c: Matrix, first: Index = 0) -> None:
    """Apply the reflector in column `k` of `a` to the columns of `c` from `first` on."""
    rows = c.shape[0]

    @loops.columns(c, first)
    def _(j: Index) -> None:
        weight = -(loops.dot(k + 1, rows, c[k, j], lambda i: (a[i, k].conj(), c[i, j])) * tau)
        c[k, j] += weight
        loops.over(k + 1, rows)(lambda i: c.__setitem__((i, j), a[i, k].mul_add(weight, c[i, j])))


def safe_scale(largest: Expr) -> Expr:
    """A power of two that brings numbers of this size where their squares are safe."""
    step = 2.0 ** (80 if largest.dtype.itemsize == 4 else 600)
    return (largest > math.sqrt(step)).select(
        1 / step, (largest < 1 / math.sqrt(step)).select(step, largest.like(1))
    )


def qr(loops: Loops, op: Op, a: Matrix, taus: Matrix) -> None:
    rows = a.shape[0]

    @loops.over(0, min(a.shape))
    def _(k: Index) -> None:
        head, zero = a[k, k], a.zero.real
        # A reflection also makes the head real.
        rest = loops.largest(
            k + 1, rows, zero if head.imag is None else abs(head.imag), lambda i: a[i, k]
        )
        scale = safe_scale(rest.max(abs(head.real)))
        squares = loops.squares(k, rows, zero, lambda i: a[i, k] * scale)
        beta = head.like(-_functions.copysign(squares.call("sqrt") / scale, head.real))
        needed = rest.ne(0)
        taus[k] = tau = ((beta - head) / beta.real).where(needed, 0)
        a[k, k], inverse = beta.where(needed, head), (head - beta).inverse().where(needed, 1)
        loops.over(k + 1, rows)(lambda i: a.__setitem__((i, k), a[i, k] * inverse))
        reflect(loops, a, tau.conj(), k, a, k + 1)


def apply_q(loops: Loops, op: Op, c: Matrix, a: Matrix, taus: Matrix) -> None:
    count, adjoint = taus.shape[0], op["left"] == op["transpose"]
    c = c if op["left"] else c.H

    @loops.over(0, count)
    def _(step: Index) -> None:
        k = step if adjoint else count - 1 - step
        reflect(loops, a, taus[k].conj() if adjoint else taus[k], k, c)


def form_q(loops: Loops, op: Op, q: Matrix, taus: Matrix, a: Matrix) -> None:
    last = taus.shape[0] - 1
    loops.fill(a, lambda i, j: q[i, j])
    loops.fill_identity(q)
    loops.over(0, last + 1)(lambda k: reflect(loops, a, taus[last - k], last - k, q, last - k))
