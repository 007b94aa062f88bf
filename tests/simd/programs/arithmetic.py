"""Steps that compute. Each takes the writer and a value, and returns a new value."""

import math

from .program import EXACT, ROUNDED
from .writer import MOST_ELEMENTS, literal

_BITWISE = ["lax.bitwise_and", "lax.bitwise_or", "lax.bitwise_xor"]
_ON_INTEGERS = [
    *_BITWISE,
    *"lax.div lax.rem jnp.floor_divide jnp.remainder lax.shift_left".split(),
    *"lax.shift_right_logical lax.shift_right_arithmetic".split(),
]
# Their derivatives do not subtract nearly equal numbers, as that of `tanh` does.
_DIFFERENTIABLE = ["lax.sin({0})", "lax.cos({0})", "lax.atan({0})", "lax.exp(-abs({0}))"]
_SMOOTH = [
    *_DIFFERENTIABLE,
    "lax.tanh({0})",
    "lax.logistic({0})",
    "lax.erf({0})",
    "lax.log1p(abs({0}))",
    "lax.rsqrt({0} * {0} + 1)",
]


def _broadcast_partner(w, x):
    way = w.draw.random()
    if way < 0.3 and len(x.shape) > 1:
        return w.partner(x, [w.draw.choice([1, length]) for length in x.shape])
    return w.partner(x, () if way > 0.8 else x.shape)


def multiply(w, x):
    x = w.number(x)
    y = _broadcast_partner(w, x)
    return w.emit("lax.mul({0}, {1})", x, y, bound=x.bound * y.bound)


def combine(w, x):
    if x.dtype == "bool":
        return w.emit(w.draw.choice(_BITWISE) + "({0}, {1})", x, _broadcast_partner(w, x))
    x = w.tame(x)
    y = _broadcast_partner(w, x)
    names = ["lax.add", "lax.sub"] * 2 + ([] if x.is_complex else ["lax.max", "lax.min"])
    name = w.draw.choice(names + ([] if x.is_inexact else _ON_INTEGERS))
    return w.emit(name + w.draw.choice(["({0}, {1})", "({1}, {0})"]), x, y, bound=x.bound + y.bound)


def unary(w, x):
    x = w.number(x)
    names = ["lax.neg"] + (["lax.conj"] if x.is_complex else ["jnp.abs"])
    if not x.is_inexact:
        names += ["lax.population_count", "lax.clz", "lax.bitwise_not", "lax.sign"]
    return w.emit(w.draw.choice(names) + "({0})", x)


def compare(w, x):
    x = w.real(w.exact(x))
    name = w.draw.choice(["lt", "le", "eq", "ne", "gt", "ge"])
    return w.emit(f"lax.{name}({{0}}, {{1}})", x, _broadcast_partner(w, x), dtype="bool")


def convert(w, x):
    return w.cast(w.exact(x), w.dtype())


def mask(w, x):
    flags = w.operand(w.draw.choice([x.shape, x.shape, x.shape[-1:], ()]), "bool")
    if w.draw.random() < 0.5:
        return w.emit(f"jnp.where({{1}}, {{0}}, {literal(0, x.dtype)})", x, flags)
    return w.emit("jnp.where({1}, {0}, {2})", x, flags, w.partner(x))


def divide(w, x, shape=None):
    """By constants, which a compiler turns into a product."""
    along_first = x.shape[:1] + (1,) * (len(x.shape) - 1)
    shape = shape or w.draw.choice([(), x.shape[-1:], x.shape[-1:], along_first, x.shape])
    x = w.number(x)
    data = f"rng({w.draw.randrange(1000)}).choice([1, 2, 3, 7, 10, 41, 49, -3, -8], {{shape}})"
    divisor = w.input(shape, x.dtype, role="constant", data=data)
    # With no other value within this bound, the shrinker cannot put a zero in its place.
    divisor = divisor._replace(bound=0)
    if x.is_inexact:
        return w.emit("{0} / {1}", x, divisor, kind=ROUNDED, bound=x.bound)
    return w.emit(w.draw.choice(["{0} // {1}", "{0} % {1}"]), x, divisor)


def smooth(w, x, templates=_SMOOTH):
    return w.emit(w.draw.choice(templates), w.floating(x), kind=ROUNDED, bound=0)


def differentiable(w, x):
    return smooth(w, x, _DIFFERENTIABLE)


def costly(w, x):
    """Worth a branch. It contracts, so it does not amplify rounding."""
    x = w.floating(x)
    template = "lax.fori_loop(0, 30, lambda _, y: lax.cos(y) * 0.5 + {0}, {0})"
    return w.emit(template, x, kind=ROUNDED, bound=x.bound + 1)


def complex_number(w, x):
    if not x.is_complex:
        x = w.floating(x)
        y, dtype = w.partner(x), "complex64" if x.dtype == "float32" else "complex128"
        x = w.tame(w.emit("lax.complex({0}, {1})", x, y, dtype=dtype, bound=x.bound + y.bound))
    # The shift keeps clear of poles and branch cuts.
    shifted = "lax.complex(abs({0}.real) + 1, {0}.imag)"
    smooth_ones = [f"lax.sqrt({shifted})", f"lax.log({shifted})", f"1 / {shifted}"]
    if w.draw.random() < 0.5:
        return multiply(w, x)
    template = w.draw.choice([*smooth_ones, f"lax.exp(-{shifted})"])
    return w.emit(template, w.tame(x), kind=ROUNDED, bound=12)


def reduce(w, x):
    x = w.tame(w.array(x))
    axes = tuple(sorted(w.draw.sample(range(len(x.shape)), w.draw.randint(1, len(x.shape)))))
    shape = [length for axis, length in enumerate(x.shape) if axis not in axes]
    if x.dtype == "bool":
        return w.emit(f"{{0}}.{w.draw.choice(['any', 'all'])}({axes})", x, shape=shape)
    if w.draw.random() < 0.4 and not x.is_complex:
        return w.emit(f"{{0}}.{w.draw.choice(['max', 'min'])}({axes})", x, shape=shape)
    where = [w.operand(x.shape, "bool")] if w.draw.random() < 0.3 else []
    template = f"{{0}}.sum({axes}, '{x.dtype}'{', where={1}' * len(where)})"
    return w.emit(template, x, *where, shape=shape, bound=x.bound * x.size / math.prod(shape))


def accumulate(w, x):
    x = w.real(w.array(x))
    axis, name = w.draw.randrange(len(x.shape)), w.draw.choice(["cumsum", "cumsum", "cummax"])
    template = f"lax.{name}({{0}}, {axis}, reverse={w.draw.random() < 0.3})"
    return w.emit(template, x, bound=x.bound * x.shape[axis])


def window(w, x):
    """With padding, and an initial value that need not be neutral."""
    x = w.real(w.array(x))
    sizes, strides, padding, shape = [], [], [], []
    chosen = w.draw.sample(range(len(x.shape)), w.draw.randint(1, min(2, len(x.shape))))
    for axis, length in enumerate(x.shape):
        low, high, stride, size = 0, 0, 1, 1
        if axis in chosen:
            low, high, stride = w.draw.randint(0, 2), w.draw.randint(0, 2), w.draw.randint(1, 2)
            size = w.draw.randint(1, min(3, length + low + high))
        sizes.append(size)
        strides.append(stride)
        padding.append((low, high))
        shape.append((length + low + high - size) // stride + 1)
    start, name = literal(w.draw.choice([0, 0, 1, 3]), x.dtype), w.draw.choice(["add", "max"])
    template = f"lax.reduce_window({{0}}, {start}, lax.{name}, {sizes}, {strides}, {padding})"
    return w.emit(template, x, shape=shape, bound=10 * x.bound)


def product(w, x):
    x = w.number(w.array(x))
    inner, rest = x.shape[-1], x.shape[:-1]
    most = max(1, MOST_ELEMENTS // max(inner, math.prod(rest)))
    columns = w.draw.choice([(), (min(w.length(), most),), (min(3, most),)])
    y = w.partner(x, (inner, *columns))
    return w.emit("{0} @ {1}", x, y, shape=rest + columns, bound=x.bound * y.bound * inner)


def convolve(w, x):
    x = w.floating(w.array(x))
    taps = w.partner(x, (w.draw.randint(1, min(5, x.size)),))
    template = "jnp.convolve({0}.ravel(), {1}, 'same')"
    return w.emit(template, x, taps, shape=(x.size,), bound=5 * x.bound * taps.bound)


def solve(w, x):
    """With a matrix that is far from singular."""
    size = w.draw.randint(2, 5)
    x = w.resize(w.floating(x), (size, size))
    matrix = f"lax.sin({{0}} + {{0}}.T) + np.eye({size}, dtype='{x.dtype}') * {size + 1}"
    x = w.emit(matrix, x, kind=ROUNDED, bound=0)._replace(bound=0)
    calls = ["jnp.linalg.cholesky({0})", "jnp.linalg.inv({0})"]
    return w.emit(w.draw.choice(calls), x)


def order(w, x):
    x = w.real(w.array(w.exact(x)))
    axis = w.draw.randrange(len(x.shape))
    rest = x.shape[:axis] + x.shape[axis + 1 :]
    count = w.draw.randint(1, min(4, x.shape[-1]))
    top = f"lax.top_k({{0}}.astype('int32'), {count})[{w.draw.randrange(2)}]"
    search = "jnp.searchsorted(jnp.sort({0}.ravel()), {0}).astype('int32')"
    template, shape, dtype = w.draw.choice(
        [
            (f"jnp.sort({{0}}, {axis})", x.shape, x.dtype),
            (f"jnp.argsort({{0}}, {axis}).astype('int32')", x.shape, "int32"),
            (f"lax.argmax({{0}}, {axis}, 'int32')", rest, "int32"),
            (f"lax.argmin({{0}}, {axis}, 'int32')", rest, "int32"),
            (top, (*x.shape[:-1], count), "int32"),
            (search, x.shape, "int32"),
        ]
    )
    return w.emit(template, x, shape=shape, dtype=dtype)


def random_bits(w, x):
    seed, dtype = w.operand((), "uint32"), w.draw.choice(["uint8", "uint32", "uint32"])
    template = f"jax.random.bits(jax.random.key({{0}}), {x.shape}, '{dtype}')"
    return w.emit(template, seed, shape=x.shape, dtype=dtype, kind=EXACT)
