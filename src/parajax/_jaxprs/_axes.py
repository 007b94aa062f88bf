"""For each primitive that is known to keep rows apart, the axes along which it does not."""

import numbers
from collections.abc import Callable, Container, Mapping
from typing import Any, TypeAlias

from .._base import _compat
from ._walk import Equation, shape_of

# From an equation's parameters, an operand's place and the operand's rank, to those axes.
AxesRule: TypeAlias = Callable[[Mapping[str, Any], int, int], Container[int]]

ELEMENTWISE = frozenset(
    """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi
    device_put digamma div eq eq_to erf erf_inv erfc erfcx exp exp2 exp2m1 expm1 floor fma fmuladd
    ge gt igamma igamma_grad_a igammac imag integer_pow is_finite layout_constraint le le_to lgamma
    log log10 log1p log2 log2p1 logistic lt lt_to max min mul mulhi name ne neg nextafter
    nonbatchable nondifferentiable_backward nontraceable not one_minus_square optimization_barrier
    or philox2x32 philox4x32 polygamma polynomial population_count pow pvary random_gamma_grad real
    reduce_precision regularized_incomplete_beta rem reshard round rsqrt select_if_vmap select_n
    sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi
    sqrt square stage stop_gradient sub tan tanh tanpi threefry2x32 threefry4x32 xor zeros_like zeta
    """.split()
)
# If one of these touched the rows, their axis would change its size, and that is checked anyway.
_SHAPES = """bitcast_convert_type broadcast_in_dim concatenate dynamic_slice dynamic_update_slice
    expand_dims random_bits random_clone random_fold_in random_gamma random_seed random_split
    random_unwrap random_wrap slice split squeeze stack tile transpose unstack""".split()
_REDUCTIONS = "reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor".split()
_CUMULATIVE = "cumlogsumexp cummax cummin cumprod cumsum".split()
_WINDOWS = """reduce_window reduce_window_max reduce_window_min reduce_window_sum
    select_and_gather_add select_and_scatter_add""".split()
WRITES = ("addupdate", "swap")  # to a mutable array
LAPACK = frozenset(
    """cholesky eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd
    triangular_solve tridiagonal tridiagonal_solve""".split()
)


def _listed(name: str) -> AxesRule:
    def rule(params: Mapping[str, Any], place: int, rank: int) -> list[int]:
        axes = params.get(name, -1)
        listed = axes if isinstance(axes, tuple | list) else [axes]
        return [int(axis) % rank for axis in listed if isinstance(axis, numbers.Integral)]

    return rule


def _window(params: Mapping[str, Any], place: int, rank: int) -> list[int]:
    axes = zip(
        params["window_dimensions"], params["window_strides"], params["padding"], strict=True
    )
    return [
        axis for axis, (*sizes, padding) in enumerate(axes) if (*sizes, *padding) != (1, 1, 0, 0)
    ]


def _triangular_solve(params: Mapping[str, Any], place: int, rank: int) -> Container[int]:
    return [rank - 2, rank - 1] if place == 0 else [rank - 2 if params["left_side"] else rank - 1]


RULES: dict[str, AxesRule] = {
    **dict.fromkeys([*ELEMENTWISE, *_SHAPES], lambda *_: ()),
    **dict.fromkeys([*_REDUCTIONS, "argmax", "argmin"], _listed("axes")),
    **dict.fromkeys([*_CUMULATIVE, "top_k"], _listed("axis")),
    **dict.fromkeys(["rev", "reduce"], _listed("dimensions")),
    # Over the name of an outer `vmap`, these work on each element alone.
    **dict.fromkeys(["pmax", "pmin", "psum", "psum_invariant"], _listed("axes")),
    **dict.fromkeys(["all_gather", "pbroadcast", "ppermute"], lambda *_: ()),
    **dict.fromkeys(_WINDOWS, _window),
    **dict.fromkeys(["CheckpointName", "Frexp", "Ldexp", "freeze", "new_ref"], lambda *_: ()),
    "SearchSorted": lambda params, place, _: [] if place else [params["dimension"]],
    "approx_top_k": _listed("reduction_dimension"),
    "conv_general_dilated": lambda _, __, rank: range(rank),
    "dot_general": lambda params, place, _: params["dimension_numbers"][0][place],
    "fft": lambda params, _, rank: range(rank - len(params["fft_lengths"]), rank),
    "lu_pivots_to_permutation": lambda _, __, rank: [rank - 1],
    "pad": lambda params, *_: [i for i, x in enumerate(params["padding_config"]) if any(x)],
    "sort": _listed("dimension"),
    "triangular_solve": _triangular_solve,
    "tridiagonal_solve": lambda _, place, rank: [rank - 2 if place == 3 else rank - 1],
}


def touched(eqn: Equation, place: int) -> Container[int] | None:
    """The axes of an operand along which `eqn` combines or moves values, or None if unknown."""
    (name, params), rank = _compat.operation(eqn), len(shape_of(eqn.invars[place]))
    if name in RULES:
        return RULES[name](params, place, rank)
    if name in ("get", *WRITES):
        return _compat.indexed_axes(eqn) if place == 0 else ()
    if name in LAPACK:
        stack = max(len(shape_of(x)) for x in eqn.invars) - 2
        return range(stack, rank)
    return None
