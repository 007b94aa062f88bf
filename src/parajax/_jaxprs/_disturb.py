"""Making a traced program round differently, to learn how much its results depend on that."""

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from . import _walk
from ._walk import Equation, Jaxpr

# Two libraries differ in the last places of these, so no program can rely on their exact results.
# Random floats come out of the last.
_INEXACT = frozenset(
    """atan2 cbrt cos erf erf_inv exp expm1 lgamma log log1p logistic pow sin tan tanh
    bitcast_convert_type""".split()
)


def disturbed(jaxpr: Jaxpr) -> Jaxpr:
    """The program with the result of each math function a little too large."""
    equations = []
    for eqn in jaxpr.eqns:
        inexact = eqn.primitive.name in _INEXACT
        if inexact and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact):
            equations += _enlarged(eqn)
        else:
            equations.append(_walk.with_inner(eqn, disturbed))
    return jaxpr.replace(eqns=equations)


def _enlarged(eqn: Equation) -> list[Equation]:
    (result,) = eqn.outvars
    exact, dtype = Var(result.aval), result.aval.dtype
    factor = dtype.type(1 + 2 * jnp.finfo(dtype).eps)
    product = jax.make_jaxpr(lambda x: jax.lax.mul(x, factor))(result.aval).eqns[-1]
    return [
        eqn.replace(outvars=[exact]),
        product.replace(invars=[exact, product.invars[1]], outvars=[result]),
    ]
