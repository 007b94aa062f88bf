"""The state of a program that is being drawn. It knows each value's type without tracing."""

import contextlib
import itertools
import math

from .program import EXACT, INPUT_BOUND, ROUNDED, Input, Step, Value, input_data

# A sum of `MOST_ELEMENTS` products of two such numbers is below 2**24, and so exact in float32.
OPERAND_BOUND = 100
MOST_ELEMENTS = 1200

_INTEGERS = ["int8", "int16", "int32", "int32", "int32", "uint8", "uint16", "uint32"]
_NEAR_A_REGISTER = [3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33]
_LONG = [47, 63, 64, 65, 70, 100, 127, 128, 129, 130]


def kind_of(*values):
    return ROUNDED if any(x.kind == ROUNDED for x in values) else EXACT


def literal(number, dtype):
    return f"np.{dtype}({number})"


class Writer:
    def __init__(self, draw, x64):
        self.draw, self.x64 = draw, x64
        self.inputs, self.steps, self.visible = [], [], []
        self.depth = 0  # of the blocks around the next step
        self._numbers = itertools.count()

    def length(self):
        way = self.draw.random()
        if way < 0.2:
            return self.draw.choice(_LONG)
        return self.draw.choice(_NEAR_A_REGISTER) if way < 0.6 else self.draw.randint(1, 35)

    def shape(self, ranks=(0, 1, 1, 1, 2, 2, 3)):
        rank = self.draw.choice(ranks)
        while True:
            shape = [self.draw.randint(1, 4) for _ in range(rank)]
            for axis in self.draw.sample(range(rank), min(rank, self.draw.choice([1, 1, 2]))):
                shape[axis] = self.length()
            if math.prod(shape) <= MOST_ELEMENTS * 2 // 3:
                return tuple(shape)

    def float_type(self):
        return "float64" if self.x64 and self.draw.random() < 0.7 else "float32"

    def integer_type(self):
        return self.draw.choice(_INTEGERS + ["int64", "uint64"] * 3 * self.x64)

    def dtype(self):
        complex_type = "complex128" if self.float_type() == "float64" else "complex64"
        choices = [self.float_type(), self.integer_type(), "bool", complex_type]
        return self.draw.choices(choices, [10, 7, 2, 1])[0]

    def value(self, shape, dtype, kind=EXACT, bound=INPUT_BOUND):
        name = f"v{next(self._numbers)}"
        return Value(name, tuple(shape), dtype, kind, max(bound, INPUT_BOUND))

    def input(self, shape, dtype, kind=EXACT, role=None, data=None):
        role = role or self.draw.choice(["mapped", "mapped", "shared", "constant", "constant"])
        value, seed = self.value(shape, dtype, kind), self.draw.randrange(1000)
        if data is None:
            data, way = input_data(value, seed), self.draw.random()
            if way < 0.1 and role == "constant":
                data = f"np.full({{shape}}, {self.draw.choice([0, 1, 1, 2, -1])})"
            elif way > 0.7 and "int" in dtype:
                data = f"rng({seed}).integers(-2**63, 2**63, {{shape}})"
        self.inputs.append(Input(value, role, data))
        return value

    def emit(self, template, x, *others, **changes):
        """A step whose result is like `x`, but for `changes`."""
        operands = (x, *others)
        like = {"shape": x.shape, "dtype": x.dtype, "kind": kind_of(*operands)}
        bound = max((y.bound for y in operands if y.is_inexact), default=0)
        target = self.value(**{**like, "bound": bound, **changes})
        self.add(Step((target,), template, operands))
        return target

    def add(self, step):
        self.steps.append(step)
        self.visible += [x for x in step.targets if x.kind in (EXACT, ROUNDED)]

    @contextlib.contextmanager
    def inside(self, params):
        """Yields the list of a new block's steps."""
        outer = self.steps, self.visible
        self.steps, self.visible = [], [*self.visible, *params]
        self.depth += 1
        yield self.steps
        self.depth -= 1
        self.steps, self.visible = outer

    def find(self, fits):
        """A value that `fits`, if there is one, and more likely a recent one."""
        found = [x for x in self.visible if fits(x)]
        if not found:
            return None
        return self.draw.choice(found[-3:] if self.draw.random() < 0.6 else found)

    def tame(self, x):
        """`x`, made small enough to be an operand."""
        if not x.is_inexact or x.bound <= OPERAND_BOUND:
            return x
        part = "jnp.clip({}, -5, 5)" if x.kind == ROUNDED else "jnp.fmod({}, 5)"
        if x.is_complex:
            part = f"lax.complex({part.format('{0}.real')}, {part.format('{0}.imag')})"
        return self.emit(part, x, bound=INPUT_BOUND)

    def cast(self, x, dtype):
        if x.dtype == dtype:
            return self.tame(x)
        if x.is_complex and not dtype.startswith("complex"):
            real = "float32" if x.dtype == "complex64" else "float64"
            part = self.emit(self.draw.choice(["lax.real({0})", "lax.imag({0})"]), x, dtype=real)
            return self.cast(part, dtype)
        if "int" in x.dtype and dtype.startswith(("float", "complex")):
            template = f"lax.rem({{0}}, {literal(9, x.dtype)}).astype('{dtype}')"
            return self.emit(template, x, dtype=dtype)
        return self.tame(self.emit(f"{{0}}.astype('{dtype}')", x, dtype=dtype))

    def resize(self, x, shape):
        size = math.prod(shape)
        if x.shape == tuple(shape):
            return x
        if not x.shape:
            return self.emit(f"lax.broadcast({{0}}, {shape})", x, shape=shape)
        line = "{0}.ravel()" if size <= x.size else f"lax.broadcast({{0}}, [{-(-size // x.size)}])"
        line += "" if size <= x.size else ".ravel()"
        return self.emit(f"lax.slice({line}, [0], [{size}]).reshape({shape})", x, shape=shape)

    def operand(self, shape, dtype, kind=EXACT):
        """An old or a new value of this type. It is rounded only if `kind` is."""
        shape, way = tuple(shape), self.draw.random()

        def allowed(x):
            return x.kind in (EXACT, kind)

        same = self.find(lambda x: allowed(x) and (x.shape, x.dtype) == (shape, dtype))
        if same and way < 0.5:
            return self.tame(same)
        if way < 0.3 + 0.2 * self.depth and (other := self.find(allowed)):
            return self.cast(self.resize(other, shape), dtype)
        return self.input(shape, dtype, kind)

    def partner(self, x, shape=None):
        return self.operand(x.shape if shape is None else shape, x.dtype, x.kind)

    def index(self, low, high, shape=()):
        """Integers from `low` up to but not including `high`."""
        if self.draw.random() < 0.5:
            x = self.operand(shape, "int32")
        else:
            data = f"rng({self.draw.randrange(1000)}).integers(0, 1000, {{shape}})"
            x = self.input(shape, "int32", role="mapped", data=data)
        remainder = f"lax.rem({{0}}.astype('uint32'), np.uint32({high - low})).astype('int32')"
        return self.emit(remainder + (f" + {low}" if low else ""), x)

    def array(self, x):
        """`x`, or `x` joined to an array if it has no axis."""
        if x.shape:
            return x
        y = self.partner(x, self.shape((1, 1, 2, 3)))
        return self.emit("jnp.where({2}, {0}, {1})", y, x, self.operand(y.shape, "bool"))

    def number(self, x):
        return self.cast(x, self.integer_type()) if x.dtype == "bool" else self.tame(x)

    def real(self, x):
        return self.cast(x, self.float_type()) if x.is_complex else self.number(x)

    def floating(self, x):
        return self.cast(x, x.dtype if x.is_float else self.float_type())

    def exact(self, x):
        """`x` if it is exact, for an operation with jumps, and else another value of its shape."""
        return x if x.kind == EXACT else self.operand(x.shape, x.dtype)
