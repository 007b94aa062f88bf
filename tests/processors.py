"""Making code for a narrower x86 processor than this one."""

from parajax._simd import _llvm

NARROWER = {
    "sse4.2": ("nehalem", "+sse4.2"),
    "avx2": ("haswell", "+avx2,+fma"),
}


def imitate(name):
    """Holds for the rest of the process. With None, code is for this processor."""
    if name is not None:
        processor = _llvm.Processor(_llvm.host().triple, *NARROWER[name])
        _llvm.host = lambda: processor
