"""The chart that the README and the docs show."""

import jax
from matplotlib.figure import Figure


def draw(results, path):
    """`results` maps each workload to how many times as fast parajax is as each rival."""
    figure = Figure(figsize=(7.5, 8), layout="constrained")
    axes = figure.subplots()
    series = {
        "jit(vmap(f))": ("jit(vmap)", "#3f51b5"),
        "the best other way in JAX": ("best rival", "#e58f2a"),
    }
    for i, (label, (rival, colour)) in enumerate(series.items()):
        values = [x[rival] for x in results.values()]
        places = [row + 0.4 * (i - 0.5) for row in range(len(values))]
        bars = axes.barh(places, [x - 1 for x in values], 0.38, left=1, color=colour, label=label)
        axes.bar_label(
            bars, [f"{x:.0f}" if x >= 10 else f"{x:.1f}" for x in values], padding=3, size=8
        )
    axes.set_xscale("log")
    ticks = [1, 2, 5, 10, 20, 50, 100, 200, 500]
    axes.set_xticks(ticks, map(str, ticks))
    shown = [x[rival] for x in results.values() for rival, _ in series.values()]
    axes.set_xlim(0.7 * min(1, *shown), 1.5 * max(shown))
    axes.minorticks_off()
    axes.set_yticks(
        range(len(results)),
        [name + " (on XLA)" * (x["Engine"] == "xla") for name, x in results.items()],
    )
    axes.set_ylim(len(results) - 0.4, -0.6)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("times as fast (log scale)")
    kind = jax.default_backend().upper()
    axes.set_title(
        f"parajax with no options: {jax.device_count()} {kind} devices, JAX {jax.__version__}"
    )
    figure.legend(title="compared with", frameon=False, loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=120)
