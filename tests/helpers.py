import contextlib
import importlib
import os
import subprocess
import sys
import textwrap
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from parajax import parallelize
from parajax._core import _chunks, _planner
from parajax._simd import _llvm, _runtime


def assert_same(actual, expected, rtol=1e-5, atol=1e-6):
    """Equal in structure, shape and dtype, and close in value."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if not hasattr(b, "dtype"):
            assert a == b
            continue
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if jnp.issubdtype(b.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        if jnp.issubdtype(b.dtype, jnp.inexact):
            a, b = np.asarray(a).astype(complex), np.asarray(b).astype(complex)
            np.testing.assert_allclose(a, b, rtol=rtol, atol=atol)
        else:
            np.testing.assert_array_equal(a, b)


@pytest.fixture(scope="module", autouse=True)
def never_light():
    """Import this, and even the small jobs of that module's tests are divided over the devices."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_planner, "_is_light", lambda *_: False)
        yield


def check(func, *args, **options):
    """`func` gives the same result with and without `parallelize`."""
    assert_same(parallelize(func, **options)(*args), func(*args))


def rows(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).uniform(0.5, 1.5, shape), jnp.float32)


def halvings(x):
    """A loop whose length depends on the row."""
    return jax.lax.while_loop(lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))[1]


class Spy:
    """The identity as a batched function, which shows each row to `visit` as it is computed."""

    def __init__(self, visit=lambda value: None):
        self.seen, self._visit = [], visit

    def __call__(self, x):
        return jax.pure_callback(self._look, x, x)

    def _look(self, chunk):
        for value in dict.fromkeys(np.asarray(chunk).tolist()):  # padding repeats a row
            self.seen.append(value)
            self._visit(value)
        return chunk


def child_command(code, devices):
    setup = f"jax.config.update('jax_num_cpu_devices', {devices})\n" if devices else ""
    imports = "import os, sys, time, jax, jax.numpy as jnp, numpy as np, parajax\n"
    return [sys.executable, "-c", imports + setup + textwrap.dedent(code)]


def child_environment(**variables):
    inherited = {
        k: v
        for k, v in os.environ.items()
        if not k.startswith(("JAX_", "XLA_", "PJRT_", "PARAJAX_"))
    }
    strict = {"JAX_PLATFORMS": "cpu", "PYTHONWARNINGS": "error:parajax has a bug"}
    return {**inherited, **strict, **variables}


def run_child(code, devices=4, **variables):
    """Run code that might kill or hang a process in a process of its own."""
    done = subprocess.run(
        child_command(code, devices),
        env=child_environment(**variables),
        capture_output=True,
        text=True,
        timeout=200,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done


ENGINE = "simd"  # the fixture `each_engine` sets it


def on_simd(row, *args, in_axes=0, **options):
    """The engine's own result. It is an error if XLA stands in, unless that raises a row's."""
    func = parallelize(jax.vmap(row, in_axes), in_axes=in_axes, **{"engine": ENGINE, **options})
    run_chunks, calls = _chunks.run_chunks, []

    def stand_in(*args):
        calls.append(args)  # under `jit`, it is traced in any case, so its values are spoilt too
        return [jnp.where(y == y, jnp.zeros_like(y), y) for y in run_chunks(*args)]

    with mock.patch.object(_chunks, "run_chunks", stand_in):
        result = func(*args)
    is_traced = any(isinstance(y, jax.core.Tracer) for y in jax.tree.leaves(result))
    assert is_traced or not calls, "the engine reported an error, and XLA found none"
    return result


def check_simd(row, *args, in_axes=0, rtol=1e-5, atol=1e-6):
    expected = jax.jit(jax.vmap(row, in_axes))(*args)
    assert_same(on_simd(row, *args, in_axes=in_axes), expected, rtol, atol)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


@contextlib.contextmanager
def compiles():
    """Yields a list that gets an entry for each program that XLA or the SIMD engine compiles."""
    parallelize(abs).eval_shape(np.ones(1))  # the first call of a process compiles a small helper
    _runtime.runtime()  # and the code of the engine's threads
    seen, build = [], _llvm.Library.__init__

    def listen(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            seen.append("xla")

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        with mock.patch.object(
            _llvm.Library, "__init__", lambda *x: seen.append("simd") or build(*x)
        ):
            yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def needs(library):
    """Import a library that may lag behind the newest JAX, or have dropped the oldest."""
    try:
        importlib.import_module(library + ".nnx" * (library == "flax"))
    except (ImportError, AttributeError) as error:
        pytest.skip(f"{library} does not import on this JAX: {error}")
    return sys.modules[library]
