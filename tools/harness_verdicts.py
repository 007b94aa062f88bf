"""Whether one row's results are XLA's, and if not, whether there is a good reason."""

import jax.numpy as jnp
import numpy as np
import scipy.special

# The engine's math functions and XLA's are each within 4 units in the last place.
_UNITS = 8


def is_inexact(x):
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _eps(x):
    return float(jnp.finfo(x.dtype).eps)


def _within(actual, expected, allowed):
    """NaNs and infinities must be in the same places. Integers must be equal."""
    if not is_inexact(expected):
        return np.array_equal(actual, expected)
    with np.errstate(invalid="ignore", over="ignore"):
        close = np.isfinite(expected) & (np.abs(actual - expected) <= allowed)
    same = True
    for part in (np.real, np.imag):
        a, b = part(actual), part(expected)
        same &= (a == b) | (np.isnan(a) & np.isnan(b))
    return bool(np.all(close | same))


def _last_places(x):
    return _UNITS * _eps(x) * np.abs(x) + jnp.finfo(x.dtype).tiny if is_inexact(x) else 0


def _largest(x):
    return np.abs(x[np.isfinite(x)]).max(initial=0)


def _zeros_agree(actual, expected):
    if not jnp.issubdtype(expected.dtype, jnp.floating):
        return True
    zero = (actual == 0) & (expected == 0)
    return np.array_equal(np.signbit(actual[zero]), np.signbit(expected[zero]))


def are_equal(actual, expected):
    """Up to the last places of each number, and with the same signs of zeros."""
    return all(
        _within(a, b, _last_places(b)) and _zeros_agree(a, b)
        for a, b in zip(actual, expected, strict=True)
    )


def disturbed(x, rng):
    """`x` with each float moved by a few units in its last place."""
    if not is_inexact(x):
        return x
    with np.errstate(invalid="ignore", over="ignore"):
        return (x * (1 + 4 * _eps(x) * rng.uniform(-1, 1, x.shape))).astype(x.dtype)


def rounding_explains(actual, expected, nearby):
    """Whether the difference is like that among `nearby`, XLA's results on disturbed operands."""
    for i, (a, b) in enumerate(zip(actual, expected, strict=True)):
        allowed = 0
        if is_inexact(b):
            with np.errstate(invalid="ignore", over="ignore"):
                spread = np.fmax.reduce([np.abs(other[i] - b) for other in nearby])
                # At a jump the spread is large, and must not excuse the jump's other side.
                most = np.sqrt(_eps(b)) * _largest(b)
                allowed = np.fmin(_UNITS * spread, most) + _last_places(b)
        if not (_within(a, b, allowed) and _zeros_agree(a, b)):
            return False
    return True


def _adjoint(x):
    return np.conj(np.swapaxes(x, -1, -2))


def _is_near(actual, expected):
    """Within the backward error of a factorization, which grows with the matrix's size."""
    size = max(expected.shape[-2:], default=1)
    return _within(actual, expected, _UNITS * (size + 4) * _eps(expected) * _largest(expected))


def _is_orthonormal(columns):
    products = _adjoint(columns) @ columns
    identity = np.eye(products.shape[-1], dtype=products.dtype)
    return _is_near(products, np.broadcast_to(identity, products.shape))


def _same_eigh(actual, expected):
    def matrix(vectors, values):
        return (vectors * values[..., None, :]) @ _adjoint(vectors)

    return (
        _is_near(actual[1], expected[1])
        and _is_orthonormal(actual[0])
        and _is_near(matrix(*actual), matrix(*expected))
    )


def _same_svd(actual, expected):
    def matrix(values, left, right):
        rank = values.shape[-1]
        return (left[..., :rank] * values[..., None, :]) @ right[..., :rank, :]

    if not _is_near(actual[0], expected[0]):
        return False
    return len(actual) == 1 or (
        _is_orthonormal(actual[1])
        and _is_orthonormal(_adjoint(actual[2]))
        and _is_near(matrix(*actual), matrix(*expected))
    )


def _same_qr(actual, expected):
    q, r = actual
    return _is_orthonormal(q) and not np.tril(r, -1).any() and _is_near(q @ r, np.matmul(*expected))


_FACTORIZATIONS = {"eigh": _same_eigh, "svd": _same_svd, "qr": _same_qr}


def factors_agree(group, actual, expected):
    """Whether both are factors of the right form, of one matrix. Their signs are free."""
    return group in _FACTORIZATIONS and _FACTORIZATIONS[group](actual, expected)


def _same_unstable_sort(params, actual, expected):
    def in_full_order(arrays):
        order = np.lexsort(arrays[::-1], params["dimension"])
        return [np.take_along_axis(x, order, params["dimension"]) for x in arrays]

    keys = slice(params["num_keys"])
    same_keys = not params["is_stable"] and are_equal(actual[keys], expected[keys])
    return same_keys and are_equal(in_full_order(actual), in_full_order(expected))


def ties_explain(harness, operands, actual, expected):
    """Whether they differ only in the order of ties, where JAX promises none."""
    if (group := harness.group_name) == "sort":
        return _same_unstable_sort(harness.params, actual, expected)
    if group != "approx_top_k" or not np.array_equal(actual[0], expected[0]):
        return False
    values, places = actual
    distinct = (np.diff(np.sort(places, -1), axis=-1) > 0).all()
    return distinct and np.array_equal(np.take_along_axis(operands[0], places, -1), values)


_EXACT = {"lgamma": scipy.special.gammaln, "digamma": scipy.special.digamma}


def is_more_exact(group, operands, actual, expected):
    """Whether each number is XLA's, or nearer than XLA's to SciPy's in double precision."""
    if group not in _EXACT:
        return False
    (a,), (b,), exact = actual, expected, _EXACT[group](operands[0].astype(float))
    nearer = abs(a - exact) <= abs(b - exact) + _last_places(b)
    return _within(a, b, np.where(nearer, np.inf, 0))
