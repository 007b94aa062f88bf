"""Programs on which a wrong choice or a slow rule costs much, such as indexed work on one row."""

from functools import partial

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import sparse
from timing import check_agreement
from workloads import normal

from .matrices import reservoir
from .program import Program, in_float64, lax_map, mapped


def integers(seed: int, high: int, *shape: int):
    return jnp.asarray(np.random.default_rng(seed).integers(0, high, shape, np.int32))


def tree_gradient() -> Program:
    """Each node of a tree is computed from two earlier ones."""
    pairs = (np.random.default_rng(0).random((1998, 2)) * np.arange(2, 2000)[:, None]).astype(int)

    def root(table):
        def step(table, given):
            node, pair = given
            return table.at[node].set(jnp.tanh(table[pair].sum(0))), None

        return (lax.scan(step, table, (jnp.arange(2, 2000), pairs))[0] ** 2).sum()

    return mapped(jax.grad(root), normal(180, 1, 2000, 400), tolerance=1e-2)


def running_phasor() -> Program:
    return mapped(jnp.cumsum, lax.complex(*normal(181, 2, 1, 40_000)))


def projection() -> Program:
    return mapped(jnp.matmul, normal(182, 500, 700), normal(183, 700, 300), in_axes=(0, None))


def group_rates() -> Program:
    """Four chains of NUTS on the rates of 8 groups, from 20,000 trials."""
    group = integers(1, 8, 20_000)
    outcome = (normal(184, 20_000) < 0.2 * group - 0.7).astype(float)

    def log_density(level):
        logits = level[group]
        return jnp.sum(outcome * logits - jax.nn.softplus(logits)) - level @ level / 2

    nuts = blackjax.nuts(log_density, 0.02, jnp.ones(8))

    def row(key):
        def step(state, key):
            state = nuts.step(key, state)[0]
            return state, state.position

        start = nuts.init(0.33 * jnp.arange(8.0) - 1.15)
        return lax.scan(step, start, jax.random.split(key, 10))[1]

    def check(label, actual, expected):
        """Rounding in so long a sum can change which point a step takes."""
        check_agreement(label, actual.mean((0, 1)), expected.mean((0, 1)), 0.1)

    return mapped(row, jax.random.split(jax.random.key(30), 4))._replace(check=check)


def swirl(side: int):
    y, x = jnp.mgrid[:side, :side] - side / 2
    angle = 2 * jnp.exp(-(x**2 + y**2) / (side / 3) ** 2)
    turned = x * jnp.sin(angle) + y * jnp.cos(angle), x * jnp.cos(angle) - y * jnp.sin(angle)
    return jnp.stack(turned) + side / 2


def warp() -> Program:
    row = partial(jax.scipy.ndimage.map_coordinates, order=1)
    return mapped(row, normal(185, 3, 768, 768), swirl(768), in_axes=(0, None))


def graph_diffusion() -> Program:
    sources, targets = integers(2, 20_000, 2, 200_000)

    def row(heat):
        def step(_, heat):
            return heat + 0.02 * jax.ops.segment_sum(heat[sources] - heat[targets], targets, 20_000)

        return lax.fori_loop(0, 30, step, heat)

    return mapped(row, normal(186, 1, 20_000))


def process_gradients() -> Program:
    x, y = jnp.linspace(0, 20, 200), normal(187, 200).astype(float)

    def misfit(logs):
        height, scale, noise = jnp.exp(logs)
        kernel = height * jnp.exp(-(((x[:, None] - x) / scale) ** 2) / 2) + noise * jnp.eye(200)
        factor = jnp.linalg.cholesky(kernel)
        return (
            y @ jax.scipy.linalg.cho_solve((factor, True), y) / 2 + jnp.log(factor.diagonal()).sum()
        )

    return mapped(jax.grad(misfit), 0.3 * normal(188, 32, 3).astype(float))._replace(rival=lax_map)


def long_orbit() -> Program:
    def row(rate, steps):
        return lax.fori_loop(0, steps, lambda _, x: rate * x * (1 - x), 0.3)

    return mapped(row, jnp.linspace(1.5, 2.9, 64), jnp.int32(10**7), in_axes=(0, None))


def moebius_scan() -> Program:
    """The covariances of a filter with four states, in parallel over time."""

    def join(early, late):
        (a, c, j), (b, d, k) = early, late
        inverse = jnp.linalg.inv(jnp.eye(4) + c @ k)
        return b @ inverse @ a, b @ inverse @ c @ b.mT + d, a.mT @ inverse.mT @ k @ a + j

    def row(parts):
        a, c, j = parts
        return lax.associative_scan(join, (a, c @ c.mT, j @ j.mT))[1]

    return mapped(row, 0.3 * normal(189, 1, 3, 512, 4, 4))


def few_bodies() -> Program:
    def row(start):
        def step(_, state):
            x, v = state
            gaps = x - x[:, None]
            v += 0.001 * jnp.sum(gaps * (jnp.sum(gaps**2, 2, keepdims=True) + 0.1) ** -1.5, 1)
            return x + 0.001 * v, v

        return lax.fori_loop(0, 100, step, (start, 0 * start))[0]

    return mapped(row, normal(190, 1, 10, 3))


def mass_matrix() -> Program:
    """That of a chain of 40 joints in space, from the Jacobian of its links' places."""
    axes = normal(197, 40, 3)
    turns = jnp.cross(jnp.eye(3), (axes / jnp.linalg.norm(axes, axis=1, keepdims=True))[:, None])

    def places(angles):
        def link(pose, joint):
            (frame, place), (turn, angle) = pose, joint
            frame = frame @ (
                jnp.eye(3) + jnp.sin(angle) * turn + (1 - jnp.cos(angle)) * turn @ turn
            )
            return (frame, place + frame[:, 0]), place

        return lax.scan(link, (jnp.eye(3), jnp.zeros(3)), (turns, angles))[1]

    def row(angles):
        jacobian = jax.jacfwd(places)(angles)
        return jnp.einsum("lai,laj->ij", jacobian, jacobian)

    return mapped(row, normal(191, 1, 40))


def krylov_solve() -> Program:
    def operator(u):
        return 2.2 * u - 1.3 * jnp.roll(u, 1) - 0.7 * jnp.roll(u, -1)

    def row(load):
        return jax.scipy.sparse.linalg.gmres(operator, load, tol=1e-5, restart=20)[0]

    return mapped(row, normal(192, 1, 400), tolerance=1e-2)


def bands(vectors: bool) -> Program:
    """A crystal with 15 orbitals, at each wave number."""
    onsite, hop = (lax.complex(*x) for x in normal(193, 2, 2, 15, 15))

    def row(wave):
        half = onsite + hop * jnp.exp(1j * wave)
        energies, states = jnp.linalg.eigh(half + half.conj().T)
        return (energies, jnp.abs(states[0]) ** 2) if vectors else energies

    return mapped(row, jnp.linspace(0, 6.28, 500))


def ranking() -> Program:
    return mapped(jnp.argsort, normal(194, 1, 300_000), tolerance=0)


def power_iteration() -> Program:
    places = np.unique(np.asarray(integers(3, 20_000, 200_000, 2)), axis=0)
    entries = jnp.abs(normal(195, len(places))) / 8
    matrix = sparse.BCOO((entries, jnp.asarray(places)), shape=(20_000, 20_000))
    return mapped(
        lambda x: lax.fori_loop(0, 30, lambda _, x: matrix @ x, x), 1 + normal(196, 1, 20_000)
    )


PROGRAMS = {
    "gradient through a tree": tree_gradient,
    "complex cumsum of 40,000": running_phasor,
    "shared matrix of 700 x 300": projection,
    "NUTS on 8 groups": group_rates,
    "warp of 3 channels": warp,
    "diffusion on one graph": graph_diffusion,
    "gradients of 32 processes, float64": partial(in_float64, process_gradients),
    "loop of 10 million": long_orbit,
    "scan of 4 x 4 inverses": moebius_scan,
    "ten bodies": few_bodies,
    "mass matrix": mass_matrix,
    "GMRES": krylov_solve,
    "reservoir": reservoir,
    "complex eigenvalues of 15": partial(bands, False),
    "complex eigenvectors of 15": partial(bands, True),
    "argsort of 300,000": ranking,
    "BCOO product in a loop": power_iteration,
}
