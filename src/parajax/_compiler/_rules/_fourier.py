"""One stage of a Fourier transform."""

import cmath
import math

from .._codegen import _index, _tensors, _vectors
from .._codegen._emitter import Emitter
from .._codegen._index import Position
from .._codegen._numbers import Number
from .._codegen._tensors import Stored, Tensor
from .._ir._graph import Op


def _turned(z: Number, turns: int, count: int) -> Number:
    """`z * exp(-2j * pi * turns / count)`."""
    if 4 * turns % count == 0:
        for _ in range(4 * turns // count % 4):
            z = Number(z.parts[1], -z.real)
        return z
    root = cmath.exp(-2j * math.pi * turns / count)
    return z * Number(z.real.like(root.real), z.real.like(root.imag))


def _of_odd_prime(values: list[Number]) -> list[Number]:
    """A transform of odd prime length.

    Opposite elements share their cosine, and have opposite sines.
    """
    count, first = len(values), values[0]
    sums = [values[p] + values[-p] for p in range(1, count // 2 + 1)]
    differences = [values[p] - values[-p] for p in range(1, count // 2 + 1)]
    results = [sum(sums, first)] * count
    for q in range(1, count // 2 + 1):
        angles = [math.tau * (p * q % count) / count for p in range(1, count // 2 + 1)]
        even, odd = first, differences[0] * math.sin(angles[0])
        for term, angle in zip(sums, angles, strict=True):
            even = term.mul_add(math.cos(angle), even)
        for term, angle in zip(differences[1:], angles[1:], strict=True):
            odd = term.mul_add(math.sin(angle), odd)
        results[q], results[-q] = even + _turned(odd, 1, 4), even - _turned(odd, 1, 4)
    return results


def _transform(values: list[Number]) -> list[Number]:
    """The Fourier transform of a few numbers, as straight code."""
    count = len(values)
    if count == 2:
        return [values[0] + values[1], values[0] - values[1]]
    radix = next(x for x in range(2, count + 1) if count % x == 0)
    if radix == count:
        return _of_odd_prime(values)
    rest, results = count // radix, list(values)
    if rest % radix:  # with no common factor, Good's order of the elements needs no turns
        parts = [
            _transform([values[(p * rest + j * radix) % count] for j in range(rest)])
            for p in range(radix)
        ]
        columns = [_transform([part[k] for part in parts]) for k in range(rest)]
        return [columns[k % rest][k % radix] for k in range(count)]
    parts = [_transform(values[p::radix]) for p in range(radix)]
    for k in range(rest):
        results[k::rest] = _transform([_turned(x[k], p * k, count) for p, x in enumerate(parts)])
    return results


def butterflies(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    """`y[i, :, k, j]` is the transform of `x[i, k, :, j]` times `[1, *factors[:, k]]`.

    Each array comes as its two parts. The first stage has no factors.
    """
    (real, imag, *factors), (before, radix, done, after) = inputs, op.shape
    if real.is_piecewise or imag.is_piecewise:  # or the stage would be written for each piece
        real, imag = emitter.computed([real, imag], any_order=False)
    outputs = [Stored(emitter.builder, op.shape, emitter.destination(x).buffer) for x in op.outputs]

    def butterfly(position: Position) -> None:
        i, k, j = position
        values = [Number(real.at((i, k, p, j)), imag.at((i, k, p, j))) for p in range(radix)]
        for p in range(1, radix) if factors else ():
            values[p] *= Number(*(x.at((p - 1, k)) for x in factors))
        for q, value in enumerate(_transform(values)):
            for output, part in zip(outputs, value.parts, strict=True):
                output.set((i, q, k, j), part)

    builder, shape, cost = emitter.builder, (before, done, after), 12 * radix
    reads = _tensors.moved(real.strides, [(0, 1), (1, 1), (3, 1)])
    writes = _tensors.moved(outputs[0].strides, [(0, 1), (2, 1), (3, 1)])
    vectorized = None
    if not outputs[0].varying:
        times = 2 * radix
        vectorized = _vectors.vectorization(
            builder, shape, real.dtype, cost, [*reads] * times, [*writes] * times, interleave=1
        )
    if vectorized is None:
        _index.for_each(builder, shape, butterfly)
    else:
        _vectors.for_each(builder, shape, vectorized, butterfly, cost, False, vectorized.cost)
    return list(outputs)
