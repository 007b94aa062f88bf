"""Other ways to map a function over a batch."""

import functools
import importlib.util
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp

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


def all_rivals(row):
    """Other ways to map a function of one argument."""
    return {
        "published": published().parallelize(jax.vmap(row)),
        "jit(vmap)": jax.jit(jax.vmap(row)),
        "lax.map 32": jax.jit(functools.partial(jax.lax.map, row, batch_size=32)),
        "lax.map 1024": jax.jit(functools.partial(jax.lax.map, row, batch_size=1024)),
        "shard_map": pad_and_shard_map(jax.vmap(row)),
    }
