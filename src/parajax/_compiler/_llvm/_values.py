"""Expressions, each of which is one number of a row, and the arithmetic on them.

The operators are the processor's own. What XLA defines beyond them, such as division by zero, is
in the rules.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from .._ir._graph import BOOL, Bounds, DType
from ._lines import Atom, Scope

ExprLike: TypeAlias = "Expr | float"
POINTER = np.dtype(object)

# For each operator: its instruction on floats, signed and unsigned integers, and on constants.
_BINARY: dict[str, tuple[str, str, str, Callable[[Any, Any], Any] | None]] = {
    "+": ("fadd", "add", "add", operator.add),
    "-": ("fsub", "sub", "sub", operator.sub),
    "*": ("fmul", "mul", "mul", operator.mul),
    "/": ("fdiv", "sdiv", "udiv", None),
    "%": ("frem", "srem", "urem", None),
    "&": ("", "and", "and", operator.and_),
    "|": ("", "or", "or", operator.or_),
    "^": ("", "xor", "xor", operator.xor),
    "<<": ("", "shl", "shl", operator.lshift),
    ">>": ("", "ashr", "lshr", operator.rshift),
}
_COMPARISONS: dict[str, tuple[str, str, str, Callable[[Any, Any], Any]]] = {
    "LT": ("olt", "slt", "ult", operator.lt),
    "LE": ("ole", "sle", "ule", operator.le),
    "GT": ("ogt", "sgt", "ugt", operator.gt),
    "GE": ("oge", "sge", "uge", operator.ge),
    "EQ": ("oeq", "eq", "eq", operator.eq),
    "NE": ("une", "ne", "ne", operator.ne),
}
_COLUMN = {"f": 0, "i": 1, "u": 2, "b": 2}


def _flushed(number: Any) -> Any:
    """A constant with zero for a subnormal number, as which that counts while the code runs."""
    subnormal = number.dtype.kind == "f" and abs(number) < np.finfo(number.dtype).tiny
    return number * number.dtype.type(0) if subnormal else number


class Instructions(Protocol):
    """What a scalar needs of the builder."""

    has_fma: bool
    has_mask_registers: bool

    def constant(self, value: object, dtype: DType) -> "Expr": ...
    def pure(self, dtype: DType, template: str, *operands: "Expr") -> "Expr": ...


class Expr:
    """One number of a row. If it is `varying`, it has a value in each lane of its `registers`."""

    __slots__ = ("bounds", "builder", "const", "dtype", "registers", "scope", "varying")

    def __init__(
        self,
        builder: Instructions,
        dtype: DType,
        registers: Sequence[Atom],
        varying: bool,
        scope: Scope,
    ) -> None:
        self.builder, self.dtype, self.registers = builder, dtype, registers
        self.varying, self.scope = varying, scope
        self.const: Any = None  # a NumPy scalar, if the value is known
        self.bounds: Bounds | None = None

    def __bool__(self) -> bool:
        raise TypeError("a scalar has no value until the code runs")

    @property
    def atom(self) -> Atom:
        """A uniform expression as an operand."""
        return self.registers[0]

    def like(self, value: ExprLike) -> "Expr":
        return value if isinstance(value, Expr) else self.builder.constant(value, self.dtype)

    def _binary(self, symbol: str, operand: ExprLike) -> "Expr":
        other, entry = self.like(operand), _BINARY[symbol]
        fold = operator.truediv if symbol == "/" and self.dtype.kind == "f" else entry[3]
        if self.const is not None and other.const is not None and fold is not None:
            with np.errstate(all="ignore"):
                return self.like(_flushed(fold(_flushed(self.const), _flushed(other.const))))
        if self.const is not None and symbol in "+*&|^":
            return other._binary(symbol, self)
        if other.const is not None and (simpler := self._with_constant(symbol, other)) is not None:
            return simpler
        template = f"{entry[_COLUMN[self.dtype.kind]]} {{T}} {{0}}, {{1}}"
        return self.builder.pure(self.dtype, template, self, other)

    def _with_constant(self, symbol: str, other: "Expr") -> "Expr | None":
        if self.dtype.kind == "b":
            if symbol == "^":
                return None if other.const else self
            return self if bool(other.const) == (symbol == "&") else other
        if other.const == 1 and symbol in "*/":
            return self
        if other.const == 0 and self.dtype.kind != "f" and symbol not in "/%":
            return other if symbol in "*&" else self
        return None

    def __add__(self, other: ExprLike) -> "Expr":
        return self._binary("+", other)

    def __sub__(self, other: ExprLike) -> "Expr":
        return self._binary("-", other)

    def __rsub__(self, other: float) -> "Expr":
        return self.like(other) - self

    def __mul__(self, other: ExprLike) -> "Expr":
        return self._binary("*", other)

    def __truediv__(self, other: ExprLike) -> "Expr":
        return self._binary("/", other)

    def __rtruediv__(self, other: float) -> "Expr":
        return self.like(other) / self

    def __mod__(self, other: ExprLike) -> "Expr":
        return self._binary("%", other)

    def __and__(self, other: ExprLike) -> "Expr":
        return self._binary("&", other)

    def __or__(self, other: ExprLike) -> "Expr":
        return self._binary("|", other)

    def __xor__(self, other: ExprLike) -> "Expr":
        return self._binary("^", other)

    def __lshift__(self, other: ExprLike) -> "Expr":
        return self._binary("<<", other)

    def __rshift__(self, other: ExprLike) -> "Expr":
        return self._binary(">>", other)

    def __invert__(self) -> "Expr":
        return self ^ self.builder.constant(~self.dtype.type(0), self.dtype)

    def __neg__(self) -> "Expr":
        if self.dtype.kind != "f":
            return 0 - self
        if self.const is not None:
            return self.like(-self.const)
        return self.builder.pure(self.dtype, "fneg {T} {0}", self)

    def __abs__(self) -> "Expr":
        return self.call("fabs") if self.dtype.kind == "f" else (self < 0).select(-self, self)

    def compare(self, direction: str, operand: ExprLike) -> "Expr":
        other, entry = self.like(operand), _COMPARISONS[direction]
        if self.const is not None and other.const is not None:
            return self.builder.constant(entry[3](self.const, other.const), BOOL)
        kind = self.dtype.kind
        test = f"{'f' if kind == 'f' else 'i'}cmp {entry[_COLUMN[kind]]} {{A}} {{0}}, {{1}}"
        if (self.varying or other.varying) and not self.builder.has_mask_registers:
            test = f"{{r}}.c = {test}\nsext {{F}} {{r}}.c to {{T}}"
        return self.builder.pure(BOOL, test, self, other)

    def __lt__(self, other: ExprLike) -> "Expr":
        return self.compare("LT", other)

    def __le__(self, other: ExprLike) -> "Expr":
        return self.compare("LE", other)

    def __gt__(self, other: ExprLike) -> "Expr":
        return self.compare("GT", other)

    def __ge__(self, other: ExprLike) -> "Expr":
        return self.compare("GE", other)

    def eq(self, other: ExprLike) -> "Expr":
        return self.compare("EQ", other)

    def ne(self, other: ExprLike) -> "Expr":
        return self.compare("NE", other)

    def select(self, yes: ExprLike, no: ExprLike) -> "Expr":
        """Choose by this flag. One of the two must be a scalar, which gives the dtype."""
        typed = yes if isinstance(yes, Expr) else no
        assert isinstance(typed, Expr)
        yes, no = typed.like(yes), typed.like(no)
        if self.const is not None or yes is no:
            return yes if self.const else no
        if yes.dtype.kind == "b":
            return self & yes | ~self & no
        template = "select {F} {0}, {T} {1}, {T} {2}"
        if (self.varying or yes.varying or no.varying) and not self.builder.has_mask_registers:
            template = "{r}.c = icmp slt {A} {0}, zeroinitializer\n" + template.replace(
                "{0}", "{r}.c"
            )
        return self.builder.pure(yes.dtype, template, self, yes, no)

    def call(self, intrinsic: str, *operands: ExprLike, more: str = "") -> "Expr":
        """Apply one of LLVM's intrinsics whose operands and result have this dtype."""
        arguments = ", ".join(f"{{T}} {{{i}}}" for i in range(len(operands) + 1))
        template = f"call {{T}} @llvm.{intrinsic}({arguments}{more})"
        return self.builder.pure(self.dtype, template, self, *map(self.like, operands))

    def mul_add(self, factor: ExprLike, term: ExprLike) -> "Expr":
        """`self * factor + term`, rounded once where the processor can do that."""
        factor = self.like(factor)
        exact = any(x.const is not None and x.const in (0, 1) for x in (self, factor))
        if self.dtype.kind == "f" and self.builder.has_fma and not exact:
            return self.call("fma", factor, term)
        return self * factor + term

    def min(self, other: ExprLike) -> "Expr":
        """The smaller one, or `self` if either is NaN."""
        other = self.like(other)
        return (other < self).select(other, self)

    def max(self, other: ExprLike) -> "Expr":
        other = self.like(other)
        return (other > self).select(other, self)

    def to(self, dtype: DType) -> "Expr":
        """Convert the value. A float must be within the range of the integer that it becomes."""
        old, new = self.dtype, dtype
        if old == new:
            return self
        if new.kind == "b":
            return self.ne(0)
        if old.kind == "b":
            return self.select(self.builder.constant(1, new), 0)
        if self.const is not None:
            with np.errstate(all="ignore"):
                return self.builder.constant(self.const.astype(new), new)
        grows = new.itemsize > old.itemsize
        if old.kind == "f":
            resize = "fpext" if grows else "fptrunc"
            instruction = {"f": resize, "i": "fptosi", "u": "fptoui"}[new.kind]
        elif new.kind == "f":
            instruction = "sitofp" if old.kind == "i" else "uitofp"
        elif old.itemsize == new.itemsize:
            return self.view(new)
        else:
            instruction = ("sext" if old.kind == "i" else "zext") if grows else "trunc"
        return self.builder.pure(new, instruction + " {A} {0} to {T}", self)

    def view(self, dtype: DType | str) -> "Expr":
        """The same bits as another dtype, or as another kind: "f", "i" or "u"."""
        new = np.dtype(f"{dtype}{self.dtype.itemsize}") if isinstance(dtype, str) else dtype
        if self.const is not None:
            return self.builder.constant(self.const.view(new), new)
        return self if new == self.dtype else self.builder.pure(new, "bitcast {A} {0} to {T}", self)
