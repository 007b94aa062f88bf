"""Fourier transforms as stages of `butterflies`, in Stockham's order, which needs no sorting.

The transform of each axis is taken in an array of three axes: all before it, itself, all after it.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._ir._graph import Data, Op, Type
from .._ir._terms import Rewriter, Term, add

# A butterfly of a prime takes its square in products. Beyond this one, Bluestein's method is used.
_LARGEST_PRIME = 23
_LARGEST_RADIX = 10  # of those that are not prime; a larger butterfly overflows the registers
_LARGEST_WHOLE = 16  # a transform that is one butterfly


class _Signal(NamedTuple):
    real: Term
    imag: Term

    @property
    def length(self) -> int:
        return self.real.shape[1]

    @property
    def swapped(self) -> "_Signal":
        """The forward transform of the swapped parts is the inverse one, swapped."""
        return _Signal(self.imag, self.real)

    def each(self, change: Callable[[Term], Term]) -> "_Signal":
        return _Signal(change(self.real), change(self.imag))

    def times(self, factors: Data) -> "_Signal":
        """With one complex constant for each position along the axis."""
        (a, b), (c, d) = self, (_along(self.real, x) for x in (factors.real, factors.imag))
        return _Signal(a * c - b * d, a * d + b * c)


def _along(x: Term, data: Data) -> Term:
    return x.like(data).reshape(len(data)).spread(x.shape, 1)


def roots(turns: Data, count: int) -> Data:
    """`exp(-2j * pi * turns / count)`, from the nearest quarter turn, at which it is exact."""
    quarters = (8 * turns + count) // (2 * count)
    rest = np.exp(-0.5j * np.pi * (4 * turns - quarters * count) / count)
    result: Data = rest * np.array([1, -1j, -1, 1j])[quarters % 4]
    return result


@functools.lru_cache(1024)
def _radices(length: int) -> tuple[int, ...] | None:
    """The cheapest stages, the largest last, unless a prime factor is too large."""
    if length <= _LARGEST_WHOLE:
        return (length,) if length > 1 else ()
    plans = [
        tuple(sorted((radix, *rest)))
        for radix in range(2, _LARGEST_PRIME + 1)
        if length % radix == 0 and (radix <= _LARGEST_RADIX or _is_prime(radix))
        if (rest := _radices(length // radix)) is not None
    ]
    return min(plans, key=_price, default=None)


def _is_prime(number: int) -> bool:
    return all(number % x for x in range(2, number))


def _price(radices: tuple[int, ...]) -> float:
    """The cost of a stage.

    For each element, a stage loads, turns and stores. Large butterflies spill.
    """
    return sum(6 + radix + 4 * max(radix - _LARGEST_RADIX, 0) for radix in radices)


def _forward(z: _Signal, *, chirped: bool = False) -> _Signal:
    (before, length, after), dtype = z.real.shape, z.real.dtype
    if (radices := _radices(length)) is None:
        return _bluestein(z)
    done = 1
    for radix in radices:
        rest = length // (done * radix) * after
        inputs = [x.reshape(before, done, radix, rest) for x in z]
        if done > 1:
            factors = roots(np.outer(np.arange(1, radix), np.arange(done)), done * radix)
            inputs += [z.real.like(x).reshape(*x.shape) for x in (factors.real, factors.imag)]
        types = [Type((before, radix, done, rest), dtype)] * 2
        z = _Signal(*add("butterflies", inputs, types, chirped=chirped))
        done *= radix
    return z.each(lambda x: x.reshape(before, length, after))


def _bluestein(z: _Signal) -> _Signal:
    """The transform as a convolution with a chirp, which may be padded to a better length."""
    length = z.length
    padded = min(odd << ((2 * length - 2) // odd).bit_length() for odd in (1, 3, 5, 9, 15, 25))
    chirp = roots(np.arange(length, dtype=np.int64) ** 2 % (2 * length), 2 * length)
    taps = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    spectrum = _forward(z.times(chirp).each(lambda x: x.pad(1, 0, padded - length)), chirped=True)
    convolved = _forward(spectrum.times(np.fft.fft(taps) / padded).swapped, chirped=True).swapped
    return convolved.each(lambda x: x.part(1, 0, length)).times(chirp)


def _untangled(z: _Signal, mirror: _Signal, factors: Data) -> _Signal:
    """`z + conj(mirror) + factors * (z - conj(mirror))`, which parts two real signals' spectra."""
    turned = _Signal(z.real - mirror.real, z.imag + mirror.imag).times(factors)
    return _Signal(z.real + mirror.real + turned.real, z.imag - mirror.imag + turned.imag)


def _with_real_ends(z: _Signal, length: int) -> _Signal:
    """A real signal's mean has no imaginary part, and neither has its fastest wave."""
    inner = z.imag.part(1, 1, (length + 1) // 2)
    return _Signal(z.real, inner.pad(1, 1, 1 - length % 2))


def _from_real(x: Term) -> _Signal:
    """The transform of a real signal.

    Even and odd samples are the two parts of a signal of half the length.
    """
    length, half = x.shape[1], x.shape[1] // 2
    if length % 2:
        whole = _forward(_Signal(x, x.like(0).spread(x.shape)))
        return _with_real_ends(whole.each(lambda x: x.part(1, 0, half + 1)), length)
    packed = _forward(_Signal(x.part(1, 0, length, 2), x.part(1, 1, length, 2)))
    z = packed.each(lambda x: x.join(1, x.part(1, 0, 1)) * 0.5)
    return _untangled(z, z.each(lambda x: x.reverse(1)), -1j * roots(np.arange(half + 1), length))


def _to_real(z: _Signal, length: int) -> Term:
    """The inverse of `_from_real`, times `length`."""
    z, half = _with_real_ends(z, length), length // 2
    mirror = z.each(lambda x: x.part(1, 1, half + 1).reverse(1))
    if length % 2:
        return _forward(_Signal(z.imag.join(1, -mirror.imag), z.real.join(1, mirror.real))).imag
    factors = 1j * roots(np.arange(half), length).conj()
    packed = _untangled(z.each(lambda x: x.part(1, 0, half)), mirror, factors)
    odd, even = _forward(packed.swapped).each(lambda x: x.reshape(x.shape[0], half, 1))
    return even.join(2, odd)


def fft(rewriter: Rewriter, op: Op, inputs: list[Term]) -> list[Term]:
    (x,), kind, lengths = inputs, op["fft_type"], op["fft_length"]
    if 0 in x.shape or 0 in op.shape:
        return [Term(x.writer, x.writer.constant(np.zeros(*op.types[0])))]
    last, real = len(x.shape) - 1, np.finfo(x.dtype).dtype
    shape = op.shape if kind == "RFFT" else x.shape  # of the complex side

    def around(axis: int) -> Callable[[Term], Term]:
        before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        return lambda x: x.reshape(before, x.value.size // (before * after), after)

    if kind == "RFFT":
        z = _from_real(around(last)(x))
    else:
        z = _Signal(x("real", dtype=real), x("imag", dtype=real))
    for axis in range(len(shape) - len(lengths), last if "R" in kind else last + 1):
        z = z.each(around(axis))
        z = _forward(z.swapped).swapped if kind.startswith("I") else _forward(z)
    scale = 1 / math.prod(lengths) if kind.startswith("I") else 1
    if kind == "IRFFT":
        return [(_to_real(z.each(around(last)), lengths[-1]) * scale).reshape(*op.shape)]
    z = z.each(lambda x: (x * scale).reshape(*op.shape))
    return [z.real("complex", z.imag, dtype=op.types[0].dtype)]
