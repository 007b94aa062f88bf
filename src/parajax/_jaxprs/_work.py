"""The work that XLA does on a CPU for one equation, in the kinds that the cost model prices."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ._axes import ELEMENTWISE, LAPACK
from ._guesses import Counts, cache_level, factorization_counts
from ._sizes import Sizes
from ._walk import Atom, Equation

_FREE = frozenset(
    """
    bitcast_convert_type copy empty empty2 empty_ref expand_dims freeze from_edtype imag iota name
    new_ref optimization_barrier platform_index pvary random_clone random_unwrap random_wrap real
    reshape reshard sharding_constraint squeeze stop_gradient to_edtype
    """.split()
)
_LIGHT = "addupdate check get lu_pivots_to_permutation maybe_set random_seed swap".split()
_MOVES = frozenset(
    "broadcast_in_dim concatenate pad rev slice split stack tile transpose unstack".split()
)
# Each with its kind, and how many of that an element takes.
_ELEMENTWISE = {
    **dict.fromkeys("div sqrt rsqrt integer_pow".split(), ("plain", 4)),
    **dict.fromkeys("exp exp2 log tanh logistic erf".split(), ("math", 1)),
    **dict.fromkeys("expm1 log1p erfc sinh cosh asinh acosh atanh".split(), ("math", 2.5)),
    **dict.fromkeys("erf_inv bessel_i0e bessel_i1e".split(), ("math", 5)),
    **dict.fromkeys("sin cos tan atan atan2 asin acos".split(), ("angle", 1)),
    **dict.fromkeys("pow cbrt lgamma digamma".split(), ("power", 1)),
    **dict.fromkeys(
        "igamma igammac regularized_incomplete_beta polygamma zeta".split(), ("power", 20)
    ),
    "rem": ("power", 0.3),
}
_RANDOM = "random_bits", "random_split", "random_fold_in", "threefry2x32"
_EFFORTS = {"cholesky": 1 / 3, "lu": 2 / 3, "eigh": 1, "svd": 2, "eig": 3, "schur": 3}  # others 2
_LANES = 8  # an axis that is shorter does not fill a register
_NEAR_BYTES = 1 << 18  # of an array that stays in the second cache while updates stream past
_SMALL_PRODUCT = 512  # multiplications


def is_fused(eqn: Equation) -> bool:
    """Whether XLA computes it within the loop of what uses it."""
    return _rule(eqn.primitive.name) in (_elementwise, _move, _gather)


def is_opaque(eqn: Equation) -> bool:
    """Whether its work, which may even be a loop, shows only once it is lowered."""
    name = eqn.primitive.name
    is_known = name in ELEMENTWISE or name in _FREE or name in _LIGHT or name.startswith("unvmap_")
    return _rule(name) is _elementwise and not is_known


def work_of(eqn: Equation, sizes: Sizes, *, is_outermost: bool) -> Counts:
    """For one row, or for all together if the equation has none.

    Only what `is_outermost` lies in no loop and no branch.
    """
    if not eqn.outvars:
        return {}
    try:
        if (rule := _rule(eqn.primitive.name)) is _convolution and not is_outermost:
            return _inner_convolution(eqn, sizes)
        return rule(eqn, sizes)
    except (KeyError, AttributeError):  # a later JAX has other parameters, which must fail no call
        return _elementwise(eqn, sizes)


def shared_matrix_bytes(eqn: Equation, sizes: Sizes) -> int:
    """The size of the matrix that a product applies to all rows, or adds them all into."""
    if eqn.primitive.name not in ("dot_general", "conv_general_dilated"):
        return 0
    shared = [x for x in (*eqn.invars, *eqn.outvars) if not sizes.of(x)]
    return sizes.bytes(shared[0]) * (1 + (shared[0] is eqn.outvars[0])) if len(shared) == 1 else 0


def matrix_work(eqn: Equation, sizes: Sizes) -> int:
    """The elements that a row gives to LAPACK, times the side of their matrices."""
    matrices = [shape for x in eqn.invars if len(shape := sizes.row_shape(x)) >= 2]
    side = max((min(shape[-2:]) for shape in matrices), default=0)
    return side * max((sizes.size(x) for x in eqn.invars if sizes.of(x)), default=0)


def _rule(name: str) -> Callable[[Equation, Sizes], Counts]:
    if name in _RULES:
        return _RULES[name]
    return next((rule for start, rule in _FAMILIES.items() if name.startswith(start)), _elementwise)


def _product_of(lengths: Sequence[object]) -> int:
    """Of a parameter's lengths, but for those that follow the number of rows."""
    return math.prod(int(n) for n in lengths if isinstance(n, int | np.integer))


def _words(atom: Atom, sizes: Sizes) -> float:
    """Its size in units of four bytes, of which an element takes at least one."""
    return max(sizes.bytes(atom) / 4, sizes.size(atom))


def _is_complex(atom: Atom) -> bool:
    return getattr(getattr(atom.aval, "dtype", None), "kind", "") == "c"


def _is_narrow(atom: Atom, sizes: Sizes) -> bool:
    long = [n for n in sizes.row_shape(atom) if n > 1]
    return bool(long) and long[-1] < _LANES


def _elementwise(eqn: Equation, sizes: Sizes) -> Counts:
    name, result = eqn.primitive.name, eqn.outvars[0]
    if name in _FREE:
        return {}
    kind, each = _ELEMENTWISE.get(name, ("plain", 1))
    words = _words(result, sizes)
    if any(map(_is_complex, eqn.invars)):
        return {"complex": words * each} if kind == "plain" and name != "abs" else {"angle": words}
    if name.startswith("log") and words > sizes.size(result):  # no vector code for doubles
        return {"angle": words / 2}
    is_narrow = kind in ("plain", "math") and _is_narrow(result, sizes)
    return {f"narrow {kind}" if is_narrow else kind: words * each}


def _move(eqn: Equation, sizes: Sizes) -> Counts:
    name, arrays = eqn.primitive.name, [*eqn.invars, *eqn.outvars]
    words = sum(_words(x, sizes) for x in eqn.outvars)
    if name == "broadcast_in_dim" and sizes.size(eqn.invars[0]) in (1, sizes.size(eqn.outvars[0])):
        return {}
    if any(_is_narrow(x, sizes) for x in arrays):
        return {"narrow move": words}
    return {"plain" if name in ("broadcast_in_dim", "slice") else "move": words}


def _gather(eqn: Equation, sizes: Sizes) -> Counts:
    result, window = eqn.outvars[0], _product_of(eqn.params["slice_sizes"][-1:])
    count = sizes.size(result) / min(max(window, 1), _LANES)
    if eqn.primitive.name == "dynamic_slice":
        return {"gather": count}
    parts = len(eqn.params["dimension_numbers"].start_index_map)
    is_far = cache_level(sizes.bytes(eqn.invars[0])) in ("third cache", "memory")
    return {"gather": count * max(parts, 1), "far gather": count * is_far}


def _scatter(eqn: Equation, sizes: Sizes) -> Counts:
    if eqn.primitive.name == "dynamic_update_slice":
        update, is_by_row = eqn.invars[1], any(map(sizes.of, eqn.invars[2:]))
        return {"move": _words(update, sizes), "batched scatter": 4 * is_by_row}
    shape, axes = sizes.row_shape(eqn.invars[2]), eqn.params["dimension_numbers"].update_window_dims
    window = shape[-1] if len(shape) - 1 in axes else 1
    kind = "batched scatter" if sizes.of(eqn.invars[1]) else "scatter"
    count = math.prod(shape) / min(max(window, 1), _LANES)
    is_far = sizes.bytes(eqn.invars[0]) > _NEAR_BYTES
    return {kind: count, "far scatter": count * is_far}


def _fold(eqn: Equation, sizes: Sizes) -> Counts:
    x, params = eqn.invars[0], eqn.params
    if "window_dimensions" in params:
        windows = x if eqn.primitive.name.startswith("select") else eqn.outvars[0]
        return {"window": sizes.size(windows) * _product_of(params["window_dimensions"])}
    if eqn.primitive.name in ("argmax", "argmin", "reduce"):
        return {"general fold": sizes.size(x)}
    if "axes" not in params:
        return {"plain": _words(x, sizes)}
    shape = sizes.row_shape(x)
    # The run of elements at the end that are all folded, or all kept.
    is_last = [axis in params["axes"] for axis, n in enumerate(shape) if n > 1][-1:] == [True]
    run = 1
    for axis in reversed(range(len(shape))):
        if shape[axis] > 1 and (axis in params["axes"]) != is_last:
            break
        run *= shape[axis]
    return {"fold": _words(x, sizes), "short fold": sizes.size(x) / max(run, 1)}


def _along_an_axis(eqn: Equation, sizes: Sizes) -> Counts:
    name, x = eqn.primitive.name, eqn.invars[0]
    if name == "sort":
        length = sizes.row_shape(x)[eqn.params["dimension"]]
        return {"sort": sizes.size(x) * math.log2(length + 1) * math.sqrt(len(eqn.invars))}
    if name == "fft":
        length = _product_of(eqn.params["fft_lengths"])
        words = min(_words(x, sizes), _words(eqn.outvars[0], sizes))
        rest = length // math.gcd(length, 30**40)
        return {"fourier": words * (math.log2(length + 1) + 2 * math.log2(max(rest, 1)))}
    if name.endswith("top_k"):
        is_quick = x.aval.dtype == "float32" and name == "top_k"
        return {"first few": sizes.size(x)} if is_quick else {"sort": 10 * sizes.size(x)}
    return {"cumulative": sizes.size(x) * (5 if name == "cumlogsumexp" else 1)}


def _product(eqn: Equation, sizes: Sizes) -> Counts:
    (left, right), (result,) = eqn.invars, eqn.outvars
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    shape = sizes.row_shape(left)
    length, count = (math.prod(shape[axis] for axis in axes) for axes in (summed, batch))
    work = _words(result, sizes) * length * (3 if _is_complex(result) else 1)
    own = [x for x in (left, right, result) if sizes.of(x)]
    if len(own) < 3:
        streamed = max(_words(x, sizes) for x in own or (left, right, result))
        return {"product": work, "thin product": streamed, "library": 1}
    if length == 1 or count * length in (sizes.size(left), sizes.size(right)):
        return {"vector product": work}
    kind = "small stack" if count > 1 else "small matrices"
    return {
        "own product": work,
        kind if work <= _SMALL_PRODUCT * count else "matrices": count,
        "library": 1,
    }


def _convolution(eqn: Equation, sizes: Sizes) -> Counts:
    kernel, result = eqn.invars[1], eqn.outvars[0]
    features = max(sizes.row_shape(kernel)[eqn.params["dimension_numbers"].rhs_spec[0]], 1)
    work = _words(result, sizes) * sizes.size(kernel) / features
    return {"product": work, "patches": work / features**2}


def _inner_convolution(eqn: Equation, sizes: Sizes) -> Counts:
    """XLA's library needs the axes as NHWC and HWIO. Within a loop, XLA reorders none."""
    counts, last = _convolution(eqn, sizes), eqn.invars[0].aval.ndim - 1
    image, kernel = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    is_in_order = tuple(eqn.params["dimension_numbers"]) == (image, kernel, image)
    return counts if is_in_order else {"window": counts["product"]}


def _routine(eqn: Equation, sizes: Sizes) -> Counts:
    name, shape = eqn.primitive.name, sizes.row_shape(eqn.invars[0])
    size = max(map(sizes.size, eqn.invars))
    if name == "tridiagonal_solve":
        return {"routine": math.prod(shape[:-1]), "cumulative": 3 * size}
    side = min(shape[-2:])
    work = (
        sizes.size(eqn.outvars[0]) * side
        if name == "triangular_solve"
        else size * side * _EFFORTS.get(name, 2)
    )
    is_complex, itemsize = _is_complex(eqn.invars[0]), eqn.invars[0].aval.dtype.itemsize
    is_spectrum = name in ("eigh", "svd", "eig", "schur")
    found = factorization_counts(
        math.prod(shape[:-2]),
        side,
        work * (3 if is_complex else 1),
        itemsize // (1 + is_complex),
        is_spectrum,
    )
    return found | {"move": 2 * sum(_words(x, sizes) for x in eqn.invars)}


def _random(eqn: Equation, sizes: Sizes) -> Counts:
    return {"random": sizes.size(eqn.outvars[0])}


_RULES: dict[str, Callable[[Equation, Sizes], Counts]] = {
    **dict.fromkeys(_MOVES, _move),
    **dict.fromkeys(_RANDOM, _random),
    **dict.fromkeys(LAPACK, _routine),
    **dict.fromkeys(("gather", "dynamic_slice"), _gather),
    **dict.fromkeys(("sort", "fft", "top_k", "approx_top_k"), _along_an_axis),
    **dict.fromkeys(("argmax", "argmin"), _fold),
    "conv_general_dilated": _convolution,
    "dot_general": _product,
    "dynamic_update_slice": _scatter,
    "reduce_precision": _elementwise,
}
_FAMILIES = {"scatter": _scatter, "reduce": _fold, "select_and": _fold, "cum": _along_an_axis}
