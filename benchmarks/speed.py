"""`parallelize` with default options against its rivals."""

import functools
import statistics

import chart
import jax
import rivals
from held_out import HELD_OUT
from timing import check_agreement, milliseconds, print_table, race, ratio, seconds
from workloads import MAIN, OVERHEAD

import parajax


def _first_call(workload):
    """Our time for a first call, over the published package's, with nothing cached."""
    decorators = {"parajax": parajax.parallelize, "published": rivals.published().parallelize}
    times = {name: [] for name in decorators}
    while len(times["parajax"]) < (3 if sum(times["published"]) > 3 else 7):
        for name, decorate in decorators.items():
            jax.clear_caches()
            times[name].append(
                seconds(lambda d=decorate: d(jax.vmap(workload.row))(workload.batch))
            )
    return ratio(times, "parajax", "published")


def _measure(name, workload, skipped=()):
    ours = parajax.parallelize(jax.vmap(workload.row))
    others = {k: f for k, f in rivals.all_rivals(workload.row).items() if k not in skipped}
    runs = {k: functools.partial(f, workload.batch) for k, f in {"parajax": ours, **others}.items()}
    expected = runs["jit(vmap)"]()
    for contender, run in runs.items():
        check_agreement(f"{contender} on {name}", run(), expected, workload.tolerance)
    times = race(runs)
    speedups = {rival: ratio(times, rival, "parajax") for rival in others}
    return {
        "chunk": ours.plan(workload.batch).chunk_size,
        "ms": milliseconds(times["parajax"]),
        "speedups": speedups,
        "best rival": min(speedups.values()),
    }


def _report(results):
    names = list(next(iter(results.values()))["speedups"])
    extra = ["first call"] if "first call" in next(iter(results.values())) else []
    rows = [
        [
            name,
            x["chunk"],
            x["ms"],
            *(x["speedups"].get(k, "-") for k in names),
            *(x[k] for k in extra),
        ]
        for name, x in results.items()
    ]
    print_table(["Workload", "Chunk", "ms", *names, *extra], rows)


def _mean(results):
    return statistics.geometric_mean(x["speedups"]["published"] for x in results.values())


def _gradients():
    """The published package's time over ours, for the two gradients together."""
    runs = {"parajax": [], "published": []}
    for name in ("Lorenz", "gradient norms"):
        row, batch, tolerance = MAIN[name]()
        for contender, module in (("parajax", parajax), ("published", rivals.published())):
            func = module.parallelize(jax.vmap(row))
            runs[contender].append(functools.partial(jax.grad(lambda x, f=func: f(x).sum()), batch))
        check_agreement(
            f"grad of {name}", runs["parajax"][-1](), runs["published"][-1](), tolerance
        )
    times = race({name: lambda x=both: [run() for run in x] for name, both in runs.items()})
    return ratio(times, "published", "parajax")


def main(chart_path=None):
    results = {}
    for name, make in {**MAIN, **OVERHEAD}.items():
        results[name] = {**_measure(name, make()), "first call": _first_call(make())}
    print("Times as fast as each rival; first call is our time over the published package's.")
    _report(results)
    eight = {name: results[name] for name in MAIN}
    small, large = (results[name]["speedups"]["published"] for name in OVERHEAD)
    mean_target = 2.5 if jax.__version_info__ >= (0, 11) else 2.0
    at_least = [
        ("Geometric mean of the eight workloads", _mean(eight), mean_target),
        (
            "Worst workload, against its best rival",
            min(x["best rival"] for x in eight.values()),
            0.9,
        ),
        ("x**2 on 12,345 rows", small, 1.0),
        ("x**2 on 20,000,001 rows", large, 1.5),
        ("grad of Lorenz and gradient norms", _gradients(), 1.0),
    ]
    rows = [
        [name, x, f">= {target}", "yes" if x >= target else "NO"] for name, x, target in at_least
    ]
    first = max(x["first call"] for x in results.values())
    rows.append(["Slowest first call", first, "<= 1.5", "yes" if first <= 1.5 else "NO"])
    print_table(["Measure", "Result", "Target", "Met"], rows)
    if chart_path:
        chart.draw({name: x["speedups"] for name, x in eight.items()}, chart_path)


def held_out():
    # With a device on every core, these rivals hang on batched LAPACK in some versions of JAX.
    hanging = ("published", "shard_map") if (0, 10) <= jax.__version_info__ < (0, 11, 2) else ()
    results = {
        name: _measure(name, make(), hanging if name == "Gaussian process" else ())
        for name, make in HELD_OUT.items()
    }
    _report(results)
    compared = {name: x for name, x in results.items() if "published" in x["speedups"]}
    print(f"Geometric mean over the published package: {_mean(compared):.2f}")
