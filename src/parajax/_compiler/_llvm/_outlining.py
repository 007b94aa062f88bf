"""Writing a piece of code as a function of its own."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

from ._builder import POLL, Builder
from ._interleaving import interleave
from ._lines import Atom, Line, Name, Scope
from ._values import Expr

# Instructions, from which on a loop is a function. LLVM compiles short functions faster, and
# several at once, and equal ones are written once.
LEAST_OUTLINED = 4000
_MOST_POINTERS = 6


def function_text(
    params: Sequence[str], body: Scope, renamed: Mapping[Name, str], result: str = "i32 0"
) -> str:
    """All of a function that follows its name. Each first takes the word that it polls."""
    lines = (line.text(renamed) for line in (*body.function.allocations, *interleave(body.lines)))
    head = f"({', '.join(['ptr %stop', *params])}) noinline #0"
    return "\n".join([f"{head} {{", "entry:", *lines, f"ret {result}", "}"])


def closure(body: Scope) -> tuple[list[Name], dict[Name, str]]:
    """The outer names that a function's body has to be given, and what it calls all that it uses.

    With a few pointers, equal work on other arrays has the same text. More would not fit into
    registers, so each is made again from its base, and its offset can become part of an address.
    """
    used = (x for line in body.lines for x in line.uses if x.function is not body.function)
    captured = list(dict.fromkeys(used))
    addresses = {x: x.address for x in captured if x.address is not None}
    if len(addresses) <= _MOST_POINTERS:
        addresses = {}
    bases = (base for line in addresses.values() for base in line.uses)
    given = list(dict.fromkeys([*(x for x in captured if x not in addresses), *bases]))
    body.function.allocations += (line for x, line in addresses.items() if x not in given)
    return given, {x: f"%a{i}" for i, x in enumerate(dict.fromkeys([*given, *addresses]))}


@contextlib.contextmanager
def outlined(builder: Builder) -> Iterator[None]:
    """Write the body, whose results are all in memory, as a function. Equal ones are shared."""
    with builder.function() as body:
        yield
    params, renamed = closure(body)
    text = function_text([f"{x.type} {renamed[x]}" for x in params], body, renamed)
    name = builder.outlined.setdefault(text, f"outlined.{len(builder.outlined)}")
    builder.definitions[name] = f"define internal i32 @{name}{text}"
    builder.scope.repeated += body.work
    _call(builder, name, [(x.type, x) for x in params])


def call_shared(
    builder: Builder,
    name: str,
    write: Callable[..., None],
    operands: Sequence[Expr],
) -> None:
    """Call the function of this name, which `write(builder, *operands)` writes at its first use.

    Its operands are uniform, and its results are in memory.
    """
    may_fork = builder.scope.function.may_fork
    name += f".{builder.lanes.width}x{builder.lanes.interleave}{'.forks' * may_fork}"
    thread = [("ptr", "%thread")] * may_fork
    if name not in builder.definitions:
        own = Builder(builder.processor, builder.lanes)
        own.definitions, own.outlined = builder.definitions, builder.outlined
        own.root.function.may_fork = may_fork
        write(own, *(own.argument(f"%p{i}", x.dtype) for i, x in enumerate(operands)))
        params = [*thread, *((builder.type(x.dtype), f"%p{i}") for i, x in enumerate(operands))]
        text = function_text(list(map(" ".join, params)), own.root, {})
        builder.definitions[name] = f"define internal i32 @{name}{text}"
        builder.bodies[name] = own.root
    builder.scope.inner.append(builder.bodies[name])
    builder.scope.repeated += builder.bodies[name].work
    _call(builder, name, [*thread, *((builder.type(x.dtype), x.atom) for x in operands)])


def _call(builder: Builder, name: str, arguments: Sequence[tuple[str, Atom]]) -> None:
    """Call one of the `definitions` that `function_text` has made. Each argument has its type."""
    listed = "".join(f", {type_} {{{i}}}" for i, (type_, _) in enumerate(arguments))
    builder.do(f"call i32 @{name}(ptr %stop{listed})", *(x for _, x in arguments))
    text = builder.definitions[name]
    if POLL in text or "@parallel_for(" in text:  # then it may have ended early
        builder.poll()


def call_pure(
    builder: Builder, function: Callable[..., Sequence[Expr]], operands: Sequence[Expr], count: int
) -> list[Expr]:
    """`function(*operands)`, which gives `count` results, and is written once for each type.

    It has no branch and no memory, and its operands and results have one dtype and one register.
    """
    dtype, varying = operands[0].dtype, any(x.varying for x in operands)
    type_ = builder.type(dtype, varying)
    array = f"[{count} x {type_}]"
    name = f"{function.__name__}.{dtype}.{builder.lanes.width * varying}"
    if name not in builder.definitions:
        own = Builder(builder.processor, builder.lanes)
        params = [own.argument(f"%a{i}", dtype, varying) for i in range(len(operands))]
        value = "poison"
        for i, x in enumerate(function(*params)):
            template = f"insertvalue {array} {value}, {type_} {{0}}, {i}"
            value = own.define(array, template, x.atom).text
        listed = [f"{type_} %a{i}" for i in range(len(params))]
        text = function_text(listed, own.root, {}, f"{array} {value}")
        builder.definitions[name] = f"define internal {array} @{name}{text}"
        builder.bodies[name] = own.root
    operands = list(map(builder.spread, operands)) if varying else operands
    scope = builder.outermost(*(x.scope for x in operands))
    arguments = "".join(f", {type_} {{{i}}}" for i in range(len(operands)))
    joined, atoms = scope.function.name(array), tuple(x.atom for x in operands)
    scope.lines.append(Line(f"{{r}} = call {array} @{name}(ptr %stop{arguments})", atoms, joined))
    scope.inner.append(builder.bodies[name])
    parts = [(f"extractvalue {array} {{0}}, {i}", joined) for i in range(count)]
    return [builder.write(dtype, varying, [x].__getitem__, scope) for x in parts]
