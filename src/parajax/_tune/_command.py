"""`python -m parajax tune`: a search in which each combination has a process of its own."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ._config import Config
from ._report import Candidate, Report, ranked
from ._search import combinations, search


def run(config: Config) -> int:
    """Search, print the report, and return the exit status."""
    lists = {
        **config.hyperparams,
        **({"cpu_devices": config.cpu_devices} if config.cpu_devices else {}),
    }
    candidates = list(map(Candidate, combinations(lists)))
    config.results_folder.mkdir(parents=True, exist_ok=True)
    folder = _new_folder(config.results_folder)
    folders = {id(x): folder / f"{i:04d}" for i, x in enumerate(candidates)}

    def write_results() -> Report:
        report = Report(candidates, f"Results are in {folder}")
        report.to_csv(folder / "results.csv")
        if config.save_best_k is not None and report.best:  # else the logs say what went wrong
            for candidate in ranked(candidates)[config.save_best_k :]:
                shutil.rmtree(folders[id(candidate)], ignore_errors=True)
        return report

    def measure(batch: list[Candidate]) -> bool:
        for candidate in batch:
            _measure(config, candidate, folders[id(candidate)], Path(scratch))
            write_results()
        return True

    interrupted = False
    with tempfile.TemporaryDirectory() as scratch:
        try:
            name = config.function.rpartition(":")[2]
            search(candidates, measure, strategy=config.search, batch_size=1, seed=0, name=name)
        except KeyboardInterrupt:
            interrupted = True
    report = write_results()
    print(report)
    return 128 + signal.SIGINT if interrupted else 0 if report.best else 1


def _new_folder(parent: Path) -> Path:
    stamp, attempt = time.strftime("%Y%m%d-%H%M%S"), 1
    while True:
        folder = parent / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            return folder
        attempt += 1


def _measure(config: Config, candidate: Candidate, folder: Path, scratch: Path) -> None:
    values, environment = dict(candidate.values), dict(os.environ)
    if (cpu_devices := values.pop("cpu_devices", None)) is not None:
        environment["JAX_NUM_CPU_DEVICES"] = str(cpu_devices)
    settings = {
        "version": 1,
        "function": config.function,
        "inputs": config.inputs,
        "values": values,
        "cpu_devices": cpu_devices,
        "rules": {"repeats": config.repeats, "rtol": config.rtol, "atol": config.atol},
    }
    folder.mkdir()
    (folder / "settings.json").write_text(json.dumps(settings, indent=2) + "\n")
    outcome = scratch / f"{folder.name}.json"
    paths = folder / "settings.json", outcome, scratch / "reference.npz"
    command = [sys.executable, "-B", "-u", "-m", "parajax._tune._child", *map(str, paths)]
    with (folder / "log.txt").open("wb") as log:
        try:
            # In its own session, the child is spared Ctrl-C, which would look like its crash.
            status = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                timeout=config.timeout,
                start_new_session=True,
                check=False,
            ).returncode
        except subprocess.TimeoutExpired:
            candidate.status, candidate.error = "timed out", f"after {config.timeout:g} s"
            return
    if status == 0 and outcome.exists():
        vars(candidate).update(json.loads(outcome.read_bytes()))
    else:
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        candidate.status, candidate.error = "crashed", str(cause)
