"""Auto against `jit(vmap)` and against every other choice, on the programs that were not fitted."""

import functools
import statistics
import sys

import jax
from corpus import CORPUS, HELD_OUT, jit_vmap
from timing import milliseconds, print_table, race, ratio, seconds

import parajax

OTHERS = {
    "simd": {"engine": "simd"},
    "row": {"engine": "row"},
    "whole": {"engine": "xla", "chunk_size": None},
    **{f"chunk {size}": {"engine": "xla", "chunk_size": size} for size in (1, 16, 256)},
}


def _measure(name, others):
    program = CORPUS[name]()
    runs = {"jit(vmap)": program.run(jit_vmap), "auto": program.run(parajax.vmap)}
    program.check(f"auto on {name}", runs["auto"](), runs["jit(vmap)"]())
    ours = seconds(runs["auto"])
    for label, options in others.items():
        run = program.run(functools.partial(parajax.vmap, **options))
        try:
            jax.block_until_ready(run())
        except ValueError:  # the engine refuses the program
            continue
        if seconds(run) < 1.5 * ours:  # or else it cannot be the best
            runs[label] = run
    times = race(runs, budget=0.5)
    best = max(times, key=lambda label: ratio(times, "auto", label))
    rival = statistics.median(times["jit(vmap)"])
    return [
        name,
        milliseconds(times["auto"]),
        ratio(times, "jit(vmap)", "auto"),
        best,
        ratio(times, "auto", best),
    ], rival


def main(names=HELD_OUT, others=OTHERS):
    rows, slow = [], []
    for name in sorted(set(names) & set(CORPUS)):
        row, rival = _measure(name, others)
        print(*row, file=sys.stderr, flush=True)
        rows.append(row)
        slow += [row[2]] * (rival >= 1e-3)
        jax.clear_caches()
    means = [statistics.geometric_mean(row[i] for row in rows) for i in (2, 4)]
    header = [
        "Program",
        "ms",
        "Times as fast as jit(vmap)",
        "Best choice",
        "Our time over the best",
    ]
    print_table(header, [*rows, ["Geometric mean", "", means[0], "", means[1]]])
    print(f"The worst of those that take jit(vmap) 1 ms or more: {min(slow):.2f}")
