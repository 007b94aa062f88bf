"""Replacing each complex array by its real and imaginary parts, so that no rule knows of them."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from .._ir._graph import Op, Region, Type, Value, simple_reducer
from .._ir._operations import FOLDS, MOVES, ROUTINES
from .._ir._terms import Term
from .._ir._writer import Writer

Parts = tuple[Value, ...]  # one for a real array, and two for a complex one

# Operations that treat both parts alike.
_LINEAR = (
    *MOVES,
    *("add", "subtract", "negate", "select", "concatenate", "pad", "gather"),
    *("barrier", "dynamic_slice", "dynamic_update_slice"),
)
# Operations that take any number of arrays.
_VARIADIC = ("while", "case", "fail", "callback", "scatter", "sort", *FOLDS, *ROUTINES)
_OTHERS = ("constant", "convert", "iota", "dot_general", "convolution")


def can_split(op: Op) -> bool:
    if op.name == "compare":
        return op["direction"] in ("EQ", "NE")
    return op.name in (*_LINEAR, *_VARIADIC, *_OTHERS, *FORMULAS)


def split_complex(graph: Region) -> Region:
    """Turn complex values into pairs of real ones.

    At the graph's edge, a complex array becomes a real one with a last axis of size 2.
    """
    values = (*graph.params, *(x for op in graph.walk() for x in op.outputs))
    if not any(x.dtype.kind == "c" for x in values):
        return graph
    writer = Writer([_interleaved(x.type) for x in graph.params])
    splitter = _Splitter(writer)
    pairs = zip(graph.params, writer.root.params, strict=True)
    arguments = [
        splitter.take_apart(new) if old.dtype.kind == "c" else (new,) for old, new in pairs
    ]
    writer.root.results = list(map(splitter.put_together, splitter.inline(graph, arguments)))
    return writer.root


def _part(type_: Type) -> Type:
    return Type(type_.shape, np.empty(0, type_.dtype).real.dtype)


def _interleaved(type_: Type) -> Type:
    return _part(type_)._replace(shape=(*type_.shape, 2)) if type_.dtype.kind == "c" else type_


def _split_types(types: Sequence[Type]) -> list[Type]:
    return [_part(t) for t in types for _ in range(1 + (t.dtype.kind == "c"))]


def _regroup(values: Sequence[Value], types: Sequence[Type]) -> list[Parts]:
    left = iter(values)
    return [tuple(next(left) for _ in range(1 + (t.dtype.kind == "c"))) for t in types]


Pair = tuple[Term, Term]


def _sides(a: Term, b: Term) -> Pair:
    """The size of the larger part, and the square of the other's ratio to it."""
    large, small = a("abs")("maximum", b("abs")), a("abs")("minimum", b("abs"))
    ratio = large.compare("EQ", small)("select", a.like(1), small / large)
    return large, ratio * ratio


def _modulus(a: Term, b: Term) -> Term:
    large, square = _sides(a, b)
    infinite = a("abs").compare("EQ", np.inf)("or", b("abs").compare("EQ", np.inf))
    return infinite("select", a.like(np.inf), large * (square + 1)("sqrt"))


def _multiply(a: Term, b: Term, c: Term, d: Term) -> Pair:
    return a * c - b * d, a * d + b * c


def _unless_swamped(x: Term, infinite: Term) -> Term:
    """Beside an infinite part, the other has no say in the result, even if it is not finite."""
    return infinite("select", x("abs").compare("LT", np.inf)("select", x, x.like(0)), x)


def _divide(a: Term, b: Term, c: Term, d: Term) -> Pair:
    """Smith's method, which squares nothing."""
    c = _unless_swamped(c, d("abs").compare("EQ", np.inf))
    d = _unless_swamped(d, c("abs").compare("EQ", np.inf))
    steep = c("abs").compare("LT", d("abs"))
    large, small = steep("select", d, c), steep("select", c, d)
    ratio = c("abs").compare("EQ", d("abs"))("select", c("sign") * d("sign"), small / large)
    size = large + small * ratio
    real = steep("select", a * ratio + b, b * ratio + a)
    return real / size, steep("select", b * ratio - a, b - a * ratio) / size


def _exp(a: Term, b: Term) -> Pair:
    root = (a * 0.5)("exponential")  # which is finite where the product is
    return root * b("cosine") * root, b.compare("EQ", 0)("select", b, root * b("sine") * root)


def _expm1(a: Term, b: Term) -> Pair:
    half = (b * 0.5)("sine")
    return a("exponential_minus_one") * b("cosine") - half * half * 2, _exp(a, b)[1]


def _log(a: Term, b: Term) -> Pair:
    large, square = _sides(a, b)  # the modulus itself can overflow
    return large("log") + square("log_plus_one") * 0.5, b("atan2", a)


def _log2(a: Term, b: Term) -> Pair:
    real, imaginary = _log(a, b)
    return real / math.log(2), imaginary / math.log(2)


def _log1p(a: Term, b: Term) -> Pair:
    real, imaginary = _log(a + 1, b)
    near = (a * (a + 2) + b * b)("log_plus_one") * 0.5
    return _modulus(a, b).compare("LT", 0.5)("select", near, real), imaginary


def _sqrt(a: Term, b: Term) -> Pair:
    """The square root. As in XLA, the sign of a zero does not choose the side of the cut."""
    side, square = _sides(a, b)
    share = a("abs").compare("EQ", side)("select", a.like(1), a("abs") / side)
    large = side("sqrt") * (((square + 1)("sqrt") + share) * 0.5)("sqrt")
    small = large.compare("EQ", 0)("select", large, b("abs") * 0.5 / large)
    steep = b("abs").compare("EQ", np.inf)
    large, small = (steep("select", side, x) for x in (large, small))
    left = a.compare("LT", 0)
    height = left("select", large, small)
    return left("select", small, large), b.compare("LT", 0)("select", -height, height)


def _rsqrt(a: Term, b: Term) -> Pair:
    """The inverse square root.

    Unlike in `_sqrt`, the sign of a zero does choose the side of the cut.
    """
    real, imaginary = _divide(a.like(1), a.like(0), *_sqrt(a, b("abs")))
    below = b("reinterpret", dtype=np.dtype(f"i{b.dtype.itemsize}")).compare("LT", 0)
    at_zero = a.compare("EQ", 0)("and", b.compare("EQ", 0))
    return at_zero("select", a.like(np.inf), real), below("select", -imaginary, imaginary)


def _hyperbolic(x: Term) -> Pair:
    up, down = x("exponential_minus_one"), (-x)("exponential_minus_one")
    return (up + down) * 0.5 + 1, (up - down) * 0.5


def _sin(a: Term, b: Term) -> Pair:
    cosh, sinh = _hyperbolic(b)
    return a("sine") * cosh, a("cosine") * sinh


def _cos(a: Term, b: Term) -> Pair:
    cosh, sinh = _hyperbolic(b)
    return a("cosine") * cosh, -(a("sine") * sinh)


def _tanh(a: Term, b: Term) -> Pair:
    real, imaginary = a("tanh"), _unless_swamped(b, a("abs").compare("EQ", np.inf))("tan")
    flat = _hyperbolic(a)[0]
    size = real * real * imaginary * imaginary + 1
    return real * (imaginary * imaginary + 1) / size, imaginary / flat / flat / size


def _tan(a: Term, b: Term) -> Pair:
    imaginary, real = _tanh(b, a)
    return real, imaginary


def _power(a: Term, b: Term, c: Term, d: Term) -> Pair:
    real, imaginary = _exp(*_multiply(*_log(a, b), c, d))
    base, exponent = (_modulus(x, y).compare("EQ", 0) for x, y in ((a, b), (c, d)))
    plain = exponent("or", base("and", c.compare("GT", 0)("and", d.compare("EQ", 0))))
    zero = a.like(0)
    return plain("select", exponent("select", a.like(1), zero), real), plain(
        "select", zero, imaginary
    )


def _sign(a: Term, b: Term) -> Pair:
    size = _modulus(a, b)
    size = size.compare("EQ", 0)("select", a.like(1), size)
    return a / size, b / size


FORMULAS: dict[str, Callable[..., tuple[Term, ...]]] = {
    "abs": lambda a, b: (_modulus(a, b),),
    "complex": lambda a, b: (a, b),
    "cosine": _cos,
    "divide": _divide,
    "exp2": lambda a, b: _exp(a * math.log(2), b * math.log(2)),
    "exponential": lambda a, b: _exp(a, _unless_swamped(b, a.compare("EQ", -np.inf))),
    "exponential_minus_one": _expm1,
    "imag": lambda a, b=None: (b or a.like(0),),
    "log": _log,
    "log2": _log2,
    "log_plus_one": _log1p,
    "multiply": _multiply,
    "power": _power,
    "real": lambda a, b=None: (a,),
    "rsqrt": _rsqrt,
    "sign": _sign,
    "sine": _sin,
    "sqrt": _sqrt,
    "tan": _tan,
    "tanh": _tanh,
}


class _Splitter:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._parts: dict[Value, Parts] = {}

    def take_apart(self, value: Value) -> Parts:
        *shape, _ = value.shape
        ones = (1,) * len(value.shape)
        return tuple(
            self._writer.add(
                "slice",
                [value],
                [Type((*shape, 1), value.dtype)],
                {"start_indices": (*(0 for _ in shape), part), "strides": ones},
            )[0]
            for part in range(2)
        )

    def put_together(self, parts: Parts) -> Value:
        if len(parts) == 1:
            return parts[0]
        shape, dtype = parts[0].type
        types, attributes = [Type((*shape, 2), dtype)], {"dimension": len(shape)}
        return self._writer.add("concatenate", parts, types, attributes, (), [(*shape, 1)] * 2)[0]

    def inline(self, region: Region, arguments: Sequence[Parts]) -> list[Parts]:
        self._parts.update(zip(region.params, arguments, strict=True))
        for op in region.ops:
            outputs = self._operation(op, [self._parts[x] for x in op.inputs])
            self._parts.update(zip(op.outputs, outputs, strict=True))
        return [self._parts[x] for x in region.results]

    def _copy(self, region: Region) -> Region:
        types = [x.type for x in region.params]
        with self._writer.region(_split_types(types)) as copy:
            copy.results = [
                x for parts in self.inline(region, _regroup(copy.params, types)) for x in parts
            ]
        return copy

    def _operation(self, op: Op, inputs: list[Parts]) -> list[Parts]:
        writer, types = self._writer, _split_types(op.types)
        real = all(len(parts) == 1 for parts in inputs) and len(types) == len(op.types)
        whole = op.name in _VARIADIC or not can_split(op)  # the latter is refused later
        if whole or (real and op.name not in ("real", "imag")):
            shapes = [shape for shape, parts in zip(op.shapes, inputs, strict=True) for _ in parts]
            values, regions = (
                [x for parts in inputs for x in parts],
                list(map(self._copy, op.regions)),
            )
            if op.name == "sort":  # its comparator takes each array's two sides in turn
                params = _regroup(regions[0].params, [x.type for x in op.regions[0].params])
                pairs = zip(params[::2], params[1::2], strict=True)
                regions[0].params = [
                    x for a, b in pairs for part in zip(a, b, strict=True) for x in part
                ]
            counts = tuple(1 + (x.dtype.kind == "c") for x in (*op.inputs, *op.outputs))
            attributes = op.attributes | ({"parts": counts} if op.name in ROUTINES else {})
            if op.name in FOLDS and len(op.outputs) == 1 and not real:
                attributes["complex"] = simple_reducer(op.regions[0])  # which the parts hide
            outputs = writer.add(op.name, values, types, attributes, regions, shapes)
            return _regroup(outputs, op.types)

        def on(*values: Value) -> Value:
            return writer.add(op.name, values, types[:1], op.attributes, (), op.shapes)[0]

        results: Sequence[Value]
        if op.name == "constant":
            results = [writer.constant(part) for part in (op["value"].real, op["value"].imag)]
        elif op.name in _LINEAR:
            results = [on(*(parts[side] for parts in inputs)) for side in (0, -1)]
        elif op.name in ("convert", "iota"):
            sides = zip(*inputs, strict=True) if inputs else [()]
            results = [*(on(*side) for side in sides), writer.constant(0, types[0].dtype)][
                : len(types)
            ]
        elif op.name == "compare":
            both = "and" if op["direction"] == "EQ" else "or"
            results = [writer.apply(both, *(on(*side) for side in zip(*inputs, strict=True)))]
        elif op.name in ("dot_general", "convolution"):
            zeros = [writer.broadcast(writer.constant(0, x[0].dtype), x[0].shape) for x in inputs]
            (a, b), (c, d) = ((*parts, zero)[:2] for parts, zero in zip(inputs, zeros, strict=True))
            results = [
                writer.apply("subtract", on(a, c), on(b, d)),
                writer.apply("add", on(a, d), on(b, c)),
            ][: len(types)]
        else:
            parts = FORMULAS[op.name](*(Term(writer, x) for p in inputs for x in p))
            # With a last product fused into a sum, `exp(z) - exp(-z)` would not be 0 at 0.
            rounded = op.name not in ("complex", "real", "imag", "multiply")
            results = [(x("barrier") if rounded else x).value for x in parts]
        return [
            tuple(
                x if x.shape == op.outputs[0].shape else writer.broadcast(x, op.shape)
                for x in results
            )
        ]
