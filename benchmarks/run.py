"""Run the benchmarks: all of them, or the parts that are named."""

import argparse
import functools
import platform
from pathlib import Path

import jax
import memory
import rivals
import speed
import streaming
import tuning

import parajax

CHART = Path(__file__).parent.parent / "docs" / "images" / "speed.png"


def main():
    parts = {
        "speed": speed.main,
        "held-out": speed.held_out,
        "memory": memory.main,
        "stream": streaming.main,
        "tune": tuning.main,
        "model": tuning.model,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of: {', '.join(parts)}")
    parser.add_argument("--no-chart", action="store_true", help="leave the docs' chart as it is")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"unknown parts: {sorted(unknown)}")
    if not arguments.no_chart:
        parts["speed"] = functools.partial(speed.main, CHART)

    parajax.use_cpu_devices()
    print(
        f"{jax.device_count()} {jax.devices()[0].device_kind} devices, JAX {jax.__version__}, "
        f"Python {platform.python_version()}, published parajax {rivals.published_version()}"
    )
    for name in arguments.parts or parts:
        print(f"\n## {name}\n", flush=True)
        parts[name]()


if __name__ == "__main__":
    main()
