"""The passes that change how a value is rounded.

They write that down as operations, so that all users of a value see the same bits, however often
the emitter computes it.
"""

import collections
from collections.abc import Callable, Iterator

import numpy as np

from ..._base._compat import TILES_ARE_FOLDED
from .._ir._graph import F32, U16, Data, Op, Region, Type, Value, invariants, simple_reducer
from .._ir._operations import MOVES

_FOLDED: dict[str, Callable[..., Data]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "negate": np.negative,
    "sqrt": np.sqrt,
}
# Exponents for which products, a root and a division stay within 4 ulp.
_FIXED_EXPONENTS = (-2.5, -2, -1.5, -1, -0.5, 0.5, 1, 1.5, 2, 2.5, 3, 4)


def use_constants(graph: Region) -> Region:
    """Make a division by a constant a product, as XLA does, and a constant power a short formula.

    This comes before loops are unrolled, which makes constants of numbers that XLA divides by.
    """
    known: dict[Value, Data] = {}  # the numbers that a value is made of, in any order

    def rewritten(op: Op) -> Iterator[Op]:
        if op.name == "while":
            known.update({param: known[x] for x, param in invariants(op) if x in known})
        if (data := _numbers(op, known)) is not None:
            known[op.outputs[0]] = data
        last = known.get(op.inputs[-1]) if op.name in ("divide", "power") else None
        if op.name == "barrier" and data is not None:
            yield op.but(name="reshape", attributes={})
        elif last is None or last.dtype.kind != "f" or data is not None:
            yield op.within(
                lambda region: region.with_ops(y for x in region.ops for y in rewritten(x))
            )
        elif op.name == "divide" and _has_reciprocal(last):
            yield from _as_product(op)
        elif op.name == "power" and last.size == 1 and last.item() in _FIXED_EXPONENTS:
            attributes = {"exponent": last.item()}
            yield op.but(
                name="fixed_power",
                inputs=op.inputs[:1],
                shapes=op.shapes[:1],
                attributes=attributes,
            )
        else:
            yield op

    return graph.with_ops(new for op in graph.ops for new in rewritten(op))


def _numbers(op: Op, known: dict[Value, Data]) -> Data | None:
    if op.name == "constant":
        data: Data = op["value"].ravel()
        return data[:1] if (data == data[:1]).all() else data
    if op.name == "barrier" and "constant" in op.attributes:  # its numbers come with each call
        return np.full(min(op.outputs[0].size, 2), np.nan, op.types[0].dtype)
    if not op.inputs or not all(x in known for x in op.inputs):
        return None
    inputs, dtype = [known[x] for x in op.inputs], op.types[0].dtype if op.types else None
    if op.name in MOVES:
        is_repeated = op.inputs[0].size > inputs[0].size > 1
        regroups = op.name == "reshape" and op.inputs[0].shape != op.outputs[0].shape
        is_tile = is_repeated and (regroups or op.name == "reverse")
        return None if is_tile and not TILES_ARE_FOLDED else inputs[0]
    if op.name == "widen":
        return np.asarray(inputs[0].view(op["format"]), F32)
    if op.name == "narrow":
        with np.errstate(all="ignore"):
            return inputs[0].astype(op["format"]).view(U16)
    if dtype is None or dtype.kind != "f":
        return None
    with np.errstate(all="ignore"):
        if op.name == "convert":
            return inputs[0].astype(dtype)
        aligned = sum(x.size != 1 for x in inputs) <= 1
        return _FOLDED[op.name](*inputs) if op.name in _FOLDED and aligned else None


def _has_reciprocal(data: Data) -> bool:
    tiny = np.finfo(data.dtype).tiny
    return not ((abs(data) <= 2 * tiny) | (0.5 / tiny <= abs(data))).any()


def _as_product(op: Op) -> Iterator[Op]:
    """The reciprocal is taken before the divisor is broadcast."""
    (x, divisor), moves = op.inputs, []
    while divisor.op is not None and divisor.op.name == "broadcast_in_dim":
        moves.append(divisor.op)
        divisor = divisor.op.inputs[0]
    one = Op("constant", [], [Type((), x.dtype)], {"value": np.ones((), x.dtype)})
    yield one
    yield (last := Op("divide", [*one.outputs, divisor], [divisor.type]))
    for move in reversed(moves):
        yield (last := move.but(inputs=last.outputs, outputs=None))
    yield op.but(name="multiply", inputs=[x, *last.outputs])


def fuse_products(region: Region) -> Region:
    """Fuse each product whose only user is a sum into that sum, where it is not rounded.

    One with a second user must be rounded, or `exp(p - max(p))` could overflow.
    """
    uses = collections.Counter([*(x for op in region.ops for x in op.uses), *region.results])
    products = {
        op.outputs[0]: op
        for op in region.ops
        if op.name == "multiply" and op.types[0].dtype.kind == "f" and uses[op.outputs[0]] == 1
    }
    fused: set[Op] = set()

    def rewritten(op: Op) -> Op:
        if op.name in ("add", "subtract"):
            for side, value in enumerate(op.inputs):
                if value in products and value.shape == op.outputs[0].shape:
                    fused.add(products[value])
                    inputs = [*products[value].inputs, op.inputs[1 - side]]
                    negated = ("term", "product")[side] if op.name == "subtract" else None
                    return op.but(
                        name="multiply_add",
                        inputs=inputs,
                        shapes=None,
                        attributes={"negated": negated},
                    )
        if op.name == "reduce" and simple_reducer(op.regions[0]) == "add":
            product = products.get(op.inputs[0])
            if product is not None and product.inputs[0].shape == product.inputs[1].shape:
                fused.add(product)
                inputs, shapes = [*product.inputs, op.inputs[1]], [op.shapes[0], *op.shapes]
                return op.but(name="sum_of_products", inputs=inputs, shapes=shapes, regions=[])
        return op.within(fuse_products)

    ops = list(map(rewritten, region.ops))
    return region.with_ops(op for op in ops if op not in fused)
