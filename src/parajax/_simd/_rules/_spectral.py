"""Eigenvalues and singular values by Jacobi's rotations, which suit lanes: they hardly branch.

A vector may come out with the other sign than LAPACK's.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from .._graph import BOOL, Op
from .._lanes import _index, _math
from .._lanes._builder import Variable
from .._lanes._index import Index
from .._lanes._matrices import Loops, Matrix
from .._lanes._scalar import Scalar
from ._linalg import qr, reflect, safe_scale

Rotation = tuple[Scalar, Scalar]  # a cosine and a sine

_MOST_SWEEPS = 40  # about 10 are needed


def _rotate(loops: Loops, flag: Scalar, a: Matrix, p: Index, q: Index, rotation: Rotation) -> None:
    """Rotate two rows. Other lanes keep their bits, so that a row cannot feel its neighbours."""
    cosine, sine = rotation

    @loops.over(0, a.shape[1])
    def _(k: Index) -> None:
        x, y = a[p, k], a[q, k]
        a[p, k] = flag.select(cosine.mul_add(x, -(sine * y)), x)
        a[q, k] = flag.select(sine.mul_add(x, cosine * y), y)


def _diagonalizing(first: Scalar, off: Scalar, second: Scalar) -> Rotation:
    """The smaller rotation that makes a symmetric 2 x 2 matrix diagonal."""
    ratio = (second - first) / (off + off)
    tangent = _math.copysign(1 / (abs(ratio) + ratio.mul_add(ratio, 1).call("sqrt")), ratio)
    tangent = off.eq(0).select(0, tangent)
    cosine = 1 / tangent.mul_add(tangent, 1).call("sqrt")
    return cosine, tangent * cosine


def _sweep(loops: Loops, a: Matrix, treat: Callable[[Scalar, Index, Index], None]) -> None:
    """Treat each pair of rows whose coupling matters, until there is none."""
    builder, size, info = loops.builder, a.shape[0], np.finfo(a.zero.dtype)
    sweeps = Variable.of(builder, _index.scalar(builder, 0))
    with builder.forever() as go_on_if:
        changed = Variable.of(builder, builder.constant(False, BOOL), loops.varying)

        @loops.over(0, size - 1)
        def _(p: Index) -> None:
            @loops.over(p + 1, size)
            def _(q: Index) -> None:
                noise = (abs(a[p, p]) + abs(a[q, q])) * float(info.eps / 4)
                flag = abs(a[p, q]).max(abs(a[q, p])) > noise + float(info.tiny / info.eps)
                treat(flag, p, q)
                a[p, q], a[q, p] = flag.select(0, a[p, q]), flag.select(0, a[q, p])
                changed.set(changed.get() | flag)

        sweeps.set(sweeps.get() + 1)
        go_on_if(builder.any(changed.get() & builder.active) & (sweeps.get() < _MOST_SWEEPS))


def _normalize(loops: Loops, a: Matrix) -> Scalar:
    """Scale a matrix into a safe range, and return the factor. It is NaN unless all is finite."""

    def row(i: Index, state: list[Scalar]) -> list[Scalar]:
        return loops.carry(0, a.shape[1], state, lambda j, s: [s[0].call("maximum", abs(a[i, j]))])

    (largest,) = loops.carry(0, a.shape[0], [a.zero], row)
    scale = _math.is_finite(largest).select(safe_scale(largest), math.nan)
    loops.fill(a, lambda i, j: a[i, j] * scale)
    return scale


def _order(loops: Loops, values: Matrix, direction: str, vectors: Sequence[Matrix]) -> None:
    @loops.over(0, values.shape[0] - 1)
    def _(i: Index) -> None:
        @loops.over(i + 1, values.shape[0])
        def _(j: Index) -> None:
            x, y = values[i], values[j]
            flag = y.compare(direction, x)
            values[i], values[j] = flag.select(y, x), flag.select(x, y)
            for matrix in vectors:
                loops.swap(flag, matrix, i, j)


def _identity(loops: Loops, matrix: Matrix) -> None:
    loops.fill(matrix, lambda i, j: loops.is_diagonal(i, j).to(matrix.zero.dtype))


def eigh(loops: Loops, op: Op, vectors: Matrix, values: Matrix, info: Matrix, a: Matrix) -> None:
    given = vectors if op["uplo"] == ord("L") else vectors.T
    builder, wanted = loops.builder, [vectors.T] if op["vectors"] else []
    if a.shape[0] == 1:  # LAPACK does not even look at the element
        values[0], vectors[0, 0] = given[0, 0], a.zero.like(1)
        return
    loops.fill(a, lambda i, j: (_index.scalar(builder, i - j) < 0).select(given[j, i], given[i, j]))
    scale = _normalize(loops, a)
    loops.fill(vectors, lambda i, j: loops.is_diagonal(i, j).to(scale.dtype) + scale * 0)

    def treat(flag: Scalar, p: Index, q: Index) -> None:
        rotation = _diagonalizing(a[p, p], a[p, q], a[q, q])
        for matrix in (a, a.T, *wanted):
            _rotate(loops, flag, matrix, p, q, rotation)

    _sweep(loops, a, treat)
    loops.over(0, a.shape[0])(lambda i: values.__setitem__(i, a[i, i] / scale))
    _order(loops, values, "LT", wanted)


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
    size, scale = a.shape[1], _normalize(loops, a)
    info[()] = _math.is_nan(scale).to(info.zero.dtype)
    qr(loops, op, a, taus)
    loops.fill(r, lambda i, j: (_index.scalar(builder, i - j) <= 0).select(a[i, j], 0))
    left, right = ([u.T], [vt]) if op["vectors"] else ([], [])
    for matrix in (*left, *right):
        _identity(loops, matrix)

    def treat(flag: Scalar, p: Index, q: Index) -> None:
        trace, skew = r[p, p] + r[q, q], r[p, q] - r[q, p]
        larger = abs(trace).max(abs(skew))
        trace, skew = larger.eq(0).select(1, trace / larger), larger.eq(0).select(0, skew / larger)
        length = trace.mul_add(trace, skew * skew).call("sqrt")
        for matrix in (r, *left):  # this makes the pair symmetric
            _rotate(loops, flag, matrix, p, q, (trace / length, skew / length))
        rotation = _diagonalizing(r[p, p], r[p, q], r[q, q])
        for matrix in (r, r.T, *left, *right):
            _rotate(loops, flag, matrix, p, q, rotation)

    _sweep(loops, r, treat)

    @loops.over(0, size)
    def _(i: Index) -> None:
        values[i], sign = abs(r[i, i]) / scale, _math.copysign(r.zero.like(1), r[i, i])
        if right:
            loops.over(0, size)(lambda j: vt.__setitem__((i, j), vt[i, j] * sign))

    _order(loops, values, "GT", [*left, *right])
    if left:
        loops.over(0, size)(lambda k: reflect(loops, a, taus, size - 1 - k, u))
