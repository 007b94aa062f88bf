import os

import jax
import pytest
from helpers import run_child

from parajax import use_cpu_devices
from parajax._base._cpu import usable_cores


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000"}, 16),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "6400000 100000"}, 16),
        ({"job/cpu.max": "200000 100000", "job/step/cpu.max": "max 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_counts_the_cores_that_it_may_use(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": "0::/job/step"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores


def test_after_jax_has_started():
    jax.devices()
    use_cpu_devices()
    use_cpu_devices(4)
    with pytest.raises(RuntimeError, match=r"already started with 4.*before the first"):
        use_cpu_devices(3)
    with pytest.raises(ValueError, match="count"):
        use_cpu_devices(0)


@pytest.mark.parametrize(
    ("variables", "count"),
    [({}, usable_cores()), ({"XLA_FLAGS": "--xla_force_host_platform_device_count=5"}, 5)],
)
def test_the_default_count(variables, count):
    code = """
        assert os.environ.get("XLA_FLAGS", "").count("--") <= 1  # importing sets nothing
        parajax.use_cpu_devices()
        print(jax.device_count())
    """
    assert int(run_child(code, devices=None, **variables).stdout) == count


@pytest.mark.parametrize("variables", [{}, {"PJRT_NPROC": "7"}])
def test_the_thread_pool_gets_a_spare_thread(variables):
    code = "parajax.use_cpu_devices(os.cpu_count()); print(os.environ['PJRT_NPROC'])"
    threads = int(run_child(code, devices=None, **variables).stdout)
    assert threads == (7 if variables else os.cpu_count() + 1)


def test_one_device_warns_at_the_callers_line():
    run_child(
        """
        import warnings
        from parajax._core import _devices

        _devices.usable_cores = lambda: 8
        x = jnp.ones(3)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert (parajax.parallelize(jnp.negative)(x) == -1).all()
            jax.jit(parajax.parallelize(jnp.negative))(x)
            parajax.parallelize(jnp.negative, max_devices=1)(x)
            parajax.vectorize(jnp.negative)(x)
        assert [warning.filename for warning in caught] == ["<string>"] * 2
        assert 'jax.config.update("jax_num_cpu_devices", 8)' in str(caught[0].message)
        """,
        devices=None,
    )
