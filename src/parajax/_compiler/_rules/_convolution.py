"""Convolutions, as sums of products."""

from collections.abc import Sequence

from .._codegen import _index, _packing, _tiles, _vectors
from .._codegen._emitter import Emitter
from .._codegen._index import Index, Position
from .._codegen._tensors import Lazy, Tensor
from .._codegen._tiles import Product, Tiling
from .._ir._graph import Op
from .._llvm._values import Expr
from ._elementwise import convert
from ._products import UniformResult, is_short, lazy_sums
from ._reductions import window_attribute
from ._shapes import padded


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
    zero, output = builder.constant(0, x.dtype), op.outputs[0]
    dtype, inner = output.dtype, (*(kernel.shape[axis] for axis in taps), depth)
    grouped = op["batch_group_count"] * op["feature_group_count"] > 1
    # Lanes lie along the features if there are many, and else along the last axis in space.
    by_feature = not grouped and op.shape[feature] >= _vectors.width(builder, dtype)
    if not output.varying and by_feature:
        kernel = _packing.packed(emitter.memory, kernel, op["kernel_output_feature_dimension"])
    elif not output.varying and taps:
        x = _laid_out(emitter, x, spatial, padding, spacing)
        padding, spacing = (0,) * len(padding), (1,) * len(spacing)

    def group(index: Index, count: str) -> Index:
        return _index.divide(builder, index, op.shape[feature] // op[count])[0]

    def factors(position: Position, offset: Position) -> tuple[Expr, Expr]:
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
        return convert(padded(x, zero, at, spacing), dtype), convert(kernel.at(tap), dtype)

    product = Product(builder, op.shape, inner, dtype, factors)
    last = op["output_spatial_dimensions"][-1] if taps else batch
    if not output.varying and op.shape[axis := feature if by_feature else last] > 1:
        second = last if by_feature else feature
        tiling = Tiling.of(product, axis, second if op.shape[second] > 1 else None)
        result = UniformResult(emitter, op)
        _tiles.along_result(product, tiling, result.put_along(axis))
        return [result.finish()]
    if op.shape[feature] == 1 or is_short(product, [x, kernel]):
        return [lazy_sums(emitter, op, product, [x, kernel], frozenset())]
    stored, side = (
        emitter.stored(output, op.shape),
        _tiles.tile_side(builder, builder.lanes.interleave),
    )
    _tiles.across_rows(
        product,
        {feature: min(side, max(8 // builder.lanes.interleave, 4))},
        output.varying,
        stored.set,
    )
    return [stored]


def _laid_out(
    emitter: Emitter,
    x: Tensor,
    spatial: Sequence[int],
    padding: Sequence[int],
    spacing: tuple[int, ...],
) -> Tensor:
    """`x` with its padding in memory, and its last axis in space last."""
    low, shape = [0] * len(x.shape), list(x.shape)
    for axis, before, after in zip(spatial, padding[::2], padding[1::2], strict=True):
        length = max((x.shape[axis] - 1) * spacing[axis] + 1, 0)
        low[axis], shape[axis] = before, before + length + after

    def element(at: Position) -> Expr:
        source = tuple(index - start for index, start in zip(at, low, strict=True))
        return padded(x, x.builder.constant(0, x.dtype), source, spacing)

    whole = Lazy(x.builder, tuple(shape), x.dtype, False, element, [x], 1)
    return _packing.packed(emitter.memory, whole, spatial[-1])
