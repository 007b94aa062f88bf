"""Machine code is reused in a process, and through the folder of JAX's compilation cache."""

import concurrent.futures
import contextlib
import errno
import os
from unittest import mock

import jax
import jax.numpy as jnp
import jaxlib.version
import numpy as np
import pytest
from helpers import assert_same, forget_programs, normal, run_child

import parajax
from parajax._base import _version
from parajax._compiler import _driver
from parajax._compiler._llvm import _target
from parajax._compiler._runtime import _cache, _disk, _kernel, _threads
from parajax._core import _shared

X, TABLE = normal(100, 70), normal(70, seed=1)
ALL = ["reading", "LLVM"]


@contextlib.contextmanager
def settings(**values):
    before = {name: getattr(jax.config, name) for name in values}
    for name, value in values.items():
        jax.config.update(name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


@pytest.fixture
def folder(tmp_path):
    """JAX would go on using the first folder that it sees, so XLA compiles nothing here."""
    parajax.vmap(abs, engine="simd")(X)
    forget_programs()
    with settings(jax_compilation_cache_dir=str(tmp_path / "cache")):
        yield tmp_path / "cache"


def work(table=TABLE, scale=2.0, x=X, in_axes=0, **options):
    """The steps that a new function's call takes. Its result is checked."""
    _threads.runtime()
    _shared.cache.cache_clear()  # which would serve before the compiler is asked
    options, steps = {"engine": "simd", "max_devices": 1, **options}, []
    read, make = _driver.read_program, _kernel.optimized_code
    with (
        mock.patch.object(_driver, "read_program", lambda *x: steps.append("reading") or read(*x)),
        mock.patch.object(_kernel, "optimized_code", lambda *x: steps.append("LLVM") or make(*x)),
    ):
        result = parajax.vmap(lambda x: jnp.sin(x * scale) * table, in_axes, **options)(x)
    expected = np.sin(x * scale) * table
    expected = expected.sum(0) if options.get("out_axes") == "sum" else expected
    assert_same(np.asarray(result), expected, atol=1e-4)
    return steps


def work_afresh(**changes):
    forget_programs()
    return work(**changes)


def entries(folder):
    return sorted(folder.glob("*-cache"))


@pytest.mark.parametrize("engine", ["simd", "row"])
def test_a_new_function_reuses_the_code(engine, fixed_lanes):
    assert work(engine=engine) == ALL
    assert work(engine=engine) == []
    assert "LLVM" not in work(engine=engine, x=X[:99])


def test_jax_clears_what_is_in_memory():
    run = "parajax.vmap(abs, engine='simd', max_devices=1)(np.ones(3, 'f4'))"
    code = (
        f"{run}\nfrom parajax._compiler._runtime._cache import recent\nassert recent.cache_keys()\n"
    )
    code += "jax.clear_caches()\nassert not recent.cache_keys()"
    run_child(code, devices=None)


def test_memory_is_bounded(monkeypatch):
    _threads.runtime()
    work_afresh()
    monkeypatch.setattr(
        _cache.recent, "size", limit := int(2.5 * _cache.recent.cache_info().weight)
    )
    for scale in (3.0, 4.0, 5.0):
        work(scale=scale)
    assert _cache.recent.cache_info().weight <= limit
    assert (work(scale=5.0), work()) == ([], ALL)


def test_each_part_of_the_key_counts(folder, monkeypatch, fixed_lanes):
    assert (work(), work_afresh()) == (ALL, [])
    assert work_afresh(table=2 * TABLE) == []  # an argument of the program
    for changes in [{"scale": 3.0}, {"table": TABLE[:1]}, {"engine": "row"}, {"out_axes": "sum"}]:
        assert work_afresh(**changes) == ALL
    assert work_afresh(max_memory=5000) == ALL  # which leaves room for fewer lanes
    host = _target.host()
    for owner, name, value in [
        (_target, "host", lambda: host._replace(features=host.features + ",-sha")),
        (_target, "version", lambda: ("0.0", 1)),
        (_version, "VERSION", "0.0"),
        (_cache, "_SOURCE", "edited"),
        (jax, "__version__", "0.0"),
        (jaxlib.version, "__version__", "0.0"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            assert work_afresh() == ALL, name
    assert work_afresh() == []


def _flipped(content):
    return content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]


@pytest.mark.parametrize("damage", [_flipped, lambda x: x[: len(x) // 2], lambda x: b""])
def test_a_damaged_entry_is_replaced(folder, damage):
    work()
    assert len(entries(folder)) == 2
    for path in entries(folder):
        path.write_bytes(damage(path.read_bytes()))
    assert (work_afresh(), work_afresh()) == (ALL, [])


def test_another_program_s_entry_is_ignored(folder):
    work()
    first = entries(folder)
    work(scale=3.0)
    for ours, theirs in zip(first, sorted(set(entries(folder)) - set(first)), strict=True):
        theirs.replace(ours)
    assert work_afresh() == ALL


@pytest.mark.parametrize(
    "off",
    [
        {"jax_enable_compilation_cache": False},
        {"jax_compilation_cache_max_size": 0},
        {"jax_compilation_cache_dir": None},
    ],
)
def test_nothing_is_written_unless_jax_s_cache_is_on(folder, off):
    with settings(**off):
        assert (work(), work_afresh()) == (ALL, ALL)
    assert not folder.exists()


def test_the_size_limit_drops_what_was_used_least_recently(folder):
    work()
    limit = int(2.6 * sum(path.stat().st_size for path in entries(folder)))
    (folder / "jit_old-cache").write_bytes(bytes(limit // 2))  # as JAX writes one
    (folder / "jit_old-atime").write_bytes((1).to_bytes(8, "little"))
    (folder / "notes.txt").write_bytes(bytes(limit))
    with settings(jax_compilation_cache_max_size=limit):
        for scale in (3.0, 2.0, 4.0):
            work_afresh(scale=scale)
            assert sum(path.stat().st_size for path in entries(folder)) <= limit
        assert (work_afresh(), work_afresh(scale=3.0)) == ([], ALL)
    assert [x.name for x in folder.iterdir() if not x.name.startswith(("parajax", "."))] == [
        "notes.txt"
    ]
    assert len(list(folder.glob("*-atime"))) == len(entries(folder))


def test_a_full_disk_costs_one_warning(folder, monkeypatch):
    def full(path, entry):
        path.write_bytes(entry[:9])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(_disk, "_write", full)
    with pytest.warns(UserWarning, match="cannot keep its machine code.*No space") as caught:
        assert (work(), work(), work(scale=3.0)) == (ALL, [], ALL)
    assert len(caught) == 1
    assert not list(folder.iterdir())


def test_writing_waits_for_no_disk_and_clears_what_a_killed_writer_left(folder, monkeypatch):
    monkeypatch.setattr(os, "fsync", mock.Mock())
    folder.mkdir()
    (left := folder / "x.parajax-tmp").touch()
    assert (work(), work_afresh()) == (ALL, [])
    assert not left.exists()
    assert not os.fsync.called


def test_a_file_in_the_folder_s_place_costs_one_warning(folder):
    folder.write_text("")
    with pytest.warns(UserWarning, match="jax_compilation_cache_dir") as caught:
        assert (work(), work_afresh()) == (ALL, ALL)
    assert len(caught) == 1


RACE = """
import pathlib, warnings
from parajax._compiler import _driver
from parajax._compiler._llvm import _machine_code
role, folder, arrivals = sys.argv[1:]
warnings.simplefilter("error")
jax.config.update("jax_compilation_cache_dir", folder)
if role == "reader":
    _driver.read_program = _machine_code._object_file = None
pathlib.Path(arrivals, str(os.getpid())).touch()
while len(os.listdir(arrivals)) < 2:  # so that the writers start together
    time.sleep(0.001)
x = np.linspace(0, 1, 500, dtype="f4")
for n in range(1, 9):
    func = parajax.vmap(lambda x: jnp.sin(n * x) ** 2, engine="simd")
    result = (jax.jit(func) if n == 8 else func)(x)
    np.testing.assert_allclose(result, np.sin(n * x) ** 2, atol=1e-6)
values = parajax.vmap(lambda x: jnp.linalg.eigvals(x * jnp.tri(3)), engine="row")(x)
np.testing.assert_allclose(values.sum(1), 3 * x, atol=1e-3)
"""


def test_processes_share_the_folder(tmp_path_factory):
    folder, arrivals = map(tmp_path_factory.mktemp, ["cache", "arrivals"])

    def run(role):
        run_child(RACE, devices=2, arguments=[role, folder, arrivals])

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(run, ["writer"] * 2))
    run("reader")
    assert not list(folder.glob("*tmp"))
