"""The kinds of operations in the graph. Most names are StableHLO's."""

from typing import NamedTuple


class Elementwise(NamedTuple):
    """Each input has the output's shape, or is a scalar."""

    inputs: int
    kinds: str  # of the last input's dtype, in NumPy's letters
    cost: int = 1  # in vector instructions


def _each(names: str, inputs: int, kinds: str, cost: int = 1) -> dict[str, Elementwise]:
    return dict.fromkeys(names.split(), Elementwise(inputs, kinds, cost))


ELEMENTWISE = {
    **_each("convert", 1, "biuf"),
    **_each("barrier reinterpret", 1, "biuf", 0),
    **_each("narrow", 1, "f", 3),
    **_each("widen", 1, "u"),
    **_each("abs negate", 1, "iuf"),
    **_each("sign", 1, "iuf", 4),
    **_each("not", 1, "biu"),
    **_each("count_leading_zeros popcnt", 1, "iu"),
    **_each("ceil floor round_nearest_afz round_nearest_even is_finite reduce_precision", 1, "f"),
    **_each("square", 1, "iuf"),
    **_each("sqrt rsqrt", 1, "f", 4),
    **_each("fixed_power", 1, "f", 8),
    **_each("exponential exp2 exponential_minus_one", 1, "f", 16),
    **_each("log log2 log_plus_one logistic tanh sine cosine", 1, "f", 24),
    **_each("tan atan erf", 1, "f", 36),
    **_each("cbrt lgamma digamma", 1, "f", 100),
    **_each("add multiply maximum minimum compare", 2, "biuf"),
    **_each("subtract", 2, "iuf"),
    **_each("and or xor", 2, "biu"),
    **_each("shift_left shift_right_arithmetic shift_right_logical", 2, "iu"),
    **_each("divide", 2, "iuf", 4),
    **_each("remainder", 2, "iuf", 16),
    **_each("power", 2, "iuf", 100),
    **_each("next_after", 2, "f", 4),
    **_each("atan2", 2, "f", 36),
    **_each("clamp select", 3, "biuf"),
    **_each("fma multiply_add", 3, "f"),
    **_each("threefry", 4, "u", 108),
    # It takes the first word too, so that the two are computed together.
    **_each("threefry_second", 5, "u", 8),
}
COMMUTATIVE = ("add", "multiply", "maximum", "minimum", "and", "or", "xor")
# Operations that only rearrange the elements of their one input.
MOVES = ("broadcast_in_dim", "reshape", "transpose", "slice", "reverse")
REDUCTIONS = ("reduce", "sum_of_products")
# Operations that change part of their first input, which they may overwrite if nothing needs it.
UPDATES = ("dynamic_update_slice", "scatter")
# An array of so many elements does not stay in the first cache, so it matters how often it is read.
LARGE_SIZE = 1 << 14
CONTROL = ("while", "case")

# Operations whose region takes two states, each with a scalar for each output, and joins them.
FOLDS = ("reduce", "reduce_window")
# LAPACK's routines on dense matrices: those that are always called, and then all of them.
CALLED = ("geev", "gees", "gehrd", "geqp3", "gesvd", "sytrd")
DENSE = (*CALLED, "geqrf", "gesdd", "getrf", "orgqr", "ormqr", "potrf", "syevd", "trsm")
# Operations whose rules take a complex array as its two parts.
ROUTINES = (*DENSE, "gttrf", "gttrs")
