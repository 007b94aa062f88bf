"""What calls cost besides their work, now and in the first release. Each has a fresh process."""

import functools
import io
import statistics
import subprocess
import sys
import tarfile
import time

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from isolation import in_new_process
from rivals import SCRATCH
from timing import print_table, race, seconds

FIRST_RELEASE = "3dc6786"


@functools.cache
def _first_release():
    """Its source from this checkout's history, or None if that is not at hand."""
    archive = subprocess.run(
        ["git", "archive", FIRST_RELEASE, "src"], capture_output=True, check=False
    )
    if archive.returncode:
        return None
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(SCRATCH / FIRST_RELEASE, filter="data")
    return str(SCRATCH / FIRST_RELEASE / "src")


def _in_child(source, devices, measure, *args):
    for name in [name for name in sys.modules if name.partition(".")[0] == "parajax"]:
        del sys.modules[name]
    sys.path[:0] = [source] if source else []
    import parajax

    parajax.use_cpu_devices(devices)
    return measure(parajax, *args)


def _sweep():
    from workloads import van_der_pol

    return jax.vmap(van_der_pol().row)


def _new_sizes(parajax, options):
    """The time for 20 more batch sizes, in first calls."""
    func, x = parajax.parallelize(_sweep(), **options), np.linspace(0.1, 3, 2000, dtype="f4")
    first = seconds(lambda: func(x[:1000]))
    return sum(seconds(lambda n=n: func(x[:n])) for n in range(1047, 2000, 50)) / first


def _memory(parajax, options):
    """Megabytes after 1,000 batch sizes, less those after 10."""

    def row(x):
        return jax.lax.while_loop(lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))[1]

    func, used = parajax.parallelize(jax.vmap(row), **options), []
    for sizes in (range(1000, 1010), range(1010, 2000)):
        for size in sizes:
            func(np.arange(size, dtype="f4"))
        used.append(psutil.Process().memory_info().rss / 1e6)
    return used[1] - used[0]


def _stream(parajax, options):
    start = time.perf_counter()
    parajax.stream(_sweep(), progress=False, **options)(
        np.linspace(0.1, 3, 4000, dtype="f4")
    ).collect()
    return time.perf_counter() - start


def _calls(parajax):
    """Microseconds for each kind of small call."""
    x, leaves = jnp.ones(8), {i: jnp.ones(8) for i in range(50)}
    double = functools.partial(jax.tree.map, lambda x: 2 * x)
    runs = {
        "A call with 1 leaf, us": functools.partial(parajax.parallelize(double), x),
        "A call with 50 leaves, us": functools.partial(parajax.parallelize(double), leaves),
        "vectorize on a small grid, us": functools.partial(
            parajax.vectorize(lambda a, b: a * b, max_devices=None), x[:, None], x
        ),
        "jit with 1 leaf, us": functools.partial(jax.jit(double), x),
        "jit with 50 leaves, us": functools.partial(jax.jit(double), leaves),
    }
    for run in runs.values():
        run()
    return {name: 1e6 * statistics.median(times) for name, times in race(runs, budget=2).items()}


def _column(source, options):
    run = functools.partial(in_new_process, _in_child, source)
    few, many = (run(devices, _stream, options) for devices in (2, 32))
    return {
        "20 new batch sizes, in first calls": run(None, _new_sizes, options),
        "Growth from 10 to 1,000 batch sizes, MB": run(None, _memory, options),
        "stream on 32 devices, over its time on 2": many / few,
        **({} if options.get("engine") == "xla" else run(None, _calls)),
    }


def main():
    columns = {"Default": _column(None, {}), 'engine="xla"': _column(None, {"engine": "xla"})}
    if _first_release():
        columns["First release"] = _column(_first_release(), {})
    rows = [[name, *(x.get(name, "") for x in columns.values())] for name in columns["Default"]]
    print_table(["Measure", *columns], rows)
