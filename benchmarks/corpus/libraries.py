"""Programs on other people's libraries. Each is imported only when its program is made."""

import importlib

import jax
import jax.numpy as jnp
from jax import lax
from workloads import normal

from .program import Program, gradient_of_mean, in_float64, mapped


def _imported(name: str):
    """Some libraries set the precision of products, which would change all later programs."""
    precision = jax.config.jax_default_matmul_precision
    module = importlib.import_module(name)
    jax.config.update("jax_default_matmul_precision", precision)
    return module


def connect_four() -> Program:
    """Games of random moves, each played to its end."""
    game = _imported("pgx").make("connect_four")

    def row(key):
        def move(carry):
            key, state = carry
            key, draw = jax.random.split(key)
            # Whole numbers, so that rounding cannot change a game.
            scores = jax.random.randint(draw, game.num_actions, 1, 2**20)
            return key, game.step(state, jnp.argmax(scores * state.legal_action_mask))

        return lax.while_loop(lambda c: ~c[1].terminated, move, (key, game.init(key)))[1].rewards

    return mapped(row, jax.random.split(jax.random.key(20), 512))


def light_curve() -> Program:
    """The likelihood of 500 points under a quasiseparable kernel, for each time scale."""
    tinygp = _imported("tinygp")
    times, flux = jnp.linspace(0, 50, 500), normal(160, 500)

    def row(scale):
        kernel = tinygp.kernels.quasisep.Matern32(scale)
        process = tinygp.GaussianProcess(kernel, times, diag=0.5, assume_sorted=True)
        return process.log_probability(flux)

    return mapped(row, jnp.geomspace(0.3, 10.0, 128))


def hidden_states() -> Program:
    """The smoother of a hidden Markov model with 8 states, on sequences of 200 steps."""
    models = _imported("dynamax.hidden_markov_model")
    transitions, levels = jax.nn.softmax(normal(161, 8, 8) + 3 * jnp.eye(8)), jnp.arange(8.0) / 2

    def row(series):
        likelihoods = -((series[:, None] - levels) ** 2) / 2
        found = models.hmm_smoother(jnp.full(8, 1 / 8), transitions, likelihoods)
        return found.marginal_loglik, found.smoothed_probs

    return mapped(row, 2 + normal(162, 200, 200))


def predictions() -> Program:
    """Draws of 50 points from a robust regression, for each sample of its posterior."""
    numpyro, x = _imported("numpyro"), normal(163, 50, 4)
    dist = numpyro.distributions

    def model():
        weights = numpyro.sample("weights", dist.Normal(0, 1).expand([4]))
        noise = numpyro.sample("noise", dist.HalfNormal(1))
        numpyro.sample("y", dist.Laplace(x @ weights, noise))

    def row(key, sample):
        return numpyro.infer.Predictive(model, sample, batch_ndims=0)(key)["y"]

    samples = {"weights": normal(164, 10_000, 4), "noise": jnp.exp(0.1 * normal(165, 10_000))}
    return mapped(row, jax.random.split(jax.random.key(21), 10_000), samples)


def encoder_gradient() -> Program:
    """A training step of one transformer block, on 64 sequences of 16 tokens."""
    nn = _imported("flax.linen")

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = x + nn.MultiHeadDotProductAttention(num_heads=2, use_bias=False)(nn.LayerNorm()(x))
            return x + nn.Dense(32)(nn.gelu(nn.Dense(64)(nn.LayerNorm()(x))))

    block, batch = Block(), normal(166, 64, 16, 32)
    shapes = jax.eval_shape(block.init, jax.random.key(22), batch[0])
    weights = jax.tree.map(lambda x: normal(x.size, *x.shape) / 6, shapes)
    return gradient_of_mean(lambda w, x: jnp.mean(block.apply(w, x) ** 2), weights, batch, 1e-2)


def cavity() -> Program:
    """The photons in a driven cavity that leaks, for each detuning."""
    dq = _imported("dynamiqs")
    a, times = dq.destroy(8), jnp.linspace(0, 3, 10)
    number, drive, vacuum = a.dag() @ a, a + a.dag(), dq.fock_dm(8, 0)

    def row(detuning):
        hamiltonian = detuning * number + 0.5 * drive
        found = dq.mesolve(hamiltonian, [a], vacuum, times, exp_ops=[number], progress_meter=False)
        return found.expects[0].real

    return mapped(row, jnp.linspace(-2.0, 2.0, 32), tolerance=1e-2)


ARM = """
<mujoco>
  <option timestep="0.005"><flag contact="disable"/></option>
  <worldbody>
    <body>
      <joint axis="0 1 0" damping="0.1"/><geom type="capsule" size="0.03" fromto="0 0 0 0.4 0 0"/>
      <body pos="0.4 0 0">
        <joint axis="0 1 0" damping="0.1"/><geom type="capsule" size="0.03" fromto="0 0 0 0.3 0 0"/>
      </body>
    </body>
  </worldbody>
</mujoco>
"""


def falling_arm() -> Program:
    """Twenty steps of an arm with two joints, from each pose."""
    mjx = _imported("mujoco.mjx")
    model = mjx.put_model(_imported("mujoco").MjModel.from_xml_string(ARM))
    start = mjx.make_data(model)

    def row(pose):
        data = start.replace(qpos=pose)
        return lax.fori_loop(0, 20, lambda _, data: mjx.step(model, data), data).qpos

    return mapped(row, normal(167, 256, 2))


PROGRAMS = {
    "pgx": {"pgx: connect four": connect_four},
    "tinygp": {"tinygp: light curve, float64": lambda: in_float64(light_curve)},
    "dynamax": {"dynamax: hidden states": hidden_states},
    "numpyro": {"NumPyro: predictions": predictions},
    "flax": {"Flax: encoder gradient": encoder_gradient},
    "dynamiqs": {"dynamiqs: cavity": cavity},
    "mujoco": {"MJX: falling arm": falling_arm},
}
