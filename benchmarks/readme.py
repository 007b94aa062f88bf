"""The README's two examples, under parajax and under JAX."""

import functools
import re
from pathlib import Path

import first_calls
import jax
from timing import check_agreement, milliseconds, print_table, race

import parajax

WAYS = {
    "vmap": ("swing", parajax.vmap, lambda row: jax.jit(jax.vmap(row))),
    "jit": ("peak", parajax.jit, jax.jit),
}


def call_of(way, ours):
    text, names = (Path(__file__).parent.parent / "README.md").read_text(encoding="utf-8"), {}
    code = re.search(r"(?s)```python\n(.*?)```", text)[1]
    exec(re.sub(r"(?m)^.* = parajax\..*$", "", code), names)  # all but the two calls
    name, with_parajax, with_jax = way
    func = (with_parajax if ours else with_jax)(names[name])
    return functools.partial(func, names["frequencies"])


def main():
    lines = []
    for name, way in WAYS.items():
        runs = {ours: call_of(way, ours) for ours in (True, False)}
        check_agreement(f"the example of {name}", *(run() for run in runs.values()), 1e-3)
        print(runs[True].func.plan(*runs[True].args))
        later = map(milliseconds, race(runs, budget=2).values())
        lines.append([name, *first_calls.compared({"readme.WAYS": call_of}, name, 5)[:2], *later])
    print_table(["Example", "First call, s", "JAX's", "Later calls, ms", "JAX's"], lines)
