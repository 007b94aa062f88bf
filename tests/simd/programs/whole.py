"""Random whole programs: large arrays, nested maps, and loops that mix rows in one hidden place.

All steps take two arrays of integers to two others, so the results must equal XLA's. What goes
through floats is small enough to stay exact. Axes often have equal sizes, which hides a mix-up.
"""

import contextlib
import math
import random
import textwrap
from typing import NamedTuple

import jax
from on_engine import eagerly, on_threads

from .checking import Failure, compare_threads, failure_of, load

_HEAD = """\
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import parajax


def small(x):
    return (x & 7).astype(float) - 3


def whole(x):
    return jnp.round(x).astype(int)


def along(x, axis):
    return jnp.arange(x.shape[axis]).reshape([-1 if i == axis else 1 for i in range(x.ndim)])


def at(axis, index):
    return (*[slice(None)] * axis, index)

"""
# In all of them `a` and `b` are two axes, `n` is the size of the first, and `k` a small number.
_APART = (
    "x = x * {k} + y",
    "x, y = y ^ (x >> 3), x - {k}",
    "y = jnp.where(x & 4 > 0, y, x + {k})",
    "x += whole(small(x) * small(y))",
    "y += ((x > y) ^ (x.astype('i1') * 3 > y.astype('i1'))).astype('i2') * {k}",
    "x += along(x, {a}) * {k}",
    "y = y % (abs(x) % 50 + 1) + y",
)
_ALONG = (
    "x = jnp.roll(x, {k}, {a}) + y",
    "x = lax.fori_loop(0, 18, lambda _, b: jnp.roll(b, {k}, {a}) + (b > 9), x.astype('u1')) + y",
    "y += lax.fori_loop(0, 18, lambda _, b: jnp.roll(b, -1, {a}) ^ jnp.flip(b), x & 8 > 0)",
    "y = jnp.flip(y, {a}) - x",
    "x = jnp.cumsum(x, {a})",
    "x = jnp.sort(x, {a}) + y",
    "x += y.sum({a}, keepdims=True)",
    "x -= (y * x).max({a}, keepdims=True) + (x ^ y).sum({a}, keepdims=True) + x.min({a}, "
    "keepdims=True)",
    "y += whole((small(x) * small(y)).sum({a}, keepdims=True))",
    "y += jnp.argmax(x & 63, {a}, keepdims=True)",
    "x = jnp.take_along_axis(x, y % {n}, {a}) + {k}",
    "x += jnp.take(y, np.arange({n}) * 7 % {n}, {a})",
    "x += y[at({a}, slice({k} % {n}, {k} % {n} + 1))]",
    "x += lax.dynamic_slice_in_dim(y, y.ravel()[0] % {n}, 1, {a})",
    "x = lax.dynamic_update_slice_in_dim(x, y[at({a}, slice(1))], x.ravel()[-1] % {n}, {a})",
    "x = x.at[at({a}, slice(1, None, 2))].set(y[at({a}, slice(0, -1, 2))])",
    "x = x.at[(slice(None, None, 2),) * x.ndim].add(y[(slice(None, None, 2),) * x.ndim])",
    "x = x.at[at({a}, np.arange({n}) // 2)].add(y)",
    "x = x.at[at({a}, slice(1, -1))].add(y[at({a}, slice(2, None))] - x[at({a}, slice(-2))])",
    "x = jnp.concatenate([x[at({a}, slice(1, None))], y[at({a}, slice(1))]], {a})",
    "y += lax.reduce_window(x, 0, lax.add, [3 - 2 * (i != {a}) for i in range(x.ndim)], [1] "
    "* x.ndim, 'SAME')",
    "x += jnp.expand_dims(whole(jnp.tensordot(small(y), small(jnp.arange({n})), ({a}, 0))), {a})",
    "x += jnp.stack([x[0] + k for k in range(3)], -1).reshape(-1, 3)[y % x[0].size].sum(-1)",
)
_SHORT = (  # for an axis that is not long
    "x += jnp.moveaxis(whole(jnp.tensordot(small(y), small(np.arange({n} ** 2) // "
    "3).reshape({n}, -1), ({a}, 0))), -1, {a})",
    "x += whole(jnp.fft.ifft(jnp.fft.fft(small(y), axis={a}) * 2, axis={a}).real)",
)
_ALL = (
    "x += y.sum() - y.max()",
    "x += whole(jnp.vdot(small(x), small(y)) + jnp.vdot(small(y), small(y)))",
    "y = x * 3 + (x >> 2) // 5\nx = x + y.sum()",
    "x = jnp.where((y & 1023 == {k}).any(), x + 1, x)",
    "x = x + jnp.roll(y.ravel(), {k}).reshape(x.shape)",
    "x = x - y.T.reshape(x.shape)",
    "x = x.at[(0,) * x.ndim].add(y[(-1,) * x.ndim])",
)
_TWO_AXES = (
    "x += jnp.swapaxes(y, {a}, {b}).reshape(x.shape)",
    "x += (y.reshape(-1, *y.shape[2:]) * 3).cumsum(-1).reshape(x.shape)",
    "x += whole((small(x) * small(y)).sum(({a}, {b}), keepdims=True))",
    "x += whole(jnp.tensordot(small(x), small(y), ([{a}], [{a}])).sum()) if x.size < 2000 else 1",
    "x += whole(jax.scipy.signal.convolve(small(y), jnp.ones((2,) * x.ndim), 'same')) if "
    "min(x.shape) > 1 else 1",
)
# Each calls `body`, which is a function of the two arrays, or of one row of each.
_AROUND = (
    "x, y = lax.fori_loop(0, {trips}, lambda i, s: body(s[0] + i, s[1]), (x, y))",
    "(x, y), seen = lax.scan(lambda s, t: (body(s[0] - t, s[1]), s[0]), (x, y), "
    "jnp.arange({trips}))\n"
    "y += seen.sum(0)",
    "x, y = lax.cond((x & 15 == {k}).any(), body, lambda x, y: (y, x), x, y)",
    "x, y = lax.cond(y.ravel()[0] & 1 == 0, body, lambda x, y: (x + 1, y), x, y)",
    "x, y, _ = lax.while_loop(lambda s: s[2] > 0, lambda s: (*body(*s[:2]), s[2] - 1), (x, "
    "y, x.ravel()[0] & 3))",
    # The gradient of a shared number is a sum over all rows.
    "slope = jax.grad(lambda w: lax.scan(lambda z, t: (w * small(x + t) - z, z), small(y), "
    "jnp.arange({trips}))[1].sum())(1.0)\n"
    "x, y = body(x + whole(slope) * (x.size < 2000), y)",
)
_MAPS = (
    "x, y = jax.vmap(body, {a}, {a})(x, y)",
    "x, y = jax.vmap(body, {a}, {a})(x, y)",
    "x, y = jax.vmap(body, ({a}, None), {a})(x, y[at({a}, 0)])",
    "x, y = parajax.vmap(body, {a}, {a})(x, y)",
    "x += jnp.expand_dims(parajax.vmap(body, {a}, 'sum')(x, y)[1], {a})",
    "x, y = (jnp.moveaxis(z, 0, {a}) for z in lax.map(lambda s: body(*s), (jnp.moveaxis(x, "
    "{a}, 0), jnp.moveaxis(y, {a}, 0))))",
    # Each row passes something on to the next.
    "x = jnp.moveaxis(lax.scan(lambda c, s: body(c * {carried} + s, s), y[at({a}, 0)], "
    "jnp.moveaxis(x, {a}, 0))[1], 0, {a})",
)
# A loop that goes on while any row along `a` has steps left. Most forms only look like a map.
_MASKED = """\
def goes_on(s):
    return {flags}
def advance(s):
    new, on = body(*s[:2]), goes_on(s)
    return {x}, {y}, {left}, s[3] + 1
others = tuple(i for i in range(x.ndim) if i != {a})
left = x.sum(others, keepdims=True) & 3
x, y, left, count = lax.while_loop(lambda s: {test}, advance, (x, y, left, 0))
x += {after}"""
_MASKED_PARTS = {
    "flags": ("s[2] > 0", "(s[2] > 0) & ((s[3] != 1) | (s[2] != 1))", "(s[2] > 0) | (s[3] == 2)"),
    "x": (
        "jnp.where(on, new[0], s[0])",
        "new[0]",
        "jnp.where(on, new[0] + on.sum(), s[0])",
        "jnp.where(jnp.flip(on), new[0], s[0])",
        "jnp.where(on, new[0], s[0] + 1)",
    ),
    "y": (
        "jnp.where(~on, s[1], new[1] + s[3])",
        "jnp.where(on, new[1], s[0])",
        "jnp.where(on.any(), new[1], s[1])",
        "jnp.where(s[2] > 1, s[1], new[1])",
    ),
    "left": ("jnp.where(on, s[2] - 1, s[2])", "s[2] - 1"),
    "test": (
        "goes_on(s).any()",
        "~(~goes_on(s)).all()",
        "goes_on(s).any() & (s[3] < 2)",
        "goes_on(s).all()",
        "goes_on(s).any() | (s[3] < 2)",
    ),
    "after": ("1", "count", "left"),
}
_SIZES = 2, 3, 4, 5, 8, 9, 16, 17, 24, 33, 64
_LONG_SIZES = 300, 512, 1000, 4099, 20_000


class Step(NamedTuple):
    text: str
    body: tuple["Step", ...] | None = None


class WholeProgram(NamedTuple):
    shape: tuple[int, ...]
    steps: tuple[Step, ...]
    is_eager: bool  # or else the arrays are large, and the compiler chooses as it does for users


def random_program(seed):
    draw = random.Random(seed)
    is_eager, shape = draw.random() < 0.75, [draw.choice(_SIZES)]
    for _ in range(draw.choice((0, 1, 1, 1, 2))):
        shape.append(draw.choice((shape[-1], draw.choice(_SIZES))))
    if not is_eager:
        axis = draw.randrange(len(shape))
        shape[axis] = draw.choice(
            [n for n in _LONG_SIZES if n * math.prod(shape) / shape[axis] < 1.5e6]
        )
    return WholeProgram(tuple(shape), _steps(draw, tuple(shape), 0, None), is_eager)


def _steps(draw, shape, depth, spared):
    """Most of them leave the axis `spared` alone, so that there is a map to find."""
    count = draw.randint(2, 4) if depth == 0 else draw.randint(1, 3)
    spared = draw.randrange(len(shape)) if spared is None and shape else spared
    return tuple(_step(draw, shape, depth, spared) for _ in range(count))


def _step(draw, shape, depth, spared):
    others = [axis for axis in range(len(shape)) if axis != spared]
    mixes, chance = draw.random() < 0.15, draw.random()
    a = draw.choice(others if others and not mixes else range(len(shape) or 1))
    names = {"a": a, "n": shape[a] if shape else 1, "k": draw.randint(1, 7)}
    names |= {"trips": draw.choice((2, 3, 18)) if depth == 0 else 2, "carried": draw.choice((0, 1))}
    if depth < 3 and chance < 0.5 - 0.12 * depth:
        kind = draw.choice(("around", "map", "map", "masked") if shape else ("around",))
        if kind == "around":
            return Step(
                draw.choice(_AROUND).format(**names), _steps(draw, shape, depth + 1, spared)
            )
        names["a"] = a = draw.choice((spared, spared, a))
        if kind == "map":
            row = shape[:a] + shape[a + 1 :]
            return Step(draw.choice(_MAPS).format(**names), _steps(draw, row, depth + 1, None))
        odd = draw.choice([None, None, *_MASKED_PARTS])
        parts = {name: draw.choice(x) if name == odd else x[0] for name, x in _MASKED_PARTS.items()}
        return Step(_MASKED.format(**names, **parts), _steps(draw, shape, depth + 1, a))
    choices = [x for x in _APART if shape or "{a}" not in x]
    if shape and (others or mixes) and draw.random() < 0.7:
        choices = [*_ALONG, *(_SHORT if shape[a] <= 64 else ())]
    if shape and mixes and draw.random() < 0.5:
        choices = [*_ALL, *(_TWO_AXES if len(shape) > 1 else ())]
        names["b"] = (a + 1) % len(shape)
    return Step(draw.choice(choices).format(**names))


def _function(name, steps):
    parts = (
        step.text if step.body is None else f"{_function('body', step.body)}\n{step.text}"
        for step in steps
    )
    return f"def {name}(x, y):\n" + textwrap.indent("\n".join([*parts, "return x, y"]), "    ")


def _definitions(program):
    return f"""{_HEAD}
{_function("steps", program.steps)}


def func(x, y):
    x, y = steps(x, y)
    return x, y, jnp.sin(x % 1000 / 7).sum()


args = list(np.random.default_rng(0).integers(-999, 999, (2, *{program.shape}), "i4"))
"""


def script(program, engine):
    note = "# The fault shows within `eagerly` of tests/simd/on_engine.py.\n" * program.is_eager
    return f"""{note}{_definitions(program)}
for ours, theirs in zip(parajax.jit(func, engine="{engine}")(*args), jax.jit(func)(*args)):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * args[0].size)
"""


def check(program, engine):
    """A `Failure`, or `None`."""
    text = _definitions(program)
    plain = load(text.replace("parajax.vmap(body, ", "reference(body, "), reference=_reference)
    *expected, total = jax.jit(plain["func"])(*plain["args"])
    try:
        with eagerly() if program.is_eager else contextlib.nullcontext():
            results = on_threads(load(text)["func"], plain["args"], engine)
    except Exception as error:
        return failure_of(error)
    for name, ours, theirs in zip("xy", results[0], expected, strict=False):
        if wrong := int((ours != theirs).sum()):
            return Failure("wrong", f"{wrong} of the {ours.size} elements of {name} differ")
    if not abs(results[0][-1] - total) <= 1e-5 * math.prod(program.shape):
        return Failure("wrong", f"the sum is {results[0][-1]} for {total}")
    return compare_threads(results)


def _reference(body, axis, out_axes):
    if out_axes != "sum":
        return jax.vmap(body, axis, out_axes)
    return lambda *args: [x.sum(0) for x in jax.vmap(body, axis)(*args)]


def _without_one(steps):
    for i, step in enumerate(steps):
        yield steps[:i] + steps[i + 1 :]
        for body in _without_one(step.body or ()):
            yield (*steps[:i], step._replace(body=body), *steps[i + 1 :])


def shrink(program, fails):
    while True:
        smaller = (program._replace(steps=x) for x in _without_one(program.steps))
        if (found := next(filter(fails, smaller), None)) is None:
            return program
        program = found
