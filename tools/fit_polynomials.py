"""Fit the SIMD engine's polynomials, and write src/parajax/_compiler/_math/_coefficients.py.

Each is a least-squares fit at Chebyshev points, in 60 digits, which is close to the best possible.
The degree is the lowest whose error is well below the dtype's rounding. It needs mpmath.
"""

from pathlib import Path

import mpmath as mp
import numpy as np

mp.mp.dps = 60
TARGET = Path(__file__).parent.parent / "src/parajax/_compiler/_math/_coefficients.py"
HALF_LOG_2, QUARTER_TURN = mp.log(2) / 2 * 1.01, (mp.pi / 4 * 1.02) ** 2
LOG_RANGE = (3 - 2 * mp.sqrt(2)) ** 2 * 1.01


def odd(func):
    """What is left of `func(x) = x + x**3 * P(x**2)`."""
    return lambda z: (func(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def stirling(z):
    x = 1 / mp.sqrt(z)
    return (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2) * x


def digamma_tail(z):
    x = 1 / mp.sqrt(z)
    return (mp.log(x) - 1 / (2 * x) - mp.digamma(x)) / z


# By name: what it stands for, the function, its range, and how much of its error reaches a result.
FITS = {
    "EXP": (
        "(exp(r) - 1 - r) / r**2",
        lambda r: (mp.expm1(r) - r) / r**2,
        -HALF_LOG_2,
        HALF_LOG_2,
        0.35,
    ),
    "LOG": ("(atanh(s) - s) / s**3, in s**2", odd(mp.atanh), 0, LOG_RANGE, 0.03),
    "LOG_FINE": (
        "(atanh(s) - s - s**3 / 3) / s**5, in s**2",
        lambda z: (odd(mp.atanh)(z) - mp.mpf(1) / 3) / z,
        0,
        LOG_RANGE,
        1,
    ),
    "SIN": ("(sin(r) - r) / r**3, in r**2", odd(mp.sin), 0, QUARTER_TURN, 0.7),
    "COS": (
        "(cos(r) - 1) / r**2, in r**2",
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        0,
        QUARTER_TURN,
        0.9,
    ),
    "ATAN": ("(atan(t) - t) / t**3, in t**2", odd(mp.atan), 0, 1, 1.3),
    "ERF": ("erf(x) / x - 1, in x**2", lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, 0, 1, 1.2),
    "ERFC": (
        "erfc(x) * exp(x**2), in 1 / x - 0.6",
        lambda t: mp.erfc(1 / (t + 0.6)) * mp.exp(1 / (t + 0.6) ** 2),
        1 / 6 - 0.6,
        0.4,
        0.45,
    ),
    "LGAMMA": ("lgamma(2 + z) / z", lambda z: mp.loggamma(2 + z) / z, -0.5, 0.5, 4),
    "STIRLING": ("x times what Stirling's formula lacks, in 1 / x**2", stirling, 0, 1 / 56, 0.02),
    "DIGAMMA": (
        "(log(x) - 1 / (2 x) - digamma(x)) x**2, in 1 / x**2",
        digamma_tail,
        0,
        1 / 64,
        0.02,
    ),
}


def fit(func, low, high, error):
    count = 120
    points = [
        (low + high) / 2 + (high - low) / 2 * mp.cospi(mp.mpf(i + 0.5) / count)
        for i in range(count)
    ]
    values = mp.matrix([func(x) for x in points])
    for terms in range(2, 40):
        powers = mp.matrix([[x**n for n in range(terms)] for x in points])
        coefficients = mp.lu_solve(powers, values)
        if mp.norm(powers * coefficients - values, mp.inf) < error:
            return list(coefficients)
    raise ValueError("no polynomial fits")


def main():
    lines = [
        '"""Polynomials, lowest power first, by the bytes of the dtype.',
        "",
        "tools/fit_polynomials.py writes this file.",
        '"""',
    ]
    for name, (meaning, func, low, high, weight) in FITS.items():
        lines += ["", f"# {meaning}", f"{name}: dict[int, tuple[float, ...]] = {{"]
        for dtype in map(np.dtype, ("float32", "float64")):
            fitted = fit(func, low, high, float(np.finfo(dtype).eps) / 4 / weight)
            numbers = [f"        {dtype.type(float(x))!s}," for x in fitted]
            lines += [f"    {dtype.itemsize}: (", *numbers, "    ),"]
        lines.append("}")
    TARGET.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
