"""The nanoseconds from which `fit_costs.py` starts, and near which it keeps what the corpus lacks.

XLA's come from timing single operations.
"""

# fmt: off
_LAPACK = {
    "routine": 150, "factor": 0.03, "factor steps": 3, "spectrum": 0.3, "spectrum steps": 50,
}
_XLA = _LAPACK | {
    "call": 12000, "array": 2500, "inner call": 10, "device": 60000, "array on devices": 25000,
    "collective": 15000, "byte": 0.02, "page": 0.5, "scratch page": 0.3, "chunk": 50,
    "chunk byte": 0.04, "joined byte": 0.15, "kernel": 12, "fused": 0.7, "trip": 8, "fork": 8000,
    "library": 700, "stored": 0.01, "second cache": 0.01, "third cache": 0.02, "memory": 0.08,
    "plain": 0.025, "narrow plain": 0.06, "math": 0.45, "narrow math": 0.8, "complex": 0.2,
    "angle": 8, "power": 8, "random": 5, "move": 0.25, "narrow move": 0.3, "masked": 0.1,
    "gather": 0.65, "far gather": 0.5, "scatter": 0.9, "far scatter": 1, "batched scatter": 1.5,
    "fold": 0.1, "short fold": 4, "general fold": 0.9, "window": 0.7, "cumulative": 4, "sort": 14,
    "first few": 3, "fourier": 0.1, "product": 0.03, "thin product": 0.1, "shared matrix": 0.04,
    "vector product": 0.18, "own product": 0.03, "matrices": 100, "small matrices": 300,
    "small stack": 300, "matrix by vector": 0.02, "patches": 5, "callback": 50000,
    "called row": 5000, "hidden instruction": 0.06, "hidden element": 1.2,
}
_ESTIMATED = _LAPACK | {
    "once": 0.5, "shared": 0.1, "latency": 0.25, "packing": 0.1, "total": 2, "scattered total": 0.3,
    "chirp": 0.15, "copied": 1.5, "fold": 0.35, "move": 0.35, "slice": 0.35, "convolution": 0.17,
    "fourier": 0.2, "sort": 0.15, "plain": 0.22, "math": 0.28, "product": 0.38,
}
GUESSES = {
    "xla": _XLA,
    "xla from 0.12": _XLA | {
        "angle": 1.6, "power": 6, "sort": 9, "small matrices": 3, "small stack": 3, "routine": 600,
    },
    # What any kernel costs besides its own code.
    "kernel": {
        "call": 35000, "array": 10000, "inner call": 600, "waking": 25000, "inner waking": 1500,
        "byte": 0.025, "page": 0.15, "callback": 50000, "called row": 5000,
    },
    # The counts of a kernel's code.
    "written": _LAPACK | {
        "float": 0.15, "integer": 0.11, "scalar": 0.06, "access": 0.15, "shuffle": 0.18,
        "division": 1.3, "extremum": 0.7, "gather": 0.5, "library": 20, "wait": 0.3,
        "overlapped": 0.03, "trip": 0.15, "loop": 1, "branch": 0.5, "second cache": 0.008,
        "third cache": 0.02, "memory": 0.06, "lookup in second cache": 0.15,
        "lookup in third cache": 0.6, "lookup in memory": 4,
    },
    # The estimates from a graph.
    "simd": _ESTIMATED | {
        "own factor": 0.15, "own spectrum": 0.2, "sequence": 0.25, "index": 0.6, "idle": 0.08,
        "wait": 0.18, "spill": 0.12, "matrix": 0.01, "matrix spill": 0.1, "transpose": 0.35,
        "sum": 3,
    },
    "row": _ESTIMATED | {
        "own factor": 0.3, "own spectrum": 0.3, "sequence": 3, "gather": 0.45, "scatter": 0.7,
        "scalar": 0.3, "scalar math": 0.4, "array": 0.1, "partition": 1.5, "shuffle": 0.16,
        "matrix": 0.015, "spill": 0.1, "row": 0.3, "sum": 0.9,
    },
}
# These were measured on calls that do nothing else. The corpus says too little about them.
MEASURED = (
    "call", "array", "array on devices", "inner call", "device", "collective", "waking",
    "inner waking", "page",
)
# fmt: on
