"""What calls cost besides their work, and speed beside an earlier release or without set-up.

`python benchmarks/overhead.py [main] [calls] [loop] [setup] [release]` runs those parts. Each
contender has a process of its own.
"""

import concurrent.futures
import contextlib
import functools
import io
import itertools
import multiprocessing
import statistics
import subprocess
import sys
import tarfile
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from isolation import in_new_process
from rivals import SCRATCH
from timing import print_table, race, ratio, seconds

LAST_RELEASE = "3869dfb"


@functools.cache
def _source(commit):
    """A release's source from this checkout's history, or None if that is not at hand."""
    archive = subprocess.run(["git", "archive", commit, "src"], capture_output=True, check=False)
    if archive.returncode:
        return None
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(SCRATCH / commit, filter="data")
    return str(SCRATCH / commit / "src")


def _load(source, devices):
    """parajax from `source`. `devices` is a number, None for one for each core, or False."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "parajax"]:
        del sys.modules[name]
    sys.path[:0] = [source] if source else []
    import parajax

    if devices is not False:
        parajax.use_cpu_devices(devices)


def _in_child(source, devices, measure, *args):
    _load(source, devices)
    return measure(sys.modules["parajax"], *args)


def _sweep():
    from workloads import van_der_pol

    return jax.vmap(van_der_pol().row)


def _new_sizes(parajax, options):
    """The time for 20 more batch sizes, in first calls."""
    func, x = parajax.parallelize(_sweep(), **options), np.linspace(0.1, 3, 2000, dtype="f4")
    first = seconds(lambda: func(x[:1000]))
    return sum(seconds(lambda n=n: func(x[:n])) for n in range(1047, 2000, 50)) / first


def _halvings(x):
    return jax.lax.while_loop(lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))[1]


def _memory(parajax, options):
    """Megabytes after 1,000 batch sizes, less those after 10."""
    func, used = parajax.parallelize(jax.vmap(_halvings), **options), []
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


def _small_calls(parajax):
    x, leaves = jnp.ones(8), {i: jnp.ones(8) for i in range(50)}
    double = functools.partial(jax.tree.map, lambda x: 2 * x)
    return {
        "A call with 1 leaf": functools.partial(parajax.parallelize(double), x),
        "A call with 1 leaf of 1,000 rows": functools.partial(
            parajax.parallelize(double), jnp.ones(1000)
        ),
        "A call with 1 leaf of 1,001 rows": functools.partial(
            parajax.parallelize(double), jnp.ones(1001)
        ),
        "A call with 50 leaves": functools.partial(parajax.parallelize(double), leaves),
        "A call on the SIMD engine": functools.partial(parajax.vmap(jnp.sin, engine="simd"), x),
        "A call with a while_loop": functools.partial(parajax.vmap(_halvings), x),
        "vectorize on a small grid": functools.partial(
            parajax.vectorize(lambda a, b: a * b, max_devices=None), x[:, None], x
        ),
        "jit with 1 leaf": functools.partial(jax.jit(double), x),
        "jit with 1 leaf of 1,000 rows": functools.partial(jax.jit(double), jnp.ones(1000)),
        "jit with 50 leaves": functools.partial(jax.jit(double), leaves),
    }


def _calls(parajax):
    """Microseconds for each kind of small call."""
    runs = _small_calls(parajax)
    for run in runs.values():
        run()
    return {f"{k}, us": 1e6 * statistics.median(x) for k, x in race(runs, budget=2).items()}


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
    if _source(LAST_RELEASE):
        columns["Release 0.1"] = _column(_source(LAST_RELEASE), {})
    rows = [[name, *(x.get(name, "") for x in columns.values())] for name in columns["Default"]]
    print_table(["Measure", *columns], rows)


_current = {}  # in a contender's process: the call to time, and how often to repeat it


def _workloads():
    from fields import FIFTEEN
    from solvers import SOLVERS

    return {"fifteen": FIFTEEN, "solvers": SOLVERS}


def _names(group):
    parajax = sys.modules["parajax"]
    return list(_small_calls(parajax) if group == "calls" else _workloads()[group])


def _prepare(group, name):
    """Make `name` the current call, and return its engine."""
    warnings.filterwarnings("ignore", "JAX has only one device")
    parajax, engine = sys.modules["parajax"], ""
    jax.config.update("jax_enable_x64", False)
    if group == "calls":
        run = _small_calls(parajax)[name]
    else:
        workload = _workloads()[group][name]()
        jax.config.update("jax_enable_x64", workload.x64)
        arguments, func = (workload.batch,), parajax.parallelize(jax.vmap(workload.row))
        if workload.weights is not None:
            axes, arguments = (None, 0), (workload.weights, workload.batch)
            func = parajax.parallelize(jax.vmap(workload.row, axes), in_axes=axes, out_axes="mean")
        engine = func.plan(*arguments).engine
        timed = func if workload.weights is None else jax.jit(jax.grad(func))
        run = functools.partial(timed, *arguments)
    seconds(run)
    _current.update(run=run, calls=max(1, int(0.03 / seconds(run, 3))))
    return engine


def _time():
    return seconds(_current["run"], _current["calls"])


def _side_by_side(groups, contenders, rounds=15):
    """How many times as fast the first contender is. Their processes take turns."""
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pools = {
            name: stack.enter_context(
                concurrent.futures.ProcessPoolExecutor(1, spawn, _load, setup)
            )
            for name, setup in contenders.items()
        }
        first, second = pools
        for group in groups:
            table = []
            for name in pools[first].submit(_names, group).result():
                engines = [pool.submit(_prepare, group, name) for pool in pools.values()]
                engine, times = [x.result() for x in engines][0], {first: [], second: []}  # noqa: RUF015
                for round_ in range(rounds):
                    for contender in list(pools)[:: -1 if round_ % 2 else 1]:
                        times[contender].append(pools[contender].submit(_time).result())
                taken = f"{1e3 * statistics.median(times[first]):.3g}"
                table.append([name, engine, taken, ratio(times, second, first)])
            for engine in sorted({row[1] for row in table} - {""}):
                mean = statistics.geometric_mean(row[3] for row in table if row[1] == engine)
                table.append(["Geometric mean", engine, "", mean])
            print_table([group, "Engine", "ms", f"Speed, {first} over {second}"], table)


def setup():
    _side_by_side(["fifteen"], {"no set-up": (None, False), "use_cpu_devices()": (None, None)})


def release(groups=("fifteen", "solvers", "calls")):
    _side_by_side(groups, {"now": (None, None), "0.1": (_source(LAST_RELEASE), None)})


def calls():
    release(["calls"])


def _passes(parajax):
    """Microseconds for a pass of a Python loop that maps a function anew, under both `vmap`s."""
    x, points = jnp.linspace(0, 1, 1000), jnp.ones((1000, 3))
    weights = itertools.cycle([jnp.arange(3.0) + i for i in range(100)])

    def step(_, y):
        return 0.99 * y + jnp.sin(y)

    def changing(vmap):
        w = next(weights)
        return vmap(lambda point: point @ w)(points)

    cases = {
        "`2 * sin(x) + 1`": lambda vmap: vmap(lambda x: 2 * jnp.sin(x) + 1)(x),
        "A loop of 100 steps": lambda vmap: vmap(lambda x: jax.lax.fori_loop(0, 100, step, x))(x),
        "A product with a changing array that it closes over": changing,
    }
    table = []
    for name, case in cases.items():
        runs = {x.__name__: functools.partial(case, x.vmap) for x in (parajax, jax)}
        for run in runs.values():
            run()
        times = race(runs, budget=2)
        medians = (round(1e6 * statistics.median(x)) for x in times.values())
        table.append([name, *medians, ratio(times, "jax", "parajax")])
    return table


def loop():
    table = in_new_process(_in_child, None, False, _passes)
    print_table(["Function", "parajax.vmap, us", "jax.vmap, us", "Speed"], table)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["main"]:
        {"main": main, "calls": calls, "loop": loop, "setup": setup, "release": release}[part]()
