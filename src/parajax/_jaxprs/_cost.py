"""What a traced function costs: its loops, its bytes and its work for each row."""

import math
from typing import Any

from .._core._plan import Facts, Loop
from . import _walk
from ._walk import bytes_of, row_axes, shape_of, size_of

# Operations that XLA folds into their neighbours.
_FREE = frozenset(
    [
        "broadcast_in_dim",
        "reshape",
        "squeeze",
        "expand_dims",
        "convert_element_type",
        "slice",
        "iota",
        "copy",
        "stop_gradient",
        "random_wrap",
        "random_unwrap",
        "bitcast_convert_type",
        "split",
        "unstack",
    ]
)
# Rough costs for one element, in additions.
_COSTS = {
    **dict.fromkeys(
        [
            "exp",
            "exp2",
            "expm1",
            "log",
            "log1p",
            "tanh",
            "logistic",
            "sin",
            "cos",
            "tan",
            "erf",
            "erfc",
        ],
        8,
    ),
    **dict.fromkeys(["pow", "atan2", "erf_inv", "lgamma", "digamma"], 16),
    **dict.fromkeys(
        ["random_bits", "random_split", "random_fold_in", "threefry2x32", "sort", "fft"], 32
    ),
}
_LAPACK = frozenset(
    [
        "cholesky",
        "eig",
        "eigh",
        "geqp3",
        "geqrf",
        "hessenberg",
        "householder_product",
        "lu",
        "ormqr",
        "qr",
        "schur",
        "svd",
        "triangular_solve",
        "tridiagonal",
        "tridiagonal_solve",
    ]
)
# A guess at the length of a `while_loop`, only to weigh it against the rest of the program.
_WHILE_STEPS = 100


def read_facts(jaxpr: Any, probe: int) -> Facts:
    """Read the facts from a trace for `probe` rows."""
    widest = max((_row_bytes(var, probe) for var in jaxpr.invars), default=0)
    total = shared = matrix_work = 0
    matrix_stacks = False
    for eqn in _walk.all_equations(jaxpr):
        sizes = [_row_bytes(var, probe) for var in eqn.outvars]
        total += sum(sizes)
        widest = max([widest, *sizes])
        shared = max(shared, _shared_matrix_bytes(eqn, probe))
        if eqn.primitive.name in _LAPACK:
            work = math.ceil(_matrix_work(eqn) / probe)
            matrix_work = max(matrix_work, work)
            stacked = math.prod(shape_of(eqn.invars[0])[:-2]) > probe
            matrix_stacks |= stacked and work > Facts.MATRIX_WORK_LIMIT
    shared = max([shared, *(bytes_of(x) for x in jaxpr.outvars if not row_axes(x, probe))])
    loops: list[tuple[float, Loop]] = []
    _, work_per_row = _measure(jaxpr, probe, 1, loops)
    uneven = [entry for entry in loops if entry[1].uneven]
    # An uneven loop sets the chunk unless it is a small part of the work.
    if sum(weight for weight, _ in uneven) * 10 > work_per_row:
        loops = uneven
    weight, loop = max(loops, key=lambda entry: entry[0], default=(0.0, None))
    return Facts(
        row_bytes=widest,
        total_row_bytes=total,
        shared_bytes=shared,
        row_work=work_per_row,
        loop=loop if weight * 10 > work_per_row or loops is uneven else None,
        matrix_work=matrix_work,
        matrix_stacks=matrix_stacks,
    )


def _row_bytes(atom: Any, probe: int) -> int:
    return bytes_of(atom) // probe if row_axes(atom, probe) else 0


def _shared_matrix_bytes(eqn: Any, probe: int) -> int:
    """The size of the matrix that a product applies to all rows, or adds them all into."""
    if eqn.primitive.name not in ("dot_general", "conv_general_dilated"):
        return 0
    shared = [x for x in (*eqn.invars, *eqn.outvars) if not row_axes(x, probe)]
    return bytes_of(shared[0]) if len(shared) == 1 and len(shape_of(shared[0])) > 1 else 0


def _matrix_work(eqn: Any) -> int:
    matrices = [shape for x in eqn.invars if len(shape := shape_of(x)) >= 2]
    side = max((min(shape[-2:]) for shape in matrices), default=0)
    return side * max(map(size_of, eqn.invars))


def _measure(
    jaxpr: Any, probe: int, repeats: float, loops: list[tuple[float, Loop]]
) -> tuple[float, float]:
    """Count the operations of `jaxpr` and its work for one row, and collect its loops.

    Each loop comes with its work in the whole program, in which `jaxpr` runs `repeats` times.
    """
    operations = work = 0.0
    for eqn in jaxpr.eqns:
        name, inner = eqn.primitive.name, _walk.inner_jaxprs(eqn)
        if not inner or name.startswith(("scatter", "reduce")):
            operations += name not in _FREE
            work += _work(eqn, probe)
            continue
        steps = eqn.params["length"] if name == "scan" else _WHILE_STEPS if name == "while" else 1
        parts = [_measure(part, probe, repeats * steps, loops) for part in inner]
        step_operations, step_work = map(sum, zip(*parts, strict=True))
        operations += steps * step_operations
        work += steps * step_work
        if name in _walk.LOOPS and step_work:
            body = [e for part in inner for e in _walk.all_equations(part)]
            widest = max(_row_bytes(var, probe) for e in body for var in e.outvars)
            uneven = name == "while" and _length_depends_on_rows(eqn, probe)
            matrix = max(_shared_matrix_bytes(e, probe) for e in body)
            loop = Loop(uneven, step_work / max(step_operations, 1), widest, matrix)
            loops.append((repeats * steps * step_work, loop))
    return operations, work


def _work(eqn: Any, probe: int) -> float:
    name = eqn.primitive.name
    sizes = [size_of(x) for x in (*eqn.invars, *eqn.outvars) if row_axes(x, probe)]
    if name in _FREE or not sizes:
        return 0
    if name == "dot_general":
        contracted = eqn.params["dimension_numbers"][0][0]
        length = math.prod(shape_of(eqn.invars[0])[axis] for axis in contracted)
        return size_of(eqn.outvars[0]) * length / probe
    if name == "conv_general_dilated":
        features = shape_of(eqn.invars[1])[eqn.params["dimension_numbers"].rhs_spec[0]]
        return size_of(eqn.outvars[0]) * size_of(eqn.invars[1]) / max(features, 1) / probe
    if name in _LAPACK:
        return 8 * _matrix_work(eqn) / probe
    if name in ("gather", "dynamic_slice"):
        return size_of(eqn.outvars[0]) / probe
    return max(sizes) * _COSTS.get(name, 1) / probe


def _length_depends_on_rows(eqn: Any, probe: int) -> bool:
    """Whether a `while` equation's condition reads rows, directly or through its state."""
    cond, body = (eqn.params[name].jaxpr for name in ("cond_jaxpr", "body_jaxpr"))
    live = _walk.live_variables(cond)
    read = [var in live for var in cond.invars[eqn.params["cond_nconsts"] :]]
    while not any(row_axes(var, probe) for var in live):
        live = _walk.live_variables(body, read)
        state = body.invars[eqn.params["body_nconsts"] :]
        more = [before or var in live for before, var in zip(read, state, strict=True)]
        if more == read:
            return any(row_axes(var, probe) for var in live)
        read = more
    return True
