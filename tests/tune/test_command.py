import csv
import json
import signal
import subprocess
import sys
import time

import pytest
from helpers import child_environment, run_child

from parajax._tune._config import ConfigError, read_config

SOURCE = """
import os, time
import jax, jax.numpy as jnp

def work(x, *, mode):
    print("devices:", jax.device_count())
    if mode == "crash":
        os.abort()
    if mode == "hang":
        time.sleep(600)
    return x + (mode == "wrong")

def inputs():
    return (jnp.ones(4),)
"""
BASE = {"function": "work.py:work", "inputs": "work.py:inputs", "hyperparams": {"mode": "good"}}


def write(folder, text=None, **changes):
    (folder / "work.py").write_text(SOURCE)
    text = json.dumps({**BASE, **changes}, indent=1) if text is None else text
    (folder / "config.json").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / "config.json"


# A shell starts background jobs, such as these tests may be, with Ctrl-C ignored.
AS_MODULE = (
    "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    "runpy.run_module('parajax', run_name='__main__')"
)


def run(config, status):
    return run_child(AS_MODULE, devices=None, arguments=["tune", config], status=status)


def start(config):
    command = [sys.executable, "-c", AS_MODULE, "tune", str(config)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=child_environment(), **pipes)


def results(folder):
    (path,) = folder.glob("results/*/results.csv")
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_crashes_and_wrong_results_are_rows(tmp_path):
    modes = {"mode": ["good", "crash", "wrong"]}
    output = run(write(tmp_path, hyperparams=modes, cpu_devices=3, save_best_k=1), status=0).stdout
    rows = results(tmp_path)
    assert rows[0]["mode"] == "good"
    statuses = {row["mode"]: row["status"] for row in rows}
    assert statuses == {"good": "measured", "crash": "crashed", "wrong": "mismatch"}
    (log,) = tmp_path.glob("results/*/*/log.txt")
    assert "devices: 3" in log.read_text()
    assert json.loads(log.with_name("settings.json").read_text())["values"] == {"mode": "good"}
    assert "crashed" in output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "results", "work.py"]


def test_a_time_out_is_a_row(tmp_path):
    run(write(tmp_path, hyperparams={"mode": "hang"}, timeout=1), status=1)
    assert [row["status"] for row in results(tmp_path)] == ["timed out"]


def test_ctrl_c_keeps_the_rows_so_far(tmp_path):
    process = start(write(tmp_path, hyperparams={"mode": ["good", "hang"]}))
    while not any(log.read_text() for log in tmp_path.glob("results/*/0001/log.txt")):
        assert process.poll() is None
        time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    _, errors = process.communicate()
    assert (process.returncode, "Traceback" in errors) == (130, False)
    assert [row["status"] for row in results(tmp_path)] == ["measured", "not tried"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_from_windows(tmp_path, encoding):
    text = json.dumps({**BASE, "hyperparams": {"tile": [[8, 8], [4, 16]]}}, indent=1)
    config = read_config(write(tmp_path, text.replace("\n", "\r\n").encode(encoding)))
    assert config.hyperparams == {"tile": [(8, 8), (4, 16)]}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"text": '{\n"function": 1,,}'}, r"json:2:15: bad JSON"),
        ({"text": "[]"}, "JSON object"),
        ({"text": '{"repeats": 1, "repeats": 2}'}, "'repeats' is given twice"),
        ({"text": b'{\n"function": "\xe9"}'}, "json:2: .*UTF-8"),
        ({"repeat": 3}, r"json:7: unknown key 'repeat'. Did you mean 'repeats'\?"),
        ({"repeats": "3"}, "json:7: repeats must be an integer"),
        ({"function": "work"}, 'json:2: function must look like "file.py:name"'),
        ({"inputs": "other.py:inputs"}, "json:3: inputs names 'other.py'"),
        ({"cpu_devices": [0]}, "cpu_devices must be"),
        ({"hyperparams": {}}, "nothing to tune"),
    ],
)
def test_bad_configs(tmp_path, changes, words):
    with pytest.raises(ConfigError, match=words):
        read_config(write(tmp_path, **changes))


def test_a_bad_config_is_one_line_and_a_failure(tmp_path):
    errors = run(tmp_path / "missing.json", status=2).stderr
    assert errors == f"{tmp_path / 'missing.json'}: No such file or directory\n"


def test_whole_numbers_may_have_a_point(tmp_path):
    sizes = {"chunk_size": [8.0], "scale": [2.0]}
    config = read_config(write(tmp_path, repeats=5.0, cpu_devices=[2.0], hyperparams=sizes))
    assert repr((config.repeats, config.cpu_devices, config.hyperparams)) == repr(
        (5, [2], {"chunk_size": [8], "scale": [2.0]})
    )
    with pytest.raises(ConfigError, match="repeats must be an integer"):
        read_config(write(tmp_path, repeats=5.5))


@pytest.mark.parametrize("depth", [100, 100_000])
def test_limits(tmp_path, depth):
    with pytest.raises(ConfigError, match="limit of 32"):
        read_config(write(tmp_path, '{"hyperparams": ' + "[" * depth + "]" * depth + "}"))
    with pytest.raises(ConfigError, match="limit of 1,000,000"):
        read_config(write(tmp_path, hyperparams=dict.fromkeys("abcd", tuple(range(1000)))))
