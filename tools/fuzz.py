"""Check an engine on random programs, and write each failure as a small script.

The exit status is 1 if any program fails.
"""

import argparse
import collections
import contextlib
import gc
import math
import os
import re
import sys
import time
from pathlib import Path

import jax
from worker import CrashError, Worker

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "simd"))
from on_engine import sharing_code
from processors import PROCESSORS
from programs import Failure, check, large, random_program, script, shrink, whole

# JAX keeps what it has traced. That makes later programs cheaper, but takes memory.
PROGRAMS_PER_CACHE, WHOLE_PROGRAMS_PER_CACHE, LARGE_PROGRAMS_PER_CACHE = 500, 100, 5


def _check_in_worker(clears_caches, shares_code, checker, *job):
    if clears_caches:
        jax.clear_caches()
        gc.collect()
        gc.set_threshold(100_000)  # at the default, collecting takes a tenth of the time
    with sharing_code() if shares_code else contextlib.nullcontext():
        return checker(*job)


class Checker:
    """Draws ordinary programs, checks them in a worker, and shrinks those that fail."""

    draw, script = staticmethod(random_program), staticmethod(script)

    def __init__(self, worker, engine, processors, shares_code=False):
        self._worker, self._engine, self._processors = worker, engine, processors
        self._shares_code = shares_code

    def __call__(self, program, confirm=True):
        return self._run(
            PROGRAMS_PER_CACHE, check, program, self._engine, confirm, self._processors
        )

    def _run(self, period, *job):
        try:
            clears_caches = self._worker.jobs % period == 0
            return self._worker.call(_check_in_worker, clears_caches, self._shares_code, *job)
        except CrashError as error:
            return Failure("crashed", str(error))

    def shrunk(self, program, failure):
        """A smaller program with the same kind of failure, and that failure."""

        def is_alike(other):
            return other is not None and other.kind == failure.kind

        for small in self._smaller(program, is_alike):
            if is_alike(found := self(small)):
                return small, found
        note = "; it did not fail again, so an earlier program may have damaged memory"
        return program, failure._replace(detail=failure.detail + note)

    def _smaller(self, program, is_alike):
        # The quick reference can be the one that is wrong, and lead the search astray.
        for confirm in (False, True):
            yield shrink(program, lambda x, confirm=confirm: is_alike(self(x, confirm)))


class LargeChecker(Checker):
    """The same for programs with one very long axis or loop."""

    draw, script = staticmethod(large.random_program), staticmethod(large.script)

    def __call__(self, program):
        return self._run(LARGE_PROGRAMS_PER_CACHE, large.check, program, self._engine)

    def _smaller(self, program, is_alike):
        yield large.shrink(program, lambda x: is_alike(self(x)))


class JitChecker(Checker):
    """The same for `parajax.jit`. Even seeds draw whole programs, odd ones a row's `jax.vmap`."""

    @staticmethod
    def draw(seed):
        return (random_program if seed % 2 else whole.random_program)(seed)

    @staticmethod
    def script(program, engine):
        if isinstance(program, whole.WholeProgram):
            return whole.script(program, engine)
        return f"# The fault shows under `parajax.jit(jax.vmap(row))`.\n{script(program, engine)}"

    def __call__(self, program, confirm=True):
        if isinstance(program, whole.WholeProgram):
            return self._run(WHOLE_PROGRAMS_PER_CACHE, whole.check, program, self._engine)
        return self._run(WHOLE_PROGRAMS_PER_CACHE, check, program, self._engine, confirm, (), True)

    def _smaller(self, program, is_alike):
        if isinstance(program, whole.WholeProgram):
            return [whole.shrink(program, lambda x: is_alike(self(x)))]
        return super()._smaller(program, is_alike)


def _seeds(text):
    limits = re.fullmatch(r"(\d+):(\d+)", text)
    if not limits or int(limits[1]) >= int(limits[2]):
        raise argparse.ArgumentTypeError(f"expected A:B with A below B, and not {text!r}")
    return range(int(limits[1]), int(limits[2]))


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="simd")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument(
        "--large",
        action="store_true",
        help="draw programs with one axis or loop of 1e5 to 1e7, and check accuracy and growth",
    )
    kind.add_argument(
        "--jit",
        action="store_true",
        help="draw programs for parajax.jit, and compare the bits on 1, 2, 3 and 16 threads",
    )
    kind.add_argument(
        "--processor", nargs="+", choices=PROCESSORS, default=(), help="make code for each of these"
    )
    parser.add_argument(
        "--share", action="store_true", help="make a function of all code that can be one"
    )
    parser.add_argument("--seeds", type=_seeds, default="0:1000", metavar="A:B", help="without B")
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop after so long")
    parser.add_argument("--out", type=Path, default="build/fuzz", help="the scripts' folder")
    parser.add_argument("--shrink", type=int, default=20, help="the most failures to shrink")
    parser.add_argument("--timeout", type=int, default=120, help="seconds for one program")
    return parser.parse_args()


def _save(options, seed, text, failure):
    options.out.mkdir(parents=True, exist_ok=True)
    path = (
        options.out / f"{options.engine}_{'large_' * options.large}{'jit_' * options.jit}{seed}.py"
    )
    path.write_text(f"# Seed {seed}, {failure.kind}: {failure.detail}\n{text}")
    print(f"seed {seed}, {failure.kind}: {failure.detail} ({path})", flush=True)


def main():
    options, kinds, start = parse_options(), collections.Counter(), time.monotonic()
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    with Worker(options.timeout) as worker:
        kind = LargeChecker if options.large else JitChecker if options.jit else Checker
        checker = kind(worker, options.engine, options.processor, options.share)
        for done, seed in enumerate(options.seeds, 1):
            program = checker.draw(seed)
            if failure := checker(program):
                if kinds.total() < options.shrink:
                    program, failure = checker.shrunk(program, failure)
                kinds[failure.kind] += 1
                _save(options, seed, checker.script(program, options.engine), failure)
            taken = time.monotonic() - start
            is_last = done == len(options.seeds) or taken > 60 * options.minutes
            if done % 100 == 0 or is_last:
                counts = f"{done} of {len(options.seeds)} programs, {kinds.total()} failed"
                print(f"{counts}, {taken / done:.2f} s each", flush=True)
            if is_last:
                break
    for kind, count in kinds.most_common():
        print(f"{kind}: {count}")
    return 1 if kinds else 0


if __name__ == "__main__":
    sys.exit(main())
