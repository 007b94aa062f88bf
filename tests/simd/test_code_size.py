"""Code grows with what is different in a program, and sharing it changes no value."""

import gc
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, check_simd, normal, on_xla
from jax import lax
from jax.extend.random import threefry2x32_p
from on_engine import call_on_engine, sharing_code

import parajax
from parajax._compiler import Compiler
from parajax._compiler._llvm import _machine_code, _modules, _target
from parajax._compiler._runtime import _kernel

pytestmark = pytest.mark.usefixtures("each_engine")


def source_of(row, shape, engine, dtype=np.float32):
    types = [jax.ShapeDtypeStruct(shape, dtype)]
    return Compiler(lambda x: [row(x)], types, [True], [True]).kernel(engine, 16).source


def lines(*args):
    return source_of(*args).count("\n")


def circuit(layers, qubits=8):
    def row(angles):
        state = jnp.ones((2,) * qubits) * angles[0]
        for i in range(layers * qubits):
            cos, sin = jnp.cos(angles[i % 5] + i), jnp.sin(angles[i % 5] + i)
            gate = jnp.stack([cos, -sin, sin, cos]).reshape(2, 2)
            state = jnp.moveaxis(jnp.tensordot(gate, state, (1, i % qubits)), 0, i % qubits)
        return state

    return row


def test_a_circuit_has_one_function_for_each_wire(each_engine):
    for layers in (9, 18):
        source = source_of(circuit(layers), (5,), each_engine)
        assert 0 < len(re.findall(r"define internal i32 @dot_general", source)) <= 8
    check_simd(circuit(9), normal(19, 5), atol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_products_and_transposes_of_many_axes(seed):
    draw = np.random.default_rng(seed)
    shape = tuple(draw.choice([1, 2, 2, 3], 8).tolist())
    start, order = int(draw.integers(6)), np.roll(np.arange(8), seed).tolist()
    summed, others = [start, start + 1], [i for i in range(8) if i not in (start, start + 1)]
    batch = others[: seed % 3]

    def row(x):
        y = jnp.where(x > 0, x, 0.5j * x).transpose(order)
        theirs = [order.index(i) for i in summed], [order.index(i) for i in batch]
        few = y[tuple(slice(None if i in (*theirs[0], *theirs[1], 3) else 1) for i in range(8))]
        return y, lax.dot_general(x + 0j, few, ((summed, theirs[0]), (batch, theirs[1])))

    check_simd(row, normal(5, *shape, seed=seed), atol=1e-5)


def test_repeated_transforms_share_their_stages(each_engine):
    def transforms(count):
        def row(x):
            for _ in range(count):
                x = jnp.fft.fft(x)
            return x

        return row

    one, many = (lines(transforms(n), (4096,), each_engine, np.complex64) for n in (2, 12))
    assert many < 1.5 * one
    check_simd(transforms(3), normal(3, 4096).astype("c8") / 4096**1.5, atol=1e-5)


def test_the_layers_of_a_gradient_share_their_code(each_engine):
    def row(weights, x):
        for weight in weights:
            x += jnp.tanh(weight @ x) / 5
        return (x**2).mean()

    weights, x = [normal(12, 12, seed=i) / 4 for i in range(30)], normal(37, 12)
    func = parajax.vmap(jax.grad(row), (None, 0), "mean", engine=each_engine)
    with mock.patch.object(_kernel, "optimized_code", wraps=_kernel.optimized_code) as compile_:
        actual = func(weights, x)
    assert compile_.call_args.args[0].count("define internal i32 @dot_general") in range(1, 6)
    expected = jax.jit(jax.grad(lambda w: jax.vmap(row, (None, 0))(w, x).mean()))(weights)
    assert_same(actual, expected, 1e-3, 1e-4)


def test_many_draws_share_one_generator(each_engine):
    def row(seed):
        key, draws = jax.random.key(seed), []
        for _ in range(40):
            key = jax.random.fold_in(key, seed)
            draws.append(jax.random.bits(key))
        return jnp.stack(draws)

    assert source_of(row, (), each_engine, np.uint32).count("@llvm.fshl") <= 2 * 20
    check_simd(row, np.arange(16, dtype=np.uint32))


def test_the_generator_broadcasts_its_operands():
    def row(x):
        first, second = threefry2x32_p.bind(x[:, :1], x[:, 1:2], x, x[::-1])
        return first, second.sum(0), threefry2x32_p.bind(x[0, 0], x[0, 1], x[1], x[2])[1]

    check_simd(row, np.arange(7 * 3 * 50, dtype=np.uint32).reshape(7, 3, 50))


def test_shared_functions_in_loops_and_branches(each_engine):
    matrix = normal(40, 40) / 7

    def row(x):
        def step(state):
            y = jnp.tanh(state[1] @ matrix) @ matrix.T
            return state[0] + 1, lax.cond(y[0, 0] > 0, lambda: y @ (y.T @ y) / 99, lambda: x)

        y = lax.while_loop(lambda state: state[0] < 3 * abs(x[0, 1]), step, (0, x))[1]
        return y + jnp.fft.irfft(jnp.fft.rfft(y @ matrix))

    x = normal(21, 6, 40)
    with sharing_code():
        (actual,) = call_on_engine(parajax.vmap(row, engine=each_engine), [x], each_engine)
    assert_same(actual, on_xla(row, x), 1e-4, 1e-4)


def test_each_function_is_defined_in_one_module(each_engine):
    source = source_of(circuit(9), (5,), each_engine)
    modules = _modules.split(source, 3)
    names = [re.findall(r"\ndefine [^@]*(@[\w.]+)", "\n" + x) for x in (source, *modules)]
    assert len(modules) == 3
    assert sorted(names[0]) == sorted(name for own in names[1:] for name in own)


def test_llvm_emits_without_llvmlite_s_lock():
    """Without that, threads would compile in turn."""
    from llvmlite.binding import ffi

    module, machine = _machine_code._prepare("define void @f() {\nret void\n}", _target.host())
    machine.emit_object = None  # the way that takes the lock
    assert b"f\0" in _machine_code._emit(module, machine)
    assert ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn.restype is ffi.LLVMMemoryBufferRef


def test_compiling_leaves_the_collector_as_it_was(each_engine):
    before = gc.get_threshold()
    parajax.vmap(lambda x: jnp.sin(x) * 7, engine=each_engine)(normal(9))
    assert gc.get_threshold() == before
