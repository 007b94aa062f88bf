"""Four workloads against hand-written C with vector types, Numba with `prange`, and Dr.Jit."""

import jax
import jax.numpy as jnp
import native_drjit
import numba
import numpy as np
from fields import FIFTEEN
from rivals import c_library, threads
from timing import check_agreement, milliseconds, print_table, race, ratio, with_means

import parajax

parallel = numba.njit(parallel=True, fastmath=True)
f32, u32 = np.float32, np.uint32


@parallel
def lorenz(batch, out):
    h = f32(0.002)
    for row in numba.prange(len(batch)):
        rho, x, y, z = batch[row], f32(1), f32(0), f32(0)
        for _ in range(100):
            a1, b1, c1 = _field(x, y, z, rho)
            a2, b2, c2 = _field(x + h / f32(2) * a1, y + h / f32(2) * b1, z + h / f32(2) * c1, rho)
            a3, b3, c3 = _field(x + h / f32(2) * a2, y + h / f32(2) * b2, z + h / f32(2) * c2, rho)
            a4, b4, c4 = _field(x + h * a3, y + h * b3, z + h * c3, rho)
            x += h / f32(6) * (a1 + f32(2) * (a2 + a3) + a4)
            y += h / f32(6) * (b1 + f32(2) * (b2 + b3) + b4)
            z += h / f32(6) * (c1 + f32(2) * (c2 + c3) + c4)
        out[row, 0], out[row, 1], out[row, 2] = x, y, z


@numba.njit(fastmath=True, inline="always")
def _field(x, y, z, rho):
    return f32(10) * (y - x), x * (rho - z) - y, x * y - f32(8 / 3) * z


@parallel
def mandelbrot(batch, out):
    for row in numba.prange(len(batch)):
        x, y, steps = f32(0), f32(0), 0
        while x * x + y * y <= f32(4) and steps < 1000:
            x, y, steps = x * x - y * y + batch[row, 0], f32(2) * x * y + batch[row, 1], steps + 1
        out[row] = steps


@numba.njit(inline="always")
def _threefry(k0, k1, number):
    keys, turns = (k0, k1, u32(k0 ^ k1 ^ u32(0x1BD11BDA))), (13, 15, 26, 6, 17, 29, 16, 24)
    x, y = k0, u32(k1 + number)
    for round_ in range(5):
        for i in range(4):
            turn = u32(turns[round_ % 2 * 4 + i])
            x = u32(x + y)
            y = u32(u32(u32(y << turn) | u32(y >> u32(32 - turn))) ^ x)
        x, y = u32(x + keys[(round_ + 1) % 3]), u32(y + keys[(round_ + 2) % 3] + u32(round_ + 1))
    return x, y


@parallel
def epidemic(batch, out):
    for row in numba.prange(len(batch)):
        k0, k1, healthy, ill = batch[row, 0], batch[row, 1], 999, 1
        while ill > 0:
            d0, d1 = _threefry(k0, k1, u32(1))
            k0, k1 = _threefry(k0, k1, u32(0))
            a, b = _threefry(d0, d1, u32(0))
            pressure = f32(1.3) * f32(healthy)
            spreads = f32(u32(a ^ b) >> u32(9)) * f32(2**-23) * (pressure + f32(1000)) < pressure
            healthy, ill = healthy - spreads, ill + 2 * spreads - 1
        out[row] = healthy


@parallel
def molecules(batch, out):
    for row in numba.prange(len(batch)):
        at, force = batch[row], out[row]
        force[:] = 0
        for i in range(64):
            for j in range(i):
                x, y, z = at[i, 0] - at[j, 0], at[i, 1] - at[j, 1], at[i, 2] - at[j, 2]
                distance = np.sqrt(x * x + y * y + z * z)
                e = np.exp(f32(1) - distance)
                size = f32(4) * e * (f32(1) - e) / distance
                for axis, part in enumerate((x, y, z)):
                    force[i, axis] += size * part
                    force[j, axis] -= size * part


KERNELS = {
    "Lorenz": lorenz,
    "Mandelbrot": mandelbrot,
    "epidemic": epidemic,
    "molecular forces": molecules,
}


def _measure(name, kernel, library):
    workload = FIFTEEN[name]()
    ours, batch = parajax.vmap(workload.row), workload.batch
    expected = np.asarray(ours(batch))
    plain = np.asarray(
        jax.random.key_data(batch) if jnp.issubdtype(batch.dtype, jax.dtypes.prng_key) else batch
    )

    def in_c():
        out = np.empty_like(expected)
        getattr(library, kernel.__name__)(plain.ctypes, out.ctypes, len(plain))
        return out

    def in_numba():
        kernel(plain, out := np.empty_like(expected))
        return out

    runs = {"parajax": lambda: ours(batch), "C": in_c, "Numba": in_numba}
    rows = workload.checked_rows()
    for contender, run in runs.items():
        check_agreement(f"{contender} on {name}", run(), expected, workload.tolerance, rows)
    if native_drjit.available():
        runs["Dr.Jit"] = native_drjit.prepare(kernel.__name__, plain, threads())
        result = native_drjit.as_rows(runs["Dr.Jit"](), expected.shape)
        check_agreement(f"Dr.Jit on {name}", result, expected, workload.tolerance, rows)
    times = race(runs, budget=2)
    gains = [ratio(times, x, "parajax") if x in times else "-" for x in ("Numba", "Dr.Jit")]
    ours_ms, c_ms = (milliseconds(times[x]) for x in ("parajax", "C"))
    return [name, ours_ms, c_ms, ratio(times, "parajax", "C"), *gains]


def main():
    library = c_library("native_many")
    numba.set_num_threads(min(threads(), numba.config.NUMBA_NUM_THREADS))
    if not native_drjit.available():
        print("Dr.Jit finds no shared libLLVM. Install one, or name it in DRJIT_LIBLLVM_PATH.")
    rows = [_measure(name, kernel, library) for name, kernel in KERNELS.items()]
    gains = ["Times as fast as Numba", "Times as fast as Dr.Jit"]
    print_table(["Workload", "ms", "C, ms", "Our time over C's", *gains], with_means(rows))
