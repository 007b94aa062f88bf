"""The map as an operation of the graph: in loops, in other maps, and with sums over its rows."""

import re
import threading
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, halvings, normal
from jax import lax

import parajax
from parajax._compiler import Compiler, _passes
from parajax._compiler._frontend._stablehlo import lower, read
from parajax._compiler._ir._graph import I64, Op, Type, Value
from parajax._compiler._ir._maps import map_op
from parajax._compiler._ir._program import Program
from parajax._compiler._ir._verify import InvalidGraphError, verify
from parajax._compiler._llvm import _target
from parajax._compiler._llvm._lines import ONE_ROW, Lanes
from parajax._compiler._pipeline import _compiles, across_rows
from parajax._compiler._rules import RULES
from parajax._compiler._runtime._callbacks import Callbacks
from parajax._compiler._runtime._kernel import Kernel
from parajax._compiler._runtime._threads import runtime
from parajax._compiler._source import write_code

LANES = {"simd": Lanes(4, 2), "row": ONE_ROW}


class Graphs:
    """Turns a function into one graph, in which each use of `self.vmap` is a map."""

    def __init__(self):
        self._maps, self._callbacks = [], []

    def vmap(self, row, lanes, summed=()):
        """The first argument is shared. The results at the places in `summed` are added up."""

        def mapped(shared, x):
            types = [jax.typeof(shared), jax.ShapeDtypeStruct(x.shape[1:], x.dtype)]
            body = self._graph(row, types)
            results = [
                jax.ShapeDtypeStruct(y.shape if i in summed else (len(x), *y.shape), y.dtype)
                for i, y in enumerate(body.results)
            ]
            self._maps.append((body, [i not in summed for i in range(len(results))], lanes, len(x)))
            return jax.ffi.ffi_call(f"map{len(self._maps) - 1}", results)(shared, x)

        return mapped

    def _graph(self, func, types):
        lowered = lower(func, types)
        self._callbacks += lowered.callbacks
        return self._with_maps(
            _passes.run(
                read(lowered, RULES, _compiles)[0], [*_passes.LOWERING, *_passes.OPTIMIZING]
            )
        )

    def _with_maps(self, region):
        return region.with_ops(new for op in region.ops for new in self._replaced(op))

    def _replaced(self, op):
        if op.name != "refused":
            return [op.within(self._with_maps)]
        body, mapped, lanes, rows = self._maps[int(re.search(r"\d+", op["refusal"].what)[0])]
        if lanes != ONE_ROW:
            body = across_rows(Program(body, (False, True), mapped)).graph
        count = Op("constant", [], [Type((), I64)], {"value": np.array(rows, I64)})
        shared = Op("barrier", op.inputs[:1], [op.inputs[0].type], outputs=body.params[:1])
        body = body.with_params(body.params[1:])
        new = map_op(*count.outputs, op.inputs[1:], body, mapped, lanes, rows)
        return [
            count,
            shared,
            new.but(outputs=op.outputs, attributes=new.attributes | {"work": 1e9}),
        ]

    def compile(self, func, *args):
        """A function of the number of threads."""
        graph = self._graph(func, list(map(jax.typeof, args)))
        graph = graph.with_params([Value((), I64), *graph.params])
        verify(graph, "the test")
        callbacks = Callbacks(self._callbacks) if self._callbacks else None
        code = write_code(graph, _target.host(), ONE_ROW)
        kernel = Kernel(code, _target.host(), ONE_ROW, callbacks, [], lambda _: None)
        return lambda threads: kernel.run(args, [x.type for x in graph.results], 0, threads)


def jax_vmap(row, _, summed=()):
    def mapped(shared, x):
        results = jax.vmap(row, (None, 0))(shared, x)
        return [y.sum(0) if i in summed else y for i, y in enumerate(results)]

    return mapped


class Meeting:
    """A callback that lets no row go on until two threads have come, and counts who is in it."""

    def __init__(self):
        self.threads, self.most, self._inside, self._met = set(), 0, [], threading.Event()

    def __call__(self, _):
        self._inside.append(None)
        self.threads.add(threading.get_native_id())
        if len(self.threads) > 1:
            self._met.set()
        assert self._met.wait(60)
        time.sleep(1e-4)
        self.most = max(self.most, len(self._inside))
        self._inside.pop()


def relaxation(vmap, lanes, visit):
    """A map in a loop, with an uneven loop and a sum in it."""

    def row(centre, x):
        visit(x)
        return [jnp.sin(x - centre) + 0.01 * halvings(50 * abs(x[0])), x]

    def step(_, state):
        x, total = vmap(row, lanes, summed=[1])(state[1] / len(state[0]), 0.9 * state[0])
        return x, total

    return lambda x: list(lax.fori_loop(0, 20, step, (x, x[0])))


def pairs(vmap, lanes, visit):
    """A map in a map. Each has a sum, and the inner one's rows are made by the outer one."""

    def pair(point, other):
        visit(other)
        pull = jnp.tanh(other - point)
        return [pull, (pull * other).sum()]

    def row(points, point):
        force, work = vmap(pair, lanes, summed=[0])(point, points * point[0])
        return [force, work, work.max()]

    return lambda x: vmap(row, ONE_ROW, summed=[2])(x, x[:5])


@pytest.mark.parametrize("program", [relaxation, pairs])
def test_maps_within_a_graph(program, each_engine):
    x, graphs = normal(3001, 3), Graphs()
    run = graphs.compile(program(graphs.vmap, LANES[each_engine], id), x)
    alone = run(1)
    assert_same(alone, jax.jit(program(jax_vmap, None, id))(x), 1e-3, 1e-3)
    for threads in (2, 3, 16):
        assert_same(run(threads), alone, 0, 0)


@pytest.mark.parametrize("program", [relaxation, pairs])
def test_they_have_several_threads_and_no_more_than_the_call(program, each_engine):
    x, graphs, meeting = normal(100, 3), Graphs(), Meeting()
    busy = lambda x: jax.debug.callback(meeting, lax.fori_loop(0, 999, lambda _, v: v / 2, x))  # noqa: E731
    runtime().start_threads(16)
    result = graphs.compile(program(graphs.vmap, LANES[each_engine], busy), x)(3)
    assert_same(result, jax.jit(program(jax_vmap, None, id))(x), 1e-3, 1e-3)
    assert 2 <= meeting.most <= 3


def test_rows_in_lanes_hold_no_map():
    graphs = Graphs()
    inner = graphs.vmap(lambda a, b: [a * b], ONE_ROW)
    outer = graphs.vmap(inner, LANES["simd"])
    with pytest.raises(InvalidGraphError):
        graphs.compile(lambda x: outer(x[0, 0], x), normal(9, 9))


SUMS = {
    "numbers": lambda w, x: (x * w[0, 0], x[0] > 0),
    "an uneven loop": lambda w, x: x / (1 + halvings(abs(x[0]))),
    "a gradient": jax.grad(lambda w, x: jnp.sin(x @ w).sum()),
}


@pytest.mark.parametrize(("name", "dtype"), [*((x, "f4") for x in SUMS), ("numbers", "f8")])
def test_the_bits_of_a_sum_do_not_depend_on_the_threads(name, dtype, each_engine):
    """Terms of all sizes cancel, so any other order would show even in double precision."""
    w, terms = normal(9, 20, dtype=dtype), normal(3000, 9, dtype=dtype)
    terms *= np.exp(15 * normal(3000, 9, seed=1).clip(-3, 3))
    x = np.random.default_rng(0).permutation(np.concatenate([terms, -terms, normal(1, 9)]))
    with jax.enable_x64(dtype == "f8"):
        for rows in (x, x[:150]):
            results = []
            for threads in (1, 2, 3, 16):
                func = parajax.vmap(SUMS[name], (None, 0), "sum", engine=each_engine)
                with mock.patch("parajax._core._choice.thread_counts", return_value=[threads]):
                    assert func.plan(w, rows).threads >= min(threads, 3)
                    results += [func(w, rows), jax.jit(func)(w, rows)][: 1 + (threads == 3)]
            assert_same(results, results[:1] * len(results), 0, 0)


def test_shared_work_and_packing_come_before_the_tasks(each_engine):
    def row(w, v, x):
        return [lax.erf(v) * x[0, 0], x @ w.T]

    types = [jax.ShapeDtypeStruct(x, "f4") for x in ((300, 200), (5000,), (30, 200))]
    kernel = Compiler(row, types, [False, False, True], [True, True]).kernel(each_engine, 999)
    assert kernel.scratch.shared >= 4 * (5000 + 300 * 200 * (each_engine == "row"))
    assert each_engine == "simd" or kernel.scratch.own < 4 * 300 * 200
