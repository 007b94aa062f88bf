"""Two real processes with two CPU devices each, on loopback."""

import concurrent.futures
import ipaddress
import signal
import socket
import textwrap

import numpy as np
import pytest
from helpers import QUICK_XLA, Spy, assert_same, run_child
from systems import needs_posix

from parajax import stream


def host_name_is_loopback():
    try:
        addresses = socket.getaddrinfo(socket.gethostname(), None)
    except OSError:
        return False
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in addresses)


pytestmark = [
    needs_posix("Gloo in its jaxlib"),
    pytest.mark.skipif(
        not host_name_is_loopback(), reason="Gloo would listen on this host's network address"
    ),
]

JOIN = """
address, me = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    address,
    num_processes=2,
    process_id=me,
    cluster_detection_method="deactivate",
    coordinator_bind_address=address,
    initialization_timeout=100,
)
"""


def run_pair(code, *arguments, devices=(2, 2)):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def run(me):
        options = {"arguments": [address, me, *arguments], "status": None, "XLA_FLAGS": QUICK_XLA}
        return run_child(JOIN + textwrap.dedent(code), devices[me], **options)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        children = list(pool.map(run, range(2)))
    return [x.returncode for x in children], [x.stdout + x.stderr for x in children]


def check_pair(code, *arguments, **options):
    statuses, outputs = run_pair(code, *arguments, **options)
    assert statuses == [0, 0], "\n".join(output[-3000:] for output in outputs)
    return [[line for line in output.splitlines() if line.startswith("said")] for output in outputs]


def test_parallelize():
    check_pair(
        """
        close = lambda a, b: np.testing.assert_allclose(np.asarray(a), b, rtol=1e-5)
        options = dict(in_axes=(None, 0), out_axes=(0, "mean"))
        plain = lambda w, x: (np.float32(1) * w * x,) * 2
        func = parajax.parallelize(plain, chunk_size=2, **options)
        for size in (1, 3, 8, 13):
            x = np.arange(1.0, size + 1)
            values, mean = func(2.0, x)
            close(values, 2 * x), close(mean, 2 * x.mean())
        assert func.plan(2.0, x).devices == 4
        gradient = jax.grad(lambda w, x: func(w, x)[1], (0, 1))
        for run in (gradient, jax.jit(gradient)):
            dw, dx = run(2.0, x)
            close(dw, x.mean()), close(dx, np.full(13, 2 / 13))
        close(jax.jit(func)(2.0, x)[0], 2 * x)
        for count in (1, 2, 3):
            close(parajax.parallelize(plain, max_devices=count, **options)(2.0, x)[0], 2 * x)
        close(parajax.parallelize(plain, max_memory="1MB", **options)(2.0, x)[0], 2 * x)

        mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
        sharding, x = jax.NamedSharding(mesh, jax.P("x")), np.arange(12, dtype="f4")
        spread = jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
        for run in (func, jax.jit(func)):
            values, mean = run(2.0, spread)
            assert values.sharding.is_equivalent_to(sharding, 1) and not values.is_fully_addressable
            for shard in values.addressable_shards:
                close(shard.data, 2 * x[shard.index])
            close(mean, 11)
        close(jax.grad(lambda w: func(w, spread)[1])(2.0), 5.5)

        def fussy(x):
            assert 11 not in np.asarray(x), "eleven"
            return x

        def message(call):
            try:
                call()
            except Exception as error:
                return str(error)

        failing = parajax.parallelize(lambda x: jax.pure_callback(fussy, x, x))
        assert ["process 1", "eleven"][me] in message(lambda: failing(x))
        assert "same call" in message(lambda: func(2.0, x[: 8 + me]))
        close(failing(x[:9]), x[:9])
        """
    )


def test_unlike_processes_agree_on_plan_and_winner():
    first, second = check_pair(
        """
        from parajax._base import _cpu
        from parajax._tune import _bench

        _cpu.cache_bytes = lambda: (256 << 10) << (3 * me)
        wide = parajax.parallelize(jax.vmap(lambda x: jnp.cumsum(x * jnp.ones(2000))[-1]))
        print("said", repr(wide.plan(np.ones(9001))))

        noise = np.random.default_rng(me)
        _bench.clock = lambda now=[0.0]: now.append(now[-1] + noise.random()) or now[-1]
        fast = parajax.tune(wide, repeats=2)
        assert (np.asarray(fast(np.ones(41))) == 2000).all()
        print("said", fast.report.best)
        """
    )
    assert len(first) == 2
    assert first == second


def test_the_simd_engine_on_processes_with_different_device_counts(tmp_path):
    check_pair(
        """
        row = lambda x: (jax.lax.while_loop(lambda v: v > 1, lambda v: v / 2, x), x)
        x, axes = np.arange(1.0, 202, dtype="f4"), (0, "sum")
        for engine in ("xla", "simd"):
            func = parajax.vmap(row, out_axes=axes, engine=engine)
            assert (func.plan(x).devices, func.plan(x).engine) == (4, engine)
            streamed = parajax.stream(func, checkpoint=sys.argv[3] + "/" + engine)
            for values, total in (func(x), jax.jit(func)(x), streamed(x).collect()):
                assert (np.asarray(values) == x / 2 ** np.ceil(np.log2(x))).all()
                assert total == x.sum()
        """,
        tmp_path,
        devices=(1, 3),
    )


def test_stream_where_no_process_sees_anothers_lock(tmp_path):
    check_pair(
        """
        import fcntl

        fcntl.flock = lambda *_: None
        slow = lambda x: time.sleep(0.002 * (1 + 2 * me)) or x
        x, func = np.arange(3000.0, dtype="f4"), lambda x: jax.pure_callback(slow, x, x)
        assert (parajax.stream(func, checkpoint=sys.argv[3], chunk_size=5)(x).collect() == x).all()
        """,
        tmp_path,
    )


STREAM = """
    import signal
    folder, kill_at = sys.argv[3], int(sys.argv[4])
    seen = []

    def look(chunk):
        seen.extend(np.asarray(chunk).tolist())
        if me == 1 and len(seen) >= kill_at > 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return chunk

    x = np.arange(400.0, dtype="f4")
    func = lambda x: (jax.pure_callback(look, x, x),) * 2
    run = parajax.stream(func, out_axes=(0, "sum"), checkpoint=folder, block_size=10)(x)
    if kill_at:
        for rows, _ in run:
            if rows.stop >= 300:
                break
        os._exit(0)  # without the farewell, which would wait for the dead
    values, total = run.collect()
    assert (values == x).all() and total == x.sum()
    print("said", *set(map(int, seen)))
"""


def computed(said):
    return [set(map(int, lines[0].split()[1:])) for lines in said]


def test_stream_divides_the_rows(tmp_path):
    first, second = computed(check_pair(STREAM, tmp_path, 0))
    assert len(first) == len(second) == 200
    assert not first & second


@pytest.mark.parametrize("processes", [1, 2])
def test_stream_resumes_after_a_process_is_killed(tmp_path, processes):
    statuses, outputs = run_pair(STREAM, tmp_path, 55)
    assert statuses[1] == -signal.SIGKILL, outputs
    stored = 10 * len(list(tmp_path.glob("*.npz")))
    assert stored >= 30
    if processes == 2:
        again = set.union(*computed(check_pair(STREAM, tmp_path, 0)))
    else:
        spy, x = Spy(), np.arange(400.0, dtype="f4")
        run = stream(lambda x: (spy(x),) * 2, out_axes=(0, "sum"), checkpoint=tmp_path)(x)
        assert_same(run.collect(), (x, x.sum()))
        again = set(spy.seen)
    assert len(again) <= 400 - stored + 6
