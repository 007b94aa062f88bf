import dataclasses
import errno
import json
import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Spy, assert_same, child_command, child_environment, rows

from parajax import stream

X = np.arange(100.0, dtype="f4")
SAMPLES = Path(__file__).parent / "samples"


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
import itertools, signal
folder, log, where, countdown, devices = sys.argv[1:]
events = itertools.count(1)

def maybe_die(event):
    if event == where and next(events) == int(countdown):
        os.kill(os.getpid(), signal.SIGKILL)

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


@pytest.mark.parametrize("seed", range(20))
def test_sigkill_loses_no_finished_block(seed, tmp_path):
    draw, folder, log = random.Random(seed), tmp_path / "run", tmp_path / "log"
    where, most = [("compute", 100), ("fsync", 30), ("write", 150)][seed % 3]
    arguments = folder, log, where, 1 if seed < 3 else draw.randint(2, most), draw.choice([1, 2])
    command = [*child_command(KILLED, 2), *map(str, arguments)]
    child = subprocess.run(command, env=child_environment(), capture_output=True, check=False)
    assert child.returncode == -signal.SIGKILL, child.stderr.decode()
    done = stored_rows(folder)
    started = set(map(int, log.read_text().split())) if log.exists() else set()
    assert len(started - done) <= 2 * 12  # one block on each device

    def finish(spy, **options):
        func = stream(lambda x: (spy(x) * 0.1,) * 2, out_axes=(0, "sum"), **options)
        return func(np.arange(400.0)).collect()

    spy = Spy()
    options = {"max_devices": draw.choice([1, 3]), "block_size": draw.choice(["auto", 20])}
    assert_same(finish(spy, checkpoint=folder, **options), finish(Spy(), max_devices=1), 0, 0)
    assert len(done.intersection(spy.seen)) <= 6  # the check of the function
