"""The table of rules: for each operation, the function that writes its code."""

from .._emitter import Rule
from .._operations import ELEMENTWISE
from . import (
    _control,
    _convolution,
    _elementwise,
    _fourier,
    _indexing,
    _linalg,
    _products,
    _reductions,
    _shapes,
    _sorting,
    _spectral,
    _tridiagonal,
)

RULES: dict[str, Rule] = {
    **dict.fromkeys(sorted(ELEMENTWISE), _elementwise.rule),
    "bitcast_convert": _elementwise.bitcast_convert,
    "broadcast_in_dim": _shapes.broadcast_in_dim,
    "concatenate": _shapes.concatenate,
    "constant": _shapes.constant,
    "iota": _shapes.iota,
    "pad": _shapes.pad,
    "reshape": _shapes.reshape,
    "reverse": _shapes.reverse,
    "slice": _shapes.slice_,
    "transpose": _shapes.transpose,
    "dynamic_slice": _indexing.dynamic_slice,
    "dynamic_update_slice": _indexing.dynamic_update_slice,
    "gather": _indexing.gather,
    "scatter": _indexing.scatter,
    "reduce": _reductions.reduce,
    "reduce_window": _reductions.reduce_window,
    "sum_of_products": _reductions.reduce,
    "sort": _sorting.sort,
    "convolution": _convolution.convolution,
    "dot_general": _products.dot_general,
    "butterflies": _fourier.butterflies,
    "case": _control.case,
    "fail": _control.fail,
    "while": _control.while_,
    "geqrf": _linalg.routine(_linalg.qr),
    "gesdd": _linalg.routine(_spectral.svd, workspace=_spectral.svd_workspace),
    "getrf": _linalg.routine(_linalg.lu),
    "gttrf": _tridiagonal.gttrf,
    "gttrs": _tridiagonal.gttrs,
    "orgqr": _linalg.routine(_linalg.form_q, workspace=lambda *sides: [sides]),
    "ormqr": _linalg.routine(_linalg.apply_q, overwritten=2),
    "potrf": _linalg.routine(_linalg.cholesky, by_columns=lambda op: op["uplo"] == ord("L")),
    "syevd": _linalg.routine(_spectral.eigh, workspace=lambda *sides: [sides]),
    "trsm": _linalg.routine(
        _linalg.triangular_solve, overwritten=1, by_columns=lambda op: op["side"] == ord("R")
    ),
}
