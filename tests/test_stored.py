"""What users stored with earlier releases. The samples must never be written again."""

import json
import pickle
import shutil
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, halvings

import parajax
from parajax._stream import _evaluator
from parajax._tune import _saved

SAMPLES = Path(__file__).parent / "samples"


def test_pickles_of_the_first_release():
    loaded, x = pickle.loads((SAMPLES / "release-0.1.pickle").read_bytes()), jnp.arange(9.0)
    assert_same(loaded["parallelize"](x), -x[:8])
    assert loaded["stream"](x).collect() == -36
    assert_same(loaded["tune"](x), -x)
    assert loaded["plan"] == parajax.Plan(4, 3, 3, 2, loaded["plan"].reason)
    assert "chunk size:      3" in str(loaded["plan"])
    assert set(loaded["report"].best) == {"chunk_size", "max_devices"}
    assert isinstance(loaded["warning"], parajax.RowMixingWarning)
    functions = [loaded[name] for name in ("function", "vectorize", "use")]
    assert functions == [parajax.parallelize, parajax.vectorize, parajax.use_cpu_devices]


def test_the_tuning_entry_of_a_parallelized_function(tmp_path, monkeypatch):
    folder = shutil.copytree(SAMPLES / "tuning-v1-parallelized", tmp_path / "copy")
    # These two differ between machines and Python versions.
    monkeypatch.setattr(_saved, "describe_build", lambda device: "jax 0.12.1, a processor")
    monkeypatch.setattr(_saved, "_describe_code", lambda code: ())
    plain, x = jax.vmap(halvings), jnp.arange(4000.0)
    fast = parajax.tune(parajax.parallelize(plain), {"chunk_size": [4, 64]}, cache=folder)
    assert_same(fast(x), plain(x))
    assert fast.report.note.startswith("Read from the cache")
    stored = json.loads(next(folder.iterdir()).read_text())["rows"]
    assert sorted(row.times for row in fast.report.rows) == sorted(row["times"] for row in stored)


def chaotic(x):
    return jax.lax.fori_loop(0, 300, lambda _, v: jnp.sin(3.1 * v) * 0.99 + 0.001, x)


def masked(p):
    wave = jnp.sin(p * np.linspace(0, 1, 100, dtype="f4"))
    return jnp.where(np.arange(100) % 3 == 0, wave, 0).sum()


STARTS = np.linspace(0.1, 0.9, 400, dtype="f4")


def begun_earlier(name, tmp_path, monkeypatch):
    """A copy of a sample, and its files. A digest holds for one version of JAX."""
    folder = shutil.copytree(SAMPLES / f"checkpoint-v2-{name}", tmp_path / "copy")
    with np.load(min(folder.glob("*.npz"))) as block:
        details = json.loads(block["details"].tobytes())
    if not details["setting"].startswith(f"jax {jax.__version__},"):
        monkeypatch.setattr(_evaluator, "digest", lambda *_: details["program"])
    return folder, {path: path.read_bytes() for path in folder.iterdir()}


def test_a_chaotic_run_of_0_1_goes_on(tmp_path, monkeypatch):
    folder, files = begun_earlier("chaotic", tmp_path, monkeypatch)
    saved, func = parajax.load(folder), parajax.vmap(chaotic, engine="simd")
    assert 0 < saved.done.sum() < 400
    with pytest.warns(UserWarning, match="SIMD engine, and the rest .* rounds differently"):
        result = parajax.stream(parajax.vmap(chaotic), checkpoint=folder)(STARTS).collect()
    np.testing.assert_array_equal(result, np.where(saved.done, saved.results, func(STARTS)))
    assert all(path.read_bytes() == content for path, content in files.items())
    assert parajax.load(folder).done.all()


def test_the_wrong_rows_of_0_1_load_but_get_no_company(tmp_path, monkeypatch):
    folder, files = begun_earlier("mask", tmp_path, monkeypatch)
    saved = parajax.load(folder)
    assert saved.done[0]
    assert abs(saved.results[0] - masked(STARTS[0])) > 0.1
    with pytest.raises(
        ValueError, match=r"0\.1, which could misread an array of bools.*new folder"
    ):
        parajax.stream(parajax.vmap(masked), checkpoint=folder)(STARTS).collect()
    assert {path: path.read_bytes() for path in folder.iterdir()} == files


@pytest.mark.parametrize("row", [masked, chaotic])
def test_right_rows_of_0_1_pass(row, tmp_path):
    """Right rows with a mask pass. For chaos, the stored rows are made to round differently."""
    streamed = parajax.stream(parajax.vmap(row, engine="simd"), checkpoint=tmp_path)
    streamed(STARTS[:100]).collect()
    for path in tmp_path.glob("*.npz"):
        arrays = dict(np.load(path))
        details = json.loads(arrays["details"].tobytes())
        details["setting"] = details["setting"].rpartition(", ")[0] + ", SIMD engine"
        arrays["details"] = np.frombuffer(json.dumps(details).encode(), np.uint8)
        start, stop = details["rows"]
        nudged = jax.vmap(row)(STARTS * np.float32(1 + 2e-7))
        arrays.update(output0=nudged[start:stop], sample0=nudged[np.array(details["samples"])])
        np.savez(path, **arrays)
    with pytest.warns(UserWarning, match="rounds differently"):
        result = streamed(STARTS).collect()
    np.testing.assert_array_equal(result[:100], nudged[:100])
    np.testing.assert_array_equal(result[100:], parajax.vmap(row, engine="simd")(STARTS)[100:])


def diffused(conductivity):
    def step(_, u):
        return u + conductivity * (jnp.roll(u, 1) + jnp.roll(u, -1) - 2 * u)

    return jax.lax.fori_loop(0, 100, step, jnp.sin(jnp.arange(50.0))).std()


def test_a_run_that_began_on_the_row_engine(tmp_path):
    folder = shutil.copytree(SAMPLES / "checkpoint-v2-row", tmp_path / "copy")
    saved, x = parajax.load(folder), STARTS / 2
    assert 0 < saved.done.sum() < 400
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of another processor or JAX, if this is one
        result = parajax.stream(parajax.vmap(diffused), checkpoint=folder)(x).collect()
    on_row = parajax.vmap(diffused, engine="row")(x)
    np.testing.assert_array_equal(result, np.where(saved.done, saved.results, on_row))
    assert_same(jnp.asarray(result), jax.vmap(diffused)(x), 1e-4)


def mean_wave(rate):
    return jnp.mean(0.1 * jnp.exp(1j * rate * jnp.arange(2e6) / 2e6))


def chaotic_sum(x):
    return chaotic(jnp.mean(jnp.sin(x * jnp.arange(3000.0)) ** 2))


RATES = np.linspace(0.001, 0.002, 12, dtype="f4")


@pytest.mark.parametrize("setting", ["auto", "xla"])
def test_the_wrong_rows_of_0_2_load_but_get_no_company(setting, tmp_path, monkeypatch):
    folder, files = begun_earlier("drift", tmp_path, monkeypatch)
    monkeypatch.setenv("PARAJAX_ENGINE", setting)
    saved = parajax.load(folder)
    assert saved.done.tolist() == [True] * 4 + [False] * 8
    assert abs(saved.results[0].real - 0.0985) < 1e-4  # for 0.1
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*goes on with xla")
        with pytest.raises(ValueError, match=r"has wrong rows: for row 0.*0\.2\.0.*new folder"):
            parajax.stream(parajax.vmap(mean_wave), checkpoint=folder)(RATES).collect()
    assert {path: path.read_bytes() for path in folder.iterdir()} == files


@pytest.mark.parametrize("setting", ["auto", "xla"])
def test_a_chaotic_run_of_0_2_goes_on_though_its_sums_round_differently(
    setting, tmp_path, monkeypatch
):
    folder, _ = begun_earlier("chaotic-sum", tmp_path, monkeypatch)
    monkeypatch.setenv("PARAJAX_ENGINE", setting)
    saved, again = parajax.load(folder), parajax.vmap(chaotic_sum, engine="simd")(STARTS)
    assert np.abs(saved.results - again)[saved.done].max() > 0.1
    with pytest.warns(UserWarning, match="rounds differently"):
        result = parajax.stream(parajax.vmap(chaotic_sum), checkpoint=folder)(STARTS).collect()
    np.testing.assert_array_equal(result[saved.done], saved.results[saved.done])
    assert parajax.load(folder).done.all()
