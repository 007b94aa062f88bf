"""Making code for another processor than this one, which must be an x86-64 with AVX2."""

from parajax._compiler._llvm import _target
from parajax._compiler._runtime import _ffi, _kernel, _lapack, _threads

PROCESSORS = {
    "sse4.2": (None, "nehalem", "+sse4.2"),
    "avx2": (None, "haswell", "+avx2,+fma"),
    "aarch64": ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
}

_host, _targets = _target.host, _lapack.targets


def imitate(name):
    """Holds until the next call. With None, code is for this processor."""
    _target.host, _lapack.targets = _host, _targets
    if name is None:
        return
    triple, *model = PROCESSORS[name]
    processor = _target.Processor(triple or _host().triple, *model)
    if processor.is_arm:
        from emulator import Library

        _threads.runtime()  # the threads are not emulated
        _lapack.targets = frozenset
        _kernel.Library = _ffi.Library = Library
    _target.host = lambda: processor
