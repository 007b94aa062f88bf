"""Steps that end a program, and whose results show faults that a comparison could excuse."""

from . import arithmetic, indexing
from .program import CORNER, GUARDED, LAW, ROUNDED, Block, Step
from .source import ERROR

_LAWS = [
    "({0} - {0}.max()).max() == 0",
    "({0} - {0}.min()).min() == 0",
    "~jnp.isnan(jnp.sqrt({0}.max() - {0})).any()",
    "({0} == {0}.max(-1, keepdims=True)).any(-1).all()",
    "{0}.ravel()[{0}.argmax()] == {0}.max()",
    "({0}.ravel()[-1] - {0}.ravel()[::-1])[0] == 0",
]
_REAL_CORNERS = "[0.0, -0.0, 1, -1, 0.5, 100, -100, 1e-30, 3e38, -3e38, np.inf, -np.inf, np.nan]"
_COMPLEX_CORNERS = "[0.0, -0.0, 1, -1, 100, -100, 3e38]"
_ON_REALS = [
    *(f"lax.{name}({{0}})" for name in "exp expm1 log log1p sqrt rsqrt cbrt tanh atan".split()),
    *(f"lax.{name}({{0}})" for name in "erf logistic sign floor round sinh".split()),
    "lax.max({0}, {0}[::-1])",
    "lax.atan2({0}, {0}[::-1])",
    "lax.cummax({0})",
    "jnp.sort({0})",
    "jnp.linalg.eigvalsh({0}[:, None, None])[:, 0]",
]
_ON_COMPLEX = [f"lax.{name}({{0}})" for name in "sqrt log logistic sinh exp tanh sign".split()]


def law(w, x):
    """A value with several users, each of which must see the same bits."""
    x = w.floating(w.array(x))
    if x.kind != ROUNDED or w.draw.random() < 0.5:
        factor = w.input(x.shape, x.dtype, ROUNDED, role="mapped")
        x = w.emit("{0} * {1}", x, factor, bound=x.bound * factor.bound)
    for _ in range(w.draw.randint(0, 2)):
        choices = [*indexing.VIEWS, indexing.gather, arithmetic.multiply, arithmetic.divide]
        x = w.draw.choice([*choices, arithmetic.combine])(w, x)
    return w.emit(w.draw.choice(_LAWS), w.array(x), shape=(), dtype="bool", kind=LAW)


def _scaled(w):
    """Too long to be stored, so that it is computed again for each user."""
    param = w.value(w.draw.choice([(200, 3), (130, 4), (300, 2), (70, 9)]), w.float_type(), ROUNDED)
    return param, w.draw.choice([arithmetic.divide] * 3 + [arithmetic.multiply])(w, param)


def _joined(w):
    """A sum, of which only a part can be fused with a product."""
    shape, dtype = (w.draw.randint(3, 20),), w.float_type()
    a, b = (w.input(shape, dtype, ROUNDED, role="mapped") for _ in range(2))
    y = w.draw.choice([indexing.concatenate] * 3 + [indexing.pad])(w, w.emit("{0} * {1}", a, b))
    param = w.value(y.shape, dtype, ROUNDED)
    return param, w.emit("{0} + {1}", y, param)


def peak(w, _):
    """The gradient of a maximum is finite."""
    with w.inside([]) as steps:
        param, y = w.draw.choice([_scaled, _joined])(w)
    x = w.input(param.shape, param.dtype, ROUNDED, role="mapped")
    end = w.draw.choice([".max(-1).sum()", ".min(-1).sum()", ".max(0).sum()"])
    template = f"(jnp.isfinite(jax.grad(lambda x: {{f0}}(x)[0]{end})({{0}})).all(),)"
    target = w.value((), "bool", LAW)
    w.add(Step((target,), template, (x,), (Block((param,), tuple(steps), (y,)),)))
    return target


def weighted_sum(w, _):
    """Of quotients, in a product whose tiles depend on the number of lanes."""
    shape = (w.draw.choice([4, 5, 8, 8, 8, 16]), w.draw.randint(8, 70))
    x = w.input(shape, w.float_type(), ROUNDED, role="mapped")
    x = arithmetic.divide(w, x, w.draw.choice([(shape[0], 1), (shape[0], 1), shape[1:]]))
    weights = w.partner(x, shape[1:])
    return w.emit("{0} @ {1}", x, weights, shape=shape[:1])


def quotient(w, x):
    """A division by a loop's counter is a true one, whose floor is exact."""
    x = w.floating(w.exact(x))
    start, steps = w.draw.choice([3, 7, 41, 47, 49, 55, 61, 97]), w.draw.choice([2, 3, 9])
    template = (
        f"lax.scan(lambda i, _: (i + 1, lax.floor({{0}} * {start} / i)), "
        f"np.{x.dtype}({start}), length={steps})[1]"
    )
    return w.emit(template, x, shape=(steps, *x.shape))


def corner(w, _):
    seed, shape = w.draw.randrange(1000), (w.draw.choice([9, 17, 33]),)
    role = w.draw.choice(["mapped", "mapped", "shared"])
    if w.draw.random() < 0.5:
        data = f"rng({seed}).choice({_REAL_CORNERS}, {{shape}})"
        x = w.input(shape, "float32", CORNER, role, data)
        return w.emit(w.draw.choice(_ON_REALS), x, kind=CORNER)
    data = f"rng({seed}).choice({_COMPLEX_CORNERS}, {{shape}} + (2,)).view(complex)[..., 0]"
    x = w.input(shape, "complex64", CORNER, role, data)
    return w.emit(w.draw.choice(_ON_COMPLEX), x, kind=CORNER)


def guard(w, _):
    """An `error_if` on a side that the failing rows take, or that they do not."""
    data = f"rng({w.draw.randrange(1000)}).integers(-8, 9, {{shape}})"
    x = w.input((), "int32", role="mapped", data=data)
    checked = f"eqx.error_if({{0}}, {{0}} == {w.draw.choice([-3, -3, 4, 20])}, {ERROR!r})"
    if w.draw.random() < 0.6:
        template = f"jnp.where({{0}} > 0, {_churn(checked)}, 0)"
    else:
        # `jax.vmap` runs both sides for all rows, so only errors on a row's own side are certain.
        checked = checked.replace("== -3", "== 3")
        template = f"lax.cond({{0}} > 0, lambda: {_churn(checked)}, lambda: {{0}})"
    return w.emit(template, x, kind=GUARDED)


def _churn(start):
    return f"lax.fori_loop(0, 300, lambda _, y: y * y + 1 ^ y, {start})"
