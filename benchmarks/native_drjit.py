"""The four workloads of `native.py` for Dr.Jit's LLVM back end, which also uses vector lanes."""

import drjit as dr
import numpy as np
from drjit.llvm import Array3f, Float, Int, UInt


def available() -> bool:
    """It loads the system's shared libLLVM."""
    return bool(dr.has_backend(dr.JitBackend.LLVM))


def lorenz(rho):
    def field(u):
        return Array3f(10 * (u.y - u.x), u.x * (rho - u.z) - u.y, u.x * u.y - 8 / 3 * u.z)

    def step(count, u):
        h = 0.002
        k1 = field(u)
        k2 = field(u + h / 2 * k1)
        k3 = field(u + h / 2 * k2)
        k4 = field(u + h * k3)
        return count + 1, u + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

    start = dr.zeros(UInt, len(rho)), Array3f(1, 0, 0)
    return dr.while_loop(start, lambda count, _: count < 100, step)[1]


def mandelbrot(real, imaginary):
    return dr.while_loop(
        (Float(0), Float(0), dr.zeros(Int, len(real))),
        lambda x, y, steps: (x * x + y * y <= 4) & (steps < 1000),
        lambda x, y, steps: (x * x - y * y + real, 2 * x * y + imaginary, steps + 1),
    )[2]


def _threefry(k0, k1, number):
    keys, turns = (k0, k1, k0 ^ k1 ^ 0x1BD11BDA), (13, 15, 26, 6, 17, 29, 16, 24)
    x, y = k0, k1 + number
    for round_ in range(5):
        for turn in turns[round_ % 2 * 4 :][:4]:
            x = x + y
            y = (y << turn | y >> 32 - turn) ^ x
        x, y = x + keys[(round_ + 1) % 3], y + keys[(round_ + 2) % 3] + (round_ + 1)
    return x, y


def epidemic(k0, k1):
    def event(k0, k1, healthy, ill):
        a, b = _threefry(*_threefry(k0, k1, 1), 0)
        pressure = 1.3 * Float(healthy)
        uniform = Float(Int((a ^ b) >> 9)) * 2**-23
        spreads = dr.select(uniform * (pressure + 1000) < pressure, Int(1), Int(0))
        return *_threefry(k0, k1, 0), healthy - spreads, ill + 2 * spreads - 1

    start = UInt(k0), UInt(k1), Int(999), Int(1)
    return dr.while_loop(start, lambda k0, k1, healthy, ill: ill > 0, event)[2]


def molecules(x, y, z):
    """A lane for each atom, and a gradient that is worked out by hand."""
    atoms, index = Array3f(x, y, z), dr.arange(UInt, len(x))

    def add(j, force):
        other = index ^ j  # with j from 1 to 63, each other atom of the cluster
        apart = atoms - dr.gather(Array3f, atoms, other)
        distance = dr.norm(apart)
        e = dr.exp(1 - distance)
        return j + 1, force + 4 * e * (1 - e) / distance * apart

    return dr.while_loop((dr.ones(UInt, len(x)), Array3f(0)), lambda j, _: j < 64, add)[1]


KERNELS = {x.__name__: x for x in (lorenz, mandelbrot, epidemic, molecules)}


def prepare(name: str, batch: np.ndarray, threads: int):
    """The call to time. Changing the layout, to an array for each column and back, is left out."""
    # It gives a thread many thousands of lanes at a time, so a small batch does not use them all.
    dr.set_thread_count(threads)
    kind = UInt if batch.dtype == np.uint32 else Float
    columns = batch[None] if batch.ndim == 1 else batch.reshape(-1, batch.shape[-1]).T
    args = [kind(np.ascontiguousarray(column)) for column in columns]
    # Without this, every call would trace the function again.
    frozen = dr.freeze(KERNELS[name])

    def run():
        dr.eval(result := frozen(*args))
        dr.sync_thread()
        # Not the array, which would answer JAX's look-up of `block_until_ready` with a swizzle.
        return result.numpy

    return run


def as_rows(fetch, shape) -> np.ndarray:
    """The result of a call, in JAX's layout."""
    return fetch().T.reshape(shape)
