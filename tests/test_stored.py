"""What users stored with earlier releases. The samples must never be written again."""

import json
import pickle
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
from helpers import assert_same, halvings

import parajax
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
