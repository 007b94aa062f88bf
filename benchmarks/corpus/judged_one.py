"""Programs with one row, on which the cost model is judged and was not fitted."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from workloads import normal

from .losses import integers
from .program import Program, in_float64, mapped


def waveguide() -> Program:
    """Maxwell's equations on a staggered grid."""
    glass = 1 + 1.2 * (jnp.abs(jnp.arange(160) - 80) < 12)

    def row(frequency):
        def step(t, fields):
            e, hx, hy = fields
            hx, hy = hx - 0.5 * jnp.diff(e, axis=1), hy + 0.5 * jnp.diff(e, axis=0)
            curl = jnp.diff(hy, axis=0)[:, 1:-1] - jnp.diff(hx, axis=1)[1:-1]
            e = e.at[1:-1, 1:-1].add(0.5 * curl / glass[1:-1])
            return e.at[10, 80].add(jnp.sin(frequency * t)), hx, hy

        start = jnp.zeros((200, 160)), jnp.zeros((200, 159)), jnp.zeros((199, 160))
        return lax.fori_loop(0, 200, step, start)[0]

    return mapped(row, jnp.array([0.2]))


def membrane() -> Program:
    """Conjugate gradients on finite elements, whose matrix is never assembled."""
    corner = (np.arange(70)[:, None] * 71 + np.arange(70)).ravel()
    nodes = np.concatenate([corner[:, None] + x for x in ([0, 1, 71], [72, 71, 1])])
    element = jnp.array([[2.0, -1, -1], [-1, 1, 0], [-1, 0, 1]]) / 2 + 0.01 * jnp.eye(3)

    def row(stiffness):
        def forces(u):
            return jnp.zeros_like(u).at[nodes].add(stiffness[:, None] * (u[nodes] @ element))

        return jax.scipy.sparse.linalg.cg(forces, jnp.ones(71 * 71), tol=0, maxiter=60)[0]

    return mapped(row, jnp.exp(0.2 * normal(200, 1, len(nodes))), tolerance=1e-2)


def magnet() -> Program:
    """The Ising model, each half of a chessboard in turn."""
    colour = (jnp.arange(128)[:, None] + jnp.arange(128)) % 2

    def row(key):
        def sweep(spins, given):
            half, key = given
            field = sum(jnp.roll(spins, by, axis) for by in (1, -1) for axis in (0, 1))
            odds = jnp.array([1024, 1024, 1024, 176, 30])[(spins * field + 4) // 2]
            flips = jax.random.randint(key, spins.shape, 0, 1024) < odds
            spins = jnp.where(flips & (colour == half), -spins, spins)
            return spins, spins.sum()

        steps = jnp.arange(40) % 2, jax.random.split(key, 40)
        return lax.scan(sweep, jnp.ones((128, 128), int), steps)[1]

    return mapped(row, jax.random.split(jax.random.key(40), 1))


def plasma() -> Program:
    """Particles in cells, in one dimension."""
    waves = jnp.maximum(jnp.arange(129), 1)

    def row(speeds):
        def step(state, _):
            x, v = state
            cell = jnp.floor(x).astype(int)
            share = x - cell
            charge = jnp.zeros(256).at[cell % 256].add(1 - share).at[(cell + 1) % 256].add(share)
            field = jnp.fft.irfft(jnp.fft.rfft(charge - charge.mean()) / (1j * waves))
            v += 1e-3 * (field[cell % 256] * (1 - share) + field[(cell + 1) % 256] * share)
            return ((x + 0.1 * v) % 256, v), jnp.mean(v**2)

        return lax.scan(step, (jnp.arange(30_000) * 256 / 30_000, speeds), length=20)[1]

    return mapped(row, normal(201, 1, 30_000))


def tomogram() -> Program:
    """Filtered back projection."""
    line, angles = jnp.linspace(-1, 1, 128), jnp.linspace(0, jnp.pi, 60, endpoint=False)
    detector = jnp.linspace(-1.5, 1.5, 192)

    def row(sinogram):
        filtered = jnp.fft.irfft(jnp.fft.rfft(sinogram) * jnp.fft.rfftfreq(192))

        def project(image, given):
            angle, view = given
            places = line[:, None] * jnp.cos(angle) + line * jnp.sin(angle)
            return image + jnp.interp(places, detector, view), None

        return lax.scan(project, jnp.zeros((128, 128)), (angles, filtered))[0]

    return mapped(row, normal(202, 1, 60, 192))


def cable_net() -> Program:
    """The shape of a roof of 3,600 knots on cables, by dynamic relaxation."""
    knots = np.arange(3600, dtype=np.int32).reshape(60, 60)
    starts = np.concatenate([knots[:-1].ravel(), knots[:, :-1].ravel()])
    ends = np.concatenate([knots[1:].ravel(), knots[:, 1:].ravel()])
    flat = jnp.stack([*jnp.mgrid[:60.0, :60.0], jnp.zeros((60, 60))], 2).reshape(-1, 3)
    is_free = np.pad(np.ones((58, 58), bool), 1).reshape(-1, 1)

    def row(load):
        def relax(_, places):
            spans = places[ends] - places[starts]
            pulls = spans * (1 - 0.8 / jnp.linalg.norm(spans, axis=1, keepdims=True))
            forces = jnp.zeros_like(flat).at[starts].add(pulls).at[ends].add(-pulls)
            return places + 0.2 * is_free * (forces + load * jnp.array([0, 0, -1]))

        return lax.fori_loop(0, 100, relax, flat)

    return mapped(row, jnp.array([0.01]))


def survival() -> Program:
    """The gradient of Cox's partial likelihood."""
    traits, ended = normal(203, 40_000, 6), normal(204, 40_000) > -0.5

    def row(times):
        order = jnp.argsort(-times)

        def likelihood(weights):
            risk = (traits @ weights)[order]
            return jnp.sum(ended[order] * (risk - jnp.log(jnp.cumsum(jnp.exp(risk)))))

        return jax.grad(likelihood)(jnp.full(6, 0.1))

    return mapped(row, jnp.exp(normal(205, 1, 40_000)), tolerance=1e-2)


def clusters() -> Program:
    """Lloyd's algorithm."""

    def row(points):
        def step(_, centres):
            nearest = jnp.sum((points[:, None] - centres) ** 2, 2).argmin(1)
            sizes = jnp.bincount(nearest, length=12)[:, None]
            return jax.ops.segment_sum(points, nearest, 12) / jnp.maximum(sizes, 1)

        return lax.fori_loop(0, 10, step, points[:12])

    centres = 8 * normal(206, 12, 5)
    return mapped(row, centres[jnp.arange(10_000) % 12] + normal(207, 1, 10_000, 5))


def power_flow() -> Program:
    """Newton's method for the phases in a grid of 150 buses."""
    lines = np.zeros((150, 150))
    lines[np.arange(450) % 150, integers(4, 150, 450)] = 10
    lines += lines.T

    def row(demand):
        def excess(phases):
            return jnp.sum(lines * jnp.sin(phases[:, None] - phases), 1) + phases - demand

        def step(_, phases):
            return phases - jnp.linalg.solve(jax.jacfwd(excess)(phases), excess(phases))

        return lax.fori_loop(0, 4, step, jnp.zeros(150))

    return mapped(row, normal(208, 1, 150).astype(float))


def denoising() -> Program:
    """Total variation, by Chambolle's projections."""

    def divergence(p):
        return sum(jnp.diff(p[axis], axis=axis, prepend=0) for axis in range(2))

    def row(image):
        def step(_, p):
            u = divergence(p) - 5 * image
            slope = jnp.stack([jnp.roll(u, -1, axis) - u for axis in range(2)])
            return (p + slope / 8) / (1 + jnp.linalg.norm(slope, axis=0) / 8)

        return image - divergence(lax.fori_loop(0, 20, step, jnp.zeros((2, 400, 400)))) / 5

    return mapped(row, normal(209, 1, 400, 400))


PROGRAMS = {
    "waveguide": waveguide,
    "membrane": membrane,
    "magnet": magnet,
    "plasma": plasma,
    "tomogram": tomogram,
    "cable net": cable_net,
    "survival": survival,
    "clusters": clusters,
    "power flow, float64": partial(in_float64, power_flow),
    "denoising": denoising,
}
