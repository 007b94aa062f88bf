"""The positions of the set flags in a line. The line's length stands in for those that it lacks.

The flags are packed into words, whose set bits are then taken one by one.
"""

import numpy as np

from .._codegen import _folds, _index, _tensors, _vectors
from .._codegen._emitter import Emitter
from .._codegen._folds import State
from .._codegen._index import Index
from .._codegen._memory import Buffer
from .._codegen._tensors import Tensor
from .._ir._graph import I64, Op, Value
from .._llvm._builder import Builder, Variable
from .._llvm._lines import Lanes
from .._llvm._values import Expr

_WORD, _BITS = np.dtype(np.uint32), 32


def nonzero(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    builder, (output,) = emitter.builder, op.outputs
    flags = inputs[0].reshape((inputs[0].size,))
    # The end of a word's bits is a mispredicted jump, so two words are taken at once.
    pairs, result = -(-flags.size // (2 * _BITS)), emitter.stored(output)
    words = emitter.stored(Value((2 * pairs,), _WORD), varying=result.varying).buffer
    words.store(2 * pairs - 1, builder.constant(0, _WORD))
    _pack(builder, flags, words)
    result.fill(_tensors.filled(result, builder.constant(flags.size, output.dtype)))
    lanes = builder.lanes.total if result.varying else 1
    bits, places = words.by_lane(), result.buffer.by_lane()

    def of_lane(lane: Index) -> None:
        found = Variable.of(builder, builder.constant(0, I64))

        def of_pair(pair: Index) -> None:
            low, high = (bits.load((pair * 2 + k) * lanes + lane, settled=False) for k in range(2))
            first = _index.scalar(builder, pair * (2 * _BITS))
            left = Variable.of(builder, low.to(I64) | high.to(I64) << _BITS)
            with builder.loop(2 * _BITS, min(output.size, flags.size) / pairs) as go_on_if:
                go_on_if((rest := left.get()).ne(0))
                go_on_if((count := found.get()) < output.size)
                at = first + rest.call("cttz", more=", i1 true")
                place = _index.within(count, 0, output.size - 1)
                places.store(place * lanes + lane, at.to(output.dtype))
                left.set(rest & rest - 1)
                found.set(count + 1)

        _index.repeat(builder, 0, pairs, of_pair)

    _index.repeat(builder, 0, lanes, of_lane)
    result.buffer.touch()
    return [result]


def _pack(builder: Builder, flags: Tensor, words: Buffer) -> None:
    def across_rows(first: Index, count: int) -> Expr:
        def step(bit: Index, state: State) -> State:
            own = builder.constant(1, _WORD) << _index.scalar(builder, bit).to(_WORD)
            return [state[0] | flags.at((first + bit,)).select(own, 0)]

        return _folds.carry(builder, 0, count, [builder.constant(0, _WORD)], step, True)[0]

    def along_line(first: Index, count: int) -> Expr:
        width = _vectors.width(builder, _WORD)
        with builder.across(lanes := Lanes(width, -(-count // width)), count):
            at = first + _index.by_lane([min(i, count - 1) for i in range(lanes.total)])
            return builder.bits(flags.at((at,)) & builder.active).to(_WORD)

    word, (whole, rest) = across_rows if words.varying else along_line, divmod(flags.size, _BITS)
    _index.repeat(builder, 0, whole, lambda i: words.store(i, word(i * _BITS, _BITS)))
    if rest:
        words.store(whole, word(whole * _BITS, rest))
