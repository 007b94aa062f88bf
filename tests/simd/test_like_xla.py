"""Corners in which the engines must do just what XLA does, and the code that they may not write."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, check_simd, normal, on_simd
from jax import lax
from jax.experimental import io_callback

import parajax
from parajax._compiler import Compiler
from parajax._compiler._llvm import _machine_code, _target

pytestmark = pytest.mark.usefixtures("each_engine")


@pytest.mark.filterwarnings("ignore:JAX has only one device")
def test_candidates_whose_number_depends_on_the_rank(each_engine):
    def row(x):
        values, places = lax.approx_max_k(x, 3, aggregate_to_topk=False)
        return values, places

    x = normal(5, 300)
    for func in (row, lambda x: row(x)[0].sum()):
        expected = jax.jit(jax.vmap(func))(x)
        for options in ({"engine": each_engine}, {"chunk_size": 1}):
            assert_same(parajax.vmap(func, **options)(x), expected, 1e-5, 1e-4)


def test_results_of_another_type_never_reach_a_buffer(each_engine, monkeypatch):
    start = Compiler.__init__

    def doubled(self, func, *rest):
        start(self, lambda *x: [jnp.hstack([y, y]) for y in func(*x)], *rest)

    monkeypatch.setattr(Compiler, "__init__", doubled)
    with pytest.raises(TypeError, match=r"(?s)room for.*bug in parajax"):
        parajax.vmap(jnp.sin, engine=each_engine)(normal(9, 3))


def test_a_product_is_narrowed_last():
    def row(x, y):
        cases = [(x, "float32"), (x / 2, "int64"), (x, "bfloat16")]
        return [lax.dot(a, y.astype(a.dtype), preferred_element_type=to) for a, to in cases]

    with jax.enable_x64():
        actual = on_simd(row, np.array([[1 + 2.0**-30, -1]]), np.full((1, 2), 2.0**31))
    assert [x.item() for x in actual] == [2, 1, 2]


def test_a_factor_that_is_packed_before_a_branch(each_engine):
    def row(p, v, w):
        return lax.cond(p > 0, lambda: w[1:].sum() * (v @ w[1:].T), lambda: jnp.zeros((5, 3)))

    args = np.float32([1, -1, 2]), normal(3, 5, 4), normal(3, 4, 4, seed=1)
    assert_same(parajax.vmap(row, engine=each_engine)(*args), jax.vmap(row)(*args), 1e-4, 1e-4)


def test_factorizations_of_matrices_that_are_not_finite():
    nan, inf = np.nan, np.inf
    check_simd(jnp.linalg.cholesky, np.float32([[[4, 0], [0, nan]], [[4, nan], [nan, 1]]]))
    a = np.float32(
        [[[inf, 0], [0, inf]], [[inf, 0], [0, 1]], [[1, 2], [inf, 3]], [[nan, 0], [0, 1]]]
    )
    check_simd(lambda a: (jnp.linalg.pinv(a), jnp.linalg.svdvals(a)), a)


def test_a_division_by_repeated_constants():
    constants = np.float32([41, 41, 41, 3])

    def row(x):
        tiled, wide = jnp.tile(constants, 2), jnp.broadcast_to(constants, (3, 4))
        return [(x / y).astype(int) for y in (tiled[1], tiled, wide.T, wide[::-1], wide[1, 1])]

    check_simd(row, np.full(3, 41, np.float32))


def test_the_complex_inverse_root_beside_its_cut():
    z = [complex(a, b) for a in (-4, -1, 1, np.inf, -np.inf) for b in (0.0, -0.0, 1, -1, np.inf)]
    check_simd(lax.rsqrt, np.array(z, np.complex64))
    assert np.isposinf(on_simd(lax.rsqrt, np.zeros(2, np.complex64)).real).all()


def test_the_least_elements_are_those_of_a_sort():
    """Against NumPy, since up to JAX 0.10 a NaN leaves XLA's sort in disorder."""
    x = np.float32([[3, -np.nan, 1, 2, 0.0, -0.0], [np.nan, 0.0, -0.0, 0.0, -1, np.nan]])
    values, places = on_simd(lambda x: lax.approx_min_k(x, 5), x)
    np.testing.assert_array_equal(places, np.argsort(x, kind="stable")[:, :5])
    assert np.asarray(values).tobytes() == np.take_along_axis(x, np.asarray(places), 1).tobytes()


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_a_sum_over_rows_that_cancel(dtype, each_engine):
    large = 3 / np.finfo(dtype).eps
    x = np.concatenate([np.full(5000, large), np.full(1000, 0.25), np.full(5000, -large)])
    func = parajax.vmap(lambda x: x, out_axes="sum", engine=each_engine)
    with jax.enable_x64(), mock.patch("parajax._core._choice.thread_counts", return_value=[3]):
        assert func.plan(x.astype(dtype)).threads == 3
        assert func(x.astype(dtype)) == jax.jit(func)(x.astype(dtype)) == 250


def test_a_callback_is_not_taken_for_another_kind(each_engine):
    def mapped(callback):
        return parajax.vmap(lambda x: callback(x) or x, engine=each_engine)

    mapped(lambda x: jax.debug.callback(abs, x))(normal(4))
    with pytest.raises(ValueError, match="io_callback"):
        mapped(lambda x: io_callback(lambda _: None, None, x))(normal(4))


def test_equal_calls_in_one_program_both_call_back(each_engine):
    seen, x = [], normal(4)
    func = parajax.vmap(lambda x: jax.debug.callback(seen.append, x) or x, engine=each_engine)
    jax.block_until_ready(jax.jit(lambda x: func(x) + func(x))(x))
    assert sorted(map(float, seen)) == sorted([*x, *x])


def source_of(engine):
    def row(x):
        flags = lax.while_loop(lambda y: y[0] < 9, lambda y: 2 * abs(y) + 1, x) > x[0]
        return [jnp.sin(x), flags.astype(int).sum(), x.astype("int8").astype(bool), ~flags]

    types = [jax.ShapeDtypeStruct((70,), "f4")]
    return Compiler(row, types, [True], [True, False, True, True]).kernel(engine, 1000).source


def test_each_vector_in_memory_states_its_alignment(each_engine):
    accesses = re.findall(r"(?:load|store)(?: volatile)? <.*", source_of(each_engine))
    assert any("double" in x for x in accesses)
    assert all(re.search(r", align ([1248]|16|32|64)$", x) for x in accesses)


def test_no_vector_is_truncated_or_frozen_to_flags(each_engine):
    """On AVX-512, LLVM miscompiles those where they are then cast to an integer (issue 191304)."""
    processor = _target.Processor(
        "x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f,+avx512bw,+avx512dq,+avx512vl,+fma"
    )
    with mock.patch.object(_target, "host", return_value=processor):
        optimized = str(_machine_code._prepare(source_of(each_engine), processor)[0])
    assert re.search(r"<\d+ x i1>", optimized)
    assert not re.search(r"trunc .* to <\d+ x i1>|freeze <\d+ x i1>", optimized)
