"""Lowering a function to StableHLO, and reading that into the graph."""

import re
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo
from jax.extend.random import threefry2x32_p

from ..._base import _compat, _signals
from ..._base._compat import jax_jit
from ..._base._messages import summarize
from .._ir._graph import BOOL, HALVES, Attributes, Data, Op, Region, Type, UnsupportedError, Value
from . import _refusals, _solvers
from ._data import TARGET, without_data
from ._refusals import Refusal

Mlir: TypeAlias = Any  # the bindings have no usable types

_DTYPES = {
    "i1": "bool",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bf16": "bfloat16",
    **{f"complex<f{bits}>": f"complex{2 * bits}" for bits in (32, 64)},
}
ANY_ORDER = "parajax_row"  # the name of a scope whose callbacks may come in any order
_KEPT = "parajax.chlo."  # hides an operation from the pass that would expand it
_IDENTITIES = ("sharding_constraint", "Sharding", "LayoutConstraint")
# The structured attributes, with the fields that are read from each.
_FIELDS = {
    "dot_general": (
        "dot_dimension_numbers",
        "DotDimensionNumbers",
        "lhs_batching_dimensions rhs_batching_dimensions "
        "lhs_contracting_dimensions rhs_contracting_dimensions",
    ),
    "gather": (
        "dimension_numbers",
        "GatherDimensionNumbers",
        "offset_dims collapsed_slice_dims operand_batching_dims start_indices_batching_dims "
        "start_index_map index_vector_dim",
    ),
    "scatter": (
        "scatter_dimension_numbers",
        "ScatterDimensionNumbers",
        "update_window_dims inserted_window_dims input_batching_dims "
        "scatter_indices_batching_dims scattered_dims_to_operand_dims index_vector_dim",
    ),
    "convolution": (
        "dimension_numbers",
        "ConvDimensionNumbers",
        "input_batch_dimension input_feature_dimension input_spatial_dimensions "
        "kernel_input_feature_dimension kernel_output_feature_dimension kernel_spatial_dimensions "
        "output_batch_dimension output_feature_dimension output_spatial_dimensions",
    ),
}
_REAL_NAMES = {"heevd": "syevd", "hetrd": "sytrd", "ungqr": "orgqr", "unmqr": "ormqr"}
_CHOICES = {"fft": "fft_type", "rng_bit_generator": "rng_algorithm"}
_MOST_OPERATIONS = 200_000  # with calls inlined; the largest solver in the tests has 20,000


def _lower_abs(context: Any, x: Mlir) -> list[Mlir]:
    return [stablehlo.abs(x)]


# JAX would write a loop for each use of its generator, which is most of a program that has many.
# From 0.12 it writes out the size of a complex number, which hides that its phase does not matter.
_OWN_RULES = (
    (threefry2x32_p, jax.ffi.ffi_lowering(f"{_KEPT}threefry2x32")),
    (jax.lax.abs_p, _lower_abs),
)


class StableHlo(NamedTuple):
    module: Mlir
    callbacks: list[Callable[..., object]]
    results: list[Type]
    data: list[Data]  # large constants, which the graph takes after the function's own inputs

    def text(self) -> str:
        """All that the graph depends on. Of the locations, that is what each callback is for."""
        purposes = []

        def visit(op: Mlir) -> Mlir:
            if op.name in ("stablehlo.custom_call", "func.call"):
                purposes.append((_is_for_debugging(op), _is_in_equinox(op), _is_in_a_row(op)))
            return ir.WalkResult.ADVANCE

        if self.callbacks:
            self.module.operation.walk(visit)
        data = [(x.shape, x.dtype) for x in self.data]  # of which JAX may have dropped some
        return f"{self.module.operation.get_asm(enable_debug_info=False)}{purposes}{data}"


def lower(
    func: Callable[..., object], types: Sequence[object], *, marks_solvers: bool = False
) -> StableHlo:
    traced = jax_jit(func, keep_unused=True).trace(*types)
    results = [Type(x.shape, x.dtype) for x in traced.jaxpr.out_avals]
    closed, data = without_data(traced.jaxpr)
    closed = _solvers.marked(closed) if marks_solvers else closed
    if closed is not traced.jaxpr:
        traced = jax_jit(jaxpr_as_fun(closed), keep_unused=True).trace(*types)
    try:
        lowered = _compat.lower_with_constants_inside(traced, _OWN_RULES)
    except (TypeError, NotImplementedError) as error:  # which XLA is then left to raise
        _signals.raise_if_from_handler(error)
        raise UnsupportedError(f"a function that JAX cannot lower: {summarize(error)}") from error
    return StableHlo(
        lowered.compiler_ir("stablehlo"), _compat.host_callbacks(lowered), results, data
    )


def read(
    lowered: StableHlo,
    known: Container[str],
    compiles: Callable[[Op], bool],
    lapack: Container[str] = (),
) -> tuple[Region, list[Refusal]]:
    """The graph, and what rules the engine out even if no result depends on it.

    CHLO operations whose names are `known` are kept. An operation that the engine does not compile
    is named `refused`, and has its `refusal` as an attribute. A call of one of the targets in
    `lapack` is marked `reaches_lapack`.
    """
    with lowered.module.context:
        try:
            return _Reader(lowered, known, compiles, lapack).main()
        except _NeedsLegalizingError:
            _legalize(lowered.module, known)
            return _Reader(lowered, known, compiles, lapack).main()


class _NeedsLegalizingError(Exception):
    pass


def _legalize(module: Mlir, known: Container[str]) -> None:
    """Expand the CHLO operations into StableHLO, apart from those that have a rule."""
    kept = []

    def visit(op: Mlir) -> Mlir:
        if op.name.startswith("chlo.") and _is_kept(op, known):
            kept.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    for op in kept:
        call = ir.Operation.create(
            "stablehlo.custom_call",
            [result.type for result in op.results],
            list(op.operands),
            {"call_target_name": ir.StringAttr.get(_KEPT + op.name[5:])},
            loc=op.location,
            ip=ir.InsertionPoint(op),
        )
        op.result.replace_all_uses_with(call.result)
        op.erase()
    stablehlo.register_stablehlo_passes()
    passes = "builtin.module(func.func(chlo-legalize-to-stablehlo,canonicalize))"
    passmanager.PassManager.parse(passes).run(module.operation)


def _is_kept(op: Mlir, known: Container[str]) -> bool:
    name, type_ = op.name.removeprefix("chlo."), str(op.operands[0].type) if op.operands else ""
    if "complex" in type_:
        return name in ("exp2", "log2")  # which have no expansion
    return name in known and not (name == "next_after" and "f16" in type_)


class _Reader:
    def __init__(
        self,
        lowered: StableHlo,
        known: Container[str],
        compiles: Callable[[Op], bool],
        lapack: Container[str],
    ) -> None:
        self._lapack = lapack
        self._known, self._compiles, self._count = known, compiles, 0
        self._functions = {
            ir.StringAttr(op.attributes["sym_name"]).value: op
            for op in lowered.module.body.operations
            if op.operation.name == "func.func"
        }
        self._data = {f"{TARGET}{i}": Value(x.shape, x.dtype) for i, x in enumerate(lowered.data)}
        self._types: dict[Mlir, Type] = {}
        self._calls: list[tuple[str, Mlir]] = []  # being inlined, with their places
        self._effects: list[Refusal] = []
        self._unknown_types: dict[str, str] = {}  # each with the line that first uses it

    def main(self) -> tuple[Region, list[Refusal]]:
        graph = self._region(self._functions["main"].regions[0], {})
        graph.params += self._data.values()
        return graph, [*(Refusal(*x) for x in self._unknown_types.items()), *self._effects]

    def _region(self, region: Mlir, values: dict[Mlir, Value]) -> Region:
        body = Region([Value(*self._type(x)) for x in region.blocks[0].arguments])
        body.results = self._inline(region, body.params, values, body.ops)
        return body

    def _inline(
        self, region: Mlir, arguments: list[Value], values: dict[Mlir, Value], ops: list[Op]
    ) -> list[Value]:
        (body,) = region.blocks
        values.update(zip(body.arguments, arguments, strict=True))
        *operations, last = (view.operation for view in body.operations)
        self._count += len(operations)
        if self._count > _MOST_OPERATIONS:
            raise UnsupportedError(f"a program of more than {_MOST_OPERATIONS:,} operations")
        for op in operations:
            values.update(zip(op.results, self._operation(op, values, ops), strict=True))
        return [values[x] for x in last.operands]

    def _operation(self, op: Mlir, values: dict[Mlir, Value], ops: list[Op]) -> list[Value]:
        dialect, _, name = op.name.partition(".")
        if dialect == "chlo" and not _is_kept(op, self._known):
            raise _NeedsLegalizingError
        operands = list(op.operands)
        inputs = [values[x] for x in operands]
        if name in ("call", "composite"):
            callee = op.attributes["callee" if name == "call" else "decomposition"].value
            self._calls.append((callee, op))
            results = self._inline(self._functions[callee].regions[0], inputs, {}, ops)
            self._calls.pop()
            return results
        attributes = _attributes(op, name)
        if (data := self._data.get(attributes.get("call_target_name", ""))) is not None:
            self._type(op.result)  # which may be one that is refused
            return [data]
        if (target := attributes.get("call_target_name", "")).startswith(_solvers.TARGET):
            ops += _solvers.as_reduction(target, inputs[0], self._type(operands[0]).shape)
            return ops[-1].outputs
        if name == "custom_call":
            name = _custom_name(target)
            attributes.update({"reaches_lapack": True} if target in self._lapack else {})
        if name in _IDENTITIES:
            return inputs
        if name == "optimization_barrier":
            barriers = [Op("barrier", [x], [x.type]) for x in inputs]
            ops += barriers
            return [x.outputs[0] for x in barriers]
        if "callback" in attributes.get("call_target_name", "") and self._raises_for_equinox(op):
            name, inputs, operands, attributes = "fail", [], [], {}
        types, shapes = list(map(self._type, op.results)), [self._type(x).shape for x in operands]
        if name == "bitcast_convert" and shapes[0] == types[0].shape:
            name = "reinterpret"  # which, unlike a change of width, is elementwise
        if attributes.get("has_side_effect") and not types and _is_for_debugging(op):
            seen = tuple(Type(shape, x.dtype) for shape, x in zip(shapes, inputs, strict=True))
            any_order = any(map(_is_in_a_row, (op, *(x for _, x in self._calls))))
            attributes = {"number": attributes["index"], "operands": seen, "any_order": any_order}
            # A flag that nothing reads tells whether the callback differs between rows.
            ops.append(self._checked(Op("callback", inputs, [Type((), BOOL)], attributes), op))
            return []
        bodies = list(op.regions)
        if name == "approx_top_k":
            bodies = self._functions[op.attributes["called_computations"][0].value].regions
        new = Op(name, inputs, types, attributes, [self._region(x, values) for x in bodies], shapes)
        ops += (self._checked(x, op) for x in _in_the_operands_precision(new))
        return new.outputs

    def _checked(self, new: Op, op: Mlir) -> Op:
        """`new`, or what stands for it if it is refused."""
        if self._unknown_types and (unknown := _unknown_types(op)):
            for what in unknown:
                self._unknown_types[what] = self._unknown_types.get(what) or self._place(op)
            return new.but(name="refused", attributes={})
        if _repeats_a_callback(new):
            what = "a callback in a loop's condition, a reduction or a comparison"
            self._effects.append(Refusal(what, self._place(op)))
        effect = new.attributes.get("has_side_effect")
        if not effect and self._compiles(new):
            return new
        # Complex numbers are worth naming if they are all that stands in the way.
        is_complex = new.name in self._known and any(x.dtype.kind == "c" for x in new.inputs)
        target, location = new.attributes.get("call_target_name"), str(op.location)
        what = _refusals.of_operation(new.name, target, location, is_complex=is_complex)
        refusal = Refusal(what, self._place(op))
        if effect:
            self._effects.append(refusal)
        return new.but(name="refused", attributes={"refusal": refusal})

    def _raises_for_equinox(self, op: Mlir) -> bool:
        """Whether a callback belongs to `equinox.error_if`, and so never returns."""
        inside = any(_compat.is_equinox_error(name) for name, _ in self._calls)
        return inside or _is_in_equinox(op)

    def _type(self, value: Mlir) -> Type:
        kind = value.type
        if kind not in self._types:
            if (element := _element(kind)) in _DTYPES:
                self._types[kind] = Type(tuple(kind.shape), np.dtype(_DTYPES[element]))
            else:  # reading goes on, so that one error can name all that is in the way
                self._unknown_types.setdefault(_refusals.of_type(element), "")
                self._types[kind] = Type(tuple(getattr(kind, "shape", ())), np.dtype(np.uint8))
        return self._types[kind]

    def _place(self, op: Mlir) -> str:
        return _refusals.place([str(x.location) for x in (*(x for _, x in self._calls), op)])


def _in_the_operands_precision(op: Op) -> list[Op]:
    """A product with a narrower result than its operands, which XLA computes and then rounds."""
    if op.name != "dot_general":
        return [op]
    (shape, dtype), own = op.types[0], op.inputs[0].dtype
    if own.itemsize <= dtype.itemsize and (own.kind in "biu" or dtype.kind not in "biu"):
        return [op]
    wide = op.but(types=[Type(shape, own)], outputs=None)
    return [wide, Op("convert", wide.outputs, op.types, outputs=op.outputs)]


def _is_for_debugging(op: Mlir) -> bool:
    return _refusals.primitive(str(op.location)) in _compat.DEBUG_PRIMITIVES


def _is_in_a_row(op: Mlir) -> bool:
    return ANY_ORDER in str(op.location).partition('"(')[0]


def _is_in_equinox(op: Mlir) -> bool:
    return _compat.is_equinox_error(str(op.location))


def _repeats_a_callback(op: Op) -> bool:
    """Whether it has one in a region that the engine may run more or less often than XLA."""
    regions = op.regions[: {"while": 1, "case": 0}.get(op.name)]
    return op.calls_back and any(x.calls_back for region in regions for x in region.ops)


def _element(kind: Mlir) -> str:
    return str(kind.element_type if isinstance(kind, ir.RankedTensorType) else kind)


def _unknown_types(op: Mlir) -> list[str]:
    elements = (_element(x.type) for x in (*op.operands, *op.results))
    return [_refusals.of_type(x) for x in elements if x not in _DTYPES]


def _custom_name(target: str) -> str:
    """A user's own FFI target must not be taken for an operation of the same name."""
    if target.startswith(_KEPT) or target in _IDENTITIES:
        return target.removeprefix(_KEPT)
    if target == "ApproxTopK":
        return "approx_top_k"
    if target == "cpu_csr_sparse_dense_ffi":
        return "csr_product"
    routine = re.fullmatch(r"lapack_[sdcz](\w+)_ffi|cpu_(lgamma|digamma)_ffi", target)
    return _REAL_NAMES.get(routine[1], routine[1] or routine[2]) if routine else "custom_call"


def _attributes(op: Mlir, name: str) -> Attributes:
    if name == "constant":
        as_text = _element(op.result.type) in ("complex<f32>", "complex<f64>", "f16", "bf16")
        return {"value": _parsed_data(op) if as_text else _data(op.attributes["value"])}
    found: Attributes = {}
    if name == "compare":
        direction = stablehlo.ComparisonDirectionAttr(op.attributes["comparison_direction"]).value
        total = "compare_type" in op.attributes and "TOTAL" in str(op.attributes["compare_type"])
        return {"direction": direction, "total_order": total}
    for i in range(len(op.attributes)):
        entry = op.attributes[i]
        if entry.name == "mhlo.backend_config":
            found.update((item.name, _plain(item.attr)) for item in entry.attr)
            if name == "custom_call" and "lapack_" in str(op.attributes["call_target_name"]):
                found["options"] = tuple((item.name, _scalar(item.attr)) for item in entry.attr)
        elif (value := _plain(entry.attr)) is not None:
            found[entry.name] = value
    if name in _CHOICES:
        found[_CHOICES[name]] = re.findall(r"[A-Z_]+", str(op.attributes[_CHOICES[name]]))[-1]
    if name in _FIELDS:
        attribute, kind, fields = _FIELDS[name]
        numbers = getattr(stablehlo, kind)(op.attributes[attribute])
        for field in fields.split():
            value = getattr(numbers, field)
            found[field] = value if isinstance(value, int) else tuple(value)
    return found


def _scalar(attribute: Mlir) -> np.generic:
    dtype = "bool" if isinstance(attribute, ir.BoolAttr) else _DTYPES[str(attribute.type)]
    scalar: np.generic = np.dtype(dtype).type(attribute.value)
    return scalar


def _plain(attribute: Mlir) -> object:
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.StringAttr):
        return attribute.value
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
        return tuple(attribute)
    if isinstance(attribute, ir.DenseIntElementsAttr):
        return tuple(_data(attribute).ravel().tolist())
    return None


def _data(attribute: Mlir) -> Data:
    shape, element = tuple(attribute.type.shape), str(attribute.type.element_type)
    if element not in _DTYPES or 0 in shape:
        return np.zeros(shape, _DTYPES.get(element))  # an unknown type is refused by its value
    if element == "i1":  # older bindings pack flags into bits, and offer no buffer
        if attribute.is_splat:
            return np.full(shape, attribute.get_splat_value().value, bool)
        return np.array(list(attribute), bool).reshape(shape)
    return np.array(attribute).astype(_DTYPES[element], copy=False).reshape(shape)


def _parsed_data(constant: Mlir) -> Data:
    """The bindings offer no buffer for complex and narrow numbers, so their text is read."""
    shape, dtype = (
        constant.result.type.shape,
        np.dtype(_DTYPES[str(constant.result.type.element_type)]),
    )
    alone = constant.clone(ip=False)  # in its place, printing it would number its whole function
    text = alone.operation.get_asm().partition("dense<")[2].partition(">")[0]
    if text.startswith('"0x'):
        data = np.frombuffer(bytes.fromhex(text[3:-1]), dtype)
    else:
        real = dtype if dtype in HALVES else np.finfo(dtype).dtype
        parts = [
            np.array(int(x, 16), f"u{real.itemsize}").view(real)
            if x.startswith("0x")
            else real.type(float(x))
            for x in re.findall(r"[^\s(),\[\]]+", text)
        ]
        data = np.array(parts, real).view(dtype)
    return np.full(shape, data[0]) if data.size == 1 else data.reshape(shape)
