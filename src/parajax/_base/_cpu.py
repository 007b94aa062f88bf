"""What the CPU offers, and turning its cores into JAX devices."""

import contextlib
import functools
import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import jax

from ._checks import check_count

_TYPICAL_CACHE_BYTES = 1 << 20

_NOTE = "PARAJAX_HAS_SET_"
_WEEK = 7 * 24 * 3600
_TIMEOUT_FLAGS = (
    "--xla_cpu_collective_call_terminate_timeout_seconds",
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds",
    "--xla_cpu_collective_timeout_seconds",
)


def use_cpu_devices(count: int | None = None) -> None:
    """Make each CPU core a JAX device. Call it before the first JAX computation.

    parajax's own engines use every core without it. It is for the calls that XLA computes, which
    get one core for each device.

    It also lifts XLA's time limit on devices that wait for each other, which would end the
    process when long, uneven work runs under your own `jax.jit`, and gives XLA's thread pool a
    spare thread. What you have put in `XLA_FLAGS` or `PJRT_NPROC` stays as it is. A child process
    that imports parajax drops what this function added, and chooses for itself.

    Args:
        count: The number of devices. By default, a number that you have already set through JAX
            is kept. Otherwise it is the cores that this process may use, given its affinity and
            its container's CPU quota.

    Raises:
        RuntimeError: If JAX has already started with another number of devices.

    Example:
        ```python
        import parajax

        parajax.use_cpu_devices()
        ```
    """
    flags = os.environ.get("XLA_FLAGS", "")
    if count is None:
        count = _configured_count(flags) or usable_cores()
    count = check_count("count", count, "or None for one device per core")
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:
        started = jax.local_device_count("cpu")
        if started != count:
            raise RuntimeError(
                f"JAX has already started with {started} CPU device(s), so it cannot have {count}. "
                "Call parajax.use_cpu_devices() before the first JAX computation or array, and "
                "before importing a library that makes one, such as blackjax. In a notebook, "
                "restart the kernel first."
            ) from None
        return
    # Large operations queue helper tasks in XLA's pool. If devices occupy all its threads, those
    # tasks pile up in memory until the call ends.
    if count >= _allowed_cores() and not {"PJRT_NPROC", "NPROC"} & os.environ.keys():
        _set_variable("PJRT_NPROC", str(count + 1))
    # A value that is not a list of flags names a file of them, which is the user's to edit.
    if not flags.strip() or flags.lstrip().startswith("-"):
        added = [f"{flag}={_WEEK}" for flag in _TIMEOUT_FLAGS if flag not in flags]
        _set_variable("XLA_FLAGS", " ".join([flags, *added]).strip())


def collectives_can_wait() -> bool:
    """Whether XLA's time limit on devices that wait for each other has been lifted."""
    return f"{_TIMEOUT_FLAGS[0]}={_WEEK}" in os.environ.get("XLA_FLAGS", "")


def _set_variable(name: str, value: str) -> None:
    """XLA reads these from the environment alone. A note lets a child process tell them as ours."""
    note = _NOTE + name
    before = json.loads(os.environ[note])[1] if note in os.environ else os.environ.get(name)
    os.environ.update({name: value, note: json.dumps([value, before])})


def _forget_inherited() -> None:
    for name in ("PJRT_NPROC", "XLA_FLAGS"):
        value, before = json.loads(os.environ.pop(_NOTE + name, "[null, null]"))
        if value is not None and os.environ.get(name) == value:
            del os.environ[name]
            os.environ.update({} if before is None else {name: before})


_forget_inherited()


def _configured_count(flags: str) -> int | None:
    configured: int = jax.config.values["jax_num_cpu_devices"]
    if configured > 0:
        return configured
    forced = re.findall(r"--xla_force_host_platform_device_count=(\d+)", flags)
    return int(forced[-1]) if forced else None


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may keep busy. `root` is where `proc` and `sys` are."""
    return min([_allowed_cores(), *_whole_quotas(root)])


def most_threads() -> int:
    """The usable cores, or fewer if `PARAJAX_NUM_THREADS` says so."""
    if not (text := os.environ.get("PARAJAX_NUM_THREADS", "").strip()):
        return usable_cores()
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(
            f"PARAJAX_NUM_THREADS in the environment must be a whole number from 1 up, but is "
            f"{text!r}. Correct it, or unset it to use all cores."
        )
    return min(int(text), usable_cores())


@functools.cache
def _whole_quotas(root: Path) -> list[int]:
    return [math.ceil(quota) for quota in _quotas(root)]


@functools.cache
def has_chosen_device_count() -> bool:
    """Whether the user has set the number of CPU devices. Ask only once JAX has started."""
    return _configured_count(os.environ.get("XLA_FLAGS", "")) is not None


def _allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _quotas(root: Path) -> Iterator[float]:
    """The CPU quota, in cores, of this process's control group and of each one above it."""
    groups = {Path()}
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(path.lstrip("/"))
                groups.update([group, *group.parents])
    mount = root / "sys/fs/cgroup"
    for group in groups:
        version_1 = [
            [place / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
            for place in mount.glob("*cpu*")  # such as `cpu,cpuacct`, which `cpu` may link to
        ]
        for files in ([mount / group / "cpu.max"], *version_1):
            # No limit is a missing file, "max" or -1.
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                if quota > 0:
                    yield quota / period


def agreed_cache_bytes() -> int:
    """Processes must agree without talking, so they do not look at their own caches."""
    return cache_bytes() if jax.process_count() == 1 else _TYPICAL_CACHE_BYTES


@functools.cache
def cache_bytes() -> int:
    """The size of a core's level-2 cache, where the system tells it."""
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            if int((folder / "level").read_text()) == 2:
                size = int((folder / "size").read_text().strip().removesuffix("K")) << 10
                # A larger one is shared between cores.
                return min(max(size, 256 << 10), 2 << 20)
    return _TYPICAL_CACHE_BYTES
