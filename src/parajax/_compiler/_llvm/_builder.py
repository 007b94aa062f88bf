"""Writing LLVM IR, line by line.

An instruction without side effects is written once, in the outermost loop that has its operands.
"""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from .._ir._graph import BOOL, F32, F64, I32, I64, DType
from ._lines import ONE_ROW, SHARED, Atom, Function, Lanes, Line, Name, Role, Scope
from ._target import Processor
from ._values import POINTER, Expr, ExprLike

# A line's template, whose last instruction gives the value, and then its operands.
Instruction: TypeAlias = tuple[str, *tuple[Atom, ...]]

POLL = "load atomic i32, ptr %stop monotonic, align 4"
_RARELY = ', !prof !{{!"branch_weights", i32 1, i32 2000}}'
# Instructions, of which a millisecond's worth is usual, and a second's if all miss the cache.
_MOST_BETWEEN_POLLS = 2_000_000
_ON_THE_STACK = "align 64"  # LLVM would take a longer vector to be aligned to its own length


class Builder:
    """The functions of one kernel, and the place in them at which code is being written."""

    def __init__(self, processor: Processor, lanes: Lanes) -> None:
        self.processor, self.lanes = processor, lanes
        self.compact = False  # whether short code matters more than fast code
        self.outlines = False  # whether a loop that fills arrays is a function
        self.uses = collections.Counter[str]()  # of each operation in the program
        self.lanes_are_rows = True
        self.live = lanes.total  # the other lanes are past the end of an array
        self.has_fma, self.has_mask_registers = processor.has_fma, processor.has_mask_registers
        self.root = self.scope = Scope(None, Function(), lanes, conditional=True)
        self.definitions: dict[str, str] = {}  # of the helper functions, by name
        self.bodies: dict[str, Scope] = {}  # of those that another builder has written
        self.outlined: dict[Hashable, str] = {}  # their names, by their text or their work
        self.scratch: dict[Scope, Expr] = {}  # the memory of the kernel's function, and of tasks
        self.known: dict[Hashable, Expr] = {}
        self._types: dict[tuple[DType, int], str] = {}
        self.active = self.constant(True, BOOL)  # the lanes whose results matter

    @property
    def one_row(self) -> bool:
        return self.scope.lanes == ONE_ROW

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

    def argument(self, text: str, dtype: DType, varying: bool = False) -> Expr:
        """A parameter of the function that is being written."""
        name = Name(text, self.type(dtype, varying), self.scope.function)
        return Expr(self, dtype, [name], varying, self.scope)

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
            self.known[key] = Expr(self, dtype, [text], False, self.root)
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
            return str(-int(x.const) if dtype == BOOL and element != "i1" else x.atom)

        groups = [scalars[k : k + count] for k in range(0, len(scalars), count)]
        starts = ["<" + ", ".join(f"{element} {known(x)}" for x in group) + ">" for group in groups]

        def inserted(register: int) -> Instruction:
            lines, last = [], starts[register]
            for i, x in enumerate(groups[register]):
                if x.const is None:
                    operands = f"{type_} {last}, {element} {{{i}}}, i64 {i}"
                    lines.append(f"{{r}}.{i} = insertelement {operands}")
                    last = f"{{r}}.{i}"
            template = "\n".join([*lines, f"bitcast {type_} {last} to {type_}"])
            return template, *(x.atom for x in groups[register])

        if all(x.const is not None for x in scalars):
            found = Expr(self, dtype, starts, True, self.root)
        else:
            found = self.write(dtype, True, inserted, self.outermost(*(x.scope for x in scalars)))
        self.known[key] = found
        return found

    def lane_numbers(self) -> Expr:
        return self.each(range(self.lanes.total), I32)

    @contextlib.contextmanager
    def across(self, lanes: Lanes, live: int) -> Iterator[None]:
        """Let the lanes be `live` elements of uniform arrays, and not rows."""
        with self._with_lanes(lanes):
            self.live, self.lanes_are_rows = live, False
            self.active = self.each([i < live for i in range(lanes.total)], BOOL)
            yield

    @contextlib.contextmanager
    def _with_lanes(self, lanes: Lanes) -> Iterator[None]:
        before = self.lanes, self.live, self.active, self.lanes_are_rows
        self.lanes, self.live, self.lanes_are_rows = lanes, lanes.total, True
        self.active = self.constant(True, BOOL)
        try:
            yield
        finally:
            self.lanes, self.live, self.active, self.lanes_are_rows = before

    def write(
        self,
        dtype: DType,
        varying: bool,
        instruction: Callable[[int], Instruction],
        scope: Scope | None = None,
        *,
        pure: bool = False,
    ) -> Expr:
        """Write `instruction(register)` for each register of a value.

        It may need only that register of other values. A `pure` uniform value needs none.
        """
        scope, type_ = scope or self.scope, self.type(dtype, varying)
        names = [scope.function.name(type_) for _ in range(self.lanes.interleave if varying else 1)]
        for register, name in enumerate(names):
            template, *operands = instruction(register)
            own = register if varying else SHARED if pure else None
            scope.lines.append(Line(_defining(template), tuple(operands), name, own))
        return Expr(self, dtype, names, varying, scope)

    def uniform(self, dtype: DType, template: str, *operands: Atom) -> Expr:
        """An instruction that stays in its place, and gives one value for all lanes."""
        return self.write(dtype, False, lambda _: (template, *operands))

    def define(self, type_: str, template: str, *operands: Atom) -> Name:
        """The same for a value of any of LLVM's types."""
        name = self.scope.function.name(type_)
        self.scope.lines.append(Line(_defining(template), operands, name))
        return name

    def do(self, template: str, *operands: Atom) -> None:
        self.scope.lines.append(Line(template, operands))

    def address(self, base: Expr, offset: int) -> Expr:
        """The pointer so many bytes after `base`, which is known wherever that is."""
        name = base.scope.function.name("ptr")
        name.address = Line(
            f"{{r}} = getelementptr i8, ptr {{0}}, i64 {offset}", (base.atom,), name
        )
        base.scope.lines.append(name.address)
        return Expr(self, POINTER, [name], False, base.scope)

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
        types = self.type(dtype, varying), self.type(operands[0].dtype, varying)
        typed = _typed(template, *types, self.vector("i1") if varying else "i1")
        scope = self.outermost(*(x.scope for x in wide))
        result = self.known[key] = self.write(
            dtype, varying, lambda k: (typed, *[x.registers[k] for x in wide]), scope, pure=True
        )
        return result

    def spread(self, x: Expr) -> Expr:
        """The same value in every lane."""
        if x.varying:
            return x
        if (found := self.recall(("spread", x, self.lanes))) is not None:
            return found
        type_ = self.type(x.dtype, True)
        element, name = type_.split()[-1][:-1], x.atom
        wide_flag = x.dtype == BOOL and element != "i1"
        if x.const is not None:
            scope, name = self.root, f"splat ({element} {-int(x.const) if wide_flag else name})"
        else:
            scope, value = self.outermost(x.scope), "{r}.w" if wide_flag else "{0}"
            template = f"{{r}}.w = sext i1 {{0}} to {element}\n" * wide_flag + (
                f"{{r}}.0 = insertelement {type_} poison, {element} {value}, i64 0\n"
                f"{{r}} = shufflevector {type_} {{r}}.0, {type_} poison, "
                f"{self.vector('i32')} zeroinitializer"
            )
            name = scope.function.name(type_)
            scope.lines.append(Line(template, (x.atom,), name, SHARED))
        found = Expr(self, x.dtype, [name] * self.lanes.interleave, True, scope)
        self.known["spread", x, self.lanes] = found
        return found

    def lane(self, x: Expr, number: int = 0) -> Expr:
        """The value in one lane."""
        if not x.varying:
            return x
        if x.dtype == BOOL:
            return self.lane(x.to(I32), number).ne(0)
        register, place = divmod(number, self.lanes.width)
        template = f"extractelement {self.type(x.dtype, True)} {{0}}, i64 {place}"
        return self.uniform(x.dtype, template, x.registers[register])

    def shuffle(self, a: Expr, b: Expr, picks: Sequence[int]) -> Expr:
        """Lanes from one register of `a` and then one of `b`, by their numbers."""
        listed = ", ".join(f"i32 {pick}" for pick in picks)
        template = f"shufflevector {{T}} {{0}}, {{T}} {{1}}, {self.vector('i32')} <{listed}>"
        return self.pure(a.dtype, template, self.spread(a), self.spread(b))

    def flags(self, mask: Expr, register: int) -> Atom:
        """One register of a mask as LLVM's own vector of flags."""
        value = self.spread(mask).registers[register]
        if self.has_mask_registers:
            return value
        template = f"icmp slt {self.type(BOOL, True)} {{0}}, zeroinitializer"
        return self.define(self.vector("i1"), template, value)

    def _register_bits(self, mask: Expr, register: int) -> Expr:
        bits = f"i{self.lanes.width}"
        cast = f"{{r}}.b = bitcast {self.vector('i1')} {{0}} to {bits}"
        return self.uniform(I64, f"{cast}\nzext {bits} {{r}}.b to i64", self.flags(mask, register))

    def bits(self, mask: Expr) -> Expr:
        """A mask as an integer with a bit for each lane."""
        result = self.constant(0, I64)
        for register in range(self.lanes.interleave):
            result |= self._register_bits(mask, register) << register * self.lanes.width
        return result

    def count(self, mask: Expr) -> Expr:
        counts = [self._register_bits(mask, k).call("ctpop") for k in range(self.lanes.interleave)]
        return sum(counts[1:], counts[0])

    def mask(self, bits: Expr) -> Expr:
        """The inverse of `bits`."""
        count, flags = self.lanes.width, self.vector("i1")
        shifted = [bits >> register * count for register in range(self.lanes.interleave)]
        widen = "bitcast" if self.has_mask_registers else "sext"
        template = (
            f"{{r}}.t = trunc i64 {{0}} to i{count}\n"
            f"{{r}}.f = bitcast i{count} {{r}}.t to {flags}\n"
            f"{widen} {flags} {{r}}.f to {self.type(BOOL, True)}"
        )
        return self.write(BOOL, True, lambda register: (template, shifted[register].atom))

    def any(self, mask: Expr) -> Expr:
        if not mask.varying:
            return mask
        value, type_ = mask.registers[0], self.type(BOOL, True)
        for register in mask.registers[1:]:
            value = self.define(type_, f"or {type_} {{0}}, {{1}}", value, register)
        return self._register_bits(Expr(self, BOOL, [value], True, self.scope), 0).ne(0)

    def allocate(self, type_: str) -> Name:
        """A little memory on the stack."""
        function = self.scope.function
        name = function.name("ptr")
        function.allocations.append(Line(f"{{r}} = alloca {{0}}, {_ON_THE_STACK}", (type_,), name))
        return name

    @contextlib.contextmanager
    def _inside(self, inner: Scope) -> Iterator[None]:
        outer, active, self.scope = self.scope, self.active, inner
        try:
            yield
        finally:
            self.scope, self.active, inner.is_open = outer, active, False

    @contextlib.contextmanager
    def _nested(self, before: Line, after: Line, role: Role, times: float) -> Iterator[None]:
        """Write an inner scope. If the body raises, nothing of it is written."""
        outer = self.scope
        inner = Scope(outer, outer.function, outer.lanes, conditional=role == "plain")
        inner.role, inner.times = role, times
        with self._inside(inner):
            yield
        inner.span = range(len(outer.lines), len(outer.lines) + len(inner.lines) + 2)
        outer.inner.append(inner)
        outer.lines += [before, *inner.lines, after]
        outer.repeated += inner.repeated

    @contextlib.contextmanager
    def function(self, lanes: Lanes | None = None) -> Iterator[Scope]:
        """Write the body of a new function, which may use the values of the one around it.

        With `lanes`, it has rows of its own.
        """
        outer = self.scope
        body = Scope(outer, Function(outer.function), lanes or outer.lanes, conditional=True)
        with self._with_lanes(lanes) if lanes else contextlib.nullcontext(), self._inside(body):
            yield body
        outer.inner.append(body)

    @contextlib.contextmanager
    def when(self, flag: Expr, *, rarely: bool = False, chance: float = 1) -> Iterator[None]:
        """Run the body if a uniform flag is set, which it is expected to be with that `chance`."""
        yes, end = self.scope.function.label(), self.scope.function.label()
        jump = Line(
            f"br i1 {{0}}, label %{yes}, label %{end}{_RARELY * rarely}\n{yes}:", (flag.atom,)
        )
        with self._nested(jump, Line(f"br label %{end}\n{end}:"), "plain", chance * (not rarely)):
            yield

    @contextlib.contextmanager
    def loop(
        self, steps: float = math.inf, expected: float = 1, role: Role = "array"
    ) -> Iterator[Callable[[Expr], None]]:
        """Repeat the body. It gets a function that leaves the loop unless a flag is set.

        That happens within so many `steps`, and mostly after those `expected`. Code that could run
        for long polls.
        """
        label = self.scope.function.label
        top, end = label(), label()

        def go_on_if(flag: Expr) -> None:
            onward = label()
            self.do(f"br i1 {{0}}, label %{onward}, label %{end}\n{onward}:", flag.atom)

        before, after = Line(f"br label %{top}\n{top}:"), Line(f"br label %{top}\n{end}:")
        with self._nested(before, after, role, expected):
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
        is_other_function = scope.function is not inner.function
        try:
            with self._with_lanes(scope.lanes) if is_other_function else contextlib.nullcontext():
                yield
        finally:
            self.scope = inner
            for hidden in later:
                hidden.is_open = True

    def leave_function(self, status: int) -> None:
        self.do(f"ret i32 {status}\n{self.scope.function.label()}:")

    def poll(self) -> None:
        """Let the runtime handle a signal, or end the call after an error in another thread.

        No vector register survives that call. What a loop carries in one is set aside here, or
        LLVM would keep it in memory in every step. `preserve_allcc` is no way out: with AVX, such a
        function ends in `vzeroupper`, which clears half of each register that it has restored.
        """
        carried = self.scope.carried
        with self.when(self.uniform(I32, POLL).ne(0), rarely=True):
            spares = [(x, self.allocate(type_), type_) for x, type_ in carried.items()]
            for place, spare, type_ in spares:
                value = self.define(type_, _load(type_), place)
                self.do(_store(f"volatile {type_}"), value, spare)
            with self.when(self.uniform(I32, "call i32 @attend(ptr %stop)").ne(0)):
                self.leave_function(2)
            for place, spare, type_ in spares:
                self.do(_store(type_), self.define(type_, _load(f"volatile {type_}"), spare), place)
        self.has_polled()

    def has_polled(self) -> None:
        self.scope.repeated = -len(self.scope.lines)

    def library_call(self, function: str, operands: Sequence[Expr]) -> Expr:
        """Call a function of the C library on doubles, lane by lane."""
        count = len(operands)
        self.definitions[function] = _each_lane(function, count)
        varying = any(x.varying for x in operands)
        type_, size = self.type(F64, varying), self.lanes.total if varying else 1
        places = []
        for x in operands:
            wide = self.spread(x.to(F64)) if varying else x.to(F64)
            places.append(self.allocate(f"[{max(size, 8)} x double]"))
            for k, register in enumerate(wide.registers):
                at = self.define("ptr", f"getelementptr {type_}, ptr {{0}}, i64 {k}", places[-1])
                self.do(f"store {type_} {{0}}, ptr {{1}}, align 8", register, at)
        pointers = "".join(f"ptr {{{i}}}, " for i in range(count))
        self.scope.unseen["library"] += size
        self.do(f"call void @each_{function}({pointers}i64 {size})", *places)

        def load(register: int) -> Instruction:
            at = f"{{r}}.p = getelementptr {type_}, ptr {{0}}, i64 {register}"
            return f"{at}\nload {type_}, ptr {{r}}.p, align 8", places[0]

        return self.write(F64, varying, load).to(operands[0].dtype)


@functools.lru_cache(maxsize=4096)
def _defining(template: str) -> str:
    """The template with its last instruction's value given to `{r}`."""
    steps, newline, last = template.rpartition("\n")
    return f"{steps}{newline}{{r}} = {last}"


@functools.lru_cache(maxsize=4096)
def _typed(template: str, own: str, first: str, flags: str) -> str:
    return template.replace("{T}", own).replace("{A}", first).replace("{F}", flags)


def _load(type_: str) -> str:
    return f"load {type_}, ptr {{0}}, {_ON_THE_STACK}"


def _store(type_: str) -> str:
    return f"store {type_} {{0}}, ptr {{1}}, {_ON_THE_STACK}"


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
        self._places = [builder.allocate(self._type) for _ in range(count)]
        self._depth = builder.scope.depth

    @classmethod
    def of(cls, builder: Builder, value: Expr, varying: bool = False) -> "Variable":
        variable = cls(builder, value.dtype, varying or value.varying)
        variable.set(value)
        return variable

    def get(self) -> Expr:
        return self._builder.write(
            self.dtype, self.varying, lambda k: (_load(self._type), self._places[k])
        )

    def set(self, value: ExprLike, mask: Expr | None = None) -> None:
        """Assign `value`, in the lanes of `mask`."""
        builder = self._builder
        new = value if isinstance(value, Expr) else builder.constant(value, self.dtype)
        if mask is not None:
            new = mask.select(new, self.get())
        new = builder.spread(new) if self.varying else new
        for register, place in zip(new.registers, self._places, strict=True):
            builder.do(_store(self._type), register, place)
        is_mask = self.dtype == BOOL and builder.has_mask_registers
        scope, in_vector = builder.scope, (self.varying or self.dtype.kind == "f") and not is_mask
        while in_vector and scope.parent is not None and scope.depth > self._depth:
            scope.carried.update(dict.fromkeys(self._places, self._type))
            scope = scope.parent
