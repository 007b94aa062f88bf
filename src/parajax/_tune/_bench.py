"""Compiling, checking and timing candidates in this process."""

import dataclasses
import math
import random
import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .._base import _processes, _signals
from .._base._arrays import Array, HostArray, PyTree
from .._base._leaves import is_float0, is_key
from .._base._messages import summarize
from .._base._threads import Pool
from ._report import FAILED, MEASURED, MISMATCH, STOPPED, Candidate, Values, ranked

clock = time.perf_counter

# A quick call is timed in a loop of about this length.
_SHORTEST_SAMPLE_SECONDS = 2e-3
_MOST_CALLS_PER_SAMPLE = 100
# A few short samples cannot rank close candidates on a busy machine. Unless `repeats` is given,
# they get more rounds for as long as these are cheap.
_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 25
_CHEAP_SECONDS = 5.0

# From a candidate's values to what compiles it, and what runs it once that is done.
Prepare = Callable[[Values], tuple[Callable[[], object], Callable[[], PyTree]]]


@dataclasses.dataclass(frozen=True)
class Rules:
    repeats: int | None = None
    budget: float | None = None
    max_workers: int = 1
    rtol: float | None = None
    atol: float | None = None
    seed: int = 0


@dataclasses.dataclass(eq=False)
class _Entry:
    candidate: Candidate
    run: Callable[[], PyTree]
    calls: int = 1


class Bench:
    """With several processes, each decision rests on values that all of them share."""

    def __init__(
        self, prepare: Prepare, rules: Rules, reference: list[HostArray] | None = None
    ) -> None:
        self._prepare, self._rules = prepare, rules
        self.reference = reference  # the first working candidate's output
        self.first_error: Exception | None = None
        self._random = random.Random(rules.seed)
        self._deadline = math.inf if rules.budget is None else clock() + rules.budget
        self._leader: _Entry | None = None

    def measure(self, batch: Sequence[Candidate]) -> bool:
        """Fill in the candidates of `batch`, and say whether time is left."""
        # The leader so far runs again, so that a machine whose speed drifts treats all alike.
        racing = [] if self._leader is None else [self._leader]
        for entry in self._compile(batch):
            if (racing and self._is_late()) or not self._attempt(
                entry.candidate, self._warm_up, entry
            ):
                continue
            racing += [entry] if entry.candidate.status != MISMATCH else []
        entries = list(racing)
        for round_ in range(self._rules.repeats or _MOST_ROUNDS):
            racing = self._next_round(racing, round_)
            for entry in self._random.sample(racing, len(racing)):
                if any(x.candidate.works for x in entries) and self._is_late():
                    break
                self._attempt(entry.candidate, self._sample, entry)
        working = [x.candidate for x in entries if x.candidate.works]
        self._leader = next(
            (x for x in entries if working and x.candidate is ranked(working)[0]), None
        )
        return self._leader is None or not self._is_late()

    def _next_round(self, racing: list[_Entry], round_: int) -> list[_Entry]:
        """The entries to time once more, after `round_` rounds."""
        if round_ == 0:
            return racing
        timed = [entry for entry in racing if entry.candidate.works]
        best = min((entry.candidate.median or 0.0 for entry in timed), default=0.0)
        limit = best * (3 if round_ == 1 else 1.5)
        close = [entry for entry in timed if min(entry.candidate.times) <= limit]
        if self._rules.repeats is None and round_ >= _FEWEST_ROUNDS:
            cost = sum(entry.calls * (entry.candidate.median or 0.0) for entry in close)
            if len(close) < 2 or cost * (round_ + 1 - _FEWEST_ROUNDS) > _CHEAP_SECONDS:
                return []
        for entry in timed:
            entry.candidate.status = MEASURED if entry in close else STOPPED
        return close

    def _compile(self, batch: Sequence[Candidate]) -> list[_Entry]:
        """Trace here, where JAX's settings hold, and compile in threads."""
        started = []

        def start(candidate: Candidate) -> None:
            compile_, run = self._prepare(candidate.values)
            started.append((_Entry(candidate, run), pool.submit(compile_)))

        pool = Pool(self._rules.max_workers, "tune")
        try:
            for candidate in batch:
                if not ((started or self._leader) and self._is_late()):
                    self._attempt(candidate, start, candidate)
            return [
                entry
                for entry, future in started
                if entry.candidate.status != FAILED
                and self._attempt(entry.candidate, future.result)
            ]
        finally:
            pool.close()

    def _attempt(self, candidate: Candidate, step: Callable[..., object], *args: object) -> bool:
        try:
            with _processes.fail_together():
                step(*args)
        except Exception as error:
            _signals.raise_if_from_handler(error)
            self.first_error = self.first_error or error
            candidate.status, candidate.times = FAILED, []
            candidate.error = f"{type(error).__name__}: {summarize(error)}"
        return candidate.status != FAILED

    def _warm_up(self, entry: _Entry) -> None:
        output, seconds = self._time(entry)
        calls = _SHORTEST_SAMPLE_SECONDS / max(seconds, 1e-9)
        entry.calls = int(min(max(calls, 1), _MOST_CALLS_PER_SAMPLE))
        arrays = [_on_host(x) for x in jax.tree.leaves(output) if hasattr(x, "dtype")]
        if self.reference is None:
            self.reference = arrays
        problem = _disagreement(arrays, self.reference, self._rules)
        if _processes.gather(bool(problem)).any():
            entry.candidate.status, entry.candidate.error = MISMATCH, problem

    def _sample(self, entry: _Entry) -> None:
        entry.candidate.times.append(self._time(entry)[1])
        entry.candidate.status = MEASURED

    def _time(self, entry: _Entry) -> tuple[PyTree, float]:
        with _processes.fail_together():
            start = clock()
            for _ in range(entry.calls):
                output = jax.block_until_ready(entry.run())
            seconds = (clock() - start) / entry.calls
        return output, float(_processes.gather(seconds).max())

    def _is_late(self) -> bool:
        return self._deadline < math.inf and bool(_processes.gather(clock() > self._deadline).any())


def _on_host(x: Array) -> HostArray:
    if is_float0(x):
        return np.zeros(x.shape, bool)
    x = jax.random.key_data(x) if is_key(x.dtype) else x
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        return np.concatenate([np.ravel(shard.data) for shard in x.addressable_shards])
    return np.asarray(x)


def _disagreement(arrays: list[HostArray], reference: list[HostArray], rules: Rules) -> str:
    if [x.shape for x in arrays] != [x.shape for x in reference]:
        return "its outputs have other shapes than the first working candidate's"
    for new, old in zip(arrays, reference, strict=True):
        epsilons = [
            float(jnp.finfo(x.dtype).eps)
            for x in (new, old)
            if jnp.issubdtype(x.dtype, jnp.inexact)
        ]
        rtol = max(1e-3, 4 * max(epsilons)) if epsilons else 0.0
        rtol = rtol if rules.rtol is None else rules.rtol
        wide = np.complex128 if "c" in (new.dtype.kind, old.dtype.kind) else np.float64
        new, old = new.astype(wide), old.astype(wide)
        finite = np.abs(old[np.isfinite(old)])
        atol = rtol * finite.sum() / max(finite.size, 1) if rules.atol is None else rules.atol
        close = np.isclose(new, old, rtol, atol, equal_nan=True)
        if not close.all():
            gap = np.abs(new[~close] - old[~close]).max()
            return f"differs by {gap:.3g} from the first working candidate; see rtol and atol"
    return ""
