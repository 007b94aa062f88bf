"""Maps inside the user's own program. `python benchmarks/nested.py [scan] [memory]` runs it."""

import functools
import gc
import statistics
import sys

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from isolation import in_new_process
from jax import lax
from timing import check_agreement, print_table, race, ratio

import parajax

TIMES = np.linspace(0, 1, 64, dtype="f4")


def _cheap(shift, x):
    """A walker's log density."""
    return -jnp.sum((x - shift) ** 2) / 2 + jnp.sin(x[0] * x[1])


def _costly(shift, x):
    """The misfit of a damped pendulum, which is solved in 64 steps."""

    def step(state, time):
        angle, speed = state
        speed -= 0.05 * (x[0] ** 2 * jnp.sin(angle) + 0.1 * speed)
        return (angle + 0.05 * speed, speed), (angle - jnp.cos(time + shift)) ** 2

    return -lax.scan(step, (x[1], x[2]), TIMES)[1].mean()


def _sweep(vmap, row, steps):
    """Each step needs all rows of the one before, as in a particle filter."""

    def step(x, shift):
        weights = jax.nn.softmax(vmap(functools.partial(row, shift))(x))
        return 0.99 * x + 0.01 * weights @ x, None

    return jax.jit(lambda x: lax.scan(step, x, jnp.linspace(0, 1, steps))[0])


def _in_scan(with_devices):
    if with_devices:
        parajax.use_cpu_devices()
    table = []
    for name, row in (("cheap", _cheap), ("costly", _costly)):
        for rows in (16, 256, 4096):
            steps = 200 if name == "cheap" else 20
            x = jnp.asarray(np.random.default_rng(0).standard_normal((rows, 3)), "f4")
            runs = {
                label: functools.partial(_sweep(vmap, row, steps), x)
                for label, vmap in (("ours", parajax.vmap), ("jax", jax.vmap))
            }
            check_agreement(name, runs["ours"](), runs["jax"](), 1e-3)
            times = race(runs, budget=0.7)
            each = 1e6 * statistics.median(times["ours"]) / steps
            table.append([f"{rows:,} {name} rows", each, ratio(times, "jax", "ours")])
    return table


def scan():
    plain, with_devices = (in_new_process(_in_scan, x) for x in (False, True))
    header = ["A map in a scan", "us a step", "Times as fast as jax.vmap", "With use_cpu_devices()"]
    print_table(header, [[*a, b[2]] for a, b in zip(plain, with_devices, strict=True)])


def _after_dropping(ours, count):
    """Resident megabytes after a tenth of the functions, and after all."""
    vmap, used = functools.partial(parajax.vmap, engine="simd") if ours else jax.vmap, []
    x = jnp.ones(1000)
    for i in range(1, count + 1):
        jax.jit(vmap(lambda x, i=i: jnp.sin(i * x)))(x).block_until_ready()
        if i in (count // 10, count):
            gc.collect()
            used.append(psutil.Process().memory_info().rss / 1e6)
    return used


def memory(count=1000):
    ours, theirs = (in_new_process(_after_dropping, x, count) for x in (True, False))
    header = ["Functions under jit, dropped", "parajax, MB", "jax.vmap, MB", "Ratio"]
    sizes = zip((count // 10, count), ours, theirs, strict=True)
    print_table(header, [[f"{n:,}", round(a), round(b), a / b] for n, a, b in sizes])


def main(*parts):
    for part in parts or ("scan", "memory"):
        name, _, count = part.partition("=")
        {"scan": scan, "memory": memory}[name](*map(int, count.split()))


if __name__ == "__main__":
    main(*sys.argv[1:])
