"""Eigenvalues and singular values by Jacobi's rotations, which suit lanes: they hardly branch.

A vector may come out with another sign or phase than LAPACK's.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from .._codegen import _index
from .._codegen._index import Index
from .._codegen._matrices import Loops, Matrix
from .._codegen._numbers import Number
from .._ir._graph import BOOL, Op
from .._llvm._builder import Variable
from .._llvm._values import Expr
from .._math import _functions
from ._linalg import qr, reflect, safe_scale

Rotation = tuple[Number, Number]  # a cosine and a sine

_MOST_SWEEPS = 40  # about 10 are needed


def _rotate(loops: Loops, flag: Expr, a: Matrix, p: Index, q: Index, rotation: Rotation) -> None:
    """Rotate two rows. Other lanes keep their bits, so that a row cannot feel its neighbours."""
    cosine, sine = rotation

    @loops.columns(a)
    def _(k: Index) -> None:
        x, y = a[p, k], a[q, k]
        a[p, k] = cosine.mul_add(x, -(sine * y)).where(flag, x)
        a[q, k] = sine.conj().mul_add(x, cosine.conj() * y).where(flag, y)


def _diagonalizing(a: Matrix, p: Index, q: Index) -> Rotation:
    """The smaller rotation that makes a Hermitian 2 x 2 matrix diagonal."""
    off, phase = a[p, q].polar()
    ratio = (a[q, q].real - a[p, p].real) / (off + off)
    tangent = _functions.copysign(1 / (abs(ratio) + ratio.mul_add(ratio, 1).call("sqrt")), ratio)
    tangent = off.eq(0).select(0, tangent)
    cosine = 1 / tangent.mul_add(tangent, 1).call("sqrt")
    return Number(cosine), phase * (tangent * cosine)


def _scale_row(loops: Loops, flag: Expr, a: Matrix, i: Index, factor: Number) -> None:
    loops.over(0, a.shape[1])(
        lambda j: a.__setitem__((i, j), (a[i, j] * factor).where(flag, a[i, j]))
    )


def _sweep(loops: Loops, a: Matrix, treat: Callable[[Expr, Index, Index], None]) -> None:
    """Treat each pair of rows whose coupling matters, until there is none."""
    builder, size, info = loops.builder, a.shape[0], np.finfo(a.zero.real.dtype)
    sweeps = Variable.of(builder, _index.scalar(builder, 0))
    with builder.loop(_MOST_SWEEPS, 2 + math.log2(size + 1)) as go_on_if:
        changed = Variable.of(builder, builder.constant(False, BOOL), loops.varying)

        @loops.over(0, size - 1)
        def _(p: Index) -> None:
            @loops.over(p + 1, size)
            def _(q: Index) -> None:
                noise = (a[p, p].size() + a[q, q].size()) * float(info.eps / 4)
                flag = a[p, q].size().max(a[q, p].size()) > noise + float(info.tiny / info.eps)
                treat(flag, p, q)
                a[p, q], a[q, p] = a.zero.where(flag, a[p, q]), a.zero.where(flag, a[q, p])
                changed.set(changed.get() | flag)

        sweeps.set(sweeps.get() + 1)
        go_on_if(builder.any(changed.get() & builder.active) & (sweeps.get() < _MOST_SWEEPS))


def _largest(loops: Loops, a: Matrix, element: Callable[[Index, Index], Number]) -> Expr:
    def row(i: Index, state: list[Expr]) -> list[Expr]:
        return [loops.largest(0, a.shape[1], state[0], lambda j: element(i, j))]

    return loops.carry(0, a.shape[0], [a.zero.real], row)[0]


def _normalize(loops: Loops, a: Matrix) -> Expr:
    """Scale a matrix into a safe range, and return the factor.

    That is NaN unless all is finite, and the matrix is then zero.
    """
    largest = _largest(loops, a, lambda i, j: a[i, j])
    is_finite = _functions.is_finite(largest)
    scale = is_finite.select(safe_scale(largest), math.nan)
    loops.fill(a, lambda i, j: (a[i, j] * scale).where(is_finite, 0))
    return scale


def _order(loops: Loops, values: Matrix, direction: str, vectors: Sequence[Matrix]) -> None:
    @loops.over(0, values.shape[0] - 1)
    def _(i: Index) -> None:
        @loops.over(i + 1, values.shape[0])
        def _(j: Index) -> None:
            x, y = values[i].real, values[j].real
            flag = y.compare(direction, x)
            values[i], values[j] = flag.select(y, x), flag.select(x, y)
            for matrix in vectors:
                loops.swap(flag, matrix, i, j)


def eigh(loops: Loops, op: Op, vectors: Matrix, values: Matrix, info: Matrix, a: Matrix) -> None:
    given = vectors if op["uplo"] == ord("L") else vectors.H
    builder, wanted = loops.builder, [vectors.H] if op["vectors"] else []
    if a.shape[0] == 1:  # LAPACK does not even look at the element
        values[0], vectors[0, 0] = given[0, 0].real, 1
        return
    loops.fill(a, lambda i, j: given.H[i, j].where(_index.scalar(builder, i - j) < 0, given[i, j]))
    if a.zero.imag is not None:
        loops.over(0, a.shape[0])(lambda i: a.__setitem__((i, i), a[i, i].real))
    scale = _normalize(loops, a)
    loops.fill_identity(vectors)
    loops.fill(vectors, lambda i, j: vectors[i, j] * (scale / scale))

    def treat(flag: Expr, p: Index, q: Index) -> None:
        rotation = _diagonalizing(a, p, q)
        for matrix in (a, a.H, *wanted):
            _rotate(loops, flag, matrix, p, q, rotation)

    _sweep(loops, a, treat)
    loops.over(0, a.shape[0])(lambda i: values.__setitem__(i, a[i, i].real / scale))
    _order(loops, values, "LT", wanted)


def _phase_of_determinant(r: Matrix, p: Index, q: Index) -> Number:
    corners = [r[i, j] for i in (p, q) for j in (p, q)]
    scale = 1 / functools.reduce(Expr.max, (x.largest() for x in corners))
    a, b, c, d = (x * scale for x in corners)
    return (a * d - b * c).polar()[1]


def svd_workspace(rows: int, columns: int) -> list[tuple[int, ...]]:
    return [(min(rows, columns),) * 2, (min(rows, columns),)]


def svd(
    loops: Loops,
    op: Op,
    a: Matrix,
    values: Matrix,
    u: Matrix,
    vt: Matrix,
    info: Matrix,
    *work: Matrix,
) -> None:
    """A QR factorization, and then rotations on both sides of its triangle."""
    (r, taus), builder = work, loops.builder
    a, u, vt = (a, u, vt) if a.shape[0] >= a.shape[1] else (a.T, vt.T, u.T)

    def fatal(i: Index, j: Index) -> Number:
        """With infinities on the diagonal alone, LAPACK gives finite vectors."""
        return a[i, j].where(
            _index.scalar(builder, i - j).ne(0) | _functions.is_nan(a[i, j].largest()), 0
        )

    info[()] = (~_functions.is_finite(_largest(loops, a, fatal))).to(info.zero.real.dtype)
    size, scale = a.shape[1], _normalize(loops, a)
    qr(loops, op, a, taus)
    loops.fill(r, lambda i, j: a[i, j].where(_index.scalar(builder, i - j) <= 0, 0))
    left, right = ([u.H], [vt]) if op["vectors"] else ([], [])
    for matrix in (*left, *right):
        loops.fill_identity(matrix)

    def treat(flag: Expr, p: Index, q: Index) -> None:
        if r.zero.imag is not None:
            phase = _phase_of_determinant(r, p, q)
            for matrix in (r, *left):
                _scale_row(loops, flag, matrix, q, phase.conj())
        trace, skew = r[p, p].conj() + r[q, q], r[p, q] - r[q, p].conj()
        larger = trace.largest().max(skew.largest())
        trace, skew = (
            (trace / larger).where(larger.ne(0), 1),
            (skew / larger).where(larger.ne(0), 0),
        )
        length = trace.square(skew.square()).call("sqrt")
        for matrix in (r, *left):  # with a real determinant, this makes the pair Hermitian
            _rotate(loops, flag, matrix, p, q, (trace / length, skew / length))
        rotation = _diagonalizing(r, p, q)
        for matrix in (r, r.H, *left, *right):
            _rotate(loops, flag, matrix, p, q, rotation)

    _sweep(loops, r, treat)

    @loops.over(0, size)
    def _(i: Index) -> None:
        value, phase = r[i, i].polar()
        values[i], phase = abs(value) / scale, phase * _functions.copysign(value.like(1), value)
        if right:
            loops.over(0, size)(lambda j: vt.__setitem__((i, j), vt[i, j] * phase))

    _order(loops, values, "GT", [*left, *right])
    if left:
        loops.over(0, size)(lambda k: reflect(loops, a, taus[size - 1 - k], size - 1 - k, u))
