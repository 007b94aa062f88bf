"""Run the benchmarks: all of them, or the parts that are named."""

import argparse
import importlib
import importlib.metadata
import platform
import subprocess
import sys
from pathlib import Path

import jax
import rivals

import parajax
from parajax._base._describe import describe_build
from parajax._compiler._llvm import _target

CHART = Path(__file__).parent.parent / "docs" / "images" / "speed.png"
# Each is imported only when it runs, since some libraries start JAX.
PARTS = {
    "quick": "quick.main",
    "auto": "auto.main",
    "auto-devices": "auto.main",
    "losses": "auto.losses",
    "losses-devices": "auto.losses",
    "indexed": "indexed.main",
    "indexed-devices": "indexed.main",
    "hierarchies": "hierarchies.main",
    "readme": "readme.main",
    "speed": "speed.main",
    "unseen": "speed.unseen",
    "native": "native.main",
    "few": "few.main",
    "more": "few.more",
    "one-core": "few.one_core",
    "few-c": "few.against_c",
    "whole": "whole.main",
    "whole-unseen": "whole.unseen",
    "whole-c": "whole.against_c",
    "whole-maps": "whole.found_maps",
    "whole-calls": "whole.calls",
    "matrix": "products.main",
    "lengths": "lengths.main",
    "float64": "speed.float64",
    "branches": "speed.branches",
    "cheap": "speed.cheap",
    "operations": "operations.main",
    "first-calls": "first_calls.main",
    "slow-first-calls": "first_calls.slow",
    "numpyro": "second_runs.second_run",
    "overhead": "overhead.main",
    "memory": "memory.main",
    "stream": "streaming.main",
    "tune": "tuning.main",
    "model": "tuning.model",
}
# No rival in these needs devices, so they run as a script with no set-up does.
WITHOUT_DEVICES = {
    "auto",
    "losses",
    "indexed",
    "hierarchies",
    "readme",
    "first-calls",
    "slow-first-calls",
    "native",
    "few",
    "more",
    "one-core",
    "few-c",
    "whole",
    "whole-unseen",
    "whole-c",
    "whole-maps",
    "whole-calls",
    "matrix",
    "lengths",
}
CAN_BE_BRIEF = {"speed", "unseen", "float64", "first-calls", "slow-first-calls"}


def describe_machine():
    versions = (f"{x} {importlib.metadata.version(x)}" for x in ("jaxlib", "llvmlite"))
    return (
        f"{describe_build(jax.devices()[0])}, {rivals.threads()} cores, "
        f"{8 * _target.host().vector_bytes}-bit vectors, {platform.system()} {platform.machine()}, "
        f"Python {platform.python_version()}, {', '.join(versions)}, "
        f"parajax {importlib.metadata.version('parajax')}"
    )


def run_part(name, arguments):
    if name not in WITHOUT_DEVICES:
        parajax.use_cpu_devices()
    print(f"\n## {name}\n\n{describe_machine()}\n", flush=True)
    options = {"brief": arguments.brief} if name in CAN_BE_BRIEF else {}
    if name == "speed" and not arguments.no_chart:
        options["chart_path"] = CHART
    module, function = PARTS[name].split(".")
    getattr(importlib.import_module(module), function)(**options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of: {', '.join(PARTS)}")
    parser.add_argument("--no-chart", action="store_true", help="leave the docs' chart as it is")
    parser.add_argument(
        "--brief",
        action="store_true",
        help=f"in {', '.join(sorted(CAN_BE_BRIEF))}: time what is slow once, and leave "
        'out engine="xla"',
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown parts: {sorted(unknown)}")

    if len(arguments.parts) == 1:
        run_part(arguments.parts[0], arguments)
        return
    # A process for each part, since devices cannot be changed once JAX has started.
    flags = [x for x in sys.argv[1:] if x not in PARTS]
    failed = [
        name
        for name in arguments.parts or [x for x in PARTS if x != "quick"]
        if subprocess.run([sys.executable, __file__, name, *flags], check=False).returncode
    ]
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
