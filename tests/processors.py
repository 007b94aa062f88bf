"""Making code for another processor than this one, which must be an x86-64 with AVX2."""

from parajax._simd import _ffi, _kernel, _llvm, _runtime

PROCESSORS = {
    "sse4.2": (None, "nehalem", "+sse4.2"),
    "avx2": (None, "haswell", "+avx2,+fma"),
    "aarch64": ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
}

_host = _llvm.host


def imitate(name):
    """Holds until the next call. With None, code is for this processor."""
    _llvm.host = _host
    if name is None:
        return
    triple, *model = PROCESSORS[name]
    processor = _llvm.Processor(triple or _host().triple, *model)
    if processor.is_arm:
        from emulator import Library

        _runtime.runtime()  # the threads are not emulated
        _kernel.Library = _ffi.Library = Library
    _llvm.host = lambda: processor
