"""The processor that code is made for, and whether llvmlite is there to make it."""

import functools
import importlib.util
from typing import Any, NamedTuple

_OLDEST = (0, 45)  # the first with LLVM 20, whose IR needs no declarations of intrinsics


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
    def has_gather(self) -> bool:
        """Whether it has an instruction for that which is no slower than a load for each lane."""
        return self.has_mask_registers or (self.has("avx2") and not self.name.startswith("znver"))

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
        return (
            "parajax's compiler needs llvmlite, from the extra `simd`; run `pip install llvmlite`"
        )
    import llvmlite

    if tuple(map(int, llvmlite.__version__.split(".")[:2])) >= _OLDEST:
        return None
    need = f"parajax's compiler needs llvmlite {_OLDEST[0]}.{_OLDEST[1]} or later"
    if importlib.util.find_spec("numba") is None:
        return f"{need}; run `pip install --upgrade llvmlite`"
    return (
        f"{need}, which this Numba cannot use; run `pip install --upgrade numba`, which brings it"
    )


@functools.cache
def binding() -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


@functools.cache
def host() -> Processor:
    llvm = binding()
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
    """The versions of llvmlite and of its LLVM."""
    import llvmlite

    return llvmlite.__version__, *binding().llvm_version_info
