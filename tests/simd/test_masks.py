"""Closed-over masks, as real programs use them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import check_simd, needs, normal

pytestmark = pytest.mark.usefixtures("each_engine")


def test_causal_attention():
    mask = np.tril(np.ones((12, 12), bool))

    def row(q, k, v):
        return jax.nn.softmax(jnp.where(mask, q @ k.T / 8**0.5, -jnp.inf)) @ v

    check_simd(row, *normal(3, 20, 12, 8), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_numpyro_s_mask():
    numpyro = needs("numpyro")
    seen, data = np.arange(100) % 3 == 0, normal(100)

    def model():
        mean = numpyro.sample("mean", numpyro.distributions.Normal(0, 1))
        numpyro.sample("y", numpyro.distributions.Normal(mean, 1).mask(seen), obs=data)

    def row(mean):
        return numpyro.infer.util.log_density(model, (), {}, {"mean": mean})[0]

    check_simd(jax.value_and_grad(row), normal(20), rtol=1e-4, atol=1e-4)
