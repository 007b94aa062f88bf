"""Calls of LAPACK itself, one matrix at a time. Its matrices lie by columns, with no lanes."""

import math
from collections.abc import Sequence

import numpy as np

from .._codegen import _index, _tensors
from .._codegen._emitter import Emitter
from .._codegen._index import Index, Position
from .._codegen._memory import Memory
from .._codegen._tensors import Lazy, Stored, Tensor
from .._cost._routines import lapack_counts
from .._ir._graph import I32, I64, DType, Op, Shape, Value, grouped_by_array
from .._llvm._builder import Builder
from .._llvm._values import POINTER, Expr
from .._runtime import _lapack

# The numbers of XLA's FFI for the dtypes, and for its other enumerations.
_DTYPES = dict(
    bool=1, int32=4, int64=5, uint8=6, float32=11, float64=12, complex64=15, complex128=18
)
_BUFFER, _SCALAR, _EXECUTE = 1, 3, 3
_FRAME_BYTES = 168  # up to its last attribute, as a handler checks


def call(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    builder, varying, stack = emitter.builder, op.outputs[0].varying, op.shapes[0][:-2]
    lanes = builder.lanes.total if varying else 1
    sources = [_by_columns(x, len(stack)) for x in inputs]
    if varying:
        sources = [_in_lanes(emitter, x) for x in sources]
    shapes = (_column_shape(shape, len(stack)) for shape, _ in op.types)
    results = list(map(emitter.stored, op.outputs, shapes))
    arrays = grouped_by_array(op, [*sources, *results])
    count = sum(parts[0] not in results for parts in arrays)
    operands = [_Operand(emitter, parts, len(stack)) for parts in arrays]
    active = builder.bits(builder.active) if varying else None

    def one(outer: Position, lane: Index) -> None:
        for operand in operands[:count]:
            operand.fill(outer, lane)
        _call(emitter.memory, op, operands[:count], operands[count:])
        for operand, values in zip(
            operands[count:], grouped_by_array(op, [*op.inputs, *op.outputs])[count:], strict=True
        ):
            if any(map(emitter.is_used, values)):
                operand.empty(outer, lane)

    def in_lane(outer: Position, lane: Index) -> None:
        assert active is not None
        with builder.when((active >> _index.scalar(builder, lane) & 1).ne(0)):
            one(outer, lane)

    def each(outer: Position) -> None:
        if varying:
            _index.repeat(builder, 0, lanes, lambda lane: in_lane(outer, lane))
        else:
            one(outer, 0)

    _index.for_each(builder, stack, each)
    for result in results:
        result.buffer.touch()
    return [_by_columns(x, len(stack)) for x in results]


def _column_shape(shape: Shape, stack: int) -> Shape:
    return shape[:stack] + shape[stack:][::-1]


def _by_columns(x: Tensor, stack: int) -> Tensor:
    """A view with the two axes of each matrix exchanged."""
    is_matrix = len(x.shape) == stack + 2
    return _tensors.transposed(x, _column_shape(tuple(range(stack + 2)), stack)) if is_matrix else x


def _in_lanes(emitter: Emitter, x: Tensor) -> Tensor:
    if not x.varying:
        return emitter.reusable(x)
    copy = emitter.stored(x)
    copy.fill(x)
    return copy


class _Operand:
    """One of LAPACK's arrays, with a complex number's parts side by side, and its stack's parts."""

    def __init__(self, emitter: Emitter, parts: Sequence[Tensor], stack: int) -> None:
        self._parts, self._own, dtype = parts, parts[0].shape[stack:], parts[0].dtype
        self.shape = self._own[::-1]
        self.dtype = dtype if len(parts) == 1 else np.dtype(f"c{2 * dtype.itemsize}")
        self.buffer = emitter.stored(Value((), dtype), (*self._own, len(parts))).buffer

    def _index(self, at: Position, part: int) -> Index:
        return _index.flatten(at, self._own) * len(self._parts) + part

    def fill(self, outer: Position, lane: Index) -> None:
        def one_of(part: Tensor) -> Tensor:
            whole = (
                _tensors.in_lane(part, lane) if isinstance(part, Stored) and part.varying else part
            )
            found = Lazy(
                part.builder,
                self._own,
                part.dtype,
                False,
                lambda at: whole.at((*outer, *at)),
                [whole],
                0,
            )
            found.moves(whole, [(len(outer) + i, 1) for i in range(len(self._own))])
            return found

        def copy(at: Position) -> None:
            for number, source in enumerate(sources):
                self.buffer.store(self._index(at, number), source.at(at))

        sources = list(map(one_of, self._parts))
        _tensors.for_each(sources, [Stored(sources[0].builder, self._own, self.buffer)], copy)

    def empty(self, outer: Position, lane: Index) -> None:
        builder, whole = self._parts[0].builder, self._parts[0].shape
        targets = [x.buffer.by_lane() for x in self._parts if isinstance(x, Stored)]
        lanes = builder.lanes.total if self._parts[0].varying else 1
        self.buffer.touch()

        def copy(at: Position) -> None:
            for number, target in enumerate(targets):
                place = _index.flatten((*outer, *at), whole) * lanes + lane
                target.store(place, self.buffer.load(self._index(at, number)))

        if lanes > 1:
            _index.for_each(builder, self._own, copy)
        else:
            like = [Stored(builder, self._own, self.buffer)]
            _tensors.for_each(like, like, copy)


def _record(builder: Builder, *words: int | Expr) -> Expr:
    """A structure or an array on the stack, each of whose fields takes eight bytes."""
    start = builder.allocate(f"[{max(len(words), 1)} x i64]")
    for place, word in enumerate(words):
        value = word if isinstance(word, Expr) else builder.constant(word, I64)
        at = builder.define("ptr", f"getelementptr i64, ptr {{0}}, i64 {place}", start)
        builder.do(f"store {builder.type(value.dtype)} {{0}}, ptr {{1}}", value.atom, at)
    return Expr(builder, POINTER, [start], False, builder.scope)


def _call(memory: Memory, op: Op, inputs: Sequence[_Operand], outputs: Sequence[_Operand]) -> None:
    """Build the frame that XLA would, and call the handler. After an error, XLA takes over.

    Most structures of `c_api.h` begin with their size, and a pointer to extensions that is null.
    """
    builder = memory.builder

    def constant(values: object, dtype: DType) -> Expr:
        return memory.constant(np.array(values, dtype)).pointer

    def buffers(operands: Sequence[_Operand]) -> list[int | Expr]:
        described = (
            (
                48,
                0,
                _DTYPES[x.dtype.name],
                x.buffer.pointer,
                len(x.shape),
                constant(x.shape, I64),
            )
            for x in operands
        )
        pointers = _record(builder, *(_record(builder, *x) for x in described))
        return [40, 0, len(operands), constant([_BUFFER] * len(operands), I32), pointers]

    options = dict(op["options"])
    if op.name == "syevd" and not op["vectors"]:
        options["mode"] = np.uint8(ord("N"))
    names, values = [], []
    for name, value in sorted(options.items()):
        names.append(_record(builder, constant(list(name.encode()), np.dtype(np.uint8)), len(name)))
        values.append(_record(builder, _DTYPES[value.dtype.name], constant(value, value.dtype)))
    kinds, lists = (
        constant([_SCALAR] * len(names), I32),
        [_record(builder, *x) for x in (names, values)],
    )
    attributes: list[int | Expr] = [48, 0, len(names), kinds, *lists]
    frame = _record(
        builder,
        _FRAME_BYTES,
        0,
        0,
        0,
        _EXECUTE,
        *buffers(inputs),
        *buffers(outputs),
        *attributes,
        0,
    )
    handler = _lapack.PREFIX + op["call_target_name"]
    builder.definitions[handler] = f"declare ptr @{handler}(ptr)"
    builder.definitions[_lapack.CALL] = f"declare i32 @{_lapack.CALL}(ptr, ptr)"
    status = builder.uniform(
        I32, f"call i32 @{_lapack.CALL}(ptr @{handler}, ptr {{0}})", frame.atom
    )
    for kind, count in lapack_counts(op).items():
        builder.scope.unseen[kind] += count / math.prod(op.shapes[0][:-2])
    with builder.when(status.ne(0), rarely=True):
        builder.leave_function(1)
    builder.poll()
