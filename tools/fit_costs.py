"""Fit the cost model to the corpus, and write src/parajax/_compiler/_cost/_fitted.py.

    python tools/fit_costs.py time build/times.json   times each way to run each program
    python tools/fit_costs.py fit build/*.json        fits the prices, and reports on the choices

Each file is for one machine and one version of JAX. XLA has one set of prices before 0.12 and one
from then on, so give a file for each. `recount` follows a change to the model's counts.

Where a program repeats its map or has a loop of unknown length, only the ratios between its times
mean anything, so a factor for each such program is fitted too. `make bench ARGS=auto` judges the
result on other programs.
"""

import argparse
import functools
import importlib
import json
import re
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import scipy.optimize
from first_prices import GUESSES, MEASURED

import parajax
from parajax._base import _cpu
from parajax._compiler._llvm import _target
from parajax._core import _choice, _chunk_size, _engines, _model

ROOT = Path(__file__).parent.parent
TARGET = ROOT / "src/parajax/_compiler/_cost/_fitted.py"
sys.path.insert(0, str(ROOT / "benchmarks"))

CHUNKS = 1, 16, 256, 4096, None  # each on all devices; None is a whole shard
PULL = 0.5  # of a guess on its price's logarithm, against that of one error
REGRET = 1.5  # the same, of expecting a slower way to beat the fastest
PROMISE = 4  # the same, of expecting a gain over `jit(vmap)` where there is a loss


def corpus():
    """Importing it starts JAX."""
    return importlib.import_module("corpus")


def seconds(call):
    """The least of a few times, which a busy machine disturbs least."""
    times = []
    while not times or (len(times) < 30 and sum(times) < 0.12):
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return min(times)


def largest_job(program):
    """The job of a program that has the most work, with its rows and its context."""
    found, choose = [], _choice.choose

    def spy(job, rows, context, *args):
        found.append((job, rows, context))
        return choose(job, rows, context, *args)

    with (
        mock.patch.object(_choice, "choose", spy),
        mock.patch.object(_engines, "make_machine_code"),
    ):
        if program.jitted:
            jax.jit(program.run(functools.partial(parajax.vmap, engine="xla"))).lower()
        else:
            program.run(lambda *args, **axes: parajax.vmap(*args, **axes, engine="xla").plan)()
    return max(found, key=lambda x: x[0].effort)


def ways_of(program):
    """For each way to run a program: its options, and its counts with the prices that they take."""
    job, rows, context = largest_job(program)
    cores, ways = min(_cpu.usable_cores(), rows), {}

    def on_xla(devices, chunk):
        counts = _model.xla_counts(job, rows, devices, chunk, program.jitted)
        hidden = _engines.compiler_of(job, forced=True).plain_work() if job.cost.opaque else {}
        return [(_model.XLA, counts | _model.hidden_counts(hidden, rows, cores))]

    ways["whole"] = {"counts": on_xla(1, rows)}
    shard, most = -(-rows // cores), _chunk_size.matrix_limit(job, "cpu")
    for chunk in {min(x or shard, shard) for x in CHUNKS} if rows > 1 else ():
        if chunk <= most and not job.cost.matrix_stacks:
            options = {"engine": "xla", "chunk_size": chunk}
            ways[f"chunk {chunk}"] = {"options": options, "counts": on_xla(cores, chunk)}
    for engine in ("simd", "row") if rows > 1 else ("row",):
        option = _choice.estimates(job, rows, context, _choice.thread_counts(context))[engine]
        threads, compiler = option.workers, _engines.compiler_of(job, forced=True)
        kernel = compiler.kernel(engine, rows, threads=threads, lanes=option.lanes)
        lanes, tally = option.lanes.total, compiler.estimates(engine, rows, threads)[option.lanes]
        around = _model.around_kernel(
            job, rows, threads, program.jitted, kernel.scratch.total(threads)
        )
        ways[engine] = {
            "options": {"engine": engine},
            "threads": threads,
            "counts": [
                ("written", _model.kernel_counts(kernel.tally, kernel.lanes, rows, threads)),
                ("kernel", around),
            ],
            "estimate": [
                (engine, _model.kernel_counts(tally, lanes, rows, threads)),
                ("kernel", around),
            ],
        }
    return {"is_whole": job.root.cost.bounded and not program.jitted, "ways": ways}


def measure(records, save, pattern, *, timed=True):
    for name, make in corpus().CORPUS.items():
        if not re.search(pattern, name) or (not timed and name not in records):
            continue
        program = make()
        with jax.enable_x64(program.x64):
            record = {"seconds": records.get(name, {}).get("seconds", {}), **ways_of(program)}
        missing = [x for x in record["ways"] if x not in record["seconds"]] if timed else []
        for label in missing:
            options = record["ways"][label].get("options")
            call = program.run(
                functools.partial(parajax.vmap, **options) if options else corpus().jit_vmap
            )
            jax.block_until_ready(call())
            record["seconds"][label] = seconds(call)
        records[name] = record
        print(name, {k: float(f"{1e3 * t:.3g}") for k, t in record["seconds"].items()}, flush=True)
        save()
        jax.clear_caches()


class Problem:
    """All timed ways as a matrix of counts, with a column for each price."""

    def __init__(self, files):
        self.names = [(table, kind) for table, own in GUESSES.items() for kind in sorted(own)]
        self.guesses = np.array([GUESSES[table][kind] for table, kind in self.names], float)
        columns, self.labels, lines, times = {x: i for i, x in enumerate(self.names)}, [], [], []
        self.pulls = np.array([PULL * (30 if kind in MEASURED else 1) for _, kind in self.names])
        self.programs = []  # each with its name, its rows of the matrix, and whether it is whole
        for file in files:
            for name, record in file["programs"].items():
                first = len(lines)
                for label, way in record["ways"].items():
                    for key in ("counts", "estimate"):
                        if key in way and label in record["seconds"]:
                            lines.append(line := np.zeros(len(columns)))
                            for table, counts in way[key]:
                                for kind, count in counts.items():
                                    line[columns[table, kind]] += count
                            self.labels.append(label if key == "counts" else f"{label}, estimated")
                            times.append(record["seconds"][label])
                self.programs.append((name, slice(first, len(lines)), record["is_whole"]))
        self.counts, self.times = 1e-9 * np.array(lines), np.array(times)

    def residuals(self, changes):
        expected = np.log(self.counts @ (self.guesses * np.exp(changes)))
        errors, times = [self.pulls * changes], np.log(self.times)
        for _, own, is_whole in self.programs:
            # An error matters less in a way that is far from being the fastest.
            off, weights = expected[own] - times[own], 1 / (1 + (times[own] - times[own].min()) / 2)
            errors.append(weights * (off - (0 if is_whole else np.average(off, weights=weights))))
            losses, best = times[own] - times[own].min(), times[own].argmin()
            errors.append(
                REGRET
                * losses.clip(0, 0.7)
                * np.maximum(expected[own][best] - expected[own] + 0.1, 0)
            )
            losses = np.clip(times[own] - times[own][0], 0, 0.3)
            errors.append(PROMISE * losses * np.maximum(expected[own][0] - expected[own], 0))
        return np.concatenate(errors)

    def report(self, prices):
        expected, losses, gains, errors = self.counts @ prices, {}, {}, []
        for i in (i for i, label in enumerate(self.labels) if "," in label):
            expected[i - 1] = _choice.combined(expected[i - 1], expected[i])
        for number, (name, own, is_whole) in enumerate(self.programs):
            ways = [i for i in range(own.start, own.stop) if "," not in self.labels[i]]
            chosen = min(ways, key=lambda i: expected[i] * (_choice.MARGIN if i > own.start else 1))
            label = f"{name} on {self.labels[chosen]}", number
            losses[label] = self.times[chosen] / self.times[own].min()
            gains[label] = self.times[own.start] / self.times[chosen]
            errors += [abs(np.log(expected[chosen] / self.times[chosen]))] * is_whole
        mean = statistics.geometric_mean(losses.values())
        print(f"The choice takes {mean:.3f} times the best way's time. At worst:")
        print(
            *(f"  {x[0]}: {losses[x]:.2f}" for x in sorted(losses, key=losses.get)[:-13:-1]),
            sep="\n",
        )
        print("Its speed over jit(vmap) is at worst:")
        print(*(f"  {x[0]}: {gains[x]:.2f}" for x in sorted(gains, key=gains.get)[:6]), sep="\n")
        print(
            f"Nine in ten estimates are within a factor of {np.exp(np.quantile(errors, 0.9)):.2f}."
        )


def fit(files):
    problem = Problem(files)
    start = np.zeros(len(problem.names))
    found = scipy.optimize.least_squares(
        problem.residuals, start, loss="soft_l1", f_scale=0.5, ftol=1e-5
    )
    prices = problem.guesses * np.exp(found.x)
    write(dict(zip(problem.names, prices, strict=True)), [file["machine"] for file in files])
    problem.report(prices)


def write(prices, sources):
    lines = [
        '"""The cost model\'s prices. tools/fit_costs.py writes this file.',
        "",
        "They were fitted to times on each of these, as LLVM calls them:",
        "",
        *(f"- {source}" for source in sources),
        '"""',
        "",
        "NANOSECONDS: dict[str, dict[str, float]] = {",
    ]
    for table in GUESSES:
        own = ((kind, float(f"{x:.3g}")) for (name, kind), x in prices.items() if name == table)
        lines += [f'    "{table}": {{', *(f'        "{kind}": {x},' for kind, x in own), "    },"]
    TARGET.write_text("\n".join([*lines, "}", ""]))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=["time", "recount", "fit"])
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--only", default="", help="a regular expression for the programs' names")
    arguments = parser.parse_args()
    if arguments.action == "fit":
        fit([json.loads(path.read_text()) for path in arguments.files])
        return
    if len(arguments.files) > 1:
        parser.error(f"`{arguments.action}` takes one file")
    parajax.use_cpu_devices()
    (path,), host = arguments.files, _target.host()
    source = (
        f"{_cpu.usable_cores()} cores of {host.name} with {8 * host.vector_bytes}-bit vectors, "
        f"and JAX {jax.__version__}"
    )
    file = json.loads(path.read_text()) if path.exists() else {"machine": source, "programs": {}}
    if file["machine"] != source:
        parser.error(f"{path} is for {file['machine']}, and this is {source}; name another file")
    path.parent.mkdir(parents=True, exist_ok=True)
    save = lambda: path.write_text(json.dumps(file))  # noqa: E731
    measure(file["programs"], save, arguments.only, timed=arguments.action == "time")


if __name__ == "__main__":
    main()
