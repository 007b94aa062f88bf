"""Decorators keep types. `make check` has mypy read this file, and nothing runs it.

Under `strict`, an ignore that is not needed is an error too.
"""

from typing import assert_type

import jax

from parajax import Plan, Report, Run, jit, parallelize, stream, tune, vectorize


def f(x: jax.Array, *, n: int = 1) -> tuple[jax.Array, str]:
    return x, ""


class Model:
    @parallelize
    def a(self, x: jax.Array) -> jax.Array:
        return x

    @stream(on_error="skip")
    def b(self, x: jax.Array) -> jax.Array:
        return x

    @tune(hyperparams={"n": [1]})
    def c(self, x: jax.Array, n: int = 1) -> jax.Array:
        return x


def use(x: jax.Array) -> None:
    assert_type(parallelize(f).plan(x), Plan)
    assert_type(tune(parallelize(f)).report, Report)
    assert_type(stream(f)(x), Run[tuple[jax.Array, str]])
    assert_type(Model().a(x), jax.Array)
    assert_type(Model().b(x), Run[jax.Array])
    assert_type(Model().c(x), jax.Array)
    Model().a("x")  # type: ignore[arg-type]

    assert_type(parallelize(f)(x, n=2), tuple[jax.Array, str])
    parallelize(f)(x, n="2")  # type: ignore[arg-type]

    assert_type(parallelize(max_devices=2)(f)(x, n=2), tuple[jax.Array, str])
    parallelize(max_devices=2)(f)(x, n="2")  # type: ignore[arg-type]

    assert_type(parallelize(jax.vmap(f))(x, n=2), tuple[jax.Array, str])
    parallelize(jax.vmap(f))(x, n="2")  # type: ignore[arg-type]

    assert_type(jit(f)(x, n=2), tuple[jax.Array, str])
    jit(f)(x, n="2")  # type: ignore[arg-type]

    assert_type(jit(static_argnames="n")(f)(x, n=2), tuple[jax.Array, str])
    jit(static_argnames="n")(f)(x, n="2")  # type: ignore[arg-type]

    assert_type(vectorize(f)(x, n=2), tuple[jax.Array, str])
    vectorize(f)(x, n="2")  # type: ignore[arg-type]

    assert_type(vectorize(ndim=1)(f)(x, n=2), tuple[jax.Array, str])
    vectorize(ndim=1)(f)(x, n="2")  # type: ignore[arg-type]

    assert_type(stream(f)(x, n=2).collect(), tuple[jax.Array, str])
    stream(f)(x, n="2")  # type: ignore[arg-type]

    assert_type(stream(block_size=8)(f)(x, n=2).collect(), tuple[jax.Array, str])
    stream(block_size=8)(f)(x, n="2")  # type: ignore[arg-type]

    assert_type(tune(parallelize(f))(x, n=2), tuple[jax.Array, str])
    tune(parallelize(f))(x, n="2")  # type: ignore[arg-type]

    assert_type(tune(hyperparams={"n": [1]})(f)(x, n=2), tuple[jax.Array, str])
    tune(hyperparams={"n": [1]})(f)(x, n="2")  # type: ignore[arg-type]
