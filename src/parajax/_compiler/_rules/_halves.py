"""Between `float32` and the bits of a `float16` or a `bfloat16`."""

import numpy as np

from .._ir._graph import F32, U16, DType
from .._llvm._builder import Builder
from .._llvm._values import Expr
from .._math import _functions

_F16, _U32 = np.dtype(np.float16), np.dtype(np.uint32)
_DROPPED = 13  # bits of the mantissa that float16 lacks
_REBIAS = (127 - 15) << 23
_TINY = 2.0**-14  # the smallest normal float16


def _is_native(x: Expr) -> bool:
    """Whether no library is needed to convert `float16`, which LLVM would call and may lack.

    Without instructions for it, LLVM would call a library that need not be there.
    """
    assert isinstance(x.builder, Builder)
    return x.const is not None or x.builder.processor.is_arm or x.builder.processor.has("f16c")


def widen(x: Expr, format_: DType) -> Expr:
    bits = x.to(_U32)
    if format_ != _F16:
        return (bits << 16).view(F32)
    if _is_native(x):
        return x.view(_F16).to(F32)
    size = bits & 0x7FFF
    moved = (size << _DROPPED) + _REBIAS
    subnormal = (moved + (1 << 23)).view(F32) - _TINY
    usual = (size >= 0x7C00).select(moved + _REBIAS, moved).view(F32)
    return _functions.copysign((size < 0x400).select(subnormal, usual), (bits << 16).view(F32))


def _rounded(bits: Expr, dropped: int) -> Expr:
    """Drop some low bits, rounding to the nearest and ties to even."""
    return bits + ((bits >> dropped & 1) + ((1 << dropped - 1) - 1)) >> dropped


def narrow(x: Expr, format_: DType) -> Expr:
    bits = x.view(_U32)
    if format_ != _F16:
        return _functions.is_nan(x).select(bits >> 16 | 0x40, _rounded(bits, 16)).to(U16)
    if _is_native(x):
        return x.to(_F16).view(U16)
    usual = _rounded(abs(x).view(_U32) - _REBIAS, _DROPPED).min(0x7C00)
    subnormal = (abs(x) + 0.5).view(_U32) & 0x7FF  # whose last place is a subnormal float16's
    size = _functions.is_nan(x).select(0x7E00, (abs(x) < _TINY).select(subnormal, usual))
    return (size | bits >> 16 & 0x8000).to(U16)
