"""Sorts, sparse products, histograms and a warp, against NumPy, SciPy and `jit(vmap)`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.ndimage
import scipy.sparse
from corpus.losses import swirl
from jax.experimental import sparse
from timing import check_agreement, milliseconds, print_table, race, ratio

import parajax

LENGTH, SIDE = 10**6, 10**5
random = np.random.default_rng(0)


def _numbers(*shape, dtype=np.float32):
    return random.standard_normal(shape).astype(dtype)


def _matrix():
    places = random.integers(0, SIDE, (2, LENGTH), np.int32)
    return scipy.sparse.coo_array((_numbers(LENGTH), tuple(places)), (SIDE, SIDE))


def _by_segments(x, entries, rows, columns):
    return jax.ops.segment_sum(entries * x[columns], rows, SIDE)


def _product(in_order):
    matrix = _matrix().tocsr() if in_order else _matrix()
    listed = matrix.tocoo()
    return _by_segments, matrix.dot, _numbers(1, SIDE), listed.data, listed.row, listed.col


def _bcsr_product():
    matrix = _matrix().tocsr()

    def row(x, *arrays):
        return sparse.BCSR(arrays, shape=matrix.shape) @ x

    return row, matrix.dot, _numbers(1, SIDE), matrix.data, matrix.indices, matrix.indptr


def _warp():
    places = np.clip(np.asarray(swirl(768)), 0, 767)
    peer = functools.partial(scipy.ndimage.map_coordinates, coordinates=places, order=1)
    return (
        functools.partial(jax.scipy.ndimage.map_coordinates, order=1),
        peer,
        _numbers(3, 768, 768),
        places,
    )


def _search():
    edges = np.sort(_numbers(SIDE))
    return (
        lambda x, edges: jnp.searchsorted(edges, x),
        edges.searchsorted,
        _numbers(1, LENGTH),
        edges,
    )


def _alike(name, make, **options):
    return lambda: (*(functools.partial(getattr(x, name), **options) for x in (jnp, np)), make())


def _histogram():
    edges = np.linspace(-4, 4, 129, dtype=np.float32)
    return (
        lambda x: jnp.histogram(x, edges)[0],
        lambda x: np.histogram(x, 128, (-4, 4))[0],
        _numbers(1, LENGTH),
    )


# Each gives the function of a row, its peer, the rows, and what they share.
JOBS = {
    "sort": _alike("sort", lambda: _numbers(1, LENGTH)),
    "sort, float64": _alike("sort", lambda: _numbers(1, LENGTH, dtype=float)),
    "argsort": _alike("argsort", lambda: random.permutation(LENGTH).astype(np.float32)[None]),
    "cumsum": _alike("cumsum", lambda: 1 + _numbers(1, LENGTH) ** 2),
    "searchsorted": _search,
    "histogram": _histogram,
    "product in CSR order": functools.partial(_product, True),
    "the same as a BCSR": _bcsr_product,
    "product in random order": functools.partial(_product, False),
    "warp of 3 channels": _warp,
}


def _measure(name):
    row, peer, rows, *shared = JOBS[name]()
    arguments, in_axes = list(map(jnp.asarray, (rows, *shared))), (0, *[None] * len(shared))
    ours = parajax.vmap(row, in_axes)
    runs = {
        "parajax": functools.partial(ours, *arguments),
        "jit(vmap)": functools.partial(jax.jit(jax.vmap(row, in_axes)), *arguments),
        "peer": lambda: list(map(peer, rows)),
    }
    for label in ("parajax", "jit(vmap)"):
        check_agreement(f"{label} on {name}", runs[label](), np.stack(runs["peer"]()), 1e-3)
    times = race(runs, budget=1, once_over=0.1)
    gains = (ratio(times, rival, "parajax") for rival in ("jit(vmap)", "peer"))
    return [name, ours.plan(*arguments).engine, milliseconds(times["parajax"]), *gains]


def main():
    table = []
    for name in JOBS:
        with jax.enable_x64(name.endswith("float64")):
            table.append(_measure(name))
    print("Times as fast as each rival.")
    print_table(["Job", "Engine", "ms", "jit(vmap)", "NumPy or SciPy"], table)
