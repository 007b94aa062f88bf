"""The engine's threads: every core with no set-up, also under `jit`, and ending in good order."""

import concurrent.futures
import gc
import pickle
import sys
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same, forget_programs, halvings, rows, run_child
from jax import lax
from jax.experimental.serialize_executable import serialize
from systems import INTERRUPTED_STATUS

import parajax
from parajax._base import _cpu
from parajax._compiler import Kernel
from parajax._compiler._runtime import _ffi

X = rows(3001)
ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def wave(x):
    return lax.fori_loop(0, 300, lambda _, v: jnp.cos(v) + x, x)


@pytest.fixture
def four_cores(monkeypatch):
    monkeypatch.setattr(_cpu, "usable_cores", lambda: 4)


@pytest.mark.parametrize(
    ("setting", "max_devices", "threads"),
    [("2", None, 2), (" 3 ", 4, 3), ("3", 2, 2), ("64", None, 4), ("", None, 4)],
)
def test_the_environment_limits_the_threads(setting, max_devices, threads, four_cores, monkeypatch):
    monkeypatch.setenv("PARAJAX_NUM_THREADS", setting)
    func, seen = parajax.vmap(wave, max_devices=max_devices, engine="simd"), set()
    header = Kernel.header
    monkeypatch.setattr(Kernel, "header", lambda *x: seen.add(x[-1]) or header(*x))
    assert_same(func(X), jax.vmap(wave)(X))
    assert (func.plan(X).threads, seen) == (threads, {threads})
    assert parajax.stream(func)(X)._evaluator.threads == threads


@pytest.mark.parametrize("setting", ["0", "-1", "2.5", "all"])
def test_a_bad_number_of_threads(setting, monkeypatch):
    monkeypatch.setenv("PARAJAX_NUM_THREADS", setting)
    with pytest.raises(ValueError, match=f"PARAJAX_NUM_THREADS.*whole number.*'{setting}'.*unset"):
        parajax.vmap(wave)(X)


@pytest.mark.parametrize(
    ("devices", "cores", "max_devices", "threads"),
    [(None, 5, None, 5), (None, 5, 2, 2), (1, 5, None, 1), (3, 5, None, 3), (4, 3, None, 3)],
)
@ON_LINUX
def test_the_threads_that_the_plan_names_compute(devices, cores, max_devices, threads):
    """A thread has computed if the kernel has counted its processor time."""
    run_child(
        f"""
        import pathlib, warnings
        warnings.simplefilter("error")
        os.sched_getaffinity = lambda _: set(range({cores}))
        parajax._base._cpu._quotas = lambda root: iter([])

        def ticks():
            stats = [x.read_text() for x in pathlib.Path("/proc/self/task").glob("*/stat")]
            return {{x.split()[0]: int(x.rpartition(")")[2].split()[11]) for x in stats}}

        row = lambda x, n: jax.lax.fori_loop(0, n, lambda _, v: jnp.cos(v), x)
        func, x = parajax.vmap(row, (0, None), max_devices={max_devices}), jnp.ones(20_000)
        assert func.plan(x, 1).threads == {threads}, func.plan(x, 1)
        for run in (func, jax.jit(func)):
            run(x, 1).block_until_ready()
            steps, busy = 1000, []
            while sum(busy) < 10 * {threads}:
                before, steps = ticks(), 2 * steps
                assert np.allclose(np.asarray(run(x, steps)), 0.7390851)
                busy = [n - before.get(thread, 0) for thread, n in ticks().items()]
            assert sum(n > 2 for n in busy) == {threads}, busy
        """,
        devices=devices,
    )


def test_more_threads_than_cores_are_refused():
    code = """
        parajax._base._cpu.usable_cores = lambda: 3
        try:
            parajax.vmap(jnp.sin, max_devices=4)(jnp.ones(9))
        except ValueError as error:
            print(error)
    """
    assert "only 1 device(s), and this process 3 cores" in run_child(code, devices=None).stdout


def test_small_jobs_wake_no_thread(four_cores, fixed_lanes):
    func = parajax.vmap(wave, engine="simd")
    threads = [func.plan(X[:size]).threads for size in (20, *range(200, 800, 100), 3001)]
    assert threads == sorted(threads)
    assert set(threads) == {1, 2, 4}
    assert parajax.vmap(jnp.sin).plan(X).threads == 1


def test_under_jit_the_engine_is_one_call_on_the_arguments_device(four_cores):
    func, device = parajax.vmap(lambda x: (wave(x), x), out_axes=(0, "sum")), jax.devices()[2]
    x = jax.device_put(X, device)
    gradient = jax.jit(jax.grad(lambda x: func(x)[0].sum()))
    for run in (jax.jit(func), gradient):
        text = run.lower(x).compile().as_text()
        assert text.count('custom_call_target="parajax_kernel"') == 1
        assert "all-" not in text
        assert all(y.devices() == {device} for y in jax.tree.leaves(run(x)))
    assert_same(jax.jit(func)(x), func(x), 0, 1e-3)
    assert_same(gradient(x), jax.grad(lambda x: jax.vmap(wave)(x).sum())(X), 1e-3, 1e-4)


def test_under_jit_a_rows_error_waits_for_no_device(four_cores):
    func = jax.jit(parajax.vmap(lambda x: wave(eqx.error_if(x, x < 0, "negative")), engine="simd"))
    with pytest.raises(Exception, match="negative"):
        func(X.at[2000].set(-1)).block_until_ready()
    assert_same(func(X), jax.vmap(wave)(X), 1e-3)


def test_in_a_program_for_several_devices_each_takes_its_share(four_cores, fixed_lanes):
    on_engine = parajax.vmap(lambda x: (wave(x), x > 1, x), out_axes=(0, 0, "sum"))
    program = jax.jit(lambda x: on_engine(parajax.vmap(jnp.sqrt, chunk_size=64)(x)))
    (call,) = (x for x in program.lower(X).as_text().splitlines() if "@parajax_kernel" in x)
    assert 3001 / 4 < int(call.rpartition("-> (tensor<")[2].partition("x")[0]) < 3001 / 3
    assert_same(program(X), on_engine(jnp.sqrt(X)), 1e-6)


def test_a_small_map_in_a_scan_stays_on_one_device():
    def sweep(vmap):
        step = lambda x, shift: (x - vmap(lambda v: jnp.sin(v + shift))(x).mean(), None)  # noqa: E731
        return jax.jit(jax.value_and_grad(lambda x: lax.scan(step, x, X[:5])[0].sum()))

    assert "num_partitions = 1" in sweep(parajax.vmap).lower(X[:256]).as_text()
    assert_same(sweep(parajax.vmap)(X[:256]), sweep(jax.vmap)(X[:256]), 1e-4, 1e-4)


def test_many_callers_share_the_threads(four_cores):
    """More than the board has room for. Each sum has the same bits, whoever has helped."""
    func = parajax.vmap(lambda x: (halvings(9e9 * x), x), out_axes=(0, "sum"), engine="simd")
    x = rows(20_001)
    assert func.plan(x).threads == 4
    expected = func(x)
    assert_same(expected, (jax.vmap(halvings)(9e9 * x), x.sum()))
    with concurrent.futures.ThreadPoolExecutor(24) as pool:
        for result in pool.map(func, [x] * 1000):
            assert_same(result, expected, 0, 0)


def test_the_code_of_dropped_functions_is_freed():
    libraries = []
    for i in range(_ffi._KEPT_AFTER_USE):
        before = weakref.WeakSet(_ffi._payloads)
        func = parajax.vmap(lambda x, i=i: x * i, out_axes="mean", engine="simd")
        assert_same(jax.jit(jax.value_and_grad(func))(X[:1]), (X[0] * i, jnp.full(1, 1.0 * i)))
        libraries += [
            weakref.ref(kernel.compile()) for kernel in _ffi._payloads if kernel not in before
        ]
        forget_programs()
        gc.collect()
    assert [x() is None for x in libraries[:2] + libraries[-2:]] == [True, True, False, False]


def test_a_serialized_program_runs_in_another_process(tmp_path):
    """That is also how a program runs whose kernel has been freed."""
    compiled = jax.jit(parajax.vmap(wave)).lower(X).compile()
    assert "parajax_kernel" in compiled.as_text()
    (tmp_path / "program").write_bytes(pickle.dumps((serialize(compiled), X, compiled(X))))
    run_child(
        f"""
        import pickle
        from jax.experimental.serialize_executable import deserialize_and_load

        jax.jit(parajax.vmap(jnp.negative, engine="simd")).lower(jnp.ones(1))
        program, x, expected = pickle.load(open({str(tmp_path / "program")!r}, "rb"))
        loaded = deserialize_and_load(*program, execution_devices=jax.devices()[:1])
        assert (loaded(x) == expected).all()
        """
    )


ENDLESS = """
    import signal, threading

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

    row = lambda x, n: jax.lax.fori_loop(0, n, lambda _, v: jnp.cos(v), x)
    func, x = parajax.vmap(row, (0, None), **{options}), jnp.ones({size})
    func(x, 1)
    if sys.platform == "win32":  # where Ctrl-C is raised in a new thread, and `os.kill` kills
        threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    else:
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
"""


@pytest.mark.parametrize(
    ("options", "devices"),
    [({"engine": "simd"}, None), ({"chunk_size": 1}, 2), ({"chunk_size": 1, "max_devices": 1}, 1)],
    ids=["simd", "xla", "xla on one device"],
)
def test_ctrl_c_ends_a_call_and_its_work(options, devices):
    """Left alone, the call would take hours."""
    code = """
    try:
        func(x, 200_000)
    except KeyboardInterrupt:
        print("heard")
    while True:
        used = time.process_time()
        time.sleep(0.1)
        if time.process_time() - used < 0.02:
            break
    assert np.allclose(func(x, 100), 0.7390851)
    """
    size = 10**7 if "engine" in options else 10**6
    code = code.replace("200_000", "2 * 10**9") if "engine" in options else code
    assert run_child(ENDLESS.format(options=options, size=size) + code, devices).stdout == "heard\n"


@pytest.mark.parametrize("devices", [1, 2])
def test_a_script_ends_after_ctrl_c_in_one_endless_chunk(devices):
    code = ENDLESS.format(options={"chunk_size": None}, size=10_000) + "    func(x, 2 * 10**9)"
    done = run_child(code, devices, status=INTERRUPTED_STATUS)
    assert done.stderr.endswith("KeyboardInterrupt\n")


def test_a_handler_that_raises_nothing_lets_the_call_finish():
    code = """
    heard, steps = [], 1000
    signal.signal(signal.SIGINT, lambda *_: heard.append(1))
    while not heard:
        steps *= 2
        assert np.allclose(func(x, steps), 0.7390851)
    """
    run_child(ENDLESS.format(options={"engine": "simd"}, size=10_000) + code, devices=None)


@pytest.mark.parametrize("late", ["atexit.register(work)", "Thread(target=outlive).start()"])
def test_calls_after_the_script_has_ended(late):
    code = f"""
        import atexit
        from threading import Thread, main_thread

        row = lambda x: jax.lax.while_loop(lambda v: v > 1, lambda v: v / 2, x)
        x = 2 ** jnp.ones(3001)

        def work():
            for engine in ("xla", "simd"):
                func = parajax.vmap(row, engine=engine)
                print(func(x).sum(), parajax.stream(func)(x).collect().sum())

        def outlive():
            main_thread().join()
            work()

        {late}
    """
    done = run_child(code)
    assert done.stdout.split() == ["3001.0"] * 4, done.stderr


@ON_LINUX
def test_a_forked_child_has_threads_of_its_own():
    run_child(
        """
        parajax._base._cpu.usable_cores = lambda: 3
        row = lambda x: jax.lax.while_loop(lambda v: v > 1, lambda v: v / 2, x)
        func, x = parajax.vmap(row, out_axes="sum", engine="simd"), np.full(9000, 8, "f4")
        assert np.asarray(func(x)) == 9000
        if not os.fork():  # which leaves one thread, for two helpers and a timer to join
            right = np.asarray(func(x)) == 9000
            os._exit(0 if right and len(os.listdir("/proc/self/task")) == 4 else 1)
        assert os.wait()[1] == 0
        """,
        devices=None,
    )
