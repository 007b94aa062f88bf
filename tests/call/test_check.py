"""`f.check`, with which users compare an engine with XLA on their own program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import forget_programs, halvings, normal, rows
from jax import lax

import parajax
from parajax._compiler._frontend import _stablehlo

pytestmark = pytest.mark.usefixtures("optimized_xla")

MASK, T = np.arange(100) % 3 == 0, np.linspace(0, 1, 100, dtype="f4")


@jax.jit  # which keeps the mask in the program
def masked(p):
    wave = jnp.sin(p * T)
    return {"all": wave.sum(), "some": jnp.where(MASK, wave, 0).sum()}


def verdicts(check):
    lines = str(check).splitlines()
    column = lines[1].index("verdict")
    return [line[column:].strip() for line in lines if line.lstrip().startswith("result")]


def test_it_catches_a_mask_that_is_read_wrongly(monkeypatch):
    assert parajax.vmap(masked).check(rows(5000)).ok
    read = _stablehlo._data

    def as_release_0_1_did(attribute):
        """It stored each flag in 8 bytes, and the code then took each byte for a flag."""
        data = read(attribute)
        if data.dtype != bool or data.size <= 64:
            return data
        return data.astype(np.int64).ravel().view(bool)[: data.size].reshape(data.shape)

    monkeypatch.setattr(_stablehlo, "_data", as_release_0_1_did)
    forget_programs()  # which has the right code
    check = parajax.vmap(masked).check(rows(5000))
    assert isinstance(check, parajax.Check)
    assert (check.ok, bool(check), verdicts(check)) == (False, False, ["rounding", "DIFFERS"])
    assert str(check).startswith('engine="simd" against plain XLA, on 256 of 5,000 rows')
    wrong, right = parajax.vmap(masked)(rows(5000)), jax.vmap(masked)(rows(5000))
    largest = float(str(check).splitlines()[3].split()[1])
    assert largest == pytest.approx(float(abs(wrong["some"] - right["some"]).max()), 0.05)


def test_it_catches_a_small_error_in_few_rows(monkeypatch):
    read = _stablehlo._data
    monkeypatch.setattr(
        _stablehlo, "_data", lambda x: np.where(read(x) == 7, 7.001, read(x)).astype(read(x).dtype)
    )
    func = parajax.vmap(lambda x: jnp.where(x > 1.45, 7 * x, jnp.exp(x)), engine="simd")
    assert verdicts(func.check(rows(1000))) == ["DIFFERS"]


@pytest.mark.parametrize(
    "dtype", [jnp.bfloat16, jnp.float16, jnp.float32, jnp.complex64, jnp.int32]
)
def test_a_result_that_is_off_by_half_differs(dtype, monkeypatch):
    def halving(read):
        return lambda x: np.where(read(x) == 14, 7, read(x)).astype(read(x).dtype)

    for name in ("_data", "_parsed_data"):
        monkeypatch.setattr(_stablehlo, name, halving(getattr(_stablehlo, name)))

    def row(x):
        long = lax.cumlogsumexp(x.real.astype(dtype if x.itemsize == 2 else "f4"))[-1]
        return [14 * y.astype(dtype) for y in (x[0], x.mean(), long)]

    x = np.random.default_rng(0).uniform(1, 3, (20, 4096)).astype(dtype)
    assert verdicts(parajax.vmap(row, engine="simd").check(x)) == ["DIFFERS"] * 3


def residual(matrix, vector):
    """Nothing but rounding errors, which XLA's trials must explain."""
    return matrix @ jnp.linalg.solve(matrix, vector) - vector


@pytest.mark.parametrize(
    ("row", "args", "expected"),
    [
        (halvings, [100 * rows(300)], {"equal"}),
        (lambda x: jnp.tanh(x).cumsum() / jnp.exp(x).sum(), [normal(300, 70)], {"rounding"}),
        (lambda x: jnp.log(x), [normal(300)], {"rounding", "equal"}),
        (jnp.linalg.solve, [normal(300, 6, 6), normal(300, 6)], {"rounding"}),
        (lambda r: (jnp.prod(1 + r), jnp.cumprod(r - 1)), [normal(3, 30_011) / 3e4], {"rounding"}),
        (residual, [normal(300, 6, 6), normal(300, 6)], {"cannot tell"}),
    ],
)
def test_it_passes_rounding(row, args, expected):
    check = parajax.vmap(row, engine="simd").check(*args)
    assert check, check
    assert set(verdicts(check)) <= expected


def chaos(x):
    return lax.fori_loop(0, 200, lambda _, v: jnp.sin(3.1 * v), x)


@pytest.mark.parametrize(
    ("row", "x"),
    [
        (lambda x: (chaos(x), jnp.sin(x)), rows(300)),
        (lambda k: (chaos(x := jax.random.uniform(k)), x), jax.random.split(jax.random.key(0), 99)),
    ],
    ids=["floats", "keys"],
)
def test_it_cannot_tell_on_chaos(row, x):
    check = parajax.vmap(row, engine="simd").check(x)
    assert check.ok
    assert verdicts(check)[0] == "cannot tell"
    assert verdicts(check)[1] in ("equal", "rounding")


def test_sums_shared_arguments_and_xla():
    for engine in ("simd", "xla"):
        func = parajax.parallelize(
            lambda w, x: (jnp.sin(w * x), x > 1), in_axes=(None, 0), out_axes="mean", engine=engine
        )
        check = func.check(2.0, x=rows(1001, 3))
        assert check.ok
        assert f'engine="{engine}"' in str(check)
        assert len(verdicts(check)) == 2
    assert func.check(2.0, rows(0, 3)).ok
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(func.check)(2.0, rows(9, 3))
