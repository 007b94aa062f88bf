import contextlib
import importlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from children import run_forked

import parajax
from parajax import _compiler, parallelize
from parajax._base._cache import RecentCache
from parajax._compiler._cost import _fitted
from parajax._compiler._llvm import _machine_code
from parajax._compiler._runtime import _cache, _threads
from parajax._core import _choice, _chunks, _model, _shared
from parajax._vectorize import _grid

# With these flags, XLA makes machine code for the same programs in half the time.
QUICK_XLA = "--xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__ < (0, 11):  # an unknown flag ends the process
    QUICK_XLA += " --xla_cpu_use_fusion_emitters=false"


def assert_same(actual, expected, rtol=1e-5, atol=1e-6):
    """Equal in structure, shape and dtype, and close in value."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        where = jax.tree_util.keystr(path)
        if not hasattr(b, "dtype"):
            assert a == b, where
            continue
        assert (a.shape, a.dtype) == (b.shape, b.dtype), where
        if jnp.issubdtype(b.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        if jnp.issubdtype(b.dtype, jnp.inexact):
            a, b = np.asarray(a).astype(complex), np.asarray(b).astype(complex)
            np.testing.assert_allclose(a, b, rtol=rtol, atol=atol, err_msg=where)
        else:
            np.testing.assert_array_equal(a, b, err_msg=where)


@pytest.fixture(scope="module", autouse=True)
def always_divided():
    """Import this, and even the small jobs of that module's tests are divided over the devices."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_choice, "_may_use_one_device", lambda *_: False)
        for kind in ("device", "array on devices", "collective"):  # or an engine would take them
            patch.setitem(_fitted.NANOSECONDS[_model.XLA], kind, 0)
        yield


def check(func, *args, **options):
    """`func` gives the same result with and without `parallelize`."""
    assert_same(parallelize(func, **options)(*args), func(*args))


def rows(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).uniform(0.5, 1.5, shape).astype(np.float32))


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
    """The code finds JAX, NumPy and parajax imported, and may import this folder's modules."""
    setup = [
        "import os, sys, time, jax, jax.numpy as jnp, numpy as np, parajax",
        f"sys.path.append({str(Path(__file__).parent)!r})",
        "import machine; machine.fix_estimates()",
        f"jax.config.update('jax_num_cpu_devices', {devices})" if devices else "",
    ]
    return [sys.executable, "-c", "\n".join([*setup, textwrap.dedent(code)])]


def child_environment(**variables):
    inherited = {
        k: v
        for k, v in os.environ.items()
        if not k.startswith(("JAX_", "XLA_", "PJRT_", "PARAJAX_", "PYTEST_"))
    }
    strict = {"JAX_PLATFORMS": "cpu", "PYTHONWARNINGS": "error:parajax has a bug"}
    return {**inherited, **strict, **variables}


def run_child(code, devices=4, *, arguments=(), status=0, **variables):
    """Run code that might kill or hang a process in a process of its own.

    With `status=None` it may end in any way.
    """
    command = [*child_command(code, devices), *map(str, arguments)]
    environment = child_environment(**variables)
    if sys.platform == "linux":
        done = run_forked(command, environment, timeout=200)
    else:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert status in (None, done.returncode), f"status {done.returncode}: {done.stderr[-3000:]}"
    return done


def forget_programs():
    """The next new function compiles as if it were the first."""
    _cache.recent.cache_clear()
    _shared.cache.cache_clear()
    _grid._kept_parallelized.cache_clear()


@contextlib.contextmanager
def xla_spoilt():
    """XLA's version of a job gives zeros, unless it raises. Yields a list of its traces."""
    run_chunks, traces = _chunks.run_chunks, []

    def stand_in(*args):
        traces.append(args)
        return [jnp.where(y == y, jnp.zeros_like(y), y) for y in run_chunks(*args)]

    with (
        mock.patch.object(_chunks, "run_chunks", stand_in),
        mock.patch.object(_shared, "cache", RecentCache()),  # no program gets in or out
    ):
        yield traces


ENGINE = "simd"  # the fixture `each_engine` sets it


class Shared:
    """What a case of a test has computed on one engine, and needs again on the next.

    Values are told apart by their order. A test that takes `each_engine` as an argument could ask
    for others there, so it shares none.
    """

    def __init__(self):
        self._case, self._values, self._count = None, {}, 0

    def begin(self, case):
        if case != self._case:
            self._values.clear()
        self._case, self._count = case, 0

    def once(self, compute):
        self._count = place = self._count + 1
        if place not in self._values:
            self._values[place] = compute()
        return self._values[place]


shared = Shared()


def _one_reading():
    """As under auto, one reading of a row serves both engines, unless it holds callbacks."""
    known, read = shared.once(list), _compiler.Compiler
    earlier = list(known)

    def compiler(*args, **options):
        if earlier and not earlier[0]._callbacks:
            return earlier.pop(0)
        known.append(read(*args, **options))
        return known[-1]

    return mock.patch.object(_compiler, "Compiler", compiler)


def on_simd(row, *args, in_axes=0, batched=False, **options):
    """The engine's own result. It is an error if XLA stands in, unless that raises a row's.

    If `batched`, the compiler gets what `jax.vmap` makes of the row, in which a `cond` is a
    `select` and a slice is a `gather`.
    """
    options = {"in_axes": in_axes, "engine": ENGINE, **options}
    if batched:
        func = parallelize(jax.vmap(row, in_axes), **options)
    else:
        func = parajax.vmap(row, **options)
    with xla_spoilt() as traces, _one_reading():
        result = func(*args)
    # Under `jit`, XLA's version is traced in any case, and its zeros would show.
    is_traced = any(isinstance(y, jax.core.Tracer) for y in jax.tree.leaves(result))
    assert is_traced or not traces, "the engine reported an error, and XLA found none"
    return result


def on_xla(row, *args, in_axes=0):
    """The result of `jit(vmap(row))`."""
    return shared.once(lambda: jax.jit(jax.vmap(row, in_axes))(*args))


def check_simd(row, *args, in_axes=0, rtol=1e-5, atol=1e-6, **options):
    expected = on_xla(row, *args, in_axes=in_axes)
    assert_same(on_simd(row, *args, in_axes=in_axes, **options), expected, rtol, atol)


def together(rows):
    """Many small rows as one, which compiles sooner. `assert_same` names the one that differs."""
    return lambda *args: {name: row(*args) for name, row in rows.items()}


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


@contextlib.contextmanager
def compiles():
    """Yields a list that gets an entry for each program that XLA or the SIMD engine compiles."""
    _threads.runtime()  # the code of the engine's threads is compiled once in a process
    seen, build = [], _machine_code.Library.__init__

    def listen(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            seen.append("xla")

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        with mock.patch.object(
            _machine_code.Library, "__init__", lambda *x: seen.append("simd") or build(*x)
        ):
            yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def seeds(numbers, quick):
    """For random programs, of which all but the first `quick` are slow tests."""
    return [pytest.param(x, marks=[pytest.mark.slow] * (i >= quick)) for i, x in enumerate(numbers)]


def needs(library):
    """Import a library that may lag behind the newest JAX, or have dropped the oldest."""
    try:
        importlib.import_module(library + ".nnx" * (library == "flax"))
    except (ImportError, AttributeError) as error:
        pytest.skip(f"{library} does not import on this JAX: {error}")
    return sys.modules[library]
