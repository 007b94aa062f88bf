"""A loop in place of the copies that `vmap` makes of a `jax.debug` callback, one for each row.

With the copies, a trace could not have a symbol for its number of rows, and would grow with them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching

from .._base._arrays import Array


@functools.cache
def roll_callbacks(when: Callable[[], bool]) -> None:
    """From now on, `vmap` writes the loop `when` that is true. Otherwise JAX's own rule applies."""

    def both() -> None:  # JAX does not export their primitives
        jax.debug.print("")
        jax.debug.callback(print)

    rules: Any = batching.fancy_primitive_batchers
    for primitive in {eqn.primitive for eqn in jax.make_jaxpr(both)().eqns}:
        rules[primitive] = functools.partial(_batch, when, primitive, rules[primitive])


def _batch(
    when: Callable[[], bool],
    primitive: Primitive,
    unrolled: Callable[..., object],
    axis: object,
    operands: Sequence[Array],
    dims: Sequence[int | None],
    **params: Any,
) -> object:
    if not when() or all(dim is None for dim in dims):
        return unrolled(axis, operands, dims, **params)

    def call(own: dict[int, Array]) -> None:
        primitive.bind(*(own.get(i, x) for i, x in enumerate(operands)), **params)

    moved = {i: jnp.moveaxis(operands[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}
    jax.lax.map(call, moved)
    return [], []
