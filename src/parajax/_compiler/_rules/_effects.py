"""Calls from a row's code back to Python."""

import numpy as np

from .._codegen._emitter import Emitter
from .._codegen._tensors import Tensor
from .._ir._graph import I32, I64, Op
from .._runtime import _callbacks


def callback(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    """Call Python with each active lane's operands, or once if those are uniform."""
    builder, memory, (done,) = emitter.builder, emitter.memory, op.outputs
    addresses = builder.allocate(f"[{max(len(inputs), 1)} x ptr]")
    for i, x in enumerate(inputs):
        copy = emitter.stored(x, varying=done.varying)
        copy.fill(x)
        place = builder.define("ptr", f"getelementptr ptr, ptr {{0}}, i64 {i}", addresses)
        builder.do("store ptr {0}, ptr {1}", copy.buffer.pointer.atom, place)
    active = builder.bits(builder.active) if done.varying else builder.any(builder.active).to(I64)
    text = _callbacks.description(op["number"], op["operands"])
    described = memory.constant(np.frombuffer(text, np.uint8)).pointer
    symbol, lanes = _callbacks.SYMBOL, builder.lanes.total if done.varying else 1
    builder.definitions[symbol] = f"declare i32 @{symbol}(ptr, ptr, ptr, i64, i64, ptr)"
    call = f"call i32 @{symbol}(ptr {{0}}, ptr {{1}}, ptr {{2}}, i64 {lanes}, i64 {{3}}, ptr %stop)"
    operands = memory.table_pointer.atom, described.atom, addresses, active.atom
    failed = builder.uniform(I32, call, *operands).ne(0)
    with builder.when(failed, rarely=True):
        builder.leave_function(1)
    builder.poll()
    return [emitter.registers(done, [failed])]
