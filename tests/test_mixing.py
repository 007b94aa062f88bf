import jax
import jax.numpy as jnp
import pytest
from helpers import check, halvings, never_light, rows  # noqa: F401
from jax import lax

from parajax import RowMixingWarning, parallelize


def test_names_the_operation_and_the_line():
    jnp.cumsum(rows(53))  # leaves a trace with another line in JAX's cache

    def running_total(x):
        return jnp.cumsum(x)

    with pytest.warns(RowMixingWarning) as caught:
        parallelize(running_total)(rows(8))
    line = running_total.__code__.co_firstlineno + 1
    assert f"`cumsum` at {__file__}:{line} (return jnp.cumsum(x))" in str(caught[0].message)
    assert caught[0].filename == __file__
    assert issubclass(RowMixingWarning, UserWarning)


@pytest.mark.parametrize(
    "func",
    [
        lambda x: x - x.mean(0),
        lambda x: x / x.max(),
        lambda x: x.astype(int) - x.astype(int).sum(0),
        lambda x: jax.nn.softmax(x, axis=0),
        lambda x: jnp.sort(x, axis=0),
        lambda x: jnp.cumsum(x.ravel()).reshape(x.shape),
        lambda x: x[::-1],
        lambda x: jnp.roll(x, 1, axis=0),
        lambda x: x - x[0],
        lambda x: jnp.concatenate([x[:1], x[1:] - x[:-1]]),
        lambda x: x - parallelize(jnp.sin, out_axes="mean")(x),
        lambda x: x[jnp.argmax(x, axis=1)],
        lambda x: x @ (x.T @ x),
        lambda x: jnp.fft.fft(x, axis=0),
        lambda x: jnp.convolve(x[:, 0], jnp.ones(2), "same"),
        lambda x: lax.scan(lambda s, r: (s + r, s), jnp.zeros(3), x)[1],
        lambda x: lax.fori_loop(0, 2, lambda _, x: x - x.mean(0), x),
        lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
        lambda x: x[:, 0] + jnp.arange(len(x)),
        jax.grad(lambda x: jnp.mean(x**2)),
    ],
)
def test_mixing_warns(func):
    with pytest.warns(RowMixingWarning, match="test_mixing.py"):
        parallelize(func).plan(rows(8, 3))


def many_operations(x):
    i = jnp.argmax(x)
    matrix = jnp.outer(x, x) + jnp.eye(3)
    return (
        jnp.sort(x),
        x[i],
        x.at[i].add(1.0),
        lax.dynamic_slice_in_dim(x, i, 1),
        lax.top_k(x, 2),
        jax.nn.softmax(x),
        jnp.linalg.solve(matrix, x),
        jnp.linalg.eigh(matrix)[0],
        jnp.interp(1.0, jnp.sort(x), x),
        jnp.convolve(x, x),
        jnp.fft.rfft(x),
        jax.grad(lambda x: jnp.median(x) + jnp.cumprod(x)[i])(x),
        jax.random.gamma(jax.random.key(i), x),
        lax.switch(i, [jnp.sin, jnp.cos], x),
        halvings(8 * x[0]),
        x.mean() / 53.0 + jnp.linspace(0, 1, 106).sum(),
    )


@pytest.mark.parametrize(
    "func",
    [
        jax.vmap(many_operations),
        jax.grad(lambda x: jnp.sum(x**2)),
        lambda x: lax.map(jnp.sum, x),
        lambda x: lax.map(jnp.sum, x, batch_size=2),
        parallelize(jnp.sin, chunk_size=2),
        lambda x: jnp.stack([row.sum() for row in x]),
        lambda x: x[jnp.arange(len(x)), jnp.argmax(x, axis=1)],
        lambda x: lax.while_loop(lambda x: jnp.any(x > 1), lambda x: jnp.where(x > 1, x / 2, x), x),
        lambda x: (x.sum(0), x)[1],
    ],
)
def test_independent_rows_do_not_warn(func):
    check(func, rows(9, 3))  # the warning is an error in these tests
