"""Real and complex numbers alike, so that an algorithm is written once for both."""

import functools
from collections.abc import Callable
from typing import TypeAlias

from .._llvm._values import Expr

Factor: TypeAlias = "Number | Expr | float"


class Number:
    """One scalar, or the two parts of a complex number. Terms of a sum are of one kind."""

    __slots__ = ("imag", "parts", "real")

    def __init__(self, real: Expr, imag: Expr | None = None) -> None:
        self.real, self.imag = real, imag
        self.parts = [real] if imag is None else [real, imag]

    def like(self, value: Factor) -> "Number":
        """`value`, which is complex if this number is."""
        parts = value.parts if isinstance(value, Number) else [self.real.like(value)]
        return Number(*[*parts, self.real.like(0)][: len(self.parts)])

    def _each(self, change: Callable[..., Expr], *others: "Number") -> "Number":
        return Number(
            *(change(*x) for x in zip(self.parts, *(y.parts for y in others), strict=True))
        )

    def __add__(self, other: "Number") -> "Number":
        return self._each(Expr.__add__, other)

    def __sub__(self, other: "Number") -> "Number":
        return self._each(Expr.__sub__, other)

    def __neg__(self) -> "Number":
        return self._each(Expr.__neg__)

    def conj(self) -> "Number":
        return self if self.imag is None else Number(self.real, -self.imag)

    def __mul__(self, factor: Factor) -> "Number":
        if not isinstance(factor, Number):
            return self._each(lambda x: x * factor)
        if factor.imag is None or self.imag is None:
            return self * factor.real if factor.imag is None else factor * self.real
        return self.mul_add(
            factor.real, Number(-(self.imag * factor.imag), self.real * factor.imag)
        )

    def mul_add(self, factor: Factor, term: "Number") -> "Number":
        if not isinstance(factor, Number):
            return self._each(lambda x, y: x.mul_add(factor, y), term)
        if factor.imag is None:
            return self.mul_add(factor.real, term)
        if self.imag is None:
            return factor.mul_add(self.real, term)
        return Number(-self.imag, self.real).mul_add(factor.imag, self.mul_add(factor.real, term))

    def __truediv__(self, divisor: "Number | Expr") -> "Number":
        """A complex divisor is scaled so that its square is safe."""
        if not isinstance(divisor, Number):
            return self._each(lambda x: x / divisor)
        if divisor.imag is None:
            return self / divisor.real
        scale = divisor.largest()
        unit = divisor / scale
        return (self / scale) * unit.conj() / unit.square()

    def inverse(self) -> "Number":
        return self.like(1) / self

    def where(self, flag: Expr, other: Factor) -> "Number":
        """This number in the lanes of `flag`, and `other` in the rest."""
        return self._each(flag.select, self.like(other))

    def square(self, total: Expr | None = None) -> Expr:
        """Of the modulus, plus `total`."""
        for x in self.parts:
            total = x * x if total is None else x.mul_add(x, total)
        assert total is not None
        return total

    def size(self) -> Expr:
        """The sum of its parts' sizes, by which LAPACK chooses pivots."""
        return functools.reduce(Expr.__add__, map(abs, self.parts))

    def largest(self) -> Expr:
        """The size of its larger part, or NaN if it has one."""
        return functools.reduce(lambda x, y: x.call("maximum", y), map(abs, self.parts))

    def polar(self) -> "tuple[Expr, Number]":
        """A real number, and a factor of modulus 1 that makes it this number."""
        if self.imag is None:
            return self.real, self.like(1)
        scale = self.largest()
        unit = (self / scale).where(scale.ne(0), 1)
        length = unit.square().call("sqrt")
        return length * scale, unit / length
