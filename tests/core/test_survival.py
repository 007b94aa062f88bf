"""Calls that kill or hang a process when they are done naively."""

import pytest
from helpers import run_child

SHORT_FUSE = (
    "--xla_cpu_collective_call_terminate_timeout_seconds=1 "
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds=1"
)


def test_one_row_takes_far_longer():
    done = run_child(
        """
        def slow(x):
            time.sleep(3 * (np.asarray(x) == 2).any())
            return x

        @parajax.parallelize(in_axes=(None, 0), out_axes=(0, "sum"))
        def func(w, x):
            return (w * jax.pure_callback(slow, x, x),) * 2

        x = jnp.arange(7.0)
        values, total = func(2.0, x)
        assert (values == 2 * x).all() and total == 42
        assert jax.grad(lambda w: func(w, x)[1])(2.0) == 21
        """,
        XLA_FLAGS=SHORT_FUSE,
    )
    assert done.stderr == ""


@pytest.mark.slow
def test_one_solve_raises():
    run_child(
        """
        import diffrax

        @parajax.parallelize
        @jax.vmap
        def solve(end):
            term = diffrax.ODETerm(lambda t, y, _: -y)
            return diffrax.diffeqsolve(term, diffrax.Euler(), 0, end, 0.1, 1.0, max_steps=16).ys[0]

        try:
            solve(jnp.ones(7).at[3].set(100))
        except Exception as error:
            assert "max_steps" in str(error)
        else:
            sys.exit("no error")
        assert np.allclose(solve(jnp.ones(7)), 0.9**10)
        """,
        XLA_FLAGS=SHORT_FUSE,
    )


def test_many_calls_in_a_row():
    done = run_child(
        """
        func, x = parajax.parallelize(lambda x: x + 1, chunk_size=None), jnp.zeros(13)
        assert func.plan(x).devices == 8
        for _ in range(1500):
            x = func(x)
        assert (x == 1500).all()
        assert "num_partitions = 8" in jax.jit(func).lower(jnp.zeros(1001)).as_text()
        assert jax.jit(func)(jnp.zeros(1001)).sum() == 1001
        """,
        devices=8,
    )
    assert done.stderr == ""


def test_batched_lapack_with_a_device_on_every_core():
    """The deadlock is rare, and in some versions of JAX only, so the plans are checked too."""
    run_child(
        """
        jax.config.update("jax_num_cpu_devices", max(os.cpu_count(), 2))
        parajax._base._compat.BATCHED_LAPACK_CAN_HANG = True
        for func, shape, options in [
            (jnp.linalg.eigvalsh, (2001, 24, 24), {}),
            (jnp.linalg.cholesky, (2001, 64, 64), {"chunk_size": None}),
            (jnp.linalg.cholesky, (31, 64, 64, 64), {}),
        ]:
            x = jnp.broadcast_to(jnp.eye(shape[-1]), shape)
            parallel = parajax.parallelize(jax.vmap(func), engine="xla", **options)
            plan = parallel.plan(x)
            assert plan.devices == 1 if x.ndim == 4 else plan.chunk_size == 1, plan
            for _ in range(3):
                assert parallel(x).sum() == x.sum()
        """,
        devices=None,
    )


@pytest.mark.parametrize("flags", ["", SHORT_FUSE.replace("=1", "=500")])
def test_use_cpu_devices_lifts_only_limits_that_are_not_set(flags):
    done = run_child(
        """
        parajax.use_cpu_devices(3)
        assert jax.jit(parajax.parallelize(jnp.negative))(jnp.ones(7)).sum() == -7
        print(os.environ["XLA_FLAGS"])
        """,
        devices=None,
        XLA_FLAGS=flags,
    )
    assert done.stdout.count("terminate_timeout_seconds") == 1
    assert f"terminate_timeout_seconds={500 if flags else 604800}" in done.stdout
