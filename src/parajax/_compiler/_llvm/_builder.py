"""Writing one LLVM function, as text.

An instruction without side effects is written once, in the outermost loop that has its operands.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._ir._graph import BOOL, F32, F64, I32, I64, DType
from ._interleaving import SHARED, Line, interleave, renamed
from ._target import Processor
from ._values import POINTER, Expr, ExprLike, Scope

_RARELY = ', !prof !{!"branch_weights", i32 1, i32 2000}'
# Instructions, of which a millisecond's worth is usual, and a second's if all miss the cache.
_MOST_BETWEEN_POLLS = 2_000_000
_POLL = "load atomic i32, ptr %stop monotonic, align 4"
_STACK_ALIGNMENT = 64  # LLVM would take a longer vector to be aligned to its own length


class Lanes(NamedTuple):
    """How the rows, or the elements, that are computed together lie in registers."""

    width: int  # of one register
    interleave: int  # several independent registers hide the latency of each other's instructions

    @property
    def total(self) -> int:
        return self.width * self.interleave


ONE_ROW = Lanes(1, 1)


class Builder:
    def __init__(self, processor: Processor, lanes: Lanes) -> None:
        self.processor, self.lanes = processor, lanes
        self.one_row = lanes == ONE_ROW
        self.compact = False  # whether short code matters more than fast code
        self.lanes_are_rows = True
        self.live = lanes.total  # the other lanes are past the end of an array
        self.has_fma, self.has_mask_registers = processor.has_fma, processor.has_mask_registers
        self.root = self.scope = Scope(None, conditional=True)
        self.definitions: dict[str, str] = {}  # of the helper functions, by name
        self.known: dict[Hashable, Expr] = {}
        self._outlined: dict[str, str] = {}  # their names, by their text
        self._numbers = itertools.count()
        self._allocations: list[str] = []
        self._types: dict[tuple[DType, int], str] = {}
        self._value_types: dict[str, str] = {}
        self.active = self.constant(True, BOOL)  # the lanes whose results matter

    def name(self) -> str:
        return f"%v{next(self._numbers)}"

    def type(self, dtype: DType, varying: bool = False) -> str:
        key = dtype, varying and self.lanes.width
        if key not in self._types:
            names = {F32: "float", F64: "double", BOOL: "i1", POINTER: "ptr"}
            names[np.dtype(np.float16)] = "half"
            element = names.get(dtype, f"i{8 * dtype.itemsize}")
            if varying and dtype == BOOL and not self.has_mask_registers:
                # As wide as the values that it chooses between, which spares packing it.
                bits = 8 * self.processor.vector_bytes // self.lanes.width
                element = f"i{min(bits, 64)}"
            self._types[key] = self.vector(element) if varying else element
        return self._types[key]

    def vector(self, element: str) -> str:
        return f"<{self.lanes.width} x {element}>"

    def body(self) -> str:
        return "\n".join([*self._allocations, *interleave(self.root.lines)])

    def argument(self, name: str, dtype: DType) -> Expr:
        return Expr(self, dtype, [name], False, self.root)

    def constant(self, value: object, dtype: DType) -> Expr:
        number = value if type(value) is dtype.type else np.asarray(value).astype(dtype)[()]
        assert isinstance(number, np.generic)
        key = dtype, number.tobytes()
        if key not in self.known:
            text = str(number).lower()
            if dtype == F64:
                text = f"0x{int(number.view(np.uint64)):016X}"
            elif dtype == F32:  # LLVM writes a float as the double of the same value
                text = f"bitcast (i32 {number.view(np.int32)} to float)"
            self.known[key] = self.argument(text, dtype)
            self.known[key].const = number
        return self.known[key]

    def each(self, values: Sequence[object], dtype: DType) -> Expr:
        """A constant with a value for each lane."""
        scalars = [self.constant(x, dtype) for x in values]
        if all(x is scalars[0] for x in scalars):
            return scalars[0]
        return self.pack(scalars)

    def pack(self, scalars: Sequence[Expr]) -> Expr:
        """Uniform values side by side, one for each lane."""
        key = "pack", self.lanes, *scalars
        if (found := self.recall(key)) is not None:
            return found
        dtype, count = scalars[0].dtype, self.lanes.width
        if dtype == BOOL and any(x.const is None for x in scalars):
            return self.pack([x.to(I32) for x in scalars]).ne(0)
        type_ = self.type(dtype, True)
        element = type_.split()[-1][:-1]

        def known(x: Expr) -> str:
            if x.const is None:
                return "poison"
            return str(-int(x.const)) if dtype == BOOL and element != "i1" else x.registers[0]

        groups = [scalars[k : k + count] for k in range(0, len(scalars), count)]
        starts = ["<" + ", ".join(f"{element} {known(x)}" for x in group) + ">" for group in groups]

        def text(name: str, register: int) -> str:
            lines, last = [], starts[register]
            for i, x in enumerate(groups[register]):
                if x.const is None:
                    inserted = f"{type_} {last}, {element} {x.registers[0]}, i64 {i}"
                    lines.append(f"{name}.{i} = insertelement {inserted}")
                    last = f"{name}.{i}"
            return "\n".join([*lines, f"bitcast {type_} {last} to {type_}"])

        if all(x.const is not None for x in scalars):
            found = Expr(self, dtype, starts, True, self.root)
        else:
            found = self.write(dtype, True, text, self.outermost(*(x.scope for x in scalars)))
        self.known[key] = found
        return found

    def lane_numbers(self) -> Expr:
        return self.each(range(self.lanes.total), I32)

    @contextlib.contextmanager
    def across(self, lanes: Lanes, live: int) -> Iterator[None]:
        """Let the lanes be `live` elements of uniform arrays, and not rows."""
        before = self.lanes, self.live, self.active, self.lanes_are_rows
        self.lanes, self.live, self.lanes_are_rows = lanes, live, False
        self.active = self.each([i < live for i in range(lanes.total)], BOOL)
        try:
            yield
        finally:
            self.lanes, self.live, self.active, self.lanes_are_rows = before

    def write(
        self,
        dtype: DType,
        varying: bool,
        text: Callable[[str, int], str],
        scope: Scope | None = None,
        *,
        pure: bool = False,
    ) -> Expr:
        """Write `text(name, register)` for each register. Its last line is the value for `name`.

        A register may need only that register of other values. A `pure` uniform value needs none.
        """
        scope = scope or self.scope
        names = [self.name() for _ in range(self.lanes.interleave if varying else 1)]
        for register, name in enumerate(names):
            steps, _, last = text(name, register).rpartition("\n")
            own = register if varying else SHARED if pure else None
            scope.lines.append(Line(f"{steps}\n{name} = {last}", own))
            self._value_types[name] = self.type(dtype, varying)
        return Expr(self, dtype, names, varying, scope)

    def do(self, text: str) -> None:
        self.scope.lines.append(Line(text))

    def recall(self, key: Hashable) -> Expr | None:
        found = self.known.get(key)
        return found if found is not None and found.scope.is_open else None

    def outermost(self, *scopes: Scope) -> Scope:
        """The outermost place for an instruction that needs values from `scopes`."""
        found = self.scope.floor
        for scope in scopes:
            while not scope.is_open and scope.parent is not None:
                scope = scope.parent
            found = scope if scope.depth > found.depth else found
        return found

    def pure(self, dtype: DType, template: str, *operands: Expr) -> Expr:
        """An instruction in which `{0}`, `{1}`... are the operands, and `{r}` is its own name.

        `{T}` is its type, `{A}` that of its first operand, and `{F}` that of LLVM's flags.
        """
        key = template, dtype, *operands
        if (found := self.recall(key)) is not None:
            return found
        varying = any(x.varying for x in operands)
        wide = list(map(self.spread, operands)) if varying else operands
        types = {
            "T": self.type(dtype, varying),
            "A": self.type(operands[0].dtype, varying),
            "F": self.vector("i1") if varying else "i1",
        }

        def text(name: str, register: int) -> str:
            return template.format(*(x.registers[register] for x in wide), r=name, **types)

        scope = self.outermost(*(x.scope for x in wide))
        result = self.known[key] = self.write(dtype, varying, text, scope, pure=True)
        return result

    def spread(self, x: Expr) -> Expr:
        """The same value in every lane."""
        if x.varying:
            return x
        if (found := self.recall(("spread", x, self.lanes))) is not None:
            return found
        type_ = self.type(x.dtype, True)
        element, value = type_.split()[-1][:-1], x.registers[0]
        wide_flag = x.dtype == BOOL and element != "i1"
        if x.const is not None:
            scope, name = self.root, f"splat ({element} {-int(x.const) if wide_flag else value})"
        else:
            scope, name = self.outermost(x.scope), self.name()
            if wide_flag:
                scope.lines.append(Line(f"{name}.w = sext i1 {value} to {element}", SHARED))
                value = f"{name}.w"
            text = (
                f"{name}.0 = insertelement {type_} poison, {element} {value}, i64 0\n"
                f"{name} = shufflevector {type_} {name}.0, {type_} poison, "
                f"{self.vector('i32')} zeroinitializer"
            )
            scope.lines.append(Line(text, SHARED))
            self._value_types[name] = type_
        found = Expr(self, x.dtype, [name] * self.lanes.interleave, True, scope)
        self.known["spread", x, self.lanes] = found
        return found

    def first_lane(self, x: Expr) -> Expr:
        if not x.varying:
            return x
        if x.dtype == BOOL:
            return self.first_lane(x.to(I32)).ne(0)
        text = f"extractelement {self.type(x.dtype, True)} {x.registers[0]}, i64 0"
        return self.write(x.dtype, False, lambda *_: text)

    def flags(self, mask: Expr, register: int) -> str:
        """One register of a mask as LLVM's own vector of flags."""
        value = self.spread(mask).registers[register]
        if self.has_mask_registers:
            return value
        name = self.name()
        self.do(f"{name} = icmp slt {self.type(BOOL, True)} {value}, zeroinitializer")
        return name

    def _register_bits(self, mask: Expr, register: int) -> Expr:
        flags, bits = self.flags(mask, register), f"i{self.lanes.width}"
        text = (
            f"{{0}}.b = bitcast {self.vector('i1')} {flags} to {bits}\nzext {bits} {{0}}.b to i64"
        )
        return self.write(I64, False, lambda name, _: text.format(name))

    def bits(self, mask: Expr) -> Expr:
        """A mask as an integer with a bit for each lane."""
        result = self.constant(0, I64)
        for register in range(self.lanes.interleave):
            result |= self._register_bits(mask, register) << register * self.lanes.width
        return result

    def count(self, mask: Expr) -> Expr:
        counts = [
            self._register_bits(mask, register).call("ctpop")
            for register in range(self.lanes.interleave)
        ]
        return sum(counts[1:], counts[0])

    def mask(self, bits: Expr) -> Expr:
        """The inverse of `bits`."""
        count, flags = self.lanes.width, self.vector("i1")
        shifted = [bits >> register * count for register in range(self.lanes.interleave)]

        def text(name: str, register: int) -> str:
            widen = "bitcast" if self.has_mask_registers else "sext"
            return (
                f"{name}.t = trunc i64 {shifted[register].registers[0]} to i{count}\n"
                f"{name}.f = bitcast i{count} {name}.t to {flags}\n"
                f"{widen} {flags} {name}.f to {self.type(BOOL, True)}"
            )

        return self.write(BOOL, True, text)

    def any(self, mask: Expr) -> Expr:
        if not mask.varying:
            return mask
        value = mask.registers[0]
        for register in mask.registers[1:]:
            name = self.name()
            self.do(f"{name} = or {self.type(BOOL, True)} {value}, {register}")
            value = name
        return self._register_bits(Expr(self, BOOL, [value], True, self.scope), 0).ne(0)

    def allocate(self, type_: str) -> Expr:
        """A little memory on the stack."""
        name = self.name()
        self._value_types[name] = "ptr"
        self._allocations.append(f"{name} = alloca {type_}, align {_STACK_ALIGNMENT}")
        return self.argument(name, POINTER)

    def variable_place(self, type_: str) -> str:
        """The end of a `load` or `store` of a new variable."""
        return f"{self.allocate(type_).registers[0]}, align {_STACK_ALIGNMENT}"

    @contextlib.contextmanager
    def _nested(self, before: str, after: str, *, conditional: bool) -> Iterator[None]:
        """If the body raises, nothing of it is written."""
        outer, active = self.scope, self.active
        self.scope = inner = Scope(outer, conditional=conditional)
        try:
            yield
        finally:
            self.scope, self.active, inner.is_open = outer, active, False
        outer.lines += [Line(before), *inner.lines, Line(after)]
        outer.repeated += inner.repeated

    @contextlib.contextmanager
    def when(self, flag: Expr, *, rarely: bool = False) -> Iterator[None]:
        """Run the body if a uniform flag is set."""
        yes, end = self.name(), self.name()
        jump = f"br i1 {flag.registers[0]}, label {yes}, label {end}{_RARELY if rarely else ''}"
        with self._nested(f"{jump}\n{yes[1:]}:", f"br label {end}\n{end[1:]}:", conditional=True):
            yield

    @contextlib.contextmanager
    def loop(self, steps: float = math.inf) -> Iterator[Callable[[Expr], None]]:
        """Repeat the body. It gets a function that leaves the loop unless a flag is set.

        That happens within so many `steps`. Code that could run for long polls.
        """
        top, end = self.name(), self.name()

        def go_on_if(flag: Expr) -> None:
            onward = self.name()
            self.do(f"br i1 {flag.registers[0]}, label {onward}, label {end}\n{onward[1:]}:")

        before, after = f"br label {top}\n{top[1:]}:", f"br label {top}\n{end[1:]}:"
        with self._nested(before, after, conditional=False):
            yield go_on_if
            body = self.scope
            if (work := max(steps, 1) * body.work) > _MOST_BETWEEN_POLLS:
                work = body.work
                self.poll()
            body.repeated = work - len(body.lines)
        if self.scope.work > _MOST_BETWEEN_POLLS:
            self.poll()

    @contextlib.contextmanager
    def back_in(self, scope: Scope) -> Iterator[None]:
        """Write in an outer scope, before the scopes that are open in it, and so without them."""
        inner, later = self.scope, []
        while self.scope is not scope and self.scope.parent is not None:
            later.append(self.scope)
            self.scope.is_open, self.scope = False, self.scope.parent
        try:
            yield
        finally:
            self.scope = inner
            for hidden in later:
                hidden.is_open = True

    @contextlib.contextmanager
    def outlined(self) -> Iterator[None]:
        """Write the body, whose results are all in memory, as a function. Equal ones are shared."""
        outer, first = self.scope, len(self._allocations)
        self.scope = inner = Scope(outer, conditional=True)
        try:
            yield
        finally:
            self.scope, inner.is_open = outer, False
        body, free = renamed("\n".join([*self._allocations[first:], *interleave(inner.lines)]))
        del self._allocations[first:]
        text = function_text([f"{self._value_types[x]} {new}" for x, new in free.items()], body)
        name = self._outlined.setdefault(text, f"part.{len(self._outlined)}")
        self.definitions[name] = f"define internal i32 @{name}{text}"
        outer.repeated += inner.work
        self.call(name, [f"{self._value_types[x]} {x}" for x in free])

    def call(self, name: str, arguments: Sequence[str]) -> None:
        """Call one of the `definitions` that `function_text` has made."""
        self.do(f"call i32 @{name}({', '.join(['ptr %stop', *arguments])})")
        if _POLL in self.definitions[name]:  # then it may have ended early
            self.poll()

    def leave_function(self, status: int) -> None:
        self.do(f"ret i32 {status}\n{self.name()[1:]}:")

    def poll(self) -> None:
        """Let the runtime handle a signal, or end the call after an error in another thread.

        No vector register survives that call. What a loop carries in one is set aside here, or
        LLVM would keep it in memory in every step. `preserve_allcc` is no way out: with AVX, such a
        function ends in `vzeroupper`, which clears half of each register that it has restored.
        """
        carried = self.scope.carried
        with self.when(self.write(I32, False, lambda *_: _POLL).ne(0), rarely=True):
            spares = [(x, self.variable_place(type_), type_) for x, type_ in carried.items()]
            for place, spare, type_ in spares:
                self.do(f"{(value := self.name())} = load {type_}, ptr {place}")
                self.do(f"store volatile {type_} {value}, ptr {spare}")
            ends = self.write(I32, False, lambda *_: "call i32 @attend(ptr %stop)")
            with self.when(ends.ne(0)):
                self.leave_function(2)
            for place, spare, type_ in spares:
                self.do(f"{(value := self.name())} = load volatile {type_}, ptr {spare}")
                self.do(f"store {type_} {value}, ptr {place}")
        self.scope.repeated = -len(self.scope.lines)

    def library_call(self, function: str, operands: Sequence[Expr]) -> Expr:
        """Call a function of the C library on doubles, lane by lane."""
        count = len(operands)
        self.definitions[function] = _each_lane(function, count)
        varying = any(x.varying for x in operands)
        type_, size = self.type(F64, varying), self.lanes.total if varying else 1
        registers = range(self.lanes.interleave if varying else 1)
        places = []
        for x in operands:
            wide = self.spread(x.to(F64)) if varying else x.to(F64)
            places.append(self.allocate(f"[{max(size, 8)} x double]").registers[0])
            for register in registers:
                at = self.name()
                self.do(f"{at} = getelementptr {type_}, ptr {places[-1]}, i64 {register}")
                self.do(f"store {type_} {wide.registers[register]}, ptr {at}, align 8")
        self.do(f"call void @each_{function}({''.join(f'ptr {x}, ' for x in places)}i64 {size})")

        def text(name: str, register: int) -> str:
            at = f"{name}.p = getelementptr {type_}, ptr {places[0]}, i64 {register}"
            return f"{at}\nload {type_}, ptr {name}.p, align 8"

        return self.write(F64, varying, text).to(operands[0].dtype)


def function_text(params: Sequence[str], body: str) -> str:
    """All of a helper function that follows its name."""
    return f"({', '.join(['ptr %stop', *params])}) noinline #0 {{\nentry:\n{body}\nret i32 0\n}}"


def _each_lane(function: str, count: int) -> str:
    loads = "\n".join(
        f"%p{i} = getelementptr double, ptr %a{i}, i64 %i\n%x{i} = load double, ptr %p{i}"
        for i in range(count)
    )
    return f"""
declare double @{function}({", ".join(["double"] * count)})
define internal void @each_{function}({"".join(f"ptr %a{i}, " for i in range(count))}i64 %n) {{
entry:
br label %loop
loop:
%i = phi i64 [0, %entry], [%next, %loop]
{loads}
%y = call double @{function}({", ".join(f"double %x{i}" for i in range(count))})
store double %y, ptr %p0
%next = add i64 %i, 1
%more = icmp slt i64 %next, %n
br i1 %more, label %loop, label %end
end:
ret void
}}"""


class Variable:
    """A scalar that can change. LLVM keeps it in registers."""

    def __init__(self, builder: Builder, dtype: DType, varying: bool) -> None:
        self._builder, self.dtype, self.varying = builder, dtype, varying
        self._type = builder.type(dtype, varying)
        count = builder.lanes.interleave if varying else 1
        self._places = [builder.variable_place(self._type) for _ in range(count)]
        self._depth = builder.scope.depth

    @classmethod
    def of(cls, builder: Builder, value: Expr, varying: bool = False) -> "Variable":
        variable = cls(builder, value.dtype, varying or value.varying)
        variable.set(value)
        return variable

    def get(self) -> Expr:
        return self._builder.write(
            self.dtype, self.varying, lambda _, k: f"load {self._type}, ptr {self._places[k]}"
        )

    def set(self, value: ExprLike, mask: Expr | None = None) -> None:
        """Assign `value`, in the lanes of `mask`."""
        builder = self._builder
        new = value if isinstance(value, Expr) else builder.constant(value, self.dtype)
        if mask is not None:
            new = mask.select(new, self.get())
        new = builder.spread(new) if self.varying else new
        for register, place in zip(new.registers, self._places, strict=True):
            builder.do(f"store {self._type} {register}, ptr {place}")
        is_mask = self.dtype == BOOL and builder.has_mask_registers
        scope, in_vector = builder.scope, (self.varying or self.dtype.kind == "f") and not is_mask
        while in_vector and scope.parent is not None and scope.depth > self._depth:
            scope.carried.update(dict.fromkeys(self._places, self._type))
            scope = scope.parent
