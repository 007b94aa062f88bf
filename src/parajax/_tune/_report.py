"""The outcome of a search, as a table."""

import csv
import dataclasses
import html
import io
import math
import numbers
import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from .._base._files import write_atomically
from .._base._messages import as_table

# The statuses of candidates that have worked, in the order in which they rank.
MEASURED, STOPPED, PREDICTED = "measured", "stopped early", "predicted"
NOT_TRIED, MISMATCH, FAILED = "not tried", "mismatch", "failed"

_MOST_ROWS_SHOWN = 40

Values: TypeAlias = dict[str, Any]  # of the hyperparameters, by name


@dataclasses.dataclass
class Candidate:
    """One combination of values, and what is known of it. Times are in seconds."""

    values: Values
    status: str = NOT_TRIED
    times: list[float] = dataclasses.field(default_factory=list)
    predicted: float | None = None
    error: str = ""

    def listed(self, names: Sequence[str]) -> list[object]:
        """Only a candidate that names an engine has a value for that option."""
        return [self.values.get(name, "auto") for name in names]

    @property
    def median(self) -> float | None:
        return statistics.median(self.times) if self.times else self.predicted

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.times) if self.times else None

    @property
    def std(self) -> float | None:
        return statistics.stdev(self.times) if len(self.times) > 1 else None

    @property
    def works(self) -> bool:
        return self.status in (MEASURED, STOPPED)


def ranked(candidates: Sequence[Candidate]) -> list[Candidate]:
    def rank(candidate: Candidate) -> tuple[int, float]:
        # A clear loser stays behind, even if the machine has slowed since it was last timed.
        group = {MEASURED: 0, STOPPED: 1, PREDICTED: 3, NOT_TRIED: 4}.get(candidate.status, 2)
        return group, math.inf if candidate.median is None else candidate.median

    return sorted(candidates, key=rank)


def names_of(candidates: Sequence[Candidate]) -> list[str]:
    return list(dict.fromkeys(name for x in candidates for name in x.values))


class Report:
    """What `tune` found. It prints as a table, fastest first.

    Attributes:
        best: The values of the fastest measured candidate.
        rows: One for each candidate, with its `values`, its `median`, `mean` and `std` in seconds
            (`None` if unknown), its `status` and its `error`.
        note: Which inputs were timed, and whether the result came from a cache.
    """

    def __init__(self, candidates: Sequence[Candidate], note: str) -> None:
        self.rows: tuple[Candidate, ...] = tuple(ranked(candidates))
        self.best: Values = dict(self.rows[0].values) if self.rows[0].works else {}
        self.note = note

    def _cells(self) -> list[list[str]]:
        shown = self.rows[:_MOST_ROWS_SHOWN]
        names = names_of(self.rows)
        return [[*names, "median", "mean", "std", "status"]] + [
            [
                *map(str, row.listed(names)),
                *map(format_seconds, (row.median, row.mean, row.std)),
                row.status + (f": {row.error[:100]}" if row.error else ""),
            ]
            for row in shown
        ]

    def _footer(self) -> str:
        more = len(self.rows) - _MOST_ROWS_SHOWN
        return (f"{more} more in .rows and to_csv(). " if more > 0 else "") + self.note

    def __repr__(self) -> str:
        return f"{as_table(self._cells())}\n{self._footer()}"

    def _repr_html_(self) -> str:
        def line(tag: str, cells: list[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(x)}</{tag}>" for x in cells) + "</tr>"

        header, *body = self._cells()
        rows = line("th", header) + "".join(line("td", cells) for cells in body)
        return f"<table>{rows}</table><p>{html.escape(self._footer())}</p>"

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write all rows, with times in seconds."""
        text = io.StringIO()
        writer = csv.writer(text)
        names = names_of(self.rows)
        header = [*names, "median", "mean", "std", "status", "error"]
        writer.writerow(map(_as_text, header))
        for row in self.rows:
            cells = [*row.listed(names), row.median, row.mean, row.std, row.status, row.error]
            writer.writerow(map(_as_text, cells))
        write_atomically(Path(path), lambda file: file.write(text.getvalue().encode()))


def _as_text(cell: object) -> object:
    """Keep a spreadsheet from running text as a formula."""
    if cell is None or isinstance(cell, numbers.Real):
        return cell
    text = str(cell)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.4g} {unit}"
