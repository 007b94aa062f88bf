"""Each elementwise rule against XLA on edge values, and the math functions against more digits."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from helpers import check_simd, normal, on_simd, on_xla, shared, together
from jax import lax

pytestmark = pytest.mark.usefixtures("each_engine")

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float32", "float64"]


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


def edges(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        values = [0, 1, 2, 3, 7, 8, 31, 32, 33, 63, 64, 100, -1, -2, -7, -100]
        values += [info.min, info.min + 1, info.max, info.max - 1]
        return np.array([x for x in values if info.min <= x <= info.max], dtype)
    info = np.finfo(dtype)
    sizes = [0, info.tiny * 8, 1e-10, 0.5, 1, 1.5, 2, 2.5, 3, 127.5, 256, 2**31, 2**32, 2**63, 1e30]
    sizes += [info.max / 8, np.inf]
    return np.array([*sizes, *(-float(x) for x in sizes), np.nan], dtype)


def combinations(dtype, count):
    return np.array(list(itertools.product(edges(dtype), repeat=count)), dtype).T


def check(functions, *args, rtol=0):
    """Also the signs of zeros. Each function is compared on its own, so that a failure names it."""
    row = together(functions)
    actual, expected = on_simd(row, *args), on_xla(row, *args)
    for name in functions:
        a, b = np.asarray(actual[name]), np.asarray(expected[name])
        assert a.dtype == b.dtype
        same = a == b
        if b.dtype.kind == "f":
            with np.errstate(all="ignore"):
                same = np.isclose(a, b, rtol, 0, equal_nan=True)
            same &= (np.signbit(a) == np.signbit(b)) | np.isnan(b)
        wrong = [(*(x[i] for x in args), a[i], b[i]) for i in np.flatnonzero(~same)[:5]]
        assert not wrong, name


def named(*names):
    return {name: getattr(lax, name) for name in names}


COMPARISONS = named("eq", "ne", "lt", "le", "gt", "ge", "min", "max")
BITS = named("bitwise_and", "bitwise_or", "bitwise_xor")


def test_flags():
    select = {"select": lambda x, y: lax.select(x, y, ~y), "add": jnp.add, "mul": jnp.multiply}
    check({**COMPARISONS, **BITS, **select}, *combinations("bool", 2))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers(dtype):
    shifts = named("shift_left", "shift_right_logical", "shift_right_arithmetic")
    more = {
        "floor_divide": jnp.floor_divide,
        "mod": jnp.mod,
        "by a constant": lambda x, _: x // 7 + lax.rem(x, x.dtype.type(5)),
        "clamp": lambda x, y: lax.clamp(x, y, x.dtype.type(9)),
        "power": lambda x, y: x ** (y % 9),
    }
    check(
        {**COMPARISONS, **BITS, **shifts, **named("add", "sub", "mul", "div", "rem"), **more},
        *combinations(dtype, 2),
    )
    check(
        {**named("neg", "sign", "bitwise_not", "population_count", "clz"), "abs": jnp.abs},
        edges(dtype),
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_exact_operations_on_floats(dtype):
    more = {"copysign": jnp.copysign, "clamp": lambda x, y: lax.clamp(x, y, x.dtype.type(9))}
    names = named("add", "sub", "mul", "div", "rem", "nextafter")
    check({**COMPARISONS, **names, **more}, *combinations(dtype, 2))
    rounding = {
        "even": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
        "half": lambda x: lax.reduce_precision(x, 5, 10),
        "bits": lambda x: lax.bitcast_convert_type(x, f"int{8 * x.itemsize}"),
    }
    names = named("neg", "abs", "sign", "floor", "ceil", "round", "sqrt", "is_finite", "square")
    check({**names, **rounding}, edges(dtype))
    check(
        named("rem"),
        *(normal(2, 3000, dtype=dtype) * 10.0 ** (np.arange(6000) % 11).reshape(2, -1)).astype(
            dtype
        ),
    )


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, *FLOATS])
def test_conversions(dtype):
    check({to: lambda x, to=to: x.astype(to) for to in ["bool", *INTEGERS, *FLOATS]}, edges(dtype))


def test_bitcasts_between_widths():
    words = np.random.default_rng(0).integers(0, 2**32, (9, 6, 2), "uint32")
    check_simd(lambda x: [lax.bitcast_convert_type(x, to) for to in ("uint8", "int64")], words)


@pytest.mark.parametrize("dtype", FLOATS)
def test_math_at_the_edges(dtype):
    names = "exp exp2 expm1 log log1p logistic tanh sin cos tan atan erf cbrt rsqrt"
    check(named(*names.split()), edges(dtype), rtol=1e-5 if dtype == "float32" else 1e-13)
    roots = np.isin(edges(dtype), [1, 2])  # of lgamma, which XLA misses in JAX 0.8
    check(named("lgamma"), edges(dtype)[~roots], rtol=1e-5 if dtype == "float32" else 1e-13)
    assert not np.any(on_simd(lax.lgamma, edges(dtype)[roots]))
    x, y = combinations(dtype, 2)
    with np.errstate(all="ignore"):
        subnormal = np.abs(x / y) < np.finfo(dtype).tiny  # which the C library does not flush
    check(named("atan2"), x[~subnormal], y[~subnormal], rtol=1e-6)
    check(named("pow"), x, y, rtol=1e-6)


@functools.cache
def spread(dtype, count=60_000, seed=0):
    """Every exponent, and many numbers of everyday size."""
    random, info = np.random.default_rng(seed), np.finfo(dtype)
    wide = 2.0 ** random.uniform(info.minexp + 1, info.maxexp - 1, count) * random.choice(
        [-1, 1], count
    )
    near = [random.uniform(-size, size, count) for size in (1, 4, 30, info.maxexp * 0.75, 2e5)]
    turns = np.arange(1, count) * np.longdouble(np.pi) / 2
    return np.concatenate([wide, *near, turns, 1 + near[0] / 1000]).astype(dtype)


def ulps(actual, exact):
    info = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        rounded = exact.astype(actual.dtype)
        error = np.abs(actual - exact) / np.spacing(np.abs(rounded))
    same = (actual == rounded) | (np.isnan(actual) & np.isnan(exact))
    flushed = (np.abs(exact) < info.tiny * 4) & (np.abs(actual) < info.tiny * 4)
    return np.where(same | flushed, 0, np.nan_to_num(error, nan=np.inf))


FUNCTIONS = {
    **{
        name: getattr(np, name)
        for name in "exp expm1 log log1p sin cos tan tanh arctan cbrt".split()
    },
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": lambda x: scipy.special.erf(x.astype(float)).astype(np.longdouble),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_math_is_within_4_ulp(name, dtype):
    x = spread(dtype)
    with np.errstate(all="ignore"):
        exact = shared.once(lambda: FUNCTIONS[name](x.astype(np.longdouble)))
    error = ulps(np.asarray(on_simd(getattr(lax, name.replace("arc", "a")), x)), exact)
    assert error.max() <= 4, x[error.argmax()]


@pytest.mark.parametrize("dtype", FLOATS)
def test_math_of_two_numbers_is_within_4_ulp(dtype):
    x, y = spread(dtype), np.random.default_rng(1).permutation(spread(dtype, seed=1))
    with np.errstate(all="ignore"):
        in_range = (y % np.finfo(dtype).maxexp / np.log2(np.abs(x))).astype(dtype)
        for ours, exact, a, b in [
            (lax.atan2, np.arctan2, x, y),
            (lax.pow, np.power, x, np.round(y)),
            (lax.pow, np.power, np.abs(x), in_range),
            (lax.pow, np.power, np.abs(x), -in_range),
        ]:
            expected = shared.once(functools.partial(exact, a.astype(np.longdouble), b))
            error = ulps(np.asarray(on_simd(ours, a, b)), expected)
            assert error.max() <= 4, (a[error.argmax()], b[error.argmax()])


@pytest.mark.parametrize("dtype", FLOATS)
def test_gamma_functions(dtype):
    x, epsilon = spread(dtype, 5000), np.finfo(dtype).eps
    x = x[(np.abs(x) < 1e30) & ((x > 0) | (x != np.round(x)))]
    for ours, exact in [(lax.lgamma, scipy.special.gammaln), (lax.digamma, scipy.special.digamma)]:
        some = x if ours is lax.lgamma else x[(x > 0) | (np.abs(x - np.round(x)) > 0.01)]
        tolerance = (6 if ours is lax.lgamma else 200) * epsilon
        np.testing.assert_allclose(
            on_simd(ours, some), exact(some.astype(float)), tolerance, tolerance
        )
    assert np.array_equal(
        on_simd(lax.lgamma, np.array([1, 2, 0, -3], dtype)), [0, 0, np.inf, np.inf]
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_that_jax_builds_from_others(dtype):
    special = jax.scipy.special
    functions = [jnp.sinh, jnp.cosh, jnp.arcsin, jnp.arccos, jnp.arcsinh, jnp.arctanh, jnp.log2]
    functions += [
        special.erfc,
        special.erfinv,
        special.ndtri,
        special.i0e,
        jax.nn.softplus,
        jnp.exp2,
    ]
    functions += [lambda x: special.gammainc(2.5, x * x), lambda x: jnp.hypot(x, 2)]
    check_simd(lambda x: [f(x) for f in functions], normal(500, dtype=dtype), rtol=3e-5)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_numbers(dtype):
    z, w = (normal(2, 40, 3) + 1j * normal(2, 40, 3, seed=1)).astype(dtype)
    z[0], w[1] = [0, -4, 2j], [0, 1, 2]
    single = [jnp.abs, jnp.angle, jnp.conj, jnp.exp, jnp.expm1, jnp.log1p, jnp.sqrt, jnp.sign]
    single += [jnp.sin, jnp.cos, jnp.tan, jnp.tanh, jnp.sum, jnp.prod, jnp.cumsum, jnp.square]

    def row(z, w):
        looped = lax.while_loop(lambda v: abs(v[0]) < 9, lambda v: v * 2 + 10j, z)
        picked = z.at[jnp.argmax(w.real)].add(1 - 2j)[::-1]
        mixed = z * w, w / (z + 0.1), z**w, z @ w, z == w, jnp.log(z + 5), lax.rsqrt(z + 5)
        return (
            [f(z) for f in single],
            mixed,
            looped,
            picked,
            z * jnp.array([1j, 2, 3 - 1j]) + w.real,
        )

    check_simd(row, z, w, rtol=1e-4, atol=1e-5)


def test_subnormal_numbers_are_zero_as_in_xla():
    check(
        {"halved": lambda x: x * x.dtype.type(0.5), "zero": lambda x: x == 0},
        np.float32([1.5e-38, 1e-40]),
    )
    assert np.float32(1.5e-38) * np.float32(0.5) > 0  # this thread is left as it was


def test_a_product_that_is_used_twice_is_rounded():
    def row(x):
        products = x * jnp.float32(1.1e10)
        return jnp.exp(products - products.max()).max()

    assert (on_simd(row, normal(50, 40)) == 1).all()
