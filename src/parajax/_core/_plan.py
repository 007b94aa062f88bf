"""What the planner decides: a schedule for the executors, and the plan that users read off it."""

import dataclasses
from typing import NamedTuple, TypeAlias

from .. import _compiler
from .._base._arrays import ceil_div
from .._base._messages import counted
from ._devices import Layout

Details: TypeAlias = tuple[tuple[str, str], ...]  # further lines to print, each with its label


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a call runs. `f.plan(*args, **kwargs)` returns one.

    A whole program counts as one row.

    Attributes:
        devices: The number of devices that compute, or whose cores do.
        rows_per_device: The most rows that a device computes, padding included. Threads of
            parajax's own engines take rows as they come free, so there it is an even share.
        chunk_size: The rows that a device computes at once under XLA. With another engine, this
            applies only where XLA stands in for it, as it does to raise a row's error.
        padding: The copies of the last row with which XLA fills up the last chunks.
        reason: Why this engine runs, and why the chunk has this size.
        engine: Its name, as the option `engine` takes it.
        threads: The number of threads that compute. XLA has one for each device, and may lend
            more to a single large operation.
    """

    devices: int
    rows_per_device: int
    chunk_size: int
    padding: int
    reason: str
    engine: str = "xla"
    threads: int = dataclasses.field(default=0, compare=False)
    _details: Details = dataclasses.field(default=(), compare=False, repr=False)
    _is_program: bool = dataclasses.field(default=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "threads", self.threads or self.devices)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"threads": state["devices"], **state})  # release 0.1 has no `threads`

    def __str__(self) -> str:
        lines: dict[str, object] = {"engine": self.engine, "threads": self.threads}
        if self.engine == "xla" and self._is_program:
            del lines["threads"]
        elif self.engine == "xla":
            lines = {
                "engine": self.engine,
                "devices": self.devices,
                "rows per device": f"{self.rows_per_device:,}",
                "chunk size": f"{self.chunk_size:,}",
                "padding": counted(self.padding, "row"),
            }
        lines |= {"reason": self.reason, **dict(self._details)}
        indented = {name: str(text).replace("\n", "\n" + " " * 17) for name, text in lines.items()}
        return "\n".join(f"{name + ':':17}{text}" for name, text in indented.items())


class Schedule(NamedTuple):
    """All that the code for a job depends on. Batches of one size class have equal schedules."""

    capacity: int  # the rows that the code's arrays hold
    layout: Layout
    chunk: int  # of XLA's program or, if a kernel runs without one, its lanes
    reason: str
    engine: str = "xla"
    kernel: _compiler.Kernel | None = None
    threads: int = 1  # for the kernel, on each device
    takes_row_count: bool = False  # the program is told its number of rows, up to `capacity`
    avoids_collectives: bool = False  # its kernel may take longer than a device waits for another
    stoppable: bool = False  # it may take long, so it watches a flag between chunks
    leaves_cores_idle: bool = False  # XLA could use cores that are not devices
    is_program: bool = False

    @property
    def rows_per_device(self) -> int:
        return ceil_div(self.capacity, self.layout.devices * self.chunk) * self.chunk

    def describe(self, rows: int, most_devices: int) -> Plan:
        devices = self.layout.devices
        if self.kernel is None:
            each = self._replace(capacity=rows).rows_per_device
            return Plan(devices, each, self.chunk, devices * each - rows, self.reason)
        threads = devices * self.threads
        devices = min(threads, most_devices)
        share = ceil_div(rows, devices)
        return Plan(devices, share, self.chunk, 0, self.reason, self.engine, threads)
