import os
import platform
import subprocess
import sys

import jax
import pytest
from helpers import child_environment, run_child

from parajax import use_cpu_devices
from parajax._base._cpu import usable_cores
from parajax._base._describe import _processor, earlier_build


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
    [({}, 6), ({"XLA_FLAGS": "--xla_force_host_platform_device_count=5"}, 5)],
)
def test_the_default_count(variables, count):
    code = """
        assert os.environ.get("XLA_FLAGS", "").count("--") <= 1  # importing sets nothing
        os.sched_getaffinity = lambda _: set(range(7))  # which no default has
        parajax._base._cpu._quotas = lambda root: iter([5.5])
        parajax.use_cpu_devices()
        print(jax.device_count())
    """
    assert int(run_child(code, devices=None, **variables).stdout) == count


@pytest.mark.parametrize("variables", [{}, {"PJRT_NPROC": "7"}])
def test_the_thread_pool_gets_a_spare_thread(variables):
    code = "parajax.use_cpu_devices(os.cpu_count()); print(os.environ['PJRT_NPROC'])"
    threads = int(run_child(code, devices=None, **variables).stdout)
    assert threads == (7 if variables else os.cpu_count() + 1)


def test_importing_sets_nothing():
    code = """import os, jax
before = dict(os.environ)
import parajax
assert os.environ == before
jax.config.update("jax_num_cpu_devices", 3)  # which fails once a backend has started
"""
    subprocess.run([sys.executable, "-c", code], env=child_environment(), check=True)


def test_a_child_process_chooses_for_itself():
    flag = "--xla_cpu_enable_fast_min_max=false"
    code = """
        import subprocess

        parajax.use_cpu_devices(os.cpu_count())
        child = "import os, parajax; print(os.environ['XLA_FLAGS'], 'PJRT_NPROC' in os.environ);"
        child += "parajax.use_cpu_devices(999); print(os.environ['PJRT_NPROC'])"
        subprocess.run([sys.executable, "-c", child], check=True)
    """
    assert run_child(code, devices=None, XLA_FLAGS=flag).stdout.split() == [flag, "False", "1000"]


def test_arm_processors_are_told_apart(tmp_path):
    for part in ("0xd0c", "0xd40"):
        (tmp_path / part).write_text(f"CPU implementer\t: 0x41\nCPU part\t: {part}\n" * 2)
    assert _processor(tmp_path / "0xd0c") != _processor(tmp_path / "0xd40")
    assert earlier_build(_processor(tmp_path / "0xd0c")) == platform.machine()


def test_one_device_warns_at_the_callers_line_if_xla_could_use_more():
    run_child(
        """
        import warnings

        parajax._base._cpu.usable_cores = lambda: 8
        x = jnp.ones(500_000)
        light = lambda x: jnp.sin(x.astype("float8_e5m2").astype(float)) ** x
        costly = jax.vmap(lambda x: light(jax.lax.while_loop(lambda v: v > 1, jnp.sqrt, x)))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert np.allclose(parajax.parallelize(costly, engine="xla")(x), np.sin(1))
            jax.jit(parajax.parallelize(costly, engine="xla"))(x)
            parajax.parallelize(light)(x)  # which stays whole, for XLA's own threads
            parajax.stream(costly)(x)
            parajax.parallelize(costly, max_devices=1)(x)
            parajax.vectorize(jnp.negative)(x)
            parajax.parallelize(light)(x[:3])
            parajax.vmap(jnp.sin, engine="simd")(x)
        assert [warning.filename for warning in caught] == ["<string>"] * 3
        assert 'jax.config.update("jax_num_cpu_devices", 8)' in str(caught[0].message)
        """,
        devices=None,
    )
