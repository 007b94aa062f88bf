"""Matrix products and convolutions."""

import itertools
import math
from collections.abc import Callable, Sequence

from .._emitter import Emitter
from .._graph import Op, Shape
from .._lanes import _arrays, _folds, _index
from .._lanes._arrays import Lazy, Tensor
from .._lanes._folds import Merge, State
from .._lanes._index import Index, Position
from .._lanes._scalar import Scalar
from ._elementwise import add, convert, multiply
from ._reductions import window_attribute
from ._shapes import padded

Factors = Callable[[Position, Position], tuple[Scalar, Scalar]]


def _sums(
    emitter: Emitter,
    op: Op,
    inputs: Sequence[Tensor],
    inner: Shape,
    factors: Factors,
    axes: Sequence[int],
) -> Tensor:
    """For each position of the output, the sum over `inner` of the product of two `factors`.

    Neighbours along each of `axes` share one factor, so a tile of them is computed at once.
    """
    builder, output, length = emitter.builder, op.outputs[0], math.prod(inner)
    zero = builder.constant(0, output.dtype)
    cost = 1 + _arrays.joint_cost(inputs)

    def tile(places: Sequence[Position], cost: float) -> State:
        def step(offset: Position, state: State) -> State:
            pairs = ([convert(x, output.dtype) for x in factors(at, offset)] for at in places)
            return [_add_product(total, *pair) for total, pair in zip(state, pairs, strict=True)]

        merge = Merge([zero] * len(places), add, output.dtype.kind == "f")
        varying = output.varying or any(map(_index.is_varying, places[0]))
        return _folds.fold(builder, inner, merge.neutral, step, cost, varying, merge)

    if not axes or length <= 3 or _arrays.unrolls(output.size, length * cost):
        total = cost * min(length, _arrays.MOST_IN_REGISTERS)
        result = emitter.lazy(op, lambda position: tile([position], cost)[0], inputs, total)
        if isinstance(result, Lazy) and length > 1:
            result.pending = {tile: total}
        return result

    stored = emitter.stored(output, op.shape)
    room = max(builder.processor.registers // (2 * builder.lanes.parts), 4)
    sides = dict.fromkeys(axes, room) if len(axes) == 1 else {axes[0]: room // 4, axes[1]: 4}

    def nest(corner: Position, extent: Shape) -> None:
        if (axis := len(corner)) < len(op.shape):
            side = min(sides.get(axis, 1), op.shape[axis])
            whole, rest = divmod(op.shape[axis], side)
            _index.repeat(builder, 0, whole, lambda i: nest((*corner, i * side), (*extent, side)))
            if rest:
                nest((*corner, whole * side), (*extent, rest))
            return
        ranges = ([start + i for i in range(n)] for start, n in zip(corner, extent, strict=True))
        places: list[Position] = list(itertools.product(*ranges))
        # One cost for any size of tile, or the order of a sum would vary with the lanes.
        for position, value in zip(places, tile(places, 64), strict=True):
            stored.set(position, value)

    nest((), ())
    return stored


def _add_product(total: Scalar, x: Scalar, y: Scalar) -> Scalar:
    return total | x & y if total.dtype.kind == "b" else x.mul_add(y, total)


def dot_general(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    batch = [op[f"{side}_batching_dimensions"] for side in ("lhs", "rhs")]
    summed = [op[f"{side}_contracting_dimensions"] for side in ("lhs", "rhs")]
    long = [i for i, axis in enumerate(summed[0]) if inputs[0].shape[axis] != 1]
    inner = tuple(inputs[0].shape[summed[0][i]] for i in long)
    # For each input, where each of its axes is among the output's and then the summed ones.
    places, axes, start = [], [], len(batch[0])
    for x, own_batch, own_summed in zip(inputs, batch, summed, strict=True):
        free = [axis for axis in range(len(x.shape)) if axis not in (*own_batch, *own_summed)]
        place = {axis: i for i, axis in [*enumerate(own_batch), *enumerate(free, start)]}
        place.update((own_summed[i], len(op.shape) + k) for k, i in enumerate(long))
        places.append([place.get(axis, -1) for axis in range(len(x.shape))])
        axes += [place[axis] for axis in free if x.shape[axis] > 1][-1:]
        start += len(free)
    uses = op.outputs[0].size * math.prod(inner)
    inputs = [emitter.reusable(x, strictly=bool(inner)) if uses > x.size else x for x in inputs]

    def factors(position: Position, offset: Position) -> tuple[Scalar, Scalar]:
        indices = (*position, *offset, 0)
        x, y = (a.at(tuple(indices[i] for i in p)) for a, p in zip(inputs, places, strict=True))
        return x, y

    if not inner:
        return [emitter.lazy(op, lambda at: _product(op, *factors(at, ())), inputs, 1)]
    return [_sums(emitter, op, inputs, inner, factors, axes)]


def _product(op: Op, x: Scalar, y: Scalar) -> Scalar:
    return multiply(convert(x, op.outputs[0].dtype), convert(y, op.outputs[0].dtype))


def convolution(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    builder = emitter.builder
    x, kernel = (emitter.reusable(array, strictly=True) for array in inputs)
    spatial, taps = op["input_spatial_dimensions"], op["kernel_spatial_dimensions"]
    names = "window_strides", "rhs_dilation", "lhs_dilation", "padding"
    strides, dilations, gaps, padding = (window_attribute(op, name, len(taps)) for name in names)
    flipped = op.attributes.get("window_reversal") or (False,) * len(taps)
    spacing = tuple(gaps[spatial.index(i)] if i in spatial else 1 for i in range(len(x.shape)))
    batch, feature = op["output_batch_dimension"], op["output_feature_dimension"]
    depth = kernel.shape[op["kernel_input_feature_dimension"]]
    zero = builder.constant(0, x.dtype)

    def group(index: Index, count: str) -> Index:
        return _index.divide(builder, index, op.shape[feature] // op[count])[0]

    def factors(position: Position, offset: Position) -> tuple[Scalar, Scalar]:
        *steps, channel = offset
        own = position[feature]
        source = {
            op["input_batch_dimension"]: position[batch]
            + group(own, "batch_group_count") * op.shape[batch],
            op["input_feature_dimension"]: channel + group(own, "feature_group_count") * depth,
        }
        weight = {
            op["kernel_output_feature_dimension"]: own,
            op["kernel_input_feature_dimension"]: channel,
        }
        for i, (axis, step) in enumerate(zip(op["output_spatial_dimensions"], steps, strict=True)):
            source[spatial[i]] = position[axis] * strides[i] + step * dilations[i] - padding[2 * i]
            weight[taps[i]] = kernel.shape[taps[i]] - 1 - step if flipped[i] else step
        at, tap = (tuple(found[axis] for axis in sorted(found)) for found in (source, weight))
        return padded(x, zero, at, spacing), kernel.at(tap)

    inner = (*(kernel.shape[axis] for axis in taps), depth)
    axes = [feature] if op.shape[feature] > 1 else []
    return [_sums(emitter, op, [x, kernel], inner, factors, axes)]
