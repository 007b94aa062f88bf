"""Random functions of one row, with nested uneven loops, branches, indexing and mixed dtypes.

Floats only ever hold small whole numbers, so that rounding cannot excuse any difference.
"""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

SHAPES = [(), (), (3,), (4,), (2, 3), (3, 3), (20,), (6, 7), (70,), (9, 15)]
DTYPES = ["float32", "float32", "int32", "int32", "uint32", "int8", "uint16", "bool"]


def cast(x, dtype):
    """These helpers are most of a program, so they use `lax`, which is quick to trace."""
    whole = lax.convert_element_type(x, "int32")
    if dtype == "float32":
        whole = lax.rem(whole, np.int32(9))
    elif dtype == "bool":
        whole = lax.bitwise_and(whole, np.int32(1))
    return lax.convert_element_type(whole, dtype)


def fit(x, shape, dtype):
    size, line = math.prod(shape), lax.reshape(x, [x.size])
    if size > x.size:
        copies = -(-size // x.size)
        line = lax.reshape(lax.broadcast(line, [copies]), [copies * x.size])
    return cast(lax.reshape(lax.slice(line, [0], [size]), shape), np.dtype(dtype).name)


def like(x, model):
    return (
        x if (x.shape, x.dtype) == (model.shape, model.dtype) else fit(x, model.shape, model.dtype)
    )


class Writer:
    """Draws a program while it is traced. The same seed gives the same program."""

    def __init__(self, seed, values, depth):
        self.draw, self.values, self.depth = random.Random(seed), list(values), depth

    def pick(self):
        return self.draw.choice(self.values[-4:] if self.draw.random() < 0.6 else self.values)

    def number(self):
        x = self.pick()
        return x.astype("int32") if x.dtype == bool else x

    def array(self):
        x = self.number()
        return (
            x
            if x.ndim
            else fit(x + jnp.arange(5).astype(x.dtype), self.draw.choice(SHAPES[2:]), x.dtype)
        )

    def index(self, limit):
        x = self.pick()
        place = self.draw.randrange(x.size)
        element = cast(lax.index_in_dim(lax.reshape(x, [x.size]), place, keepdims=False), "uint32")
        return cast(lax.rem(element, np.uint32(limit)), "int32")

    def run(self, steps):
        kinds = [self.arithmetic] * 3 + [self.move, self.reduce, self.read, self.write, self.write]
        kinds += [self.product, self.rare] + [self.loop, self.scan, self.branch] * (self.depth > 0)
        for _ in range(steps):
            for x in jax.tree.leaves(self.draw.choice(kinds)()):
                self.values.append(cast(x, "float32") if x.dtype == "float32" else x)

    def arithmetic(self):
        x = self.number()
        y = self.pick()
        y = like(y, x) if y.ndim else cast(y, x.dtype.name)
        choices = [
            jnp.add,
            jnp.subtract,
            jnp.multiply,
            jnp.maximum,
            jnp.less,
            lambda a, b: jnp.where(a > b, a, -b),
        ]
        if x.dtype != "float32":
            choices += [
                jnp.floor_divide,
                jnp.remainder,
                jnp.bitwise_xor,
                jnp.right_shift,
                jnp.left_shift,
            ]
        result = self.draw.choice(choices)(x, y)
        return cast(result, self.draw.choice(DTYPES)) if self.draw.random() < 0.3 else result

    def move(self):
        x, shift = self.array(), self.draw.randint(-3, 3)
        return self.draw.choice(
            [
                lambda: x.T,
                lambda: x[::-1],
                lambda: x[len(x) // 2 :],
                lambda: jnp.roll(x, shift, -1) + x,
                lambda: jnp.pad(x, 1)[..., ::2],
                lambda: jnp.concatenate([x, like(self.pick(), x)[:2]]),
                lambda: fit(x, self.draw.choice(SHAPES), x.dtype),
            ]
        )()

    def reduce(self):
        x = self.array()
        func = self.draw.choice([jnp.sum, jnp.max, jnp.argmin, jnp.cumsum, jnp.any])
        return func(x, self.draw.randrange(x.ndim))

    def read(self):
        x = self.array()
        i = self.index(len(x) + 4) - 2
        several = fit(self.pick(), (5,), "int32") % (len(x) + 2)
        return self.draw.choice(
            [
                lambda: x[i],
                lambda: x[several],
                lambda: lax.dynamic_slice_in_dim(x, i, len(x) // 2 + 1),
            ]
        )()

    def write(self, x=None):
        x = self.array() if x is None else x
        i, part = self.index(len(x) + 4) - 2, like(self.pick(), x[0])
        return self.draw.choice(
            [
                lambda: x.at[i].set(part),
                lambda: x.at[jnp.stack([i, i // 2])].max(part),
                lambda: lax.dynamic_update_slice_in_dim(x, x[::-1][:2], i, 0),
                lambda: jnp.where(self.index(2) == 0, x.at[i].set(part), x),
            ]
        )()

    def product(self):
        x = cast(self.array(), "float32")
        return x @ fit(self.pick(), (x.shape[-1], self.draw.choice([1, 2, 9])), "float32")

    def rare(self):
        x = self.array()
        line, key = cast(x.ravel(), "float32"), jax.random.key(self.index(1000))
        triangle = jnp.tril(fit(x, (3, 3), "float32"), -1)
        return self.draw.choice(
            [
                lambda: (jnp.sort(x), jnp.argsort(x)),
                lambda: lax.top_k(line, min(2, len(line))),
                lambda: jnp.searchsorted(jnp.sort(line), line[:3]),
                lambda: jax.random.bits(key, x.shape),
                lambda: jnp.convolve(line, line[:3], "same"),
                lambda: ((line + 1j * line[::-1]) * (2 - line * 1j)).imag,
                lambda: lax.linalg.triangular_solve(
                    triangle, triangle + 1, left_side=True, lower=True, unit_diagonal=True
                ),
                lambda: jnp.round(
                    jnp.linalg.cholesky((triangle + jnp.eye(3)) @ (triangle + jnp.eye(3)).T)
                ),
            ]
        )()

    def body(self, state):
        """A function from values like `state`, and any others, to values like `state`."""
        seed, steps = self.draw.random(), self.draw.randint(1, 4)

        def step(state, *more):
            inner = Writer(seed, [*self.values, *more, *state], self.depth - 1)
            inner.run(steps)

            def next_(old):
                way = inner.draw.random()
                if way < 0.4 and old.ndim:
                    return inner.write(old)
                return old if way < 0.5 else like(inner.pick(), old)

            return [next_(old) for old in state]

        return step

    def state(self):
        return [self.pick() for _ in range(self.draw.randint(1, 3))]

    def loop(self):
        state, start, stop = (
            self.state(),
            self.draw.choice([0, self.index(2)]),
            self.draw.choice([3, self.index(7)]),
        )
        step, watches = self.body(state), self.draw.random() < 0.4

        def goes_on(carry):
            return (carry[0] < stop) & (
                carry[1][0].ravel()[0].astype("int32") != 1 if watches else True
            )

        return lax.while_loop(
            goes_on, lambda c: (c[0] + 1, step(c[1], c[0])), (jnp.int32(start), state)
        )

    def scan(self):
        state = self.state()
        step, xs = self.body(state), self.array()[: self.draw.choice([3, 20])]

        def advance(carry, x):
            return step(carry, x), carry[0].ravel()[:2]

        return lax.scan(advance, state, xs, reverse=self.draw.random() < 0.3)

    def branch(self):
        state, count = self.state(), self.draw.randint(2, 3)
        return lax.switch(self.index(count + 1), [self.body(state) for _ in range(count)], state)


def random_program(seed):
    """A function, its arguments and their axes."""
    draw, data = random.Random(seed), np.random.default_rng(seed)
    rows, in_axes = draw.choice([1, 5, 67, 300]), (0, 0, draw.choice([0, None]), None)
    args = [
        data.integers(-8, 9, (rows,) * (axis == 0) + draw.choice(SHAPES)).astype(
            draw.choice(DTYPES)
        )
        for axis in in_axes
    ]

    def row(*values):
        writer = Writer(seed, map(jnp.asarray, values), depth=2)
        writer.run(writer.draw.randint(3, 9))
        return writer.values[-3:] + writer.values[4:-3:3]

    return row, args, in_axes
