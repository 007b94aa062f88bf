"""Choosing which candidates to measure. The decorator and the command differ only in how."""

import importlib.util
import itertools
import logging
import math
import numbers
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._base import _processes
from .._base._checks import check_choice
from .._base._leaves import is_hashable, static_key
from .._base._progress import progress_bar
from ._report import NOT_TRIED, PREDICTED, Candidate, Values, format_seconds, names_of

logger = logging.getLogger("parajax")

MOST_COMBINATIONS = 1_000_000
_FEWEST_FOR_A_MODEL = 16
_MODELS = 4


def check_search(search: str) -> None:
    check_choice("search", search, ("exhaustive", "model"))
    if search == "model" and importlib.util.find_spec("xgboost") is None:
        raise ImportError(
            'search="model" needs XGBoost, which is in the extra `tune`. Run `pip install xgboost`.'
        )


def check_hyperparams(hyperparams: object) -> dict[str, list[object]]:
    if not isinstance(hyperparams, Mapping) or not all(isinstance(k, str) for k in hyperparams):
        raise TypeError(f"hyperparams must map names to lists of values, but got {hyperparams!r}.")
    lists = {}
    for name, given in hyperparams.items():
        given = given.tolist() if hasattr(given, "tolist") else given
        many = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
        values = list(itertools.islice(given, MOST_COMBINATIONS + 1)) if many else [given]
        if not values:
            raise ValueError(f"hyperparams has no value for {name!r}. List at least one.")
        if not all(map(is_hashable, values)):
            raise TypeError(f"the values of {name!r} are static, so must be hashable: {values!r}.")
        lists[name] = list({static_key(value): value for value in values}.values())
        check_combinations(map(len, lists.values()))
    return lists


def check_combinations(lengths: Iterable[int]) -> None:
    if math.prod(lengths) > MOST_COMBINATIONS:
        raise ValueError(
            f"hyperparams has more combinations than the limit of {MOST_COMBINATIONS:,}. "
            "List fewer values, or tune some of the names first."
        )


def combinations(lists: Mapping[str, Sequence[object]]) -> list[Values]:
    return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]


def search(
    candidates: Sequence[Candidate],
    measure: Callable[[list[Candidate]], bool],
    *,
    strategy: str,
    batch_size: int,
    seed: int,
    name: str,
) -> None:
    """Measure candidates, the first one first, for as long as `measure` returns True."""
    total = len(candidates)
    model = (
        _Model(candidates, seed) if strategy == "model" and total > _FEWEST_FOR_A_MODEL else None
    )
    order = [candidates[0], *random.Random(seed).sample(candidates[1:], total - 1)]
    if model is not None:
        total = max(total // 5, _FEWEST_FOR_A_MODEL)
    groups = [order] if model is None else model.groups(order, total)
    batches = (g[i : i + batch_size] for g in groups for i in range(0, len(g), batch_size))
    try:
        with progress_bar(None, f"tuning {name}", " candidates", total) as advance:
            for batch in batches:
                time_is_left = measure(batch)
                advance(len(batch))
                for x in batch:
                    logger.info("%s %s: %s", name, x.values, _outcome(x))
                if not time_is_left:
                    break
    finally:
        if model is not None:
            model.mark_the_rest()


def _outcome(candidate: Candidate) -> str:
    return f"{candidate.status}, {candidate.error or format_seconds(candidate.median)}"


class _Model:
    """Boosted trees that predict the logarithm of a candidate's time from its values."""

    def __init__(self, candidates: Sequence[Candidate], seed: int) -> None:
        self._candidates, self._seed = candidates, seed
        names = names_of(candidates)
        columns = [
            _column(list(x)) for x in zip(*(x.listed(names) for x in candidates), strict=True)
        ]
        self._features = np.array(columns, float).T

    def groups(self, order: list[Candidate], total: int) -> Iterator[list[Candidate]]:
        """Start at random, then take what some model of a few expects to be fastest."""
        taken = total // 3
        yield order[:taken]
        while taken < total:
            count = min(max(total // 12, 2), total - taken)
            taken += count
            if (predictions := self._predict()) is None:
                yield [x for x in order if x.status == NOT_TRIED][:count]
                continue
            hope = _processes.gather(predictions.mean(0) - predictions.std(0))[0]
            by_hope = (self._candidates[i] for i in np.argsort(hope, kind="stable"))
            yield [x for x in by_hope if x.status == NOT_TRIED][:count]

    def mark_the_rest(self) -> None:
        if (predictions := self._predict()) is not None:
            for candidate, value in zip(self._candidates, predictions.mean(0), strict=True):
                if candidate.status == NOT_TRIED:
                    candidate.status, candidate.predicted = PREDICTED, math.exp(value)

    def _predict(self) -> Any:
        import xgboost

        tried = {i: x for i, x in enumerate(self._candidates) if x.status != NOT_TRIED}
        logs = {i: math.log(max(x.median or 0, 1e-9)) for i, x in tried.items() if x.works}
        if not logs:
            return None
        labels = [logs.get(i, max(logs.values())) for i in tried]  # a failure counts as slow
        known = xgboost.DMatrix(self._features[list(tried)], labels, nthread=1)
        everything = xgboost.DMatrix(self._features, nthread=1)
        settings = {"max_depth": 4, "eta": 0.2, "subsample": 0.7, "lambda": 0.1, "nthread": 1}
        seeds = range(self._seed * _MODELS, (self._seed + 1) * _MODELS)
        models = (xgboost.train({**settings, "seed": seed}, known, 60) for seed in seeds)
        return np.array([model.predict(everything) for model in models])


def _column(values: list[Any]) -> list[float]:
    """Numbers stand for themselves, and other values for their place in the list."""
    if all(isinstance(value, numbers.Real) and abs(float(value)) < 1e30 for value in values):
        return values
    places: dict[object, int] = {}
    return [places.setdefault(static_key(value), len(places)) for value in values]
