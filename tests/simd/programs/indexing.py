"""Steps that move elements. Each takes the writer and a value, and returns a new value."""

from .writer import literal


def _with(shape, axis, length):
    return (*shape[:axis], length, *shape[axis + 1 :])


def _array_and_axis(w, x):
    x = w.array(x)
    axis = w.draw.randrange(len(x.shape))
    return x, axis, x.shape[axis]


def _at(axis, index):
    return "[" + ":, " * axis + index + "]"


def transpose(w, x):
    x = w.array(x)
    axes = w.draw.sample(range(len(x.shape)), len(x.shape))
    if axes == sorted(axes):
        return w.emit(f"lax.rev({{0}}, [{axes[-1]}])", x)
    return w.emit(f"lax.transpose({{0}}, {axes})", x, shape=[x.shape[axis] for axis in axes])


def reshape(w, x):
    first = w.draw.choice([n for n in range(1, x.size + 1) if x.size % n == 0])
    shape = w.draw.choice([(x.size,), (first, x.size // first)])
    return w.emit(f"lax.reshape({{0}}, {shape})", x, shape=shape)


def cut(w, x):
    x, axis, length = _array_and_axis(w, x)
    start = w.draw.randint(0, min(length - 1, 5))
    stop, stride = max(start + 1, length - w.draw.randint(0, 3)), w.draw.choice([1, 1, 2, 3])
    shape = _with(x.shape, axis, len(range(start, stop, stride)))
    return w.emit(f"lax.slice_in_dim({{0}}, {start}, {stop}, {stride}, {axis})", x, shape=shape)


def roll(w, x):
    x, axis, _ = _array_and_axis(w, x)
    if w.draw.random() < 0.15:
        return w.emit(f"jnp.roll({{0}}, {{1}}, {axis})", x, w.index(-3, 9))
    return w.emit(f"jnp.roll({{0}}, {w.draw.choice([-9, -4, -2, -1, 1, 1, 3, 8])}, {axis})", x)


def pad(w, x):
    x, axis, length = _array_and_axis(w, x)
    low, high = w.draw.randint(-(length > 1), 4), w.draw.randint(0, 4)
    between = w.draw.choice([0, 0, 0, 1])
    widths = list(_with([(0, 0, 0)] * len(x.shape), axis, (low, high, between)))
    shape = _with(x.shape, axis, low + length + (length - 1) * between + high)
    if w.draw.random() < 0.3:
        return w.emit(f"lax.pad({{0}}, {{1}}, {widths})", x, w.partner(x, ()), shape=shape)
    return w.emit(f"lax.pad({{0}}, {literal(0, x.dtype)}, {widths})", x, shape=shape)


def concatenate(w, x):
    x, axis, length = _array_and_axis(w, x)
    y = w.partner(x, _with(x.shape, axis, w.draw.choice([1, 3, length])))
    parts = w.draw.choice(["[{0}, {1}]", "[{1}, {0}]"])
    shape = _with(x.shape, axis, length + y.shape[axis])
    return w.emit(f"lax.concatenate({parts}, {axis})", x, y, shape=shape)


def gather(w, x):
    """At constant places."""
    x, axis, length = _array_and_axis(w, x)
    places = [w.draw.randrange(length) for _ in range(w.draw.choice([1, 3, 3, 5, 9]))]
    shape = _with(x.shape, axis, len(places))
    return w.emit("{0}" + _at(axis, f"np.array({places})"), x, shape=shape)


def read(w, x):
    """At computed places, some of which are out of bounds."""
    x, axis, length = _array_and_axis(w, x)
    way = w.draw.random()
    if way < 0.35:
        size = w.draw.randint(1, length)
        template = f"lax.dynamic_slice_in_dim({{0}}, {{1}}, {size}, {axis})"
        return w.emit(template, x, w.index(-2, length + 2), shape=_with(x.shape, axis, size))
    several = () if way < 0.7 else (w.draw.choice([2, 5, 9, 17]),)
    shape = (*x.shape[:axis], *several, *x.shape[axis + 1 :])
    filled = f"{{0}}.at{_at(axis, '{1}')}.get(mode='fill', fill_value=1)"
    template = w.draw.choice(["{0}" + _at(axis, "{1}")] * 2 + [filled])
    return w.emit(template, x, w.index(-2, length + 2, several), shape=shape)


def write(w, x):
    x, axis, length = _array_and_axis(w, w.tame(x))
    way = w.draw.random()
    if way < 0.3:
        part = w.partner(x, _with(x.shape, axis, w.draw.randint(1, length)))
        template = f"lax.dynamic_update_slice_in_dim({{0}}, {{1}}, {{2}}, {axis})"
        return w.emit(template, x, part, w.index(-2, length + 2))
    # Which of two values is set at one place is not defined, so `set` gets a single place.
    several = () if way < 0.7 or x.dtype == "bool" else (w.draw.choice([2, 5, 9]),)
    name = w.draw.choice(["add"] + ["max"] * (not x.is_complex)) if several else "set"
    part = w.partner(x, (*x.shape[:axis], *several, *x.shape[axis + 1 :]))
    place, bound = w.index(-2, length + 2, several), x.bound + part.bound * sum(several, 1)
    return w.emit(f"{{0}}.at{_at(axis, '{2}')}.{name}({{1}})", x, part, place, bound=bound)


def barrier(w, x):
    return w.emit("lax.optimization_barrier({0})", x)


VIEWS = [transpose, reshape, cut, roll, pad, concatenate, gather, read]
