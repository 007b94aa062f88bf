import functools
import inspect
import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import always_divided, assert_same, check, halvings, rows  # noqa: F401

import parajax
from parajax import parallelize


@parallelize
@jax.vmap
def scaled(x, factor):
    """Multiply."""
    return x * factor


def test_exports():
    assert sorted(parajax.__all__) == sorted(
        [
            "Check",
            "Plan",
            "Report",
            "RowMixingWarning",
            "Run",
            "Saved",
            "jit",
            "load",
            "parallelize",
            "stream",
            "tune",
            "tune_jax",
            "use_cpu_devices",
            "vectorize",
            "vmap",
        ]
    )


@pytest.mark.parametrize("size", [1, 3, 4, 9, 53, 212])
@pytest.mark.parametrize("chunk_size", ["auto", None, 1, 2, 1000])
def test_matches_the_function(size, chunk_size):
    def func(tree):
        return {"a": jnp.sin(tree["x"]), "b": (tree["x"].sum(1) + tree["n"], None)}

    check(func, {"x": rows(size, 3), "n": jnp.arange(size)}, chunk_size=chunk_size)


@pytest.mark.parametrize("size", [7, 64, 1001])
def test_dealt_chunks_come_back_in_order(size):
    x = 2.0 ** (jnp.arange(size) % 23)
    check(jax.vmap(lambda x: (halvings(x), x)), x)
    assert_same(jax.jit(parallelize(jax.vmap(halvings)))(x), jax.vmap(halvings)(x))


def test_every_device_computes_its_own_rows():
    lowered = parallelize(jnp.sin, max_devices=3).lower(rows(9))
    (sharding,) = lowered.compile().output_shardings
    assert len(sharding.device_set) == 3
    assert sharding.shard_shape((9,)) == (3,)


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize(("size", "kept"), [(3, 3), (8, 8), (11, 8), (14, 12)])
def test_remainder_strategies(size, kept, chunk_size):
    x = rows(size)
    decorate = functools.partial(parallelize, jnp.exp, chunk_size=chunk_size)
    assert_same(decorate(remainder_strategy="drop")(x), jnp.exp(x[:kept]))
    if kept == size:
        assert_same(decorate(remainder_strategy="strict")(x), jnp.exp(x))
    else:
        with pytest.raises(ValueError, match="strict"):
            decorate(remainder_strategy="strict")(x)


def test_padding_repeats_the_last_row():
    seen = []

    def func(x):
        jax.debug.callback(lambda chunk: seen.append(chunk.tolist()), x)
        return x

    parallelize(func)(jnp.arange(10))
    jax.effects_barrier()
    assert sorted(seen) == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 9, 9]]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"max_devices": 0}, ValueError, "max_devices"),
        ({"max_devices": True}, TypeError, "max_devices"),
        ({"max_devices": 2.0}, TypeError, "max_devices"),
        ({"remainder_strategy": "tail"}, ValueError, "remainder_strategy"),
        ({"chunk_size": 0}, ValueError, "chunk_size"),
        ({"chunk_size": "big"}, ValueError, "chunk_size"),
        ({"chunk_size": 1.5}, TypeError, "chunk_size"),
        ({"in_axes": "x"}, TypeError, "in_axes"),
        ({"in_axes": (0, True)}, TypeError, "in_axes"),
        ({"out_axes": "max"}, ValueError, "out_axes"),
        ({"static_argnames": 1}, TypeError, "static_argnames"),
        ({"max_memory": "lots"}, ValueError, "max_memory"),
        ({"max_memory": -1}, ValueError, "max_memory"),
        ({"max_memory": True}, TypeError, "max_memory"),
    ],
)
def test_bad_options_fail_at_decoration(options, error, words):
    with pytest.raises(error, match=words):
        parallelize(**options)


def test_bad_calls():
    with pytest.raises(TypeError, match="by keyword"):
        parallelize(4)
    too_many = parallelize(jnp.sin, max_devices=np.int64(5))
    with pytest.raises(ValueError, match="max_devices=5"):
        too_many(rows(8))
    with pytest.raises(
        ValueError, match=r"mismatched sizes for mapped axes.*`x` has 8.*`factor` has 3"
    ):
        scaled(rows(8), factor=rows(3))
    with pytest.raises(ValueError, match="no arguments to map over"):
        parallelize(lambda: 1)()


@pytest.mark.parametrize("value", [2.0, jnp.float32(2), np.array(2.0), [1.0, 2.0, 3.0]])
def test_a_mapped_argument_needs_rows(value):
    with pytest.raises(ValueError, match=r"`factor.*in_axes"):
        scaled(rows(3), value)


@pytest.mark.parametrize(
    "bad",
    [
        lambda x: x.sum(0),
        lambda x: jnp.repeat(x, 2, axis=0),
        lambda x: jnp.ones(2),
        lambda x: jnp.ones(53),
        lambda x: 1.0,
        lambda x: x @ x.T,
        lambda x: x.T,
        lambda x: x[:2],
    ],
)
@pytest.mark.parametrize("size", [8, 12, 0])
@pytest.mark.filterwarnings("ignore::parajax.RowMixingWarning")
def test_an_output_must_have_one_row_per_row(bad, size):
    with pytest.raises(ValueError, match=r"result\['bad'\]"):
        parallelize(lambda x: {"good": x, "bad": bad(x)})(rows(size, 3))


@pytest.mark.parametrize("shape", [(0,), (0, 3), (6, 0)])
@pytest.mark.parametrize("strategy", ["pad", "drop"])
def test_empty_shapes(shape, strategy):
    kept = jnp.zeros(shape)[: 4 if strategy == "drop" else None]
    func = parallelize(lambda x: x + 1, remainder_strategy=strategy)
    assert_same(func(jnp.zeros(shape)), kept)
    assert_same(jax.grad(lambda x: func(x).sum())(jnp.zeros(shape)), jnp.zeros(shape))


def test_functions_that_are_particular_about_their_rows():
    check(lambda x: (2 * x.reshape(2, -1)).reshape(-1), rows(16))
    check(lambda x: x.squeeze() * 2, rows(6, 1), chunk_size=1)


def test_what_check_vma_would_get_wrong():
    x = rows(10)
    check(lambda x: jax.vmap(jax.grad(lambda w, x: w * x), (None, 0))(2.0, x), x)
    check(jax.vmap(lambda x: jax.lax.fori_loop(0, 3, lambda _, s: s + x, 0.0)), x)
    check(jax.vmap(lambda x: jax.lax.cond(x > 1, lambda: 0.0, lambda: x)), x)


def test_weak_types_survive():
    result = parallelize(lambda x: x * 2)(jnp.full(7, 1.0))
    assert (result + jnp.ones(7, jnp.float16)).dtype == jnp.float16


def test_keeps_its_identity():
    assert (scaled.__name__, scaled.__doc__.splitlines()[-1].strip()) == ("scaled", "Multiply.")
    assert list(inspect.signature(scaled).parameters) == ["x", "factor"]
    assert pickle.loads(pickle.dumps(scaled)) is scaled
    copy = pickle.loads(pickle.dumps(parallelize(operator.neg, remainder_strategy="drop")))
    assert_same(copy(jnp.arange(5)), -jnp.arange(4))


def test_a_repeated_call_does_not_trace_or_compile(caplog):
    traces = []

    @parallelize(in_axes=(0, None))
    def func(x, scale):
        traces.append(x.shape)
        return x * scale

    loss = jax.grad(lambda x: func(x, 2.0).sum())
    x = rows(10)
    loss(x)
    func(x, 2.0)
    count = len(traces)
    with jax.log_compiles():
        loss(x)
        result = func(np.asarray(x), 3.0)
    assert len(traces) == count
    assert not caplog.records
    assert_same(result, 3 * x)
    func.clear_cache()
    func(x, 2.0)
    assert len(traces) > count


def test_the_body_is_compiled_once():
    text = parallelize(jnp.tanh, chunk_size=3).lower(rows(101)).as_text()
    assert text.count("stablehlo.tanh") == 1


def test_lower_gives_the_parallel_program():
    func, x = parallelize(jax.jit(jnp.sin)), rows(10)
    for argument in (x, jax.ShapeDtypeStruct(x.shape, x.dtype)):
        lowered = func.lower(argument)
        assert "num_partitions = 4" in lowered.as_text()
        compiled = lowered.compile()
        assert "all-" not in compiled.as_text()
        assert_same(compiled(x), jnp.sin(x))
    with pytest.raises(TypeError, match="Lower the function again"):
        compiled(rows(11))
    assert func.eval_shape(x).shape == (10,)
    assert "shard_map" in str(func.trace(x).jaxpr)
