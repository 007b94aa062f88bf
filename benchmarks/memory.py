"""How time and memory grow with the batch. Each measurement has a fresh process (Linux only)."""

import re
import tempfile
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from isolation import in_new_process
from timing import print_table, seconds

import parajax


def _megabytes(field):
    return (
        int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6
    )


def _wide_rows(gradient):
    """Rows with 100 kB of intermediates each: seconds, their growth, and peak resident MB."""
    parajax.use_cpu_devices()
    table = jnp.linspace(0, 1, 25_000)
    func = parajax.parallelize(jax.vmap(lambda x: jax.nn.logsumexp(x * table)))
    run = jax.grad(lambda x: func(x).sum()) if gradient else func

    def timed(rows):
        x = jnp.linspace(0, 1, rows)
        return seconds(lambda: run(x))

    timed(100_000)
    small, large, small_peak = [timed(100_000)], [], _megabytes("VmHWM")
    for _ in range(3):
        large.append(timed(1_000_000))
        small.append(timed(100_000))
    # Each long run is compared with the short ones on either side, since the machine drifts.
    growth = np.median(np.divide(large, np.convolve(small, [0.5, 0.5], "valid")))
    return np.median(small), np.median(large), growth, round(small_peak), round(_megabytes("VmHWM"))


def _reduce_a_file(path, shape):
    """Returns seconds and peak anonymous megabytes."""
    parajax.use_cpu_devices()
    peak, done = [0.0], threading.Event()

    def watch():
        while not done.wait(0.005):
            peak[0] = max(peak[0], _megabytes("RssAnon"))

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    data = np.memmap(path, np.float32, "r", shape=shape)
    mean = parajax.stream(jax.vmap(jnp.square), out_axes="mean", progress=False)(data).collect()
    done.set()
    np.testing.assert_array_equal(mean, np.arange(shape[1]) ** 2)
    return time.perf_counter() - start, peak[0]


def _compile_seconds(size):
    """The first call on a few rows, each with a matrix of this side and a long vector."""
    parajax.use_cpu_devices()

    def row(matrix, vector):
        factor = jnp.linalg.cholesky(matrix @ matrix.T + jnp.eye(len(matrix)))
        return jnp.log(jnp.diag(factor)).sum() + jnp.sort(jnp.tanh(vector)).cumsum().var()

    args = np.ones((32, size, size), "f4"), np.ones((32, 100 * size), "f4")
    parajax.vmap(jnp.sin, engine="simd")(args[1][:, 0])
    return seconds(lambda: parajax.vmap(row, engine="simd")(*args))


def main():
    if not Path("/proc/self/status").exists():
        print("Skipped: this needs Linux's /proc.")
        return
    rows = [[kind, *in_new_process(_wide_rows, kind == "grad")] for kind in ("call", "grad")]
    header = [
        "100 kB a row",
        "s, 1e5 rows",
        "s, 1e6 rows",
        "Growth",
        "Peak MB, 1e5",
        "Peak MB, 1e6",
    ]
    print_table(header, rows)

    small, large = (in_new_process(_compile_seconds, size) for size in (10, 100))
    print(f"First call on the SIMD engine, sides of 10 and 100: {small:.2f} s and {large:.2f} s\n")

    shape = 4 << 20, 256
    with tempfile.NamedTemporaryFile() as file:
        piece = np.tile(np.arange(256, dtype=np.float32), 1 << 16).tobytes()
        for _ in range(64):
            file.write(piece)
        file.flush()
        elapsed, peak = in_new_process(_reduce_a_file, file.name, shape)
    print(f"stream over a 4 GiB memmap: {elapsed:.1f} s, {peak:.0f} MB anonymous")
