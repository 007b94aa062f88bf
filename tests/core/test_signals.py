"""Python's signal handlers run during a call. Most calls here would otherwise take hours."""

import signal
import textwrap

import jax
import jax.numpy as jnp
import pytest
from helpers import rows, run_child
from systems import WINDOWS, needs_posix

import parajax
from parajax._compiler import Compiler

TIMED = needs_posix("setitimer")
SPARE_SIGNAL = signal.SIGBREAK if WINDOWS else signal.SIGUSR1

TOOLS = """
import signal, threading
from jax import lax
parajax._base._cpu.usable_cores = lambda: 2

def spin(x, steps):
    return lax.fori_loop(0, steps, lambda _, v: jnp.cos(v), x)

def time_out(*_):
    raise TimeoutError

def ends_with(error, func, *args, handler=time_out, after=0.1):
    signal.signal(signal.SIGALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, after)
        func(*args)
    except error:
        return
    raise AssertionError("the call has finished")

def wait_until_idle():
    while True:
        used = time.process_time()
        time.sleep(0.03)
        if time.process_time() - used < 0.01:
            return
"""


def run(code):
    return run_child(TOOLS + textwrap.dedent(code), devices=None)


@TIMED
def test_a_handler_that_raises_ends_any_long_operation():
    run(
        """
        def pairs(x):
            p = x * jnp.arange(3e6)
            return jnp.exp(-((p[:, None] - p) ** 2)).sum()

        def product(x):
            a = x * jnp.arange(5000.0) + jnp.arange(5000.0)[:, None]
            return (a @ a).max()

        def sort(x):
            return jnp.argsort(jnp.sin(x * jnp.arange(1e7)))[::1000]

        def second_time_out(*_):
            # Only a call that has heard the first signal is still running at the second.
            signal.signal(signal.SIGALRM, time_out)
            signal.setitimer(signal.ITIMER_REAL, 0.01)

        for row in (pairs, product, sort, lambda x: spin(x, 2 * 10**9)):
            for engine in ("simd", "row"):
                func, x = parajax.vmap(row, engine=engine), np.ones(2, "f4")
                func.lower(x)  # which leaves the call no compiling
                ends_with(TimeoutError, func, x, handler=second_time_out, after=0.05)
                wait_until_idle()

        func = parajax.vmap(spin, (0, None), chunk_size=1)
        func(np.ones(10**6, "f4"), 1)
        ends_with(TimeoutError, func, np.ones(10**6, "f4"), 200_000)
        wait_until_idle()
        """
    )


@TIMED
def test_the_caller_hears_a_signal_while_it_waits_for_a_helper():
    run(
        """
        func, x = parajax.vmap(spin, engine="row"), np.ones(2, "f4")
        func(x, np.array([1, 1]))
        assert func.plan(x, np.array([1, 1])).threads == 2
        ends_with(TimeoutError, func, x, np.array([10**6, 2 * 10**9]), after=0.3)
        """
    )


@needs_posix("SIGALRM")
def test_a_handler_that_raises_nothing_costs_no_work():
    """Signals never stop coming, so a call that began again at each would not end."""
    run(
        """
        heard, seen, inner = [], [], parajax.vmap(jnp.sin, engine="simd")
        inner(zeros := np.zeros(3, "f4"))

        def handler(*_):
            heard.append(bool(np.float32(1.5e-38) / 2 > 0 and not np.asarray(inner(zeros)).any()))

        def loud(x, steps):
            jax.debug.callback(seen.append, x)
            return spin(x, steps)

        x = np.ones(40, "f4")
        for number in (signal.SIGALRM, signal.SIGINT):
            signal.signal(number, handler)
        funcs = [parajax.vmap(row, (0, None), engine="simd") for row in (spin, loud)]
        for func in funcs:
            func(x, 1)

        def pester():
            while True:
                time.sleep(0.02)
                os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=pester, daemon=True).start()
        for func in funcs:
            steps, heard[:] = 10**6, []
            while len(heard) < 4:  # of which one may come before the call, and one after it
                steps, heard[:], seen[:] = 2 * steps, [], []
                assert np.allclose(func(x, steps), 0.7390851)
            assert all(heard)
        assert len(seen) == len(x)
        os._exit(0)
        """
    )


@TIMED
def test_a_signal_during_a_callback_is_not_a_row_s_error():
    done = run(
        """
        seen, inner = [], parajax.vmap(spin, (0, None), engine="row")
        inner(np.ones(1, "f4"), 1)

        def slow(x):
            seen.append(float(x))
            time.sleep(0.05 * (float(x) > 0))

        def nested(x):
            seen.append(float(x))
            inner(np.ones(1, "f4"), 10**6 * (float(x) > 0))

        x = np.arange(1, 10**5, dtype="f4")
        for callback in (slow, nested):
            func = parajax.vmap(lambda x: jax.debug.callback(callback, x) or x, engine="row")
            func(-x[:2])
            for error, handler in [
                (TimeoutError, time_out),
                (SystemExit, lambda *_: sys.exit(3)),
                (KeyboardInterrupt, signal.default_int_handler),
            ]:
                seen.clear()
                ends_with(error, func, x, handler=handler)
                wait_until_idle()
                assert len(seen) == len(set(seen))
        """
    )
    assert "Traceback" not in done.stderr


@pytest.fixture
def time_out():
    """A function in which a handler raises."""

    def handler(number, frame):
        signal.signal(number, before)
        raise TimeoutError

    before = signal.signal(SPARE_SIGNAL, handler)
    yield (
        lambda *_: signal.getsignal(SPARE_SIGNAL) is handler and signal.raise_signal(SPARE_SIGNAL)
    )
    signal.signal(SPARE_SIGNAL, before)


@pytest.mark.parametrize("decorate", [parajax.vmap, parajax.parallelize])
def test_a_time_out_while_tracing_is_raised(decorate, time_out):
    func = decorate(lambda x: time_out() or jnp.sin(x))
    with pytest.raises(TimeoutError):
        func(rows(9))


def test_a_time_out_while_compiling_is_not_taken_for_a_bug(time_out, monkeypatch):
    estimates = Compiler.estimates
    monkeypatch.setattr(Compiler, "estimates", lambda *x: time_out() or estimates(*x))
    func = parajax.vmap(lambda x: jax.lax.fori_loop(0, 300, lambda _, v: jnp.cos(v), x))
    with pytest.raises(TimeoutError):
        func(rows(5000))
    assert "failed" not in func.plan(rows(5000)).reason


@needs_posix("fork")
def test_a_child_forked_during_a_call_hears_signals():
    run(
        """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        func, x = parajax.vmap(spin, (0, None), engine="simd"), np.ones(10**5, "f4")
        func(x, 1)

        def fork():
            if not os.fork():
                interrupt = lambda *_: signal.raise_signal(signal.SIGINT)
                ends_with(KeyboardInterrupt, func, x, 2 * 10**9, handler=interrupt)
                os._exit(7)
            os._exit(os.waitstatus_to_exitcode(os.wait()[1]) != 7)

        threading.Timer(0.1, fork).start()
        func(x, 2 * 10**9)
        """
    )


def test_a_thread_that_cannot_start_costs_a_warning():
    run(
        """
        import ctypes, pytest
        func, x = parajax.vmap(spin, (0, None), engine="simd"), np.ones(5000, "f4")
        start, ctypes.pythonapi.PyThread_start_new_thread = (
            ctypes.pythonapi.PyThread_start_new_thread, lambda *_: -1
        )
        with pytest.warns(RuntimeWarning, match="refuses to start a thread") as caught:
            assert np.allclose(func(x, 100), 0.7390851)
        assert "1 of its 2" in str(caught[0].message)
        ctypes.pythonapi.PyThread_start_new_thread = start
        func(x, 100)
        assert parajax._compiler._runtime._threads.runtime()._workers == 1
        """
    )
