"""Checkpoints: resuming, extending, loading and refusing them."""

import collections
import dataclasses
import errno
import json
import os
import random
import shutil
import subprocess
import types
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    QUICK_XLA,
    Spy,
    assert_same,
    child_command,
    child_environment,
    halvings,
    rows,
    run_child,
)
from systems import KILLED_STATUS, WINDOWS, needs_posix

import parajax
from parajax import stream
from parajax._base import _files

X = np.arange(100.0, dtype="f4")
SAMPLES = Path(__file__).parents[1] / "samples"


def snapshot(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


def stored_rows(folder):
    spans = (path.stem.split("-")[1:] for path in folder.glob("rows-*.npz"))
    return {row for start, stop in spans for row in range(int(start), int(stop))}


def test_resumes_with_other_devices_and_blocks(tmp_path):
    for _ in stream(Spy(), checkpoint=tmp_path, block_size=7, max_devices=1)(X):
        break
    done, spy = stored_rows(tmp_path), Spy()
    assert 7 <= len(done) < 100
    assert_same(stream(spy, checkpoint=tmp_path, block_size=5)(x=X).collect(), X)
    assert len(done.intersection(spy.seen)) <= 6
    assert len(spy.seen) == len(set(spy.seen))


DTYPES = [
    "bool",
    "int8",
    "uint32",
    "int4",
    "float16",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "float32",
    "complex64",
]


def every_kind(x, keys, scale, mode):
    y = x * scale
    by_dtype = {name: y.astype(name) for name in DTYPES}
    return {"by_dtype": by_dtype, "keys": jax.vmap(jax.random.split)(keys), "mean": y, "sum": y > 2}


def run_every_kind(folder, func=every_kind, **options):
    axes = {"by_dtype": 0, "keys": 0, "mean": "mean", "sum": "sum"}
    args = np.arange(20.0).reshape(10, 2) / 8, jax.random.split(jax.random.key(0), 10), 2.0, "plain"
    streamed = stream(func, in_axes=(0, 0, None, None), out_axes=axes, checkpoint=folder, **options)
    expected = every_kind(jnp.asarray(args[0]), *args[1:])
    expected.update(mean=expected["mean"].mean(0), sum=expected["sum"].sum(0))
    return streamed(*args).collect(), expected


def test_every_dtype_round_trips(tmp_path):
    assert_same(*run_every_kind(tmp_path, block_size=4, max_devices=1))
    before = snapshot(tmp_path)
    assert_same(*run_every_kind(tmp_path))
    assert snapshot(tmp_path) == before
    for path in tmp_path.glob("*.npz"):
        with np.load(path, allow_pickle=False) as file:
            assert {file[name].dtype.kind for name in file} <= set("biufc")


def test_opens_the_frozen_version_1_sample(tmp_path):
    folder = shutil.copytree(SAMPLES / "checkpoint-v1", tmp_path / "copy")
    before = snapshot(folder)
    assert_same(*run_every_kind(folder))
    assert snapshot(folder) == before


@dataclasses.dataclass(frozen=True)
class Settings:
    power: int = 1


def affine(x, shift, settings):
    return x**settings.power + shift


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"x": X[:99]}, "100 rows"),
        ({"x": np.where(X == 99, 0, X)}, "`x` has other values"),
        ({"x": X.astype("i4")}, "`x` had dtype float32"),
        ({"shift": 2.0}, "`shift` has other values"),
        ({"settings": Settings(2)}, "`settings` had value.*1.*2"),
        ({"func": lambda x, shift, settings: x * 1.001 + shift}, "function gives other values"),
        ({"func": lambda x, shift, settings: (x, x)}, "output `result` is missing"),
        ({"out_axes": "sum"}, "reduction"),
    ],
)
def test_a_different_job_is_refused(tmp_path, change, words):
    def run(func=affine, x=X, shift=1.0, settings=Settings(), out_axes=0):
        options = {"in_axes": {"x": 0}, "static_argnames": "settings", "out_axes": out_axes}
        return stream(func, checkpoint=tmp_path, block_size=10, max_devices=1, **options)(
            x, shift, settings
        )

    for _ in run():
        break
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match=f"different job.*{words}"):
        run(**change).collect()
    assert snapshot(tmp_path) == before
    assert_same(run().collect(), X + 1)


@pytest.mark.usefixtures("optimized_xla")
def test_other_chunks_do_not_loosen_the_check_of_the_function(tmp_path):
    stream(lambda x: 2 * x, checkpoint=tmp_path, chunk_size=8)(X).collect()
    assert_same(stream(lambda x: 2 * x, checkpoint=tmp_path, block_size=1)(X).collect(), 2 * X)
    with pytest.raises(ValueError, match="function gives other values"):
        stream(lambda x: 2.001 * x, checkpoint=tmp_path, chunk_size=3)(X).collect()


def test_a_changed_function_shows_behind_a_reduction(tmp_path):
    stream(lambda x: 2 * x, out_axes="sum", checkpoint=tmp_path)(X).collect()
    with pytest.raises(ValueError, match="function gives other values"):
        stream(lambda x: 3 * x, out_axes="sum", checkpoint=tmp_path)(X).collect()


@pytest.mark.parametrize("damage", ["truncate", "flip", "empty", "swap"])
def test_a_damaged_block_is_recomputed(tmp_path, damage):
    x = np.arange(4000.0, dtype="f4")
    stream(Spy(), checkpoint=tmp_path, block_size=1000)(x).collect()
    first, second, *_ = sorted(tmp_path.glob("*.npz"))
    content = bytearray(second.read_bytes())
    content[len(content) // 2] ^= 1
    damaged = {"truncate": content[:-30], "flip": content, "empty": b"", "swap": first.read_bytes()}
    second.write_bytes(damaged[damage])
    spy = Spy()
    assert_same(stream(spy, checkpoint=tmp_path)(x).collect(), x)
    assert 1000 <= len(spy.seen) <= 1006


def test_a_block_that_vanishes_during_the_run_is_recomputed(tmp_path):
    func = stream(jnp.negative, checkpoint=tmp_path, block_size=10)
    func(X).collect()
    blocks = iter(func(X))
    first = next(blocks)
    max(tmp_path.glob("*.npz")).unlink()
    assert_same(np.concatenate([values for _, values in [first, *blocks]]), -X)


def test_a_full_disk_loses_only_the_blocks_in_flight(tmp_path, monkeypatch):
    func, room = (
        stream(jnp.negative, checkpoint=tmp_path, block_size=10, max_devices=1),
        iter(range(4)),
    )

    def fsync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(OSError, match="run the same call again"):
            func(X).collect()
    assert stored_rows(tmp_path) == set(range(30))
    assert not list(tmp_path.glob("*tmp"))
    assert_same(func(X).collect(), -X)


def test_a_folder_in_use_is_refused(tmp_path):
    func = stream(jnp.negative, checkpoint=tmp_path, block_size=10)
    blocks = iter(func(X))
    next(blocks)
    with pytest.raises(ValueError, match="in use"):
        func(X).collect()
    blocks.close()
    assert_same(func(X).collect(), -X)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("notes.txt", "mine", "other files, such as 'notes.txt'"),
        ("manifest.json", '{"name": "web app"}', "not a checkpoint"),
        ("manifest.json", '{"format": "paraj', "damaged"),
        (
            "manifest.json",
            json.dumps({"format": "parajax checkpoint", "version": 3}),
            "the newer format version 3, and this parajax reads 2. Upgrade",
        ),
        ("rows-0-5.npz", "", "no manifest"),
    ],
)
def test_other_folders_are_left_alone(tmp_path, name, content, words):
    (tmp_path / name).write_text(content)
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match=words):
        stream(jnp.sin, checkpoint=tmp_path)(rows(4)).collect()
    assert snapshot(tmp_path) == before


def test_skipped_rows_are_remembered_and_can_be_retried(tmp_path):
    def visit(value):
        assert value != 42, "not today"

    for func in (Spy(visit), Spy()):
        run = stream(func, checkpoint=tmp_path, on_error="skip")(X)
        with pytest.warns(UserWarning, match="1 of 100"):
            assert_same(run.collect(), np.where(X == 42, np.nan, X))
        assert list(run.failures) == [42]
    run = stream(Spy(), checkpoint=tmp_path)(X)
    assert_same(run.collect(), X)
    assert not run.failures


KILLED = """
import itertools
from children import die
folder, log, where, countdown, devices = sys.argv[1:]
events = itertools.count(1)

def maybe_die(event):
    if event == where and next(events) == int(countdown):
        die()

def look(chunk):
    with open(log, "a") as file:
        file.write("".join(f"{row:.0f} " for row in np.asarray(chunk)))
    maybe_die("compute")
    return chunk

def dying(name, original):
    return lambda *args, **kwargs: (maybe_die(name), original(*args, **kwargs))[1]

os.fsync = dying("fsync", os.fsync)
np.lib.format.write_array = dying("write", np.lib.format.write_array)

def func(x):
    y = jax.pure_callback(look, x, x) * 0.1
    return y, y

options = dict(checkpoint=folder, max_devices=int(devices), block_size=12, chunk_size=4)
parajax.stream(func, out_axes=(0, "sum"), **options)(np.arange(400.0)).collect()
"""


def finish(spy, **options):
    func = stream(lambda x: (spy(x) * 0.1,) * 2, out_axes=(0, "sum"), **options)
    return func(np.arange(400.0)).collect()


@pytest.fixture(scope="module")
def undisturbed():
    return finish(Spy(), max_devices=1)


@pytest.mark.parametrize("seed", range(20))
def test_sigkill_loses_no_finished_block(seed, tmp_path, undisturbed):
    draw, folder, log = random.Random(seed), tmp_path / "run", tmp_path / "log"
    where, most = [("compute", 100), ("fsync", 30), ("write", 150)][seed % 3]
    arguments = folder, log, where, 1 if seed < 3 else draw.randint(2, most), draw.choice([1, 2])
    run_child(KILLED, 2, arguments=arguments, status=KILLED_STATUS, XLA_FLAGS=QUICK_XLA)
    done = stored_rows(folder)
    started = set(map(int, log.read_text().split())) if log.exists() else set()
    assert len(started - done) <= 2 * 12  # one block on each device

    spy = Spy()
    options = {"max_devices": draw.choice([1, 3]), "block_size": draw.choice(["auto", 20])}
    assert_same(finish(spy, checkpoint=folder, **options), undisturbed, 0, 0)
    assert len(done.intersection(spy.seen)) <= 6  # the check of the function


def begin(func, folder, x=X, **options):
    with stream(func, checkpoint=folder, block_size=10, max_devices=1, **options)(x) as run:
        next(iter(run))


def test_a_run_tells_its_progress_and_closes(tmp_path):
    func = stream(jnp.negative, checkpoint=tmp_path, block_size=10, max_devices=1)
    with func(X) as run:
        assert run.finished == 0
        blocks = iter(run)
        next(blocks)
    assert run.finished == len(stored_rows(tmp_path)) < 100
    assert repr(run) == f"<Run of negative: {run.finished} of 100 rows done ({run.finished}%)>"
    assert_same(func(X).collect(), -X)  # the lock is free
    assert_same(run.collect(), -X)
    assert run.finished == 100


def test_load_while_a_run_is_writing(tmp_path):
    def func(x):
        y = Spy(lambda value: 1 / (value - 3))(x)
        return {"both": [jnp.stack([y, -y]), (y.astype(int), "label")], "mean": y, "3": None}

    axes = {"both": [1, 0], "mean": "mean", "3": None}
    options = {"out_axes": axes, "block_size": 10, "max_devices": 1, "on_error": "skip"}
    with stream(func, checkpoint=tmp_path, **options)(X) as run:
        blocks = iter(run)
        next(blocks)
        assert parajax.load(tmp_path).done[:10].all()
    (tmp_path / "notes.txt").touch()
    before, saved = snapshot(tmp_path), parajax.load(str(tmp_path))
    assert snapshot(tmp_path) == before
    assert set(np.flatnonzero(saved.done)) == stored_rows(tmp_path)
    assert list(saved.failures) == [3]
    good = saved.done & (X != 3)
    y = np.where(good, X, np.nan)
    expected = {
        "3": None,
        "both": [np.stack([y, -y]), ((X * good).astype("i4"), "label")],
        "mean": X[good].mean(),
    }
    assert_same(saved.results, expected)


def test_load_names_the_outputs_of_other_containers(tmp_path):
    pair = collections.namedtuple("Pair", "low high")
    stream(lambda x: pair(x - 1, x + 1), checkpoint=tmp_path / "run")(X).collect()
    assert_same(parajax.load(tmp_path / "run").results, {"result.low": X - 1, "result.high": X + 1})
    with pytest.raises(ValueError, match="no checkpoint"):
        parajax.load(tmp_path / "nothing")


@pytest.mark.parametrize("version", [1, 2])
def test_the_frozen_samples_load_and_resume(version, tmp_path):
    folder = shutil.copytree(SAMPLES / f"checkpoint-v{version}", tmp_path / "copy")
    saved, before = parajax.load(folder), snapshot(folder)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*the version of JAX has changed")
        result, expected = run_every_kind(folder)
    assert_same(result, expected)
    assert snapshot(folder) == before
    assert saved.done.all()
    expected["keys"] = jax.random.key_data(expected["keys"])
    np.testing.assert_array_equal(saved.results.pop("sum"), expected.pop("sum"))
    assert_same(saved.results, expected)


def test_a_version_1_folder_goes_on_with_xla_and_can_be_extended(tmp_path):
    folder = shutil.copytree(SAMPLES / "checkpoint-v1-partial", tmp_path / "copy")
    before, x = snapshot(folder), np.arange(9000, dtype="i4")
    func = stream(
        lambda x: (jax.vmap(halvings)(1.0 * x), x), out_axes=(0, "mean"), checkpoint=folder
    )
    assert 0 < parajax.load(folder).done.sum() < 6000
    for count in (6000, 9000):
        assert_same(
            func(x[:count]).collect(), (jax.vmap(halvings)(1.0 * x[:count]), jnp.mean(x[:count]))
        )
    assert json.loads((folder / "manifest.json").read_text())["engine"] == "xla"
    assert all(snapshot(folder)[name] == before[name] for name in before if name.startswith("rows"))


@pytest.mark.usefixtures("optimized_xla")
def test_a_checkpoint_resumes_on_its_engine(tmp_path):
    def func(x):
        return jax.lax.fori_loop(0, 50, lambda _, v: 3.9 * jnp.sin(v) * jnp.cos(v), x)

    for engine, other in [("simd", "xla"), ("xla", "simd"), ("row", "simd")]:
        begin(func, tmp_path / engine, engine=engine)
        with pytest.raises(ValueError, match=f'begun with engine="{engine}"'):
            stream(func, checkpoint=tmp_path / engine, engine=other)(X).collect()
        resumed = stream(func, checkpoint=tmp_path / engine, block_size=10, max_devices=1)(
            X
        ).collect()
        assert_same(
            resumed, stream(func, engine=engine, block_size=10, max_devices=1)(X).collect(), 0, 0
        )


def test_a_sweep_can_be_extended(tmp_path):
    def run(x, spy):
        return stream(lambda x: (spy(x),) * 2, out_axes=(0, "mean"), checkpoint=tmp_path)(
            x
        ).collect()

    run(X[:57], Spy())
    with pytest.raises(ValueError, match="`x` has other values"):
        run(X[::-1], Spy())
    assert_same(run(X, spy := Spy()), (X, X.mean()))
    assert len([row for row in spy.seen if row < 57]) <= 6
    assert parajax.load(tmp_path).done.tolist() == [True] * 100


def bumped(table):
    return lambda x: jnp.stack([1e6 * x, jnp.asarray(table)[x.astype(int)]], 1)


@pytest.mark.parametrize("out_axes", [0, "sum"])
def test_a_changed_function_is_never_accepted_silently(tmp_path, out_axes):
    def run(table):
        return stream(bumped(table), checkpoint=tmp_path, out_axes=out_axes, block_size=40)(
            X
        ).collect()

    table = np.ones(101, "f4")
    expected = run(table)
    with warnings.catch_warnings(action="error"):
        assert_same(run(table.copy()), expected)
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match="gives other values"):
        run(np.where(np.arange(101) == 27, 1.1, table).astype("f4"))
    with pytest.warns(UserWarning, match="came out the same"):
        assert_same(run(np.where(np.arange(101) == 100, 2, table).astype("f4")), expected)
    assert snapshot(tmp_path) == before


def test_a_changed_static_function(tmp_path):
    func = stream(lambda x, f: f(x), checkpoint=tmp_path)
    func(X, lambda x: x).collect()
    with pytest.raises(ValueError, match="for row 41"):
        func(X, lambda x: jnp.where(x == 41, 0, x)).collect()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"id": "another"}, "whose id is not that of its manifest.json"),
        ({"rows": "100"}, "manifest.json whose field `rows`"),
        ({"rows": 10**15}, "manifest.json whose field `rows`"),
        ({"outputs": []}, r"field `result\.axes`"),
        ({"outputs": [], "result": None}, "number of outputs is not|output `result` is new"),
        ({"rows": 10**15, "inputs": {}}, "do not fit in memory|has only 100"),
        ({"version": "2"}, "field `version`"),
        ({"chunk_size": 0}, "field `chunk_size`"),
        ({"engine": ["xla"]}, "field `engine`"),
        ({"inputs": {"x": 3}}, r"field `inputs\.x\.axis`"),
        (
            {"outputs": [{"name": "result", "shape": [], "dtype": "object"}]},
            r"field `outputs\[0\]\.dtype`",
        ),
        ({"result": {"tree": None, "axes": [7]}}, r"field `result\.axes`"),
    ],
)
def test_a_bad_manifest_costs_no_block(tmp_path, change, words):
    begin(jnp.negative, tmp_path)
    path = tmp_path / "manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **change}))
    before = snapshot(tmp_path)
    for open_ in (
        parajax.load,
        lambda folder: stream(jnp.negative, checkpoint=folder)(X).collect(),
    ):
        with pytest.raises(ValueError, match=words):
            open_(tmp_path)
    assert snapshot(tmp_path) == before


def test_a_folder_in_a_blocks_place(tmp_path):
    begin(jnp.negative, tmp_path)
    (tmp_path / "rows-000000000090-000000000100.npz").mkdir()
    for open_ in (parajax.load, lambda x: stream(jnp.negative, checkpoint=x)(X).collect()):
        with pytest.raises(ValueError, match=r"a folder where the block rows-0+90.*Move it away"):
            open_(tmp_path)


@pytest.mark.parametrize(
    "change", [{"setting": None}, {"program": 3}, {"failures": {"500": "far off"}}]
)
def test_a_block_with_bad_details_is_computed_again(tmp_path, change):
    begin(jnp.negative, tmp_path)
    arrays = dict(np.load(path := min(tmp_path.glob("*.npz"))))
    details = json.dumps({**json.loads(arrays["details"].tobytes()), **change})
    np.savez(path, **{**arrays, "details": np.frombuffer(details.encode(), np.uint8)})
    assert not parajax.load(tmp_path).done[:10].any()
    assert_same(stream(jnp.negative, checkpoint=tmp_path)(X).collect(), -X)


def test_on_windows_a_file_is_replaced_once_its_reader_has_left(tmp_path, monkeypatch):
    replace, refusals = os.replace, [PermissionError()] * 3

    def when_free(*paths):
        if refusals:
            raise refusals.pop()
        replace(*paths)

    monkeypatch.setattr(_files, "sys", types.SimpleNamespace(platform="win32"))
    monkeypatch.setattr(os, "replace", when_free)
    _files.write_atomically(tmp_path / "file", lambda file: file.write(b"new"))
    assert ((tmp_path / "file").read_bytes(), refusals) == (b"new", [])


@needs_posix("fcntl")
def test_on_macos_a_file_is_flushed_to_the_disk_itself(tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(_files, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", lambda descriptor, command: commands.append(command))
    _files.write_atomically(tmp_path / "file", lambda file: file.write(b"new"))
    assert commands == [51]


def test_hidden_entries_and_overlapping_blocks_are_left_alone(tmp_path):
    folder, copy = tmp_path / "run", tmp_path / "copy"
    begin(jnp.negative, folder)
    shutil.copytree(folder, copy)
    for path, size in ((folder, 20), (copy, 33)):
        stream(jnp.negative, checkpoint=path, block_size=size)(X).collect()
    shutil.copytree(copy, folder, dirs_exist_ok=True)
    (folder / ".ipynb_checkpoints").mkdir()
    names = set(os.listdir(folder))
    assert_same(stream(jnp.negative, checkpoint=folder)(X).collect(), -X)
    assert names <= set(os.listdir(folder))


@needs_posix("fork")
def test_a_forked_child_does_not_keep_the_lock(tmp_path):
    """The parent dies with the lock, and its child lives on until this test closes its input."""
    code = f"""
        func = parajax.stream(jnp.negative, checkpoint={str(tmp_path)!r}, block_size=2)
        next(blocks := iter(func(np.arange(100.0))))
        if not os.fork():
            print(flush=True)
            os.read(0, 1)
        os._exit(0)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(child_command(code, 2), env=child_environment(), **pipes) as parent:
        assert parent.stdout.readline()
        assert parent.wait() == 0
        assert_same(stream(jnp.negative, checkpoint=tmp_path)(X).collect(), -X)


@pytest.mark.parametrize("code", [errno.ENOTSUP, 524])
def test_a_file_system_without_locks(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, "not here")

    monkeypatch.setattr("msvcrt.locking" if WINDOWS else "fcntl.flock", flock)
    with pytest.warns(UserWarning, match="has no locks"):
        assert_same(stream(jnp.negative, checkpoint=tmp_path)(X).collect(), -X)


def test_running_out_of_memory_is_no_fault_of_a_row(tmp_path):
    def visit(value):
        if value == 42:
            raise MemoryError

    with pytest.raises(Exception, match="MemoryError"):
        stream(Spy(visit), checkpoint=tmp_path, on_error="skip")(X).collect()
    assert not parajax.load(tmp_path).failures


SWEEP = """
from children import die_after
folder, rows, engine, delay = sys.argv[1:]

def row(x):
    return (jax.lax.fori_loop(0, 300, lambda _, v: v * 1664525 + 1013904223, x),) * 2

options = dict(engine=engine, block_size=50)
run = parajax.stream(jax.vmap(row), out_axes=(0, "sum"), checkpoint=folder, **options)
parajax.stream(jax.vmap(row), **options)(np.arange(200, dtype="u4")).collect()
killer = die_after(delay)
run(np.arange(int(rows), dtype="u4")).collect()
time.sleep(60)
"""


def test_kills_at_random_moments(kill_seed, tmp_path):
    """A first run, a resume and an extension are killed. `--kills` sets how many such trios."""
    draw, engine = random.Random(kill_seed), ["xla", "simd"][kill_seed % 2]
    expected = x = np.arange(40_000, dtype="u4")
    for _ in range(300):
        expected = expected * np.uint32(1664525) + np.uint32(1013904223)
    blocks = {}
    for count in (20_000, 20_000, 40_000):
        arguments = tmp_path, count, engine, f"{draw.uniform(0, 0.35):.3f}"
        run_child(SWEEP, 2, arguments=arguments, status=KILLED_STATUS, XLA_FLAGS=QUICK_XLA)
        now = {path.name: path.read_bytes() for path in tmp_path.glob("*.npz")}
        assert blocks.items() <= now.items()
        if blocks := now:
            saved = parajax.load(tmp_path)
            assert set(np.flatnonzero(saved.done)) == stored_rows(tmp_path)
            np.testing.assert_array_equal(
                saved.results[0], expected[: len(saved.done)] * saved.done
            )
    namespace = {"jax": jax}
    exec(SWEEP[SWEEP.index("def row") : SWEEP.index("options =")], namespace)
    with warnings.catch_warnings(action="error"):
        result = stream(jax.vmap(namespace["row"]), out_axes=(0, "sum"), checkpoint=tmp_path)(
            x
        ).collect()
    assert_same(result, (expected, expected.sum(dtype="u4")))
