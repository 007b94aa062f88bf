"""Comparing what a call computes with what plain XLA does, on some of its rows."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._base import _processes
from .._base._arrays import Array, DType, HostArray
from .._base._compat import jax_jit
from .._base._messages import as_table, counted
from .._core import _derive, _devices, _launch, _planner
from .._core._job import ArgumentSpec, Job, Task
from .._core._native import KernelExecutor, for_a_kernel
from .._jaxprs import _context
from .._jaxprs._disturb import disturbed
from ._arguments import Call
from ._specialization import Specialization

EQUAL, ROUNDING, UNKNOWN, DIFFERS = "equal", "rounding", "cannot tell", "DIFFERS"

_MOST_ROWS = 256
_MOST_BYTES = 1 << 30  # XLA computes all rows of the sample at once
_TRIALS = 4
_PLAIN_ROUNDING = 32  # in units of the last place; a larger difference has to be explained
_MOST_PLAIN_ROUNDING = 0.02  # of a value, whose last place in half precision is nearly half that
_MARGIN = 16  # the engine rounds differently in every step, and a trial in few
_MARGIN_IN_HALF_PRECISION = 4  # where a trial changes the second digit
_GROSS = 0.1  # of a row's largest value; however it is explained, that is no mere rounding
_CHAOS = 0.01  # of an output's usual size


class Difference(NamedTuple):
    output: str
    largest: float
    size: float  # the mean magnitude of XLA's values
    verdict: str


@dataclasses.dataclass(frozen=True, repr=False)
class Check:
    """How a call's results compare with plain XLA's. `f.check(*args, **kwargs)` returns one.

    It is true if `ok` is. Printing it gives a table with each output's largest difference, and
    one of the verdicts `equal`, `rounding`, `cannot tell` and `DIFFERS`.
    """

    _heading: str
    _differences: tuple[Difference, ...]

    @property
    def ok(self) -> bool:
        """Whether no output differs by more than rounding can explain."""
        return all(x.verdict != DIFFERS for x in self._differences)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        cells = [
            [x.output, f"{x.largest:.3g}", f"{x.size:.3g}", x.verdict] for x in self._differences
        ]
        table = as_table([["output", "largest difference", "usual size", "verdict"], *cells])
        notes = {
            UNKNOWN: "XLA's own result changes as much with the last digits of the inputs.",
            DIFFERS: 'rounding does not explain this. Pass engine="xla", and please report it.',
        }
        verdicts = {x.verdict for x in self._differences}
        told = [f"{verdict}: {note}" for verdict, note in notes.items() if verdict in verdicts]
        return "\n".join([self._heading, table, *told])


def check(specialization: Specialization, task: Task, call: Call) -> Check:
    names = [x.name for x in specialization.outputs]
    return check_job(task, specialization.operands(call, task.rows), names)


def check_job(task: Task, operands: Sequence[Array], names: Sequence[str]) -> Check:
    job = task.job
    if job.is_program:
        operands = [
            x if hasattr(x, "shape") else np.asarray(x, y.dtype)
            for x, y in zip(operands, job.inputs, strict=True)
        ]
    if not _context.at_top_level() or any(type(x) is jax.ShapeDtypeStruct for x in operands):
        raise TypeError(
            "check computes, so it needs real arrays. Call it outside jit, grad and vmap."
        )
    if task.rows == 0:
        return Check("The batch is empty.", ())
    most = Reference.most_rows(job)
    count = task.rows if job.division.whole else job.division.only_chunk or min(task.rows, most)
    picked = np.linspace(0, task.rows - 1, count).round().astype(int)
    on_host = (_processes.to_host(x) if isinstance(x, jax.Array) else x for x in operands)
    inputs = [x[picked] if spec.mapped else x for spec, x in zip(job.inputs, on_host, strict=True)]

    with for_a_kernel(job.is_program):  # so that XLA also computes the maps in it
        reference = Reference(job, inputs, count)
    schedule = _planner.schedule(job, task.rows, _devices.at_top_level(task, operands)[0])
    actual = schedule.kernel and KernelExecutor(job.inputs, job.outputs, schedule, count).run(
        inputs
    )
    actual = actual or _launch.launch(task._replace(rows=count), inputs)
    differences = tuple(
        _compare(name, spec, np.asarray(y), reference, place)
        for place, (name, spec, y) in enumerate(zip(names, job.outputs, actual, strict=True))
    )
    rows = "" if job.is_program else f", on {count:,} of {counted(task.rows, 'row')}"
    return Check(f'engine="{schedule.engine}" against plain XLA{rows}:', differences)


class Reference:
    """XLA's results for all rows of `inputs` at once."""

    @staticmethod
    def most_rows(job: Job) -> int:
        return min(max(_MOST_BYTES // max(job.cost.total_row_bytes, 1), 1), _MOST_ROWS)

    def __init__(self, job: Job, inputs: Sequence[HostArray], rows: int) -> None:
        self._inputs = inputs
        is_coarse = any(_is_half(spec.dtype) for spec in (*job.inputs, *job.outputs))
        self.margin = _MARGIN_IN_HALF_PRECISION if is_coarse else _MARGIN
        self._jaxpr, consts = _derive.trace_chunk(job, rows)
        self._fixed = [*consts, np.ones(rows, np.float32)]
        run = jax_jit(functools.partial(jax.core.eval_jaxpr, self._jaxpr, ()))
        self.outputs = list(map(np.asarray, run(*self._fixed, *inputs)))

    @functools.cached_property
    def trials(self) -> list[list[HostArray]]:
        """The same with the last digits changed, in the inputs and after math functions."""
        run = jax_jit(functools.partial(jax.core.eval_jaxpr, disturbed(self._jaxpr), ()))
        random, trials = np.random.default_rng(0), []
        for _ in range(_TRIALS):
            inputs = [_nudged(x, random) for x in self._inputs]
            with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):  # a row's error
                trials.append(list(map(np.asarray, run(*self._fixed, *inputs))))
        return trials


def _is_half(dtype: DType) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating)) and dtype.itemsize <= 2


def plain_rounding(dtype: DType) -> float:
    """The relative difference that needs no explaining."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return 0.0
    return min(_PLAIN_ROUNDING * float(jnp.finfo(dtype).eps), _MOST_PLAIN_ROUNDING)


def _nudged(x: HostArray, random: np.random.Generator) -> HostArray:
    """`x` with other last digits, away from zero, so that truncating gives the same integer."""
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    factor = 1 + float(jnp.finfo(x.dtype).eps) * random.integers(
        1, 3 if _is_half(x.dtype) else 5, x.shape
    )
    with np.errstate(all="ignore"):
        return np.asarray(x * factor).astype(x.dtype)


def _compare(
    name: str, spec: ArgumentSpec, actual: HostArray, reference: Reference, place: int
) -> Difference:
    def has_rows(x: Array) -> Array:
        return x.reshape(len(x) if spec.mapped else 1, -1)

    expected = has_rows(reference.outputs[place])
    gap, magnitude = distance(has_rows(actual), expected), np.abs(_wide(expected))
    magnitude = np.where(np.isfinite(magnitude), magnitude, 0)
    size, largest = float(magnitude.sum() / max(magnitude.size, 1)), float(gap.max(initial=0))
    usual = magnitude.mean(1, keepdims=True) if magnitude.size else 0
    excess = (gap - plain_rounding(spec.dtype) * (magnitude + usual)).max(1, initial=0)
    if not excess.any():
        return Difference(name, largest, size, ROUNDING if largest else EQUAL)

    noise = np.zeros(len(expected))
    for trial in reference.trials:
        noise = np.maximum(noise, distance(has_rows(trial[place]), expected).max(1))
    unexplained, jumps = excess > reference.margin * noise, noise > _CHAOS * size
    if not unexplained.any():
        verdict = UNKNOWN if largest > _CHAOS * size else ROUNDING
    else:
        # A row on an edge, such as one more step of a loop, jumps by luck. So other rows stand in.
        alike = np.count_nonzero(reference.margin * noise >= np.median(excess[unexplained]))
        if np.count_nonzero(unexplained) > 2 * alike or largest > reference.margin * noise.max():
            verdict = DIFFERS
        else:
            verdict = UNKNOWN if jumps.any() else ROUNDING
    if verdict == ROUNDING and (excess > _GROSS * magnitude.max(1)).any():
        verdict = UNKNOWN
    return Difference(name, largest, size, verdict)


def _wide(x: HostArray) -> HostArray:
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def distance(a: HostArray, b: HostArray) -> HostArray:
    """The absolute difference: zero where both are the same, and infinite where just one is NaN."""
    with np.errstate(all="ignore"):
        gap = np.nan_to_num(np.abs(_wide(a) - _wide(b)), nan=np.inf, posinf=np.inf)
        if not jnp.issubdtype(a.dtype, jnp.inexact):
            gap = np.maximum(gap, 1)  # large integers can be equal as floats
        return np.where((a == b) | ((a != a) & (b != b)), 0, gap)
