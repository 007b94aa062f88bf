"""Map where the Brusselator oscillates, over a grid of its two rates."""

import diffrax
import jax.numpy as jnp
from matplotlib.figure import Figure

import parajax


@parajax.vectorize(max_devices=None)
def swing(a, b):
    def field(t, state, args):
        x, y = state
        return jnp.stack([a + x * x * y - (b + 1) * x, b * x - x * x * y])

    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Tsit5(),
        t0=0.0,
        t1=200.0,
        dt0=0.01,
        y0=jnp.array([a + 0.1, b / a]),
        saveat=diffrax.SaveAt(ts=jnp.linspace(70.0, 200.0, 2000)),
        stepsize_controller=diffrax.PIDController(rtol=1e-4, atol=1e-4, dtmax=0.2),
        max_steps=20_000,
    )
    return solution.ys[:, 0].std()


a, b = jnp.linspace(0.5, 2.0, 61), jnp.linspace(0.5, 5.0, 61)
swings = swing(a, b[:, None])

# Theory says that the steady state is stable below the line b = 1 + a^2.
margin = b[:, None] - (1 + a**2)
assert swings[margin < -0.3].max() < 0.01 < swings[margin > 0.3].min()

figure = Figure(figsize=(6, 4), layout="constrained")
axes = figure.subplots()
figure.colorbar(axes.pcolormesh(a, b, swings), label="standard deviation of x")
axes.plot(a, 1 + a**2, "w--", label="b = 1 + a²")
axes.set(xlabel="a", ylabel="b", ylim=(0.5, 5.0), title=f"{swings.size:,} solves")
axes.legend(loc="lower right", facecolor="gray")
figure.savefig("ode_sweep.png", dpi=110)
