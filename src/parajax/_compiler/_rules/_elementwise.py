"""Elementwise operations, with XLA's results where the processor's are undefined."""

import math
import operator
from collections.abc import Callable

import numpy as np

from .._codegen import _index
from .._codegen._emitter import Emitter
from .._codegen._index import Position
from .._codegen._tensors import Tensor
from .._cost._instructions import per_element
from .._ir._graph import F64, DType, Op
from .._llvm._values import Expr
from .._math import _functions
from . import _halves


def add(x: Expr, y: Expr) -> Expr:
    return x | y if x.dtype.kind == "b" else x + y


def multiply(x: Expr, y: Expr) -> Expr:
    return x & y if x.dtype.kind == "b" else x * y


def _multiply_add(op: Op, x: Expr, y: Expr, term: Expr) -> Expr:
    x, y = (y, x) if y.const is not None or not y.varying else (x, y)  # negate where it is free
    x, term = -x if op["negated"] == "product" else x, -term if op["negated"] == "term" else term
    return x.mul_add(y, term)


def _quotient(x: Expr, y: Expr) -> Expr:
    """The quotient of integers, for a divisor that is not zero. The lowest over -1 is itself."""
    if x.const is not None and y.const is not None:
        size = abs(int(x.const)) // abs(int(y.const))
        return x.like(size if (x.const < 0) == (y.const < 0) else -size)
    if x.dtype.kind == "i":
        y = (y.eq(-1) & x.eq(np.iinfo(x.dtype).min)).select(1, y)
    if y.const is None and (x.varying or y.varying) and x.dtype.itemsize <= 4:
        return (x.to(F64) / y.to(F64)).to(x.dtype)  # exact, and processors have it as vector code
    return x / y


def _divide(x: Expr, y: Expr) -> Expr:
    if x.dtype.kind != "f":
        return y.eq(0).select(~x.like(0), _quotient(x, y.eq(0).select(1, y)))
    return x / y


def _remainder(x: Expr, y: Expr) -> Expr:
    if x.dtype.kind == "f":
        return _functions.remainder(x, y)
    return x - _quotient(x, y.eq(0).select(1, y)) * y


def _extreme(name: str) -> Callable[[Expr, Expr], Expr]:
    def rule(x: Expr, y: Expr) -> Expr:
        if x.dtype.kind == "f" and any(v.varying or v.const is not None for v in (x, y)):
            return x.call(name, y)  # which keeps NaN
        if x.dtype.kind == "f":  # for two scalars, LLVM would jump by the sign of one
            pick = Expr.max if name == "maximum" else Expr.min
            one, other = pick(x, y).view("i"), pick(y, x).view("i")  # which differ for 0 and -0
            joined = (one & other if name == "maximum" else one | other).view("f")
            return (x.ne(x) | y.ne(y)).select(x + y, joined)
        if x.dtype.kind == "b":
            return x | y if name == "maximum" else x & y
        return x.max(y) if name == "maximum" else x.min(y)

    return rule


_maximum, _minimum = _extreme("maximum"), _extreme("minimum")


def _power(x: Expr, y: Expr) -> Expr:
    if x.dtype.kind == "f":
        return _functions.power(x, y)
    result, square = x.like(1), x
    for bit in range(6):  # XLA looks at no more of the exponent
        result = (y >> bit & 1).ne(0).select(result * square, result)
        square *= square
    unit = x.eq(1) | (x.eq(-1) if x.dtype.kind == "i" else x.eq(1))
    return ((y < 0) & ~unit).select(0, result)


def _shift(kind: str, left: bool = False) -> Callable[[Expr, Expr], Expr]:
    def rule(x: Expr, y: Expr) -> Expr:
        last, count, value = 8 * x.dtype.itemsize - 1, y.view("u"), x.view(kind)
        safe = count.min(last).view(kind)
        shifted = value << safe if left else value >> safe
        return (shifted if kind == "i" else (count <= last).select(shifted, 0)).view(x.dtype)

    return rule


def _sign(x: Expr) -> Expr:
    if x.dtype.kind == "f":
        return (abs(x) > 0).select(_functions.copysign(x.like(1), x), x)
    return x.min(1) if x.dtype.kind == "u" else x.min(1).max(-1)


def convert(x: Expr, dtype: DType) -> Expr:
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.to(dtype)
    # Saturate, and make NaN zero.
    limits = np.iinfo(dtype)
    above = x >= float(limits.max + 1)
    inside = (x > float(limits.min)) & ~above
    builder = x.builder
    low = (x < 0).select(builder.constant(limits.min, dtype), 0)
    edge = above.select(builder.constant(limits.max, dtype), low)
    return inside.select(inside.select(x, 0).to(dtype), edge)


def total_order(x: Expr) -> Expr:
    bits = x.view("i")
    return bits ^ ((bits >> 8 * x.dtype.itemsize - 1).view("u") >> 1).view("i")


def _compare(op: Op, x: Expr, y: Expr) -> Expr:
    direction = op["direction"]
    if x.dtype.kind == "b":
        table = {
            "EQ": ~(x ^ y),
            "NE": x ^ y,
            "LT": ~x & y,
            "LE": ~x | y,
            "GT": x & ~y,
            "GE": x | ~y,
        }
        return table[direction]
    if op["total_order"] and x.dtype.kind == "f":
        x, y = total_order(x), total_order(y)
    return x.compare(direction, y)


def _reduce_precision(op: Op, x: Expr) -> Expr:
    info, bits = np.finfo(x.dtype), x.view("u")
    if (dropped := int(info.nmant) - op["mantissa_bits"]) > 0:  # round to nearest, ties to even
        bits = (bits + ((bits >> dropped & 1) + ((1 << dropped - 1) - 1))) >> dropped << dropped
    result = bits.view("f")
    if op["exponent_bits"] < info.nexp:
        bias = 2 ** (op["exponent_bits"] - 1) - 1
        size = (abs(result) >= 2.0 ** (bias + 1)).select(math.inf, abs(result))
        result = _functions.copysign((size < 2.0 ** (1 - bias)).select(0, size), x)
    return _functions.is_nan(x).select(x, result)


def _digamma(op: Op, x: Expr) -> Expr:
    """The digamma function.

    At zero, the routine that newer versions of JAX call is infinite, and XLA's own is NaN.
    """
    is_routine = op.attributes.get("call_target_name") == "cpu_digamma_ffi"
    return x.eq(0).select(-1 / x, _functions.digamma(x)) if is_routine else _functions.digamma(x)


def _intrinsic(name: str, more: str = "") -> Callable[..., Expr]:
    return lambda x, *others: x.call(name, *others, more=more)


# By name: a function of the input scalars.
PLAIN: dict[str, Callable[..., Expr]] = {
    "abs": lambda x: x if x.dtype.kind == "u" else abs(x),
    "add": add,
    "and": operator.and_,
    "atan": _functions.atan,
    "atan2": _functions.atan2,
    "barrier": lambda x: x,
    "cbrt": _functions.cbrt,
    "ceil": _intrinsic("ceil"),
    "clamp": lambda low, x, high: _minimum(_maximum(low, x), high),
    "cosine": _functions.cos,
    "count_leading_zeros": _intrinsic("ctlz", ", i1 false"),
    "divide": _divide,
    "erf": _functions.erf,
    "exp2": _functions.exp2,
    "exponential": _functions.exp,
    "exponential_minus_one": _functions.expm1,
    "floor": _intrinsic("floor"),
    "fma": _intrinsic("fma"),
    "is_finite": _functions.is_finite,
    "lgamma": _functions.lgamma,
    "log": _functions.log,
    "log2": _functions.log2,
    "log_plus_one": _functions.log1p,
    "logistic": _functions.logistic,
    "maximum": _maximum,
    "minimum": _minimum,
    "multiply": multiply,
    "negate": operator.neg,
    "next_after": _functions.next_after,
    "not": operator.invert,
    "or": operator.or_,
    "popcnt": _intrinsic("ctpop"),
    "power": _power,
    "remainder": _remainder,
    "round_nearest_afz": _intrinsic("round"),
    "round_nearest_even": _intrinsic("roundeven"),
    "rsqrt": lambda x: 1 / x.call("sqrt"),
    "select": Expr.select,
    "shift_left": _shift("u", left=True),
    "shift_right_arithmetic": _shift("i"),
    "shift_right_logical": _shift("u"),
    "sign": _sign,
    "sine": _functions.sin,
    "sqrt": _intrinsic("sqrt"),
    "square": lambda x: x * x,
    "subtract": operator.sub,
    "tan": _functions.tan,
    "tanh": _functions.tanh,
    "xor": operator.xor,
}
# These also read the operation.
_WITH_OP: dict[str, Callable[..., Expr]] = {
    "compare": _compare,
    "convert": lambda op, x: convert(x, op.outputs[0].dtype),
    "digamma": _digamma,
    "fixed_power": lambda op, x: _functions.fixed_power(x, op["exponent"]),
    "multiply_add": _multiply_add,
    "narrow": lambda op, x: _halves.narrow(x, op["format"]),
    "reduce_precision": _reduce_precision,
    "reinterpret": lambda op, x: x.view(op.outputs[0].dtype),
    "widen": lambda op, x: _halves.widen(x, op["format"]),
}


def rule(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    function = PLAIN.get(op.name)

    def element(position: Position) -> Expr:
        scalars = [x.at(position if x.shape else ()) for x in inputs]
        return function(*scalars) if function else _WITH_OP[op.name](op, *scalars)

    return [emitter.lazy(op, element, inputs, per_element(op.name))]


def bitcast_convert(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    """Reinterpret bits as a dtype of another width. The narrow side has one more axis."""
    (x,), dtype = inputs, op.outputs[0].dtype
    unsigned = np.dtype(f"u{dtype.itemsize}")

    def split(position: Position) -> Expr:
        whole = x.at(position[:-1]).view("u")
        shift = _index.scalar(emitter.builder, position[-1] * (8 * dtype.itemsize))
        return (whole >> shift.to(whole.dtype)).to(unsigned).view(dtype)

    def join(position: Position) -> Expr:
        pieces = (x.at((*position, i)).view("u").to(unsigned) for i in range(x.shape[-1]))
        shifted = [piece << 8 * x.dtype.itemsize * i for i, piece in enumerate(pieces)]
        return sum(shifted[1:], shifted[0]).view(dtype)

    return [emitter.lazy(op, split if dtype.itemsize < x.dtype.itemsize else join, inputs, 2)]
