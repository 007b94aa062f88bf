"""Tracing the user's function for a number of rows, and checking what it returns."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._base import _leaves
from .._jaxprs import _context
from ._arguments import Call, spread
from ._options import REDUCTIONS

_PRIMES = (53, 59, 61, 67, 71, 79, 83, 89, 97, 101, 103, 107, 109, 113, 127, 131)
# Smaller closed-over arrays are compiled in as constants, which saves placing them at each call.
_LARGE_CONSTANT_BYTES = 1 << 20


class Output(NamedTuple):
    """An array that the function returns."""

    place: int  # among the leaves of the result
    name: str
    wanted: Any  # its entry in `out_axes`
    is_float0: bool


class Result(NamedTuple):
    """A result with its arrays taken out."""

    tree: Any
    leaves: list[Any]  # the static ones, with None for each array
    outputs: list[Output]

    def fill(self, arrays: Sequence[Any]) -> Any:
        leaves = list(self.leaves)
        for output, array in zip(self.outputs, arrays, strict=True):
            leaves[output.place] = _leaves.float0_like(array) if output.is_float0 else array
        return self.tree.unflatten(leaves)


class Flat:
    """The user's function, on the flat operands of one call, with their rows first."""

    def __init__(self, func: Callable[..., Any], call: Call, out_axes: Any) -> None:
        self._func, self._out_axes = func, out_axes
        self._statics = call.statics
        self.form = call.form

    def __call__(self, index: Any, operands: Sequence[Any]) -> tuple[list[Any], Result]:
        moved = [
            jnp.moveaxis(x, 0, leaf.axis) if leaf.axis else x
            for leaf, x in zip(self.form.operands, operands, strict=True)
        ]
        args, kwargs = self.form.rebuild(moved, self._statics, index)
        return take_apart(self._func(*args, **kwargs), self._out_axes)


def take_apart(value: Any, out_axes: Any) -> tuple[list[Any], Result]:
    paths, tree = jax.tree.flatten_with_path(value)
    wanted = spread(out_axes, value, "out_axes")
    arrays, result = [], Result(tree, [], [])
    for place, (path, leaf) in enumerate(paths):
        name = "result" + jax.tree_util.keystr(path)
        # A number in a field, such as a layer's dropout rate, is a setting and not a row's value.
        in_field = any(isinstance(step, jax.tree_util.GetAttrKey) for step in path)
        is_data = _leaves.is_array(leaf) or (_leaves.is_number(leaf) and not in_field)
        result.leaves.append(None if is_data else leaf)
        if is_data:
            arrays.append(_leaves.as_output(leaf))
            result.outputs.append(Output(place, name, wanted[place], _leaves.is_float0(leaf)))
    return arrays, result


def find_row_axis(output: Output, shape: tuple[int, ...], rows: int) -> int:
    """The axis along which the function returned `rows` rows."""
    if output.wanted is None:
        raise ValueError(
            f'out_axes is None for the array `{output.name}`. Give it an integer, "sum" or "mean".'
        )
    if output.wanted in REDUCTIONS:
        candidates = list(range(len(shape)))
    elif -len(shape) <= output.wanted < len(shape):
        candidates = [output.wanted % len(shape), 0]
    elif shape:
        raise ValueError(
            f"out_axes is {output.wanted} for `{output.name}`, which has {len(shape)} axes."
        )
    else:
        candidates = []
    for axis in candidates:
        if shape[axis] == rows:
            return int(axis)
    raise _not_one_per_row(output.name, f"has shape {shape} for {rows} rows")


def _not_one_per_row(name: str, problem: str) -> ValueError:
    return ValueError(
        f"output `{name}` {problem}, but every output must have one row per input row. Return a "
        'value for each row, as `jax.vmap` does; to add them up, pass out_axes="sum" or "mean".'
    )


class Trace(NamedTuple):
    rows: int
    jaxpr: Any  # from the constants, the row indices and the operands to the arrays
    consts: list[Any]
    result: Result

    @property
    def types(self) -> list[Any]:
        return [var.aval for var in self.jaxpr.outvars]


class Traces:
    """The traces of a function at the row counts that are asked for, checked against the first.

    The first is for a prime number of rows, the probe, which marks the axes that hold rows.
    """

    def __init__(self, flat: Flat, call: Call, shard: int, *, keep_mesh: bool = False) -> None:
        self._flat, self._keep_mesh = flat, keep_mesh
        self._types = call.types()
        sizes = [size for shape, _, _ in self._types for size in shape if size]
        unused = (p for p in _PRIMES if all(size % p for size in sizes))
        probe, self.second_probe = itertools.islice(itertools.chain(unused, _PRIMES), 2)
        try:
            first = self._trace(probe)
        except Exception:
            first = None
        # A function may insist on its shard's size, say to reshape it. If it is simply broken,
        # this second try raises the error with shapes that the user knows.
        self.fixed_size = first is None
        self.first: Trace = first or self._trace(max(shard, 1))
        self.row_axes = [
            find_row_axis(output, aval.shape, self.first.rows)
            for output, aval in zip(self.first.result.outputs, self.first.types, strict=True)
        ]
        self.captured = [x for x in self.first.consts if _is_passed_in(x)]
        self._traces = {self.first.rows: self.first}

    def at(self, rows: int) -> Trace:
        if rows == self.first.rows and len(self._traces) == 1 and not self.fixed_size:
            self.at(self.second_probe)  # it takes two sizes to check the outputs
        if rows not in self._traces:
            trace = self._trace(rows)
            self._compare(trace)
            self._traces[rows] = trace
        return self._traces[rows]

    def evaluator(self, trace: Trace) -> Callable[[Any, Sequence[Any]], list[Any]]:
        """A trace as a function of the row indices and the operands, then the captured arrays."""
        jaxpr, count = trace.jaxpr, len(self._types)
        places = {id(x): count + i for i, x in enumerate(self.captured)}
        sources = [places.get(id(x)) for x in trace.consts]
        fixed = [None if id(x) in places else x for x in trace.consts]

        def evaluate(index: Any, operands: Sequence[Any]) -> list[Any]:
            consts = [x if i is None else operands[i] for i, x in zip(sources, fixed, strict=True)]
            return jax.core.eval_jaxpr(jaxpr, (), *consts, index, *operands[:count])

        return evaluate

    def _trace(self, rows: int) -> Trace:
        results = []

        def func(index: Any, *operands: Any) -> list[Any]:
            arrays, result = self._flat(index, operands)
            results.append(result)
            return arrays

        types = [jax.ShapeDtypeStruct((rows,), jnp.int32)]
        for leaf, (shape, dtype, weak) in zip(self._flat.form.operands, self._types, strict=True):
            if leaf.axis is not None:
                shape = (rows, *without_axis(shape, leaf.axis))
            types.append(jax.ShapeDtypeStruct(shape, dtype, weak_type=weak))
        try:
            jaxpr, consts = _context.trace_apart(func, types, keep_mesh=self._keep_mesh)
        except TypeError as error:
            self._suggest_static(error)
            raise
        return Trace(rows, jaxpr, consts, results[0])

    def _suggest_static(self, error: TypeError) -> None:
        numbers = [leaf for leaf in self._flat.form.operands if leaf.is_number]
        if numbers and "trace" in str(error).lower():
            names = ", ".join(f"`{leaf.name}`" for leaf in numbers)
            parameters = tuple(dict.fromkeys(leaf.parameter for leaf in numbers))
            error.args = (
                f"{error}\n\nShared numbers are traced: here, {names}. If one sets a shape or "
                f"steers Python code, make it static, as in static_argnames={parameters}.",
            )

    def _compare(self, trace: Trace) -> None:
        first = self.first
        if len(trace.result.outputs) != len(first.result.outputs):
            raise _not_one_per_row("result", "has a structure that changes with the rows")
        avals = zip(first.types, trace.types, strict=True)
        for output, axis, (a, b) in zip(first.result.outputs, self.row_axes, avals, strict=True):
            if b.shape != (*a.shape[:axis], trace.rows, *a.shape[axis + 1 :]):
                problem = (
                    f"has shape {a.shape} for {first.rows} rows and {b.shape} for {trace.rows}"
                )
                raise _not_one_per_row(output.name, problem)
        for a, b in zip(first.result.leaves, trace.result.leaves, strict=False):
            if _leaves.is_number(a) and repr(a) != repr(b):
                problem = f"holds {a} for {first.rows} rows and {b} for {trace.rows}"
                raise _not_one_per_row("result", problem)


def without_axis(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    return tuple(size for i, size in enumerate(shape) if i != axis % len(shape))


def _is_passed_in(constant: Any) -> bool:
    """Whether a closed-over value becomes a shared operand."""
    if isinstance(constant, jax.core.Tracer):
        return isinstance(constant, jax.Array)
    if not isinstance(constant, jax.Array):
        return False
    size = constant.size * constant.dtype.itemsize
    return size >= _LARGE_CONSTANT_BYTES or len(constant.sharding.device_set) > 1
