"""`tune` against hand-picked chunk sizes, and its model against an exhaustive search."""

import functools
import statistics
import threading
import time

import jax
import jax.numpy as jnp
import rivals
import tqdm
from isolation import OverLimitError, in_new_process
from timing import check_agreement, print_table, race, ratio, seconds
from workloads import MAIN, normal

import parajax
from parajax._tune._bench import Bench, Rules
from parajax._tune._report import Candidate, ranked
from parajax._tune._search import combinations, search

HAND_PICKED = (1, 8, 32, 128, 512, 4096, None)


def _time_tune_jax(name, candidates):
    parajax.use_cpu_devices()
    tqdm.tqdm.set_lock(threading.RLock())  # its usual lock would outlive a killed process
    row, batch, *_ = MAIN[name]()

    def variant(x, *, choice):
        return parajax.parallelize(jax.vmap(row), **candidates[choice])(x)

    tuned = rivals.tune_jax().tune(variant, hyperparams={"choice": list(range(len(candidates)))})
    return f"{seconds(lambda: tuned(batch)):.1f}"


def _try_tune_jax(name, candidates):
    """It profiles every step of a loop, which on some workloads takes minutes and gigabytes."""
    try:
        return in_new_process(_time_tune_jax, name, candidates, seconds=40)
    except OverLimitError as error:
        return str(error)


def _one(name, workload):
    func, batch = jax.vmap(workload.row), workload.batch
    jax.clear_caches()
    tuned = parajax.tune(parajax.parallelize(func))
    tuning = seconds(lambda: tuned(batch))
    published = rivals.published().parallelize(func)
    check_agreement(f"tune on {name}", tuned(batch), published(batch), workload.tolerance)

    picks = {
        size: functools.partial(parajax.parallelize(func, chunk_size=size), batch)
        for size in HAND_PICKED
    }
    rough = {size: min(seconds(run) for _ in range(2)) for size, run in picks.items()}
    close = {size: picks[size] for size in picks if rough[size] < 2 * min(rough.values())}
    # The best is chosen in one race and judged in another, so that luck does not count for it.
    heats = race(close, budget=3)
    best = min(close, key=lambda size: statistics.median(heats[size]))
    final = race({"tuned": lambda: tuned(batch), "hand": picks[best]})
    versus = race({"tuned": lambda: tuned(batch), "published": lambda: published(batch)}, budget=3)
    return [
        name,
        tuned.report.best["chunk_size"],
        str(best or "shard"),
        ratio(final, "tuned", "hand"),
        ratio(versus, "published", "tuned"),
        len(tuned.report.rows),
        f"{tuning:.1f}",
        _try_tune_jax(name, [row.values for row in tuned.report.rows]),
    ]


def main():
    rivals.tune_jax()  # installs it
    rows = [_one(name, make()) for name, make in MAIN.items()]
    header = ["Workload", "Tuned", "By hand", "Time ratio", "Over published", "Candidates"]
    print_table([*header, "tune, s", "tune-jax, s"], rows)
    print(
        f"Worst time over the hand-picked size: {max(row[3] for row in rows):.2f} (target <= 1.1)"
    )
    mean = statistics.geometric_mean(row[4] for row in rows)
    print(f"Geometric mean over the published package: {mean:.2f} (target >= 2.8)")


def attention(q, k, v, *, block_q, block_k, unroll, transposed):
    """Blocked attention, without the running maximum, which these small scores do not need."""
    keys, values = (x.reshape(-1, block_k, x.shape[1]) for x in (k, v))
    keys = keys.swapaxes(1, 2) if transposed else keys

    def rows(q):
        def step(state, block):
            weights = jnp.exp(q @ (block[0] if transposed else block[0].T))
            return (state[0] + weights @ block[1], state[1] + weights.sum(1)), None

        start = jnp.zeros_like(q), jnp.zeros(len(q))
        total, norm = jax.lax.scan(step, start, (keys, values), unroll=unroll)[0]
        return total / norm[:, None]

    return jax.lax.map(rows, q.reshape(-1, block_q, q.shape[1])).reshape(q.shape)


def model():
    """Each search times its candidates afresh. They share compiled programs, to save time."""
    inputs = [normal(seed, 1024, 32) / 4 for seed in range(3)]
    sizes = [8 << n for n in range(8)]
    lists = {
        "block_q": sizes,
        "block_k": sizes,
        "unroll": [1, 2, 3, 4],
        "transposed": [False, True],
    }
    jitted = jax.jit(attention, static_argnames=list(lists))

    def prepare(values):
        return jitted.lower(*inputs, **values).compile, functools.partial(jitted, *inputs, **values)

    def find(strategy, seed):
        candidates = list(map(Candidate, combinations(lists)))
        bench = Bench(prepare, Rules(max_workers=2, seed=seed))
        search(
            candidates, bench.measure, strategy=strategy, batch_size=32, seed=seed, name="attention"
        )
        return ranked(candidates)[0].values, sum(x.status != "predicted" for x in candidates)

    start = time.perf_counter()
    best, total = find("exhaustive", 0)
    print(f"Exhaustive: {total} combinations in {time.perf_counter() - start:.0f} s; best {best}")
    rows = []
    for seed in range(10):
        found, measured = find("model", seed)
        times = race({"model": prepare(found)[1], "exhaustive": prepare(best)[1]})
        rows.append([seed, measured, *found.values(), ratio(times, "model", "exhaustive")])
    print_table(["Seed", "Measured", *lists, "Time over the best"], rows)
    print(f"Within 10%: {sum(row[-1] <= 1.1 for row in rows)} of 10 seeds (target >= 8)")
