"""Drawing a whole program from a seed."""

import random

from . import arithmetic, control, indexing, library, probes
from .program import EXACT, ROUNDED, Block, Program
from .shrinking import without_unused
from .writer import MOST_ELEMENTS, Writer

# How often each is drawn. Those that take long to compile are rare.
_STEPS = {
    arithmetic.combine: 14,
    arithmetic.multiply: 8,
    arithmetic.mask: 6,
    arithmetic.reduce: 8,
    arithmetic.divide: 4,
    arithmetic.smooth: 4,
    arithmetic.product: 4,
    arithmetic.compare: 3,
    arithmetic.convert: 3,
    arithmetic.unary: 2,
    arithmetic.accumulate: 2,
    arithmetic.window: 2,
    arithmetic.order: 2,
    arithmetic.complex_number: 1.5,
    arithmetic.costly: 1,
    arithmetic.convolve: 0.5,
    arithmetic.random_bits: 0.5,
    arithmetic.solve: 0.3,
    **dict.fromkeys(indexing.VIEWS, 3),
    **library.STEPS,
    indexing.write: 4,
    indexing.barrier: 0.5,
    control.stencil: 1.5,
    control.lookup: 1,
    control.gradient: 3,
}
_NESTED = {control.loop: 3.5, control.scan: 2.5, control.branch: 3}
_PROBES = {
    probes.law: 18,
    probes.peak: 4,
    probes.corner: 4,
    probes.quotient: 2,
    probes.guard: 2,
    probes.weighted_sum: 1,
    None: 69,
}
_DEEPEST = 2


def _choose(draw, weights):
    return draw.choices(list(weights), list(weights.values()))[0]


def _advance(w, x):
    step = _choose(w.draw, _STEPS | _NESTED if w.depth < _DEEPEST else _STEPS)
    x = step(w, x, _advance) if step in _NESTED else step(w, x)
    if x.size > MOST_ELEMENTS:
        w.visible = [y for y in w.visible if y.size <= MOST_ELEMENTS]
        return w.resize(x, w.shape())
    return x


def random_program(seed):
    draw = random.Random(seed)
    w = Writer(draw, x64=draw.random() < 0.15)
    dtype = w.dtype()
    kind = ROUNDED if dtype.startswith("float") and draw.random() < 0.4 else EXACT
    x = w.input(w.shape(), dtype, kind, role="mapped")
    w.visible.append(x)
    results = []
    for _ in range(draw.choice([1, 2, 2, 3, 3, 4, 6])):
        if w.steps and draw.random() < 0.2:  # go back, so that a value has several users
            results.append(x)
            x = w.find(lambda _: True)
        x = _advance(w, x)
    probe = _choose(draw, _PROBES)
    # A result is stored, which can hide that it would be computed twice.
    results += [probe(w, x)] if probe in (probes.law, probes.quotient) else [x]
    if probe in (probes.peak, probes.corner, probes.guard, probes.weighted_sum):
        results.append(probe(w, x))
    rows = draw.choice([1, 3, 5, 8, 8, 13, 13, 19, 37, 67, 300])
    twice = draw.random() < 0.05 or probe is probes.weighted_sum
    other_rows = (400 if rows < 100 else 3) if twice else None
    body = Block((), tuple(w.steps), tuple(dict.fromkeys(results)))
    batched = draw.random() < 0.2
    return without_unused(Program(tuple(w.inputs), body, rows, w.x64, batched, other_rows))
