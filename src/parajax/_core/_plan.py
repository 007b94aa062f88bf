"""A plan: how many rows go to each device, and how many it computes at once."""

import dataclasses
from typing import NamedTuple

from .._base._arrays import ceil_div
from .._base._messages import counted


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a call would run. `f.plan(*args, **kwargs)` returns one.

    Attributes:
        devices: The number of devices that compute.
        rows_per_device: The most rows that a device computes, padding included.
        chunk_size: The rows that a device computes at once under XLA. With the SIMD engine, this
            applies only where XLA stands in for it, as it does to raise a row's error.
        padding: The copies of the last row with which XLA fills up the last chunks.
        reason: Why this engine runs, and why the chunk has this size.
        engine: `"xla"` or `"simd"`.
    """

    devices: int
    rows_per_device: int
    chunk_size: int
    padding: int
    reason: str
    engine: str = "xla"

    def __str__(self) -> str:
        lines = {
            "engine": self.engine,
            "devices": self.devices,
            "rows per device": f"{self.rows_per_device:,}",
        }
        reasons = self.reason.split("\n")
        if self.engine == "xla":
            lines.update(
                {"chunk size": f"{self.chunk_size:,}", "padding": counted(self.padding, "row")}
            )
        lines["reason"] = ("\n" + " " * 17).join(reasons if self.engine == "xla" else reasons[:1])
        return "\n".join(f"{name + ':':17}{value}" for name, value in lines.items())


class Choice(NamedTuple):
    chunk_size: int
    reason: str


def kept_rows(rows: int, devices: int, strategy: str) -> int:
    """The rows that are computed, under a remainder strategy."""
    remainder = rows % devices if rows > devices else 0
    if remainder and strategy == "strict":
        raise ValueError(
            f'remainder_strategy="strict" needs a batch that divides evenly, but {rows} rows over '
            f'{devices} devices leave {remainder}. Use "pad", or a multiple of {devices} rows.'
        )
    return rows - remainder if strategy == "drop" else rows


def make_plan(rows: int, devices: int, choice: Choice) -> Plan:
    per_device = ceil_div(rows, devices * choice.chunk_size) * choice.chunk_size
    return Plan(devices, per_device, choice.chunk_size, devices * per_device - rows, choice.reason)
