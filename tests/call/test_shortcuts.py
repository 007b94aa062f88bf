"""A call that is like an earlier one takes a short way, and only such a call."""

import contextlib
import gc
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, rows

import parajax
from parajax._call._dispatch import Dispatcher

X = rows(8)


def scaled(x, factor):
    return {"product": x * factor, "noise": jax.random.normal(jax.random.key(0)) + x}


def like_jax(ours, theirs, *args):
    expected = theirs(*args)
    for _ in range(3):
        actual = ours(*args)
        assert_same(actual, expected)
        for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
            assert (a.committed, a.devices()) == (b.committed, b.devices())
            assert jax.typeof(a).weak_type == jax.typeof(b).weak_type


@pytest.mark.parametrize("engine", ["auto", "simd"])
def test_whatever_differs_between_calls_counts(engine):
    ours = parajax.vmap(scaled, (0, None), engine=engine)
    theirs, two = jax.jit(jax.vmap(scaled, (0, None))), jnp.float32(2)
    calls = [
        *((X, factor) for factor in (two, two + 1, 2, 3, 2.5, np.float32(4), jnp.asarray(5.0))),
        *((x, two) for x in (X[:5], rows(8, 2), X.astype(int), np.asarray(X, float), np.arange(8))),
        *((jax.device_put(X, device), two) for device in jax.devices()[1:3]),
        (jnp.full(8, 3.0), 2.0),
    ]
    for args in calls:
        like_jax(ours, theirs, *args)
    for setting in [
        jax.enable_x64(True),
        jax.threefry_partitionable(False),
        jax.default_device(jax.devices()[2]),
        contextlib.nullcontext(),
    ]:
        with setting:
            like_jax(ours, theirs, X, two)
            like_jax(ours, theirs, np.linspace(0, 1, 8), 0.1)


@pytest.mark.parametrize(
    ("func", "axes", "args"),
    [
        (jnp.cumsum, (1, 0), [rows(3, 8)]),
        (jnp.cumsum, (0, 1), [rows(8, 3)]),
        (lambda x, y: (x + y, y), ((0, None), (0, None)), [X, rows(2)]),
        (jax.random.split, (0, 0), [jax.random.split(jax.random.key(0), 8)]),
        (lambda x: jax.random.key(x), (0, 0), [jnp.arange(8)]),
        (lambda x: x + X, (0, 0), [X]),
        (jnp.sin, (0, 0), [rows(1000)]),
        (jnp.sin, (0, 0), [np.arange(1001.0)]),
        (lambda x, y: x["a"] * y, ((0, None), 0), [{"a": np.arange(8.0)}, 2.5]),
    ],
)
def test_a_repeated_call_looks_nothing_up(func, axes, args):
    ours, expected = parajax.vmap(func, *axes), jax.vmap(func, *axes)(*args)
    ours(*args), ours(*args)
    with mock.patch.object(Dispatcher, "flatten", side_effect=AssertionError):
        assert_same(ours(*args), expected)


def test_a_repeated_call_still_reduces_drops_and_keeps_statics():
    mean = parajax.vmap(lambda x: (x, "name"), out_axes="mean")
    dropped = parajax.parallelize(jnp.sin, remainder_strategy="drop")
    for _ in range(3):
        assert_same(mean(X), (X.mean(), "name"))
        assert_same(dropped(X[:7]), jnp.sin(X[:4]))


def test_a_repeated_call_reads_a_mutable_array_again():
    factor = jax.new_ref(jnp.float32(2))
    func = parajax.vmap(lambda x: x * factor[...])
    func(X), func(X)
    factor[...] = 3.0
    assert_same(func(X), 3 * X)


def test_debugging_sees_a_repeated_call():
    seen = []
    func = parajax.vmap(lambda x: seen.append(0) or jnp.log(x))
    func(X), func(X)
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        func(-X)
    for forget in (func.clear_cache, jax.clear_caches):
        seen.clear()
        forget()
        func(X), func(X), func(X)
        assert seen
    for _ in range(2):
        seen.clear()
        with jax.disable_jit():
            func(X)
        assert seen


def test_a_static_number_is_no_argument():
    func = parajax.vmap(lambda x, n: x + jnp.arange(n), (0, None), static_argnames="n")
    for n in (2, 2, 2, 2, 3, 3, 3, 2):
        assert_same(func(X, n), X[:, None] + jnp.arange(n))


def test_a_repeated_call_follows_the_environment(monkeypatch):
    func = parajax.vmap(jnp.sin)
    func(X), func(X), func(X)
    for name in ("PARAJAX_ENGINE", "PARAJAX_NUM_THREADS"):
        monkeypatch.setenv(name, "many")
        with pytest.raises(ValueError, match=name):
            func(X)
        monkeypatch.delenv(name)


def test_no_argument_is_kept():
    func, x = parajax.vmap(jnp.sin), np.ones(8)
    func(x), func(x), func(x)
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None
