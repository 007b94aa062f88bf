"""The rules for whole arrays against XLA, each at a size for registers and at one for loops."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from helpers import assert_same, check_simd, normal, on_simd, on_xla, together
from jax import lax

from parajax._compiler import _driver

pytestmark = pytest.mark.usefixtures("each_engine")

ROWS = 37
INDICES = np.array([0, 1, 2, 3, -1, -2, -99, 5, 11, 99, 2**31 - 1, -(2**31)] * 4, np.int32)[:ROWS]
sizes = pytest.mark.parametrize(
    ("shape", "batched"), [((2, 3), False), ((5, 6), True), ((13, 20), False)], ids=str
)

MOVES = {
    "transpose": lambda x: (x.T, x[None].transpose(2, 0, 1) + 1),
    "reshape": lambda x: (x.T.reshape(x.shape) * 2, jnp.sin(x).ravel()[1:]),
    "slice": lambda x: (x[1:, ::2], x[::-1, -1], x[:0], x[1:2, 1:2]),
    "broadcast": lambda x: jnp.exp(x[:, 0, None]) * x[0] + jnp.tile(x[:1], (len(x), 1)),
    "concatenate": lambda x: (
        jnp.concatenate([x, x[:0], 2 * x, x[:1]]),
        jnp.hstack([jnp.exp(x)] * 6),
    ),
    "roll": lambda x: sum(jnp.roll(x, shift, axis) for shift in (1, -2) for axis in (0, 1))[::-1],
    "pad": lambda x: [
        lax.pad(x, 7.0, [(1, 2, 0), (low, 1, gap)]) for low in (2, -1) for gap in (0, 2)
    ],
    "iota": lambda x: jnp.tril(x) + jnp.arange(x.shape[1]) + jnp.eye(*x.shape),
}
REDUCTIONS = {
    "sums": lambda x: (x.sum(), x.sum(0), x.mean(1), jnp.sin(x).prod(0), x[:0].sum(0), x.var()),
    "places": lambda x: (jnp.argmax(x), jnp.argmin(x, 0), jnp.argmax(x > 0, 1)),
    "flags": lambda x: ((x > 1).any(0), (x > -1).all(), (x > 0).sum(1), lax.reduce_xor(x > 0, [1])),
    "several": lambda x: lax.reduce(
        (x, -x), (0.0, -jnp.inf), lambda a, b: (a[0] + b[0], jnp.maximum(a[1], b[1])), [1]
    ),
    "cumulative": lambda x: (
        x.cumsum(0),
        lax.cummax(x, 1, True),
        lax.cumprod(x, 1),
        lax.cumlogsumexp(x, 1),
    ),
    "windows": lambda x: (
        lax.reduce_window(x, -jnp.inf, lax.max, (2, 2), (1, 2), "SAME"),
        lax.reduce_window(x, 0.0, lax.add, (2, 2), (1, 1), [(1, 0), (0, 2)], (1, 2), (1, 2)),
    ),
    "softmax": lambda x: (jax.nn.softmax(x), jax.nn.logsumexp(x, 0)),
    "sort": lambda x: (jnp.sort(x), jnp.argsort(jnp.round(x), 0), jnp.median(x), lax.top_k(x, 2)),
    "keys": lambda x: lax.sort((jnp.round(x), x > 0, x), num_keys=2),
    "search": lambda x: (
        jnp.searchsorted(jnp.sort(x[0]), x[1]),
        jnp.interp(x[1], jnp.sort(x[0]), x[0]),
    ),
}


@sizes
@pytest.mark.parametrize("rows", [MOVES, REDUCTIONS], ids=["moves", "reductions"])
def test_moves_and_reductions(rows, shape, batched):
    x = normal(ROWS, *shape)
    x[1], x[2, 0, 1], x[3, 1], x[4, 0, 0] = 0, np.nan, 1, np.inf
    check_simd(together(rows), x, rtol=1e-4, atol=1e-5, batched=batched)


@sizes
def test_extremes_keep_nan(shape, batched):
    """Against NumPy, since in JAX 0.10 XLA loses a NaN in the maximum of a long array."""
    x = normal(ROWS, *shape)
    x[2, 0, 1], x[4, 0, 0] = np.nan, np.inf
    actual = on_simd(lambda x: (x.max(), x.min(0)), x, batched=batched)
    assert_same(actual, (x.max((1, 2)), x.min(1)), 0, 0)


INDEXING = {
    "slices": lambda x, i: (x[i], x[:, i], lax.dynamic_slice(x, (i, i // 2), (2, 2))),
    "updates": lambda x, i: (
        lax.dynamic_update_slice(x, -x[:1, :2], (i, i)),
        x.at[i].set(x[0] * 2),
        x,
    ),
    "gathers": lambda x, i: [
        x.at[jnp.array([0, i, i // 2]), 1].get(mode=m) for m in ("clip", "fill")
    ],
    "scatters": lambda x, i: [
        x.at[jnp.array([0, i, i])].add(1.0),
        x.at[:, i].max(0.5, mode="clip"),
        x.at[i % 3, i].multiply(3.0),
    ],
    "windows": lambda x, i: lax.scatter_add(
        x,
        jnp.array([[i, 1], [0, i]]),
        jnp.ones((2, 2, 2)),
        lax.ScatterDimensionNumbers((1, 2), (), (0, 1)),
    ),
    "along": lambda x, i: jnp.take_along_axis(x, (abs(x) * 3).astype("uint8") % 3, 1),
    "bins": lambda x, i: jnp.bincount(abs(x * 2).astype(int).ravel(), length=5),
    "table": lambda x, i: (
        jnp.arange(100.0)[i] + jnp.asarray(normal(200, 3))[i] + jnp.array([4.0, 5])[i]
    ),
}


@sizes
@pytest.mark.parametrize("name", INDEXING)
def test_indexing(name, shape, batched):
    """With both operands mapped, and with either of them shared."""

    def row(x, i, shared_x, shared_i):
        return [INDEXING[name](*pair) for pair in [(x, i), (x, shared_i), (shared_x, i)]]

    args = normal(ROWS, *shape), INDICES, normal(*shape), np.int32(1)
    check_simd(row, *args, in_axes=(0, 0, None, None), batched=batched)


@pytest.mark.parametrize("size", [2, 7, 37])
def test_products(size):
    def row(a, v, shared):
        whole = (a * 4).astype(int)
        stacked = jnp.einsum("bij,bkj->bik", a.reshape(2, -1, size), jnp.stack([shared, -shared]))
        return (
            a @ v,
            shared @ v,
            jnp.tanh(a) @ shared,
            v @ v,
            jnp.outer(v, v),
            whole @ whole.T,
            stacked,
        )

    args = normal(ROWS, 6, size), normal(ROWS, size, seed=1), normal(size, size, seed=2)
    check_simd(row, *args, in_axes=(0, 0, None), rtol=1e-4, atol=1e-4, batched=size == 7)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window_strides": (2, 1), "padding": "VALID", "rhs_dilation": (1, 2)},
        {"padding": [(2, 1), (0, -1)], "lhs_dilation": (2, 1)},
        {"feature_group_count": 2},
    ],
)
def test_convolutions(options):
    def row(x, kernel):
        kernel = kernel[:, : 4 // options.get("feature_group_count", 1)]
        given = {"window_strides": (1, 1), "padding": "SAME", **options}
        image, pull = jax.vjp(lambda x, k: lax.conv_general_dilated(x[None], k, **given), x, kernel)
        return image, pull(image), jnp.convolve(x[0, 0], kernel[0, 0, 0], "same")

    x, kernel = normal(9, 4, 6, 7), normal(9, 6, 4, 3, 2, seed=1)
    check_simd(row, x, kernel, rtol=1e-4, atol=1e-3)
    check_simd(row, x, kernel[0], in_axes=(0, None), rtol=1e-4, atol=1e-3, batched=True)


@pytest.mark.parametrize("length", [1, 2, 3, 8, 17, 100, 257])
def test_sorting_is_stable_at_any_length(length):
    x = np.round(normal(ROWS, length) * 2)
    np.testing.assert_array_equal(on_simd(jnp.argsort, x), np.argsort(x, kind="stable"))


@pytest.mark.parametrize("length", [32_769, 65_536, 70_001])
def test_long_sorts(length):
    x = np.round(normal(3, length) * 999)
    x[1], x[2] = np.sort(x[1])[::-1], x[2] > 0
    expected = np.argsort(x, kind="stable").astype("i4"), np.sort(x).astype("i4")
    assert_same(on_simd(lambda x: (x.argsort(), x.astype(int).sort()), x), expected)


@pytest.mark.parametrize("length", [129, 16_385, 1_000_003])
def test_long_sums_stay_accurate(length):
    def row(x):
        values = jnp.full(length, x) + jnp.arange(length) * 0
        return values.sum(), values @ jnp.ones(length), values.cumsum()[-1]

    for total in on_simd(row, np.float32([0.1, 0.7, 1 / 3])):
        np.testing.assert_allclose(total, np.array([0.1, 0.7, 1 / 3]) * length, rtol=3e-6)


def test_random_bits_are_xlas():
    def row(key):
        keys = jax.random.split(jax.random.fold_in(key, 3), 40)
        draws = [jax.random.bits(key, shape) for shape in [(), (3,), (7, 31)]]
        return keys, draws, jax.random.randint(key, (9,), -5, 1000), jax.random.permutation(key, 20)

    check_simd(row, jax.random.split(jax.random.key(0), ROWS))


SAMPLERS = {
    "normal": (jax.random.normal, "norm", ()),
    "exponential": (jax.random.exponential, "expon", ()),
    "gamma": (lambda key: jax.random.gamma(key, 0.6), "gamma", (0.6,)),
    "beta": (lambda key: jax.random.beta(key, 2.0, 5.0), "beta", (2, 5)),
    "t": (lambda key: jax.random.t(key, 4.0), "t", (4,)),
    "truncated": (lambda key: jax.random.truncated_normal(key, -1.0, 2.0), "truncnorm", (-1, 2)),
    "cauchy": (jax.random.cauchy, "cauchy", ()),
    "few events": (lambda key: jax.random.poisson(key, 3.0), "poisson", (3,)),
    "many events": (lambda key: jax.random.poisson(key, 40.0), "poisson", (40,)),
    "binomial": (lambda key: jax.random.binomial(key, 50, 0.4), "binom", (50, 0.4)),
    "categorical": (lambda key: jax.random.categorical(key, jnp.zeros(7)), "randint", (0, 7)),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_samplers(name):
    draw, law, parameters = SAMPLERS[name]
    keys = jax.random.split(jax.random.key(1), 20_000)
    samples = np.asarray(on_simd(draw, keys))
    points = np.quantile(samples, np.linspace(0.02, 0.98, 25), method="lower")
    exact = getattr(scipy.stats, law)(*parameters).cdf(points)
    assert np.abs((samples[:, None] <= points).mean(0) - exact).max() < 0.015
    assert np.isclose(samples, on_xla(draw, keys), 1e-3, 1e-5).mean() > 0.999


def halve(x, limit):
    return lax.while_loop(lambda v: abs(v).max() > limit, lambda v: v / 2 + v[::-1] / 8, x)


def fill(x, n):
    def step(state):
        i, kept, total = state
        return i + 1, kept.at[i].set(kept[i - 1] + x[i % len(x)]), total + kept[i]

    return lax.while_loop(lambda s: s[0] < n, step, (0, x * 0 + 1, 0.0))


CONTROL = {
    "uneven": lambda x, n: (halve(x, 0.01 * n + 0.001), x),
    "nested": lambda x, n: lax.fori_loop(0, n, lambda i, v: halve(v * 3 + i, 1.0), x),
    "in a row": lambda x, n: halve(halve(x, 0.1) * (1 + n), 0.3) + fill(x, n)[1],
    "in place": fill,
    "in place, nested": lambda x, n: lax.fori_loop(0, n % 4, lambda i, v: fill(v, n - i)[1] + v, x),
    "swapping": lambda x, n: lax.fori_loop(
        0, n, lambda _, s: (s[1], s[0] + s[1][::-1] / 2), (x, -x)
    ),
    "scan": lambda x, n: lax.scan(
        lambda s, v: (s * 0.5 + v, s), x[:2], jnp.outer(x, x[:2]), reverse=True
    ),
    "late start": lambda x, n: lax.fori_loop(
        jnp.where(n > 3, 0, 1), 4, lambda i, v: v * 0.5 + i, x
    ),
    "cond": lambda x, n: lax.cond(n > 4, lambda: halve(x, 0.1), lambda: x.at[n].set(5.0)),
    "switch": lambda x, n: lax.switch(
        n - 2, [lambda: x, lambda: fill(x, n)[1], lambda: jnp.sin(x).cumsum()]
    ),
    "cond in a loop": lambda x, n: lax.fori_loop(
        0, 20, lambda i, v: lax.cond(v[0] * i > n, lambda: v.at[i].add(-1.0), lambda: v), x
    ),
    "gradient": lambda x, n: jax.grad(
        lambda v: lax.scan(lambda s, w: (jnp.sin(s) * w, s), 1.0, v)[1].sum()
    )(x),
}


@pytest.mark.parametrize("length", [3, 12, 90])
@pytest.mark.parametrize("name", CONTROL)
def test_loops_and_branches(name, length):
    args = normal(150, length), np.arange(150, dtype=np.int32) * 7 % 11
    expected = on_xla(CONTROL[name], *args)
    for batched in (False, True) if length == 12 else (False,):
        assert_same(on_simd(CONTROL[name], *args, batched=batched), expected, 1e-4, 1e-4)


@pytest.mark.parametrize(("batched", "branches"), [(False, 1), (True, 0)])
def test_a_row_s_cond_reaches_the_compiler_as_a_branch(batched, branches, each_engine):
    def row(x):
        return lax.cond(x > 0, jnp.sin, jnp.cos, x)

    with mock.patch.object(_driver, "read_program", wraps=_driver.read_program) as read:
        check_simd(row, normal(ROWS), batched=batched)
    assert read.call_args.args[0].text().count("stablehlo.case") == branches


def test_an_idle_lane_does_no_harm():
    def row(n):  # for a lane that holds zero or is past its end, the inner loop would never stop
        def step(state):
            left, total = state
            return left - 1, total + lax.while_loop(lambda v: v < 50, lambda v: v + left, 0) // left

        return lax.while_loop(lambda s: s[0] > 0, step, (n, 0))[1]

    def exact(n):
        return sum(-(-50 // k) for k in range(1, n + 1))

    counts = np.array([1, 9, 0, 30, 2], np.int32)
    assert on_simd(row, counts).tolist() == list(map(exact, counts))


@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8", "bool"])
@pytest.mark.parametrize("axis", [0, 1])
def test_sorts_keep_the_bits_of_equal_keys(dtype, axis):
    x = np.round(normal(ROWS, 9, 11) * 2)
    if dtype == "float32":
        x[:, ::2, ::3], x[:, 1::4, 1::4], x[:, 3, 5] = -0.0, np.nan, -np.nan
    x = x if dtype == "float32" else x.astype("int32").astype(dtype)

    def row(x, shared):
        both = lax.sort_key_val(x, shared, axis), lax.sort_key_val(shared, x, axis)
        results = jnp.sort(x, axis), jnp.argsort(x, axis, descending=True), jnp.sort(shared), both
        return jax.tree.map(lambda y: y.view("int32") if y.dtype == "float32" else y, results)

    check_simd(row, x, x[0, ::-1], in_axes=(0, None))


@pytest.mark.parametrize("size", [3, 100])
def test_closed_over_flags(size):
    mask, t = np.arange(size) % 3 == 0, np.linspace(0, 1, size, dtype="f4")

    def row(p):
        wave = jnp.sin(p * t)
        return jnp.where(mask, wave, 0).sum(), wave.sum(where=mask), (wave > 0) & mask, mask

    check_simd(row, normal(ROWS), atol=1e-5)


@pytest.mark.parametrize("size", [3, 4])
def test_one_element_of_a_vector_as_long_as_a_point(size):
    def row(x, shared, i):
        return [y.at[i].get(mode="fill", fill_value=1) for y in (x, shared)]

    check_simd(row, normal(ROWS, size), normal(size), INDICES, in_axes=(0, None, 0))
