"""`stream` with a checkpoint, on long runs."""

import shutil
import statistics
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import rivals
from timing import check_agreement, print_table, ratio, seconds
from workloads import heavy_tail, kernel_density

import parajax


def _compare(workload, rival):
    """Repeat the batch until the rival takes about 8 s, and time both three times in turn."""
    func = rival(jax.vmap(workload.row))
    func(workload.batch).block_until_ready()
    copies = int(8 / min(seconds(lambda: func(workload.batch)) for _ in range(3))) + 1
    batch = jnp.concatenate([workload.batch] * copies)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "run"
        streamed = parajax.stream(jax.vmap(workload.row), checkpoint=folder, progress=False)
        check_agreement("stream", streamed(batch).collect(), func(batch), workload.tolerance)
        times = {"stream": [], "rival": []}
        for _ in range(3):
            shutil.rmtree(folder)
            times["stream"].append(seconds(lambda: streamed(batch).collect()))
            times["rival"].append(seconds(lambda: func(batch)))
    return [
        f"{len(batch):,}",
        *map(statistics.median, times.values()),
        ratio(times, "stream", "rival"),
    ]


def main():
    even = _compare(kernel_density(), parajax.parallelize)
    uneven = _compare(heavy_tail(), rivals.published().parallelize)
    print_table(
        ["Workload", "Rival", "Rows", "stream, s", "Rival, s", "Time ratio"],
        [
            ["kernel density", "parallelize", *even],
            ["heavy tail", "published", *uneven[:3], f"{uneven[3]:.3f}"],
        ],
    )
