"""Functions that the runtime calls, and `parallel_for`, which has it call one on many threads.

All of them have one signature. A kernel's own function takes its buffers as the closure, and the
number of rows as its number. Each gives 1 if a row has an error, 2 if the call was ended, or 0.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from .._ir._graph import I32, I64
from ._builder import POLL, Builder
from ._lines import Lanes, Line, Scope
from ._outlining import closure, function_text
from ._target import Processor
from ._values import POINTER, Expr

# The runtime's functions. docs/compiler.md says what they do.
ATTEND, PARALLEL_FOR = "parajax_attend", "parajax_parallel_for"

_PARAMETERS = "ptr %thread", "ptr %closure", "i64 %number"  # after the word that is polled


class Scratch(NamedTuple):
    """A kernel's scratch memory in bytes, on both sides of the pointers that `scratch` gives.

    The kernel's own function has one such pointer, and each thread's tasks another. Below each lie
    so many bytes for each thread of the call.
    """

    shared_below: int
    shared: int
    own_below: int
    own: int

    def for_thread(self, threads: int) -> int:
        return threads * self.own_below + self.own

    def for_all(self, threads: int) -> int:
        return threads * self.shared_below + self.shared

    def total(self, threads: int) -> int:
        return self.for_all(threads) + threads * self.for_thread(threads)


def scratch(builder: Builder) -> Expr:
    """The memory of the function that is being written, which no other thread uses meanwhile."""
    return builder.uniform(POINTER, "load ptr, ptr %thread")


def threads(builder: Builder) -> Expr:
    """The most threads that this call of the kernel has."""
    template = "{r}.p = getelementptr i64, ptr %thread, i64 1\nload i64, ptr {r}.p"
    return builder.uniform(I64, template)


def number(builder: Builder) -> Expr:
    return builder.uniform(I64, "add i64 %number, 0")


@contextlib.contextmanager
def parallel_for(builder: Builder, count: Expr, lanes: Lanes) -> Iterator[Expr]:
    """Write the body as a task, which runs once for each number below `count`, on any thread.

    Its rows lie in `lanes`. It may read all values from outside, and its results are in memory.
    """
    with builder.function(lanes) as body:
        body.role, body.function.may_fork = "block", True
        builder.scratch[body] = scratch(builder)
        yield number(builder)
    kept, renamed = closure(body)
    fields = builder.allocate(record := "<{" + ", ".join(x.type for x in kept) + "}>")
    loads = []
    for place, name in enumerate(kept):
        field = f"getelementptr {{0}}, ptr {{1}}, i64 0, i32 {place}"
        at = builder.define("ptr", field, record, fields)
        builder.do(f"store {name.type} {{0}}, ptr {{1}}, align 1", name, at)
        load = f"{{r}}.p = {field}\n{{r}} = load {name.type}, ptr {{r}}.p, align 1"
        loads.append(Line(load, (record, "%closure"), name))
    body.function.allocations[:0] = loads
    text = function_text(_PARAMETERS, body, renamed)
    task = builder.outlined.setdefault(text, f"task.{len(builder.outlined)}")
    _define(builder, task, text)
    call = f"call i32 @parallel_for(ptr %stop, ptr %thread, ptr @{task}, ptr {{0}}, i64 {{1}})"
    with builder.when(builder.uniform(I32, call, fields, count.atom).ne(0), rarely=True):
        builder.leave_function(2)
    builder.has_polled()


def define(builder: Builder, name: str, body: Scope) -> None:
    """Make `body` a function for the runtime. It flushes subnormal numbers to zero, as XLA does."""
    _define(builder, name, function_text(_PARAMETERS, body, {}))


def _define(builder: Builder, name: str, text: str) -> None:
    signature = ", ".join(["ptr %stop", *_PARAMETERS])
    entry = _in_mode(builder.processor, f"@{name}.body({signature})", flush=True)
    builder.definitions[name] = (
        f"define internal i32 @{name}.body{text}\n"
        f"define i32 @{name}({signature}) noinline #0 {{\n{entry}\n}}"
    )


def runtime_calls(processor: Processor) -> str:
    """`@attend`, and `@parallel_for`, which then polls. Neither flushes, for signal handlers."""
    fork = "ptr %thread, ptr %task, ptr %closure, i64 %count"
    signatures = {("attend", ATTEND): "ptr %stop", ("run_tasks", PARALLEL_FOR): fork}
    plain = "\n".join(
        f"declare i32 @{symbol}({signature})\n"
        f"define internal i32 @{name}({signature}) {'cold ' * (name == 'attend')}noinline #0 {{\n"
        f"{_in_mode(processor, f'@{symbol}({signature})', flush=False)}\n}}"
        for (name, symbol), signature in signatures.items()
    )
    return f"""{plain}
define internal i32 @parallel_for(ptr %stop, {fork}) noinline #0 {{
%status = call i32 @run_tasks({fork})
%word = {POLL}
%has_run = icmp eq i32 %status, 0
%is_set = icmp ne i32 %word, 0
%is_due = and i1 %has_run, %is_set
br i1 %is_due, label %due, label %done
due:
%ends = call i32 @attend(ptr %stop)
ret i32 %ends
done:
ret i32 %status
}}"""


def _in_mode(processor: Processor, call: str, *, flush: bool) -> str:
    """The body of a function that makes one call, with or without flushing."""
    bits = 0x8040 if processor.is_x86 else 1 << 24
    change = f"or {{}} %mode, {bits}" if flush else f"and {{}} %mode, {~bits}"
    if processor.is_x86:
        save = (
            "%old = alloca i32\n%new = alloca i32\ncall void @llvm.x86.sse.stmxcsr(ptr %old)\n"
            f"%mode = load i32, ptr %old\n%changed = {change.format('i32')}\n"
            "store i32 %changed, ptr %new\ncall void @llvm.x86.sse.ldmxcsr(ptr %new)"
        )
        restore = "call void @llvm.x86.sse.ldmxcsr(ptr %old)"
    else:
        save = (
            f"%mode = call i64 @llvm.aarch64.get.fpcr()\n%changed = {change.format('i64')}\n"
            "call void @llvm.aarch64.set.fpcr(i64 %changed)"
        )
        restore = "call void @llvm.aarch64.set.fpcr(i64 %mode)"
    return f"{save}\n%status = call i32 {call}\n{restore}\nret i32 %status"
