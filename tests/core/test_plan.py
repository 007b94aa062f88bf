import dataclasses

import jax
import jax.numpy as jnp
import pytest
from helpers import Spy, assert_same, halvings, rows, run_child
from jax import lax

from parajax import RowMixingWarning, parallelize
from parajax._call._options import check_options
from parajax._core import _derive, _planner
from parajax._core._devices import Layout
from parajax._parallelize import prepare


def batch(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


@jax.vmap
def wide(x):
    """100 kB of intermediates for each row, which XLA cannot fuse away."""
    return jnp.cumsum(jnp.sin(x * jnp.arange(25_000.0)))[::5000].sum()


def scratch(lowered):
    return lowered.compile().memory_analysis().temp_size_in_bytes


def test_plan_runs_nothing_and_prints():
    spy = Spy()
    plan = parallelize(spy).plan(rows(10))
    assert (plan.devices, plan.rows_per_device, plan.chunk_size, plan.padding) == (4, 3, 3, 2)
    assert not spy.seen
    assert "chunk size:      3\n" in str(plan)
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.devices = 1
    assert parallelize(spy).plan(batch(3)).devices == 3
    assert parallelize(jnp.sin, chunk_size=7).plan(batch(100)).chunk_size == 7
    assert parallelize(jnp.sin).plan(batch(0)).rows_per_device == 0


def test_auto_tells_loops_apart():
    def chunk(row):
        func = parallelize(jax.vmap(row, (0, None)), in_axes=(0, None))
        return func.plan(batch(8000), 50).chunk_size

    def costly(x, _):
        step = lambda v: jnp.tanh(jnp.ones((64, 64)) @ v) / 2  # noqa: E731
        return lax.while_loop(lambda v: v.sum() > 1, step, jnp.full(64, x))

    assert chunk(lambda x, n: lax.fori_loop(0, n, lambda _, x: jnp.sin(x), x)) == 2048
    assert chunk(lambda x, n: lax.fori_loop(0, 500, lambda _, x: jnp.sin(x), x)) == 2048
    assert 16 <= chunk(lambda x, _: halvings(x)) <= 512
    assert chunk(costly) == 1


def test_auto_takes_wide_rows_singly_unless_they_share_a_larger_matrix():
    def chunk(width):
        func = parallelize(lambda x, matrix: jnp.tanh(x @ matrix).sum(1), in_axes=(0, None))
        return func.plan(batch(8000, width), batch(width, 20_000)).chunk_size

    assert chunk(1) == 1
    assert 32 <= chunk(64) <= (64 if jax.__version_info__ < (0, 12) else 128)  # by its prices


def test_batches_of_matrices_stay_small_where_lapack_can_hang(monkeypatch):
    monkeypatch.setattr("parajax._base._compat.BATCHED_LAPACK_CAN_HANG", True)
    # Four such matrices at once hang in only one call of many, which a run would rarely show.
    assert parallelize(jax.vmap(jnp.linalg.eigvalsh)).plan(batch(2001, 24, 24)).chunk_size == 1


def test_auto_sees_a_flag_that_rows_set():
    def func(x):
        return lax.while_loop(
            lambda s: s[1], lambda s: (x + 0 * s[0], jnp.any(s[0] > x)), (x, True)
        )[0]

    assert prepare(parallelize(func), (batch(8000),), {})[1].job.cost.uneven
    with pytest.warns(RowMixingWarning, match="reduce_or"):  # one row keeps all others stepping
        assert parallelize(func).plan(batch(8000)).chunk_size == 8000


def test_scratch_follows_the_chunk():
    func = parallelize(wide)
    assert func.plan(batch(1_000_000)).chunk_size <= 32
    small, large = (scratch(func.lower(batch(size))) for size in (100_001, 1_000_001))
    assert large <= 1.01 * small < 20e6


def test_scratch_follows_the_chunk_under_grad():
    def loss(w, x):
        row = jax.vmap(lambda w, x: jnp.cumsum(jnp.sin(x * w))[::5000].sum(), (None, 0))
        return parallelize(row, in_axes=(None, 0), out_axes="mean")(w, x)

    gradient = jax.jit(jax.value_and_grad(loss))
    small, large = (
        scratch(gradient.lower(batch(25_000), batch(size))) for size in (10_001, 100_001)
    )
    assert large <= 1.05 * small < 40e6


def test_a_gradient_gets_a_chunk_of_its_own():
    long_loop = parallelize(lambda x: lax.fori_loop(0, 5000, lambda _, x: jnp.sin(x), x))
    assert long_loop.plan(batch(40_000)).chunk_size > 2000  # 40 MB of residuals
    assert scratch(jax.jit(jax.grad(lambda x: long_loop(x).sum())).lower(batch(40_000))) < 20e6


@pytest.mark.parametrize(
    "options", [{}, {"chunk_size": None}, {"chunk_size": 50, "max_devices": 1}]
)
def test_max_memory(options):
    plain = jax.vmap(lambda x: jnp.cumsum(jnp.sin(x * jnp.arange(5000.0)))[::1000].sum())
    func, x = parallelize(plain, max_memory="150 kB", **options), rows(101)
    assert 0 < scratch(func.lower(x)) <= 150_000
    assert "max_memory" in func.plan(x).reason
    assert_same(func(x), plain(x), 1e-3, 1e-3)


def test_max_memory_under_grad():
    func = parallelize(
        lambda x: lax.fori_loop(0, 5000, lambda _, x: jnp.sin(x), x), max_memory=100_000
    )
    assert scratch(jax.jit(jax.grad(lambda x: func(x).sum())).lower(batch(1000))) <= 100_000


def test_one_row_that_does_not_fit():
    spy = Spy()
    with pytest.raises(ValueError, match=r"one row needs \d+ kB.*max_memory"):
        parallelize(lambda x: wide(spy(x)), max_memory=1000)(rows(8))
    assert not spy.seen


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ("2GB", 2e9),
        ("512 MiB", 2**29),
        ("1.5kb", 1500),
        (" 1 gIb ", 2**30),
        ("100", 100),
        (2e9, 2e9),
    ],
)
def test_memory_sizes(given, size):
    assert check_options(max_memory=given).max_memory == size


@pytest.mark.parametrize(("memory", "whole"), [(10**11, True), (10**7, False)])
def test_the_rule_for_accelerators(memory, whole, monkeypatch):
    """Only the rule: the sizes are those of the CPU's compiler."""
    monkeypatch.setattr(_planner, "device_memory", lambda platform: memory)
    _, task, _ = prepare(parallelize(wide, max_devices=1), (batch(1000),), {})
    plan = _planner.exact_chunk(task.job, 1000, Layout.one("gpu"))
    assert (plan.chunk_size == 1000) == whole
    assert plan.chunk_size * 100_000 < memory


def test_the_derivative_of_an_uneven_job_stays_clear_of_the_deadlock(monkeypatch):
    monkeypatch.setattr("parajax._base._compat.BATCHED_LAPACK_CAN_HANG", True)

    def row(x):
        solve = lambda s: (jnp.linalg.solve(s[0] + jnp.eye(8), x), s[1] / 2)  # noqa: E731
        return lax.while_loop(lambda s: s[1] > 1, solve, (x, x[0, 0]))[0]

    job = prepare(parallelize(jax.vmap(row), chunk_size=100), (batch(4000, 8, 8),), {})[1].job
    chunks = [
        _planner.exact_chunk(x, 4000, Layout.one("cpu")).chunk_size
        for x in (job, _derive.batch(_derive.tangent(job, (True,)), (False, True), 4))
    ]
    assert chunks == [16, 4]


def test_with_one_device_auto_runs_what_it_leaves_to_xla_whole():
    done = run_child(
        """
        import warnings
        warnings.simplefilter("error")
        parajax._base._cpu.usable_cores = lambda: machine.CORES
        x = np.random.default_rng(0).standard_normal((64, 40, 40)).astype("float32")
        row = lambda x: jnp.linalg.eigvals(x @ x.T).real.max()
        np.testing.assert_allclose(parajax.vmap(row)(x), jax.vmap(row)(x), rtol=1e-4)
        print(parajax.vmap(row).plan(x).chunk_size)
        print(parajax.vmap(row).plan(jax.ShapeDtypeStruct((10**6, 40, 40), "float32")).chunk_size)
        print(parajax.vmap(jnp.linalg.cholesky).plan(jnp.ones((20, 512, 512))).chunk_size)
        """,
        devices=None,
    )
    small, large, factors = map(int, done.stdout.split())
    assert (small, factors) == (64, 20)
    assert large * 40 * 40 * 4 <= 2**27


def test_rows_share_the_reading_of_a_loop_s_large_matrix():
    matrix = jnp.ones((500, 500))

    def row(series):
        return jax.lax.scan(lambda h, x: (h := jnp.tanh(matrix @ h + x), h), matrix[0], series)[1]

    assert parallelize(jax.vmap(row), engine="xla").plan(jnp.ones((64, 500))).chunk_size == 16
