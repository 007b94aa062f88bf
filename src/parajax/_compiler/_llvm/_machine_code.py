"""Turning LLVM IR into machine code in memory."""

import atexit
import ctypes
import importlib
import os
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ..._base._cpu import most_threads
from ..._base._threads import at_once, interruptibly
from .._ir._dump import dump
from ._modules import split
from ._target import Processor, binding

_lock = threading.RLock()  # of LLVM's global context and symbols
_SIZE = struct.Struct("=q")  # of each object file in a library's code
_busy: set[threading.Event] = set()  # one for each module that is being compiled


@atexit.register
def _wait_for_compiling() -> None:
    """An interrupted call may have left threads in LLVM, whose globals are about to be freed."""
    for done in list(_busy):
        done.wait()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_busy.clear)


def provide(symbol: str, address: int) -> None:
    """Let code that is loaded from now on call a function by name."""
    with _lock:
        binding().add_symbol(symbol, address)


def _machine(processor: Processor, level: int = 2) -> Any:
    target = binding().Target.from_triple(processor.triple)
    return target.create_target_machine(
        processor.name, processor.features, opt=level, codemodel="jitdefault", jit=True
    )


def _prepare(source: str, processor: Processor, level: int = 2) -> tuple[Any, Any]:
    llvm, machine = binding(), _machine(processor, level)
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = processor.triple, str(machine.target_data)
    module.verify()
    # The builder has folded, shared and hoisted already, so LLVM's costly passes are left out.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_aggressive_dce_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module, machine


def assembly(source: str, processor: Processor) -> str:
    """The code as text, which can be made for any processor."""
    module, machine = _prepare(source, processor)
    return str(machine.emit_assembly(module))


def _object_file(source: str, processor: Processor, level: int) -> bytes:
    """One module's code. Threads may do this at once, since each has a context of its own."""
    _busy.add(done := threading.Event())
    try:
        module, machine = _prepare(source, processor, level)
        with module:
            return _emit(module, machine)
    finally:
        _busy.discard(done)
        done.set()


def _emit(module: Any, machine: Any) -> bytes:
    """`machine.emit_object(module)`, if possible without llvmlite's lock on all of its calls."""
    ffi = importlib.import_module("llvmlite.binding.ffi")
    wrapper = getattr(ffi.lib, "LLVMPY_TargetMachineEmitToMemory", None)
    if (emit := getattr(wrapper, "_cfn", None)) is None or len(emit.argtypes) != 4:
        return bytes(machine.emit_object(module))
    with ffi.OutputString() as message:
        if not (buffer := emit(machine, module, 1, message)):
            raise RuntimeError(str(message))
    try:
        start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def optimized_code(
    source: str, processor: Processor, meanwhile: Callable[[], object] = lambda: None
) -> bytes:
    """A `Library`'s code, whose functions are compiled on several threads."""
    modules = split(source, most_threads())
    files = [b""] * len(modules)

    def compile_(number: int) -> None:
        files[number] = _object_file(modules[number], processor, 2)

    interruptibly(lambda: at_once(compile_, len(modules)), meanwhile=meanwhile)
    return _joined(files)


def unoptimized_code(source: str, processor: Processor) -> bytes:
    """A `Library`'s code that takes a third of the time to make, for a source with no hot loop."""
    return _joined([_object_file(source, processor, 0)])


def _joined(files: list[bytes]) -> bytes:
    return b"".join(_SIZE.pack(len(x)) + x for x in files)


def _files(code: bytes) -> Iterator[bytes]:
    while code:
        end = _SIZE.size + _SIZE.unpack_from(code)[0]
        yield code[_SIZE.size : end]
        code = code[end:]


class Library:
    """Machine code in memory. Its addresses are valid for as long as this object lives."""

    def __init__(self, source: str, processor: Processor, code: bytes = b"") -> None:
        """`code` is that of an earlier library with this source, if there was one."""
        dump("kernel.ll", lambda: source)
        dump("kernel.s", lambda: assembly(source, processor))
        llvm, self.code = binding(), code or optimized_code(source, processor)
        with _lock:
            empty = llvm.parse_assembly("")
            empty.triple = processor.triple
            self._engine = llvm.create_mcjit_compiler(empty, _machine(processor))
            for file in _files(self.code):
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(file))
            self._engine.finalize_object()

    def address(self, function: str) -> int:
        return int(self._engine.get_function_address(function))

    def variable(self, name: str) -> int:
        """The address of a global variable."""
        return int(self._engine.get_global_value_address(name))
