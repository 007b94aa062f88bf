"""The two engines agree, bit for bit, on random programs. `--programs` sets how many."""

import warnings

import jax
from helpers import assert_same
from programs import random_program

import parajax


def test_random_programs(program_seed):
    row, args, in_axes = random_program(program_seed)
    # Under `parajax.vmap`, a branch reaches the engine as a branch, and not as a `select`.
    func, decorate = (
        (row, parajax.vmap) if program_seed % 2 else (jax.vmap(row, in_axes), parajax.parallelize)
    )
    actual = decorate(func, in_axes=in_axes, engine="simd", max_devices=2)(*args)
    try:
        assert_same(actual, jax.jit(jax.vmap(row, in_axes))(*args), 0, 0)
    except AssertionError:
        # XLA's optimizations get a few of these programs wrong. JAX, step by step, then decides.
        with jax.disable_jit():
            assert_same(actual, jax.vmap(row, in_axes)(*args), 0, 0)
        warnings.warn("XLA differs from JAX without jit", stacklevel=1)
    if program_seed % 50 == 49:
        jax.clear_caches()
