"""`parallelize` with default options against its rivals."""

import functools
import statistics
import sys

import chart
import jax
import jax.numpy as jnp
import rivals
from fields import FIFTEEN
from solvers import SOLVERS
from timing import (
    check_agreement,
    check_distribution,
    milliseconds,
    print_table,
    race,
    ratio,
    with_means,
)
from unseen import UNSEEN
from workloads import OVERHEAD

import parajax

OURS, ON_XLA, ONE_ROW = "parajax", 'engine="xla"', "parajax.vmap"
ALL_RIVALS = tuple(rivals.RIVALS)
JAX_RIVALS = ALL_RIVALS[1:]
SHARDED = ("published", *(x for x in ALL_RIVALS if x.startswith("shard_map")))
# With a device on every core, these rivals hang on batched LAPACK in some versions of JAX.
HANGING = SHARDED if (0, 10) <= jax.__version_info__ < (0, 11, 2) else ()
# In a brief run, a rival that takes more seconds than this is timed once.
SLOW = 0.15


def _ours(workload, **options):
    """A function of the batch, and its plan."""
    row, weights = workload.row, workload.weights
    if weights is None:
        func = parajax.parallelize(jax.vmap(row), **options)
        return func, func.plan
    loss = parajax.parallelize(
        jax.vmap(row, (None, 0)), in_axes=(None, 0), out_axes="mean", **options
    )
    return functools.partial(jax.jit(jax.grad(loss)), weights), functools.partial(
        loss.plan, weights
    )


def _rivals(workload, names):
    row, weights = workload.row, workload.weights

    def gradient(name):
        def loss(weights, batch):
            return rivals.RIVALS[name](functools.partial(row, weights))(batch).mean()

        return functools.partial(jax.jit(jax.grad(loss)), weights)

    return {name: rivals.RIVALS[name](row) if weights is None else gradient(name) for name in names}


def _check_short_run(name, workload, engine, contenders):
    """On the engine that the full run takes, which auto might not choose for so little work."""
    short = workload._replace(row=workload.short_row)
    expected = jax.jit(jax.vmap(short.row))(short.batch)
    funcs = {
        OURS: _ours(short, engine=engine)[0],
        ON_XLA: _ours(short, engine="xla")[0],
        ONE_ROW: parajax.vmap(short.row, engine=engine),
    }
    for contender in contenders:
        label = f"{contender} on a short run of {name}"
        check_agreement(label, funcs[contender](short.batch), expected, short.tolerance)


def measure(name, workload, names, *, one_row=False, brief=False):
    """A line of the table, by column. A brief one has the rivals alone."""
    with jax.enable_x64(workload.x64):
        ours, plan = _ours(workload)
        rows = workload.checked_rows()
        funcs = {OURS: ours}
        if not brief:
            funcs[ON_XLA] = _ours(workload, engine="xla")[0]
            funcs.update({ONE_ROW: parajax.vmap(workload.row)} if one_row else {})
        if workload.short_row:
            _check_short_run(name, workload, plan(workload.batch).engine, funcs)
        funcs.update(
            _rivals(workload, [x for x in names if name != "Gaussian process" or x not in HANGING])
        )
        expected, runs = jax.block_until_ready(funcs["jit(vmap)"](workload.batch)), {}
        for contender, func in funcs.items():
            try:
                result = (
                    expected
                    if contender == "jit(vmap)"
                    else jax.block_until_ready(func(workload.batch))
                )
            except Exception as error:
                if contender in (OURS, ON_XLA, ONE_ROW):
                    raise
                print(f"{contender} fails on {name}: {type(error).__name__}")
                continue
            if workload.short_row:
                check_distribution(f"{contender} on {name}", result, expected)
            else:
                check_agreement(
                    f"{contender} on {name}", result, expected, workload.tolerance, rows
                )
            runs[contender] = functools.partial(func, workload.batch)
        times = race(runs, budget=1, once_over=SLOW) if brief else race(runs, budget=3)
        result = {"Engine": plan(workload.batch).engine, "ms": milliseconds(times[OURS])}
        result.update({rival: ratio(times, rival, OURS) for rival in runs if rival != OURS})
        result["which"] = min((rival for rival in names if rival in result), key=result.get)
        result["best rival"] = result[result["which"]]
        return result


def _table(workloads, names, **options):
    results = {}
    for name, make in workloads.items():
        results[name] = measure(name, make(), names, **options)
        progress = "{ms} ms on {Engine}, {best rival:.2f}".format_map(results[name])
        print(f"{name}: {progress}", file=sys.stderr, flush=True)
        jax.clear_caches()
    shown = "published", "jit(vmap)", "best rival", "which", ON_XLA, ONE_ROW
    columns = ["Engine", "ms", *(x for x in shown if any(x in row for row in results.values()))]
    rows = [[name, *(row.get(x, "-") for x in columns)] for name, row in results.items()]
    print("Times as fast as each rival.")
    print_table(["Workload", *columns], with_means(rows))
    return results


def main(chart_path=None, brief=False):
    print(f"The published parajax is {rivals.published_version()}.")
    results = _table(FIFTEEN, ALL_RIVALS, one_row=True, brief=brief)
    results |= _table(SOLVERS, JAX_RIVALS, brief=brief)
    for rival in ("jit(vmap)", "best rival"):
        mean = statistics.geometric_mean(x[rival] for x in results.values())
        print(f"Over all {len(results)}: {mean:.2f} times as fast as {rival}.")
    if chart_path:
        chart.draw(results, chart_path)


def cheap():
    _table(OVERHEAD, ALL_RIVALS)


def unseen(brief=False):
    _table(UNSEEN, JAX_RIVALS, brief=brief)


def float64(brief=False):
    def widened(make):
        with jax.enable_x64():
            workload = make()
            inexact = jnp.issubdtype(workload.batch.dtype, jnp.floating)
            return workload._replace(
                batch=workload.batch.astype(float) if inexact else workload.batch, x64=True
            )

    workloads = {name: functools.partial(widened, make) for name, make in FIFTEEN.items()}
    _table(workloads, ALL_RIVALS[:2], brief=brief)


def branches():
    """A costly branch that one row in 500 takes."""

    def costly(x):
        return jax.lax.fori_loop(0, 2000, lambda _, v: jnp.cos(v) + x, x)

    def alone(x):
        return jax.lax.cond(x > 0.998, costly, jnp.sin, x)

    def in_scan(x):
        return jax.lax.scan(
            lambda total, k: (total + alone((x + 0.618 * k) % 1), None), x, jnp.arange(20)
        )[0]

    rows = []
    for name, row, count in [("alone", alone, 100_001), ("inside a scan", in_scan, 10_001)]:
        batch = jax.random.uniform(jax.random.key(0), count)
        funcs = {engine: parajax.vmap(row, engine=engine) for engine in ("auto", "xla")}
        funcs.update(
            {
                "jit(vmap)": jax.jit(jax.vmap(row)),
                "lax.map": jax.jit(functools.partial(jax.lax.map, row)),
            }
        )
        for contender, func in funcs.items():
            check_agreement(contender, func(batch), funcs["lax.map"](batch), 1e-3)
        times = race({k: functools.partial(f, batch) for k, f in funcs.items()}, budget=3)
        for engine in ("auto", "xla"):
            speedups = [ratio(times, rival, engine) for rival in ("jit(vmap)", "lax.map")]
            rows.append(
                [name, funcs[engine].plan(batch).engine, milliseconds(times[engine]), *speedups]
            )
    print_table(["Branch", "Engine", "ms", "jit(vmap)", "lax.map"], rows)
