"""What each pass leaves in the graph, and that the graph lacks it when the pass is off."""

import collections

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from parajax._compiler import _passes
from parajax._compiler._frontend._stablehlo import lower
from parajax._compiler._ir._graph import F32, I32, Op, Region, Type, UnsupportedError, Value
from parajax._compiler._ir._program import Program
from parajax._compiler._ir._verify import InvalidGraphError, verify
from parajax._compiler._pipeline import across_rows, as_map, read_program


def program_of(row, shape=()):
    types = [jax.ShapeDtypeStruct(shape, np.float32)]
    return across_rows(read_program(lower(lambda x: [row(x)], types), [True], [True]))


def names(region):
    return collections.Counter(op.name for op in region.walk())


def costly(x):
    for _ in range(10):
        x = jnp.sin(x) + 1
    return x


def halve(x):
    return lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)


def update_then_read(x):
    return x.at[3].set(1.0) * jnp.sum(x)


def order(graph):
    return [op.name for op in graph.ops if op.name in ("scatter", "reduce")]


def unused_check(x):
    return lax.fori_loop(0, 99, lambda _, s: (s[0] + 1, eqx.error_if(s[1], s[1] < 0, "!")), (x, x))[
        0
    ]


LISTS = ("FIRST", "LOWERING", "OPTIMIZING", "ACROSS_ROWS", "WITH_MAPS")
# For each pass: a row, its shape, and what must hold of its graph.
CLAIMS = {
    "merge_axes": (
        lambda x: jnp.tensordot(x[(0,) * 6], jnp.moveaxis(jnp.sin(x), 2, 5), (1, 3)),
        (2,) * 8,
        lambda g: all(len(op.shape) <= 4 for op in g.ops if op.name not in ("reshape", "slice")),
    ),
    "hoist_shared": (
        lambda x: x * jnp.sin(jnp.arange(99.0)),
        (),
        lambda g: "sine" in [op.name for op in as_map(Program(g, (True,), (True,)), (8, 1)).ops],
    ),
    "join_siblings": (
        lambda x: x.max() * (x @ x) + jnp.sin(x).sum(),
        (20_000,),
        lambda g: [len(op.outputs) for op in g.ops if op.name in ("reduce", "dot_general")] == [3],
    ),
    "drop_unused": (unused_check, (), lambda g: not names(g)["fail"]),
    "expand": (
        lambda x: jnp.fft.rfft(x).real,
        (128,),
        lambda g: (
            [op.shape for op in g.ops if op.name == "butterflies"] == [(1, 8, 1, 8), (1, 8, 8, 1)]
        ),
    ),
    "widen_halves": (
        lambda x: jnp.sin(x.astype("float16")),
        (),
        lambda g: [op.name for op in g.ops] == ["narrow", "widen", "sine", "narrow"],
    ),
    "split_complex": (
        lambda x: jnp.exp(1j * x).real,
        (),
        lambda g: names(g)["cosine"] == 1 and all(op.outputs[0].dtype.kind != "c" for op in g.ops),
    ),
    "use_constants": (
        lambda x: (x / 3) ** -1.5,
        (5,),
        lambda g: names(g)["multiply"] == names(g)["fixed_power"] == 1,
    ),
    "add_in_place": (
        lambda x: x + jnp.zeros(100).at[x[:3].astype(int)].add(1),
        (100,),
        lambda g: g.results[0].made_by("scatter"),
    ),
    "simplify": (
        lambda x: lax.fori_loop(0, 3, lambda _, y: y + jnp.sin(x), x),
        (),
        lambda g: names(g)["sine"] == 1 and not names(g)["while"],
    ),
    "find_signs": (
        jnp.linalg.eigvalsh,
        (3, 3),
        lambda g: [op.attributes.get("vectors") for op in g.ops if op.name == "syevd"] == [False],
    ),
    "select_interiors": (
        lambda u: u.at[1:-1].add(u[2:] - u[:-2]),
        (100,),
        lambda g: names(g)["select"] == 1 and not names(g)["scatter"],
    ),
    "fuse_products": (
        lambda x: (x * jnp.sin(x) - 1) + (x * x).sum(),
        (5,),
        lambda g: names(g)["multiply_add"] == names(g)["sum_of_products"] == 1,
    ),
    "recover_branches": (
        lambda x: jnp.where(x > 0, costly(x), 0),
        (),
        lambda g: names(g)["case"] == 1 and all(op.name != "sine" for op in g.ops),
    ),
    "tabulate": (
        lambda x: jnp.exp(x[np.arange(200) ** 2 % 7]).sum(),
        (7,),
        lambda g: [op.shape for op in g.ops if op.name == "exponential"] == [(7,)],
    ),
    "find_nonzero": (
        lambda x: jnp.nonzero(x > 0, size=9)[0],
        (100,),
        lambda g: names(g)["nonzero"] == 1 and not names(g)["scatter"],
    ),
    "shorten_sorts": (
        lambda x: lax.top_k(x, 3)[0],
        (100,),
        lambda g: [op.shape for op in g.ops if op.name == "sort"] == [(3,)],
    ),
    "study_indices": (
        lambda x: x[np.arange(3, 30, 2)],
        (50,),
        lambda g: any(op.attributes.get("facts") == (((3, 29), (3, 2), False),) for op in g.ops),
    ),
    "delay_updates": (update_then_read, (50,), lambda g: order(g) == ["reduce", "scatter"]),
    "find_varying": (
        lambda x: x + jnp.exp(jnp.arange(5.0)),
        (5,),
        lambda g: [op.outputs[0].varying for op in g.ops[-2:]] == [False, True],
    ),
    "choose_refilled": (halve, (), lambda g: any(op.attributes.get("refilled") for op in g.ops)),
}


def test_each_pass_has_a_claim():
    assert set(CLAIMS) == {x.__name__ for passes in LISTS for x in getattr(_passes, passes)}


@pytest.mark.parametrize("name", CLAIMS)
def test_what_a_pass_leaves(name, monkeypatch):
    row, shape, holds = CLAIMS[name]
    assert holds(program_of(row, shape).graph)
    for passes in LISTS:
        others = [x for x in getattr(_passes, passes) if x.__name__ != name]
        monkeypatch.setattr(_passes, passes, others)
    try:
        graph = program_of(row, shape).graph
    except (UnsupportedError, InvalidGraphError):
        assert name in (
            "expand",
            "split_complex",
            "find_varying",
        )  # which no program can do without
    else:
        assert not holds(graph)


def test_a_product_with_two_users_is_rounded():
    graph = program_of(lambda x: (p := x * jnp.sin(x)) - p.max(), (5,)).graph
    assert names(graph)["multiply"] == 1
    assert not names(graph)["multiply_add"]


def test_a_barrier_keeps_a_product_rounded():
    assert names(program_of(lambda x: x * x + 1).graph)["multiply_add"]
    barred = program_of(lambda x: lax.optimization_barrier(x * x) + 1)
    assert not names(barred.graph)["multiply_add"]


def test_a_check_stays_outside_a_recovered_branch():
    graph = program_of(lambda x: jnp.where(x > 0, costly(eqx.error_if(x, x < -1, "!")), 0)).graph
    check, branch = (op for op in graph.ops if op.name == "case")
    assert check.can_fail
    assert not branch.can_fail


def test_a_branch_updates_an_array_in_place():
    def row(x):
        for i in range(30):
            x = lax.cond(x[i] > 0, lambda x, i=i: x.at[i + 1].set(costly(x[i])), lambda x: x, x)
        return x

    cases = [op for op in program_of(row, (50,)).graph.ops if op.name == "case"]
    assert [op.outputs[0].replaces for op in cases[1:]] == [op.outputs[0] for op in cases[:-1]]
    assert len(cases) == 30


def _graph(make):
    x, n = Value((3,), F32), Value((), I32)
    x.varying = True
    ops = make(x, n)
    return Region([x, n], ops, ops[-1].outputs)


def _reordered(x, n):
    first = Op("sine", [x], [x.type])
    return [Op("sine", first.outputs, [x.type]), first]


def _leaking(x, n):
    sines = [Op("sine", [x], [x.type]) for _ in range(2)]
    case = Op("case", [n], [x.type], {}, [Region([], [op], op.outputs) for op in sines])
    return [case, Op("sine", sines[0].outputs, [x.type])]


FLAGS = Type((3,), np.dtype(bool))
FAULTS = {
    "constant": (lambda x, n: [Op("constant", [], [FLAGS], {"value": np.ones(3, int)})], "types"),
    "length": (lambda x, n: [Op("constant", [], [FLAGS], {"value": np.ones(4, bool)})], "types"),
    "dtypes": (lambda x, n: [Op("add", [x, n], [x.type])], "types"),
    "shapes": (lambda x, n: [Op("sine", [x], [Type((4,), F32)])], "types"),
    "kind": (lambda x, n: [Op("sine", [n], [n.type])], "types"),
    "order": (_reordered, "before its definition"),
    "scope": (_leaking, "before its definition"),
    "twice": (lambda x, n: [Op("not", [n], [n.type])] * 2, "twice"),
    "variance": (lambda x, n: [Op("sine", [x], [x.type])], "uniform value from a varying"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_verifier_names_a_fault(name):
    make, message = FAULTS[name]
    with pytest.raises(InvalidGraphError, match=f"after this pass, .*{message}"):
        verify(_graph(make), "this pass", variance=name == "variance")


def test_the_verifier_runs_after_each_pass(monkeypatch):
    def reverse(graph):
        return graph.with_ops(graph.ops[::-1])

    monkeypatch.setattr(_passes, "LOWERING", [reverse, *_passes.LOWERING])
    with pytest.raises(InvalidGraphError, match="after reverse"):
        program_of(costly)
