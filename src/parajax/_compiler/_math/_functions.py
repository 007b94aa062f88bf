"""Math functions as vector code, within 4 ulp. Subnormal numbers count as zero, as in XLA."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from .._ir._graph import F32, F64
from .._llvm._builder import Builder, Variable
from .._llvm._values import Expr, ExprLike
from . import _coefficients as fitted

# log(2) and pi / 2 in pieces. Where there is no fused multiplication, all but the last must be so
# short that their product with a whole number of turns is exact.
_LOG_2 = {4: (0.693359375, -2.1219444005469057e-4), 8: (0.6931471803691238, 1.9082149292705877e-10)}
_HALF_PI = {
    4: (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15),
    8: (1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32),
}
_LARGEST_ANGLE = 1e5  # beyond it, the pieces above are too coarse, and the C library takes over


def _bits(x: Expr) -> int:
    """The bits of the mantissa."""
    return int(np.finfo(x.dtype).nmant)


def _bias(x: Expr) -> int:
    return int(np.finfo(x.dtype).maxexp) - 1


def is_nan(x: Expr) -> Expr:
    return x.ne(x)


def is_finite(x: Expr) -> Expr:
    return abs(x) < math.inf


def is_negative(x: Expr) -> Expr:
    """Whether the sign bit is set."""
    return x.view("i") < 0


def copysign(size: Expr, sign: ExprLike) -> Expr:
    return size.call("copysign", sign)


def _polynomial(x: Expr, table: Mapping[int, Sequence[float]]) -> Expr:
    terms = list(map(x.like, table[x.dtype.itemsize]))
    assert isinstance(x.builder, Builder)
    if x.builder.one_row and len(terms) > 3:
        # One row has little else to do while it waits, so Estrin's pairs halve the chain of steps.
        first, *rest = terms
        pairs = [b.mul_add(x, a) for a, b in zip(rest[::2], rest[1::2], strict=False)]
        return _horner(x * x, [*pairs, *rest[2 * len(pairs) :]]).mul_add(x, first)
    return _horner(x, terms)


def _horner(x: Expr, terms: Sequence[Expr]) -> Expr:
    *rest, total = terms
    for term in reversed(rest):
        total = total.mul_add(x, term)
    return total


def _nearest(x: Expr, factor: float, offset: int = 0) -> tuple[Expr, Expr]:
    """The whole number next to `x * factor`, and an integer whose low bits are it plus `offset`."""
    magic = x.like(1.5 * 2 ** _bits(x) + offset)
    shifted = x.mul_add(factor, magic)
    return shifted - magic, shifted.view("u")


def _scale(excess: Expr, exponent: Expr) -> Expr:
    """`(1 + excess) * 2**n`, where the low bits of `exponent` are `n` plus twice the bias.

    It takes two steps, so that it overflows and underflows where it should.
    """
    half = exponent >> 1 << _bits(excess)
    first, second = half.view("f"), ((exponent << _bits(excess)) - half).view("f")
    return excess.mul_add(first, first) * second


def _rarely(flag: Expr, function: str, operands: Sequence[Expr], usual: Expr) -> Expr:
    """`usual`, or in the lanes of `flag` what the C library gives."""
    builder = usual.builder
    assert isinstance(builder, Builder)
    if flag.const is not None and not flag.const:
        return usual
    result = Variable.of(builder, usual, flag.varying)
    with builder.when(builder.any(flag & builder.active if flag.varying else flag), rarely=True):
        result.set(builder.library_call(function, operands), flag)
    return result.get()


def _bounded(x: Expr, unit: float = math.log(2)) -> Expr:
    """Cut an exponent off well after its power has become zero or infinite."""
    limit = 1.5 * _bias(x) * unit
    return x.max(-limit).min(limit)


def _exp_parts(x: Expr, offset: int, low: Expr | None = None) -> tuple[Expr, Expr]:
    """`p` and `n + offset` such that `exp(x + low) = (1 + p) * 2**n`, for a bounded `x`."""
    turns, exponent = _nearest(x, 1 / math.log(2), offset)
    for piece in _LOG_2[x.dtype.itemsize]:
        x = turns.mul_add(-piece, x)
    x = x if low is None else x + low
    return (x * x).mul_add(_polynomial(x, fitted.EXP), x), exponent


def exp(x: Expr, low: Expr | None = None) -> Expr:
    return _scale(*_exp_parts(_bounded(x), 2 * _bias(x), low))


def exp2(x: Expr) -> Expr:
    turns, exponent = _nearest(x := _bounded(x, 1), 1, 2 * _bias(x))
    rest = (x - turns) * math.log(2)
    return _scale((rest * rest).mul_add(_polynomial(rest, fitted.EXP), rest), exponent)


def _small_expm1(excess: Expr, biased: Expr) -> Expr:
    """`exp(x) - 1`, from the parts of an `x` within 50 of zero."""
    scale = (biased << _bits(excess)).view("f")
    return excess.mul_add(scale, scale - 1)


def expm1(x: Expr) -> Expr:
    excess, exponent = _exp_parts(_bounded(x.max(-50)), 2 * _bias(x))
    small = _small_expm1(excess, exponent - _bias(x))
    return copysign((x > 50).select(_scale(excess, exponent), small), x)


def tanh(x: Expr) -> Expr:
    grown = _small_expm1(*_exp_parts(abs(x).min(20) * 2, _bias(x)))
    return copysign(grown / (grown + 2), x)


def logistic(x: Expr) -> Expr:
    return 1 / (exp(-x) + 1)


def _log_parts(x: Expr) -> tuple[Expr, Expr]:
    """`f` and `n` such that `x = (1 + f) * 2**n`, with `1 + f` within a factor sqrt(2) of 1."""
    bits = x.view("i")
    exponent = (bits - x.like(math.sqrt(0.5)).view("i")) >> _bits(x)
    return (bits - (exponent << _bits(x))).view("f") - 1, _small_to_float(exponent, x)


def _small_to_float(n: Expr, like: Expr) -> Expr:
    magic = like.like(1.5 * 2 ** _bits(like))  # before AVX-512, 64-bit integers do not convert
    return n.to(like.dtype) if like.dtype == F32 else (n + magic.view("i")).view("f") - magic


def _log_near_one(f: Expr) -> Expr:
    s = f / (f + 2)
    z = s * s
    return s.mul_add((z + z).mul_add(_polynomial(z, fitted.LOG), -f), f)


def _at_log_edges(x: Expr, usual: Expr) -> Expr:
    tiny = float(np.finfo(x.dtype).tiny)
    edge = (abs(x) < tiny).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x >= tiny) & (x < math.inf)).select(usual, edge)


def log(x: Expr, correction: Expr | None = None) -> Expr:
    f, exponent = _log_parts(x)
    high, low = _LOG_2[x.dtype.itemsize]
    rest = _log_near_one(f) if correction is None else _log_near_one(f) + correction
    return _at_log_edges(x, exponent.mul_add(high, exponent.mul_add(low, rest)))


def log2(x: Expr) -> Expr:
    f, exponent = _log_parts(x)
    return _at_log_edges(x, _log_near_one(f).mul_add(1 / math.log(2), exponent))


def log1p(x: Expr) -> Expr:
    grown = x + 1
    return grown.eq(1).select(x, log(grown, (x - (grown - 1)) / grown))


def _quadrant(x: Expr) -> tuple[Expr, Expr, Expr]:
    """The sine and cosine of `x` less its quarter turns, and the number of those."""
    turns, count = _nearest(x, 2 / math.pi)
    wide = x if x.builder.has_fma else x.to(F64)
    for piece in _HALF_PI[wide.dtype.itemsize]:
        wide = turns.to(wide.dtype).mul_add(-piece, wide)
    r = wide.to(x.dtype)
    z = r * r
    sine = x.eq(0).select(x, (z * r).mul_add(_polynomial(z, fitted.SIN), r))
    return sine, z.mul_add(_polynomial(z, fitted.COS), 1), count


def _wave(x: Expr, function: str, lead: int) -> Expr:
    sine, cosine, count = _quadrant(x)
    odd = (count & 1).ne(0)
    value = odd.select(sine, cosine) if lead else odd.select(cosine, sine)
    sign = ((count + lead) & 2) << 8 * x.dtype.itemsize - 2
    return _rarely(abs(x) > _LARGEST_ANGLE, function, [x], (value.view("u") ^ sign).view("f"))


def sin(x: Expr) -> Expr:
    return _wave(x, "sin", 0)


def cos(x: Expr) -> Expr:
    return _wave(x, "cos", 1)


def tan(x: Expr) -> Expr:
    sine, cosine, count = _quadrant(x)
    odd = (count & 1).ne(0)
    usual = odd.select(-cosine, sine) / odd.select(sine, cosine)
    return _rarely(abs(x) > _LARGEST_ANGLE, "tan", [x], usual)


def atan2(y: Expr, x: Expr) -> Expr:
    up, across = abs(y), abs(x)
    steep = up > across
    t = steep.select(across, up) / steep.select(up, across)
    t = up.eq(across).select(up.ne(0).to(x.dtype), t)  # 0 / 0 and inf / inf
    z = t * t
    angle = (z * t).mul_add(_polynomial(z, fitted.ATAN), t)
    angle = steep.select(math.pi / 2 - angle, angle)
    return copysign(is_negative(x).select(math.pi - angle, angle), y)


def atan(x: Expr) -> Expr:
    return atan2(x, x.like(1))


def _exact_product(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """A product of doubles, and its rounding error."""
    product = a * b
    if a.builder.has_fma:
        return product, a.call("fma", b, -product)
    a1, b1 = (((x.view("i") + (1 << 26)) & -(1 << 27)).view("f") for x in (a, b))
    a2, b2 = a - a1, b - b1
    return product, a1 * b1 - product + a1 * b2 + a2 * b1 + a2 * b2


def _exact_sum(large: Expr, small: Expr) -> tuple[Expr, Expr]:
    total = large + small
    return total, small - (total - large)


def _fine_log(x: Expr) -> tuple[Expr, Expr]:
    """The logarithm of a double, as the sum of two."""
    f, exponent = _log_parts(x)
    divisor, divisor_low = _exact_sum(x.like(2), f)
    s = f / divisor
    back, back_low = _exact_product(s, divisor)
    s_low = (f - back - back_low - s * divisor_low) / divisor
    z, z_low = _exact_product(s, s)
    cube, cube_low = _exact_product(z, s)
    third, third_low = _exact_product(cube, x.like(1 / 3))
    third_low += cube * 1.850371707708594e-17 + (cube_low + z_low * s) * (1 / 3)  # 1/3's own error
    half, low = _exact_sum(s, third)
    low += third_low + s_low * (z + 1) + cube * z * _polynomial(z, fitted.LOG_FINE)
    total, rest = _exact_sum(exponent * _LOG_2[8][0], half * 2)
    return _exact_sum(total, rest + (low * 2 + exponent * _LOG_2[8][1]))


def _positive_power(x: Expr, y: Expr) -> Expr:
    if x.dtype == F32:  # a double has the digits that the exponent needs
        f, exponent = _log_parts(x)
        wide = f.to(F64)
        s = wide / (wide + 2)
        series = _polynomial(s * s, {8: fitted.LOG[8]}).mul_add(s * s * s, s)
        logarithm = exponent.to(F64).mul_add(math.log(2), series + series)
        regular = (x > 0) & is_finite(x)
        product = regular.select(logarithm, _at_log_edges(x, x).to(F64)) * y.to(F64)
        high = product.to(F32)
        low = (product - high.to(F64)).to(F32)
    else:
        logarithm, rest = _fine_log(x)
        high, low = _exact_product(_at_log_edges(x, logarithm), y)
        low = rest.mul_add(y, low)
    return exp(high, (abs(high) < 1000).select(low, 0))


def power(x: Expr, y: Expr) -> Expr:
    result = _positive_power(abs(x), y)
    whole = y.call("trunc").eq(y)
    odd = whole & (y * 0.5).call("trunc").ne(y * 0.5)
    result = odd.select(copysign(result, x), result)
    result = ((x < 0) & is_finite(x) & ~whole).select(math.nan, result)
    return (y.eq(0) | x.eq(1) | (x.eq(-1) & abs(y).eq(math.inf))).select(1, result)


def fixed_power(x: Expr, exponent: float) -> Expr:
    """`x` to the power of a small multiple of a half."""
    count, half = divmod(abs(exponent), 1)
    # With this factor, the power does not underflow where its inverse is finite.
    lift = 4 if exponent < -1 else 1
    root = abs(x.eq(-math.inf).select(math.inf, x).call("sqrt")) if half else x.like(1)
    base, result = abs(x) if half else x, root * lift
    for _ in range(int(count)):
        result *= base
    return lift / result if exponent < 0 else result


def cbrt(x: Expr) -> Expr:
    size = abs(x)
    guess = exp(log(size) * (1 / 3))
    better = guess + (size / (guess * guess) - guess) * (1 / 3)
    return (x.ne(0) & is_finite(x)).select(copysign(better, x), x)


def erf(x: Expr) -> Expr:
    size = abs(x).min(6)
    # As `size + size * p`, the product of a tiny `size` is flushed to zero where it is not fused.
    near = size * (_polynomial(size * size, fitted.ERF) + 1)
    far = 1 - exp(-(size * size)) * _polynomial(1 / size - 0.6, fitted.ERFC)
    return copysign((size < 1).select(near, far), x)


def lgamma(x: Expr) -> Expr:
    """The logarithm of the gamma function.

    Below 7.5, the recurrence leads to a polynomial around 2. Above, Stirling's formula holds.
    """
    steps = (x.min(8) - 1.5).call("floor")
    z = x - (steps + 2)
    product = (x < 0.5).select(x * (x + 1), (x < 1.5).select(x, 1))
    for step in range(5):
        product = (steps > step).select(product * (z + (2 + step)), product)
    large = x >= 7.5
    logarithm = log(large.select(x, product))
    near = z.mul_add(_polynomial(z, fitted.LGAMMA), (x < 1.5).select(-logarithm, logarithm))
    inverse = 1 / x
    tail = inverse.mul_add(
        _polynomial(inverse * inverse, fitted.STIRLING), math.log(math.tau) / 2 - 0.5
    )
    usual = large.select((x - 0.5).mul_add(logarithm - 1, tail), near)
    # Samplers pass whole numbers below 1 on paths that they then reject.
    pole = (x <= 0) & x.call("floor").eq(x)
    return _rarely((x < 0) & ~pole, "lgamma", [x], pole.select(math.inf, usual))


def digamma(x: Expr) -> Expr:
    wide = x.to(F64)
    y = (wide < 0).select(1 - wide, wide)
    total = wide.like(0)
    for _ in range(8):
        small = y < 8
        total, y = small.select(total - 1 / y, total), small.select(y + 1, y)
    z = 1 / (y * y)
    result = total + log(y) - 0.5 / y - z * _polynomial(z, fitted.DIGAMMA)
    fraction = wide - wide.call("roundeven")
    result = (wide < 0).select(result - math.pi / tan(fraction * math.pi), result)
    return ((wide <= 0) & ~fraction.ne(0)).select(math.nan, result).to(x.dtype)


def remainder(x: Expr, y: Expr) -> Expr:
    """As C's `fmod`, which is exact."""
    top, bottom = abs(x), abs(y)
    quotient = (top / bottom).call("trunc")
    rest = (-quotient).mul_add(bottom, top)
    usual = copysign((rest < 0).select(rest + bottom, rest), x)
    exact = (quotient < (2 ** _bits(x) if x.builder.has_fma else 2)) & is_finite(y)
    return _rarely(~exact, "fmod", [x, y], usual)


def next_after(x: Expr, towards: Expr) -> Expr:
    bits = x.view("i")
    stepped = (x < towards).eq(x > 0).select(bits + 1, bits - 1).view("f")
    smallest = copysign(bits.like(1).view("f"), towards)
    result = x.eq(towards).select(towards, x.eq(0).select(smallest, stepped))
    return (is_nan(x) | is_nan(towards)).select(math.nan, result)
