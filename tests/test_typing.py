import subprocess
import sys

# Under `--strict`, an ignore that is not needed is an error too.
PROGRAM = """
from typing import assert_type

import jax
from parajax import Plan, Report, Run, parallelize, stream, tune, vectorize


def f(x: jax.Array, *, n: int = 1) -> tuple[jax.Array, str]:
    return x, ""


class Model:
    @parallelize
    def a(self, x: jax.Array) -> jax.Array:
        return x

    @stream(on_error="skip")
    def b(self, x: jax.Array) -> jax.Array:
        return x

    @tune(hyperparams={"n": [1]})
    def c(self, x: jax.Array, n: int = 1) -> jax.Array:
        return x


def use(x: jax.Array) -> None:
    assert_type(parallelize(f).plan(x), Plan)
    assert_type(tune(parallelize(f)).report, Report)
    assert_type(stream(f)(x), Run[tuple[jax.Array, str]])
    assert_type(Model().a(x), jax.Array)
    assert_type(Model().b(x), Run[jax.Array])
    assert_type(Model().c(x), jax.Array)
    Model().a("x")  # type: ignore[arg-type]
"""
CALLS = """
    assert_type({0}(x, n=2){1}, tuple[jax.Array, str])
    {0}(x, n="2")  # type: ignore[arg-type]
"""
DECORATED = {
    "parallelize(f)": "",
    "parallelize(max_devices=2)(f)": "",
    "parallelize(jax.vmap(f))": "",
    "vectorize(f)": "",
    "vectorize(ndim=1)(f)": "",
    "stream(f)": ".collect()",
    "stream(block_size=8)(f)": ".collect()",
    "tune(parallelize(f))": "",
    "tune(hyperparams={'n': [1]})(f)": "",
}


def test_decorators_keep_types(tmp_path):
    calls = "".join(CALLS.format(*item) for item in DECORATED.items())
    (tmp_path / "program.py").write_text(PROGRAM + calls)
    command = [sys.executable, "-m", "mypy", "--strict", "program.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
