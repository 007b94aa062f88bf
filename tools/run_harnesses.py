"""Run JAX's own primitive harnesses on an engine, against `jit(vmap)`.

Each harness runs three ways: with its operands mapped, shared, and closed over as constants.
The exit status is 1 if any run is wrong or crashes.
"""

import argparse
import collections
import functools
import itertools
import os
import random
import re
import sys
import time
from pathlib import Path

import harness_verdicts as verdicts
import jax
import jax.numpy as jnp
import numpy as np
from worker import CrashError, Worker

import parajax

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "simd"))
from on_engine import RefusedError, call_on_engine
from processors import PROCESSORS, imitate

WAYS = ("mapped", "shared", "constant")
OUTCOMES = ("equal", "loose", "refused", "no reference", "wrong", "crashed")
ROWS = 5
DISTURBANCES = 8
# Their operands have a structure, such as a dominant diagonal, which rolling would destroy.
STRUCTURED = ("tridiagonal_solve", "custom_linear_solve")


@functools.cache
def all_harnesses():
    sys.argv[1:] = []  # the module reads the command line as it is imported
    from jax._src.internal_test_util import test_harnesses

    return {x.fullname: x for x in test_harnesses.all_harnesses if x.filter("cpu")}


def names_by_group(pattern):
    groups = collections.defaultdict(list)
    for name, harness in sorted(all_harnesses().items()):
        if re.search(pattern, name):
            groups[harness.group_name].append(name)
    return list(groups.values())


def spread_sample(groups, count, seed):
    """Takes from each group in turn, since more than half of all harnesses are scatters."""
    draw = random.Random(seed)
    shuffled = [draw.sample(group, len(group)) for group in draw.sample(groups, len(groups))]
    turns = itertools.chain.from_iterable(itertools.zip_longest(*shuffled))
    return sorted([name for name in turns if name is not None][:count])


def _is_key(x):
    return jnp.issubdtype(getattr(x, "dtype", int), jax.dtypes.prng_key)


def _as_numbers(x):
    return jax.random.key_data(x) if _is_key(x) else x


class Case:
    """A harness with rows of operands. The first row is the one that is shared or constant."""

    def __init__(self, harness):
        self.harness, self._rng = harness, np.random.default_rng(0)
        drawn = [harness.dyn_args_maker(np.random.RandomState(row)) for row in range(ROWS)]
        self._first, self._tree = jax.tree.flatten(drawn[0])
        columns = zip(*map(jax.tree.leaves, drawn), strict=True)
        self.operands = [self._stack(column) for column in columns]
        self._flags = np.ones(ROWS, bool)
        self._on_xla = jax.jit(jax.vmap(self._row))
        if harness.group_name == "rng_bit_generator":  # `vmap` draws all rows from the first key
            self._on_xla = jax.jit(lambda *args: jax.lax.map(lambda x: self._row(*x), args))

    def _stack(self, column):
        rows = np.stack([np.asarray(_as_numbers(x)) for x in column])
        rows = rows.astype(jax.dtypes.canonicalize_dtype(rows.dtype))
        is_fixed = column[0] is column[1]
        if rows.dtype == bool and not is_fixed:
            # JAX draws flags by converting random floats, so that all of them are true.
            return self._rng.random(rows.shape) < 0.5
        # Fixed integers may be indices, which are promised to be sorted, unique or in bounds.
        if is_fixed and verdicts.is_inexact(rows) and self.harness.group_name not in STRUCTURED:
            return np.stack([np.roll(row, shift) for shift, row in enumerate(rows)])
        return rows

    def _row(self, flag, *operands):
        """Each result depends on the mapped `flag`, so it has to be computed with the rows."""
        leaves = [
            jax.random.wrap_key_data(x, impl=jax.random.key_impl(model)) if _is_key(model) else x
            for x, model in zip(operands, self._first, strict=True)
        ]
        results = self.harness.dyn_fun(*jax.tree.unflatten(self._tree, leaves))
        numbers = [jnp.asarray(_as_numbers(x)) for x in jax.tree.leaves(results)]
        return [jax.lax.select(flag, x, jax.lax.full_like(x, 0)) for x in numbers]

    def on_engine(self, way, engine):
        first = [x[0, ...] for x in self.operands]
        vmap = functools.partial(parajax.vmap, engine=engine, max_devices=1)
        if way == "constant":
            func = vmap(lambda flag: self._row(flag, *first))
            return call_on_engine(func, [self._flags], engine)
        axis, operands = (0, self.operands) if way == "mapped" else (None, first)
        axes = (0, *[axis] * len(operands))
        func = vmap(lambda *args: self._row(*args), axes)
        return call_on_engine(func, [self._flags, *operands], engine)

    def _reference(self, operands):
        return [np.asarray(x) for x in self._on_xla(self._flags, *operands)]

    @functools.cached_property
    def expected(self):
        return self._reference(self.operands)

    @functools.cached_property
    def nearby(self):
        return [
            self._reference([verdicts.disturbed(x, self._rng) for x in self.operands])
            for _ in range(DISTURBANCES)
        ]

    def judge(self, actual, way):
        types = [[(x.shape, x.dtype) for x in results] for results in (actual, self.expected)]
        if types[0] != types[1]:
            return "wrong", f"types {types[0]} for {types[1]}"
        outcome, group = ("equal", ""), self.harness.group_name
        for row in range(ROWS):
            source = row if way == "mapped" else 0
            ours, theirs = _take(actual, row), _take(self.expected, source)
            if verdicts.are_equal(ours, theirs):
                continue
            if verdicts.rounding_explains(ours, theirs, [_take(x, source) for x in self.nearby]):
                outcome = "loose", "rounding"
            elif verdicts.factors_agree(group, ours, theirs):
                outcome = "loose", "other factors of the same matrix"
            elif verdicts.ties_explain(self.harness, _take(self.operands, source), ours, theirs):
                outcome = "loose", "another order of ties"
            elif verdicts.is_more_exact(group, _take(self.operands, source), ours, theirs):
                outcome = "loose", "nearer to the exact value than XLA"
            else:
                return "wrong", f"row {row}, {_worst_element(ours, theirs)}"
        return outcome


def _take(results, row):
    return [x[row, ...] for x in results]


def _worst_element(actual, expected):
    for i, (a, b) in enumerate(zip(actual, expected, strict=True)):
        if not verdicts.are_equal([a], [b]):
            pairs = zip(a.ravel(), b.ravel(), strict=True)
            unequal = [(x, y) for x, y in pairs if not verdicts.are_equal([x], [y])]
            x, y = max(unequal, key=lambda pair: abs(complex(pair[0]) - complex(pair[1])))
            return f"result {i}: {x} for {y}, and {len(unequal)} of {a.size} elements differ"
    raise AssertionError("the results are equal")


def _summary(error):
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}"


@functools.lru_cache(1)
def _case(name):
    if next(_cases_made) % 200 == 199:
        jax.clear_caches()
    return Case(all_harnesses()[name])


_cases_made = itertools.count()


def run(name, way, engine, processor):
    """An outcome and its reason. XLA compiles once for a harness, and not for a refusal."""
    imitate(processor)
    case, actual, failure = _case(name), None, None
    try:
        actual = case.on_engine(way, engine)
    except RefusedError as error:
        return "refused", re.split(r" at \S+:\d|\. (?:Or|Pass) |\n", str(error))[0]
    except Exception as error:
        failure = _summary(error)
    try:
        _ = case.expected
    except Exception as error:
        return "no reference", _summary(error)
    return ("crashed", failure) if failure else case.judge(actual, way)


def report(processor, outcomes):
    """`outcomes` has an outcome and a reason for each name and way."""
    counts = collections.Counter((way, kind) for (_, way), (kind, _) in outcomes.items())
    print(f"\n{processor:14}" + "".join(f"{way:>10}" for way in WAYS))
    for kind in OUTCOMES:
        print(f"{kind:14}" + "".join(f"{counts[way, kind]:10}" for way in WAYS))
    print()
    for (kind, reason), count in sorted(collections.Counter(outcomes.values()).items()):
        if kind in ("loose", "refused", "no reference"):
            print(f"{kind}, {count} runs: {reason}")
    failures = {key: x for key, x in outcomes.items() if x[0] in ("wrong", "crashed")}
    for (name, way), (kind, reason) in failures.items():
        print(f"{kind}: {name} ({way}): {reason}")
    return 1 if failures else 0


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="simd")
    parser.add_argument(
        "--processor",
        nargs="+",
        choices=PROCESSORS,
        default=[None],
        help="make code for each of these",
    )
    parser.add_argument("--filter", default="", help="a regular expression for the names")
    parser.add_argument("--sample", type=int, help="this many harnesses, spread over the groups")
    parser.add_argument("--seed", type=int, default=0, help="of the sample")
    parser.add_argument("--shard", default="1/1", metavar="I/N", help="the I-th of N parts")
    parser.add_argument("--x64", action="store_true", help="with the harnesses of 64-bit types")
    parser.add_argument("--timeout", type=int, default=120, help="seconds for one run")
    options = parser.parse_args()
    shard = re.fullmatch(r"(\d+)/(\d+)", options.shard)
    if not shard or not 1 <= int(shard[1]) <= int(shard[2]):
        parser.error(f"--shard must be I/N with I from 1 to N, and not {options.shard!r}")
    options.shard = slice(int(shard[1]) - 1, None, int(shard[2]))
    return options


def main():
    options, start = parse_options(), time.monotonic()
    outcomes = {processor: {} for processor in options.processor}
    os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_X64=str(int(options.x64)))
    with Worker(options.timeout) as worker:
        groups = worker.call(names_by_group, options.filter)
        names = spread_sample(groups, options.sample, options.seed)[options.shard]
        if not names:
            sys.exit("No harness was chosen.")
        for done, name in enumerate(names, 1):
            for way, processor in itertools.product(WAYS, outcomes):
                try:
                    kind, reason = worker.call(run, name, way, options.engine, processor)
                except CrashError as error:
                    kind, reason = "crashed", f"the process ended: {error}"
                outcomes[processor][name, way] = kind, reason
                if kind in ("wrong", "crashed"):
                    print(f"{kind}: {name} ({way}, {processor or 'native'})", file=sys.stderr)
            if done % 100 == 0 or done == len(names):
                seconds = time.monotonic() - start
                print(f"{done} of {len(names)} harnesses, {seconds:.0f} s", file=sys.stderr)
    return max(report(processor or "native", found) for processor, found in outcomes.items())


if __name__ == "__main__":
    sys.exit(main())
