"""Whole programs: which maps are found in them, and loops that several threads share."""

import functools
import itertools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, halvings, needs, normal, seeds
from jax import lax
from on_engine import eagerly, on_threads
from programs import check, random_program, whole

import parajax
from parajax._compiler import ProgramCompiler
from parajax._compiler._ir._axes import locate, row_shape
from parajax._core import _choice

ROWS = 37


def compiler_of(func, *args):
    flat = lambda *args: jax.tree.leaves(func(*args))  # noqa: E731
    return ProgramCompiler(flat, list(map(jax.typeof, args)), len(jax.eval_shape(flat, *args)))


def loops_in_maps(func, *args):
    """Whether each loop of a program lies in a map, where all that can be one is."""
    with eagerly():
        graph = compiler_of(func, *args)._graph("simd")
    inner = (op["program"].graph for op in graph.walk() if op.name == "mapped")
    in_maps = [op for region in inner for op in region.walk() if op.name == "while"]
    return bool(in_maps) and not any(op.name == "while" for op in graph.walk())


def check_program(func, *args, engine="simd", rtol=1e-4, atol=1e-5):
    first, *others = on_threads(func, args, engine)
    assert_same(first, list(map(np.asarray, jax.tree.leaves(jax.jit(func)(*args)))), rtol, atol)
    assert_same(others, [first] * len(others), 0, 0)


def masked(step=lambda x, on: x / 2, keep=jnp.where, test=lambda x, i: (x > 1).any(), count=False):
    """A loop on a batch, written by hand."""

    def func(x):
        def advance(state):
            x, i = state
            return keep(x > 1, step(x, x > 1) + i / 999, x), i + 1

        x, i = lax.while_loop(lambda state: test(*state), advance, (x, 0))
        return x + i if count else x

    return func


def waking(x):
    """A row that was done can go on again."""
    flags = lambda state: (state[0] > 1) & ((state[1] != 1) | (state[0] < 30))  # noqa: E731
    step = lambda state: (jnp.where(flags(state), state[0] / 2, state[0]), state[1] + 1)  # noqa: E731
    return lax.while_loop(lambda state: flags(state).any(), step, (x, 0))[0]


def steps(step):
    return lambda x: lax.fori_loop(0, 30, lambda _, x: step(x), x)


def weighted(weight, x):
    return jax.vmap(steps(lambda x: jnp.sin(weight * x)))(x / 99).sum()


MAPS = {
    "an uneven loop": jax.vmap(halvings),
    "by hand": masked(),
    "until all are done": masked(test=lambda x, i: ~(~(x > 1)).all()),
    "with a limit": masked(test=lambda x, i: (x > 1).any() & (i < 3)),
    "rows on the last axis": lambda x: steps(lambda x: x[::-1].cumsum(0) / 3)(jnp.stack([x, -x])),
    "rows that a reshape merges": lambda x: steps(
        lambda x: jnp.tanh(x.reshape(-1, 2) @ jnp.ones((2, 2))).reshape(x.shape)
    )(jnp.outer(x, jnp.arange(6.0)) / 999),
    "the gradient of what rows share": lambda x: jax.grad(weighted)(1.1, x),
    "lax.map": lambda x: lax.map(lambda y: halvings(y) + x.sum(), x),
    "parajax.vmap": lambda x: parajax.vmap(halvings, out_axes="sum")(x),
}
LOOK_ALIKES = {
    "idle rows go on": masked(keep=lambda on, new, old: new),
    "another row's flag": masked(keep=lambda on, new, old: jnp.where(on | on[::-1], new, old)),
    "the other side of the choice": masked(keep=lambda on, new, old: jnp.where(on, new, new / 2)),
    "a count of the active rows": masked(step=lambda x, on: x / (2 + on.sum())),
    "the number of steps is used": masked(count=True),
    "it ends with the first row": masked(test=lambda x, i: (x > 1).all()),
    "a least number of steps": masked(test=lambda x, i: (x > 1).any() | (i < 3)),
    "rows wake up": waking,
    "a quotient of a sum": lambda x: lax.fori_loop(
        0, 30, lambda _, s: (s[0] + 1, s[1] + lax.div(s[0].sum(), 7)), (x.astype(int), 0)
    ),
    "a neighbour": steps(lambda x: (x + jnp.roll(x, 1)) / 2),
    "one row for all": steps(lambda x: x.at[5].add(x[3] / 99)),
    "all pairs": steps(lambda x: jnp.tanh(x[:, None] - x).mean(1)),
    "a scan that carries": lambda x: lax.scan(lambda c, y: (y, c), 0.0, x)[1],
}
X = 1.5 + 40 * abs(normal(ROWS))


@pytest.mark.parametrize("name", MAPS)
def test_a_loop_that_is_a_map(name, each_engine):
    func = MAPS[name]
    if name == "parajax.vmap":
        with eagerly():
            assert "1 map" in parajax.jit(func, engine=each_engine).plan(X).reason
    else:
        assert loops_in_maps(func, X)
    with eagerly():
        check_program(func, X, engine=each_engine)


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_loop_that_only_looks_like_one(name):
    assert not loops_in_maps(LOOK_ALIKES[name], X)
    with eagerly():
        check_program(LOOK_ALIKES[name], X)


@pytest.mark.parametrize(
    ("shape", "stride", "rows", "left"),
    [
        ((4, 6, 5), 5, 6, (4, 1, 5)),
        ((4, 6, 5), 10, 3, (4, 2, 5)),
        ((4, 6, 5), 5, 12, (2, 1, 5)),
        ((4, 6, 5), 1, 30, (4, 1, 1)),
        ((4, 6, 5), 5, 4, None),
        ((4, 6, 5), 2, 2, None),
        ((4, 6, 5), 120, 2, None),
    ],
)
def test_where_rows_lie(shape, stride, rows, left):
    assert (row_shape(shape, stride, rows) if locate(shape, stride, rows) else None) == left


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transform", "maps"),
    # The gradient's lanes are nearly a tie in the estimates, and depend on the version of JAX.
    [(lambda func: func, "with 1 map, 1 with a row in each lane"), (jax.grad, "with 1 map,")],
    ids=["values", "gradients"],
)
def test_a_solver_under_jax_vmap_is_one_map(transform, maps):
    diffrax = needs("diffrax")

    def solve(rate):
        term, control = (
            diffrax.ODETerm(lambda t, y, _: -rate * y),
            diffrax.PIDController(1e-5, 1e-7),
        )
        return diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0, 1, 0.1, 1.0, stepsize_controller=control
        ).ys[0]

    rates, func = jnp.linspace(0.1, 5, 500), parajax.jit(jax.vmap(transform(solve)))
    assert maps in func.plan(rates).reason
    np.testing.assert_allclose(abs(func(rates)), np.exp(-rates), rtol=2e-3)


def test_a_solver_that_counts_its_batch_stays_as_it_is():
    internal = needs("equinox.internal")

    def row(x):
        step = lambda x: x / (2 + internal.unvmap_any(x > 50))  # noqa: E731
        return lax.fori_loop(0, 20, lambda _, x: step(x) + 9, x)

    assert not loops_in_maps(jax.vmap(row), X)


GRID, LONG = normal(301, 515), normal(400_003)
SHARED = {
    "elementwise": (lambda x: jnp.exp(x) * x, LONG),
    "a stencil": (lambda x: x.at[1:-1, 1:-1].set(x[2:, 1:-1] - jnp.roll(x, 2, 1)[1:-1, 2:]), GRID),
    "every second element": (lambda x: x.at[::2, 1::2].add(x[::2, :-1:2]).at[1::2].set(2), GRID),
    "flags and bytes": (
        lambda x: (jnp.roll(x, (1, -1), (0, 1)).astype("u1") + x[::-1] == 1) | x[:, ::-1],
        np.tile(GRID > 0, (4, 1)),
    ),
    "a sum": (lambda x: jnp.sum(x + 1), LONG),
    "siblings": (lambda x: (jnp.exp(x).max(), x @ x, jnp.exp(x).mean(), jnp.exp(x)), LONG),
    "argmax": (lambda x: jnp.argmax(jnp.round(x)), LONG),
    "the sums of columns": (lambda x: abs(x).sum(0), LONG[3:].reshape(-1, 8)),
    "the sums of lines": (lambda x: abs(x).sum(1), GRID),
    "a product": (lambda x: x @ x.T, GRID),
    "a product with a long sum": (lambda x: abs(x.T) @ abs(x), LONG[3:].reshape(-1, 5)),
    "a convolution": (lambda x: jax.scipy.signal.convolve(x, x[:5, :5], "same"), GRID),
    "a Fourier transform": (jnp.fft.fft, LONG[: 1 << 17]),
    "a gather": (lambda x: x[(x.view("i4") >> 3) % len(x)], LONG),
    "running sums": (lambda x: x.cumsum(1), GRID),
}


@pytest.mark.parametrize("name", SHARED)
def test_threads_share_a_large_loop(name):
    func, x = SHARED[name]
    tally = compiler_of(func, x).kernel("row").tally
    assert sum(tally.spread.values()) > 10 * sum(tally.group.values())
    check_program(func, x, engine="row", atol=2e-3)


def test_a_small_loop_stays_on_one_thread():
    func = parajax.jit(steps(lambda x: jnp.roll(x, 1) * x), engine="row")
    assert func.plan(normal(1000)).threads == 1


def test_a_row_has_the_same_bits_alone_on_many_threads(monkeypatch):
    def row(x):
        return (x * jnp.roll(x, 1)).sum(), x[:300] @ x[: 300 * 999].reshape(300, -1)

    x, results = normal(3, 300_000), []
    for rows, threads in itertools.product((1, 3), (1, 2, 7)):
        monkeypatch.setattr(_choice, "thread_counts", lambda _, threads=threads: [threads])
        func = parajax.vmap(row, engine="row")
        func.clear_cache()
        assert func.plan(x[:rows]).threads == threads
        results.append([y[0] for y in func(x[:rows])])
    assert_same(results, results[:1] * len(results), 0, 0)
    assert_same(results[0], list(row(jnp.asarray(x[0]))), 1e-4, 1e-3)


def test_several_callers_fork_at_once(monkeypatch):
    """There are more of them than places for their teams."""
    monkeypatch.setattr(_choice, "thread_counts", lambda _: [3])
    func, x = parajax.jit(steps(lambda x: jnp.sin(jnp.roll(x, 1))), engine="row"), LONG[:50_000]
    expected, results = func(x), []
    callers = [threading.Thread(target=lambda: results.append(func(x))) for _ in range(40)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, callers))
    assert_same(results, [expected] * 40, 0, 0)


def test_a_sum_stores_what_else_needs_its_terms():
    """So the array is read once."""

    def func(x):
        return (y := jnp.exp(x)), y.sum()

    source = compiler_of(func, LONG[: 1 << 18]).kernel("row").source
    assert source.count("define i32 @task") == 1
    check_program(func, LONG, engine="row")


@pytest.mark.parametrize("fields", [3, 4])
def test_lanes_read_a_point_with_one_load(fields):
    def row(table, listed):
        return (table[listed] ** 2 * jnp.arange(fields)).sum(1), table[listed[0]]

    table, lists = normal(300, fields), np.arange(-99, 99 * 40 - 99).reshape(99, 40) * 7 % 330 - 9
    func = parajax.vmap(row, (None, 0), engine="simd")
    assert_same(func(table, lists), jax.vmap(row, (None, 0))(jnp.asarray(table), lists))


@pytest.mark.parametrize("seed", seeds(range(40), quick=6))
def test_random_whole_programs(seed, each_engine):
    assert whole.check(whole.random_program(seed), each_engine) is None


@pytest.mark.parametrize("seed", seeds(range(20), quick=4))
def test_random_rows_under_jax_vmap(seed, each_engine):
    assert check(random_program(seed), each_engine, in_jit=True) is None


def test_the_fuzzer_notices_a_false_proof(monkeypatch):
    monkeypatch.setattr("parajax._compiler._maps._control.leaves_idle_rows_alone", lambda *_: True)
    parts = {name: x[name == "x"] for name, x in whole._MASKED_PARTS.items()}
    loop = whole.Step(
        whole._MASKED.format(a=0, **parts), (whole.Step("x += 1"), whole.Step("y += 1"))
    )
    program = whole.WholeProgram((9, 4), (loop,), True)
    fails = functools.partial(whole.check, engine="simd")
    assert fails(program).kind == "wrong"
    assert len(whole.shrink(program, fails).steps[0].body) == 1


def test_a_map_repeats_a_mask_whose_source_an_earlier_map_makes():
    def func(x, y):
        x += (3 * y.ravel()).cumsum().reshape(x.shape)
        step = lambda x, y: lax.cond(y[0] & 1 == 0, lambda x: x, lambda x: x + 1, x)  # noqa: E731
        return steps(lambda x: x[:, ::-1] ^ (x >> 3))(jax.vmap(step)(x, y))

    with eagerly():
        check_program(func, *np.random.default_rng(0).integers(-999, 999, (2, 17, 17), "i4"))
