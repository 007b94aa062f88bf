"""Other ways to map a function over a batch."""

import ctypes
import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp

import parajax

SCRATCH = Path(__file__).parent.parent / "build" / f"rivals-{sys.implementation.cache_tag}"


@functools.cache
def _install(distribution: str) -> Path:
    folder = SCRATCH / distribution
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", str(folder), distribution], check=True)
    return folder


@functools.cache
def published():
    """The unrelated package from PyPI. It has our import name, so it is loaded under another."""
    path = _install("parajax") / "parajax" / "__init__.py"
    spec = importlib.util.spec_from_file_location("published_parajax", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def published_version() -> str:
    return next(_install("parajax").glob("*.dist-info")).stem.partition("-")[2]


def pad_and_shard_map(func):
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    spec = jax.P("rows")
    mapped = jax.shard_map(func, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)

    @jax.jit
    def run(x):
        padding = [x[-1:]] * (-len(x) % mesh.size)
        return mapped(jnp.concatenate([x, *padding]))[: len(x)]

    return run


def _in_batches(row, size):
    return functools.partial(jax.lax.map, row, batch_size=size)


# Each takes a function of one argument, and returns its map.
RIVALS = {
    "published": lambda row: published().parallelize(jax.vmap(row)),
    "jit(vmap)": lambda row: jax.jit(jax.vmap(row)),
    "lax.map 32": lambda row: jax.jit(_in_batches(row, 32)),
    "lax.map 1024": lambda row: jax.jit(_in_batches(row, 1024)),
    "shard_map(vmap)": lambda row: pad_and_shard_map(jax.vmap(row)),
    "shard_map(lax.map)": lambda row: pad_and_shard_map(_in_batches(row, None)),
    "shard_map(lax.map 32)": lambda row: pad_and_shard_map(_in_batches(row, 32)),
}


@functools.cache
def threads() -> int:
    """As many as parajax uses for a large batch."""
    return parajax.vmap(jnp.sin, engine="simd").plan(jnp.zeros(10_000_000)).threads


@functools.cache
def c_library(name):
    """One of the C files here, compiled for this processor, on as many threads as parajax."""
    SCRATCH.mkdir(parents=True, exist_ok=True)
    source, path = Path(__file__).with_name(f"{name}.c"), SCRATCH / f"{name}.so"
    flags = ["-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", path], check=True)
    library = ctypes.CDLL(str(path))
    library.omp_set_num_threads(threads())
    return library
