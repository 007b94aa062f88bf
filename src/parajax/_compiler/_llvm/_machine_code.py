"""Turning LLVM IR into machine code in memory."""

import atexit
import threading
from typing import Any

from ..._base._threads import interruptibly
from .._ir._dump import dump
from ._target import Processor, binding

# LLVM's global context is not safe for two threads.
_lock = threading.RLock()
_QUICK_CHARACTERS = 100_000  # of IR that LLVM compiles in a fraction of a second


@atexit.register
def _wait_for_compiling() -> None:
    """An interrupted call may have left a thread in LLVM, whose globals are about to be freed."""
    with _lock:
        pass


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
    module = llvm.parse_assembly(source)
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
    with _lock:
        module, machine = _prepare(source, processor)
        return str(machine.emit_assembly(module))


def _object_file(source: str, processor: Processor, level: int = 2) -> bytes:
    def compile_() -> bytes:
        with _lock:
            module, machine = _prepare(source, processor, level)
            return bytes(machine.emit_object(module))

    return compile_() if len(source) < _QUICK_CHARACTERS else interruptibly(compile_)


def unoptimized_code(source: str, processor: Processor) -> bytes:
    """A `Library`'s code that takes a third of the time to make, for a source with no hot loop."""
    return _object_file(source, processor, 0)


class Library:
    """Machine code in memory. Its addresses are valid for as long as this object lives."""

    def __init__(self, source: str, processor: Processor, code: bytes = b"") -> None:
        """`code` is that of an earlier library with this source, if there was one."""
        dump("kernel.ll", lambda: source)
        dump("kernel.s", lambda: assembly(source, processor))
        llvm, self.code = binding(), code or _object_file(source, processor)
        with _lock:
            empty = llvm.parse_assembly("")
            empty.triple = processor.triple
            self._engine = llvm.create_mcjit_compiler(empty, _machine(processor))
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(self.code))
            self._engine.finalize_object()

    def address(self, function: str) -> int:
        return int(self._engine.get_function_address(function))

    def variable(self, name: str) -> int:
        """The address of a global variable."""
        return int(self._engine.get_global_value_address(name))
