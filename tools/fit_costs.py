"""Fit the cost model to the corpus, and write src/parajax/_compiler/_cost/_fitted.py.

    python tools/fit_costs.py time build/times.json   times each engine on each program
    python tools/fit_costs.py fit build/*.json        fits on two thirds, and reports on both parts

Each file is for one processor. `--processor avx2` makes one for that on a machine with AVX-512.

Timing is in processor seconds on one core, so a busy machine disturbs it little. Where a program
repeats its map or has a loop of unknown length, only the ratios between engines mean anything, so
a factor for each program is fitted too. `make bench ARGS=auto` judges the result on all cores.
"""

import argparse
import functools
import importlib
import json
import os
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import scipy.optimize

import parajax
from parajax._compiler._cost import _model
from parajax._compiler._llvm import _target
from parajax._core import _engines

ROOT = Path(__file__).parent.parent
TARGET = ROOT / "src/parajax/_compiler/_cost/_fitted.py"
sys.path[:0] = [str(ROOT / "benchmarks"), str(ROOT / "tests")]
os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # before XLA starts its threads
processors = importlib.import_module("processors")

# Where the corpus says little about a constant, it stays near these first guesses.
GUESSES = {
    "simd": {
        **dict.fromkeys(("plain", "math", "product", "convolution", "fourier"), 0.15),
        **dict.fromkeys(
            ("fold", "move", "slice", "sequence", "factor", "spectrum", "sort", "shared"), 0.25
        ),
        **{
            "call": 3e4,
            "inner call": 300.0,
            "byte": 0.03,
            "index": 0.6,
            "wait": 0.3,
            "spill": 0.2,
            "idle": 0.05,
        },
        **{"chirp": 0.15, "packing": 0.1, "total": 5.0},
        **{"matrix": 0.01, "matrix spill": 0.1, "transpose": 0.1, "sum": 1.0},
    },
    "row": {
        **dict.fromkeys(("plain", "math", "product", "convolution", "fourier"), 0.22),
        **dict.fromkeys(("fold", "move", "slice", "sort", "scalar", "shuffle", "sum"), 0.3),
        **dict.fromkeys(("factor", "spectrum", "sequence", "scalar math", "row"), 0.7),
        **{"gather": 0.5, "scatter": 1.2, "partition": 1.5},
        **{"call": 3e4, "inner call": 300.0, "byte": 0.03, "array": 0.4, "matrix": 0.02},
        **{"chirp": 0.15, "packing": 0.1, "total": 5.0},
    },
    "xla": {
        **dict.fromkeys(("plain", "math", "fourier", "masked", "narrow"), 0.35),
        **dict.fromkeys(
            ("fold", "move", "slice", "convolution", "small product", "factor", "index"), 1.0
        ),
        **{
            "call": 1e4,
            "inner call": 10.0,
            "byte": 0.05,
            "start": 5.0,
            "kernel": 40.0,
            "product": 0.35,
            "sort": 0.5,
        },
        **{"long fold": 1.0, "short fold": 0.5, "chirp": 0.1, "pages": 0.2},
        **{"sequence": 2.0, "spectrum": 0.5, "routine": 40.0, "matrix": 0.02, "memory": 0.1},
    },
}
# The same instructions, which `row` pays a little more for: its loops have tails and shuffles.
ALIKE = ("plain", "math", "product", "convolution", "fourier", "fold", "byte", "move")
BYTE = 0.06  # to copy one, for any engine; if it is left free, it makes up for other errors
PULL = 0.35  # of a guess on its constant's logarithm, against that of one program's error
PROMISE = 5  # the same, of a false promise


def corpus():
    """Importing it starts JAX."""
    return importlib.import_module("corpus")


def seconds(call):
    jax.block_until_ready(call())
    times = []
    while len(times) < 2 or (len(times) < 9 and sum(times) < 0.1):
        start = time.process_time()
        jax.block_until_ready(call())
        times.append(time.process_time() - start)
        if times[0] > 0.5:
            break
    return statistics.median(times)


def counts_of(program):
    """The model's counts for the largest job in a program, or None if no engine compiles it."""
    found = []

    def spy(model, rows, threads, _):
        found.append(model.counts(rows, threads, program.jitted))
        return {"xla": 0, "simd": 1, "row": 1}

    always = mock.patch.object(_engines, "_preference_for_xla", return_value=None)
    with mock.patch.object(_model.CostModel, "seconds", spy), always, jax.enable_x64(program.x64):
        jax.jit(program.run(parajax.vmap)).lower()
    return max(found, key=lambda x: estimate(x, GUESSES)["xla"], default=None)


def estimate(counts, constants):
    return {e: sum(constants[e][name] * n for name, n in own.items()) for e, own in counts.items()}


def measure(records, save):
    for name, make in corpus().CORPUS.items():
        times = records.get(name, {}).get("seconds", {})
        if times.keys() == GUESSES.keys():
            continue
        program = make()
        if (counts := counts_of(program)) is not None:
            expected = (rival := program.run(corpus().jit_vmap))()
            times["xla"] = seconds(rival)
            for engine in GUESSES.keys() - times.keys():
                call = program.run(functools.partial(parajax.vmap, engine=engine))
                program.check(f"{engine} on {name}", call(), expected)
                times[engine] = seconds(call)
        records[name] = {"counts": counts, "seconds": times}
        print(name, {engine: round(1e3 * t, 2) for engine, t in times.items()}, flush=True)
        save()
        jax.clear_caches()


def recount(records, save):
    for name, record in records.items():
        record["counts"] = counts_of(corpus().CORPUS[name]())
    save()


def false_promises(expected, times):
    """Nothing is worse than to expect an engine to beat XLA, where it does not."""
    losses = {engine: np.log(t / times["xla"]) for engine, t in times.items() if t > times["xla"]}
    promises = (np.log(expected["xla"] / expected[engine]) for engine in losses)
    return [
        PROMISE * min(loss, 0.3) * max(promise - 0.1, 0)
        for loss, promise in zip(losses.values(), promises, strict=True)
    ]


def fit(files):
    timed = [(name, x) for file in files for name, x in file["programs"].items() if x["counts"]]
    fitted = [x for name, x in timed if name not in corpus().HELD_OUT]
    names = [(engine, name) for engine, own in GUESSES.items() for name in sorted(own)]

    def constants(changes):
        found = {engine: {} for engine in GUESSES}
        for (engine, name), change in zip(names, changes, strict=True):
            found[engine][name] = GUESSES[engine][name] * float(np.exp(change))
        return found

    def residuals(changes):
        errors, tried = [PULL * changes], constants(changes)
        errors.append([3 * np.log(tried["row"][x] / tried["simd"][x] / 1.25) for x in ALIKE])
        errors.append([30 * np.log(tried[x]["byte"] / BYTE) for x in ("simd", "xla")])
        for record in fitted:
            expected = estimate(record["counts"], tried)
            off = np.log([1e-9 * expected[engine] / t for engine, t in record["seconds"].items()])
            errors += [off - off.mean(), [0.3 * np.tanh(off.mean())]]
            errors.append(false_promises(expected, record["seconds"]))
        return np.concatenate(errors)

    best = constants(
        scipy.optimize.least_squares(residuals, np.zeros(len(names)), loss="soft_l1", f_scale=0.5).x
    )
    write(best, [file["processor"] for file in files])
    for file in files:
        print(file["processor"])
        report(file["programs"], best)


def report(records, constants):
    for label, held_out in (("Fitted", False), ("Held out", True)):
        losses = {}
        for name, record in records.items():
            if record["counts"] and (name in corpus().HELD_OUT) == held_out:
                expected, times = estimate(record["counts"], constants), record["seconds"]
                chosen = _model.fastest({engine: expected[engine] for engine in times})
                losses[name] = times[chosen] / min(times.values())
        worst = sorted(losses, key=losses.get)[:-6:-1]
        mean = statistics.geometric_mean(losses.values())
        print(f"{label}: the choice takes {mean:.3f} times the best engine's time")
        print("  worst:", ", ".join(f"{name} {losses[name]:.2f}" for name in worst))


def write(constants, sources):
    lines = [
        '"""The cost model\'s constants. tools/fit_costs.py writes this file.',
        "",
        "They were fitted to times on one core of each of these, as LLVM calls them:",
        "",
        *(f"- {source}" for source in sources),
        '"""',
        "",
        "NANOSECONDS: dict[str, dict[str, float]] = {",
    ]
    for engine, own in constants.items():
        entries = (f'        "{name}": {float(f"{value:.3g}")},' for name, value in own.items())
        lines += [f'    "{engine}": {{', *entries, "    },"]
    TARGET.write_text("\n".join([*lines, "}", ""]))


def main():
    actions = {"time": measure, "recount": recount}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "action", choices=[*actions, "fit"], help="`recount` follows a change to the model's counts"
    )
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--processor", choices=["avx2"])
    arguments = parser.parse_args()
    if arguments.action == "fit":
        fit([json.loads(path.read_text()) for path in arguments.files])
        return
    if len(arguments.files) > 1:
        parser.error(f"`{arguments.action}` takes one file")
    (path,), name = arguments.files, _target.host().name
    if arguments.processor:
        processors.imitate(arguments.processor)
        os.environ["XLA_FLAGS"] = f"--xla_cpu_max_isa={arguments.processor.upper()}"
    source = f"{name} with {8 * _target.host().vector_bytes}-bit vectors and JAX {jax.__version__}"
    file = json.loads(path.read_text()) if path.exists() else {"processor": source, "programs": {}}
    if file["processor"] != source:
        parser.error(f"{path} is for {file['processor']}, and this is {source}; name another file")
    path.parent.mkdir(parents=True, exist_ok=True)
    actions[arguments.action](file["programs"], lambda: path.write_text(json.dumps(file)))


if __name__ == "__main__":
    main()
