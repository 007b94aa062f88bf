"""What a traced function costs: its loops, its bytes and its work for each row."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from .._base import _compat
from . import _dependence, _sizes, _walk
from ._axes import LAPACK
from ._sizes import Sizes
from ._walk import Atom, Equation, Jaxpr, shape_of

# Operations that XLA folds into their neighbours.
_FREE = frozenset(
    """
    bitcast_convert_type broadcast_in_dim convert_element_type copy expand_dims iota random_unwrap
    random_wrap reshape slice split squeeze stop_gradient unstack
    """.split()
)
# Rough costs for one element, in additions.
_COSTS = {
    **dict.fromkeys("exp exp2 expm1 log log1p tanh logistic sin cos tan erf erfc".split(), 8),
    **dict.fromkeys("pow atan2 erf_inv lgamma digamma".split(), 16),
    **dict.fromkeys("random_bits random_split random_fold_in threefry2x32 sort fft".split(), 32),
    **dict.fromkeys("random_gamma igamma igammac regularized_incomplete_beta".split(), 1000),
}
# A guess at the length of a `while_loop`, only to weigh it against the rest of the program.
_WHILE_STEPS = 100
# In additions: what it costs XLA to take a branch for each row, many times over.
_COSTLY_BRANCH = 500


class MainLoop(NamedTuple):
    """The loop that matters most in a program."""

    uneven: bool  # its length depends on the row
    work_per_operation: float  # for one row, in additions
    row_bytes: int  # of the largest value that its body makes
    matrix_bytes: int  # of the largest shared matrix by which it multiplies the rows


@dataclasses.dataclass(frozen=True)
class Cost:
    """What the traced program says about one row."""

    row_bytes: int = 0  # of the largest value
    total_row_bytes: int = 0  # of all values together
    shared_bytes: int = 0  # of the largest matrix that each chunk reads or updates whole
    row_work: float = 0.0  # in additions
    bounded: bool = False  # no loop or callback can make a row take longer than `row_work` says
    calls_out: bool = False  # to Python or other foreign code
    loop: MainLoop | None = None
    matrix_work: int = 0  # of the largest LAPACK call
    matrix_stacks: bool = False  # one row alone makes a large batched LAPACK call
    branches: bool = False  # a single row can skip most of the work

    @property
    def uneven(self) -> bool:
        return self.loop is not None and self.loop.uneven


def read_cost(jaxpr: Jaxpr, sizes: Sizes) -> Cost:
    widest = max((_row_bytes(var, sizes) for var in jaxpr.invars), default=0)
    total = shared = matrix_work = 0
    matrix_stacks, calls_out, bounded = False, False, True
    for eqn in _walk.all_equations(jaxpr):
        name, row_bytes = eqn.primitive.name, [_row_bytes(var, sizes) for var in eqn.outvars]
        total += sum(row_bytes)
        widest = max([widest, *row_bytes])
        shared = max(shared, _shared_matrix_bytes(eqn, sizes))
        calls_out |= _compat.calls_out(eqn)
        bounded &= name != "while" and not calls_out
        if name == "scan":
            bounded &= not sizes.runs_over_rows(eqn)
        if name in LAPACK:
            matrix_work = max(matrix_work, work := _matrix_work(eqn, sizes))
            stacked = math.prod(sizes.row_shape(eqn.invars[0])[:-2]) > 1
            matrix_stacks |= stacked and work > _compat.MATRIX_WORK_LIMIT
    shared = max([shared, *(sizes.bytes(x) for x in jaxpr.outvars if not sizes.of(x))])
    meter = _Meter(sizes)
    _, work_per_row = meter.measure(jaxpr, 1)
    loops, uneven = meter.loops, [entry for entry in meter.loops if entry[1].uneven]
    # An uneven loop sets the chunk unless it is a small part of the work.
    if sum(weight for weight, _ in uneven) * 10 > work_per_row:
        loops = uneven
    weight, loop = max(loops, key=lambda entry: entry[0], default=(0.0, None))
    loop = loop if weight * 10 > work_per_row or loops is uneven else None
    return Cost(
        widest, total, shared, work_per_row, bounded, calls_out, loop, matrix_work, matrix_stacks
    )


def of_row(jaxpr: Jaxpr, mapped: Sequence[bool]) -> Cost:
    """The cost in the trace of one row. What depends on no `mapped` input is done once for all."""
    own = set(map(id, [*itertools.compress(jaxpr.invars, mapped), *jaxpr.outvars]))
    for eqn, operands, results in _dependence.labelled(jaxpr, mapped):
        own.update(map(id, itertools.compress([*eqn.invars, *eqn.outvars], [*operands, *results])))
        if eqn.primitive.name == "while" and any(results):
            own.update(map(id, itertools.compress(_state_of(eqn), [*results, *results])))
    meter = _Meter(_sizes.of_one_row())
    has_costly_branches = meter.measure(jaxpr, 1)[1] * 0.75 < meter.avoidable
    cost = read_cost(jaxpr, _sizes.of_one_row(own))
    return dataclasses.replace(cost, branches=has_costly_branches)


def _state_of(loop: Equation) -> list[Atom]:
    count = len(loop.outvars)
    return [x for inner in _walk.inner_jaxprs(loop) for x in inner.invars[-count:]]


def _row_bytes(atom: Atom, sizes: Sizes) -> int:
    return sizes.bytes(atom) if sizes.of(atom) else 0


def _shared_matrix_bytes(eqn: Equation, sizes: Sizes) -> int:
    """The size of the matrix that a product applies to all rows, or adds them all into."""
    if eqn.primitive.name not in ("dot_general", "conv_general_dilated"):
        return 0
    shared = [x for x in (*eqn.invars, *eqn.outvars) if not sizes.of(x)]
    return sizes.bytes(shared[0]) if len(shared) == 1 and len(shape_of(shared[0])) > 1 else 0


def _matrix_work(eqn: Equation, sizes: Sizes) -> int:
    matrices = [shape for x in eqn.invars if len(shape := sizes.row_shape(x)) >= 2]
    side = max((min(shape[-2:]) for shape in matrices), default=0)
    return side * max((sizes.size(x) for x in eqn.invars if sizes.of(x)), default=0)


class _Meter:
    """Collects a program's loops, each with its work in the whole program."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self.loops: list[tuple[float, MainLoop]] = []
        self.avoidable = 0.0  # the work in costly branches

    def measure(self, jaxpr: Jaxpr, repeats: float) -> tuple[float, float]:
        """The operations of `jaxpr`, which runs `repeats` times, and its work for one row."""
        operations = work = 0.0
        for eqn in jaxpr.eqns:
            name, inner = eqn.primitive.name, _walk.inner_jaxprs(eqn)
            if not inner or name.startswith(("scatter", "reduce")):
                operations += name not in _FREE
                work += self._work(eqn)
                continue
            steps = _WHILE_STEPS if name == "while" else 1
            if name == "scan" and not self._sizes.runs_over_rows(eqn):
                steps = eqn.params["length"]
            parts = [self.measure(part, repeats * steps) for part in inner]
            step_operations, step_work = map(sum, zip(*parts, strict=True))
            operations += steps * step_operations
            work += steps * step_work
            if name == "cond" and step_work > _COSTLY_BRANCH:
                self.avoidable += repeats * (step_work - min(part[1] for part in parts))
            if name in _walk.LOOPS and step_work:
                body = [e for part in inner for e in _walk.all_equations(part)]
                widest = max(
                    (_row_bytes(x, self._sizes) for e in body for x in e.outvars), default=0
                )
                uneven = name == "while" and self._length_depends_on_rows(eqn)
                matrix = max(_shared_matrix_bytes(e, self._sizes) for e in body)
                loop = MainLoop(uneven, step_work / max(step_operations, 1), widest, matrix)
                self.loops.append((repeats * steps * step_work, loop))
        return operations, work

    def _work(self, eqn: Equation) -> float:
        name, sizes = eqn.primitive.name, self._sizes
        own = [sizes.size(x) for x in (*eqn.invars, *eqn.outvars) if sizes.of(x)]
        if name in _FREE or not own:
            return 0
        if name == "dot_general":
            shape, contracted = (
                sizes.row_shape(eqn.invars[0]),
                eqn.params["dimension_numbers"][0][0],
            )
            return sizes.size(eqn.outvars[0]) * math.prod(shape[axis] for axis in contracted)
        if name == "conv_general_dilated":
            features = sizes.row_shape(eqn.invars[1])[eqn.params["dimension_numbers"].rhs_spec[0]]
            return sizes.size(eqn.outvars[0]) * sizes.size(eqn.invars[1]) / max(features, 1)
        if name in LAPACK:
            return 8 * _matrix_work(eqn, sizes)
        if "window_dimensions" in eqn.params:
            windows = own[0] if name.startswith("select_and_scatter") else own[-1]
            return max(*own, windows * math.prod(eqn.params["window_dimensions"]))
        if name in ("gather", "dynamic_slice"):
            return sizes.size(eqn.outvars[0])
        return max(own) * _COSTS.get(name, 1)

    def _length_depends_on_rows(self, eqn: Equation) -> bool:
        """Whether a `while` equation's condition reads rows, directly or through its state."""
        cond, body = (eqn.params[name].jaxpr for name in ("cond_jaxpr", "body_jaxpr"))
        first, second = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
        needed = _walk.needed_inputs(cond, [True])
        read = needed[first:]
        used = [x for x, keep in zip(cond.invars, needed, strict=True) if keep]
        while not any(map(self._sizes.of, used)):
            needed = _walk.needed_inputs(body, read)
            used = [x for x, keep in zip(body.invars, needed, strict=True) if keep]
            more = list(map(operator.or_, read, needed[second:]))
            if more == read:
                return any(map(self._sizes.of, used))
            read = more
        return True
