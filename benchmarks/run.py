"""Run the benchmarks: all of them, or the parts that are named."""

import argparse
import importlib
import platform
from pathlib import Path

import jax

import parajax
from parajax._base._describe import describe_build
from parajax._simd import _llvm

CHART = Path(__file__).parent.parent / "docs" / "images" / "speed.png"
# Each is imported only when it runs, since some libraries start JAX.
PARTS = {
    "speed": "speed.main",
    "unseen": "speed.unseen",
    "native": "native.main",
    "float64": "speed.float64",
    "branches": "speed.branches",
    "cheap": "speed.cheap",
    "operations": "operations.main",
    "cache": "second_runs.second_process",
    "numpyro": "second_runs.second_run",
    "overhead": "overhead.main",
    "memory": "memory.main",
    "stream": "streaming.main",
    "tune": "tuning.main",
    "model": "tuning.model",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of: {', '.join(PARTS)}")
    parser.add_argument("--no-chart", action="store_true", help="leave the docs' chart as it is")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown parts: {sorted(unknown)}")

    parajax.use_cpu_devices()
    print(
        f"{jax.device_count()} devices, {describe_build(jax.devices()[0])}, "
        f"{8 * _llvm.host().vector_bytes}-bit vectors, Python {platform.python_version()}"
    )
    for name in arguments.parts or PARTS:
        print(f"\n## {name}\n", flush=True)
        module, function = PARTS[name].split(".")
        draws = name == "speed" and not arguments.no_chart
        getattr(importlib.import_module(module), function)(*[CHART] * draws)


if __name__ == "__main__":
    main()
