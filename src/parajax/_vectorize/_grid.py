"""Running a function of one row over a grid of leading axes that broadcast."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from .._base._arrays import Array, DType, Shape
from .._base._cache import RecentCache
from .._base._compat import jax_vmap
from .._call._options import Options
from .._core import _devices
from .._core._job import ChunkSize, Engine
from .._jaxprs import _context, _sizes, _walk
from .._jaxprs._fingerprint import fingerprint
from .._parallelize import Parallelized

RowType = tuple[Shape, DType, bool]  # and whether it is weak

_MOST_SLAB_BYTES = 8 << 20
_identities: RecentCache[object] = RecentCache()  # a cheap stand-in for each fingerprint


@dataclasses.dataclass(frozen=True)
class _Slabs:
    """A batched function whose rows are slabs: the grid's `inner` axes at a point of `outer`."""

    row: Callable[..., list[Array]] = dataclasses.field(compare=False)
    identity: Hashable  # of `row`
    outer: Shape
    inner: Shape
    leading: tuple[Shape, ...]  # each operand's grid axes, with 1 where it is broadcast
    one_at_a_time: bool

    def __call__(
        self, consts: Array, index: Array, mapped: list[Array], shared: list[Array]
    ) -> list[Array]:
        """Each operand is in `mapped` if it fills the outer axes, and otherwise in `shared`."""
        depth = len(self.outer)
        func = functools.partial(self.row, *consts)
        for axis, size in reversed(list(enumerate(self.inner, depth))):
            in_axes = [None if shape[axis] == 1 else 0 for shape in self.leading]
            func = jax_vmap(func, in_axes, axis_size=size)

        def slab(index: Array, mapped: list[Array]) -> list[Array]:
            point = [
                index // math.prod(self.outer[axis + 1 :]) % size
                for axis, size in enumerate(self.outer)
            ]
            operands = []
            for own, full, shape in zip(mapped, shared, self.leading, strict=True):
                at = tuple(i for i, size in zip(point, shape, strict=False) if size != 1)
                operands.append(full[at] if own is None else own)
            return func(*operands)

        if not self.one_at_a_time:
            return jax_vmap(slab)(index, mapped)
        # With no `vmap`, a `cond` takes one branch, and any callback works.
        rows: list[Array] = jax.lax.map(lambda row: slab(*row), (index, mapped))
        return rows


class Row(NamedTuple):
    """A function of some constants and one row."""

    func: Callable[..., list[Array]]
    consts: list[Array]
    identity: Hashable
    jaxpr: _walk.Jaxpr | None


def trace_row(func: Callable[..., list[Array]], types: Sequence[RowType]) -> Row:
    if jax.config.jax_disable_jit or _context.in_manual_mesh():
        return Row(func, [], func, None)
    jaxpr, consts = _trace(func, types)
    consts = [x[...] if _context.is_ref(x) else x for x in consts]
    top_level = _context.at_top_level()  # where no derivative can be taken
    identity = _identities.fetch((top_level, fingerprint(jaxpr, with_rules=not top_level)), object)
    return Row(functools.partial(jax.core.eval_jaxpr, jaxpr, ()), consts, identity, jaxpr)


def map_grid(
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
    slabs = _Slabs(row.func, row.identity, outer, grid[depth:], leading, batch_size is None)
    outputs = _core(max_devices, chunk_size, engine)(
        slabs, row.consts, np.arange(math.prod(outer), dtype=np.int32), mapped, shared
    )
    return [_reshaped(y, (*outer, *y.shape[1:])) for y in outputs]


def _reshaped(x: Array, shape: Shape) -> Array:
    return x if x.shape == shape else x.reshape(shape)


@functools.lru_cache(maxsize=64)
def _core(
    max_devices: int | None, chunk_size: ChunkSize, engine: Engine
) -> Parallelized[..., list[Array]]:
    def vectorized(slabs: _Slabs, *operands: Array) -> list[Array]:
        return slabs(*operands)

    in_axes = (None, None, 0, 0, None)
    return Parallelized(
        vectorized, Options(max_devices, in_axes=in_axes, chunk_size=chunk_size, engine=engine)
    )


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
