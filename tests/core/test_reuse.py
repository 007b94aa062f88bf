"""New batch sizes and more devices cost no more traces and compiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, compiles, halvings, run_child

from parajax import parallelize

SIZES = range(1000, 2001, 53)


@pytest.mark.parametrize(("engine", "most"), [("xla", 2), ("simd", 1)])
@pytest.mark.parametrize("row", [halvings, jnp.sin], ids=["uneven", "even"])
def test_new_batch_sizes(row, engine, most):
    traces = []

    def func(x):
        traces.append(x.shape)
        return jax.vmap(row)(x), x

    parallel, x = parallelize(func, engine=engine, out_axes=(0, "sum")), np.arange(2000, dtype="f4")
    expected = np.asarray(jax.vmap(row)(x))
    with compiles() as seen:
        results = [parallel(x[:size]) for size in SIZES]
    assert len(seen) <= most
    assert len(traces) <= 1 + most
    for size, result in zip(SIZES, results, strict=True):
        assert_same(result, (expected[:size], x[:size].sum()))
        assert result[0].weak_type == (row is halvings)


def test_a_function_that_reads_its_size_sees_a_true_one():
    func = parallelize(lambda x: x.reshape(len(x), -1).sum(1))
    for size in (5, 12, 5):
        assert_same(func(jnp.ones((size, 2, 2))), jnp.full(size, 4.0))


def test_a_later_size_raises_a_rows_error():
    def fussy(x):
        assert 11 not in np.asarray(x), "eleven"
        return x

    func = parallelize(lambda x: jax.pure_callback(fussy, x, x))
    for size in (8, 10):
        assert_same(func(jnp.arange(size)), jnp.arange(size))
    with pytest.raises(Exception, match="eleven"):
        func(jnp.arange(40))


@pytest.mark.parametrize("engine", ["xla", "simd"])
def test_stream_compiles_once_for_many_devices(engine):
    run_child(
        f"""
        from helpers import compiles, halvings

        x = np.arange(5000, dtype="f4")
        func = parajax.stream(jax.vmap(halvings), engine={engine!r}, block_size=50)
        with compiles() as seen:
            result = func(x).collect()
        assert seen == [{engine!r}], seen
        assert (result == jax.vmap(halvings)(x)).all()
        """,
        devices=32,
    )
