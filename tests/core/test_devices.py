import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import always_divided, assert_same, halvings, rows  # noqa: F401
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from parajax import parallelize
from parajax._core import _devices

double = parallelize(lambda x: 2 * x)
KINDS = [AxisType.Auto, AxisType.Explicit]


def line(kind=AxisType.Auto, order=(0, 1, 2, 3)):
    return Mesh(np.array(jax.devices())[list(order)], ("x",), axis_types=(kind,))


def square(kind):
    return Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"), axis_types=(kind, kind))


def buffers(x):
    return {shard.device: shard.data.unsafe_buffer_pointer() for shard in x.addressable_shards}


@pytest.mark.parametrize("size", [1, 7, 8])
def test_a_committed_input_gets_its_result_there(size):
    device = jax.devices()[2]
    x = jax.device_put(rows(size), device)
    for result in (double(x), jax.grad(lambda x: double(x).sum())(x), jax.vmap(double)(x[None])):
        assert result.devices() == {device}
    assert_same(double(x) + x, 3 * x)


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit])
def test_results_combine(outer):
    two = parallelize(lambda x: 2 * x, max_devices=2)

    def func(f, g, x):
        return jnp.concatenate([f(f(x)[:3]), f(g(x)), g(f(x)) + f(x), g(x[:1])])

    expected = func(lambda x: 2 * x, lambda x: 2 * x, rows(8))
    assert_same(outer(lambda x: func(double, two, x))(rows(8)), expected)


def test_a_result_is_one_ordinary_array():
    result = double(rows(100_001))
    assert len(result.addressable_shards) == 1
    assert not result.committed
    assert_same(jax.jit(lambda x: x + 1, donate_argnums=0)(result), 2 * rows(100_001) + 1)


def test_a_result_does_not_follow_its_numpy_input():
    x = np.ones(100_000, np.float32)
    result = parallelize(lambda x: x)(x)
    x[:] = 0
    assert result.min() == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("chunk_size", ["auto", 2])
def test_a_sharded_input_stays_where_it_is(kind, chunk_size, monkeypatch):
    host = 9 * rows(20)
    func = parallelize(
        jax.vmap(lambda x: (halvings(x), x)), chunk_size=chunk_size, out_axes=(0, "sum")
    )
    for sharding in (
        NamedSharding(line(kind, (2, 0, 3, 1)), P("x")),
        NamedSharding(square(kind), P(("y", "x"))),
    ):
        x = jax.device_put(host, sharding)
        counts, total = func(x)
        assert counts.sharding == sharding
        assert_same((counts, total), (jax.vmap(halvings)(host), host.sum()))
        assert_same(counts + x, jax.vmap(halvings)(host) + host)


def test_inputs_are_not_copied(monkeypatch):
    seen = []

    def spy(x):
        seen.append(buffers(x if isinstance(x, jax.Array) else jax.device_put(x, replicated)))
        return program(x)

    replicated = NamedSharding(line(), P())
    whole = jnp.ones(100_001)
    sharded = jax.device_put(jnp.ones(100_000), NamedSharding(line(), P("x")))
    for x in (whole, sharded):
        compiled = double.lower(x).compile()
        program, compiled._inner = compiled._inner, spy
        compiled(x)
    assert set(seen[0].values()) == {whole.unsafe_buffer_pointer()}
    assert seen[1] == buffers(sharded)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ambient", [False, True])
@pytest.mark.parametrize("spec", [P(), P("x"), P(("x", "y")), P(None, "y")], ids=str)
@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_other_meshes(kind, ambient, spec, outer):
    def plain(w, x):
        return jnp.sin(x * w)

    func, mesh = parallelize(plain, in_axes=(None, 0)), square(kind)
    w, x = rows(2), rows(8, 2)
    expected = plain(w, x), jax.grad(lambda w, x: plain(w, x).sum(), (0, 1))(w, x)
    w, x = jax.device_put((w, x), (NamedSharding(mesh, P()), NamedSharding(mesh, spec)))
    with jax.set_mesh(mesh) if ambient else contextlib.nullcontext():
        assert_same(outer(func)(w, x), expected[0])
        if ambient or kind is AxisType.Auto:  # JAX differentiates explicit types only in a mesh
            gradient = jax.grad(lambda w, x: func(w, x).sum(), (0, 1))
            assert_same(outer(gradient)(w, x), expected[1])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("order", [(3, 2, 1, 0), (1, 2)])
def test_an_uneven_batch_in_an_ambient_mesh(kind, order):
    x = np.asarray(rows(7))
    with jax.set_mesh(line(kind, order)):
        assert double.plan(x).devices == len(order)
        assert_same((double(x) + 1, jax.jit(double)(x)), (2 * x + 1, 2 * x))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_closure_over_a_sharded_array(kind, outer):
    table = jax.device_put(rows(8), NamedSharding(line(kind), P("x")))

    def run(table, x):
        def row(x):
            return jnp.sum(jax.lax.fori_loop(0, 2, lambda _, s: jax.nn.relu(s * table), x * table))

        return parallelize(jax.vmap(row))(x)

    x, cubes = rows(7), (rows(8) ** 3).sum()
    assert_same(outer(run)(table, x), x * cubes)
    with jax.set_mesh(line(kind)):
        assert_same(outer(lambda x: run(table, x))(x), x * cubes)
        assert_same(outer(jax.grad(lambda x: run(table, x).sum()))(x), jnp.full(7, cubes))


def test_a_closure_over_an_earlier_result_under_jit():
    @jax.jit
    def func(x):
        scale = double(x).sum()
        return parallelize(jax.vmap(lambda x: jax.nn.relu(x * scale) * jnp.ones(2)))(x).sum()

    assert_same(jax.grad(func)(rows(7)), jnp.full(7, 8 * rows(7).sum()))


@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map(check_vma):
    func = parallelize(lambda x: (jnp.sin(x), x), out_axes=(0, "sum"), chunk_size=2)

    def local(x):
        y, total = func(x)
        return y + total

    mapped = jax.shard_map(
        local, mesh=line(), in_specs=P("x"), out_specs=P("x"), check_vma=check_vma
    )
    x = rows(20)
    expected = jnp.sin(x) + jnp.repeat(x.reshape(4, 5).sum(1), 5)
    assert_same((mapped(x), jax.jit(mapped)(x)), (expected, expected))
    assert_same(jax.jit(jax.grad(lambda x: mapped(x).sum()))(x), jnp.cos(x) + 5)


def test_inside_pmap():
    assert_same(jax.pmap(double)(rows(4, 5)), 2 * rows(4, 5))


@pytest.mark.parametrize("size", [8, 11])
def test_devices_with_their_own_memory(size, monkeypatch):
    """The path that accelerators take, run on CPU devices."""
    monkeypatch.setattr(_devices, "shares_memory", lambda platform: False)
    func = parallelize(
        lambda w, x: (w * x, x), in_axes=(None, 0), out_axes=(0, "sum"), chunk_size=2
    )
    assert_same(func(3.0, rows(size)), (3 * rows(size), rows(size).sum()))


@pytest.mark.parametrize("options", [{}, {"chunk_size": 2}, {"engine": "simd"}])
@pytest.mark.parametrize("shared", [True, False], ids=["cpu", "as on accelerators"])
def test_results_go_where_jit_puts_them(options, shared, monkeypatch):
    monkeypatch.setattr(_devices, "shares_memory", lambda platform: shared)
    func, x = parallelize(lambda x: (2 * x, x), out_axes=(0, "sum"), **options), np.ones(9, "f4")
    for device in jax.devices()[0], jax.devices()[2]:
        with jax.default_device(device):
            assert [(y.devices(), y.committed) for y in func(x)] == [({device}, False)] * 2
