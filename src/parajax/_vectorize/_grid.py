"""Running a function of one row over a grid of leading axes that broadcast."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._base._arrays import Array, DType, Shape
from .._base._compat import jax_vmap
from .._call._options import OneRow, Options
from .._core import _devices
from .._core._job import ChunkSize, Engine
from .._jaxprs import _context, _sizes, _walk
from .._jaxprs._derivatives import has_rules
from .._jaxprs._fingerprint import Fingerprint, fingerprint
from .._jaxprs._freeze import frozen
from .._parallelize import Parallelized

RowType = tuple[Shape, DType, bool]  # and whether it is weak

_MOST_SLAB_BYTES = 8 << 20


@dataclasses.dataclass(frozen=True)
class _Slab:
    """A function of one slab: the grid's `inner` axes at one point of its `outer` axes."""

    row: Callable[..., list[Array]] = dataclasses.field(compare=False)
    identity: Fingerprint | None  # of `row`
    outer: Shape
    inner: Shape
    leading: tuple[Shape, ...]  # each operand's grid axes, with 1 where it is broadcast

    def __call__(
        self, consts: Array, shared: list[Array], index: Array, mapped: list[Array]
    ) -> list[Array]:
        """Compute a slab. Operands that fill the outer axes are `mapped`, and others `shared`."""
        func = functools.partial(self.row, *consts)
        for axis, size in reversed(list(enumerate(self.inner, len(self.outer)))):
            in_axes = [None if shape[axis] == 1 else 0 for shape in self.leading]
            func = jax_vmap(func, in_axes, axis_size=size)

        def pick(full: Array, shape: Shape) -> Array:
            axes = (axis for axis, size in enumerate(shape[: len(self.outer)]) if size != 1)
            return full[tuple(index // math.prod(self.outer[i + 1 :]) % shape[i] for i in axes)]

        operands = zip(mapped, shared, self.leading, strict=True)
        return func(*(pick(full, shape) if own is None else own for own, full, shape in operands))


class Row(NamedTuple):
    """A function of some constants and one row."""

    func: Callable[..., list[Array]]
    consts: list[Array]
    identity: Fingerprint | None  # if it may stand in for an equal one
    jaxpr: _walk.Jaxpr | None


def trace_row(func: Callable[..., list[Array]], types: Sequence[RowType]) -> Row:
    if jax.config.jax_disable_jit or _context.in_manual_mesh():
        return Row(func, [], None, None)
    jaxpr, consts = _trace(func, types)
    jaxpr, consts = frozen(jaxpr, (), ())[0], [x[...] if _context.is_ref(x) else x for x in consts]
    # Equal programs can have other derivatives, but at top level none is taken.
    identity = fingerprint(jaxpr) if _context.at_top_level() or not has_rules(jaxpr) else None
    return Row(functools.partial(jax.core.eval_jaxpr, jaxpr, ()), consts, identity, jaxpr)


def map_grid(
    name: str,
    row: Row,
    operands: Sequence[Array],
    ranks: Sequence[int],
    grid: Shape,
    batch_size: int | None,
    max_devices: int | None,
    engine: Engine,
) -> list[Array]:
    """Map `row` over `grid`. The last `ranks[i]` axes of operand `i` belong to one row."""
    tails = [x.shape[x.ndim - rank :] for x, rank in zip(operands, ranks, strict=True)]
    if 0 in grid:  # there is no element to pick
        operands = [jnp.broadcast_to(x, grid + y) for x, y in zip(operands, tails, strict=True)]
    leading = tuple(
        (1,) * (len(grid) + rank - x.ndim) + x.shape[: x.ndim - rank]
        for x, rank in zip(operands, ranks, strict=True)
    )
    resources, depth = _devices.resources(max_devices), len(grid)
    devices = resources.devices
    if row.jaxpr is not None and batch_size == 0 and depth > 1:
        depth = _outer_axes(row.jaxpr, grid, max(resources))

    outer = grid[:depth]
    mapped, shared = [], []
    for x, shape, tail in zip(operands, leading, tails, strict=True):
        fills = shape[:depth] == outer
        kept = [size for size in shape[depth if fills else 0 :] if size != 1]
        mapped.append(_reshaped(x, (math.prod(outer), *kept, *tail)) if fills else None)
        shared.append(None if fills else _reshaped(x, (*kept, *tail)))

    chunk_size: ChunkSize = 1 if batch_size is None else "auto"
    if batch_size:
        if batch_size < devices:
            max_devices = devices = batch_size
        chunk_size = batch_size // devices
    index = None
    if any(x is not None for x in shared):
        index = (np if _context.at_top_level() else jnp).arange(math.prod(outer), dtype=np.int32)
    make = _parallelized if row.identity is None else _kept_parallelized
    slab = _Slab(row.func, row.identity, outer, grid[depth:], leading)
    outputs = make(name, max_devices, chunk_size, engine, batch_size is None)(
        slab, row.consts, shared, index, mapped
    )
    return [_reshaped(y, (*outer, *y.shape[1:])) for y in outputs]


def _reshaped(x: Array, shape: Shape) -> Array:
    return x if x.shape == shape else x.reshape(shape)


def _parallelized(
    name: str, max_devices: int | None, chunk_size: ChunkSize, engine: Engine, one_at_a_time: bool
) -> Parallelized[..., list[Array]]:
    def vectorized(slab: _Slab, consts: Array, shared: Array, *own: Array) -> list[Array]:
        # With no `vmap`, a `cond` takes one branch, and any callback works.
        func = functools.partial(slab, consts, shared)
        return jax.lax.map(lambda x: func(*x), own) if one_at_a_time else func(*own)

    vectorized.__name__ = name
    options = Options(
        max_devices,
        in_axes=(None, None, None, 0, 0),
        chunk_size=chunk_size,
        engine=engine,
        one_row=None if one_at_a_time else OneRow(None, None),
    )
    return Parallelized(vectorized, options)


_kept_parallelized = functools.lru_cache(maxsize=64)(_parallelized)


def _trace(
    row: Callable[..., list[Array]], row_types: Sequence[RowType]
) -> tuple[_walk.Jaxpr, list[Array]]:
    types = [jax.ShapeDtypeStruct(shape, dtype, weak_type=weak) for shape, dtype, weak in row_types]

    def eagerly(*args: Array) -> list[Array]:
        with jax.ensure_compile_time_eval():
            return row(*args)

    # As under an unjitted `vmap`, Python may branch on an array that is passed through.
    with contextlib.suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return _context.trace_apart(row, types)
    return _context.trace_apart(eagerly, types)


def _outer_axes(jaxpr: _walk.Jaxpr, grid: Shape, devices: int) -> int:
    """How many of the grid's axes the core splits.

    The rest stay under nested `vmap`s, where broadcasting is free and a grid of dot products is
    one matrix product. Rows that may differ in length must be free to part.
    """
    equations = list(_walk.all_equations(jaxpr))
    if any(eqn.primitive.name == "while" for eqn in equations):
        return len(grid)
    sizes = _sizes.of_one_row()
    widest = max((sizes.bytes(var) for eqn in equations for var in eqn.outvars), default=0)
    for depth in range(1, len(grid)):
        enough = devices == 1 or math.prod(grid[:depth]) >= 8 * devices
        if enough and widest * math.prod(grid[depth:]) <= _MOST_SLAB_BYTES:
            return depth
    return len(grid)
