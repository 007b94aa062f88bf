"""Timing contenders against each other on a machine whose speed drifts."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np

Times = dict[str, list[float]]


def _settle() -> None:
    """Wait until the process is idle.

    The last contender's threads spin for a while, and JAX frees its memory in the background.
    """
    for _ in range(200):
        used = time.process_time()
        time.sleep(0.005)
        if time.process_time() - used < 0.001:
            return


def seconds(run: Callable[[], object], calls: int = 1) -> float:
    _settle()
    start = time.perf_counter()
    for _ in range(calls):
        jax.block_until_ready(run())
    return (time.perf_counter() - start) / calls


def race(
    contenders: Mapping[str, Callable[[], object]], budget: float = 8.0, once_over: float = math.inf
) -> Times:
    """Time compiled contenders in turn: 5 rounds, and up to 25 while `budget` seconds last.

    One whose call takes more than `once_over` seconds is timed only once, unless it is the first.
    """
    trials = {name: seconds(run) for name, run in contenders.items()}
    first, *others = contenders
    repeated = [first, *(name for name in others if trials[name] <= once_over)]
    times: Times = {name: [] if name in repeated else [trials[name]] for name in contenders}
    deadline = time.perf_counter() + budget
    for round_ in range(25):
        if round_ >= 5 and time.perf_counter() > deadline:
            break
        for name in repeated[:: -1 if round_ % 2 else 1]:
            times[name].append(seconds(contenders[name], max(1, int(0.03 / trials[name]))))
    return times


def ratio(times: Times, numerator: str, denominator: str) -> float:
    """The median of the ratios within each round. A single time stands for every round."""
    return statistics.median(np.divide(times[numerator], times[denominator]).tolist())


def check_agreement(
    name: str, actual: object, expected: object, tolerance: float, rows: np.ndarray | None = None
) -> None:
    """Every value must be close, or with the flags `rows`, every value of those rows."""
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        kind = complex if np.iscomplexobj(ours) or np.iscomplexobj(theirs) else float
        ours, theirs = np.asarray(ours, kind), np.asarray(theirs, kind)
        if ours.shape != theirs.shape:
            raise AssertionError(f"{name} has the shape {ours.shape}, and not {theirs.shape}")
        if rows is not None:
            ours, theirs = ours[rows], theirs[rows]
        wrong = ~np.isclose(ours, theirs, tolerance, tolerance * np.abs(theirs).mean())
        if wrong.any():
            raise AssertionError(
                f"{name} disagrees with jax.vmap on {wrong.sum()} of {wrong.size} values, "
                f"such as {ours[wrong][0]} for {theirs[wrong][0]}"
            )


def check_distribution(name: str, actual: object, expected: object) -> None:
    """For chains, in which one difference in rounding changes all that follows."""
    levels = [0.1, 0.3, 0.5, 0.7, 0.9]
    gap = np.abs(np.quantile(actual, levels) - np.quantile(expected, levels)).max()
    if gap > 0.1 * np.std(np.asarray(expected)):
        raise AssertionError(f"{name} has another distribution than under jax.vmap")


def milliseconds(times: Sequence[float]) -> str:
    value = statistics.median(times) * 1e3
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def with_means(rows: Sequence[Sequence[object]]) -> list[Sequence[object]]:
    """The rows, and then the geometric mean of the floats in each column."""
    columns = [[x for x in column if isinstance(x, float)] for column in zip(*rows, strict=True)]
    means = [statistics.geometric_mean(column) if column else "" for column in columns]
    return [*rows, ["Geometric mean", *means[1:]]] if rows else []


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [
        [f"{x:.2f}" if isinstance(x, float) else str(x) for x in row] for row in [header, *rows]
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = ("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)
    print("", *lines, "", sep="\n", flush=True)
