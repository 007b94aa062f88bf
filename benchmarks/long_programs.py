"""The first call of long programs, on an engine and on XLA, at two lengths each.

python benchmarks/long_programs.py [ENGINE] [NAME:LENGTH ...]
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from workloads import Workload, normal

import parajax

ROWS = 256


def conds(length):
    def side(scale):
        return lambda x: lax.fori_loop(0, 40, lambda i, x: x.at[i].add(scale * x[i + 1]), x)

    def row(x):
        for i in range(length):
            x = lax.cond(x[i % 100] > 0, side(0.1 + i / 1000), side(-0.1), x)
        return x

    return row, normal(0, ROWS, 100)


def wheres(length):
    def row(x):
        for i in range(length):
            x = jnp.where(x > i / length, x * 0.9, x + 0.1)
        return x

    return row, normal(0, ROWS)


def leaves(length):
    def row(tree):
        return [jnp.tanh(x) * 2 + 1 for x in tree]

    return row, [normal(i, ROWS, 4) for i in range(length)]


def rolls(length):
    def row(x):
        for i in range(length):
            x = jnp.roll(x, 1, i % 12)
        return x

    return row, normal(0, ROWS, *(2,) * 12)


def steps(length):
    def row(x):
        for i in range(length):
            x = jnp.tanh(x) if i % 2 else x * (1 + i / length)
        return x

    return row, normal(0, ROWS, 100)


def stacks(length):
    def row(x):
        for i in range(length):
            x = jnp.stack([x, jnp.roll(x, 1) - 0.1, x * (0.5 + i / 1000)]).max(0)
        return x

    return row, normal(0, ROWS, 100)


def circuit(layers, qubits=10):
    """The gradient of a quantum circuit, whose state has an axis for each qubit."""
    flip = np.eye(4, dtype=np.complex64)[[0, 1, 3, 2]].reshape(2, 2, 2, 2)

    def apply(gate, state, *wires):
        inner = tuple(range(len(wires), 2 * len(wires)))
        return jnp.moveaxis(jnp.tensordot(gate, state, (inner, wires)), range(len(wires)), wires)

    def energy(angles):
        state = jnp.zeros((2,) * qubits, np.complex64).at[(0,) * qubits].set(1)
        for layer in angles:
            for wire, angle in enumerate(layer):
                cos, sin = jnp.cos(angle / 2), -1j * jnp.sin(angle / 2)
                state = apply(jnp.array([[cos, sin], [sin, cos]]), state, wire)
            for wire in range(qubits - 1):
                state = apply(flip, state, wire, wire + 1)
        chances = jnp.abs(state.reshape(2, -1)) ** 2
        return chances[0].sum() - chances[1].sum()

    return jax.grad(energy), normal(0, ROWS, layers, qubits)


def deep_network(layers):
    weights = [normal(i, 24, 24) / 5 for i in range(layers)]

    def row(weights, x):
        for weight in weights:
            x += 0.2 * jnp.tanh(weight @ x)
        return (x**2).mean()

    return Workload(row, normal(0, 300, 24), weights=weights)


def large_data(megabytes):
    data = np.random.default_rng(0).standard_normal((megabytes * 2500, 100), np.float32)
    return lambda w: jnp.tanh(data @ w).sum(), normal(0, ROWS, 100)


def _few(make, length, rows):
    row, batch = make(length)
    return Workload(row, batch[:rows])


SLOW_TO_COMPILE = {
    "100 MB closed over, 1 row": lambda: _few(large_data, 100, 1),
    "circuit, 1 row": lambda: _few(circuit, 3, 1),
    "circuit, 256 rows": lambda: _few(circuit, 3, ROWS),
    "80 stacks, 1 row": lambda: _few(stacks, 80, 1),
    "80 stacks, 256 rows": lambda: _few(stacks, 80, ROWS),
    "gradient of 70 layers": lambda: deep_network(70),
}
LENGTHS = {
    conds: (16, 160),
    wheres: (100, 1000),
    leaves: (50, 500),
    rolls: (12, 120),
    steps: (60, 600),
}


def first_call(function, batch):
    start = time.perf_counter()
    result = jax.block_until_ready(function(batch))
    return time.perf_counter() - start, result


def main(engine="simd", *chosen):
    programs = {make.__name__: make for make in LENGTHS}
    cases = [(programs[name], int(n)) for name, n in (text.split(":") for text in chosen)]
    first_call(parajax.vmap(jnp.sin, engine=engine), jnp.ones(ROWS))  # loads LLVM
    print(f"| Program | Length | {engine}, s | XLA, s |\n|---|--:|--:|--:|")
    for make, length in cases or [(make, n) for make, both in LENGTHS.items() for n in both]:
        row, batch = make(length)
        ours, actual = first_call(parajax.vmap(row, engine=engine), batch)
        theirs, expected = first_call(jax.jit(jax.vmap(make(length)[0])), batch)
        for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-3)
        print(f"| {make.__name__} | {length} | {ours:.2f} | {theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
