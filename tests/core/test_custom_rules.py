"""Under a derivative, a custom rule's forward pass takes its function's place, as in JAX."""

import functools

import diffrax
import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same
from jax import lax

import parajax

X = jnp.array([0.7, 1.2, 2.4])

reverse = jax.custom_vjp(lambda x: x)
reverse.defvjp(lambda x: (x, None), lambda _, g: (-g,))

straight_through = jax.custom_jvp(lambda x: jnp.round(x))
straight_through.defjvp(lambda xs, ts: (jnp.round(*xs), *ts))

gate = jax.custom_jvp(lambda x: (x > 1).astype(x.dtype))  # soft only when it is differentiated
gate.defjvp(lambda xs, ts: jax.jvp(jax.nn.sigmoid, xs, ts))

scaled_sine = jax.custom_vjp(lambda x, c: c * jnp.sin(x))
scaled_sine.defvjp(
    lambda x, c: (c * jnp.sin(x), (x, c)),
    lambda r, g: (g * r[1] * jnp.cos(r[0]), g * jnp.sin(r[0])),
)


def decay(rate):
    term = diffrax.ODETerm(lambda t, y, _: -rate * y)
    return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.25, 1.0, max_steps=8).ys[0]


DERIVATIVES = {
    "value_and_grad": jax.value_and_grad,
    "grad of grad": lambda f: jax.grad(lambda x: jax.grad(f)(x).sum()),
    "hessian": jax.hessian,
    "hessian of jit": lambda f: jax.hessian(jax.jit(f)),
}


def compare(program, engine):
    assert_same(program(functools.partial(parajax.vmap, engine=engine)), program(jax.vmap), 1e-4)


@pytest.mark.parametrize("engine", ["xla", "simd"])
@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("row", [reverse, straight_through, gate], ids=["reverse", "round", "gate"])
def test_a_loss_outside_the_map(row, derivative, engine):
    compare(lambda vmap: DERIVATIVES[derivative](lambda x: (vmap(row)(x) ** 3).sum())(X), engine)


@pytest.mark.slow
def test_the_hessian_of_a_solver():
    compare(lambda vmap: jax.hessian(lambda x: (vmap(decay)(x) ** 2).sum())(X), "auto")


@pytest.mark.parametrize("engine", ["xla", "simd"])
@pytest.mark.parametrize("argnums", [0, 1, (0, 1)])
@pytest.mark.parametrize("nested", [False, True])
def test_the_gradient_of_a_batch_of_calls(nested, argnums, engine):
    def program(vmap):
        inner = vmap(scaled_sine, (0, None))
        outer = vmap(inner, (None, 0)) if nested else jax.vmap(jax.jit(inner), (None, 0))
        return jax.grad(lambda x, c: (outer(x, c) ** 2).sum(), argnums)(X, X[:2])

    compare(program, engine)


def test_a_rule_whose_values_depend_on_its_tangents():
    func = jax.custom_jvp(lambda x: x / 4)

    @func.defjvp
    def rule(xs, ts):
        step = lambda s: (s[0] + 1, s[1] / 2, s[2] / 2)  # noqa: E731
        return lax.while_loop(lambda s: (s[0] < 2) & (s[2] < 9), step, (0, *xs, *ts))[1:]

    compare(lambda vmap: jax.jvp(vmap(func), (X,), (X,)), "xla")
