"""Calls from a row's code back to Python."""

import numpy as np

from .._codegen._emitter import Emitter
from .._codegen._tensors import Tensor
from .._ir._graph import I32, I64, Op
from .._runtime import _callbacks


def callback(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    """Python sees each active lane's operands. If those are uniform, it sees them once."""
    builder, memory, (done,) = emitter.builder, emitter.memory, op.outputs
    addresses = builder.allocate(f"[{max(len(inputs), 1)} x ptr]").registers[0]
    for i, x in enumerate(inputs):
        copy, place = emitter.stored(x, varying=done.varying), builder.name()
        copy.fill(x)
        builder.do(f"{place} = getelementptr ptr, ptr {addresses}, i64 {i}")
        builder.do(f"store ptr {copy.buffer.pointer.registers[0]}, ptr {place}")
    active = builder.bits(builder.active) if done.varying else builder.any(builder.active).to(I64)
    text = _callbacks.description(op["number"], op["operands"])
    described = memory.constant(np.frombuffer(text, np.uint8)).pointer
    call = (
        f"call i32 @{_callbacks.SYMBOL}(ptr {memory.table_pointer.registers[0]}, "
        f"ptr {described.registers[0]}, ptr {addresses}, "
        f"i64 {builder.lanes.total if done.varying else 1}, i64 {active.registers[0]}, ptr %stop)"
    )
    builder.definitions[_callbacks.SYMBOL] = (
        f"declare i32 @{_callbacks.SYMBOL}(ptr, ptr, ptr, i64, i64, ptr)"
    )
    failed = builder.write(I32, False, lambda *_: call).ne(0)
    with builder.when(failed, rarely=True):
        builder.leave_function(1)
    builder.poll()
    return [emitter.registers(done, [failed])]
