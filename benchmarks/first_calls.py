"""The first call of a fresh process, with JAX's compilation cache off, and with it filled."""

import functools
import importlib
import os
import statistics
import sys
import tempfile

import jax
from isolation import in_new_process
from timing import print_table, seconds, with_means
from workloads import first_rows

import parajax

FEW = 4  # rows


def _map(row, batch, ours):
    return functools.partial(parajax.vmap(row) if ours else jax.jit(jax.vmap(row)), batch)


def _solver(make, ours):
    workload = make()
    jax.config.update("jax_enable_x64", workload.x64)
    row, weights = workload.row, workload.weights
    if weights is None:
        return _map(row, workload.batch, ours)

    def plain_loss(*args):
        return jax.vmap(row, (None, 0))(*args).mean()

    loss = parajax.vmap(row, (None, 0), "mean") if ours else plain_loss
    return functools.partial(jax.jit(jax.grad(loss)), weights, workload.batch)


def _few_rows(make, ours):
    long = make()
    return _map(long.row(long.steps), first_rows(long.batch, FEW), ours)


def _whole(make, ours):
    program = make()
    return functools.partial((parajax.jit if ours else jax.jit)(program.func), *program.args)


# Tables of workloads, each with what makes the call to time. A process imports only its own.
USUAL = {"solvers.SOLVERS": _solver, "few_rows.FEW_ROWS": _few_rows, "whole_programs.WHOLE": _whole}
SLOW = {"long_programs.SLOW_TO_COMPILE": _solver}


def calls(tables=USUAL):
    """For each workload, a function from whether it is parajax's turn to the call to time."""
    found = {}
    for path, kind in tables.items():
        module, _, table = path.partition(".")
        for name, make in getattr(importlib.import_module(module), table).items():
            found[name] = functools.partial(kind, make)
    return found


def _first_call(table, name, ours, folder):
    if folder is not None:
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    call = calls(table)[name](ours)
    jax.block_until_ready(call.args)
    return seconds(call)


def compared(table, name, rounds, folder=None):
    """The seconds of each side, and the median of the ratios."""
    times = {True: [], False: []}
    for round_ in range(rounds):
        for ours in (True, False)[:: -1 if round_ % 2 else 1]:
            times[ours].append(in_new_process(_first_call, table, name, ours, folder))
    ratios = (theirs / ours for ours, theirs in zip(*times.values(), strict=True))
    return [*(f"{statistics.median(x):.2f}" for x in times.values()), statistics.median(ratios)]


def _lines(tables, rounds, *, cached):
    os.environ["PYTHONHASHSEED"] = "0"  # or NumPyro would trace another program in each process
    for table in ({path: kind} for path, kind in tables.items()):
        for name in calls(table):
            line = [name, *compared(table, name, rounds)]
            if cached:
                with tempfile.TemporaryDirectory() as folder:
                    compared(table, name, 1, folder)
                    line += compared(table, name, rounds, folder)
            print(*line, file=sys.stderr, flush=True)
            yield line


HEADER = ["parajax, s", "JAX, s", "JAX over parajax"]


def main(brief=False):
    lines = list(_lines(USUAL, 1 if brief else 3, cached=True))
    print_table(["Workload", *HEADER, *(f"{x}, cached" for x in HEADER)], with_means(lines))


def slow(brief=False):
    print_table(["Program", *HEADER], list(_lines(SLOW, 1 if brief else 3, cached=False)))
