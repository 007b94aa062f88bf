"""Reading jaxlib's own copy of XLA's FFI header, to learn whether our handler fits it.

The handler reads fields at fixed offsets. If they had moved, even a trial call would crash.
"""

import functools
import re
from pathlib import Path

import jax

# For each structure, the offsets that `_threads.ll` relies on.
_EXPECTED = {
    "CallFrame": {
        "extension_start": 8,
        "api": 16,
        "args.args": 72,
        "rets.size": 96,
        "rets.rets": 112,
    },
    "Buffer": {"data": 24},
    "Metadata_Extension": {"extension_base.type": 8, "metadata": 24},
    "Metadata": {"api_version.major_version": 24, "api_version.minor_version": 28, "traits": 32},
    "Api": {"XLA_FFI_Error_Create": 48},
    "Error_Create_Args": {"message": 16, "errc": 24},
}
# The same for the frames that a kernel builds for LAPACK's handlers, and for `_lapack.ll`.
_EXPECTED_BY_HANDLERS = {
    "CallFrame": {"stage": 32, "args.size": 56, "attrs.size": 136, "attrs.attrs": 160},
    "Buffer": {"dtype": 16, "rank": 32, "dims": 40},
    "Scalar": {"value": 8},
    "ByteSpan": {"len": 8},
    "ThreadPool_Schedule_Args": {"task": 24, "data": 32},
    "ThreadPool_NumThreads_Args": {"num_threads": 24},
}


@functools.cache
def header() -> str:
    path = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")
    return path.read_text(encoding="utf-8") if path.exists() else ""


def version_if_fitting(header: str) -> tuple[int, int] | None:
    """The header's version, or None if it has none, or lays out a call otherwise."""
    version = [int(x) for x in re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)]
    return (version[0], version[1]) if _fits(header, _EXPECTED) and len(version) == 2 else None


def can_call_handlers(header: str) -> bool:
    return version_if_fitting(header) is not None and _fits(header, _EXPECTED_BY_HANDLERS)


def _fits(header: str, expected: dict[str, dict[str, int]]) -> bool:
    return all(own.items() <= layout(header, name)[0].items() for name, own in expected.items())


@functools.lru_cache(maxsize=32)
def layout(header: str, name: str) -> tuple[dict[str, int], int]:
    """The offsets of a structure's fields on a 64-bit system, and its size."""
    return _layout(_bodies(header), f"XLA_FFI_{name}")


@functools.lru_cache(maxsize=1)
def _bodies(header: str) -> dict[str, str]:
    code = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\)", r"void* \1", re.sub(r"//.*", "", header))
    return dict(re.findall(r"struct (XLA_FFI_\w+) \{([^{}]*)\}", code))


def _layout(bodies: dict[str, str], name: str) -> tuple[dict[str, int], int]:
    offsets, end = {}, 0
    for kind, field in re.findall(r"\s*([^;]*?)\s*(\w+);", bodies.get(name, "")):
        is_wide = "*" in kind or kind.endswith(("size_t", "64_t", "double"))
        inner, size = _layout(bodies, kind) if kind in bodies else ({}, 8 if is_wide else 4)
        offsets[field] = start = end + -end % min(size, 8)
        offsets.update({f"{field}.{part}": start + offset for part, offset in inner.items()})
        end = start + size
    return offsets, end + -end % 8
