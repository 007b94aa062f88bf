"""The `tune` decorator."""

import collections
import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import (
    Any,
    Concatenate,
    Generic,
    Literal,
    NamedTuple,
    ParamSpec,
    Self,
    TypeVar,
    overload,
)

import jax

from .._base import _processes
from .._base._arrays import PyTree
from .._base._cache import RecentCache
from .._base._checks import check_amount, check_count, check_folder
from .._base._cpu import usable_cores
from .._call._arguments import Call
from .._call._options import check_options
from .._call._wrapper import Wrapper
from .._core._devices import Device, committed_sharding
from .._parallelize import Parallelized
from . import _saved
from ._bench import Bench, Rules
from ._inputs import Stage, has_tracers
from ._report import Candidate, Report, Values, ranked
from ._search import check_hyperparams, check_search, logger, search
from ._subject import Arguments, make_subject, values_key

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")

_BATCH_SIZE = 32  # the candidates that are compiled, and then race each other


class TuneOptions(NamedTuple):
    lists: dict[str, list[object]]
    static_argnames: tuple[str, ...]
    search: str
    rules: Rules
    stage: Stage
    cache: Path | None


class Tuned(Wrapper, Generic[P, R]):
    """A function that `tune` has decorated."""

    def __init__(self, func: Callable[P, R], options: TuneOptions) -> None:
        super().__init__(func, options)
        if not options.lists and not isinstance(func, Parallelized):
            raise ValueError("nothing to tune: pass hyperparams, or a parallelized function.")
        self._options = options
        self._subject = make_subject(func, list(options.lists), options.static_argnames)
        self._reports: RecentCache[tuple[Report, Values]] = RecentCache(4096)
        self._latest: collections.deque[Report] = collections.deque(maxlen=1)
        self._lock = threading.RLock()

    @property
    def report(self) -> Report:
        """The report for the latest call."""
        if not self._latest:
            raise AttributeError("there is no report yet: the first call tunes, and makes one.")
        return self._latest[-1]

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        given = {name: kwargs.pop(name) for name in self._options.lists if name in kwargs}
        arguments: Arguments = (args, kwargs)
        call = self._subject.flatten(arguments, self._bound)
        shardings = (
            None if has_tracers(call.operands) else tuple(map(committed_sharding, call.operands))
        )
        types = call.key(), values_key(given)
        found = self._reports.get((types, shardings))
        if found is None:
            with self._lock:
                found = self._reports.get((types, shardings)) or self._tune(
                    arguments, given, shardings
                )
                self._reports.put((types, shardings), found)
                self._reports.put((types, None), found)  # a trace can use what real inputs found
        self._latest.append(found[0])
        result: R = self._subject.call(found[1], arguments, self._bound)
        return result

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Tuned[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "Tuned[Q, R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._bind(instance)

    def _tune(
        self, arguments: Arguments, given: Values, shardings: Hashable
    ) -> tuple[Report, Values]:
        options, subject, bound = self._options, self._subject, self._bound
        call: Call = subject.flatten(arguments, bound)
        with jax.core.eval_context():
            inputs, note = options.stage.inputs(arguments)
            lists = {**options.lists, **{name: [value] for name, value in given.items()}}
            candidates = list(map(Candidate, subject.space(lists, inputs, bound)))
            stage, rules = options.stage, options.rules
            context = (
                _saved.describe_options(subject.options),
                shardings,
                stage[2:],
                rules.rtol,
                rules.atol,
            )
            key = _saved.make_key(subject.func, call, candidates, context) if options.cache else {}
            open_names = subject.open_names(lists)
            loaded = options.cache and _saved.load(options.cache, key, candidates, open_names)
            if _all_agree(loaded and loaded[0]) and loaded:
                report = Report(loaded[0], f"Read from the cache. {loaded[1]}")
            else:
                self._search(candidates, inputs)
                report = Report(candidates, note)
                if options.cache:
                    _saved.save(options.cache, key, candidates, open_names, note)
        logger.info("%s: the best is %s", self._name, report.best)
        return report, dict(report.best)

    @property
    def _name(self) -> str:
        return getattr(self, "__name__", "function")

    def _search(self, candidates: list[Candidate], inputs: Arguments) -> None:
        rules, out_shardings = self._options.rules, self._options.stage.out_shardings
        bench = Bench(lambda x: self._subject.prepare(x, inputs, self._bound, out_shardings), rules)
        size = (
            _BATCH_SIZE if rules.budget is None else int(_processes.gather(rules.max_workers).min())
        )
        strategy = self._options.search
        search(
            candidates,
            bench.measure,
            strategy=strategy,
            batch_size=size,
            seed=rules.seed,
            name=self._name,
        )
        if not any(x.works for x in candidates):
            reasons = "".join(
                f"\n  {x.values}: {x.error}" for x in ranked(candidates)[:20] if x.error
            )
            raise RuntimeError(
                f"no candidate for {self._name} works:{reasons}"
            ) from bench.first_error


def _all_agree(candidates: Any) -> bool:
    """Whether every process has read the same winner from its cache."""
    winner = candidates.index(ranked(candidates)[0]) if candidates else -1
    return bool((_processes.gather(winner) == winner).all())


@overload
def tune(
    func: Callable[P, R],
    /,
    hyperparams: Mapping[str, object] | None = None,
    *,
    search: Literal["exhaustive", "model"] = "exhaustive",
    repeats: int | None = None,
    budget: float | None = None,
    max_workers: int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    static_argnames: str | Iterable[str] = (),
    example_args: Sequence[PyTree] | None = None,
    example_kws: Mapping[str, PyTree] | None = None,
    in_shardings: PyTree = None,
    out_shardings: PyTree = None,
    device: Device = None,
    cache: str | os.PathLike[str] | None = None,
    seed: int = 0,
) -> Tuned[P, R]: ...
@overload
def tune(
    func: None = None,
    /,
    hyperparams: Mapping[str, object] | None = None,
    *,
    search: Literal["exhaustive", "model"] = "exhaustive",
    repeats: int | None = None,
    budget: float | None = None,
    max_workers: int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    static_argnames: str | Iterable[str] = (),
    example_args: Sequence[PyTree] | None = None,
    example_kws: Mapping[str, PyTree] | None = None,
    in_shardings: PyTree = None,
    out_shardings: PyTree = None,
    device: Device = None,
    cache: str | os.PathLike[str] | None = None,
    seed: int = 0,
) -> Callable[[Callable[P, R]], Tuned[P, R]]: ...
def tune(
    func: Callable[P, R] | None = None,
    /,
    hyperparams: Mapping[str, object] | None = None,
    *,
    search: Literal["exhaustive", "model"] = "exhaustive",
    repeats: int | None = None,
    budget: float | None = None,
    max_workers: int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    static_argnames: str | Iterable[str] = (),
    example_args: Sequence[PyTree] | None = None,
    example_kws: Mapping[str, PyTree] | None = None,
    in_shardings: PyTree = None,
    out_shardings: PyTree = None,
    device: Device = None,
    cache: str | os.PathLike[str] | None = None,
    seed: int = 0,
) -> Tuned[P, R] | Callable[[Callable[P, R]], Tuned[P, R]]:
    """Measure a function under several settings, and from then on use the fastest.

    The first call with new shapes, dtypes, shardings or static values tunes.

    Args:
        func: A function to compile, or one from `parallelize` or `parajax.vmap`, whose
            `chunk_size` and `max_devices` are then searched unless you have fixed them. `engine`
            may be among its hyperparameters.
        hyperparams: The values to try for each static keyword argument. A single value counts as
            a list of one. A call that passes one of these arguments by keyword fixes it.
        search: `"exhaustive"` measures every combination. `"model"` measures a fifth of them, and
            at least 16, guided by XGBoost.
        repeats: The rounds in which each candidate is timed, unless it is a clear loser. By
            default 5, and up to 25 for close candidates, while those take under 5 seconds more.
        budget: The seconds after which nothing more is started, once one candidate has a time.
        max_workers: How many candidates compile at once. By default, one for each core.
        rtol: How far an output may differ from the first working candidate's, relative to it. By
            default 0.001, more for half precision, and 0 for integers.
        atol: The same, in absolute terms. By default, `rtol` times the output's mean magnitude.
        static_argnames: Other parameters that are static, as for `parallelize`.
        example_args: What to time on when the call's arguments are traced, as under `jax.jit`.
        example_kws: The same for keyword arguments.
        in_shardings: Where to put the positional arguments for timing, as a pytree prefix.
        out_shardings: Where to put the outputs while timing.
        device: The device on which to put all arguments for timing.
        cache: A folder that keeps the results for other processes.
        seed: Fixes the order of the candidates and the model's choices.

    Returns:
        The function. Its `report` attribute is the [`Report`][parajax.Report] for its latest call.

    Example:
        ```python
        import jax
        import jax.numpy as jnp
        from parajax import tune

        @tune(hyperparams={"unroll": [1, 4]})
        def total(x, *, unroll=1):
            return jax.lax.scan(lambda s, v: (s + v, None), 0.0, x, unroll=unroll)[0]

        assert total(jnp.ones(1000)) == 1000
        print(total.report)
        ```
    """
    check_search(search)
    if not isinstance(example_args, tuple | list | None):
        raise TypeError("example_args must be a tuple of arguments, as in example_args=(x,).")
    workers = usable_cores() if max_workers is None else max_workers
    options = TuneOptions(
        lists=check_hyperparams({} if hyperparams is None else hyperparams),
        static_argnames=check_options(static_argnames=static_argnames).static_argnames,
        search=search,
        rules=Rules(
            repeats=None if repeats is None else check_count("repeats", repeats, "or None"),
            budget=check_amount("budget", budget),
            max_workers=check_count("max_workers", workers, "or None"),
            rtol=check_amount("rtol", rtol),
            atol=check_amount("atol", atol),
            seed=check_count("seed", seed, least=0),
        ),
        stage=Stage(example_args, example_kws, in_shardings, out_shardings, device),
        cache=None if cache is None else check_folder("cache", cache),
    )
    if func is None:
        return functools.partial(Tuned, options=options)
    return Tuned(func, options)
