"""Check an engine on random programs, and write each failure as a small script.

The exit status is 1 if any program fails.
"""

import argparse
import collections
import gc
import os
import re
import sys
import time
from pathlib import Path

import jax
from worker import CrashError, Worker

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "simd"))
from processors import PROCESSORS
from programs import Failure, check, random_program, script, shrink

# JAX keeps what it has traced. That makes later programs cheaper, but takes memory.
PROGRAMS_PER_CACHE = 500


def _check_in_worker(jobs, *job):
    if jobs % PROGRAMS_PER_CACHE == 0:
        jax.clear_caches()
        gc.collect()
        gc.set_threshold(100_000)  # at the default, collecting takes a tenth of the time
    return check(*job)


class Checker:
    def __init__(self, worker, engine, processors):
        self._worker, self._engine, self._processors = worker, engine, processors

    def __call__(self, program, confirm=True):
        job = self._worker.jobs, program, self._engine, confirm, self._processors
        try:
            return self._worker.call(_check_in_worker, *job)
        except CrashError as error:
            return Failure("crashed", str(error))

    def shrunk(self, program, failure):
        """A smaller program with the same kind of failure, and that failure."""

        def is_alike(other):
            return other is not None and other.kind == failure.kind

        # The quick reference can be the one that is wrong, and lead the search astray.
        for confirm in (False, True):
            small = shrink(program, lambda x, confirm=confirm: is_alike(self(x, confirm)))
            if is_alike(found := self(small)):
                return small, found
        note = "; it did not fail again, so an earlier program may have damaged memory"
        return program, failure._replace(detail=failure.detail + note)


def _seeds(text):
    limits = re.fullmatch(r"(\d+):(\d+)", text)
    if not limits or int(limits[1]) >= int(limits[2]):
        raise argparse.ArgumentTypeError(f"expected A:B with A below B, and not {text!r}")
    return range(int(limits[1]), int(limits[2]))


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="simd")
    parser.add_argument(
        "--processor", nargs="+", choices=PROCESSORS, default=(), help="make code for each of these"
    )
    parser.add_argument("--seeds", type=_seeds, default="0:1000", metavar="A:B", help="without B")
    parser.add_argument("--out", type=Path, default="build/fuzz", help="the scripts' folder")
    parser.add_argument("--shrink", type=int, default=20, help="the most failures to shrink")
    parser.add_argument("--timeout", type=int, default=120, help="seconds for one program")
    return parser.parse_args()


def _save(options, seed, program, failure):
    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / f"{options.engine}_{seed}.py"
    heading = f"# Seed {seed}, {failure.kind}: {failure.detail}\n"
    path.write_text(heading + script(program, options.engine))
    steps = sum(1 for _ in program.body.walk())
    print(f"seed {seed}, {failure.kind}: {failure.detail} ({steps} steps, {path})", flush=True)


def main():
    options, kinds, start = parse_options(), collections.Counter(), time.monotonic()
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    with Worker(options.timeout) as worker:
        checker = Checker(worker, options.engine, options.processor)
        for done, seed in enumerate(options.seeds, 1):
            program = random_program(seed)
            if failure := checker(program):
                if kinds.total() < options.shrink:
                    program, failure = checker.shrunk(program, failure)
                kinds[failure.kind] += 1
                _save(options, seed, program, failure)
            if done % 100 == 0 or done == len(options.seeds):
                each = (time.monotonic() - start) / done
                counts = f"{done} of {len(options.seeds)} programs, {kinds.total()} failed"
                print(f"{counts}, {each:.2f} s each", flush=True)
    for kind, count in kinds.most_common():
        print(f"{kind}: {count}")
    return 1 if kinds else 0


if __name__ == "__main__":
    sys.exit(main())
