import jax
import jax.numpy as jnp
import pytest
from helpers import always_divided, assert_same, rows  # noqa: F401
from hypothesis import given, settings
from hypothesis import strategies as st

from parajax import parallelize


@st.composite
def leaves(draw):
    shape = draw(st.lists(st.integers(1, 3), max_size=2))
    axis = draw(st.none() | st.integers(-len(shape) - 1, len(shape)))
    return tuple(shape), axis, draw(st.sampled_from(["float32", "float32", "int32", "complex64"]))


class Spec:
    def __init__(self, drawn):
        self.shape, self.axis, self.dtype = drawn

    def array(self, size):
        if self.axis is None:
            return (3 * rows(*self.shape)).astype(self.dtype)
        return jnp.moveaxis(3 * rows(size, *self.shape), 0, self.axis).astype(self.dtype)


trees = st.recursive(
    leaves().map(Spec),
    lambda inner: st.tuples(inner, inner) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=3,
)


CASES = dict(
    tree=trees,
    size=st.integers(1, 23),
    devices=st.integers(1, 4),
    strategy=st.sampled_from(["pad", "drop", "strict"]),
    chunk_size=st.sampled_from(["auto", None, 1, 2, 3, 5]),
    out_axis=st.sampled_from([0, -1, "sum", "mean"]),
    jit=st.booleans(),
)


@pytest.mark.parametrize("examples", [12, pytest.param(40, marks=pytest.mark.slow)])
def test_values_and_gradients(examples):
    drawing = settings(max_examples=examples, derandomize=True, deadline=None, database=None)
    drawing(given(**CASES)(values_and_gradients_agree))()


def values_and_gradients_agree(tree, size, devices, strategy, chunk_size, out_axis, jit):
    remainder = size % devices if size > devices else 0
    size -= remainder if strategy == "strict" else 0
    kept = size - remainder if strategy == "drop" else size
    in_axes = 0, jax.tree.map(lambda spec: spec.axis, tree)
    args = rows(size), jax.tree.map(lambda spec: spec.array(size), tree)

    def row(x, tree):
        return [x * x, *(jnp.sin(x) * leaf for leaf in jax.tree.leaves(tree))]

    def plain(*args):
        values = [y[:kept] for y in jax.vmap(row, in_axes)(*args)]
        if isinstance(out_axis, str):
            return [getattr(y, out_axis)(0) for y in values]
        return [jnp.moveaxis(y, 0, out_axis) for y in values]

    parallel = parallelize(
        jax.vmap(row, in_axes, out_axis if out_axis == -1 else 0),
        in_axes=in_axes,
        out_axes=out_axis,
        max_devices=devices,
        remainder_strategy=strategy,
        chunk_size=chunk_size,
    )

    def values_and_gradients(func):
        values, pull = jax.vjp(func, *args)
        return values, [g for g in jax.tree.leaves(pull(values)) if g.dtype != jax.dtypes.float0]

    run = jax.jit(values_and_gradients, static_argnums=0)
    assert_same((run if jit else values_and_gradients)(parallel), run(plain), 1e-4, 1e-4)
