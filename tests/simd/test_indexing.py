"""Gathers and scatters that are long enough for each of their rules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, check_simd, normal, on_simd, together
from jax.experimental import sparse

import parajax
from parajax._compiler import Compiler

pytestmark = pytest.mark.usefixtures("each_engine")


def integers(low, high, *shape, seed=0, dtype=np.int32):
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


def whole_numbers(*shape, dtype=np.float32):
    """Their sums are exact in any order."""
    return integers(-9, 10, *shape, seed=1, dtype=dtype)


@pytest.mark.parametrize(
    ("bins", "count"), [(3, 203), (16, 1001), (40, 1003), (700, 1029), (300, 2048)]
)
@pytest.mark.parametrize("kind", ["own", "shared", "constant"])
def test_scatters_into_any_number_of_bins(bins, count, kind):
    places = integers(-bins - 2, bins + 2, 5, count)
    fixed = np.sort(np.abs(places[0]) % bins)

    def row(x, given):
        at, start = fixed if kind == "constant" else given, x[:bins]
        return {
            "add": start.at[at].add(x),
            "max": start.at[at].max(jnp.where(x == 9, jnp.nan, x)),
            "min": start.astype(int).at[at].min(x.astype(int)),
            "set": start.at[at].set(x),
            "clip": start.at[at].add(x * x, mode="clip"),
            "complex": (start + 0j).at[at].add(x * (1 + 2j)),
            "flags": (start > 0).at[at].max(x > 8),
            "product": start.at[at].multiply(jnp.where(x > 0, 1.0, -1.0)),
        }

    given, axis = (places, 0) if kind == "own" else (places[0], None)
    check_simd(row, whole_numbers(5, count), given, in_axes=(0, axis), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["float64", "int8", "uint16"])
def test_scatters_with_several_axes(dtype):
    i, j = integers(-1, 33, 2, 300)

    def row(x, i, j):
        grid, wide = jnp.zeros((31, 32), dtype), x.reshape(100, 3)
        return {
            "points": grid.at[i, j].add(x),
            "few": jnp.zeros((2, 2), dtype).at[i % 3, j % 2].add(x),
            "corners": jnp.zeros(30, dtype).at[i.reshape(100, 3)].add(wide),
            "lines": jnp.zeros((20, 3), dtype).at[i[:100]].add(wide),
            "columns": jnp.zeros((3, 20), dtype).at[:, i[:100]].max(wide.T),
            "batched": jax.vmap(lambda i, x: jax.ops.segment_sum(x, i, 9))(
                j.reshape(3, 100), wide.T
            ),
        }

    with jax.enable_x64():
        check_simd(
            row, whole_numbers(3, 300, dtype=dtype), i, j.astype("uint8"), in_axes=(0, None, None)
        )


def test_a_bad_update_leaves_no_trace():
    def row(x, places):
        return [
            jnp.full(n, -0.0).at[places].add(x, wrap_negative_indices=False) for n in (2, 18, 500)
        ]

    x, places = np.full((2, 400), np.nan, np.float32), np.tile([-1, 10**6], 200)
    for result in on_simd(row, x, places, in_axes=(0, None)):
        assert (result == 0).all()
        assert np.signbit(result).all()


def test_gathers_at_known_indices():
    runs = np.sort(integers(0, 50, 403))
    known = {
        "runs": np.cumsum(np.diff(runs, prepend=0) > 0),
        "runs to the end": np.repeat(np.arange(60), 7),
        "runs on each line": np.repeat(np.arange(60), 3).reshape(4, 45),
        "gaps": runs * runs // 50,
        "line": np.arange(57, 3, -2),
        "plane": 5 * np.arange(7)[:, None] + np.arange(19),
        "past the end": np.arange(40, 80),
        "negative": np.arange(-30, 30),
        "shifted": runs + 10**6,
    }
    rows = {name: lambda x, at=at: jnp.sin(x)[at] for name, at in known.items()}
    rows |= {
        "shifted back": lambda x: x[jnp.asarray(known["shifted"]) - 10**6],
        "diagonal": lambda x: jnp.diagonal(jnp.outer(x, x), 3),
        "computed": lambda x: x[jnp.arange(171) // 3] + x[(jnp.arange(171) * 7 + 1) % 60],
        "one known": lambda x: jnp.outer(x, x)[jnp.arange(60), (9 * x).astype(int)],
        "filled": lambda x: x.at[known["past the end"]].get(mode="fill", fill_value=7),
    }
    check_simd(together(rows), normal(3, 60))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "bool"])
def test_gathers_at_any_indices(dtype):
    def row(x, places):
        return x[places], x[::-1][places], x[:20][places], x.reshape(20, 15)[places, places[::-1]]

    with jax.enable_x64():
        check_simd(row, whole_numbers(3, 300, dtype=dtype), integers(-400, 400, 3, 77))


@pytest.mark.parametrize("groups", [1, 5, 40])
def test_functions_of_a_short_table(groups):
    first, second = integers(-2, groups + 2, 2, 403)

    def row(a, b, scale):
        def density(a):
            logits = scale * a[first] + b[first]
            return jnp.sum(
                jax.nn.log_sigmoid(logits) * (second > 1) + jnp.sin(a[first] * b[second])
            )

        lines = jnp.stack([a, b], 1)[first]
        exponent = a[first] * scale + 1
        return (
            jax.value_and_grad(density)(a),
            jnp.exp(lines),
            jnp.exp(exponent - exponent.max()).max(),
        )

    check_simd(row, normal(3, groups), normal(3, groups, seed=1), normal(3), rtol=1e-4, atol=1e-4)


def test_a_large_warp_with_shared_coordinates():
    def row(image, coordinates):
        return jax.scipy.ndimage.map_coordinates(image, coordinates, 1), image[0, 0] + coordinates[
            0
        ]

    check_simd(row, normal(2, 30, 40), 20 + 15 * normal(2, 260, 261), in_axes=(0, None), atol=1e-5)


@pytest.mark.parametrize("shape", [(40,), (40, 3)])
def test_a_product_with_a_matrix_in_csr_order(shape):
    dense = whole_numbers(50, 40) * (integers(0, 4, 50, 40) == 0)
    dense[[0, 7, 8, 49]] = 0
    matrix, x = sparse.BCSR.fromdense(dense, nse=600), whole_numbers(3, *shape)
    assert_same(on_simd(lambda x: matrix @ x, x), jnp.einsum("ij,rj...->ri...", dense, x))


SHARED = {
    "one line": lambda w, i, x: w["table"][i[0]] @ x,
    "lines": lambda w, i, x: jnp.tanh(w["table"][i]).sum(0) @ x,
    "two lookups": lambda w, i, x: jnp.sin(w["table"][i[0], 1] - w["table"][i[1], 2]),
    "scaled": lambda w, i, x: jnp.sin((w["scale"] * w["table"] + w["scale"] ** 2)[i[0]] @ x),
    "chosen": lambda w, i, x: jnp.where(w["scale"] > 0, jnp.exp(w["table"]), 0)[i].sum(),
    "also dense": lambda w, i, x: jnp.sin(w["table"] @ x).sum() + w["table"][i[0]] @ x,
    "by the row": lambda w, i, x: jnp.sin((w["table"] * x)[i]).sum(),
    "masked matrix": lambda w, i, x: jnp.sin(x @ jnp.tril(w["scale"] * w["table"]).T).sum(),
}


@pytest.mark.parametrize("name", SHARED)
def test_the_gradient_of_a_shared_table(name, each_engine):
    weights = {"table": normal(90, 12), "scale": np.float32(0.7)}
    rows = integers(-95, 95, 37, 4), normal(37, 12)

    def gradient(vmap):
        return jax.grad(lambda w: vmap(SHARED[name], (None, 0, 0))(w, *rows).sum())(weights)

    found = gradient(lambda *args: parajax.vmap(*args, engine=each_engine))
    assert_same(found, jax.jit(lambda: gradient(jax.vmap))(), 1e-4, 1e-4)


@pytest.mark.parametrize("name", ["one line", "lines", "two lookups", "scaled"])
def test_a_row_s_work_for_that_does_not_grow_with_the_table(name, each_engine):
    def work(size):
        def row(table, scale, i, x):
            return list(jax.grad(SHARED[name])({"table": table, "scale": scale}, i, x).values())

        types = normal(size, 12), np.float32(1), integers(0, 9, 4), normal(12)
        compiler = Compiler(row, types, [False, False, True, True], [False, False])
        counts = compiler.kernel(each_engine, 1000).tally.group
        return counts["access"] + counts["float"]

    assert work(20_000) < 1.5 * work(200)


@pytest.mark.parametrize("count", [2, 4, 9])
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_indices_that_are_small_by_their_dtype(count, dtype):
    def row(places):
        counts = jnp.zeros(300).at[places].add(1.0)
        return counts, counts[places], jnp.arange(70_000.0).cumsum()[places] > 9

    check_simd(row, integers(0, 256, count, 50).astype(dtype))


@pytest.mark.parametrize("reducer", ["max", "min"])
def test_scattered_extremes_of_zeros_and_nans(reducer):
    values = np.array([0.0, -0.0, np.nan, np.inf, -np.inf, 1.5, -2.0], "f4")
    old, new = (np.tile(x.ravel(), (3, 2)) for x in np.meshgrid(values, values))

    def row(old, new, places):
        found = getattr(old.at[places], reducer)(new)
        return found, jnp.signbit(found) & ~jnp.isnan(found)

    places = np.tile(np.arange(98), (3, 1))
    expected = np.maximum(old, new) if reducer == "max" else np.minimum(old, new)
    signs = (np.logical_and if reducer == "max" else np.logical_or)(*np.signbit([old, new]))
    assert_same(on_simd(row, old, new, places), (expected, signs & ~np.isnan(expected)))
