"""A short way for a top-level call that is like an earlier one."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

import jax
import numpy as np

from .._base import _leaves
from .._base._arrays import Array, PyTree
from .._core import _launch
from .._core._devices import Resources
from .._core._job import Task
from .._jaxprs import _context
from ._arguments import Call
from ._traced import Specialization

Repeat: TypeAlias = Callable[[Sequence[Array]], PyTree]  # takes the leaves of the arguments


def key(leaves: Sequence[Array], tree: Hashable, resources: Resources) -> Hashable:
    """All that a call's way depends on, or None if that takes a closer look."""
    if not _context.at_top_level() or jax.config.jax_disable_jit or _context.looks_for_nans():
        return None
    types: list[object] = []
    for x in leaves:
        if (kind := type(x)) is np.ndarray and x.dtype != object:
            types.append((x.shape, x.dtype))
        elif kind is float or kind is int:
            types.append(kind)
        elif isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
            types.append((x.aval, x.committed and x.sharding))
        else:
            return None
    return tree, resources, _context.settings_key(), _launch.surroundings(), *types


def repeat_of(specialization: Specialization, task: Task, call: Call) -> Repeat | None:
    """What a call that has just succeeded did, unless each such call needs more than its arrays."""
    job, structure, given, rows = task.job, call.structure, call.rows, task.rows
    if (
        call.statics
        or job.mixing
        or specialization.closes_over_tracers
        or not (rows and job.outputs)
    ):
        return None
    run = _launch.runner(task, specialization.operands(call, rows))
    if specialization.takes_as_given(call, rows):
        run, tree = _launch.bare(run, call.operands), specialization.plain_result(rows)
        if tree is not None and all(isinstance(x, jax.Array) for x in call.operands):
            return lambda leaves: tree.unflatten(run(leaves))
    names = [leaf.name for leaf in structure.operands]

    def repeat(leaves: Sequence[Array]) -> PyTree:
        arrays = list(map(_leaves.as_array, leaves, names))
        operands = specialization.operands(Call(structure, arrays, [], given), rows)
        return specialization.finish(run(operands), operands, rows)

    return repeat
