"""Calls among other software: pickles for workers, a replaced `jax.vmap`, exits and odd systems."""

import os
import pickle
import sys
import types
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, halvings, rows, run_child

import parajax
from parajax._base._cpu import usable_cores
from parajax._compiler import Compiler, _driver
from parajax._compiler._cost import _fitted
from parajax._compiler._llvm import _machine_code, _target
from parajax._compiler._runtime._ffi_header import version_if_fitting
from parajax._core import _model

HOST = _target.host.__wrapped__


def test_a_function_of_a_script_reaches_a_worker(tmp_path):
    """The first script also ends in the middle of a loop over a run."""
    done = run_child(
        f"""
        import cloudpickle, pickle
        SCALE = 3

        @parajax.vmap(out_axes="sum")
        def total(x):
            return SCALE * x

        @parajax.stream
        @jax.jit
        def streamed(x):
            return -x

        assert pickle.loads(pickle.dumps(total)) is total
        open({str(tmp_path / "sent")!r}, "wb").write(cloudpickle.dumps([total, streamed]))
        func = parajax.stream(total, block_size=9, checkpoint={str(tmp_path / "run")!r})
        loop = iter(func(np.arange(999.0)))
        next(loop)
        """
    )
    assert done.stderr == ""
    assert parajax.load(tmp_path / "run").done[:9].all()
    total, streamed = pickle.loads((tmp_path / "sent").read_bytes())
    assert total(jnp.arange(5)) == 30
    assert streamed(np.arange(3)).collect().tolist() == [0, -1, -2]


def test_in_the_place_of_jax_s_own_vmap(monkeypatch):
    def results():
        inner = jax.vmap(lambda x, y: jnp.sin(x * y), (0, None))
        outer = jax.vmap(inner, (None, 0))
        return outer(x, x), jax.grad(lambda x: outer(x, x).sum())(x), parajax.vectorize(halvings)(x)

    x = rows(7)
    expected = results()
    monkeypatch.setattr(jax, "vmap", parajax.vmap)
    assert_same(results(), expected)


@pytest.mark.parametrize(
    ("row", "shared", "words"),
    [
        (lambda x, own: x[own], np.arange(4) > 1, r"here, `own`.*close over it.*jnp.where"),
        (lambda x, own: x * np.asarray(own), np.ones(4), r"argument `own`.*close over it"),
        (lambda x, own: jnp.zeros(own), 3, r"argument `own`.*static_argnames=\('own',\)"),
        (lambda x, own: x[:own], 3, r"static_argnames=\('own',\)"),
    ],
)
def test_a_shared_value_that_sets_a_shape(row, shared, words):
    with pytest.raises((TypeError, IndexError), match="(?s)" + words) as caught:
        parajax.vmap(row, (0, None))(rows(5, 4), shared)
    assert "operands" not in str(caught.value)
    assert "for parajax" not in str(caught.value)


@pytest.mark.parametrize("broken", ["simd", "row"])
def test_one_engine_s_fault_leaves_the_other(broken, monkeypatch):
    kernel, prices = Compiler.kernel, _fitted.NANOSECONDS

    def fragile(self, engine, *args, **options):
        assert engine != broken, "out of order"
        return kernel(self, engine, *args, **options)

    monkeypatch.setattr(Compiler, "kernel", fragile)
    monkeypatch.setitem(prices, broken, dict.fromkeys(prices[broken], 0))
    monkeypatch.setitem(prices[_model.XLA], "trip", 1e6)
    func, x = parajax.vmap(halvings), 100 * rows(5000)
    with pytest.warns(RuntimeWarning, match="has a bug.*out of order") as caught:
        assert_same(func(x), jax.vmap(halvings)(x))
    assert len(caught) == 1
    assert func.plan(x).engine == ({"simd", "row"} - {broken}).pop()


def test_devices_do_not_meet_after_a_long_kernel():
    """XLA would end the process, since the device with the one long row comes seconds late."""
    run_child(
        """
        parajax._base._cpu.usable_cores = lambda: 4
        seen = []

        def visit(x):
            assert float(x) >= 0, "negative"
            seen.append(time.sleep(1.5 * (float(x) == 5)))

        def row(x):
            jax.debug.callback(visit, x)
            return 2 * x, x

        func = parajax.vmap(row, out_axes=(0, "sum"), engine="row")
        program = jax.jit(lambda x, spread: (func(x), spread + 1))
        mesh = jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
        spread = jax.device_put(jnp.ones(8), jax.NamedSharding(mesh, jax.P("i")))
        x = jnp.arange(9.0)
        (doubled, total), _ = program(x, spread)
        assert (np.asarray(doubled) == 2 * x).all() and total == 36 and len(seen) == 9
        assert " all-" not in program.lower(x, spread).compile().as_text()
        try:
            jax.block_until_ready(program(-x, spread))
            jax.effects_barrier()
        except Exception as error:
            assert "negative" in str(error)
        else:
            sys.exit("no error")
        """,
        XLA_FLAGS="--xla_cpu_collective_call_terminate_timeout_seconds=1",
    )


def test_an_ffi_whose_fields_have_moved(tmp_path, monkeypatch):
    place = Path("xla", "ffi", "api", "c_api.h")
    header = (Path(jax.ffi.include_dir()) / place).read_text()
    assert version_if_fitting(header) is not None
    for field in ("XLA_FFI_Args args;", "void* data;", "XLA_FFI_Metadata* metadata;"):
        assert version_if_fitting(header.replace(field, f"void* new; {field}")) is None
    assert version_if_fitting(header.replace("XLA_FFI_Attrs attrs;", "int new; int attrs;"))

    (tmp_path / place).parent.mkdir(parents=True)
    (tmp_path / place).write_text(header.replace("void* data;", "void* new; void* data;"))
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(tmp_path))
    monkeypatch.setattr(_driver._ffi, "header", _driver._ffi.header.__wrapped__)
    monkeypatch.setattr(_driver._ffi, "version", _driver._ffi.version.__wrapped__)
    monkeypatch.setattr(_driver, "_ffi_works", _driver._ffi_works.__wrapped__)
    with pytest.raises(ValueError, match="FFI"):
        jax.jit(parajax.vmap(jnp.sin, engine="simd"))(rows(9))


def test_sve2_without_sve_is_not_used():
    llvm = mock.Mock(wraps=_target.binding())
    llvm.get_process_triple.return_value = "aarch64-unknown-linux-gnu"
    llvm.get_host_cpu_name.return_value = "neoverse-v2"
    source = """define void @f(ptr %p) #0 {
        %x = load <4 x i64>, ptr %p
        %y = mul <4 x i64> %x, %x
        store <4 x i64> %y, ptr %p
        ret void
    }
    attributes #0 = { nounwind }"""
    for features, uses_sve in [("+neon,+sve,+sve2", True), ("+neon,-sve,+sve2", False)]:
        llvm.get_host_cpu_features.return_value = mock.Mock(flatten=lambda x=features: x)
        with mock.patch.object(_target, "binding", return_value=llvm):
            processor = HOST()
        assert ("z0." in _machine_code.assembly(source, processor)) == uses_sve


def test_an_old_llvmlite_is_upgraded_with_its_numba(monkeypatch):
    monkeypatch.setattr("llvmlite.__version__", "0.44.0")
    monkeypatch.setitem(sys.modules, "numba", None)  # which the benchmark's extra installs
    assert "--upgrade llvmlite" in _target.missing()
    numba = types.ModuleType("numba")
    numba.__spec__ = mock.Mock()
    monkeypatch.setitem(sys.modules, "numba", numba)
    assert "--upgrade numba" in _target.missing()
    assert "--upgrade llvmlite" not in _target.missing()


def test_a_quota_under_cgroup_v1_with_no_link(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    group = tmp_path / "sys/fs/cgroup/cpu,cpuacct/job"
    group.mkdir(parents=True)
    (group / "cpu.cfs_quota_us").write_text("300000\n")
    (group / "cpu.cfs_period_us").write_text("100000\n")
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("4:cpu,cpuacct:/job\n")
    assert usable_cores(tmp_path) == 3


@pytest.mark.parametrize(
    ("pattern", "words"), [("rows-*", "a folder where"), ("*.json", "damaged")]
)
def test_a_folder_in_a_file_s_place_as_windows_reports_it(pattern, words, tmp_path, monkeypatch):
    parajax.stream(jnp.negative, checkpoint=tmp_path)(np.arange(9)).collect()
    (path := next(tmp_path.glob(pattern))).unlink()
    path.mkdir()
    read = Path.read_bytes

    def as_windows(path):
        if path.is_dir():
            raise PermissionError(13, "Permission denied")
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", as_windows)
    with pytest.raises(ValueError, match=words):
        parajax.load(tmp_path)
