import logging

import jax
import pytest
from helpers import assert_same, rows

from parajax import tune_jax

X = rows(8)


def scaled(x, *, block, order="rows"):
    return x * (block // block)


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit])
def test_results_and_their_table(outer, caplog):
    tuned = outer(
        tune_jax.tune(scaled, {"block": [1, 0, 2], "order": "by\ncolumns"}, example_args=(X,))
    )
    with caplog.at_level(logging.INFO, tune_jax.tune_logger.name):
        assert_same(tuned(X), X)
    assert "the best is" in caplog.text
    assert {row.hyperparams["block"] for row in tuned.timing_results.values()} == {1, 2}
    header, *lines = tune_jax.tabulate(tuned).splitlines()
    assert header.split() == ["id", "block", "order", "t_mean", "(s)", "t_std", "(s)"]
    means = [float(line.split()[-2]) for line in lines]
    assert (len(means), means) == (2, sorted(means))
    assert tune_jax.tabulate(tuned.timing_results) == tune_jax.tabulate(tuned)


def test_results_need_not_be_stored():
    tuned = tune_jax.tune(
        scaled, hyperparams={"block": 4}, store_timing_results=False, device=jax.devices()[1]
    )
    assert_same(tuned(X), X)
    assert not tuned.timing_results
    with pytest.raises(TypeError, match="timing_results"):
        tune_jax.tabulate(scaled)
