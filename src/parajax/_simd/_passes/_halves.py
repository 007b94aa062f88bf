"""Keeping `float16` and `bfloat16` as their bits, and computing with them in `float32`."""

from collections.abc import Sequence

import numpy as np

from .._graph import F32, HALVES, U16, Data, DType, Op, Region, Type, Value, simple_reducer
from .._operations import ELEMENTWISE, MOVES
from ._terms import Rewriter, Term, add

_EXACT = ("select", "barrier", "reinterpret")  # elementwise, but only on bits
_OTHER_ARITHMETIC = ("dot_general", "convolution", "iota")


def widen_halves(graph: Region) -> Region:
    """Each operation rounds its result once, and so does a whole sum or matrix product."""
    values = (*graph.params, *(x for op in graph.walk() for x in op.outputs))
    if not any(x.dtype in HALVES for x in values):
        return graph
    return Rewriter(_Widener().rule, lambda dtype: U16 if dtype in HALVES else dtype).run(graph)


def _narrow(x: Term, dtype: DType) -> Term:
    return x("narrow", dtype=U16, format=dtype) if dtype in HALVES else x


def _widen(x: Term, dtype: DType) -> Term:
    return x("widen", dtype=F32, format=dtype) if dtype in HALVES else x


def _wide(dtype: DType) -> DType:
    return F32 if dtype in HALVES else dtype


def _is_constant(value: Value) -> bool:
    while value.op is not None and value.op.name in (*MOVES, "convert"):
        value = value.op.inputs[0]
    return value.made_by("constant") is not None


class _Widener:
    def __init__(self) -> None:
        self._unrounded: dict[Value, Term] = {}

    def rule(self, rewriter: Rewriter, op: Op, inputs: list[Term]) -> Sequence[Term] | None:
        if not any(x.dtype in HALVES for x in (*op.inputs, *op.outputs)):
            return None
        writer = rewriter.writer
        if op.name == "constant":
            data: Data = op["value"]
            return [Term(writer, writer.constant(data.view(U16)))]
        reducer = simple_reducer(op.regions[0]) if op.name in ("reduce", "reduce_window") else None
        computes = op.name in ELEMENTWISE or op.name in _OTHER_ARITHMETIC or reducer
        if op.name in _EXACT or not computes:
            return None
        (shape, dtype), (output,) = op.types[0], op.outputs
        # XLA does not round a bfloat16 that is converted to float32 as soon as it is computed.
        if op.name == "convert" and dtype == F32 and op.inputs[0] in self._unrounded:
            return [self._unrounded[op.inputs[0]]]
        wide = [_widen(x, old.dtype) for x, old in zip(inputs, op.inputs, strict=True)]
        if dtype == np.float16 and op.name == "divide" and _is_constant(op.inputs[1]):
            result = wide[0] * _widen(_narrow(wide[1].like(1) / wide[1], dtype), dtype)
        elif dtype == np.float16 and op.name == "reduce_precision":
            result = _reduce_precision(op, wide[0])
        elif reducer:
            with writer.region([Type((), F32)] * 2) as region:
                region.results = [writer.apply(reducer, *region.params)]
            (result,) = add(op.name, wide, [Type(shape, F32)], [region], **op.attributes)
        else:
            values, types = [x.value for x in wide], [Type(shape, _wide(dtype))]
            result = Term(
                writer, writer.add(op.name, values, types, op.attributes, (), op.shapes)[0]
            )
        if dtype in HALVES and dtype != np.float16 and op.name != "convert":
            self._unrounded[output] = result
        return [_narrow(result, dtype)]


def _reduce_precision(op: Op, x: Term) -> Term:
    """A subnormal float16 is a normal float32, which would keep other bits."""
    info = np.finfo(np.float16)
    if op["exponent_bits"] < info.nexp:
        return x("reduce_precision", **op.attributes)
    tiny = float(info.tiny)
    lift = x("abs").compare("LT", tiny)("select", x.like(tiny), x.like(0))
    rounded = (x("abs") + lift)("reduce_precision", **{**op.attributes, "exponent_bits": 8})
    return (rounded - lift) * x("sign")
