"""Operations that are written in terms of others, and so need no rule of their own."""

import math
from collections.abc import Sequence

import numpy as np

from .._ir._graph import BOOL, I32, Op, Region, Type
from .._ir._indices import WINDOW_ATTRIBUTES
from .._ir._terms import Rewriter, Rule, Term, add, combining, iota
from ._fourier import fft
from ._generators import rng_bit_generator, threefry2x32


def expand(graph: Region) -> Region:
    def rule(rewriter: Rewriter, op: Op, inputs: list[Term]) -> Sequence[Term] | None:
        return EXPANSIONS[op.name](rewriter, op, inputs) if op.name in EXPANSIONS else None

    return Rewriter(rule).run(graph) if any(op.name in EXPANSIONS for op in graph.walk()) else graph


def _approx_top_k(rewriter: Rewriter, op: Op, inputs: list[Term]) -> list[Term]:
    """Expand `approx_top_k`.

    On a CPU it is exact. The largest are those of `top_k`, and the least those of `sort`.
    """
    writer, arrays, axis = rewriter.writer, inputs[:2], op["reduction_dim"]
    direction = op.regions[0].ops[-1]["direction"]
    with writer.region([Type((), x.dtype) for x in arrays for _ in range(2)]) as order:
        a, b = (Term(writer, x) for x in order.params[:2])
        if direction == "LT":  # both zeros are equal, and any NaN comes last
            a, b = (x.compare("EQ", 0)("select", x.like(0), x) for x in (a, b))
            a, b = (x.compare("NE", x)("select", x.like(np.nan), x) for x in (a, b))
        order.results = [a("compare", b, dtype=BOOL, direction=direction, total_order=True).value]
    types = [Type(x.shape, x.dtype) for x in arrays]
    ordered = add("sort", arrays, types, [order], dimension=axis, is_stable=True)
    return [x.part(axis, 0, op.shape[axis]) for x in ordered]


def _select_and_scatter(rewriter: Rewriter, op: Op, inputs: list[Term]) -> list[Term]:
    """Find the place that each window selects, and scatter the source to those places."""
    writer, (x, source, start), (select, combine) = rewriter.writer, inputs, op.regions
    size, count = math.prod(x.shape), math.prod(source.shape)
    with writer.region([Type((), x.dtype), Type((), I32)] * 2) as choose:
        best, best_place, new, new_place = choose.params
        (stays,) = rewriter.inline(select, [best, new])
        stays = writer.apply("and", stays, Term(writer, best_place).compare("GE", 0).value)
        pairs = (best, new), (best_place, new_place)
        choose.results = [writer.apply("select", stays, *pair) for pair in pairs]
    numbers = iota(writer, size, I32).reshape(*x.shape)
    _, places = add(
        "reduce_window",
        [x, numbers, x.like(0), numbers.like(-1)],
        [Type(source.shape, x.dtype), Type(source.shape, I32)],
        [choose],
        **op.attributes,
    )
    (line,) = add(
        "scatter",
        [start.spread((size,)), places.reshape(count), source.reshape(count)],
        [Type((size,), start.dtype)],
        [rewriter.copy(combine)],
        update_window_dims=(),
        inserted_window_dims=(0,),
        input_batching_dims=(),
        scatter_indices_batching_dims=(),
        scattered_dims_to_operand_dims=(0,),
        index_vector_dim=1,
    )
    return [line.reshape(*op.shape)]


def _gtsv(rewriter: Rewriter, op: Op, inputs: list[Term]) -> list[Term]:
    """Expand a tridiagonal solve.

    JAX reads the solution and the status, and not what LAPACK leaves in the bands.
    """
    *bands, b = inputs
    band = Type(bands[0].shape, b.dtype)
    if 0 in b.shape:
        return [*inputs, Term(b.writer, b.writer.constant(np.zeros(*op.types[-1])))]
    types = [band, band._replace(dtype=BOOL), band, band, band, op.types[-1]]
    *factored, info = add("gttrf", bands, types)
    return [*bands, *add("gttrs", [b, *factored], [Type(b.shape, b.dtype)]), info]


def _scattered_sum(start: Term, places: Term, updates: Term) -> Term:
    """`start.at[places].add(updates)`."""
    region = combining(start, "add")
    values = tuple(range(1, len(start.shape))), (0,), (), (), (0,)
    layout = dict(zip(WINDOW_ATTRIBUTES["scatter"], values, strict=True))
    types = [Type(start.shape, start.dtype)]
    return add("scatter", [start, places, updates], types, [region], index_vector_dim=1, **layout)[
        0
    ]


def _csr_product(rewriter: Rewriter, op: Op, inputs: list[Term]) -> list[Term]:
    """Find the row of each entry, which a loop does only once, and add the products up by row."""
    entries, starts, columns, x = inputs
    (count,), rows = entries.shape, op.shape[0]
    zeros = entries.like(0).spread(op.shape)
    if not count or not math.prod(x.shape):
        return [zeros]
    marks = _scattered_sum(
        starts.like(0).spread((count,)), starts.part(0, 1, rows + 1), starts.like(1).spread((rows,))
    )
    region = combining(marks, "add")
    window = {"window_dimensions": (count,), "padding": (count - 1, 0)}
    (places,) = add(
        "reduce_window", [marks, marks.like(0)], [Type((count,), marks.dtype)], [region], **window
    )
    values = tuple(range(1, len(x.shape))), (0,), (), (), (0,)
    layout = dict(zip(WINDOW_ATTRIBUTES["gather"], values, strict=True))
    shape, sizes = (count, *x.shape[1:]), (1, *x.shape[1:])
    (read,) = add(
        "gather",
        [x, columns],
        [Type(shape, x.dtype)],
        index_vector_dim=1,
        slice_sizes=sizes,
        **layout,
    )
    return [_scattered_sum(zeros, places, (entries.spread(shape, 0) * read).reshape(*shape))]


EXPANSIONS: dict[str, Rule] = {
    "approx_top_k": _approx_top_k,
    "csr_product": _csr_product,
    "fft": fft,
    "gtsv": _gtsv,
    "rng_bit_generator": rng_bit_generator,
    "select_and_scatter": _select_and_scatter,
    "threefry2x32": threefry2x32,
}
