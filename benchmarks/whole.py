"""`parajax.jit` against `jax.jit`, against one thread, against C, and against `parajax.vmap`."""

import functools
import statistics
import sys

import jax
import numpy as np
from fields import FIFTEEN
from rivals import c_library
from solvers import SOLVERS
from timing import (
    check_agreement,
    check_distribution,
    milliseconds,
    print_table,
    race,
    ratio,
    with_means,
)
from whole_programs import WHOLE

import parajax

SCALING = "fluid", "liquid", "multigrid"


def _measure(name, program):
    funcs = {
        "ours": parajax.jit(program.func),
        "one": parajax.jit(program.func, max_devices=1),
        "jax": jax.jit(program.func),
    }
    plan = funcs["ours"].plan(*program.args)
    checked = funcs["ours"], funcs["jax"]
    if program.short is not None:
        checked = parajax.jit(program.short), jax.jit(program.short)
    check_agreement(name, *(x(*program.args) for x in checked), program.tolerance)
    runs = {label: functools.partial(func, *program.args) for label, func in funcs.items()}
    results = {label: run() for label, run in runs.items()}
    if funcs["one"].plan(*program.args).engine == plan.engine:
        check_agreement(f"{name} on one thread", results["one"], results["ours"], 0)
    times = race(runs, budget=2)
    row = [name, plan.engine, milliseconds(times["ours"])]
    row += (ratio(times, rival, "ours") for rival in ("jax", "one"))
    print(*row, file=sys.stderr, flush=True)
    return row


def _table(programs):
    rows = [_measure(name, make()) for name, make in programs.items()]
    header = ["Program", "Engine", "ms", "Times as fast as jax.jit", "As fast as one thread"]
    print_table(header, with_means(rows))
    return rows


def main():
    scaling = [row[-1] for row in _table(WHOLE) if row[0] in SCALING]
    print(f"{', '.join(SCALING)}: {statistics.geometric_mean(scaling):.2f} times one thread")


def unseen():
    from unseen_programs import UNSEEN

    _table(UNSEEN)


def against_c():
    library = c_library("native_whole")

    def fluid(f, solid):
        library.fluid(f.ctypes, solid.ctypes, (out := np.empty_like(f)).ctypes, 100)
        return out

    def liquid(x, v, rebuilds=10):
        library.liquid((x := x.copy()).ctypes, (v := v.copy()).ctypes, rebuilds)
        return x, v

    def multigrid(f):
        library.multigrid(f.ctypes, (out := np.empty_like(f)).ctypes, 20)
        return out

    rows = []
    for in_c in (fluid, liquid, multigrid):
        program = WHOLE[name := in_c.__name__]()
        ours, args = parajax.jit(program.func), list(map(np.asarray, program.args))
        options = program.short.keywords if program.short else {}
        expected = jax.jit(program.short or program.func)(*program.args)
        check_agreement(f"C on {name}", in_c(*args, **options), expected, program.tolerance)
        runs = {"ours": functools.partial(ours, *program.args), "C": functools.partial(in_c, *args)}
        runs["ours"]()
        times = race(runs, budget=3)
        rows.append([name, *(milliseconds(times[x]) for x in runs), ratio(times, "ours", "C")])
    print_table(["Program", "ms", "C, ms", "Our time over C's"], with_means(rows))


def calls():
    x, rows = jax.numpy.ones(8), []
    for engine in ("auto", "row"):
        funcs = {"ours": parajax.jit(jax.numpy.sin, engine=engine), "jax": jax.jit(jax.numpy.sin)}
        runs = {label: functools.partial(func, x) for label, func in funcs.items()}
        for run in runs.values():
            run()
        times = race(runs, budget=2).values()
        rows.append([funcs["ours"].plan(x).engine, *(1e6 * statistics.median(x) for x in times)])
    print_table(["Engine", "Microseconds for a call", "Under jax.jit"], rows)


def _as_programs(workload):
    """The workload with `jax.vmap` under `parajax.jit`, and with `parajax.vmap`."""
    row, weights = workload.row, workload.weights
    if weights is None:
        return parajax.jit(jax.vmap(row)), parajax.vmap(row)
    found = parajax.jit(jax.grad(lambda *args: jax.vmap(row, (None, 0))(*args).mean()))
    told = jax.jit(jax.grad(parajax.vmap(row, (None, 0), "mean")))
    return functools.partial(found, weights), functools.partial(told, weights)


def found_maps():
    rows = []
    for name, make in (FIFTEEN | SOLVERS).items():
        workload = make()
        with jax.enable_x64(workload.x64):
            found, told = (functools.partial(x, workload.batch) for x in _as_programs(workload))
            if workload.short_row:
                check_distribution(name, found(), told())
                short = _as_programs(workload._replace(row=workload.short_row))
                results = (func(workload.batch) for func in short)
                check_agreement(name, *results, workload.tolerance)
            else:
                check_agreement(name, found(), told(), workload.tolerance, workload.checked_rows())
            times = race({"found": found, "told": told}, budget=0.7)
        rows.append([name, milliseconds(times["found"]), ratio(times, "told", "found")])
        jax.clear_caches()
    print_table(["Workload", "ms", "Times as fast as parajax.vmap"], with_means(rows))
