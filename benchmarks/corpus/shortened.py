"""The workloads of the other benchmarks, with fewer rows or fewer steps."""

from functools import partial

from few_rows import FEW_ROWS
from fields import FIFTEEN
from solvers import SOLVERS
from timing import check_agreement
from unseen import UNSEEN
from workloads import first_rows

from .program import Program, gradient_of_mean, in_float64, mapped

WORKLOADS = {**FIFTEEN, **SOLVERS, **UNSEEN}
# Rows are taken at a stride, so that they differ as much as those of the whole batch.
STRIDES = {
    "Lorenz": 4,
    "Metropolis": 2,
    "kernel density": 12,
    "Mandelbrot": 23,
    "Van der Pol": 8,
    "gradient norms": 16,
    "heavy tail": 50,
    "Kepler's equation": 3,
    "Asian option": 20,
    "epidemic": 3,
    "power spectra": 4,
    "Gaussian process": 6,
    "molecular forces": 10,
    "heat equation": 6,
    "stiff kinetics": 125,
    "peak fits": 6,
    "Kalman filter": 20,
    "ODE gradient": 3,
    "bootstrap": 5,
    "alignment": 25,
    "ray marching": 71,
    "qubits": 16,
}
# The workload, its rows and its steps. "hierarchy" takes too long to compile.
FEW = [
    ("chains", 4, 30),
    ("recurrent net", 1, 10_000),
    ("recurrent net", 12, 2000),
    ("Burgers", 4, 5000),
    ("plate", 1, 500),
    ("cluster", 4, 100),
    ("planets", 12, 300),
    ("smoother", 1, 200),
]


def many(name: str) -> Program:
    workload = WORKLOADS[name]()
    workload = workload._replace(batch=workload.batch[:: STRIDES.get(name, 1)])
    if workload.weights is not None:
        return gradient_of_mean(workload.row, workload.weights, workload.batch)

    def check(label, actual, expected):
        check_agreement(label, actual, expected, workload.tolerance, workload.checked_rows())

    return mapped(workload.short_row or workload.row, workload.batch)._replace(check=check)


def few(name: str, rows: int, steps: int) -> Program:
    long = FEW_ROWS[name]()
    program = mapped(long.row(steps), first_rows(long.batch, rows), tolerance=1e-2)
    if steps <= long.checked:
        return program

    def check_start(label, actual, expected):
        """A chain returns each step, and rounding decides the later ones."""
        program.check(label, actual[:, : long.checked], expected[:, : long.checked])

    return program._replace(check=check_start)


PROGRAMS = {
    **{name: partial(many, name) for name in WORKLOADS},
    "stiff kinetics": partial(in_float64, many, "stiff kinetics"),
    **{f"{name} x {rows}": partial(few, name, rows, steps) for name, rows, steps in FEW},
}
