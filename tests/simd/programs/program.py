"""A program as data: its inputs, and steps that are each a line of Python."""

import math
from typing import NamedTuple

# What is known of a value decides which operations may use it, and how it is compared.
EXACT = "exact"  # flags, integers, and floats that hold whole numbers: no rounding can change it
ROUNDED = "rounded"  # only continuous operations may use it
LAW = "law"  # a flag that is true under any rounding, as long as each value has only one
CORNER = "corner"  # a function of zeros, infinities or huge numbers, which nothing else uses
GUARDED = "guarded"  # exact, but computing it may raise an error, so it has to be a result

INPUT_BOUND = 8


class Value(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    kind: str = EXACT
    bound: float = INPUT_BOUND  # of a float's magnitude

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def is_float(self):
        return self.dtype.startswith("float")

    @property
    def is_complex(self):
        return self.dtype.startswith("complex")

    @property
    def is_inexact(self):
        return self.is_float or self.is_complex

    def can_replace(self, other):
        """Whether all that was assumed of `other` holds for this value."""
        return (
            (self.shape, self.dtype) == (other.shape, other.dtype)
            and self.kind in (EXACT, other.kind)
            and (self.bound <= other.bound or not self.is_inexact)
        )


class Input(NamedTuple):
    value: Value
    role: str  # "mapped", "shared" or "constant"
    data: str  # an expression with a place for `{shape}`


class Step(NamedTuple):
    targets: tuple[Value, ...]
    template: str  # with `{0}`, `{1}` for the operands, and `{f0}`, `{f1}` for the blocks
    operands: tuple[Value, ...]
    blocks: tuple["Block", ...] = ()


class Block(NamedTuple):
    """A function, which sees the values of those around it. It returns a tuple."""

    params: tuple[Value, ...]
    steps: tuple[Step, ...]
    results: tuple[Value, ...]

    def walk(self):
        for step in self.steps:
            yield step
            for block in step.blocks:
                yield from block.walk()


class Program(NamedTuple):
    inputs: tuple[Input, ...]  # the first is mapped
    body: Block
    rows: int
    x64: bool = False
    batched: bool = False  # through `parallelize(jax.vmap(row))`, where a branch is a `select`
    other_rows: int | None = None  # a second batch size, at which the bits must be the same


def input_data(value, seed):
    """An expression for random numbers that keep what `value` promises."""
    if value.dtype == "bool":
        return f"rng({seed}).random({{shape}}) < 0.5"
    method, limit = ("uniform", 2) if value.kind == ROUNDED else ("integers", 5)
    if value.is_complex:
        return f"rng({seed}).{method}(-{limit}, {limit}, {{shape}} + (2,)) @ [1, 1j]"
    return f"rng({seed}).{method}(-{limit}, {limit + 1}, {{shape}})"
