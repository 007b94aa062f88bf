"""A complex number as two scalars, for the algorithms that work on both parts at once."""

from .._lanes._scalar import Scalar


class Complex:
    __slots__ = ("imag", "real")

    def __init__(self, real: Scalar, imag: Scalar) -> None:
        self.real, self.imag = real, imag

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imag - other.imag)

    def __neg__(self) -> "Complex":
        return Complex(-self.real, -self.imag)

    def __mul__(self, other: "Complex | Scalar | float") -> "Complex":
        a, b = self.real, self.imag
        if not isinstance(other, Complex):
            return Complex(a * other, b * other)
        c, d = other.real, other.imag
        return Complex(a.mul_add(c, -(b * d)), a.mul_add(d, b * c))

    def mul_add(self, factor: "Complex | Scalar | float", term: "Complex") -> "Complex":
        a, b = self.real, self.imag
        if not isinstance(factor, Complex):
            return Complex(a.mul_add(factor, term.real), b.mul_add(factor, term.imag))
        partial = self.mul_add(factor.real, term)
        return Complex(
            (-b).mul_add(factor.imag, partial.real), a.mul_add(factor.imag, partial.imag)
        )
