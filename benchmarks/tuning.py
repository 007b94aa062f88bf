"""`tune` against hand-picked settings, and its model against an exhaustive search."""

import functools
import statistics
import time

import jax
import jax.numpy as jnp
from timing import check_agreement, print_table, race, ratio, seconds
from workloads import MAIN, normal

import parajax
from parajax._tune._bench import Bench, Rules
from parajax._tune._report import Candidate, ranked
from parajax._tune._search import combinations, search

HAND_PICKED = (1, 8, 32, 128, 512, 4096, None)


def _one(name, workload):
    """On XLA, since the SIMD engine has no chunk size."""
    func, batch = jax.vmap(workload.row), workload.batch
    jax.clear_caches()
    on_xla = functools.partial(parajax.parallelize, func, engine="xla")
    tuned, auto = parajax.tune(on_xla()), on_xla()
    tuning = seconds(lambda: tuned(batch))
    rows = workload.checked_rows()
    check_agreement(f"tune on {name}", tuned(batch), auto(batch), workload.tolerance, rows)

    picks = {size: functools.partial(on_xla(chunk_size=size), batch) for size in HAND_PICKED}
    rough = {size: min(seconds(run) for _ in range(2)) for size, run in picks.items()}
    close = {size: picks[size] for size in picks if rough[size] < 2 * min(rough.values())}
    # The best is chosen in one race and judged in another, so that luck does not count for it.
    heats = race(close, budget=2)
    best = min(close, key=lambda size: statistics.median(heats[size]))
    runs = {"tuned": lambda: tuned(batch), "hand": picks[best], "auto": lambda: auto(batch)}
    final = race(runs, budget=3)
    return [
        name,
        tuned.report.best["chunk_size"],
        str(best or "shard"),
        ratio(final, "tuned", "hand"),
        ratio(final, "tuned", "auto"),
        len(tuned.report.rows),
        f"{tuning:.1f}",
    ]


def main():
    header = ["Workload", "Tuned", "By hand", "Time over by hand", "Time over auto", "Candidates"]
    print_table([*header, "tune, s"], [_one(name, make()) for name, make in MAIN.items()])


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
    print(f"Within 10%: {sum(row[-1] <= 1.1 for row in rows)} of 10 seeds")
