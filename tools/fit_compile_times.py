"""Print the prices for src/parajax/_compiler/_cost/_compile_time.py, fitted to the benchmarks."""

import sys
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import scipy.optimize

from parajax._compiler import _driver
from parajax._compiler._cost import _compile_time
from parajax._compiler._runtime import _kernel

sys.path.insert(0, str(Path(__file__).parent.parent / "benchmarks"))


def recording(module, name, record):
    """Has `record(seconds, *args)` called after each call of a module's function."""
    function = getattr(module, name)

    def timed(*args):
        start, result = time.perf_counter(), function(*args)
        record(time.perf_counter() - start, *args)
        return result

    return mock.patch.object(module, name, timed)


def measure(make):
    """The operations of each kind, our milliseconds, and XLA's."""
    kinds, writing, compiling = [], [], []
    with (
        recording(_driver, "compile_time", lambda _, x: kinds.append(_compile_time.kinds(x))),
        recording(_driver, "write_code", lambda seconds, *_: writing.append(seconds)),
        recording(_kernel, "optimized_code", lambda seconds, *_: compiling.append(seconds)),
    ):
        make(True)()
    if not compiling:
        return None
    call = make(False)
    lowered, start = call.func.lower(*call.args), time.perf_counter()
    lowered.compile()
    theirs, counts = (
        time.perf_counter() - start,
        [kinds[-1].get(x, 0) for x in _compile_time.MILLISECONDS],
    )
    jax.config.update("jax_enable_x64", False)
    return *counts, 1e3 * (writing[-1] + compiling[-1]), 1e3 * theirs


def main():
    import first_calls

    workloads = first_calls.calls(first_calls.USUAL | first_calls.SLOW).values()
    table = np.array([x for x in map(measure, workloads) if x is not None])
    counts, prices = table[:, :-2], []
    for side, times in zip(("parajax", "XLA"), table.T[-2:], strict=True):
        prices.append(scipy.optimize.nnls(counts / times[:, None], np.ones(len(times)))[0])
        errors = counts @ prices[-1] / times
        print(f"{side}: estimates are {errors.min():.2f} to {errors.max():.2f} times the truth")
    for kind, ours, theirs in zip(_compile_time.MILLISECONDS, *prices, strict=True):
        print(f'    "{kind}": ({ours:.2g}, {theirs:.2g}),')


if __name__ == "__main__":
    main()
