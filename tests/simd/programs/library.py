"""Steps that the engine compiles as whole algorithms, or in terms of other operations."""

from .program import EXACT, ROUNDED


def _complex(w, x):
    if x.is_complex:
        return w.tame(x)
    x = w.floating(x)
    y, dtype = w.partner(x), "complex64" if x.dtype == "float32" else "complex128"
    return w.emit("lax.complex({0}, {1})", x, y, dtype=dtype, bound=x.bound + y.bound)


def transform(w, x):
    """Each is scaled like a mean, and so is no larger than its input."""
    x, way = w.array(x), w.draw.random()
    axes = tuple(sorted(w.draw.sample(range(len(x.shape)), w.draw.randint(1, len(x.shape)))))
    if way < 0.5:
        name = w.draw.choice(["fftn({0}, norm='forward', ", "ifftn({0}, "])
        return w.emit(f"jnp.fft.{name}axes={axes})", _complex(w, x), kind=ROUNDED)
    x, shape = w.floating(x), list(x.shape)
    spectrum = f"jnp.fft.rfftn({{0}}, axes={axes}, norm='forward')"
    if way < 0.75:
        shape[axes[-1]] = shape[axes[-1]] // 2 + 1
        return w.emit(f"{spectrum}.{w.draw.choice(['real', 'imag'])}", x, shape=shape, kind=ROUNDED)
    sizes = [shape[axis] for axis in axes]
    return w.emit(f"jnp.fft.irfftn({spectrum} * (0.5 + 0.5j), {sizes}, {axes})", x, kind=ROUNDED)


def complex_matrix(w, x):
    """With a matrix that is far from singular."""
    size = w.draw.randint(2, 5)
    x = w.resize(_complex(w, x), (size, size))
    a = f"({{0}} / (1 + abs({{0}})) + np.eye({size}, dtype='{x.dtype}') * {size + 1})"
    hermitian = f"({a} + {a}.conj().T)"
    calls = [
        f"jnp.linalg.inv({a})",
        f"jnp.linalg.cholesky({hermitian})",
        f"jnp.linalg.qr({a}).Q",
        f"jnp.diag(jnp.linalg.eigvalsh({hermitian})).astype('{x.dtype}')",
    ]
    return w.emit(w.draw.choice(calls), x, kind=ROUNDED, bound=4 * size + 2)


def tridiagonal(w, x):
    """The diagonal dominates."""
    x = w.floating(w.array(x))
    bands = "lax.sin({1}), lax.cos({1}) + 4, lax.cos({1})"
    solve = f"lax.linalg.tridiagonal_solve({bands}, {{0}}.reshape(-1, 1)).reshape({x.shape})"
    return w.emit(solve, x, w.partner(x, (x.size,)), kind=ROUNDED)


def pooling_gradient(w, x):
    x = w.floating(w.exact(w.array(x)))
    sizes = [w.draw.randint(1, min(3, length)) for length in x.shape]
    strides, padding = [w.draw.randint(1, 2) for _ in sizes], w.draw.choice(["SAME", "VALID"])
    pooled = f"lax.reduce_window(x, -np.inf, lax.max, {sizes}, {strides}, '{padding}')"
    return w.emit(f"jax.grad(lambda x: {pooled}.sum())({{0}})", x, bound=27)


def largest(w, x):
    """Without their places, since ties may go either way."""
    x = w.floating(w.array(x))
    count, name = w.draw.randint(1, min(4, x.shape[-1])), w.draw.choice(["max", "min"])
    return w.emit(f"lax.approx_{name}_k({{0}}, {count})[0]", x, shape=(*x.shape[:-1], count))


def half_precision(w, x):
    """A product of whole numbers is rounded to another whole number."""
    x = w.floating(w.exact(w.array(x)))
    y, half = w.partner(x), w.draw.choice(["float16", "bfloat16"])
    product = f"{{0}}.astype('{half}') * {{1}}.astype('{half}')"
    use = w.draw.choice(["jnp.sort({})", "jnp.roll({}, 1)", "lax.cummax({}, 0)", "-abs({})"])
    return w.emit(f"({use.format(product)}).astype('{x.dtype}')", x, y, bound=2 * x.bound * y.bound)


def generated_bits(w, x):
    """The key is shared, since `vmap` would draw all rows' bits from the first row's."""
    if w.depth:  # `vmap` may give each row a copy of what a branch or a loop takes
        return half_precision(w, x)
    key = w.input((4,), "uint32", role=w.draw.choice(["shared", "constant"]))
    algorithm = w.draw.choice(["RNG_THREE_FRY", "RNG_PHILOX"])
    bits = f"lax.rng_bit_generator({{1}}, {x.shape}, 'uint32', lax.RandomAlgorithm.{algorithm})[1]"
    return w.emit(f"{{0}} ^ {bits}", w.cast(w.exact(x), "uint32"), key, kind=EXACT)


STEPS = {
    transform: 1.5,
    complex_matrix: 0.3,
    tridiagonal: 0.5,
    pooling_gradient: 0.5,
    largest: 0.3,
    half_precision: 1,
    generated_bits: 0.2,
}
