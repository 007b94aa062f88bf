"""Two hierarchical models under NUTS with four chains, by the time for each gradient.

The rivals are NumPyro's three ways to run chains, and nutpie if it is installed, with PyMC.
"""

import functools
import importlib.util
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from isolation import in_new_process
from jax import lax
from timing import print_table, seconds

import parajax

CHAINS = 4


def _regression_data():
    random = np.random.default_rng(0)
    sizes = 1 + random.multinomial(919 - 85, random.dirichlet(np.full(85, 0.7)))
    group, x = np.repeat(np.arange(85), sizes), (random.random(919) < 0.2).astype(float)
    return group, x, random.normal(1.5 + 0.3 * random.normal(size=85)[group] - 0.6 * x, 0.7)


def _rates_data():
    random = np.random.default_rng(1)
    group = random.integers(0, 8, 20_000)
    return group, (random.random(20_000) < np.linspace(0.2, 0.7, 8)[group]).astype(float)


def regression(sample, observe, family):
    """Intercepts of 85 groups, for 919 observations. It is written once for NumPyro and PyMC."""
    group, x, y = _regression_data()
    mean, spread = sample("mean", "Normal", 0, 5), sample("spread", "HalfNormal", 1)
    level = mean + spread * sample("offset", "Normal", np.zeros(85), 1)
    slope, noise = sample("slope", "Normal", 0, 5), sample("noise", "HalfNormal", 1)
    observe(family.Normal, y, level[group] + slope * x, noise)


def rates(sample, observe, family):
    """Rates of 8 groups, for 20,000 trials."""
    group, y = _rates_data()
    mean, spread = sample("mean", "Normal", 0, 2), sample("spread", "HalfNormal", 1)
    level = sample("level", "Normal", mean + np.zeros(8), spread)
    name = "logits" if family is dist else "logit_p"
    observe(family.Bernoulli, y, **{name: level[group]})


MODELS = {"85 groups, 919 observations": (regression, 1000), "8 groups, 20,000": (rates, 300)}


def _in_numpyro(name, method, x64):
    """Microseconds for each gradient, and the posterior mean of `mean`."""
    if method in ("parallel", "parajax with devices"):
        parajax.use_cpu_devices(CHAINS if method == "parallel" else None)
    jax.config.update("jax_enable_x64", x64)
    model, draws = MODELS[name]

    def sample(name, family, *args):
        return numpyro.sample(name, getattr(dist, family)(*args))

    def observe(family, y, *args, **kwargs):
        numpyro.sample("y", family(*args, **kwargs), obs=y)

    kernel = numpyro.infer.NUTS(functools.partial(model, sample, observe, dist))
    start = kernel.init(jax.random.key(0), draws // 2, None, (), {})

    def chain(key):
        def step(state, _):
            state = kernel.sample(state, (), {})
            return state, (state.num_steps, state.z["mean"])

        return lax.scan(step, start._replace(rng_key=key), length=draws)[1]

    maps = {
        "vectorized": lambda: jax.jit(jax.vmap(chain)),
        "sequential": lambda: jax.jit(functools.partial(lax.map, chain)),
        "parallel": lambda: jax.pmap(chain),
    }
    run = functools.partial(
        maps.get(method, lambda: parajax.vmap(chain))(), jax.random.split(jax.random.key(1), CHAINS)
    )
    steps, means = jax.block_until_ready(run())
    return 1e6 * min(seconds(run) for _ in range(2)) / int(steps.sum()), float(
        jnp.mean(means[:, draws // 2 :])
    )


def _in_nutpie(name):
    """The same, from the difference between two runs, which leaves out what any run costs."""
    import nutpie
    import pymc

    model, draws = MODELS[name]
    with pymc.Model() as written:
        model(
            lambda name, family, *args: getattr(pymc, family)(name, *args),
            lambda family, y, *args, **kwargs: family("y", *args, **kwargs, observed=y),
            pymc,
        )
    compiled, runs = nutpie.compile_pymc_model(written), []
    for length in (draws, draws, 6 * draws):
        start = time.perf_counter()
        trace = nutpie.sample(compiled, draws=length, chains=CHAINS, seed=0, progress_bar=False)
        runs.append((time.perf_counter() - start, int(trace.sample_stats["n_steps"].sum())))
    taken, steps = np.subtract(runs[2], runs[1])
    return 1e6 * taken / steps, float(trace.posterior["mean"].mean())


def main():
    ours = {
        "parajax": ("parajax", False),
        "with devices": ("parajax with devices", False),
        "float64": ("parajax", True),
    }
    rivals = {x: (x, False) for x in ("vectorized", "sequential", "parallel")}
    has_nutpie, table = importlib.util.find_spec("nutpie") is not None, []
    for name in MODELS:
        found = [in_new_process(_in_numpyro, name, *x) for x in (ours | rivals).values()]
        found += [in_new_process(_in_nutpie, name)] if has_nutpie else []
        if np.ptp([mean for _, mean in found]) > 0.15:
            raise AssertionError(f"the samplers disagree on {name}: {found}")
        table.append([name, *(time for time, _ in found)])
    print("Microseconds for each gradient. nutpie computes in float64.")
    print_table(["Model", *ours, *rivals, *["nutpie"] * has_nutpie], table)
