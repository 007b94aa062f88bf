"""Steps with blocks. `advance` draws one more step of any kind from a value."""

from . import arithmetic, indexing
from .program import ROUNDED, Block, Step
from .writer import OPERAND_BOUND, literal


def _like(w, values):
    return tuple(w.value(x.shape, x.dtype, x.kind, OPERAND_BOUND) for x in values)


def _state(w, x):
    others = [w.find(lambda _: True) for _ in range(w.draw.choice([0, 0, 1, 2]))]
    state = [w.tame(y) for y in (x, *others)]
    # A float that starts exact may be allowed to become rounded.
    return [y._replace(kind=ROUNDED) if y.is_float and w.draw.random() < 0.3 else y for y in state]


def _conform(w, x, model):
    if x.kind == ROUNDED and model.kind != ROUNDED:
        x = arithmetic.combine(w, model)
    return w.cast(w.resize(x, model.shape), model.dtype)


def _body(w, state, advance, extra=(), emits=False):
    """From `extra` and values like `state` to values like `state`, and one more if it `emits`."""
    params = _like(w, state)
    with w.inside((*extra, *params)) as steps:
        results = []
        for param in params:
            x = param if w.draw.random() < 0.8 else w.draw.choice(params)
            for _ in range(w.draw.randint(1, 2) if param is params[0] else w.draw.randint(0, 1)):
                x = indexing.write(w, x) if x.shape and w.draw.random() < 0.2 else advance(w, x)
            results.append(_conform(w, x, param))
        if emits:
            results.append(w.find(lambda y: y.size <= 40) or w.resize(params[0], (2,)))
    return Block((*extra, *params), tuple(steps), tuple(results))


def _places(start, count):
    return "(" + "".join(f"{{{i}}}, " for i in range(start, start + count)).rstrip() + ")"


def loop(w, x, advance):
    """Its length may differ from row to row, and depend on what it computes."""
    state = _state(w, x)
    start = w.index(0, 2) if w.draw.random() < 0.2 else w.input((), "int32", **_fixed(0))
    stop = w.index(0, 7) if w.draw.random() < 0.7 else w.input((), "int32", **_fixed(3))
    body = _body(w, state, advance, [w.value((), "int32")])
    goes_on = "c[0] < {1}"
    if state[0].kind != ROUNDED and w.draw.random() < 0.4:
        goes_on = f"({goes_on}) & (c[1].ravel()[0] != 1)"
    template = (
        f"lax.while_loop(lambda c: {goes_on}, lambda c: (c[0] + 1, *{{f0}}(*c)), "
        f"({{0}}, *{_places(2, len(state))}))[1:]"
    )
    # The limits are marked so that the shrinker cannot put a huge integer in their place.
    limits = [limit._replace(bound=0) for limit in (start, stop)]
    targets = _like(w, state)
    w.add(Step(targets, template, (*limits, *state), (body,)))
    return targets[0]


def _fixed(number):
    return {"role": "constant", "data": f"np.full({{shape}}, {number})"}


def scan(w, x, advance):
    state, length = _state(w, x), w.draw.choice([1, 2, 3, 5, 9, 20])
    xs = w.operand((length, *w.draw.choice([(), (), (3,)])), w.dtype())
    body = _body(w, state, advance, [w.value(xs.shape[1:], xs.dtype, bound=xs.bound)], emits=True)
    template = (
        "(lambda c, ys: (*c, ys))(*lax.scan(lambda c, x: ((r := {f0}(x, *c))[:-1], r[-1]), "
        f"{_places(1, len(state))}, {{0}}, reverse={w.draw.random() < 0.3}))"
    )
    last = body.results[-1]
    targets = (*_like(w, state), w.value((length, *last.shape), last.dtype, last.kind, last.bound))
    w.add(Step(targets, template, (xs, *state), (body,)))
    return w.draw.choice([targets[0], targets[-1]])


def branch(w, x, advance):
    state, count = _state(w, x), w.draw.choice([2, 2, 3])
    if count == 2:
        chooser, template = w.operand((), "bool"), "lax.cond({0}, {f0}, {f1}, *"
    else:
        chooser, template = w.index(-1, 4), "lax.switch({0}, [{f0}, {f1}, {f2}], *"
    blocks = tuple(_body(w, state, advance) for _ in range(count))
    targets = _like(w, state)
    w.add(Step(targets, template + _places(1, len(state)) + ")", (chooser, *state), blocks))
    return targets[0]


def lookup(w, x):
    """Work on a shared table that is read at a row's own index, often in a costly branch."""
    x, flag = w.resize(w.floating(x), ()), w.input((), "bool", role="mapped")

    def look():
        role = w.draw.choice(["shared", "shared", "constant"])
        table = w.input(w.shape((2,)), x.dtype, role=role)
        table = w.draw.choice([arithmetic.smooth, arithmetic.unary])(w, table)
        axis, name = w.draw.randrange(2), w.draw.choice(["sum", "max"])
        length, bound = table.shape[1 - axis], table.bound * table.size
        line = w.emit(f"{{0}}.{name}({axis})", table, shape=[length], bound=bound)
        found = w.emit("{0}[{1}]", line, w.index(0, length), shape=())
        return w.emit("{0} * {1}", found, arithmetic.costly(w, x), bound=bound * (x.bound + 1))

    if w.draw.random() < 0.3:
        return look()
    with w.inside(()) as steps:
        result = look()
    target = w.value((), x.dtype, ROUNDED, result.bound)
    side = Block((), tuple(steps), (result,))
    w.add(Step((target,), "lax.cond({0}, {f0}, lambda: ({1},))", (flag, x), (side,)))
    return target


def stencil(w, x):
    x = w.real(w.array(x))
    axis, steps = w.draw.randrange(len(x.shape)), w.draw.choice([2, 3, 6])
    widths = [(0, 0, 0)] * len(x.shape)
    widths[axis] = (1, -1, 0)
    left = w.draw.choice(
        [f"jnp.roll(u, 1, {axis})", f"lax.pad(u, {literal(0, x.dtype)}, {widths})"]
    )
    update = f"{left} + jnp.roll(u, -1, {w.draw.randrange(len(x.shape))}) - u"
    template = f"lax.scan(lambda u, _: ({update}, None), {{0}}, length={steps})[0]"
    return w.emit(template, x, bound=x.bound * 3**steps)


_DIFFERENTIABLE = [
    *indexing.VIEWS,
    *[arithmetic.multiply, arithmetic.combine, arithmetic.divide] * 3,
    arithmetic.differentiable,
    arithmetic.mask,
    arithmetic.reduce,
    arithmetic.product,
]


def gradient(w, x):
    """That of `max` compares each element with the maximum, so two roundings give NaN."""
    x = w.floating(w.array(x))
    param = w.value(x.shape, x.dtype, ROUNDED, x.bound)
    with w.inside([param]) as steps:
        y = param
        for _ in range(w.draw.randint(1, 3)):
            y = w.draw.choice(_DIFFERENTIABLE)(w, y)
    ends = [".sum()", ".max()"] + [".max(-1).sum()", ".min(0).sum()"] * bool(y.shape)
    template = f"(jax.grad(lambda x: {{f0}}(x)[0]{w.draw.choice(ends)})({{0}}),)"
    target = w.value(x.shape, x.dtype, ROUNDED, OPERAND_BOUND**4)
    w.add(Step((target,), template, (x,), (Block((param,), tuple(steps), (y,)),)))
    return target
