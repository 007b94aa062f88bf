import csv
import json
import math
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, halvings, rows
from jax.experimental import pallas as pl

import parajax
from parajax import parallelize, tune
from parajax._base import _describe
from parajax._tune import _bench, _saved
from parajax._tune._report import Candidate, Report
from parajax._tune._search import combinations, search

X = rows(8)


class Clock:
    """Time passes only when a candidate says so."""

    def __init__(self):
        self.now, self.calls, self.inputs = 0.0, [], []

    def function(self, seconds):
        def func(x, *, size):
            def run(x):
                self.now += seconds(size)
                self.calls.append(size)
                self.inputs.append(np.asarray(x))
                return x

            return jax.pure_callback(run, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

        return func


@pytest.fixture
def clock(monkeypatch):
    fake = Clock()
    monkeypatch.setattr(_bench, "clock", lambda: fake.now)
    return fake


def test_ranks_by_median_and_stops_clear_losers(clock, caplog):
    times = {1: iter([9, 1, 1, 50, 1, 1, 1]), 2: iter([1.2] * 6), 3: iter([10] * 6)}
    fast = tune(clock.function(lambda size: next(times[size])), {"size": [3, 2, 1]}, repeats=5)
    with pytest.raises(AttributeError, match="first call"):
        fast.report  # noqa: B018
    with caplog.at_level("INFO", "parajax"):
        assert_same(fast(X), X)
    assert fast.report.best == {"size": 1}
    assert [(row.status, row.median, row.mean) for row in fast.report.rows] == [
        ("measured", pytest.approx(1), pytest.approx(10.8)),
        ("measured", pytest.approx(1.2), pytest.approx(1.2)),
        ("stopped early", pytest.approx(10), pytest.approx(10)),
    ]
    assert clock.calls.count(3) == 2
    assert "the best is {'size': 1}" in caplog.text
    assert str(fast.report).splitlines()[1].split()[:3] == ["1", "1", "s"]


@pytest.mark.parametrize(
    ("unit", "repeats", "rounds", "best"),
    [(0.01, None, 25, 1), (0.2, None, 15, 1), (0.01, 5, 5, 2), (10, None, 5, 2)],
)
def test_close_candidates_get_more_rounds_while_they_are_cheap(clock, unit, repeats, rounds, best):
    def seconds(size):
        unlucky = size == 1 and clock.calls.count(1) < 4
        return unit * (1.4 if unlucky else {1: 1, 2: 1.35, 3: 10}[size])

    fast = tune(clock.function(seconds), {"size": [1, 2, 3]}, repeats=repeats)
    fast(X).block_until_ready()
    assert fast.report.best == {"size": best}
    assert [len(row.times) for row in fast.report.rows] == [rounds, rounds, 1]


def test_a_clear_loser_does_not_win_when_the_machine_slows(clock):
    fast = tune(clock.function(lambda size: size * (1 if clock.now < 9 else 3)), {"size": [1, 2]})
    fast(X).block_until_ready()
    assert [row.median for row in fast.report.rows] == pytest.approx([3, 2])
    assert fast.report.best == {"size": 1}


def test_tunes_once_for_each_kind_of_call(clock):
    inner = clock.function(lambda size: size)
    fast = tune(
        lambda x, scale, mode, size: inner(x, size=size) * scale, {"size": (1, 2)}, repeats=1
    )

    def runs(*args, **kwargs):
        before = len(clock.calls)
        jax.block_until_ready(fast(*args, **kwargs))
        return len(clock.calls) - before

    assert [runs(X, 1.0, "a"), runs(2 * X, 3.0, "a")] == [5, 1]
    elsewhere = jax.device_put(X, jax.devices()[1])
    for args in [
        (X[:3], 1.0, "a"),
        (X.astype("f2"), 1.0, "a"),
        (X, 1.0, "b"),
        (elsewhere, 1.0, "a"),
    ]:
        assert runs(*args) == 5
    runs(X, 1.0, "a", size=2)
    assert fast.report.best == {"size": 2}


def test_budget(clock):
    fast = tune(clock.function(lambda size: 1.0), {"size": range(30)}, budget=8, max_workers=2)
    fast(X).block_until_ready()
    assert clock.now <= 8 + 2
    assert sum(row.status == "not tried" for row in fast.report.rows) >= 26
    assert_same(tune(clock.function(lambda size: 1.0), {"size": [1, 2]}, budget=0)(X), X)


def test_inputs_under_jit(clock):
    func = clock.function(lambda size: size)
    for options, words in [({}, "made-up"), ({"example_args": (7 * X,)}, "examples")]:
        clock.inputs.clear()
        fast = tune(func, {"size": 4}, **options)
        assert_same(jax.jit(fast)(X), X)
        assert words in str(fast.report)
        assert clock.inputs[0].shape == X.shape
    assert_same(clock.inputs[0], 7 * X)


def test_where_the_timing_runs(monkeypatch):
    places, time = [], _bench.Bench._time

    def spy(self, entry):
        output, seconds = time(self, entry)
        places.append(output.sharding)
        return output, seconds

    monkeypatch.setattr(_bench.Bench, "_time", spy)
    mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    sharded = jax.NamedSharding(mesh, jax.P("x"))
    for options, devices in [
        ({"device": jax.devices()[3]}, {jax.devices()[3]}),
        ({"in_shardings": (sharded,)}, set(jax.devices())),
        ({"out_shardings": sharded}, set(jax.devices())),
    ]:
        result = tune(lambda x, *, n: x + n, {"n": 1}, **options)(X)
        assert places[-1].device_set == devices
        assert result.devices() == X.devices()


def test_failing_and_disagreeing_candidates_cannot_win(clock):
    timed = clock.function(lambda size: 1 / size)

    def func(x, *, size):
        if size == 1:
            raise ValueError("too small")
        return timed(x, size=size) * (1.1 if size == 4 else 1)

    fast = tune(func, {"size": [1, 2, 4]}, seed=3)
    fast(X)
    assert fast.report.best == {"size": 2}
    assert {row.values["size"]: row.status for row in fast.report.rows} == {
        1: "failed",
        2: "measured",
        4: "mismatch",
    }
    lenient = tune(func, {"size": [2, 4]}, rtol=0.2)
    lenient(X)
    assert lenient.report.best == {"size": 4}
    with pytest.raises(RuntimeError, match=r"(?s)too small.*ZeroDivision"):
        tune(func, {"size": [1, 0]})(X)


def test_a_pallas_kernel():
    def kernel(x, out):
        out[...] = 2 * x[...]

    @tune(hyperparams={"block": [8, 24, 32, 0]}, repeats=2)
    def double(x, *, block):
        spec = pl.BlockSpec((block,), lambda i: (i,))
        call = pl.pallas_call(
            kernel, x, grid=(len(x) // block,), in_specs=[spec], out_specs=spec, interpret=True
        )
        return call(x)

    assert_same(double(rows(64)), 2 * rows(64))
    statuses = {row.values["block"]: row.status for row in double.report.rows}
    assert (statuses[24], statuses[0]) == ("mismatch", "failed")
    assert double.report.best["block"] in (8, 32)


def test_a_parallelized_function():
    parallel, x = parallelize(jax.vmap(halvings)), 100 * rows(41)
    fast = tune(parallel, repeats=1)
    assert_same((fast(x), jax.jit(fast)(x)), (jax.vmap(halvings)(x),) * 2)
    tried = [row.values for row in fast.report.rows]
    assert {"chunk_size": "auto", "max_devices": 4} in tried
    assert {row["max_devices"] for row in tried} == {1, 2, 4}
    assert {1, 8} <= {row["chunk_size"] for row in tried}
    assert "own arguments" in fast.report.note


@pytest.mark.parametrize(
    ("options", "name", "values"),
    [
        ({"chunk_size": 3}, "chunk_size", {3}),
        ({"max_devices": 2}, "max_devices", {2}),
        ({"remainder_strategy": "drop"}, "max_devices", {4}),
    ],
)
def test_fixed_options_stay_fixed(options, name, values):
    parallel = parallelize(jnp.sin, **options)
    fast = tune(parallel, repeats=1)
    assert_same(fast(rows(11)), parallel(rows(11)))
    assert {row.values[name] for row in fast.report.rows} == values


def test_a_search_keeps_to_max_memory():
    row = jax.vmap(lambda x: jnp.sort(jnp.sin(x * jnp.arange(1000.0)))[500])
    fast = tune(parallelize(row, max_memory="50kB", max_devices=2), repeats=1)
    fast(rows(128))
    working = [row.values["chunk_size"] for row in fast.report.rows if row.median]
    assert 1 < max(size for size in working if size != "auto") <= 12


def test_methods_and_static_arguments():
    class Model:
        @tune(hyperparams={"unroll": [-1, 1, 2], "chunk_size": 2}, repeats=1)
        @parallelize(static_argnames="n")
        def grow(self, x, n, *, unroll):
            return jax.lax.scan(lambda x, _: (2 * x, None), x, length=n, unroll=unroll)[0]

    assert_same(Model().grow(X, 3), 8 * X)
    assert set(Model.grow.report.best) == {"chunk_size", "max_devices", "unroll"}


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({}, ValueError, "nothing to tune"),
        ({"hyperparams": {"other": 1}}, ValueError, "unknown parameter"),
        ({"hyperparams": {"n": []}}, ValueError, "no value"),
        ({"hyperparams": {"n": [[1]]}}, TypeError, "hashable"),
        ({"hyperparams": [1]}, TypeError, "hyperparams"),
        ({"hyperparams": dict.fromkeys("abcd", range(1000))}, ValueError, "limit of 1,000,000"),
        ({"hyperparams": {"n": range(10**12)}}, ValueError, "limit of 1,000,000"),
        ({"search": "random"}, ValueError, "search"),
        ({"repeats": 0}, ValueError, "repeats"),
        ({"budget": -1}, ValueError, "budget"),
        ({"example_args": X}, TypeError, "example_args"),
    ],
)
def test_bad_options(options, error, words):
    with pytest.raises(error, match=words):
        tune(lambda x, n: x, **options)


def test_the_model_finds_a_good_candidate_in_a_fifth_of_the_space():
    def seconds(a, b, c, layout):
        valley = 0.15 * (math.log2(a * b) - 8) ** 2 + 0.1 * (math.log2(a) - 5) ** 2
        return 1 + valley + 0.12 * abs(c - 3) + 0.3 * (layout == "rows")

    def measure(batch):
        for x in batch:
            if x.values["a"] * x.values["b"] > 4096:
                x.status = "failed"
            else:
                x.status, x.times = "measured", [seconds(**x.values)]
        return True

    sizes = [2**n for n in range(8)]
    space = combinations({"a": sizes, "b": sizes, "c": [1, 2, 3, 4], "layout": ["rows", "columns"]})
    good = 0
    for seed in range(10):
        candidates = list(map(Candidate, space))
        search(candidates, measure, strategy="model", batch_size=32, seed=seed, name="")
        report = Report(candidates, "")
        assert sum(row.status != "predicted" for row in report.rows) <= len(space) / 5
        assert report.rows[0].status == "measured"
        good += seconds(**report.best) <= 1.1
    assert good >= 8


def test_text_stays_text(tmp_path):
    rows_ = [
        Candidate({"<b>": "=1+1", "n": -2}, "measured", [1.0, 3.0]),
        Candidate({"<b>": "<script>", "n": 1}, "failed", error='@a,"b"\nc'),
    ]
    report = Report(rows_, "<i>")
    assert not any(tag in report._repr_html_() for tag in ("<b>", "<script>", "<i>"))
    report.to_csv(tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        first, second = csv.DictReader(file)
    assert (first["<b>"], first["n"], first["median"]) == ("'=1+1", "-2", "2.0")
    assert second["error"] == '\'@a,"b"\nc'


def test_the_cache(clock, tmp_path):
    func = clock.function(lambda size: size)

    def tunes(func=func, sizes=(2, 1), x=X):
        clock.calls.clear()
        fast = tune(func, {"size": sizes}, cache=tmp_path / "cache")
        fast(x).block_until_ready()
        assert fast.report.best == {"size": 1}
        return len(clock.calls) > 1

    assert [tunes(), tunes()] == [True, False]
    (entry,) = (tmp_path / "cache").iterdir()
    stored = json.loads(entry.read_text())
    for damage in (entry.read_text()[:50], "[]", json.dumps({**stored, "rows": [{}, {}]})):
        entry.write_text(damage)
        assert [tunes(), tunes()] == [True, False]
    assert tunes(sizes=(3, 1))
    assert tunes(x=X[:4])
    assert tunes(func=lambda x, *, size: func(x, size=size))


def test_opens_the_frozen_version_1_sample(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).parents[1] / "samples" / "tuning-v1", tmp_path / "copy")
    # These two differ between machines and Python versions.
    monkeypatch.setattr(jax, "__version__", "0.12.1")
    monkeypatch.setattr(_describe, "_processor", lambda: "a processor")
    code = (lambda: [np.pi, lambda: "text"]).__code__
    (inner,) = (x for x in code.co_consts if isinstance(x, type(code)))
    consts = [
        (inner.co_code, (), list(inner.co_consts)) if x is inner else x for x in code.co_consts
    ]
    assert _saved._describe_code(code) == (code.co_code, ("np", "pi"), consts)
    monkeypatch.setattr(_saved, "_describe_code", lambda code: ())
    fast = tune(lambda x, mode, *, block: x / (8 // block), {"block": [8, 5, 16]}, cache=folder)
    assert_same(fast(X, "plain"), X)
    assert fast.report.note.startswith("Read from the cache")
    stored = json.loads(next(folder.iterdir()).read_text())["rows"]
    assert {str(row.values["block"]): (row.status, row.times) for row in fast.report.rows} == {
        row["values"]["block"]: (row["status"], row["times"]) for row in stored
    }


def smoothed(u):
    return jax.lax.fori_loop(0, 4000, lambda _, u: (u + jnp.roll(u, 1)) / 2, u)


def test_both_compiled_engines_are_tried_where_they_are_close():
    fast, x = tune(parajax.vmap(smoothed, max_devices=1), repeats=1), rows(16, 300)
    assert_same(fast(x), jax.vmap(smoothed)(x), 1e-4)
    named = {
        row.values["engine"] for row in fast.report.rows if "engine" in row.values and row.times
    }
    assert named | {parajax.vmap(smoothed, max_devices=1).plan(x).engine} == {"simd", "row"}
    assert "engine" in repr(fast.report).splitlines()[0]


def test_an_entry_outlives_a_change_in_the_chunks_that_are_tried(tmp_path, monkeypatch):
    def report(hyperparams=None):
        fast = tune(parajax.vmap(smoothed, engine="xla"), hyperparams, cache=tmp_path, repeats=1)
        fast(rows(16, 300))
        return fast.report

    monkeypatch.setattr("parajax._tune._subject.worth_trying", lambda *_: [1])
    first = report()
    monkeypatch.setattr("parajax._tune._subject.worth_trying", lambda *_: [2, 3])
    assert (later := report()).note.startswith("Read from the cache")
    assert [(x.values, x.times) for x in later.rows] == [(x.values, x.times) for x in first.rows]
    assert not report({"chunk_size": [1]}).note.startswith("Read from the cache")


def test_a_function_that_closes_over_a_traced_value():
    with pytest.raises(TypeError, match=r"closes over a traced value.*as an argument"):
        jax.jit(lambda w: tune(parajax.vmap(lambda x: x * w))(jnp.ones(9)))(2.0)
