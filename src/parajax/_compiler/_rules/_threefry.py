"""Threefry-2x32, the block cipher behind JAX's random numbers."""

from .._codegen._emitter import Emitter
from .._codegen._index import Position
from .._codegen._tensors import Tensor
from .._cost._instructions import per_element
from .._ir._graph import Op
from .._llvm._outlining import call_pure
from .._llvm._values import Expr

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
# Uses in a program, beyond which they share one copy of the code. A call spills all vectors.
_MOST_INLINE = {"scalars": 4, "vectors": 16}


def _rounds(first: Expr, second: Expr, a: Expr, b: Expr) -> list[Expr]:
    keys = [first, second, first ^ second ^ 0x1BD11BDA]
    a, b = a + first, b + second
    for group in range(1, 6):
        for distance in _ROTATIONS[1 - group % 2]:
            a += b
            b = b.call("fshl", b, distance) ^ a
        a, b = a + keys[group % 3], b + (keys[(group + 1) % 3] + group)
    return [a, b]


def word(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    builder, number = emitter.builder, int(op.name == "threefry_second")

    def element(position: Position) -> Expr:
        operands = [x.at(position if x.shape else ()) for x in inputs[:4]]
        keys = [(_rounds, i, builder.lanes, *operands) for i in range(2)]
        if builder.recall(keys[number]) is None:
            varying = any(x.varying for x in operands)
            is_inline = (
                builder.uses["threefry"] <= _MOST_INLINE["vectors" if varying else "scalars"]
            )
            is_inline |= varying and builder.lanes.interleave > 1  # as calls cannot be interleaved
            words = _rounds(*operands) if is_inline else call_pure(builder, _rounds, operands, 2)
            builder.known.update(zip(keys, words, strict=True))
        return builder.known[keys[number]]

    return [emitter.lazy(op, element, inputs, per_element(op.name))]
