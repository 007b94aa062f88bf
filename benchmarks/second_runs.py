"""What a run costs once its code has been compiled, in this process or an earlier one."""

import functools
import statistics
import tempfile

import jax
import numpy as np
from isolation import in_new_process
from timing import print_table, seconds

import parajax

CHAINS = 4


def _first_call(name: str, ours: bool, folder: str) -> float:
    from solvers import SOLVERS

    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    workload = SOLVERS[name]()
    with jax.enable_x64(workload.x64):
        func = parajax.vmap(workload.row) if ours else jax.jit(jax.vmap(workload.row))
        return seconds(lambda: func(workload.batch))


def second_process():
    """A first call, with JAX's compilation cache empty and then filled."""
    from solvers import SOLVERS  # whose libraries start JAX, before chains could get their devices

    table = []
    for name in (x for x in SOLVERS if x != "training step"):
        with tempfile.TemporaryDirectory() as folder:
            times = [in_new_process(_first_call, name, x, folder) for x in (True, False) * 2]
        table.append([name, *times, times[2] / times[3]])
    header = ["parajax, empty", "jit(vmap), empty", "parajax, filled", "jit(vmap), filled"]
    print_table(["Seconds", *header, "Ratio, filled"], table)
    print(f"Geometric mean: {statistics.geometric_mean(x[-1] for x in table):.2f}")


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
