"""A few minutes of measurements that need no compiler and no download, as tables to post."""

import functools
import time

import jax
import jax.numpy as jnp
import rivals
import speed
from few_rows import FEW_ROWS
from fields import FIFTEEN
from timing import check_agreement, milliseconds, print_table, race, ratio, with_means
from workloads import Workload

import parajax

# No workload starts later than this. The time for one is a small share of the two minutes left.
DEADLINE_SECONDS = 180
SCALED = "Lorenz", "Mandelbrot", "molecular forces"
MANY = "Lorenz", "Metropolis", "Mandelbrot", "Van der Pol", "epidemic", "molecular forces"
FEW = "recurrent net", "Burgers", "plate"


def _in_time(names, deadline):
    for name in names:
        if time.monotonic() < deadline:
            yield name
        else:
            print(f"No time is left for {name}.")


def _scaling(name, counts):
    workload = FIFTEEN[name]()
    # The batches are sized for two cores, and would give many cores too little to do.
    batch = jnp.concatenate([workload.batch] * min(max(counts), 64))
    funcs = {count: parajax.vmap(workload.row, max_devices=count) for count in counts}
    expected = funcs[1](batch)
    for count, func in funcs.items():
        check_agreement(f"{name} on {count} cores", func(batch), expected, workload.tolerance)
    times = race({n: functools.partial(f, batch) for n, f in funcs.items()}, budget=2, once_over=1)
    gains = [ratio(times, 1, count) for count in counts]
    return [name, f"{len(batch):,}", milliseconds(times[1]), *gains]


def _workload(name):
    if name in FIFTEEN:
        return FIFTEEN[name]()
    long = FEW_ROWS[name]()
    return Workload(long.row(long.steps), long.batch[:4])


def _comparison(name):
    workload = _workload(name)
    found = speed.measure(name, workload, speed.JAX_RIVALS, brief=True)
    columns = "Engine", "ms", "jit(vmap)", "best rival", "which"
    return [name, f"{len(workload.batch):,}", *(found[x] for x in columns)]


def main():
    deadline, cores = time.monotonic() + DEADLINE_SECONDS, rivals.threads()
    counts = [*(2**i for i in range((cores - 1).bit_length())), cores]
    lines = [_scaling(name, counts) for name in _in_time(SCALED, deadline)]
    print("How many times as fast as on one core, by the number of cores.")
    print_table(["Workload", "Rows", "One core, ms", *counts], with_means(lines))
    jax.clear_caches()
    lines = [_comparison(name) for name in _in_time(MANY + FEW, deadline)]
    print("How many times as fast as each rival, on all cores.")
    header = ["Workload", "Rows", "Engine", "ms", "jit(vmap)", "best rival", "which"]
    print_table(header, with_means(lines))
