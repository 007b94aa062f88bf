"""Kernels that call LAPACK, and which of the signs of its vectors show."""

import ctypes

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, check_simd, normal, on_simd, run_child
from jax import lax

import parajax
from parajax._base import _compat
from parajax._compiler._frontend._stablehlo import lower
from parajax._compiler._llvm import _machine_code
from parajax._compiler._pipeline import read_program
from parajax._compiler._runtime import _ffi_header, _lapack


@pytest.fixture
def reachable(pytestconfig):
    if pytestconfig.getoption("--processor") == "aarch64":
        pytest.skip("emulated code cannot call this processor's LAPACK")


def matrices(*shape, dtype):
    x = normal(*shape, dtype=np.float64) + 1j * normal(*shape, seed=1, dtype=np.float64)
    return (x if np.dtype(dtype).kind == "c" else x.real).astype(dtype)


@pytest.mark.usefixtures("each_engine", "reachable")
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
def test_the_results_are_xlas_with_their_signs(dtype):
    def row(a):
        linalg = lax.linalg
        return {
            "eig": (linalg.eig(a), jnp.linalg.eigvals(a[0])),
            "schur": linalg.schur(a),
            "hessenberg": linalg.hessenberg(a[0]),
            "tridiagonal": linalg.tridiagonal(a),
            "pivoted": linalg.qr(a[:, :3], pivoting=True),
            "eigh": linalg.eigh(a, symmetrize_input=False),
            "svd": (linalg.svd(a[:, :3]), linalg.svd(a[1], algorithm=linalg.SvdAlgorithm.QR)),
        }

    with jax.enable_x64():
        check_simd(row, matrices(11, 2, 5, 5, dtype=dtype), atol=1e-5)


@pytest.mark.usefixtures("each_engine")
def test_large_factorizations():
    def row(a, b):
        positive = a @ a.T + 400 * jnp.eye(400)
        factor = jnp.linalg.cholesky(positive)
        solved = jax.scipy.linalg.solve_triangular(factor, a, lower=True)
        spectra = jnp.linalg.eigvalsh(positive[:30, :30]), jnp.linalg.svdvals(a[:30, :25])
        return (
            factor,
            solved,
            jnp.linalg.solve(positive[:60, :60], b),
            jnp.linalg.qr(a[:, :256]),
            spectra,
        )

    with jax.enable_x64():
        a, b = normal(2, 400, 400, dtype=np.float64), normal(60, 50, dtype=np.float64)
        # Under `vmap`, several large calls at once can deadlock some versions of JAX.
        expected = lax.map(lambda a: row(a, b), a)
        assert_same(on_simd(row, a, b, in_axes=(0, None)), expected, 1e-9, 1e-9)


@pytest.mark.usefixtures("each_engine", "reachable")
def test_in_loops_and_branches_and_under_jit():
    def radius(a):
        return jnp.abs(jnp.linalg.eigvals(a)).max()

    def row(a, shared):
        shrunk = lax.while_loop(lambda a: radius(a) > 1, lambda a: 0.8 * a, a)
        return lax.cond(a[0, 0] > 0, radius, jnp.sum, shrunk) + radius(shared)

    a = normal(45, 4, 4)
    a[3] = np.nan
    expected = jax.vmap(row, (0, None))(a, a[0])
    assert_same(
        jax.jit(lambda a: on_simd(row, a, a[0], in_axes=(0, None)))(a), expected, 1e-4, 1e-4
    )


def eigenvectors(a):
    return jnp.linalg.eigh(a)[1]


def singular(a):
    return jnp.linalg.svd(a[:, :3], full_matrices=False)


CANCEL = {
    "function": lambda a: ((v := eigenvectors(a)) * jnp.arange(4)) @ v.conj().T,
    "sizes": lambda a: jnp.abs(eigenvectors(a)[0]) ** 2,
    "projector": lambda a: jnp.outer(v := eigenvectors(a)[:, 0], v.conj()),
    "overlap": lambda a: jnp.abs(a[0] @ eigenvectors(a)[:, ::-1]),
    "pinv": jnp.linalg.pinv,
    "lstsq": lambda a: jnp.linalg.lstsq(a[:, :3], a[:, 3])[0],
    "polar": lambda a: (x := singular(a))[0] @ x[2],
}
SHOW = {
    "plain": eigenvectors,
    "rows": lambda a: (v := eigenvectors(a)).conj().T @ a @ v,
    "neighbours": lambda a: (v := eigenvectors(a))[:, 1:] * v[:, :-1].conj(),
    "two of them": lambda a: jnp.abs((v := eigenvectors(a))[:, 0] + v[:, 1]),
    "reversed": lambda a: (v := eigenvectors(a))[:, ::-1] @ v.conj().T,
    "sum": lambda a: jnp.abs(eigenvectors(a).sum(1)),
    "shifted": lambda a: jnp.abs(eigenvectors(a) + 1),
    "real part": lambda a: eigenvectors(a).real,
    "scaled part": lambda a: eigenvectors(a).real * a.real + 1,
    "compared": lambda a: eigenvectors(a).real > 0,
    "in a loop": lambda a: lax.fori_loop(0, 99, lambda _, x: x * 0.9, eigenvectors(a)),
    "one side": lambda a: singular(a)[0] @ a[:3],
    "null space": lambda a: jnp.abs(jnp.linalg.svd(a[:, :2])[0]),
}


def shows_signs(row, a):
    graph = read_program(lower(lambda a: [row(a)], [a]), [True], [True]).graph
    return any(op.attributes.get("shows_signs") for op in graph.walk())


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_where_signs_show(dtype):
    a = matrices(4, 4, dtype=dtype)
    rows = CANCEL | SHOW
    assert {name for name, row in rows.items() if shows_signs(row, a)} == set(SHOW)
    assert shows_signs(lambda a: (v := eigenvectors(a)) @ v.T, a) == (dtype == "complex64")


@pytest.mark.parametrize(
    ("use", "shows"),
    [
        (lambda v: v[0] @ v[1].T, True),
        (lambda v: (v[0] * v[1]).sum(0), True),
        (lambda v: v[1:] * v[:-1], True),
        (lambda v: v * v[::-1], True),
        (lambda v: v * v[0], True),
        (lambda v: v * v.transpose(2, 1, 0), True),
        (lambda v: v.mean(0) ** 2, True),
        (lambda v: jnp.einsum("sik,tjk->ij", v, v), True),
        (lambda v: jnp.einsum("sik,sjk->ij", v, v), False),
        (lambda v: (v[1:] * v[1:]).mean(0), False),
        (lambda v: (v * 2)[1] @ v[1].T, False),
    ],
)
def test_each_matrix_of_a_stack_has_signs_of_its_own(use, shows):
    assert shows_signs(lambda a: use(jnp.linalg.eigh(a)[1]), normal(3, 3, 3)) == shows


@pytest.mark.usefixtures("each_engine", "reachable")
def test_vectors_of_two_matrices_in_a_stack():
    def row(a):
        u, _, vt = jnp.linalg.svd(a)
        v = jnp.linalg.eigh(a)[1]
        return u[0] @ vt[1], v[0] @ v[1].T

    check_simd(row, normal(20, 2, 3, 3), atol=1e-4)


@pytest.mark.usefixtures("each_engine")
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_where_they_cancel_our_own_vectors_serve(dtype):
    row = lambda a: {name: f(a) for name, f in CANCEL.items()}  # noqa: E731
    check_simd(row, matrices(9, 4, 4, dtype=dtype), rtol=1e-3, atol=1e-3)


def test_without_a_way_to_lapack(monkeypatch):
    monkeypatch.setattr(_lapack, "targets", frozenset)
    a = normal(5000, 4, 4)
    with pytest.raises(ValueError, match="cannot compile `eig`"):
        parajax.vmap(jnp.linalg.eigvals, engine="row")(a)
    assert "in sign" in parajax.vmap(eigenvectors).plan(a).reason
    found = parajax.vmap(eigenvectors, engine="simd")(a[:9])
    assert_same(jnp.abs(found), jnp.abs(jax.vmap(eigenvectors)(a[:9])), 1e-3, 1e-3)


@pytest.mark.usefixtures("reachable")
def test_jaxlib_has_the_handlers_and_a_header_that_fits():
    assert {"lapack_sgeev_ffi", "lapack_zheevd_ffi"} <= _lapack.targets()
    moved = _ffi_header.header().replace("int64_t rank;", "int64_t other; int64_t rank;")
    assert not _ffi_header.can_call_handlers(moved)


@pytest.mark.usefixtures("reachable")
def test_xla_takes_over_if_a_handler_has_an_error():
    _lapack.link(f"@{_lapack.CALL}(")
    name, handlers, a = "lapack_sgeev_ffi", _compat.lapack_handlers(), normal(3, 4, 4)
    _machine_code.provide(_lapack.PREFIX + name, handlers["lapack_dgeev_ffi"])
    try:
        func = parajax.vmap(jnp.linalg.eigvals, engine="row")
        assert_same([func(a), jax.jit(func)(a)], [jax.vmap(jnp.linalg.eigvals)(a)] * 2)
    finally:
        _machine_code.provide(_lapack.PREFIX + name, handlers[name])


@pytest.mark.usefixtures("reachable")
def test_the_threads_of_the_blas_change_no_bit_and_are_given_back():
    get, set_ = _compat.start_lapack()
    if not get:
        pytest.skip("this LAPACK has no threads")
    threads, set_threads = (
        ctypes.CFUNCTYPE(ctypes.c_int)(get),
        ctypes.CFUNCTYPE(None, ctypes.c_int)(set_),
    )
    func, a, before, results = (
        parajax.vmap(eigenvectors, engine="row"),
        normal(4, 300, 300),
        threads(),
        [],
    )
    for count in (1, 3):
        set_threads(count)
        results.append(func(a))
        assert threads() == count
    set_threads(before)
    np.testing.assert_array_equal(*results)


@pytest.mark.usefixtures("reachable")
def test_a_second_process_links_the_code_that_it_finds(tmp_path):
    code = """
        found = parajax.vmap(jnp.linalg.eigvals, engine="row")(np.diag([1.0, 2.0])[None])
        print(found.real.sum())
        """
    for _ in range(2):
        assert run_child(code, JAX_COMPILATION_CACHE_DIR=str(tmp_path)).stdout == "3.0\n"
