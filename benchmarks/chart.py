"""The chart that the README and the docs show."""

import jax
from matplotlib.figure import Figure


def draw(speedups, path):
    """`speedups` maps each workload to how many times as fast parajax is as each rival."""
    figure = Figure(figsize=(7.5, 4.6), layout="constrained")
    axes = figure.subplots()
    series = {
        "jit(vmap(f))": ([x["jit(vmap)"] for x in speedups.values()], "#a9b4bf"),
        "the published package": ([x["published"] for x in speedups.values()], "#3f51b5"),
        "the best rival": ([min(x.values()) for x in speedups.values()], "#e58f2a"),
    }
    for i, (label, (values, colour)) in enumerate(series.items()):
        places = [row + 0.28 * (i - 1) for row in range(len(values))]
        bars = axes.barh(places, [x - 1 for x in values], 0.26, left=1, color=colour, label=label)
        axes.bar_label(
            bars, [f"{x:.1f}" if x >= 1 else f"{x:.2f}" for x in values], padding=3, size=8
        )
    axes.set_xscale("log")
    ticks = [1, 2, 5, 10, 20, 50, 100]
    axes.set_xticks(ticks, map(str, ticks))
    shown = [x for values, _ in series.values() for x in values]
    axes.set_xlim(0.7 * min(1, *shown), 1.5 * max(shown))
    axes.minorticks_off()
    axes.set_yticks(range(len(speedups)), speedups)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("times as fast (log scale)")
    kind = jax.default_backend().upper()
    axes.set_title(
        f"@parallelize with no options: {jax.device_count()} {kind} devices, JAX {jax.__version__}"
    )
    axes.legend(title="compared with", frameon=False, loc="upper right")
    figure.savefig(path, dpi=130)
