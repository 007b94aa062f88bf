"""The manual's recipe for rows of different lengths, against padding under `jax.vmap`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from timing import check_agreement, milliseconds, print_table, race, ratio
from workloads import normal

import parajax

ROWS, LONGEST = 2000, 4000


def _step(state, value):
    """One term of the likelihood of a GARCH model."""
    variance, total = state
    total -= (jnp.log(variance) + value**2 / variance) / 2
    return 0.1 + 0.1 * value**2 + 0.8 * variance, total


def to_length(series, length):
    return lax.fori_loop(0, length, lambda i, state: _step(state, series[i]), (1.0, 0.0))[1]


def masked(series, length):
    def step(state, item):
        variance, total = _step(state, item[1])
        return (variance, jnp.where(item[0] < length, total, state[1])), None

    return lax.scan(step, (1.0, 0.0), (jnp.arange(len(series)), series))[0][1]


def _measure(lengths):
    lengths = jnp.asarray(np.clip(lengths, 1, LONGEST), jnp.int32)
    series = jnp.where(jnp.arange(LONGEST) < lengths[:, None], normal(72, ROWS, LONGEST), 0)
    funcs = {
        "recipe": parajax.vmap(to_length),
        "jit(vmap), masked": jax.jit(jax.vmap(masked)),
        "jit(vmap), to the length": jax.jit(jax.vmap(to_length)),
        "parajax, masked": parajax.vmap(masked),
    }
    runs = {name: functools.partial(func, series, lengths) for name, func in funcs.items()}
    expected = runs["jit(vmap), masked"]()
    for name, run in runs.items():
        check_agreement(name, run(), expected, 1e-4)
    times = race(runs, budget=2)
    return {
        "Padding": f"{1 - np.mean(np.asarray(lengths)) / LONGEST:.0%}",
        "Engine": funcs["recipe"].plan(series, lengths).engine,
        "ms": milliseconds(times["recipe"]),
        **{name: ratio(times, name, "recipe") for name in runs if name != "recipe"},
    }


def main():
    generator = np.random.default_rng(73)
    results = {
        "all the longest": _measure(np.full(ROWS, LONGEST)),
        "uniform": _measure(generator.uniform(0, LONGEST, ROWS)),
        "log-normal": _measure(generator.lognormal(np.log(200), 1, ROWS)),
    }
    print(f"{ROWS:,} series, padded to {LONGEST:,}. How many times as fast the recipe is.")
    print_table(["Lengths", *results["uniform"]], [[k, *x.values()] for k, x in results.items()])
