"""Which of LAPACK's routines the compiler writes itself, and which it calls."""

import math

from ..._jaxprs._guesses import factorization_counts
from .._ir._graph import Op

# The smallest matrices on which LAPACK is faster than our own code, if that has its lanes along
# one matrix and if it has a matrix in each lane.
_LEAST_CALLED = {
    **dict.fromkeys(("geqrf", "orgqr", "ormqr"), (256, 48)),
    "gesdd": (6, 20),
    "getrf": (48, 48),
    "potrf": (160, 256),
    "syevd": (6, 24),
    "trsm": (384, 48),
}
_SPECTRA = {"syevd": 1, "gesdd": 2, "gesvd": 2, "geev": 3, "gees": 3}  # each with its effort
_FACTORS = {"potrf": 1 / 3, "trsm": 1, "getrf": 2 / 3}  # and 2 for those with reflectors


def calls_lapack(op: Op, varying: bool) -> bool:
    """Whether a routine is called. The number of lanes has no say, so the bits do not vary."""
    if not op.attributes.get("reaches_lapack"):
        return False
    if op.name not in _LEAST_CALLED or op.attributes.get("shows_signs"):
        return True
    # With few right-hand sides, copying the matrix takes as long as the solve.
    side = min(
        min(shape[-2:])
        for shape in (op.shapes[0], op.shapes[-1])
        if len(shape) == len(op.shapes[0])
    )
    return side >= _LEAST_CALLED[op.name][varying]


def lapack_counts(op: Op) -> dict[str, float]:
    """What LAPACK does for the whole stack."""
    shape, is_complex = op.shapes[0], op.attributes.get("parts", [1])[0] > 1
    size = max(math.prod(x) for x in op.shapes)
    work = math.prod(op.shape) * shape[-1] if op.name == "trsm" else size * min(shape[-2:])
    effort = _SPECTRA.get(op.name) or _FACTORS.get(op.name, 2)
    effort *= (0.4 if op.attributes.get("vectors") is False else 1) * (3 if is_complex else 1)
    return factorization_counts(
        math.prod(shape[:-2]),
        min(shape[-2:]),
        work * effort,
        op.inputs[0].dtype.itemsize,
        op.name in _SPECTRA,
    )
