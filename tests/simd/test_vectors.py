"""Loops whose lanes lie along an array: every length near a multiple of the lanes, and its tail."""

import ctypes
import mmap
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import QUICK_XLA, assert_same, check_simd, normal, on_simd, run_child
from systems import WINDOWS

import parajax
from parajax._compiler import Compiler
from parajax._compiler._runtime._threads import runtime

LENGTHS = [5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 97, 129]


def agrees(row, *args, tolerance=1e-4):
    check_simd(row, *args, rtol=tolerance, atol=tolerance, engine="row")


def along_one_axis(x):
    return (
        jnp.tanh(x) * x[::-1],
        jnp.roll(x, 1) - jnp.pad(x[2:], 1),
        (x.sum(), (x - 9).max(), (x + 9).min(), (x > -9).all(), (x * 0.01 + 1).prod(), x @ x),
        x.at[1:-1].add(x[2:]),
        (x[::2], x[1::3], (x * 99).astype(jnp.int8), x > 0),
    )


@pytest.mark.parametrize("length", LENGTHS)
def test_maps_and_folds(length):
    agrees(along_one_axis, normal(3, length))


@pytest.mark.parametrize("length", [9, 33, 97, 300])
def test_the_first_of_several_extremes_is_found(length):
    x = np.round(np.array(normal(6, 5, length)))
    x[1, :, [length // 2, length // 2 + 1, -1]], x[2], x[3] = np.nan, -np.inf, 0 * x[3]

    def row(x):
        arrays = x, x[0], x.T, x > 0, jnp.nan_to_num(x).astype(jnp.int8)
        return [(y.argmax(0), y.argmin(-1), y.argmax()) for y in arrays]

    agrees(row, x, tolerance=0)


@pytest.mark.parametrize("size", [2, 8, 13, 17, 32, 33, 75, 128, 129])
@pytest.mark.usefixtures("each_engine")
def test_a_small_table_is_read_at_any_index(size):
    def row(table, places):
        return table[places], (99 * table).astype(int)[places], jnp.interp(places / 3, grid, table)

    grid, places = np.arange(size, dtype="f4"), (size * normal(70, 37)).astype(int)
    check_simd(row, normal(size, seed=1), places, in_axes=(None, 0), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("length", [9, 33, 129])
def test_a_roll_by_a_row_s_own_amount(length):
    def row(x, shift):
        padded = jnp.pad(x, (length, 0)) + 1
        return jnp.roll(x, shift), jax.lax.dynamic_slice(padded, [shift], [length])

    agrees(row, normal(5, length), np.array([-3, 0, 1, 8, 200]), tolerance=0)


def test_argmax_has_lanes_along_its_array():
    types = [jax.ShapeDtypeStruct((1024,), np.float32)]
    source = Compiler(lambda x: [x.argmax()], types, [True], [True]).kernel("row", 1).source
    assert "fcmp ogt <" in source


@pytest.mark.parametrize("length", LENGTHS[::2])
def test_points_with_three_coordinates(length):
    def row(x):
        apart = x - x[:, None]
        return (apart * jnp.exp(-(apart**2).sum(-1))[..., None]).sum(1), x.sum(0), x.T.cumsum(0)

    agrees(row, normal(2, length, 3))


@pytest.mark.parametrize("sides", [(7, 9, 33), (33, 17, 7), (13, 200, 17), (100, 110, 97)], ids=str)
@pytest.mark.usefixtures("each_engine")
def test_products(sides):
    m, k, n = sides

    def row(a, x, b):
        return a @ b, b.T @ a.T, x @ b, b @ b[0], b.T @ b + x[0], a @ x

    args = normal(3, m, k), normal(3, k, seed=1), normal(k, n, seed=2)
    check_simd(row, *args, in_axes=(0, 0, None), rtol=3e-4, atol=3e-4)


@pytest.mark.parametrize("columns", [6, 11, 12, 14])
def test_a_complex_product_that_fills_part_of_a_register(columns):
    a, b = normal(2, 2, 100), normal(2, 2, 100, columns, seed=1)
    agrees(jnp.matmul, jax.lax.complex(*a), jax.lax.complex(*b), tolerance=3e-4)


@pytest.mark.parametrize("size", [9, 17, 33, 41])
def test_factorizations(size):
    def row(a):
        dominant, lower = a + size * jnp.eye(size), jnp.tril(a) / 9 + jnp.eye(size)
        solve = jax.scipy.linalg.solve_triangular
        return (
            jnp.linalg.solve(dominant[::-1], a),
            jnp.linalg.cholesky(a @ a.T / size + jnp.eye(size)),
            [solve(lower, a[0], lower=True, trans=trans) for trans in "NT"],
            jnp.linalg.qr(dominant)[1] / size,
        )

    agrees(row, normal(2, size, size), tolerance=1e-3)


@pytest.mark.parametrize("rows", [5, 5000])
def test_the_gradient_of_a_shared_matrix(rows, engines):
    def row(weights, x):
        return jnp.log(1 + jnp.sum((weights[1] @ jnp.tanh(x @ weights[0]).T) ** 2))

    def gradient(vmap, **options):
        return jax.grad(lambda w, x: vmap(row, (None, 0), **options)(w, x).mean())

    weights = [normal(19, 33), normal(9, 33, seed=1)]
    for x in (normal(rows, 19), normal(rows, 2, 19)):
        expected = jax.jit(gradient(jax.vmap))(weights, x)
        for engine in engines:
            assert_same(gradient(parajax.vmap, engine=engine)(weights, x), expected, 1e-3, 1e-5)


def test_a_row_s_bits_depend_on_neither_the_batch_nor_the_threads():
    x = normal(3700, 129)
    assert parajax.vmap(along_one_axis, engine="row").plan(x).threads == 2
    whole = on_simd(along_one_axis, x, engine="row")
    alone = parajax.vmap(along_one_axis, engine="row", max_devices=1)
    assert_same(alone(x), whole, 0, 0)
    assert_same(alone(x[5:6]), jax.tree.map(lambda y: np.asarray(y)[5:6], whole), 0, 0)


def forbid(page):
    address, size = ctypes.c_void_p(page), ctypes.c_size_t(mmap.PAGESIZE)
    if WINDOWS:
        no_access, before = 1, ctypes.c_ulong()
        assert ctypes.windll.kernel32.VirtualProtect(address, size, no_access, ctypes.byref(before))
    else:
        assert ctypes.CDLL(None).mprotect(address, size, 0) == 0


def fenced(data, before):
    """A copy whose one end touches a page that may be neither read nor written."""
    pages = mmap.mmap(-1, 4 * mmap.PAGESIZE)
    memory = np.frombuffer(pages, np.uint8)
    for page in (0, 3):
        forbid(memory.ctypes.data + page * mmap.PAGESIZE)
    start = mmap.PAGESIZE if before else 3 * mmap.PAGESIZE - data.nbytes
    copy = memory[start : start + data.nbytes].view(data.dtype).reshape(data.shape)
    copy[...] = data
    return copy


def along_two_axes(x):
    return x.T * 2, x.T @ x, x.sum(1), x[:, ::-1]


def run_fenced(row, x, before, rows=1):
    """The kernel's results, with each of its arrays beside a page that it must not touch."""
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype)]
    expected = jax.tree.leaves(jax.jit(row)(x))
    compiler = Compiler(lambda x: jax.tree.leaves(row(x)), types, [True], [True] * len(expected))
    kernel = compiler.kernel("row", 1)
    outputs = [fenced(np.zeros_like(y), before) for y in expected]
    scratch = fenced(np.zeros(kernel.scratch.total(1), np.uint8), before)
    arrays = [fenced(x, before), kernel.table, *outputs, scratch]
    addresses = (ctypes.c_void_p * len(arrays))(*(y.ctypes.data for y in arrays))
    header = kernel.header(1 + len(outputs), threads=1)
    assert runtime().run(kernel.compile().address("enter"), addresses, header, rows)
    assert_same(outputs, expected, 1e-4, 1e-4)


def test_a_tail_touches_nothing_out_of_bounds(pytestconfig):
    code = f"""
        sys.path.append({str(Path(__file__).parent)!r})
        from processors import imitate
        from test_vectors import along_one_axis, along_two_axes, normal, run_fenced
        imitate({pytestconfig.getoption("--processor")!r})
        for before in (True, False):
            for length in (5, 9, 23, 33, 70):
                run_fenced(along_one_axis, normal(length), before)
            for shape in ((7, 3), (9, 11), (35, 3)):
                run_fenced(along_two_axes, normal(*shape), before)
        print("clean", flush=True)
        run_fenced(along_one_axis, normal(9), before=False, rows=2)  # past the end
    """
    # On Windows, the status does not tell which fault it was.
    report = {"PYTHONFAULTHANDLER": "1"} if WINDOWS else {}
    done = run_child(code, devices=None, status=None, XLA_FLAGS=QUICK_XLA, **report)
    assert done.stdout == "clean\n", done.stderr[-3000:]
    if WINDOWS:
        assert done.returncode
        assert "Windows fatal exception: access violation" in done.stderr
    else:
        assert done.returncode in (-signal.SIGSEGV, -signal.SIGBUS)
