"""The processor, and turning LLVM IR into code for it. llvmlite is used here and nowhere else."""

import atexit
import functools
import importlib.util
import threading
from typing import Any, NamedTuple

from .._base._threads import interruptibly
from ._dump import dump

_OLDEST = (0, 45)  # the first with LLVM 20, whose IR needs no declarations of intrinsics
# LLVM's global context is not safe for two threads.
_lock = threading.RLock()
_QUICK_CHARACTERS = 100_000  # of IR that LLVM compiles in a fraction of a second


class Processor(NamedTuple):
    triple: str
    name: str
    features: str  # as LLVM lists them: "+avx2,-avx512f"

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def has_mask_registers(self) -> bool:
        return all(self.has(f"avx512{part}") for part in ("f", "bw", "dq", "vl"))

    @property
    def has_fma(self) -> bool:
        return self.is_arm or self.has("fma")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_mask_registers else 32 if self.has("avx2") else 16

    @property
    def registers(self) -> int:
        return 32 if self.has_mask_registers or self.is_arm else 16


def missing() -> str | None:
    """What keeps llvmlite from being used, if anything."""
    if importlib.util.find_spec("llvmlite") is None:
        return "the SIMD engine needs llvmlite, from the extra `simd`; run `pip install llvmlite`"
    import llvmlite

    if tuple(map(int, llvmlite.__version__.split(".")[:2])) >= _OLDEST:
        return None
    need = f"the SIMD engine needs llvmlite {_OLDEST[0]}.{_OLDEST[1]} or later"
    if importlib.util.find_spec("numba") is None:
        return f"{need}; run `pip install --upgrade llvmlite`"
    return (
        f"{need}, which this Numba cannot use; run `pip install --upgrade numba`, which brings it"
    )


@functools.cache
def _binding() -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    atexit.register(_wait_for_compiling)
    return binding


def _wait_for_compiling() -> None:
    """An interrupted call may have left a thread in LLVM, whose globals are about to be freed."""
    with _lock:
        pass


@functools.cache
def host() -> Processor:
    llvm = _binding()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # some systems tell the name alone
        features = ""
    found = Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
    if not found.is_arm or found.has("sve"):
        return found
    # A virtual machine may report SVE2 alone, or a name that implies SVE. LLVM would use both.
    kept = [x for x in features.split(",") if x and not x.startswith(("+sve", "+sme"))]
    return found._replace(features=",".join([*kept, "-sme", "-sve"]))


def version() -> tuple[object, ...]:
    """Of llvmlite and of its LLVM."""
    import llvmlite

    return llvmlite.__version__, *_binding().llvm_version_info


def provide(symbol: str, address: int) -> None:
    """Let code that is loaded from now on call a function by name."""
    with _lock:
        _binding().add_symbol(symbol, address)


def _machine(processor: Processor, level: int = 2) -> Any:
    target = _binding().Target.from_triple(processor.triple)
    return target.create_target_machine(
        processor.name, processor.features, opt=level, codemodel="jitdefault", jit=True
    )


def _prepare(source: str, processor: Processor, level: int = 2) -> tuple[Any, Any]:
    llvm, machine = _binding(), _machine(processor, level)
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
        llvm, self.code = _binding(), code or _object_file(source, processor)
        with _lock:
            empty = llvm.parse_assembly("")
            empty.triple = processor.triple
            self._engine = llvm.create_mcjit_compiler(empty, _machine(processor))
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(self.code))
            self._engine.finalize_object()

    def address(self, function: str) -> int:
        return int(self._engine.get_function_address(function))
