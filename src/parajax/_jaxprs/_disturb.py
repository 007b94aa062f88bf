"""Making a traced program round differently, to learn how much its results depend on that."""

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from .._base._compat import jax_jit
from . import _walk
from ._walk import Equation, Jaxpr

# Two libraries differ in the last places of these, so no program can rely on their exact results.
# Random floats come out of the last.
_INEXACT = frozenset(
    """atan2 cbrt cos erf erf_inv exp expm1 lgamma log log1p logistic pow sin tan tanh
    bitcast_convert_type""".split()
)
# XLA's product of many factors near 1 drifts, and in the same way for slightly different factors.
_PRODUCTS = ("reduce_prod", "cumprod")


def disturbed(jaxpr: Jaxpr) -> Jaxpr:
    """The program with each math function a little too large, and products as sums of logs."""
    equations = []
    for eqn in jaxpr.eqns:
        changes = eqn.primitive.name in (*_INEXACT, *_PRODUCTS)
        if changes and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact):
            equations += _by_logarithms(eqn) if eqn.primitive.name in _PRODUCTS else _enlarged(eqn)
        else:
            equations.append(_walk.with_inner(eqn, disturbed))
    return jaxpr.replace(eqns=equations)


def _by_logarithms(eqn: Equation) -> list[Equation]:
    def product(x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        signs = jnp.ones_like(wide) if jnp.iscomplexobj(x) else jnp.sign(wide)
        logs, params = jnp.log(wide * signs), eqn.params
        total = logs.sum(params["axes"]) if "axes" in params else jax.lax.cumsum(logs, **params)
        size = jnp.exp(total)
        result: jax.Array = (eqn.primitive.bind(signs, **params) * size).astype(x.dtype)
        return result

    (call,) = jax.make_jaxpr(jax_jit(product))(eqn.invars[0].aval).eqns
    return [call.replace(invars=eqn.invars, outvars=eqn.outvars)]


def _enlarged(eqn: Equation) -> list[Equation]:
    (result,) = eqn.outvars
    exact, dtype = Var(result.aval), result.aval.dtype
    factor = dtype.type(1 + 2 * jnp.finfo(dtype).eps)
    product = jax.make_jaxpr(lambda x: jax.lax.mul(x, factor))(result.aval).eqns[-1]
    return [
        eqn.replace(outvars=[exact]),
        product.replace(invars=[exact, product.invars[1]], outvars=[result]),
    ]
