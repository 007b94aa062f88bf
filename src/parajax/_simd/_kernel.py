"""Compiled code for a program, and its two entrances: from Python, and through XLA's FFI."""

import ctypes
import functools
import hashlib
import threading
from collections.abc import Callable, Sequence

import jax
import numpy as np

from .._base._arrays import aligned_empty
from ._graph import Data
from ._lanes._builder import Lanes
from ._lanes._memory import ALIGNMENT
from ._llvm import Library, Processor
from ._program import Program
from ._source import SIGNATURE, write_rows

# The FFI version that the handler below is written for. A later minor one only appends fields.
FFI_VERSION = (0, 1)

_ENTRANCE = ctypes.CFUNCTYPE(
    ctypes.c_int32, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 4, ctypes.c_bool
)
# XLA keeps the address of a target for good, so its code must never be freed.
_registered: dict[str, Library] = {}
_registering = threading.Lock()


class Kernel:
    def __init__(self, program: Program, processor: Processor, lanes: Lanes) -> None:
        rows = write_rows(program, processor, lanes)
        self._library: Library | None = None
        self._lock = threading.Lock()
        self.can_fail = program.can_fail
        self._processor, self.lanes, self.scratch_bytes = processor, lanes.total, rows.scratch_bytes
        self.table = aligned_empty((max(len(rows.table), 1),), np.dtype(np.uint8), always=True)
        self.table[:] = np.frombuffer(rows.table or b"\0", np.uint8)
        width = 8 * processor.vector_bytes
        self.source = "\n".join(
            [
                rows.text,
                _entrance(processor),
                _handler(len(program.mapped) + 1, len(program.by_row) + 1),
                f'attributes #0 = {{ nounwind "prefer-vector-width"="{width}" '
                f'"min-legal-vector-width"="{width}" }}',
            ]
        )

    def compile(self) -> None:
        """Make the machine code, unless that has been done."""
        self._code()

    def _code(self) -> Library:
        with self._lock:  # a second library would free the first under a running thread
            self._library = self._library or Library(self.source, self._processor)
            return self._library

    @functools.cached_property
    def _function(self) -> Callable[..., int]:
        return _ENTRANCE(self._code().address("enter"))

    def prepare(
        self, inputs: Sequence[Data], outputs: Sequence[Data], cursor: Data, *limits: int
    ) -> Callable[[], bool]:
        """A function that computes stripes of rows without the GIL. False means a row's error.

        `limits` are the stride, the stripe, the end of the rows and the first row's number.
        """
        arrays = (*inputs, self.table, *outputs, cursor)
        function = self._function
        *buffers, position = (x.ctypes.data for x in arrays)

        def run(_keep: object = (self, arrays)) -> bool:
            scratch = np.empty(self.scratch_bytes + ALIGNMENT, np.uint8)
            start = -(-scratch.ctypes.data // ALIGNMENT) * ALIGNMENT
            addresses = (ctypes.c_void_p * len(arrays))(*buffers, start)
            return not function(addresses, position, ctypes.byref(ctypes.c_int32()), *limits, False)

        return run

    @functools.cached_property
    def target(self) -> str:
        """The FFI target. JAX's compilation cache knows it by name, so the name is its hash."""
        name = (
            "parajax_" + hashlib.sha256(f"{self._processor}{self.source}".encode()).hexdigest()[:32]
        )
        with _registering:
            if name in _registered:
                return name
            _registered[name] = self._code()
            handler = ctypes.c_void_p(_registered[name].address("handle"))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
        return name


def _entrance(processor: Processor) -> str:
    """Calls `@rows` with subnormal numbers flushed to zero, as they are in XLA's threads."""
    if processor.is_x86:
        save = (
            "%old = alloca i32\n%new = alloca i32\ncall void @llvm.x86.sse.stmxcsr(ptr %old)\n"
            "%mode = load i32, ptr %old\n%flush = or i32 %mode, 32832\nstore i32 %flush, ptr %new\n"
            "call void @llvm.x86.sse.ldmxcsr(ptr %new)"
        )
        restore = "call void @llvm.x86.sse.ldmxcsr(ptr %old)"
    else:
        save = (
            "%mode = call i64 @llvm.aarch64.get.fpcr()\n%flush = or i64 %mode, 16777216\n"
            "call void @llvm.aarch64.set.fpcr(i64 %flush)"
        )
        restore = "call void @llvm.aarch64.set.fpcr(i64 %mode)"
    return f"""
define i32 @enter({SIGNATURE}) noinline #0 {{
{save}
%status = call i32 @rows({SIGNATURE})
{restore}
ret i32 %status
}}"""


def _handler(inputs: int, outputs: int) -> str:
    """An `XLA_FFI_Handler`. The offsets are those of `xla/ffi/api/c_api.h` on 64-bit systems.

    The arguments are the inputs, the table, and five 32-bit numbers: the first row and
    the limits. The results are the outputs, the scratch memory and the status.
    """

    def field(name: str, base: str, offset: int, type_: str = "ptr") -> str:
        at = f"%{name}.at = getelementptr i8, ptr %{base}, i64 {offset}"
        return f"{at}\n%{name} = load {type_}, ptr %{name}.at"

    def data(name: str, array: str, i: int) -> str:
        return f"{field(f'{name}.buffer', array, 8 * i)}\n{field(name, f'{name}.buffer', 24)}"

    places = [("arguments", i) for i in range(inputs)] + [("results", i) for i in range(outputs)]
    gather = "\n".join(
        f"{data(f'b{n}', array, i)}\n%to{n} = getelementptr ptr, ptr %buffers, i64 {n}\n"
        f"store ptr %b{n}, ptr %to{n}"
        for n, (array, i) in enumerate(places)
    )
    names = ("first", "stride", "stripe", "end", "offset")
    limits = "\n".join(
        f"{field(f'{name}.32', 'control', 4 * i, 'i32')}\n%{name} = sext i32 %{name}.32 to i64"
        for i, name in enumerate(names)
    )
    return f"""
define ptr @handle(ptr %frame) #0 {{
entry:
%buffers = alloca ptr, i64 {len(places)}
%cursor = alloca i64
%stop = alloca i32
store i32 0, ptr %stop
{field("extension", "frame", 8)}
%plain = icmp eq ptr %extension, null
br i1 %plain, label %compute, label %extended
extended:
{field("kind", "extension", 8, "i32")}
%asks = icmp eq i32 %kind, 1
br i1 %asks, label %describe, label %compute
describe:
{field("metadata", "extension", 24)}
{field("major", "metadata", 24, "i32")}
store <3 x i32> <i32 {FFI_VERSION[0]}, i32 {FFI_VERSION[1]}, i32 0>, ptr %major.at, align 4
ret ptr null
compute:
{field("arguments", "frame", 72)}
{field("results", "frame", 112)}
{gather}
{data("control", "arguments", inputs)}
{data("failed", "results", outputs)}
{limits}
store i64 %first, ptr %cursor
%packed = or i1 true, true
%status = call i32 @enter({SIGNATURE})
store i32 %status, ptr %failed
ret ptr null
}}"""
