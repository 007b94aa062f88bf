from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import always_divided, assert_same, compiles, halvings, rows  # noqa: F401

from parajax import vectorize


def apply(matrix, vector):
    return matrix @ vector


@pytest.mark.parametrize("batch_size", [0, None, 3, 64])
@pytest.mark.parametrize("max_devices", [1, None])
def test_broadcasting(batch_size, max_devices):
    matrix, vector = rows(100, 1, 3, 4), rows(50, 4)
    func = vectorize(apply, ndim=(2, 1), batch_size=batch_size, max_devices=max_devices)
    assert_same(func(matrix, vector=vector), jnp.einsum("aij,bj->abi", matrix[:, 0], vector))


@pytest.mark.parametrize(
    "shapes", [((2, 1, 5), (3, 1)), ((1,), ()), ((1, 1), (4,)), ((0, 3), (3,)), ((3, 0), (1,))]
)
@pytest.mark.parametrize("batch_size", [0, 2])
def test_matches_numpy(shapes, batch_size):
    a, b = (rows(*shape) for shape in shapes)
    func = vectorize(lambda tree: {"sum": tree[0] + tree[1], "one": 1.0}, batch_size=batch_size)
    assert_same(func([a, b]), {"sum": a + b, "one": jnp.ones_like(a + b)})


def test_uneven_loops_and_keys():
    a, b = 50 * rows(5, 1), rows(7)
    func = vectorize(lambda a, b: halvings(a * b), max_devices=None)
    assert_same(func(a, b), jnp.vectorize(halvings)(a * b))
    keys = jax.random.split(jax.random.key(0), (5, 1))
    draw = vectorize(lambda key, scale: scale * jax.random.normal(key), batch_size=4)
    assert_same(draw(keys, b), jax.vmap(jax.random.normal)(keys[:, 0])[:, None] * b)


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit])
def test_gradients(outer):
    matrix, vector = rows(5, 1, 3, 4), rows(7, 4)

    def loss(decorate, matrix, vector, scale):
        return jnp.sin(decorate(lambda m, v: scale * m @ v)(matrix, vector)).sum()

    def gradient(decorate):
        return outer(jax.grad(lambda *args: loss(decorate, *args), (0, 1, 2)))(matrix, vector, 0.5)

    expected = gradient(lambda f: jnp.vectorize(f, signature="(i,j),(j)->(i)"))
    assert_same(
        gradient(vectorize(ndim=(2, 1), batch_size=8, max_devices=None)), expected, 1e-4, 1e-4
    )


def test_arguments_pass_through_untouched():
    values = [3, np.ones(2), {1, 2}, [1], object(), jnp.ones(2)]

    @vectorize(ndim={"x": 0})
    def func(x, other, default=np.zeros(2)):  # noqa: B008
        assert any(other is value for value in values)
        return x + default

    for value in values:
        assert func(rows(3), value).shape == (3, 2)


def test_python_may_branch_on_what_is_not_mapped():
    func = vectorize(lambda x, flags, n: x * n if flags[0] > 0 and n > 1 else x, ndim=(0, None, 0))
    assert_same(func(rows(3), jnp.ones(2), 2), 2 * rows(3))
    assert_same(func(rows(3), -jnp.ones(2), 2), rows(3))


def test_sees_changes_to_what_it_closes_over(caplog):
    state = {"scale": 2.0, "table": np.ones(2, np.float32)}
    func = vectorize(lambda x: jax.nn.relu(state["scale"] * x * state["table"]))
    x = rows(3)
    func(x)
    state["table"] = 2 * state["table"]
    with jax.log_compiles():
        result = func(x)
    assert not [record for record in caplog.records if "ompil" in record.message]
    assert_same(result[:, 0], 4 * x)
    state["scale"] = 3.0
    assert_same(func(x)[:, 0], 6 * x)


def test_variadic_parameters_and_plain_calls():
    func = vectorize(lambda *xs, **more: sum(xs) + more["z"], ndim={"xs": 0, "more": 1})
    assert func(rows(3, 1), rows(4), z=rows(2)).shape == (3, 4, 2)
    assert vectorize(lambda x: float(x) + 1)(2) == 3


@pytest.mark.parametrize(
    ("batch_size", "max_devices", "most"), [(5, 1, 5), (8, None, 2), (2, None, 1)]
)
def test_batch_size_bounds_the_rows_at_once(batch_size, max_devices, most):
    sizes = set()

    def spy(x):
        sizes.add(x.size)
        return x

    def func(a, b):
        return jax.pure_callback(spy, a, a + b, vmap_method="expand_dims")

    vectorize(func, batch_size=batch_size, max_devices=max_devices)(rows(6, 1), rows(7))
    assert sizes == {most}


def test_one_row_at_a_time_needs_no_vmap():
    func = vectorize(lambda x: jax.pure_callback(np.negative, x, x), batch_size=None)
    assert_same(func(rows(2, 3)), -rows(2, 3))


@pytest.mark.parametrize("batch_size", [0, 50])
def test_broadcast_inputs_are_not_copied_out(batch_size):
    func = vectorize(lambda a, b: jnp.sin(a * b).sum(), ndim=1, batch_size=batch_size)
    compiled = jax.jit(func).lower(rows(300, 1, 500), rows(300, 500)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 300 * 300 * 500 * 4 / 50


def test_in_other_contexts():
    func = vectorize(lambda a, b: a * b)
    assert_same(jax.pmap(func)(rows(4, 3), rows(4, 1)), rows(4, 3) * rows(4, 1))
    with jax.disable_jit():
        assert_same(func(rows(4, 3), rows(4, 1)), rows(4, 3) * rows(4, 1))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        *(({"ndim": bad}, TypeError) for bad in (True, 1.0, "ab", (0, "a"), {"vector": 1.0})),
        *(({"ndim": bad}, ValueError) for bad in (-1, (0,), (0, -1), {"other": 0})),
        ({"batch_size": 1.0}, TypeError),
        ({"batch_size": True}, TypeError),
        ({"batch_size": -1}, ValueError),
        ({"max_devices": 0}, ValueError),
        ({"engine": "fast"}, ValueError),
    ],
)
def test_bad_options(options, error):
    with pytest.raises(error, match=next(iter(options))):
        vectorize(apply, **options)


@pytest.mark.parametrize("engine", ["xla", "simd", "row"])
def test_the_engine_can_be_chosen(engine):
    a, b = 90 * rows(7, 1), rows(8)
    with compiles() as seen:
        result = vectorize(lambda a, b: halvings(a * b), engine=engine, max_devices=None)(a, b)
    assert ("simd" in seen) == (engine != "xla")
    assert_same(result, jnp.vectorize(halvings)(a * b))


def test_bad_shapes():
    func = vectorize(apply, ndim=(2, 1))
    with pytest.raises(ValueError, match="'matrix' has rank 1"):
        func(rows(4), rows(4))
    with pytest.raises(ValueError, match=r"broadcast: `matrix` has \(2,\), `vector` has \(3,\)"):
        func(rows(2, 3, 4), rows(3, 4))


def test_a_call_compiles_only_when_its_program_changes():
    scope = {"jnp": jnp, "SCALE": 2.0, "SHIFT": jnp.ones(())}
    func, x = vectorize(eval("lambda x, y: SCALE * x + SHIFT * y", scope)), rows(5)

    def check(*args, compiled):
        with compiles() as seen:
            result = func(*args)
        assert bool(seen) == compiled
        assert_same(result, func.__wrapped__(*args))

    check(x, x, compiled=True)
    check(x + 1, x, compiled=False)
    scope["SHIFT"] = jnp.zeros(())
    check(x, x, compiled=False)
    scope["SCALE"] = 3.0
    check(x, x, compiled=True)


@pytest.mark.parametrize(
    "setup",
    [
        "c = np.ones((), 'f4'); f = lambda x: x * c; change = lambda: c.fill(2)",
        "c = [1]; f = lambda x: x * c[0]; change = lambda: c.insert(0, 2)",
        "f = lambda x, c=[1]: x * c[0]; change = lambda: f.__defaults__[0].insert(0, 2)",
        "f = lambda x: x * getattr(f, 'c', 1); change = lambda: setattr(f, 'c', 2)",
        "f = lambda x: x * f.c; f.c = 1; change = lambda: setattr(f, 'c', 2)",
        "c = jax.new_ref(1.0); f = lambda x: x * c[...]; change = lambda: c.__setitem__(..., 2.0)",
        "c = 1; g = jax.tree_util.Partial(lambda x: x * c); f = lambda x: g(x)\n"
        "change = lambda: globals().update(c=2)",
        "c = 1; f = lambda x: [x * c for _ in range(1)][0]; change = lambda: globals().update(c=2)",
        "c = 0; change = lambda: None\ndef f(x):\n global c; c += 1; return x * c",
    ],
)
def test_no_change_goes_unseen(setup):
    exec(setup, scope := {"np": np, "jax": jax})
    func, x = vectorize(scope["f"]), rows(3)
    assert_same(func(x), x)
    scope["change"]()
    assert_same(func(x), 2 * x)


def test_an_arguments_method_may_read_what_changes():
    scale = [1]

    class Point(NamedTuple):
        x: jax.Array

        def scaled(self):
            return scale[0] * self.x

    func, point = vectorize(lambda point: point.scaled()), Point(rows(3))
    func(point)
    scale[0] = 2
    assert_same(func(point), 2 * point.x)


@pytest.mark.parametrize("shapes", [((0, 1), (3,)), ((3, 1), (0,))])
def test_an_empty_grid_that_broadcasts(shapes):
    a, b = map(jnp.ones, shapes)
    assert_same(vectorize(lambda a, b: a * b, max_devices=None)(a, b), a * b)
