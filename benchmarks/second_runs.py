"""What a run of NumPyro's sampler costs, the first time and once its code has been compiled."""

import functools

import jax
import numpy as np
from isolation import in_new_process
from timing import print_table, seconds

import parajax

CHAINS = 4


def _two_runs(method: str) -> list[float]:
    import numpyro
    from numpyro import distributions, infer

    def model(x, y):
        spread = numpyro.sample("spread", distributions.HalfNormal(1.0))
        weights = numpyro.sample("weights", distributions.Normal(0, spread).expand([5]))
        numpyro.sample("y", distributions.Bernoulli(logits=x @ weights), obs=y)

    if method == "parallel":
        jax.config.update("jax_num_cpu_devices", CHAINS)  # which raises if it comes too late
    draw = np.random.default_rng(42).standard_normal
    x = draw((200, 5), np.float32)
    y = (x @ draw(5) + draw(200) > 0).astype(np.float32)
    mcmc = infer.MCMC(
        infer.NUTS(model),
        num_warmup=500,
        num_samples=1000,
        num_chains=CHAINS,
        chain_method=parajax.vmap if method == "parajax.vmap" else method,
        progress_bar=False,
    )

    def run(seed):
        mcmc.run(jax.random.key(seed), x, y)
        return mcmc.get_samples()

    return [seconds(functools.partial(run, seed)) for seed in range(2)]


def second_run():
    methods = ["parajax.vmap", "parallel", "vectorized", "sequential"]
    table = [[method, *in_new_process(_two_runs, method)] for method in methods]
    print_table(["NumPyro's chain_method", "First run, s", "Second run, s"], table)
