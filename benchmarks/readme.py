"""The README's first example, under `parajax.vmap` and under `jax.vmap`."""

import functools
import re
from pathlib import Path

import jax
from timing import check_agreement, milliseconds, print_table, race, ratio

import parajax


def main():
    text, names = (Path(__file__).parent.parent / "README.md").read_text(), {}
    exec(re.search(r"(?s)```python\n(.*?)```", text)[1], names)
    row, batch = names["swing"], names["frequencies"]
    funcs = {"parajax.vmap": parajax.vmap(row), "jit(vmap)": jax.jit(jax.vmap(row))}
    runs = {name: functools.partial(func, batch) for name, func in funcs.items()}
    check_agreement("the example", *(run() for run in runs.values()), 1e-3)
    times = race(runs, budget=2)
    print(funcs["parajax.vmap"].plan(batch))
    lines = [[name, milliseconds(times[name]), ratio(times, "jit(vmap)", name)] for name in runs]
    print_table(["Map", "ms", "Times as fast"], lines)
