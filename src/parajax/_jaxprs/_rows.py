"""Finding operations through which one row's result depends on the rest of the batch."""

import itertools
import linecache
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from .._base._messages import is_library_file
from . import _walk
from ._walk import row_axes, shape_of


class RowMixingWarning(UserWarning):
    """A function combines different rows, so its result depends on how the batch is split.

    `x - x.mean(0)` is such a function: each chunk would subtract its own mean. Compute the mean
    outside, and pass it as a shared argument.
    """


# For each primitive, the parameter that lists the axes along which it combines or moves values.
_AXES_PARAMETER = {
    **dict.fromkeys(("reduce_sum", "reduce_prod", "reduce_max", "reduce_min"), "axes"),
    **dict.fromkeys(("argmax", "argmin"), "axes"),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis"),
    **dict.fromkeys(("sort", "concatenate"), "dimension"),
    **dict.fromkeys(("rev", "reduce"), "dimensions"),
    **dict.fromkeys(("split", "unstack", "top_k"), "axis"),
}
_INDEXING = ("gather", "scatter", "dynamic_slice", "dynamic_update_slice")


def find_mixing(jaxpr: Any, probe: int) -> dict[str, str]:
    """Describe each mixing operation in a trace for `probe` rows, by its place in the source."""
    found: dict[str, str] = {}
    for operation, eqn in _search(jaxpr, probe, None, steering=False):
        place = source_info_util.summarize(eqn.source_info)
        found.setdefault(place, f"`{operation}` at {_quote(place)}")
    return found


def _quote(place: str) -> str:
    match = re.match(r"(.+?):(\d+)(?::\d+)?(?: \(.*\))?$", place)
    if match is None:
        return place or "an unknown line"
    line = linecache.getline(match[1], int(match[2])).strip()
    return f"{match[1]}:{match[2]}" + (f" ({line})" if line else "")


def _search(
    jaxpr: Any, probe: int, used: Sequence[bool] | None, *, steering: bool
) -> Iterator[tuple[str, Any]]:
    """Yield operations with the equation to blame. With `steering`, integers are not data."""
    live = _walk.live_variables(jaxpr, used)
    data = set() if steering else _data_variables(jaxpr, live)
    pieces = _joined_pieces(jaxpr, probe)
    for eqn in jaxpr.eqns:
        if live.isdisjoint(eqn.outvars):
            continue
        name = eqn.primitive.name
        is_data = not data.isdisjoint(eqn.outvars)
        callee = _walk.called_jaxpr(eqn)
        if name == "parallelize" or (callee and callee.debug_info.func_name == "parallelize"):
            # A nested call has been checked already, so only its reductions can mix these rows.
            results = (var for var in eqn.outvars if var in live)
            if any(0 in row_axes(x, probe) for x in eqn.invars) and not all(
                row_axes(var, probe) for var in results
            ):
                yield "parallelize", eqn
            continue
        if _mixes(eqn, probe, is_data) and not _is_put_back(eqn, probe, pieces):
            yield name, eqn
        is_call = callee is not None
        for inner in _walk.inner_jaxprs(eqn):
            inner_used = _walk.used_outputs(eqn, live) if is_call else None
            for operation, cause in _search(
                inner, probe, inner_used, steering=not (is_call and is_data)
            ):
                # JAX caches the traces of its own functions, with their first caller's line.
                if not is_library_file(inner.debug_info.func_src_info.partition(" at ")[2]):
                    yield operation, cause
                elif (outer := eqn.params.get("name", "_")).startswith("_"):
                    yield operation, eqn
                else:
                    yield outer, eqn


def _data_variables(jaxpr: Any, live: set[Any]) -> set[Any]:
    """The variables that reach an output other than as an index or a loop bound."""
    data = live.intersection(_walk.variables(jaxpr.outvars))
    for eqn in reversed(jaxpr.eqns):
        name = eqn.primitive.name
        if not data.isdisjoint(eqn.outvars) and name not in ("while", "cond"):
            indexes = name.startswith(_INDEXING) or _indexes_inside(eqn)
            data.update(_walk.variables(eqn.invars[:1] if indexes else eqn.invars))
    return data


def _indexes_inside(eqn: Any) -> bool:
    inner = (e for jaxpr in _walk.inner_jaxprs(eqn) for e in _walk.all_equations(jaxpr))
    return any(e.primitive.name.startswith(_INDEXING) for e in inner)


def _joined_pieces(jaxpr: Any, probe: int) -> set[tuple[int, int]]:
    """The runs of rows, as starts and stops, from which `jaxpr` puts a whole batch together."""
    pieces: set[tuple[int, int]] = set()
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in ("stack", "concatenate"):
            axis = eqn.params.get("dimension", eqn.params.get("axis"))
            if shape_of(eqn.outvars[0])[axis] != probe:
                continue
            stacked = eqn.primitive.name == "stack"
            sizes = [1 if stacked else shape_of(x)[axis] for x in eqn.invars]
            if len(sizes) > 2 and len(jaxpr.eqns) > probe:  # JAX joins long lists in stages
                sizes = [1] * probe
            pieces.update(itertools.pairwise(itertools.accumulate(sizes, initial=0)))
    return pieces


def _is_put_back(eqn: Any, probe: int, pieces: set[tuple[int, int]]) -> bool:
    """Whether `eqn` takes out rows that return to their place, as in `lax.map` or a Python loop."""
    name, axes = eqn.primitive.name, row_axes(eqn.invars[0], probe) if eqn.invars else set()
    if name == "slice":
        spans = zip(eqn.params["start_indices"], eqn.params["limit_indices"], strict=True)
        return all(span in pieces for axis, span in enumerate(spans) if axis in axes)
    if name == "split":
        return (
            set(itertools.pairwise(itertools.accumulate(eqn.params["sizes"], initial=0))) <= pieces
        )
    return name in ("dynamic_slice", "unstack") and len(pieces) >= probe


def _mixes(eqn: Any, probe: int, is_data: bool) -> bool:
    name, params = eqn.primitive.name, eqn.params
    if not eqn.outvars:
        return False
    if name == "iota":  # a row's position in its chunk
        return is_data and params["dimension"] in row_axes(eqn.outvars[0], probe)
    if name == "random_bits":  # one key for the whole batch
        return any(size and size % probe == 0 for size in params["shape"])
    if name in ("div", "mul") and any(_is_row_count(x, probe) for x in eqn.invars):
        return True
    if name == "scan":
        (body,) = _walk.inner_jaxprs(eqn)
        pairs = zip(eqn.outvars, body.outvars, strict=True)
        carries = [b for a, b in pairs if shape_of(a) == shape_of(b) and _is_inexact(b)]
        return bool(carries) and params["length"] > 0 and params["length"] % probe == 0
    axes = row_axes(eqn.invars[0], probe) if eqn.invars else set()
    if name.startswith(("reduce_", "arg")) and not (is_data or _is_inexact(eqn.invars[0])):
        return False  # batched loops reduce their counters and flags to know when to stop
    if name == "concatenate":
        axes = axes.union(*(row_axes(x, probe) for x in eqn.invars))
    return bool(axes) and not axes.isdisjoint(_touched_axes(eqn))


def _touched_axes(eqn: Any) -> list[int]:
    """The axes of the first operand along which `eqn` combines, moves or picks values."""
    name, params = eqn.primitive.name, eqn.params
    before = shape_of(eqn.invars[0])
    if name in _AXES_PARAMETER:
        listed = np.atleast_1d(params.get(_AXES_PARAMETER[name], -1))
        return [int(axis) % len(before) for axis in listed]
    if name == "dot_general":
        return list(params["dimension_numbers"][0][0])
    if name in ("slice", "dynamic_slice", "pad"):
        return [i for i, size in enumerate(shape_of(eqn.outvars[0])) if size != before[i]]
    if name == "gather":
        indexed = params["dimension_numbers"].start_index_map
        # With several indices, one is usually the row's own, as in `x[arange(n), i]`.
        return [i for i in indexed if len(indexed) == 1 and params["slice_sizes"][i] < before[i]]
    if name.startswith("reduce_window"):
        return [i for i, size in enumerate(params["window_dimensions"]) if size > 1]
    if name == "fft":
        return list(range(len(before) - len(params["fft_lengths"]), len(before)))
    if name == "conv_general_dilated":
        return list(params["dimension_numbers"].lhs_spec[2:])
    return []


def _is_inexact(atom: Any) -> bool:
    return bool(jnp.issubdtype(atom.aval.dtype, jnp.inexact))


def _is_row_count(atom: Any, probe: int) -> bool:
    if not isinstance(atom, Literal) or shape_of(atom) or not jnp.isrealobj(atom.val):
        return False
    return _is_inexact(atom) and 0 < float(atom.val) < 2**24 and float(atom.val) % probe == 0
