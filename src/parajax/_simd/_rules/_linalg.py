"""LAPACK's factorizations and solves, with its conventions for pivots, reflectors and failure."""

import math
from collections.abc import Callable

from .._emitter import Emitter, Rule
from .._graph import Op, Value
from .._lanes import _index, _math
from .._lanes._arrays import Lazy, Tensor
from .._lanes._folds import State
from .._lanes._index import Index, Position
from .._lanes._matrices import Loops, Matrix
from .._lanes._scalar import Scalar

_MOST_UNROLLED = 300  # multiplications, roughly


def routine(
    algorithm: Callable[..., None],
    overwritten: int = 0,
    workspace: Callable[[int, int], list[tuple[int, ...]]] | None = None,
) -> Rule:
    """A rule that runs `algorithm` on each matrix of a stack.

    The first output starts as a copy of the input `overwritten`. The algorithm gets the loops, the
    operation, and matrices for the outputs, the other inputs and the shapes of its `workspace`.
    """

    def rule(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
        builder, first = emitter.builder, op.outputs[0]
        stack, sides = op.shape[:-2], op.shape[-2:]
        work = max(x.size for x in inputs) * min(op.shapes[0][-2:])
        unroll = workspace is None and work <= _MOST_UNROLLED
        extra = [(*stack, *shape) for shape in (workspace(*sides) if workspace else [])]

        def blank(shape: tuple[int, ...], like: Value) -> Tensor:
            zero = builder.constant(0, like.dtype)
            return Lazy(builder, shape, like.dtype, False, lambda _: zero, [], 0)

        outputs = [(blank(t.shape, x), x) for t, x in zip(op.types, op.outputs, strict=True)]
        others = [(x, op.inputs[i]) for i, x in enumerate(inputs) if i != overwritten]
        sources = [(inputs[overwritten], first), *outputs[1:], *others]
        sources += [(blank(shape, first), first) for shape in extra]
        arrays = [
            emitter.mutable(emitter.reusable(x) if unroll else x, like, in_registers=unroll)
            for x, like in sources
        ]

        def run(outer: Position) -> None:
            loops = Loops(builder, unroll, first.varying)
            algorithm(loops, op, *(Matrix(x, outer) for x in arrays))

        _index.for_each(builder, stack, run, unroll=unroll)
        return list(arrays[: len(op.outputs)])

    return rule


def _report(loops: Loops, info: Matrix, failed: Scalar, column: Index) -> None:
    info[()] = (failed & info[()].eq(0)).select(loops.number(column + 1, info.zero), info[()])


def cholesky(loops: Loops, op: Op, a: Matrix, info: Matrix) -> None:
    a = a if op["uplo"] == ord("L") else a.T

    def reduced(i: Index, j: Index) -> Scalar:
        return loops.dot(0, j, a[i, j], lambda k: (-a[i, k], a[j, k]))

    @loops.over(0, a.shape[0])
    def _(j: Index) -> None:
        pivot = reduced(j, j)
        _report(loops, info, pivot <= 0, j)
        a[j, j] = root = pivot.call("sqrt")
        inverse = 1 / root
        loops.over(j + 1, a.shape[0])(lambda i: a.__setitem__((i, j), reduced(i, j) * inverse))


def lu(loops: Loops, op: Op, a: Matrix, pivots: Matrix, info: Matrix) -> None:
    rows, columns = a.shape

    @loops.over(0, min(rows, columns))
    def _(k: Index) -> None:
        def search(i: Index, best: State) -> State:
            larger = abs(a[i, k]) > best[0]
            return [
                larger.select(abs(a[i, k]), best[0]),
                larger.select(loops.number(i, best[1]), best[1]),
            ]

        size, row = loops.carry(k + 1, rows, [abs(a[k, k]), loops.number(k, info.zero)], search)
        pivots[k] = row + 1
        loops.over(k + 1, rows)(lambda i: loops.swap(row.eq(loops.number(i, row)), a, k, i))
        _report(loops, info, size.eq(0), k)
        pivot = size.eq(0).select(1, a[k, k])

        @loops.over(k + 1, rows)
        def _(i: Index) -> None:
            a[i, k] = factor = a[i, k] / pivot

            @loops.over(k + 1, columns)
            def _(j: Index) -> None:
                a[i, j] = (-factor).mul_add(a[k, j], a[i, j])


def triangular_solve(loops: Loops, op: Op, b: Matrix, a: Matrix) -> None:
    right = op["side"] == ord("R")
    flip = right != (op["trans_x"] != ord("N"))
    a, b = a.T if flip else a, b.T if right else b
    size, lower = a.shape[0], (op["uplo"] == ord("L")) != flip

    def place(step: Index) -> Index:
        return step if lower else size - 1 - step

    @loops.over(0, size)
    def _(step: Index) -> None:
        i = place(step)
        inverse = a.zero.like(1) if op["diag"] == ord("U") else 1 / a[i, i]

        @loops.over(0, b.shape[1])
        def _(j: Index) -> None:
            b[i, j] = (
                loops.dot(0, step, b[i, j], lambda k: (-a[i, place(k)], b[place(k), j])) * inverse
            )


def reflect(loops: Loops, a: Matrix, taus: Matrix, k: Index, c: Matrix, first: Index = 0) -> None:
    """Apply the reflector in column `k` of `a` to the columns of `c` from `first` on."""
    rows, tau = c.shape[0], taus[k]

    @loops.over(first, c.shape[1])
    def _(j: Index) -> None:
        weight = -(loops.dot(k + 1, rows, c[k, j], lambda i: (a[i, k], c[i, j])) * tau)
        c[k, j] += weight
        loops.over(k + 1, rows)(lambda i: c.__setitem__((i, j), a[i, k].mul_add(weight, c[i, j])))


def safe_scale(largest: Scalar) -> Scalar:
    """A power of two that brings numbers of this size where their squares are safe."""
    step = 2.0 ** (80 if largest.dtype.itemsize == 4 else 600)
    return (largest > math.sqrt(step)).select(
        1 / step, (largest < 1 / math.sqrt(step)).select(step, largest.like(1))
    )


def qr(loops: Loops, op: Op, a: Matrix, taus: Matrix) -> None:
    rows = a.shape[0]

    @loops.over(0, min(a.shape))
    def _(k: Index) -> None:
        head = a[k, k]
        below = loops.carry(
            k + 1, rows, [a.zero], lambda i, s: [s[0].call("maximum", abs(a[i, k]))]
        )[0]
        scale = safe_scale(below.max(abs(head)))
        squares = loops.dot(k, rows, a.zero, lambda i: (a[i, k] * scale,) * 2)
        beta = -_math.copysign(squares.call("sqrt") / scale, head)
        done = below.eq(0)
        taus[k], a[k, k] = done.select(0, (beta - head) / beta), done.select(head, beta)
        inverse = done.select(1, 1 / (head - beta))
        loops.over(k + 1, rows)(lambda i: a.__setitem__((i, k), a[i, k] * inverse))
        reflect(loops, a, taus, k, a, k + 1)


def apply_q(loops: Loops, op: Op, c: Matrix, a: Matrix, taus: Matrix) -> None:
    count, forwards = taus.shape[0], op["left"] == op["transpose"]
    c = c if op["left"] else c.T
    loops.over(0, count)(lambda k: reflect(loops, a, taus, k if forwards else count - 1 - k, c))


def form_q(loops: Loops, op: Op, q: Matrix, taus: Matrix, a: Matrix) -> None:
    count = taus.shape[0]
    loops.fill(a, lambda i, j: q[i, j])
    loops.fill(q, lambda i, j: loops.is_diagonal(i, j).to(q.zero.dtype))
    loops.over(0, count)(lambda k: reflect(loops, a, taus, count - 1 - k, q, count - 1 - k))
