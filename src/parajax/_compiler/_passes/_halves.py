"""Keeping `float16` and `bfloat16` as their bits, and computing with them in `float32`."""

from collections.abc import Sequence

import numpy as np

from .._ir._graph import F32, HALVES, U16, Data, DType, Op, Region, Type, Value
from .._ir._operations import ELEMENTWISE, FOLDS, MOVES
from .._ir._terms import Rewriter, Term, add

_EXACT = ("select", "barrier", "reinterpret")  # elementwise, but only on bits
_OTHER_ARITHMETIC = ("dot_general", "convolution", "iota")


def widen_halves(graph: Region) -> Region:
    """Each operation rounds its result once, and so does a whole fold or matrix product."""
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


def _is_arithmetic(region: Region) -> bool:
    """Whether a reducer means the same in any precision."""
    return all(
        op.name in (*ELEMENTWISE, "constant") and op.name not in ("reinterpret", "next_after")
        for op in region.ops
    )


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
        if op.name in FOLDS and _is_arithmetic(op.regions[0]):
            return self._fold(rewriter, op, inputs)
        if op.name in _EXACT or not (op.name in ELEMENTWISE or op.name in _OTHER_ARITHMETIC):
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
        else:
            values, types = [x.value for x in wide], [Type(shape, _wide(dtype))]
            result = Term(
                writer, writer.add(op.name, values, types, op.attributes, (), op.shapes)[0]
            )
        return [_narrow(result, dtype) if op.name == "convert" else self._rounded(result, output)]

    def _rounded(self, result: Term, output: Value) -> Term:
        if output.dtype in HALVES and output.dtype != np.float16:
            self._unrounded[output] = result
        return _narrow(result, output.dtype)

    def _fold(self, rewriter: Rewriter, op: Op, inputs: list[Term]) -> list[Term]:
        writer, (old,) = rewriter.writer, op.regions
        wide = [_widen(x, like.dtype) for x, like in zip(inputs, op.inputs, strict=True)]
        new = {x: _widen(Term(writer, rewriter.new(x)), x.dtype).value for x in op.captures}
        with writer.region([Type((), _wide(x.dtype)) for x in old.params]) as region:
            new.update(zip(old.params, region.params, strict=True))
            for step in old.ops:
                (output,), dtype = step.outputs, _wide(step.outputs[0].dtype)
                if step.name == "constant":
                    new[output] = writer.constant(step["value"], dtype)
                else:
                    operands = [new[x] for x in step.inputs]
                    new[output] = writer.apply(step.name, *operands, dtype=dtype, **step.attributes)
            region.results = [new[x] for x in old.results]
        types = [Type(shape, _wide(dtype)) for shape, dtype in op.types]
        results = add(op.name, wide, types, [region], **op.attributes)
        return list(map(self._rounded, results, op.outputs))


def _reduce_precision(op: Op, x: Term) -> Term:
    """A subnormal float16 is a normal float32, which would keep other bits."""
    info = np.finfo(np.float16)
    if op["exponent_bits"] < info.nexp:
        return x("reduce_precision", **op.attributes)
    tiny = float(info.tiny)
    lift = x("abs").compare("LT", tiny)("select", x.like(tiny), x.like(0))
    rounded = (x("abs") + lift)("reduce_precision", **{**op.attributes, "exponent_bits": 8})
    return (rounded - lift) * x("sign")
