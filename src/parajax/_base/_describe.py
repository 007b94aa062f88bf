"""Values and machines as text that means the same in another process.

Checkpoints and tuning results store this text, so a change to it is a change to their formats.
"""

import dataclasses
import enum
import functools
import hashlib
import platform
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ._leaves import is_key

_DETAIL = " / "


def describe_static(value: Any, parents: tuple[int, ...] = ()) -> str:
    """A static value as text that is the same in every process: by content, with no address."""
    if id(value) in parents:
        return "..."
    inner = functools.partial(describe_static, parents=(*parents, id(value)))
    kind = type(value).__qualname__
    if isinstance(value, enum.Enum):
        return f"{kind}.{value.name}"
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        data = np.asarray(jax.random.key_data(value) if is_key(value.dtype) else value)  # type: ignore[arg-type]
        content = repr(data.tolist()).encode() if data.dtype == object else data.tobytes()
        return f"{data.dtype}{list(data.shape)} {hashlib.sha256(content).hexdigest()}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{inner(k)}: {inner(v)}" for k, v in value.items())) + "}"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(inner, value))) + "}"
    if isinstance(value, tuple | list):
        return "(" + ", ".join(map(inner, value)) + ")"
    if isinstance(value, functools.partial):
        return f"partial{inner((value.func, value.args, value.keywords))}"
    if callable(value) and hasattr(value, "__name__"):
        return str(value.__name__)  # what it does is checked by recomputing rows
    if dataclasses.is_dataclass(value):
        return kind + inner({f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
    if repr(value) == object.__repr__(value) and hasattr(value, "__dict__"):
        return kind + inner(vars(value))
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def describe_build(device: Any) -> str:
    """The JAX version and the hardware, on which speed and rounding depend."""
    return (
        f"jax {jax.__version__}, {_processor() if device.platform == 'cpu' else device.device_kind}"
    )


def earlier_build(build: str) -> str:
    """How the first release described this machine: on ARM and macOS, by its architecture alone."""
    return build.partition(_DETAIL)[0]


@functools.cache
def _processor(cpuinfo: Path = Path("/proc/cpuinfo")) -> str:
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    if model := re.search(r"model name\s*: (.*)", text):
        return model[1]
    details = sorted(set(re.findall(r"CPU (implementer|part|variant)\s*: (\S+)", text)))
    detail = " ".join(map(" ".join, details))
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        detail = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    return platform.machine() + (_DETAIL + detail if detail else "")
