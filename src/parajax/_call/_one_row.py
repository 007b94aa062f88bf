"""A function of one row is read once. Its trace for any batch is a `vmap` of that reading."""

import contextlib
import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax

from .._base import _compat
from .._base._arrays import Array
from .._jaxprs import _context, _independence, _walk
from .._jaxprs._walk import Jaxpr
from ._results import Result


class RowTrace(NamedTuple):
    jaxpr: Jaxpr  # from the constants, the row's number and the operands to the arrays
    consts: list[Array]
    result: Result
    mapped: list[bool]  # for each operand

    def vmapped(self, index: Array, operands: Sequence[Array]) -> tuple[list[Array], Result]:
        """Takes the place of `Flat`."""
        consts = [x[...] if _context.is_ref(x) else x for x in self.consts]
        in_axes = [0, *(0 if x else None for x in self.mapped)]
        out_axes = [None if leaf.wanted is None else 0 for leaf in self.result.leaves]
        row = functools.partial(jax.core.eval_jaxpr, self.jaxpr, (), *consts)
        return _compat.jax_vmap(row, in_axes, out_axes)(index, *operands), self.result

    @property
    def keeps_rows_apart(self) -> bool:
        """Whether `vmap` gives each row its own result, as it must but for a few operations."""
        return not any(map(_independence.sees_the_batch, _walk.all_equations(self.jaxpr)))

    @property
    def needs_no_vmap(self) -> bool:
        """Whether it can stand for a batch of one as it is, in which a `cond` is still a branch.

        How many candidates `approx_max_k` leaves depends on the rank of its operand.
        """
        return not self.jaxpr.effects and not any(
            eqn.primitive.name == "custom_vmap_call"
            or (eqn.primitive.name == "approx_top_k" and not eqn.params["aggregate_to_topk"])
            or _compat.is_callback(eqn)
            for eqn in _walk.all_equations(self.jaxpr)
        )


def is_bound(axis_name: Hashable) -> bool:
    """Whether a map around this call has an axis of this name."""
    with contextlib.suppress(NameError):
        jax.lax.axis_size(axis_name)
        return True
    return False
