"""Writing a piece of code as a function of its own."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from ._builder import POLL, Builder
from ._interleaving import interleave
from ._lines import Atom, Name, Scope


def function_text(params: Sequence[str], body: Scope, renamed: Mapping[Name, str]) -> str:
    """All of a function that follows its name. Each first takes the word that it polls."""
    lines = (line.text(renamed) for line in (*body.function.allocations, *interleave(body.lines)))
    head = f"({', '.join(['ptr %stop', *params])}) noinline #0"
    return "\n".join([f"{head} {{", "entry:", *lines, "ret i32 0", "}"])


def captures(body: Scope) -> list[Name]:
    """The names that a function's body uses from the functions around it."""
    used = (x for line in body.lines for x in line.uses if x.function is not body.function)
    return list(dict.fromkeys(used))


@contextlib.contextmanager
def outlined(builder: Builder) -> Iterator[None]:
    """Write the body, whose results are all in memory, as a function. Equal ones are shared."""
    with builder.function() as body:
        yield
    params = {x: f"%a{i}" for i, x in enumerate(captures(body))}
    text = function_text([f"{x.type} {new}" for x, new in params.items()], body, params)
    name = builder.outlined.setdefault(text, f"outlined.{len(builder.outlined)}")
    builder.definitions[name] = f"define internal i32 @{name}{text}"
    builder.scope.repeated += body.work
    call(builder, name, [(x.type, x) for x in params])


def call(builder: Builder, name: str, arguments: Sequence[tuple[str, Atom]]) -> None:
    """Call one of the `definitions` that `function_text` has made. Each argument has its type."""
    listed = "".join(f", {type_} {{{i}}}" for i, (type_, _) in enumerate(arguments))
    builder.do(f"call i32 @{name}(ptr %stop{listed})", *(x for _, x in arguments))
    if POLL in builder.definitions[name]:  # then it may have ended early
        builder.poll()
