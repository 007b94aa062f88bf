"""What the two front ends share. Each traces a function for one type of call, and makes its job."""

import abc
import functools
import re
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._base import _compat, _leaves
from .._base._arrays import Array, DType, Shape, without_axis
from .._core import _devices
from .._core._job import ArgumentSpec, Division, Job, JobFunction
from .._jaxprs import _context, _walk
from .._jaxprs._derivatives import CustomRules
from .._jaxprs._estimate import Cost
from .._jaxprs._fingerprint import Fingerprint, fingerprint, of_constant
from .._jaxprs._freeze import LARGE_BYTES, frozen
from .._jaxprs._walk import Jaxpr
from ._advice import add_advice
from ._flat import Flat
from ._results import Generator, Output, Result, key_spec

_MOST_SPARSE_ELEMENTS = 256

# From the number of rows, or None for one row, and the operands.
FlatFunction = Callable[[int | None, Sequence[Array]], tuple[list[Array], Result]]


class Trace(NamedTuple):
    """What a function has done for so many rows."""

    rows: int
    jaxpr: Jaxpr  # from the constants and the operands to the arrays
    consts: list[Array]
    result: Result

    @property
    def shapes(self) -> list[Shape]:
        return list(map(_walk.shape_of, self.jaxpr.outvars))

    def mapped(self, flat: Flat) -> list[bool]:
        """Whether each input of the jaxpr has rows."""
        return [*[False] * len(self.consts), *flat.mapped]


def trace(flat: Flat, func: FlatFunction, rows: int | None, earlier: Sequence[Array] = ()) -> Trace:
    """Trace `func`, which stands for `flat`. It copies closed-over arrays that `earlier` lacks."""
    lead, results, leaves = () if rows is None else (rows,), [], flat.structure.operands
    types = [
        jax.core.ShapedArray(
            shape if leaf.axis is None else (*lead, *without_axis(shape, leaf.axis)),
            jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True),
            weak_type=weak,
        )
        for leaf, (shape, dtype, weak) in zip(leaves, flat.types, strict=True)
    ]

    def arrays(*operands: Array) -> list[Array]:
        values, result = func(rows, operands)
        results.append(result)
        return values

    names = flat.name, [f"`{leaf.name}`" for leaf in leaves]
    try:
        jaxpr, consts = _context.trace_apart(arrays, types, names, keep_mesh=flat.in_manual_mesh)
    except Exception as error:
        add_advice(error, leaves, flat.types)
        raise
    return Trace(1 if rows is None else rows, *frozen(jaxpr, consts, earlier), results[0])


class FrontEnd(abc.ABC):
    """A traced function. Its job takes the call's operands, then the arrays that it closes over.

    Small ones that make the program faster stay in it, as do those at the places `known`.
    """

    has_two_jobs = False  # one that it shares at top level, and one with its own derivatives
    any_size = True  # whether it serves any number of rows
    must_trace_now = False  # whether later traces would need values that are gone by then
    unmapped_need_all_rows = False  # whether outputs with None in `out_axes` depend on the rows
    has_collective = False  # over its own axis
    division = Division()

    def __init__(
        self, flat: Flat, first: Trace, row_axes: list[int | None], known: Container[int]
    ) -> None:
        self.flat, self.first, self.row_axes = flat, first, row_axes
        pairs = zip(flat.structure.operands, flat.types, strict=True)
        specs = [_input_spec(*type_, leaf.axis) for leaf, type_ in pairs]
        self._slots: dict[int, int] = {}  # among the job's inputs, by place among the constants
        self._captured: list[Array] = []
        self.closes_over_tracers = self.reads_refs = False
        for place, (x, var) in enumerate(zip(first.consts, first.jaxpr.invars, strict=False)):
            is_constant = _is_small_and_at_hand(x)
            stays = is_constant and (place in known or _is_sparse_in_a_loop(x, first.jaxpr))
            if _can_be_passed(x) and not stays:
                spec, generator = _input_spec(var.aval.shape, var.aval.dtype, var.aval.weak_type)
                self._slots[place] = len(specs)
                specs.append((spec._replace(is_constant=is_constant), generator))
                self._captured.append(_placed(spec, x) if is_constant else x)
                self.closes_over_tracers |= isinstance(x, jax.core.Tracer)
                self.reads_refs |= _context.is_ref(x)
        self.inputs = tuple(spec for spec, _ in specs)
        self.generators = tuple(generator for _, generator in specs)

    def captured(self) -> list[Array]:
        """The job's last inputs."""
        return [_leaves.without_keys(x[...] if _context.is_ref(x) else x) for x in self._captured]

    @abc.abstractmethod
    def outputs(self) -> list[Output]:
        """The function's outputs that have rows."""

    @abc.abstractmethod
    def job(self, outputs: Sequence[Output], *, at_top_level: bool) -> Job: ...

    @abc.abstractmethod
    def unmapped(self, rows: int) -> tuple[JobFunction, int | None]:
        """The function for the outputs with None in `out_axes`, and the rows that it takes."""

    @abc.abstractmethod
    def batch_trace(self, rows: int, shard: int) -> Trace:
        """The trace of a batch by which a checkpoint knows the function."""

    @functools.cached_property
    def program_hash(self) -> int:
        """A number that differs between functions which need code of their own."""
        return hash((self._evaluator(self.first, fingerprint(self.first.jaxpr)).key, self.inputs))

    def result(self, rows: int) -> Result:
        return self.first.result

    def check(self, chunk: int) -> int:
        """Raise what a call with this chunk would. Gives the rows that its trace would have."""
        return chunk

    def _evaluator(self, trace: Trace, steps: Fingerprint) -> JobFunction:
        """A trace, whose jaxpr has this fingerprint, as a function of the job's inputs."""
        jaxpr, first, count = trace.jaxpr, self.first.consts, len(self.flat.types)
        by_identity = {id(first[place]): slot for place, slot in self._slots.items()}
        slots = [
            self._slots[i]
            if i in self._slots and (x is first[i] or of_constant(x) == of_constant(first[i]))
            else by_identity.get(id(x))
            for i, x in enumerate(trace.consts)
        ]
        # The function must not refer to `self`, which holds the user's function and its arrays.
        kept = [x if slot is None else None for x, slot in zip(trace.consts, slots, strict=True)]
        generators = self.generators

        def evaluate(*inputs: Array) -> list[Array]:
            values = _leaves.with_keys(inputs, generators)
            consts = [x if i is None else values[i] for i, x in zip(slots, kept, strict=True)]
            return list(map(jnp.asarray, jax.core.eval_jaxpr(jaxpr, (), *consts, *values[:count])))

        contents = (of_constant(x) for x in kept if x is not None)
        return JobFunction(evaluate, Fingerprint(steps, tuple(slots), generators, *contents))

    def _job(
        self,
        outputs: Sequence[Output],
        make_function: Callable[[int | None], JobFunction],
        read_cost: Callable[[], Cost],
        read_rules: Callable[[], CustomRules],
    ) -> Job:
        options, effects = (
            self.flat.options,
            frozenset(map(_compat.effect_kind, self.first.jaxpr.effects)),
        )
        return Job(
            name=re.sub(r"\W", "", self.flat.name) or "function",
            inputs=self.inputs,
            outputs=tuple(output.spec for output in outputs),
            chunk_size=options.chunk_size,
            max_memory=options.max_memory,
            engine=options.engine,
            make_function=make_function,
            read_cost=read_cost,
            read_rules=functools.cache(read_rules),
            effects=effects - {"local"},
            division=self.division,
            uses_refs="local" in effects,
        )


@functools.lru_cache(maxsize=256)
def _input_spec(
    shape: Shape, dtype: DType, weak: bool, axis: int | None = None
) -> tuple[ArgumentSpec, Generator]:
    shape = tuple(shape) if axis is None else without_axis(shape, axis)
    if _leaves.is_key(dtype):
        return key_spec(shape, dtype, axis is not None)
    return ArgumentSpec(shape, jax.dtypes.canonicalize_dtype(dtype), weak, axis is not None), None


def _can_be_passed(x: Array) -> bool:
    is_plain = isinstance(x, np.ndarray) and not _leaves.is_float0(x)
    return is_plain or isinstance(x, jax.Array) or _context.is_ref(x)


def _is_small_and_at_hand(x: Array) -> bool:
    """Whether XLA would take it for a constant, on which to do arithmetic while it compiles."""
    if isinstance(x, jax.core.Tracer) or _context.is_ref(x) or not _can_be_passed(x):
        return False
    is_spread = isinstance(x, jax.Array) and x.sharding.num_devices > 1
    return bool(x.size * x.dtype.itemsize < LARGE_BYTES) and not is_spread


def _is_sparse_in_a_loop(x: Array, jaxpr: Jaxpr) -> bool:
    """Whether it is like a solver's tableau or a filter's model, whose few values fit registers."""
    if x.ndim != 2 or x.size > _MOST_SPARSE_ELEMENTS or _leaves.is_key(x.dtype):
        return False
    is_sparse: bool = 0 < int(np.count_nonzero(np.asarray(x))) <= x.size / 2
    return is_sparse and any(e.primitive.name in _walk.LOOPS for e in _walk.all_equations(jaxpr))


def _placed(spec: ArgumentSpec, x: Array) -> Array:
    """A constant as an array that is quick to pass, and that ties no call to a device."""
    if isinstance(x, jax.Array) and not _leaves.is_key(x.dtype):
        return _compat.retyped(x, weak=spec.weak, committed=False)
    with _context.detached():
        x = np.asarray(_leaves.without_keys(x))
        return _devices.Destination(_devices.default_device()).put(spec, x)
