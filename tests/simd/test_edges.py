"""Programs at the edges of what the compiler takes: long, odd, or with errors in them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import check_simd, normal, on_simd
from jax import lax

import parajax

pytestmark = pytest.mark.usefixtures("each_engine")

ROWS = 21


def costly(x):
    for _ in range(10):
        x = jnp.sin(x) + 1
    return x


def test_an_error_on_the_side_that_is_not_chosen():
    def row(x):
        return jnp.where(x > 0, costly(eqx.error_if(x, x < -1, "too low")), 0)

    x = np.linspace(-0.5, 1, ROWS, dtype=np.float32)
    check_simd(row, x)
    x[3] = -2
    with pytest.raises(Exception, match="too low"):
        jax.block_until_ready(on_simd(row, x))


@pytest.mark.parametrize("fold", [lambda w: jnp.exp(w).sum(1), lambda w: jnp.exp(w) @ w[0]])
def test_a_shared_fold_at_each_row_s_own_index(fold):
    def row(x, i, w):
        return lax.cond(x > 0, lambda: fold(w)[i] * costly(x), lambda: x)

    i = np.arange(ROWS, dtype=np.int32)
    check_simd(row, normal(ROWS), i, normal(30, 90), in_axes=(0, 0, None), rtol=1e-4, atol=1e-4)


PARTS = [0.0, -0.0, 1.0, -1.0, -100.0, 100.0, 1e-30, 3e38, np.inf, -np.inf, np.nan]
GRID = np.array([complex(a, b) for a in PARTS for b in PARTS], np.complex64)


def close_as_complex(actual, expected):
    size = np.nan_to_num(np.maximum(abs(expected.real), abs(expected.imag)), posinf=0)
    for a, b in ((actual.real, expected.real), (actual.imag, expected.imag)):
        np.testing.assert_allclose(a / (size + 1e-30), b / (size + 1e-30), atol=1e-5)


@pytest.mark.parametrize("function", [jnp.sqrt, jnp.log])
def test_complex_roots_and_logarithms_everywhere(function):
    close_as_complex(np.asarray(on_simd(function, GRID)), np.asarray(jax.jit(function)(GRID)))


@pytest.mark.parametrize("function", [jnp.exp, jnp.tanh, jnp.tan, lambda z: 1 / z])
def test_finite_results_at_complex_infinities(function):
    z = GRID[np.isinf(GRID) & (abs(np.nan_to_num(GRID, posinf=0, neginf=0)) < 1e3)]
    expected = np.asarray(jax.jit(function)(z))
    finite = np.isfinite(expected)
    assert finite.sum() > 5
    np.testing.assert_allclose(
        np.asarray(on_simd(function, z))[finite], expected[finite], atol=1e-6
    )


def test_digamma_at_its_poles():
    check_simd(lax.digamma, np.array([0.0, -0.0, -1, -2, np.inf, 2], np.float32))


def test_complex_overflow_and_zero():
    z = np.array([-100 - 100j, -100 + 100j, 100 + 100j, 1 + 1j], np.complex64)
    check_simd(jax.nn.sigmoid, z)
    assert not on_simd(jnp.sinh, np.zeros(3, np.complex64)).any()


@pytest.mark.parametrize("size", [5, 90])
def test_padding_is_not_the_initial_value(size):
    def row(x):
        return [
            lax.reduce_window(x, 1.5, lambda a, b: a + b, (3,), (1,), [(2, 1)], (gap,))
            for gap in (1, 2)
        ]

    check_simd(row, normal(ROWS, size))


def test_the_eigenvalue_of_one_element():
    check_simd(jnp.linalg.eigvalsh, np.array([np.inf, -2, np.nan, 3e38], np.float32)[:, None, None])


def test_a_foreign_function_with_an_operation_s_name():
    def row(x):
        return jax.ffi.ffi_call("tanh", jax.typeof(x), vmap_method="broadcast_all")(x)

    with pytest.raises(ValueError, match=r"cannot compile.*`tanh`"):
        on_simd(row, normal(ROWS))


@pytest.mark.parametrize("shared", [False, True])
def test_a_loop_in_a_reducer(shared):
    def divisor(a, b):
        return lax.while_loop(lambda s: s[1] != 0, lambda s: (s[1], s[0] % s[1]), (a, b))[0]

    def row(k, x):
        return k * lax.reduce(x, 0, divisor, [1])

    x = 6 * np.random.default_rng(0).integers(1, 5, (ROWS, 7, 3), np.int32)
    x, k = x[0] if shared else x, np.arange(ROWS, dtype=np.int32)
    actual = on_simd(row, k, x, in_axes=(0, None if shared else 0))
    np.testing.assert_array_equal(actual, k[:, None] * np.gcd.reduce(x, -1))


def test_an_uneven_loop_beside_vastly_more_work():
    def nested(x, depth):
        inner = (lambda x: nested(x, depth - 1)) if depth else jnp.sin
        return lax.fori_loop(0, 2**30, lambda _, x: inner(x), x)

    def row(x):
        x = lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)
        return lax.cond(x > 5, lambda: nested(x, 2), lambda: x)

    x = np.arange(1, 200, dtype=np.float32)
    np.testing.assert_array_equal(on_simd(row, x), x / 2 ** np.ceil(np.log2(x)))


def test_a_long_chain_of_lazy_steps():
    def row(x):
        for i in range(600):
            x = x[::-1] if i % 7 == 0 else x * 0.99 + 0.01
        return x

    check_simd(row, normal(ROWS, 100), rtol=1e-4)


def test_many_leaves():
    tree = [normal(ROWS, *shape, seed=i) for i, shape in enumerate([(), (3,), (2, 9)] * 15)]
    check_simd(lambda tree: [(jnp.tanh(x) * 2 + tree[0], x > 0) for x in tree], tree)


def test_rolls_on_many_axes():
    def row(x):
        for axis in range(x.ndim):
            x = jnp.roll(x, 1, axis)
        return x

    check_simd(row, normal(5, *(2,) * 12))


def test_a_dump_has_each_stage(tmp_path, monkeypatch):
    monkeypatch.setenv("PARAJAX_DUMP", str(folder := tmp_path / "new folder"))
    parajax.vmap(lambda x: jnp.sin(x) * x + 1.25, engine="simd")(normal(ROWS))
    texts = {path.name.split("-", 2)[2]: path.read_text() for path in folder.iterdir()}
    assert "multiply_add" not in texts["reading.txt"]
    assert "multiply_add" in texts["fuse_products.txt"]
    assert "define i32 @enter" in texts["kernel.ll"]
    assert "enter.body:" in texts["kernel.s"]


@pytest.mark.parametrize("engine", ["simd", "auto"])
def test_a_dump_into_a_file_is_refused(tmp_path, monkeypatch, engine):
    (path := tmp_path / "file").write_text("kept")
    monkeypatch.setenv("PARAJAX_DUMP", str(path))
    with pytest.raises(ValueError, match=r"PARAJAX_DUMP=.* is not a folder"):
        parajax.vmap(lambda x: costly(x), engine=engine)(normal(100_000))
    assert path.read_text() == "kept"
