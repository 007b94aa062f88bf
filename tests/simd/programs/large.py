"""Random programs with one very long axis or loop, which show a sum's drift and quadratic work.

A program is checked at lengths that grow tenfold, so that one whose time explodes is reported
before it takes hours.
"""

import math
import random
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from on_engine import call_on_engine

import parajax

from .checking import Failure, failure_of, load

# Our error may be so many times XLA's, plus so many units in the last place of the largest result.
_TIMES_XLAS_ERROR, _UNITS = 4, 8
_DRAWS = 4  # of the data, since XLA's error on one may be small by luck
_TIMES_XLAS_GROWTH = 3
_OVERHEAD_SECONDS = 1e-3  # added to each time, so that noise in a short one is no growth
_MOST_SECONDS = 4  # that the next length may be expected to take; XLA is quadratic in some loops
_MOST_ELEMENTS = 3 * 10**7

# `x` from a generator `r` and a `shape`. Terms that are alike are the ones that make a sum drift.
_DATA = [
    "np.full(shape, r.uniform(0.05, 1))",
    "r.uniform(0.5, 1.5, shape)",
    "1 + 1e-3 * r.standard_normal(shape)",
    "0.3 + r.standard_normal(shape)",
    "np.linspace(0.1, r.uniform(0.2, 2), shape[-1]) * np.ones(shape)",
]
_NEAR_ONE = "np.exp(r.standard_normal(shape) / np.sqrt(shape[-1]))"

# None of these cancels, so none amplifies the error of a step before it.
_STEPS = [
    "x * x",
    "x * 0.1",
    "x + 0.25",
    "jnp.exp(-x * x / 8)",
    "jnp.roll(x, 3)",
    "x[::-1]",
    "jnp.concatenate([x[n // 3 :], x[: n // 3] / 2])",
    "jnp.pad(x[2:], 1)",
    "jnp.where(jnp.arange(n) % 3 == 0, x, 0)",
    "x[(7 * jnp.arange(n)) % n]",
    "x.at[1:-1].add(x[2:] / 4)",
    "x.reshape(4, -1).T.ravel()",
    "jnp.cumsum(x / n)",
]
_REAL_STEPS = ["jnp.tanh(x)", "jnp.sqrt(1 + x * x)", "jnp.sort(x)", "lax.cummax(x)"]
_TO_COMPLEX = ["x * jnp.exp(1j * x / 100)", "lax.complex(x, x[::-1] / 2)"]

_FOLDS = [
    "x.sum()",
    "x.mean()",
    "x.mean()",
    "x @ x[::-1]",
    "jnp.linalg.norm(x)",
    "jnp.trapezoid(x)",
    "x.reshape(-1, 4).mean(0)",
    "x.reshape(4, -1).mean(1)",
    "x.reshape(-1, 5, 4).mean((0, 2))",
    "x.reshape(-1, 4).T @ x.reshape(-1, 4) / n",
    "jnp.cumsum(x / n)",
    "lax.cumsum(x / n, reverse=True)",
    "jnp.cumsum(x.reshape(-1, 4) / n, 0)",
    "lax.reduce_window(x / n, 0.0, lax.add, [n // 2], [n // 4], 'VALID')",
    "jax.ops.segment_sum(x, jnp.arange(n) // 20, n // 20)",
    "jnp.convolve(x, x[:5], 'same')",
    "lax.reduce((x, x * x), (x.dtype.type(0),) * 2, lambda a, b: (a[0] + b[0], a[1] + b[1]), [0])",
]
_REAL_FOLDS = [
    "jax.nn.logsumexp(x)",
    "jax.nn.softmax(x)",
    "lax.cumlogsumexp(x)",
    "lax.cumlogsumexp(x, reverse=True)",
    "lax.reduce(x, x.dtype.type(0), jnp.hypot, [0])",
    "(x.max(), x[x.argmin()])",
    "jax.grad(lambda x: jnp.mean(x * x) ** 2)(x)",
    "jax.grad(lambda a: jnp.mean(jnp.exp(a * x)))(x[0] / 9)",
]
_FULL_PRECISION_FOLDS = [
    "jnp.fft.fft(x[: 1 << n.bit_length() - 1], norm='forward')",
    "abs(jnp.linalg.qr(jnp.stack([x, jnp.cos(jnp.arange(n) % 7 + 0 * x)], 1), 'r'))",
    "jnp.linalg.lstsq(jnp.stack([0 * x + 1, jnp.arange(n) % 4 - 1.5 + 0 * x], 1), x)[0]",
]
_PRODUCTS = ["x.prod()", "x.reshape(-1, 4).prod(0)", "jnp.cumprod(x)"]

# The steps of a loop over the lines of a table `t`. `pair` holds two earlier lines' numbers.
_UPDATES = [
    "t.at[i].set(jnp.sin(t[pair].sum(0) / 2))",
    "t.at[i].set(jnp.sin(t[pair].sum(0) / 2))",
    "t.at[i].add(t[pair[0]] * t[pair[1]] / 9)",
    "t.at[i, 1].add(t[i - 1, 1] / 2)",
    "t.at[pair].add(t[i] / 16)",
    "t.ravel().at[4 * i].add(t[pair[0], 1] / 2).reshape(t.shape)",
    "lax.dynamic_update_slice(t, jnp.cos(lax.dynamic_slice(t, (i - 2, 0), (1, 3))), (i, 1))",
    "lax.cond(i % 3 == 0, lambda: t.at[i].set(t[pair[0]] / 2), lambda: t)",
]
_TABLE = (
    "lax.scan(lambda t, s: ((lambda i, pair: {})(*s), None), x.reshape(-1, 4), "
    "(jnp.arange(2, n // 4), jnp.arange(2, n // 4)[:, None] * jnp.array([1, 2]) // 3))[0]"
)
_LOOPS = [
    "lax.scan(lambda s, v: (0.9 * s + v, s), x[0], x)",
    "lax.fori_loop(0, n, lambda i, s: s / 2 + x[i] * x[n - 1 - i], x[0])",
    "lax.while_loop(lambda s: s[0] < n - (x[0].real > 1), "
    "lambda s: (s[0] + 1, s[1] / 2 + x[s[0]]), (0, x[0]))[1]",
    "jax.grad(lambda x: lax.scan(lambda s, v: (jnp.sin(s + v) / 2, s), x[0], x)[1].sum().real)(x)",
    *(_TABLE.format(x) for x in _UPDATES),
    *(f"jax.grad(lambda x: {_TABLE.format(x)}.sum().real)(x)" for x in _UPDATES),
]

# For each role of the data: the arguments, `in_axes`, and `x` from those arguments `a` and `p`.
_ROLES = {
    "mapped": ("data((rows, n)), scales", "0", "a"),
    "shared": ("data((n,)), scales", "(None, 0)", "a * p"),
    "constant": ("scales, scales", "0", "p * constant"),
    "generated": ("scales, scales", "0", "jnp.full(n, a / 10)"),
}


class LargeProgram(NamedTuple):
    length: int  # of the long axis; a multiple of 20, which several shapes divide
    rows: int
    dtype: str
    role: str
    data: str
    steps: tuple[str, ...]  # each makes `x` anew, and the last gives the result


def random_program(seed):
    draw = random.Random(seed)
    dtype = draw.choices(["float32", "bfloat16", "float16"], [12, 2, 1])[0]
    length, role = round(10 ** draw.uniform(5, 7) / 20) * 20, draw.choice([*_ROLES, "mapped"])
    is_complex, way = dtype == "float32" and draw.random() < 0.3, draw.random()
    data, steps = draw.choice(_DATA), draw.sample(_STEPS + _REAL_STEPS, draw.choice([0, 0, 1, 2]))
    if is_complex:
        steps += [draw.choice(_TO_COMPLEX), *draw.sample(_STEPS, draw.randint(0, 1))]
    if way < 0.07:
        role, data, steps = "mapped", _NEAR_ONE, ["x * jnp.exp(1j * (x - 1))"] * is_complex
        end = draw.choice(_PRODUCTS)
    elif way < 0.3:
        length, end = min(length, 10**6), draw.choice(_LOOPS)
    else:
        real, full = _REAL_FOLDS * (not is_complex), _FULL_PRECISION_FOLDS * (dtype == "float32")
        end = draw.choice(_FOLDS + real + full)
    rows = draw.choice([x for x in (1, 2, 3, 5, 17) if x * length <= _MOST_ELEMENTS])
    return LargeProgram(length, rows, dtype, role, data, (*steps, end))


def definitions(program):
    """Defines `build`, which gives `row`, `args` and `in_axes` for a length, a seed and a dtype."""
    args, in_axes, x = _ROLES[program.role]
    *steps, end = program.steps
    lines = [
        f"r, rows = np.random.default_rng(seed), {program.rows}",
        f"rounded = lambda x: x.astype(jnp.{program.dtype}).astype(dtype)",
        f"data = lambda shape: rounded({program.data})",
        "scales = rounded(r.uniform(0.9, 1.1, rows))",
        *["constant = data((n,))"] * (program.role == "constant"),
        "def row(a, p):",
        *(f"    x = {step}" for step in (x, *steps)),
        f"    return jax.tree.leaves({end})",
        f"return row, ({args}), {in_axes}",
    ]
    imports = "import jax\nimport jax.numpy as jnp\nimport numpy as np\nfrom jax import lax\n"
    return f"{imports}\ndef build(n, seed, dtype):\n" + "".join(f"    {x}\n" for x in lines)


def script(program, engine):
    """A file that stands alone, and prints the errors and the times at the program's length."""
    return f"""import timeit
import parajax
{definitions(program)}
with jax.enable_x64():
    row, args, in_axes = build({program.length}, 0, float)
    exact = list(map(np.asarray, jax.vmap(row, in_axes)(*args)))
row, args, in_axes = build({program.length}, 0, jnp.{program.dtype})
for func in (parajax.vmap(row, in_axes, engine={engine!r}), jax.jit(jax.vmap(row, in_axes))):
    errors = [np.abs(np.asarray(y, x.dtype) - x).max() for x, y in zip(exact, func(*args))]
    print(errors, timeit.timeit(lambda: jax.block_until_ready(func(*args)), number=1), "s")
"""


class _Run:
    """One length and one draw of the data, on the engine and on XLA."""

    def __init__(self, program, engine, length, seed=0):
        self._build = load(definitions(program))["build"]
        self.length, self._seed = length, seed
        row, args, in_axes = self._build(length, seed, jnp.dtype(program.dtype))
        self._args = list(map(jax.device_put, args))
        on_engine = parajax.vmap(row, in_axes, engine=engine, max_devices=1)
        self._funcs = on_engine, jax.jit(jax.vmap(row, in_axes))
        self._results = call_on_engine(on_engine, args, engine), self._funcs[1](*self._args)
        jax.block_until_ready(self._results)
        self.seconds = np.full(2, math.inf)  # ours and XLA's
        self.time()

    def time(self):
        for side, func in enumerate(self._funcs):
            start = time.perf_counter()
            jax.block_until_ready(func(*self._args))
            taken = time.perf_counter() - start + _OVERHEAD_SECONDS
            self.seconds[side] = min(self.seconds[side], taken)

    def errors(self):
        """For each result, our largest error and XLA's, in units of the largest value."""
        with jax.enable_x64():
            row, args, in_axes = self._build(self.length, self._seed, float)
            exact = list(map(np.asarray, jax.jit(jax.vmap(row, in_axes))(*args)))
        results = zip(exact, *self._results, strict=True)
        return np.array([[_error(np.asarray(y), x) for y in both] for x, *both in results])


def _error(actual, exact):
    info, actual = jnp.finfo(actual.dtype), actual.astype(exact.dtype)
    if info.bits == 16:  # where a long sum may rightly overflow
        actual, exact = (np.clip(x, float(info.min), float(info.max)) for x in (actual, exact))
    unit = max(float(info.eps) * np.abs(exact).max(), float(info.tiny))
    return np.nan_to_num(np.abs(actual - exact).max() / unit, nan=math.inf)


def _inaccuracy(program, engine, run):
    errors = run.errors()
    for seed in range(1, _DRAWS + 1):
        if not (excess := errors[:, 0] > _TIMES_XLAS_ERROR * errors[:, 1] + _UNITS).any():
            return None
        if seed < _DRAWS:
            errors = np.maximum(errors, _Run(program, engine, run.length, seed).errors())
    ours, xlas = errors[excess.argmax()]
    return Failure("inaccurate", f"{ours:.3g} units off at {run.length:,}, and XLA {xlas:.3g}")


def _explosion(before, run):
    """XLA's time counts as growing at least with the length, though overheads may hide that."""
    for _ in range(3):
        ours, xlas = run.seconds / before.seconds
        if ours <= _TIMES_XLAS_GROWTH * max(xlas, run.length / before.length):
            return None
        run.time()
    lengths = f"from {before.length:,} to {run.length:,}"
    return Failure("superlinear", f"{ours:.3g} times as long {lengths}, and XLA {xlas:.3g}")


def check(program, engine):
    """A `Failure`, or `None`."""
    lengths = [program.length // 10**k // 20 * 20 for k in range(4, -1, -1)]
    before = None
    with np.errstate(all="ignore"):
        try:
            for length in (x for x in lengths if x >= 300):
                run = _Run(program, engine, length)
                if before and _explosion(before, run):  # a busy machine can fake one for a while
                    before, run = (_Run(program, engine, x.length) for x in (before, run))
                    if failure := _explosion(before, run):
                        return failure
                growth = np.maximum(run.seconds / (before or run).seconds, 10)
                if (growth * (before := run).seconds).max() > _MOST_SECONDS:
                    break
        except Exception as error:
            row, args, in_axes = load(definitions(program))["build"](20, 0, program.dtype)
            jax.eval_shape(jax.vmap(row, in_axes), *args)  # an invalid program is not a fault
            return failure_of(error)
        return _inaccuracy(program, engine, run)


def shrink(program, fails):
    """A program that `fails`, with as few steps and rows as will do."""
    for place in reversed(range(len(program.steps) - 1)):
        fewer = program._replace(steps=program.steps[:place] + program.steps[place + 1 :])
        program = fewer if fails(fewer) else program
    return one if fails(one := program._replace(rows=1)) else program
