"""Auto against plain JAX and against every other choice, with its estimate beside its time."""

import functools
import statistics
import sys
from unittest import mock

import jax
from corpus import CORPUS, JUDGED, LOSSES
from timing import milliseconds, print_table, race, ratio, seconds

import parajax
from parajax._core import _choice

OTHERS = {
    "simd": {"engine": "simd"},
    "row": {"engine": "row"},
    "whole": {"engine": "xla", "chunk_size": None},
    **{f"chunk {size}": {"engine": "xla", "chunk_size": size} for size in (1, 16, 256)},
}


def _first_call(run):
    """Its result, and the job, the rows and the choice with the most work."""
    found, choose = [], _choice.choose

    def spy(job, rows, *args):
        found.append((job, rows, choose(job, rows, *args)))
        return found[-1][-1]

    with mock.patch.object(_choice, "choose", spy):
        return run(), *max(found, key=lambda x: x[0].effort)


def _measure(name, program, others):
    """A line of the table, and the rival's time."""
    runs = {"rival": program.run(program.rival), "auto": program.run(parajax.vmap)}
    result, job, rows, choice = _first_call(runs["auto"])
    program.check(f"auto on {name}", result, runs["rival"]())
    ours = seconds(runs["auto"])
    for label, options in others.items():
        if (options.get("chunk_size") or 0) >= rows:
            continue
        run = program.run(functools.partial(parajax.vmap, **options))
        try:
            jax.block_until_ready(run())
        except ValueError:  # the engine refuses the program
            continue
        if seconds(run) < 1.5 * ours:  # or else it cannot be the best
            runs[label] = run
    times = race(runs, budget=0.5, once_over=0.2 + 2 * ours)
    best = max(times, key=lambda label: ratio(times, "auto", label))
    is_known = job.root.cost.bounded and not program.jitted
    return [
        name,
        choice.engine,
        milliseconds(times["auto"]),
        ratio(times, "rival", "auto"),
        best,
        ratio(times, "auto", best),
        choice.seconds / statistics.median(times["auto"]) if is_known else "",
    ], statistics.median(times["rival"])


def main(programs=JUDGED, others=OTHERS):
    rows, slow = [], []
    for name, make in programs.items():
        row, rival = _measure(name, make(), others)
        print(*row, file=sys.stderr, flush=True)
        rows.append(row)
        slow += [row[3]] * (rival >= 1e-3)
        jax.clear_caches()
    gain, loss = (statistics.geometric_mean(row[i] for row in rows) for i in (3, 5))
    header = ["Program", "Engine", "ms", "Times as fast as JAX", "Best choice"]
    header += ["Our time over the best", "Estimate over time"]
    print_table(header, [*rows, ["Geometric mean", "", "", gain, "", loss, ""]])
    print(f"The worst of those that take JAX 1 ms or more: {min(slow):.2f}")
    errors = [max(row[-1], 1 / row[-1]) for row in rows if row[-1]]
    print(f"{sum(x <= 3 for x in errors)} of {len(errors)} estimates are within a factor of 3.")


def losses():
    main({name: CORPUS[name] for name in LOSSES}, {x: OTHERS[x] for x in ("simd", "row")})
