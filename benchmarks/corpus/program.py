"""What a program of the corpus is, and the usual ways to make one."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from timing import check_agreement

Call = Callable[[], Any]
Check = Callable[[str, Any, Any], None]


def jit_vmap(row, in_axes=0):
    return jax.jit(jax.vmap(row, in_axes=in_axes))


def lax_map(row, in_axes=0):
    """One row after another. Each of `in_axes` is 0 or None."""

    def loop(*args):
        axes = in_axes if isinstance(in_axes, tuple) else (in_axes,) * len(args)
        own = {i: x for i, x in enumerate(args) if axes[i] is not None}
        return jax.lax.map(lambda own: row(*(own.get(i, x) for i, x in enumerate(args))), own)

    return jax.jit(loop)


class Program(NamedTuple):
    """A piece of work with one map in it."""

    # Takes a function like `jax.vmap(f, in_axes=...)`, and returns the call to time.
    run: Callable[[Callable[..., Any]], Call]
    # Takes a label, a result and the rival's result, and raises if they disagree.
    check: Check
    # Whether it computes in float64. The call turns that on by itself.
    x64: bool = False
    # Whether the map is under the program's own `jit`.
    jitted: bool = False
    # The plain JAX to beat: `program.run(program.rival)`.
    rival: Callable[..., Any] = jit_vmap


def within(tolerance: float) -> Check:
    return functools.partial(check_agreement, tolerance=tolerance)


def mapped(row, *args, in_axes=0, tolerance=1e-3) -> Program:
    """One call of the map."""
    return Program(
        lambda vmap: functools.partial(vmap(row, in_axes=in_axes), *args), within(tolerance)
    )


def under_jit(outer, row, *args, in_axes=0, tolerance=1e-3) -> Program:
    """`outer` takes the map of `row`, and then `args`."""

    def run(vmap):
        whole = jax.jit(functools.partial(outer, vmap(row, in_axes=in_axes)))
        return functools.partial(whole, *args)

    return Program(run, within(tolerance), jitted=True)


def gradient_of_mean(row, weights, batch, tolerance=1e-3) -> Program:
    """The gradient of the mean of `row(weights, x)`, by the weights that all rows share."""

    def outer(losses, weights, batch):
        return jax.grad(lambda weights: losses(weights, batch).mean())(weights)

    return under_jit(outer, row, weights, batch, in_axes=(None, 0), tolerance=tolerance)


def in_float64(make: Callable[..., Program], *args) -> Program:
    with jax.enable_x64():
        program = make(*args)

    def run(vmap):
        call = program.run(vmap)

        def widened():
            with jax.enable_x64():
                return call()

        return widened

    return program._replace(run=run, x64=True)
