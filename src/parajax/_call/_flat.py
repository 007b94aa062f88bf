"""The user's function, on the flat operands of one call."""

import functools
import sys
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .._base import _leaves
from .._base._arrays import Array, PyTree
from .._base._compat import is_sparse, jax_vmap
from .._jaxprs import _context
from ._arguments import Call, spread
from ._options import Options
from ._results import Result, take_apart


class Flat:
    """The function as one of a number of rows, and of the operands with their rows first."""

    def __init__(self, func: Callable[..., PyTree], call: Call, options: Options) -> None:
        self.func, self.options, self.name = func, options, name_of(func)
        self.structure, self.statics, self.types = call.structure, call.statics, call.types()
        self.mapped = tuple(leaf.axis is not None for leaf in call.structure.operands)
        self.in_manual_mesh = _context.in_manual_mesh()
        if options.one_row is not None:  # under `jit`, a flag is an array, on which `~` means "not"
            self.statics = [
                np.bool_(x) if isinstance(x, bool) and not leaf.named_static else x
                for leaf, x in zip(call.structure.statics, call.statics, strict=True)
            ]

    def __call__(self, rows: int | None, operands: Sequence[Array]) -> tuple[list[Array], Result]:
        if self.options.one_row is not None:
            return take_apart(self._vmapped(rows, operands), self.options.out_axes)
        moved = [
            jnp.moveaxis(x, 0, leaf.axis) if leaf.axis else x
            for leaf, x in zip(self.structure.operands, operands, strict=True)
        ]
        return take_apart(
            self._apply(self.structure.rebuild(moved, self.statics)), self.options.out_axes
        )

    def of_one_row(self, _: object, operands: Sequence[Array]) -> tuple[list[Array], Result]:
        """Call a function of one row with no `vmap` around it."""
        arguments = self.structure.rebuild(operands, self.statics)
        result = self._apply(arguments)
        if any(map(is_sparse, _nodes((arguments, result))[0])):
            raise TypeError("a batch of sparse arrays is more than their leaves with rows")
        return take_apart(result, self.options.out_axes, all_numbers=True)

    def _apply(self, arguments: tuple[tuple[PyTree, ...], dict[str, PyTree]]) -> PyTree:
        variables = _flax_variables(arguments)
        before = [jax.tree.leaves(x) for x in variables.values()]
        result = self.func(*arguments[0], **arguments[1])
        for (name, variable), old in zip(variables.items(), before, strict=True):
            if list(map(id, jax.tree.leaves(variable))) != list(map(id, old)):
                raise ValueError(
                    f"the function changes the Flax variable `{name}`, and that change would be "
                    "lost. Put the module in evaluation mode with `.eval()`, or return the new "
                    "values and apply them outside."
                )
        return result

    def _vmapped(self, rows: int | None, operands: Sequence[Array]) -> PyTree:
        """`jax.vmap` of the function. Static leaves, which `vmap` would refuse, go around it."""
        assert self.options.one_row is not None
        axes = [None if leaf.axis is None else 0 for leaf in self.structure.operands]
        nodes, tree = _nodes(self.structure.rebuild(operands, self.statics))
        in_axes = tree.flatten_up_to(self.structure.rebuild(axes, [None] * len(self.statics)))
        in_axes = [next(iter(jax.tree.leaves(axis)), None) for axis in in_axes]
        mapped = {i: x for i, (x, axis) in enumerate(zip(nodes, in_axes, strict=True)) if axis == 0}
        seen = []

        def row(own: dict[int, PyTree]) -> tuple[dict[int, PyTree], dict[int, PyTree]]:
            result = self._apply(tree.unflatten([own.get(i, x) for i, x in enumerate(nodes)]))
            values, structure = _nodes(result)
            seen.append((values, structure))
            wanted = iter(spread(self.options.out_axes, result, "out_axes"))
            fixed = [[next(wanted) for _ in jax.tree.leaves(x)][:1] == [None] for x in values]
            data = {
                i: _as_array(x) for i, x in enumerate(values) if is_sparse(x) or _leaves.is_data(x)
            }
            return {i: x for i, x in data.items() if not fixed[i]}, {
                i: x for i, x in data.items() if fixed[i]
            }

        has_rows, same = jax_vmap(row, 0, (0, None), self.options.one_row.axis_name, rows)(mapped)
        values, structure = seen[0]
        return structure.unflatten([{**has_rows, **same}.get(i, x) for i, x in enumerate(values)])


def name_of(func: object) -> str:
    while isinstance(func, functools.partial):
        func = func.func
    return str(getattr(func, "__name__", type(func).__name__))


def _nodes(tree: PyTree) -> tuple[list[PyTree], PyTree]:
    return jax.tree.flatten(tree, is_leaf=is_sparse)


def _as_array(node: PyTree) -> PyTree:
    return node if is_sparse(node) or _leaves.is_float0(node) else jnp.asarray(node)


def _flax_variables(tree: PyTree) -> dict[str, PyTree]:
    if (nnx := sys.modules.get("flax.nnx")) is None or not hasattr(nnx, "Variable"):
        return {}
    paths = jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, nnx.Variable))
    return {
        jax.tree_util.keystr(p[2:]).lstrip("."): x for p, x in paths if isinstance(x, nnx.Variable)
    }
