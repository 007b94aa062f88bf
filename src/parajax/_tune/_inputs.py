"""The inputs on which candidates are timed."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._base._arrays import Array, PyTree
from .._base._leaves import as_array, is_array, is_key
from .._call._arguments import spread
from .._core._devices import Device
from ._subject import Arguments


class Stage(NamedTuple):
    """The options that say what to time on, and where."""

    example_args: Sequence[PyTree] | None
    example_kws: Mapping[str, PyTree] | None
    in_shardings: PyTree
    out_shardings: PyTree
    device: Device

    def inputs(self, arguments: Arguments) -> tuple[Arguments, str]:
        """Concrete arguments, and a note on where they came from."""
        note = "Timed on the call's own arguments."
        if has_tracers(arguments):
            args, kwargs = arguments
            args = args if self.example_args is None else tuple(self.example_args)
            arguments, note = (
                (args, {**kwargs, **(self.example_kws or {})}),
                "Timed on the examples.",
            )
        if has_tracers(arguments):
            random = np.random.default_rng(0)
            arguments = jax.tree.map(lambda x: _make_up(x, random), arguments)
            note = "Timed on made-up inputs; pass example_args if the time depends on the data."
        if self.device is not None:
            arguments = _put(arguments, self.device)
        if self.in_shardings is not None:
            prefix = self.in_shardings
            args = _put(arguments[0], tuple(prefix) if isinstance(prefix, list) else prefix)
            arguments = args, arguments[1]
        return arguments, note


def has_tracers(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _put(tree: PyTree, prefix: PyTree) -> PyTree:
    structure: PyTree
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(
        jax.device_put(as_array(x, "an argument"), place)
        if is_array(x) and place is not None
        else x
        for x, place in zip(leaves, spread(prefix, tree, "in_shardings"), strict=True)
    )


def _make_up(x: Array, random: np.random.Generator) -> Array:
    if not isinstance(x, jax.core.Tracer):
        return x
    aval = jax.typeof(x)
    if is_key(aval.dtype):
        value = jax.random.split(jax.random.key(0, impl=jax.random.key_impl(x)), aval.shape)
    elif jnp.issubdtype(aval.dtype, jnp.inexact):
        # Safe under logarithms, roots and division, as ones are for integers.
        value = jnp.asarray(random.uniform(0.1, 1.0, aval.shape), aval.dtype)
    else:
        value = jnp.asarray(np.ones(aval.shape), aval.dtype)
    mesh = aval.sharding.mesh
    if mesh.empty or mesh.manual_axes:
        return value
    devices = np.array(jax.devices()[: mesh.size]).reshape(mesh.axis_sizes)
    concrete = jax.sharding.Mesh(devices, mesh.axis_names, axis_types=mesh.axis_types)
    return jax.device_put(value, jax.sharding.NamedSharding(concrete, aval.sharding.spec))
