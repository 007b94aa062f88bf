"""`parajax.vmap` on 1, 4 and 12 long rows, against `jit(vmap)`, a loop over `jit`, and C."""

import functools
import os
import sys

import jax
import numpy as np
from few_rows import FEW_ROWS
from isolation import on_one_core
from more_rows import MORE_ROWS
from rivals import c_library
from timing import (
    check_agreement,
    milliseconds,
    print_table,
    race,
    ratio,
    with_means,
)
from workloads import first_rows

import parajax

COUNTS = 1, 4, 12
IN_C = "recurrent net", "Burgers", "plate", "cluster"
TOLERANCE = 1e-3


def _each_row(batch):
    count = len(jax.tree.leaves(batch)[0])
    return [jax.tree.map(lambda x, i=i: x[i], batch) for i in range(count)]


def _loop(jitted, rows):
    """The results are left apart, so that the rival pays for no stacking."""
    return [jitted(x) for x in rows]


def _stacked(results):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)


def _measure(name, long, counts):
    """A line of the table for each number of rows."""
    row, short = long.row(long.steps), long.row(long.checked)
    ours = parajax.vmap(row)
    jitted, rows = jax.jit(row), _each_row(first_rows(long.batch, max(counts)))
    jax.block_until_ready(jitted(rows[0]))
    expected = _stacked(_loop(jitted if long.checked == long.steps else jax.jit(short), rows))
    for count in counts:
        batch = first_rows(long.batch, count)
        engine, result = ours.plan(batch).engine, jax.block_until_ready(ours(batch))
        if long.checked < long.steps:
            if not all(np.isfinite(x).all() for x in jax.tree.leaves(result)):
                raise AssertionError(f"parajax on {name} gives values that are not finite")
            # Auto might choose another engine for so little work.
            result = parajax.vmap(short, engine=engine)(batch)
        check_agreement(f"parajax on {name}", result, first_rows(expected, count), TOLERANCE)
        # Compiled without a run, since one can take seconds.
        whole = jax.jit(jax.vmap(row)).lower(batch).compile()
        runs = {
            "parajax": functools.partial(ours, batch),
            "jit(vmap)": functools.partial(whole, batch),
            "loop": functools.partial(_loop, jitted, rows[:count]),
        }
        times = race(runs, budget=1, once_over=0.4)
        gains = [ratio(times, rival, "parajax") for rival in ("jit(vmap)", "loop")]
        ms = milliseconds(times["parajax"])
        print(f"{name} x {count}: {ms} ms on {engine}, {min(gains):.2f}", file=sys.stderr)
        yield [name, count, engine, ms, *gains, min(gains)]


def _table(workloads, counts=COUNTS):
    lines = [line for name, make in workloads.items() for line in _measure(name, make(), counts)]
    print("Times as fast as each rival.")
    rivals = ["jit(vmap)", "loop over jit", "the better"]
    print_table(["Workload", "Rows", "Engine", "ms", *rivals], with_means(lines))


def main():
    _table(FEW_ROWS)


def more():
    _table(MORE_ROWS)


def one_core():
    if hasattr(os, "sched_setaffinity"):
        on_one_core(_table, FEW_ROWS, [1])
    else:
        print("This system cannot pin a process to a core.")


def _in_c(kernel, batch, shape, steps, shared):
    out = np.empty(shape, np.float32)
    kernel(batch.ctypes, out.ctypes, len(batch), steps, shared.ctypes)
    return out


def _measure_against_c(name, library):
    long, kernel = FEW_ROWS[name](), getattr(library, name.lower().replace(" ", "_"))
    ours, short = parajax.vmap(long.row(long.steps)), long.row(long.checked)
    expected = _stacked(_loop(jax.jit(short), _each_row(long.batch)))
    shared = np.asarray(long.shared)
    for count in COUNTS:
        batch, wanted = long.batch[:count], expected[:count]
        in_c = functools.partial(_in_c, kernel, np.asarray(batch), wanted.shape, shared=shared)
        engine, result = ours.plan(batch).engine, jax.block_until_ready(ours(batch))
        if long.checked < long.steps:
            result = parajax.vmap(short, engine=engine)(batch)
        check_agreement(f"parajax on {name}", result, wanted, TOLERANCE)
        check_agreement(f"C on {name}", in_c(long.checked), wanted, TOLERANCE)
        runs = {"parajax": functools.partial(ours, batch), "C": functools.partial(in_c, long.steps)}
        times = race(runs, budget=1)
        yield [name, count, engine, *map(milliseconds, times.values()), ratio(times, *runs)]


def against_c():
    library = c_library("native_few")
    lines = [line for name in IN_C for line in _measure_against_c(name, library)]
    header = ["Workload", "Rows", "Engine", "ms", "C, ms", "Our time over C's"]
    print_table(header, with_means(lines))
