"""The cost model: how many seconds a job takes in each way that it can run.

A time is a sum of counts, each times its price in `_compiler/_cost/_fitted.py`. XLA's counts are
read from the jaxpr. A kernel's are estimated from the compiler's graph, and counted once its code
is written.
"""

import collections
import itertools
import math

from .._base import _compat, _cpu
from .._base._arrays import ceil_div
from .._compiler import Tally, Time, seconds
from .._jaxprs._estimate import Setting
from .._jaxprs._guesses import CACHE_BYTES, Counts, slowest_of
from ._job import Job, kept_with_job, row_bytes

XLA = "xla from 0.12" if _compat.JAX_VERSION >= (0, 12) else "xla"

# The shares of work that more cores do not speed up, by Amdahl's law: if each has rows of its own,
# if they share one heavy or one light operation, and if memory is the limit.
_APART, _HEAVY_OPERATION, _LIGHT_OPERATION, _MEMORY = 0.02, 0.05, 0.12, 0.3
_SPREAD = 0.04  # the same if a kernel's threads share one loop
_GRAIN = 1 << 16  # elements; XLA gives a thread no fewer of a light operation
_LANES = 8
_LEAST_FOR_A_LIBRARY = 128  # elements; XLA writes a smaller product out
_LARGE_PRODUCT, _NEARLY_ALL = 2e7, 0.8  # multiply-adds, and a share of the time
_MAPPED_BYTES = 32 << 20  # of an array for which the system clears new pages in each call
# What XLA does once for a chunk, however many rows that has.
_BY_CHUNK = frozenset(
    ("kernel", "fused", "trip", "library", "shared matrix", "matrix by vector", "callback")
)
# What becomes of a kind of work if a row is alone, and so has no `vmap`. Some vanish.
_ALONE = {
    "masked": "",
    "small matrices": "",
    "batched scatter": "scatter",
    "shared matrix": "matrix by vector",
}
_IN_LANES = frozenset(("plain", "math", "narrow plain", "narrow math", "fold"))
_SERIAL = {"scatter", "batched scatter", "far scatter", "first few", "called row", "routine"}
_SERIAL |= {"small matrices", "small stack", *([] if _compat.SORTS_IN_PARALLEL else ["sort"])}
_HEAVY = frozenset(
    ("product", "own product", "patches", "angle", "power", "random", "fourier", "sort")
)

# The prices come from maps. On whole programs with loops, XLA has taken 1 to 7 times as long as
# they say, other than in the work that it leaves to its libraries.
_IN_PROGRAMS = 1.5
_IN_LIBRARIES = frozenset(("product", "own product", "patches", "fourier", "factor", "spectrum"))


def _gain(cores: float, serial: float) -> float:
    return cores / (1 + serial * (cores - 1))


def _gain_within(kind: str, elements: int, cores: int) -> float:
    """What XLA gains by spreading one operation over the cores."""
    if kind in _SERIAL:
        return 1
    grain, serial = (
        (_GRAIN / 16, _HEAVY_OPERATION) if kind in _HEAVY else (_GRAIN, _LIGHT_OPERATION)
    )
    return min(max(elements / grain, 1), _gain(cores, serial))


def _sizes(job: Job, rows: int) -> tuple[int, int, int]:
    """The bytes of all rows' inputs, of their outputs, and of the sums."""
    sums = sum(math.prod(x.shape) * x.dtype.itemsize for x in job.outputs if not x.mapped)
    if job.is_program:
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in job.inputs), sums, 0
    return rows * row_bytes(job.inputs), rows * row_bytes(job.outputs), sums


def _of_calling(job: Job, in_trace: bool, **more: float) -> Counts:
    """What a call costs whatever its work. Beside a loop of unknown length, that is nothing."""
    arrays = sum(not x.is_constant for x in (*job.inputs, *job.outputs))
    found: Counts = {"inner call": 1} if in_trace else {"call": 1, "array": arrays}
    return found | more if job.root.cost.bounded else {}


def _beyond(size: float, capacity: float) -> float:
    """The share of so many bytes that a cache does not hold."""
    return max(1 - capacity / max(size, 1), 0)


def _of_chunk(job: Job, chunk: int, cores: int) -> Counts:
    """XLA's work on one chunk, if it has so many `cores` for a large operation."""
    counts: Counts = collections.defaultdict(float)
    first, _, third = CACHE_BYTES.values()
    levels = {"second cache": first, "third cache": _cpu.agreed_cache_bytes(), "memory": third}
    for setting, work in job.cost.work.items():
        rows, repeats = chunk if setting.own else 1, _repeats(setting, chunk)
        elements = rows * setting.size
        for kind, count in work.items():
            count *= repeats
            if chunk == 1 and not (kind := _ALONE.get(kind, kind)):
                continue
            if kind == "library" and elements < _LEAST_FOR_A_LIBRARY:
                continue
            if kind in _BY_CHUNK:
                counts[kind] += count / (_gain(cores, _MEMORY) if "matrix" in kind else 1)
                continue
            unfilled = max(_LANES / elements, 1) if kind in _IN_LANES else 1
            count *= rows * unfilled / _gain_within(kind, elements, cores)
            counts[kind] += count
            if kind == "stored":
                for level, capacity in levels.items():
                    counts[level] += count * _beyond(chunk * setting.working_bytes, capacity)
        if any(_gain_within(kind, elements, cores) > 1 for kind in work):
            counts["fork"] += repeats * work.get("kernel", 0)
    return counts


def _repeats(setting: Setting, chunk: int) -> float:
    return setting.chance if chunk == 1 else slowest_of(chunk) if setting.uneven else 1


def xla_work(job: Job, shard: int, chunk: int, cores: int) -> Counts:
    """The work of one device on its `shard`. `cores` is 1 unless it is the only device."""
    chunks, (inputs, outputs, sums) = ceil_div(shard, chunk), _sizes(job, shard)
    # The devices end at different times, the more so the fewer chunks they have.
    repeats = chunks + 0.5 * (job.root.cost.uneven and cores == 1)
    counts = {kind: repeats * count for kind, count in _of_chunk(job, chunk, cores).items()}
    scratch = chunk * max((x.working_bytes for x in job.cost.work), default=0)
    counts["scratch page"] = scratch * (scratch > _MAPPED_BYTES)
    counts["page"] = outputs * (outputs > _MAPPED_BYTES)
    counts["byte"] = (inputs + outputs) / _gain(cores, _MEMORY)
    if chunks > 1:
        counts |= {"chunk": chunks, "chunk byte": inputs + 2 * outputs + chunks * sums}
    return counts


def xla_counts(job: Job, rows: int, devices: int, chunk: int, in_trace: bool) -> Counts:
    cores = _cpu.usable_cores()
    counts = xla_work(job, ceil_div(rows, devices), chunk, cores if devices == 1 else 1)
    if reused := _reused_bytes(job):  # which XLA need not copy, nor find new pages for
        counts["byte"] -= 2 * reused / _gain(cores, _MEMORY)
        counts["page"] = max(counts["page"] - reused, 0)
    if job.is_program and "trip" in counts:
        counts = {
            kind: count * (1 if kind in _IN_LIBRARIES else _IN_PROGRAMS)
            for kind, count in counts.items()
        }
    if devices == 1:
        if in_trace and chunk >= rows:  # XLA fuses the map with the steps around it
            counts["byte"] = counts["page"] = 0
        return counts | _of_calling(job, in_trace)
    slowdown = devices / _gain(devices, _APART)
    counts = {kind: slowdown * count for kind, count in counts.items()}
    _, outputs, sums = _sizes(job, rows)
    starting = {
        "device": devices,
        "array on devices": devices * (len(job.inputs) + len(job.outputs)),
    }
    calling = _of_calling(job, in_trace, **{"collective": devices} if in_trace else starting)
    return counts | calling | {"joined byte": outputs + devices * sums}


def is_in_large_products(job: Job, rows: int, chunk: int) -> bool:
    """Whether XLA spends nearly all of its time in products that its library runs at the peak."""
    counts = xla_work(job, rows, chunk, 1)
    products = {kind: counts.get(kind, 0) for kind in ("product", "own product")}
    matrices = ("library", "matrices", "small matrices", "small stack")
    is_large = sum(products.values()) >= _LARGE_PRODUCT * sum(counts.get(x, 0) for x in matrices)
    return (
        is_large
        and "library" in counts
        and seconds(XLA, products) > _NEARLY_ALL * seconds(XLA, counts)
    )


def _reused_bytes(job: Job) -> int:
    """Those of the donated inputs that outputs are like."""
    given = collections.Counter(x[:2] for x in itertools.compress(job.inputs, job.donated))
    both = given & collections.Counter(x[:2] for x in job.outputs)
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in both.elements())


def hidden_counts(work: Counts, rows: int, cores: int) -> Counts:
    """XLA's counts for a row's `work` in the compiler's graph, where the jaxpr is opaque."""
    return {
        kind: count * rows / _gain(min(cores, rows), _LIGHT_OPERATION)
        for kind, count in work.items()
    }


@kept_with_job
def rough_seconds(job: Job, rows: int) -> float:
    """The time of XLA on one core, for what needs only its order of magnitude."""
    root, chunk = job.root, min(max(rows, 1), 256)
    return job.effort * seconds(XLA, xla_work(root, max(rows, 1), chunk, 1))


def kernel_counts(tally: Tally, lanes: int, rows: int, threads: int) -> Counts:
    """The counts of a kernel's own code, on the thread that ends last."""
    groups = ceil_div(rows, lanes)
    blocks = tally.blocks(groups, threads)
    busy = min(threads, blocks)
    slowdown = busy / _gain(busy, _APART)
    parts = (
        (tally.once, 1),
        (tally.block, blocks / math.sqrt(busy) if tally.block_ratio else 1),
        (tally.group, ceil_div(groups, busy) * slowdown),
        (tally.spread, ceil_div(groups, busy) * slowdown / _gain(threads // busy, _SPREAD)),
    )
    counts: Counts = collections.defaultdict(float)
    for part, times in parts:
        for kind, count in part.items():
            counts[kind] += times * count
    return counts


def program_seconds(time: Time, threads: int) -> float:
    return time.serial + time.spread / _gain(threads, _SPREAD)


def around_kernel(job: Job, rows: int, threads: int, in_trace: bool, scratch: int = 0) -> Counts:
    """What any kernel costs besides its own code: the call, its threads, and memory."""
    inputs, outputs, _ = _sizes(job, rows)
    waking = {"inner waking" if in_trace else "waking": math.log2(threads) + (threads - 1) / 16}
    # A callback takes as long as on XLA, whatever the guess is.
    calls = [(x.own, work["callback"]) for x, work in job.cost.work.items() if "callback" in work]
    return _of_calling(job, in_trace, **waking) | {
        "callback": sum(count for _, count in calls),
        "called row": sum(count * (rows if own else 1) for own, count in calls),
        "byte": (inputs + outputs) / _gain(threads, _MEMORY),
        "page": sum(x for x in (scratch, outputs) if x > _MAPPED_BYTES) / _gain(threads, _MEMORY),
    }
