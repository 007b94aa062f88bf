"""`jax.debug.callback` and `debug.print` on the engines."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, halvings, normal, on_simd
from jax import lax

import parajax

pytestmark = pytest.mark.usefixtures("each_engine")

X = np.arange(1, 38, dtype=np.float32)  # which leaves some lanes idle


class Log(list):
    def __call__(self, *values):
        jax.debug.callback(lambda *x: self.append(tuple(np.asarray(y).item() for y in x)), *values)

    def taken(self):
        jax.effects_barrier()
        seen, self[:] = sorted(self), []
        return seen

    __hash__ = object.__hash__


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_each_step_of_each_row_is_seen_once(outer):
    log = Log()

    def row(x):
        def step(state):
            log(x, state[1])
            return state[0] / 2, state[1] + 1

        log(x, -1)
        count = lax.while_loop(lambda s: s[0] > 1, step, (x, 0))[1]
        log(x, count)
        return count

    counts = outer(lambda x: on_simd(row, x))(X)
    assert_same(counts, jax.vmap(halvings)(X))
    assert log.taken() == [
        (x, i) for x, n in zip(X, counts.tolist(), strict=True) for i in range(-1, n + 1)
    ]


def test_a_branch_that_a_row_skips_is_silent(each_engine):
    log = Log()

    def row(x):
        lax.cond(x % 5 == 0, lambda: log(x), lambda: None)
        return x

    parajax.parallelize(lambda x: lax.map(row, x), engine=each_engine)(X)
    assert log.taken() == [(x,) for x in X[4::5]]


def test_operands_of_every_kind(each_engine):
    seen = {}

    def row(w, i, x):
        values = dict(
            z=x + 1j * w, half=x.astype("bfloat16"), flags=x > 0, w=w, none=x[:0], one=x[:1]
        )
        jax.debug.callback(
            lambda i, **values: seen.setdefault(int(i), []).append(values), i, **values
        )
        return x

    args = normal(2, 3, seed=1), np.arange(5), normal(5, 2, 3)
    for func in (jax.vmap(row, (None, 0, 0)), parajax.vmap(row, (None, 0, 0), engine=each_engine)):
        func(*args)
        jax.effects_barrier()
    for i in range(5):
        expected, actual = seen[i]
        assert_same(actual, expected, 0, 0)


def test_a_large_batch_is_traced_as_a_loop_and_jax_s_own_vmap_is_as_it_was():
    row = jax.jit(lambda x: jax.debug.print("{}", x) or jnp.sin(x))
    x = jax.ShapeDtypeStruct((300,), np.float32)
    plain = str(jax.make_jaxpr(jax.vmap(row))(x)).count("debug_")
    ours = parajax.vmap(row, engine="xla", chunk_size=300, max_devices=1)
    assert str(jax.make_jaxpr(ours)(x)).count("debug_") <= 4
    assert str(jax.make_jaxpr(jax.vmap(lambda x: row(x)))(x)).count("debug_") == plain >= 300


@pytest.mark.parametrize("on_xla", [False, True])
def test_a_batch_function_with_a_callback_for_each_row_is_traced_for_few_rows(on_xla, each_engine):
    log, sizes, x = Log(), [], np.arange(1000, dtype="f4")

    def func(x):
        sizes.append(x.shape[0])
        return jax.vmap(lambda x: jax.debug.callback(log, x) or 2 * x)(x)

    engine = "xla" if on_xla else each_engine
    assert_same(parajax.parallelize(func, engine=engine, max_devices=1)(x), 2 * x)
    jax.effects_barrier()
    assert {float(x) for (x,) in log.taken()} == set(x)
    assert max(n for n in sizes if isinstance(n, int)) < 200


def test_printing(capsys):
    on_simd(lambda x: jax.debug.print("row {x:.0f}", x=x) or x, X)
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(f"row {x:.0f}" for x in X)


def test_equal_programs_keep_their_own_callbacks(each_engine):
    logs = Log(), Log()
    funcs = [parajax.vmap(lambda x, log=log: log(x) or x, engine=each_engine) for log in logs]
    for func, x in zip(funcs * 2, (X[:9], X[9:18], X[18:27], X[27:36]), strict=True):
        func(x)
        gc.collect()
    assert [[x for (x,) in log.taken()] for log in logs] == [
        [*X[:9], *X[18:27]],
        [*X[9:18], *X[27:36]],
    ]


def test_a_callback_s_error_is_raised(each_engine):
    def fussy(x):
        assert x != 3, "three"

    func = parajax.vmap(
        lambda x: jax.debug.callback(fussy, x) or x, engine=each_engine, max_devices=1
    )
    with pytest.raises(Exception, match="three"):
        jax.block_until_ready(func(X[:4]))
    jax.jit(lambda x: jax.debug.callback(abs, x))(1)  # or the next barrier raises it again
    assert_same(func(X[4:8]), X[4:8])


def test_a_callback_in_a_condition_is_refused():
    def row(x):
        return lax.while_loop(lambda y: jax.debug.print("{}", y) or y > 1, jnp.sqrt, x)

    with pytest.raises(ValueError, match=r"callback in a loop's condition.*test_callbacks.py"):
        on_simd(row, X)
