"""Rows times a shared matrix, against XLA and against what the cores can do at most."""

import ctypes
import functools

import jax
import jax.numpy as jnp
import numpy as np
from rivals import c_library, threads
from solvers import training_step
from timing import check_agreement, milliseconds, print_table, race, ratio
from workloads import normal

import parajax

SIZE = 512
# About 10 ms, beside which waking the threads takes no time.
PEAK_STEPS = 5_000_000


def _peak():
    """A call that does nothing but multiply and add, and its operations on all cores."""
    kernel = c_library("native_few").peak
    kernel.restype = ctypes.c_double
    # With halves the sums tend to 1, and so never become slow or infinite.
    run = functools.partial(kernel, np.full(48, 0.5, np.float32).ctypes, PEAK_STEPS)
    return run, run() * threads()


def _checked(runs):
    expected = runs["jit(vmap)"]()
    for name, run in runs.items():
        check_agreement(name, run(), expected, 1e-3)
    return runs


def _shared_matrix():
    args, axes = (normal(70, SIZE, SIZE), normal(71, SIZE, SIZE)), (0, None)
    funcs = {x: parajax.vmap(jnp.matmul, axes, engine=x) for x in ("auto", "simd", "row")}
    engines = {name: func.plan(*args).engine for name, func in funcs.items()}
    funcs["jit(vmap)"] = jax.jit(jax.vmap(jnp.matmul, axes))
    runs = _checked({name: functools.partial(func, *args) for name, func in funcs.items()})
    peak, operations = _peak()
    times = race({**runs, "peak": peak}, budget=4)
    lines = []
    for name in runs:
        share = 2 * SIZE**3 / operations * ratio(times, "peak", name)
        gain = ratio(times, "jit(vmap)", name)
        lines.append([name, engines.get(name, ""), milliseconds(times[name]), f"{share:.0%}", gain])
    rate = operations / np.median(times["peak"]) / 1e9
    print(f"{SIZE} rows times {SIZE} x {SIZE}. The peak of {threads()} cores is {rate:.0f} GFLOPS.")
    print_table(["Option", "Engine", "ms", "Share of the peak", "Times as fast as XLA"], lines)


def _training_step():
    workload = training_step()

    def step(vmap):
        losses = vmap(workload.row, (None, 0))
        gradient = jax.jit(jax.grad(lambda weights, batch: losses(weights, batch).mean()))
        return functools.partial(gradient, workload.weights, workload.batch)

    times = race(_checked({"parajax": step(parajax.vmap), "jit(vmap)": step(jax.vmap)}), budget=2)
    print(
        f"The training step takes {milliseconds(times['parajax'])} ms, and is "
        f"{ratio(times, 'jit(vmap)', 'parajax'):.2f} times as fast as under jit(vmap)."
    )


def main():
    _shared_matrix()
    _training_step()
