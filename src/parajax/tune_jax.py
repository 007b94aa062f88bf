"""The interface of the `tune-jax` package, on [`tune`][parajax.tune].

Example:
    ```python
    import jax
    import jax.numpy as jnp
    from parajax import tune_jax

    def total(x, unroll):
        return jax.lax.scan(lambda s, v: (s + v, None), 0.0, x, unroll=unroll)[0]

    tuned = jax.jit(tune_jax.tune(total, hyperparams={"unroll": [1, 4]}))
    assert tuned(jnp.ones(100)) == 100
    print(tune_jax.tabulate(tuned))
    ```
"""

import functools as _functools
import typing as _typing
from collections import abc as _abc

from . import _tune
from ._base._arrays import PyTree as _PyTree
from ._base._messages import as_table as _as_table
from ._tune._search import logger as tune_logger

__all__ = ["tabulate", "tune", "tune_logger"]


class _Timing(_typing.NamedTuple):
    hyperparams: dict[str, object]
    t_mean: float
    t_std: float


def tune(
    fn_to_tune: _abc.Callable[..., _PyTree],
    hyperparams: _abc.Mapping[str, object],
    max_workers: int = 32,
    in_shardings: _PyTree = None,
    out_shardings: _PyTree = None,
    device: object = None,
    example_args: _abc.Sequence[_PyTree] | None = None,
    example_kws: _abc.Mapping[str, _PyTree] | None = None,
    store_timing_results: bool = True,
) -> _typing.Any:
    """Tune a function's keyword arguments at its first call, as `parajax.tune` does.

    The result has `timing_results`: for each candidate that worked, by id, its `hyperparams` and
    its `t_mean` and `t_std` in seconds. That stays empty without `store_timing_results`.
    """
    tuned = _tune.tune(
        fn_to_tune,
        hyperparams,
        max_workers=max_workers,
        in_shardings=in_shardings,
        out_shardings=out_shardings,
        device=device,
        example_args=example_args,
        example_kws=example_kws,
    )
    # `jax.jit` copies a function's attributes at once, so this one is filled in place.
    timings: dict[int, _Timing] = {}

    @_functools.wraps(fn_to_tune, updated=())
    def call(*args: _PyTree, **kwargs: _PyTree) -> _PyTree:
        result = tuned(*args, **kwargs)
        if store_timing_results:
            rows = [x for x in tuned.report.rows if x.works]
            timings.clear()
            timings.update(
                (i, _Timing(x.values, x.mean or 0.0, x.std or 0.0)) for i, x in enumerate(rows)
            )
        return result

    vars(call)["timing_results"] = timings
    return call


def tabulate(x: _typing.Any) -> str:
    """A tuned function's `timing_results`, or the function itself, as a table, fastest first."""
    timings = getattr(x, "timing_results", x)
    if not isinstance(timings, _abc.Mapping):
        raise TypeError(
            f"expected a function from tune_jax.tune or its timing_results, but got {x!r}."
        )
    names = list(dict.fromkeys(name for row in timings.values() for name in row.hyperparams))
    rows = [
        [
            str(i),
            *(" ".join(str(row.hyperparams.get(name)).split()) for name in names),
            f"{row.t_mean:.4e}",
            f"{row.t_std:.4e}",
        ]
        for i, row in sorted(timings.items(), key=lambda item: item[1].t_mean)
    ]
    return _as_table([["id", *names, "t_mean (s)", "t_std (s)"], *rows])
