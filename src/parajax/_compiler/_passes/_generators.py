"""JAX's generator, and `rng_bit_generator` with the counters and the order that XLA has on a CPU.

Both ciphers are from Salmon and others, "Parallel random numbers: as easy as 1, 2, 3" (2011).
"""

import math

import numpy as np

from .._ir._graph import Op, Shape
from .._ir._terms import Rewriter, Term, iota, with_axis

_U32, _U64 = np.dtype(np.uint32), np.dtype(np.uint64)


def _words(x: Term) -> list[Term]:
    return [x.to(_U32), (x >> 32).to(_U32)]


def _whole(low: Term, high: Term) -> Term:
    return low.to(_U64) | high.to(_U64) << 32


def _encrypted(first: Term, *others: Term) -> list[Term]:
    """Threefry's two words, from the two of a key and the two of a counter."""
    word = first("threefry", *others)
    return [word, first("threefry_second", *others, word)]


def _threefry(key: Term, counter: Term) -> list[Term]:
    return _encrypted(*_words(key), *_words(counter))


def threefry2x32(rewriter: Rewriter, op: Op, inputs: list[Term]) -> list[Term]:
    return _encrypted(*(x.spread(op.shape, *range(len(x.shape))) for x in inputs))


def _philox(key: Term, low: Term, high: Term) -> list[Term]:
    (a, b, c, d), (first, second) = _words(low) + _words(high), _words(key)
    for _ in range(10):
        (low_a, high_a), (low_c, high_c) = (
            _words(x.to(_U64) * factor) for x, factor in ((a, 0xD2511F53), (c, 0xCD9E8D57))
        )
        a, b, c, d = high_c ^ b ^ first, low_c, high_a ^ d ^ second, low_a
        first, second = first + 0x9E3779B9, second + 0xBB67AE85
    return [a, b, c, d]


def _interleaved(parts: list[Term], shape: Shape, axis: int) -> Term:
    """The parts take turns along `axis`. What does not fit into `shape` is cut off."""
    length = -(-shape[axis] // len(parts))
    first, *rest = (x.reshape(*shape[:axis], length, 1, *shape[axis + 1 :]) for x in parts)
    joined = first.join(axis + 1, *rest).reshape(*with_axis(shape, axis, length * len(parts)))
    return joined.part(axis, 0, shape[axis])


def rng_bit_generator(rewriter: Rewriter, op: Op, inputs: list[Term]) -> list[Term]:
    (state,), (shape, dtype) = inputs, op.types[1]
    key, start = (state.part(0, i, i + 1).reshape() for i in range(2))
    size, wide = math.prod(shape), dtype.itemsize == 8
    if not size:
        return [state, Term(state.writer, state.writer.constant(np.zeros(shape, dtype)))]
    if op["rng_algorithm"] != "THREE_FRY":
        count = -(-size // (2 if wide else 4))
        low = (start + iota(state.writer, count, _U64)).reshape(count)
        words = _philox(key, low, key + low.compare("LT", start).to(_U64))
        parts = [_whole(*words[:2]), _whole(*words[2:])] if wide else words
        bits = _interleaved(parts, (size,), 0)
    elif wide:
        count = size
        bits = _whole(*_threefry(key, start + iota(state.writer, count, _U64)))
    else:
        sides = shape or (1,)
        even = (axis for axis, side in enumerate(sides) if side % 2 == 0)
        axis = next(even, sides.index(max(sides)))
        count = size // sides[axis] * -(-sides[axis] // 2)
        bits = _interleaved(_threefry(key, start + iota(state.writer, count, _U64)), sides, axis)
    return [key.reshape(1).join(0, (start + count).reshape(1)), bits.to(dtype).reshape(*shape)]
