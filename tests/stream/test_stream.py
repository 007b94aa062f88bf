import math
import sys
import threading
import time

import diffrax
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Spy, assert_same, halvings, rows

from parajax import stream
from parajax._stream import _inputs
from parajax._stream._pacing import Pacer

X = np.arange(100.0, dtype="f4")


def worker_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("parajax")]


@pytest.mark.parametrize("block_size", ["auto", 1, 7, 1000])
@pytest.mark.parametrize("size", [0, 3, 101])
def test_matches_the_function(size, block_size):
    def func(x, scale, mode):
        y = x * scale
        return {"counts": jax.vmap(halvings)(y[0]), "mode": mode, "sum": y.T, "y": y}

    x = 9 * rows(2, size)
    axes = {"counts": 0, "mode": None, "sum": "sum", "y": 1}
    run = stream(func, in_axes={"x": 1}, out_axes=axes, block_size=block_size)(x, 3.0, mode="fast")
    result = run.collect()
    assert isinstance(result["y"], np.ndarray)
    assert_same(result, {**func(x, 3.0, "fast"), "sum": (3 * x).sum(1)})


def test_iterating_gives_blocks_in_order():
    x = rows(25)
    blocks = list(stream(lambda x: (2 * x, x), out_axes=(0, "mean"), block_size=10)(x))
    assert [span for span, _ in blocks] == [slice(0, 10), slice(10, 20), slice(20, 25)]
    for span, block in blocks:
        assert_same(block, (2 * x[span], x[span].mean()))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sums_do_not_depend_on_the_blocks(dtype):
    x = (np.random.default_rng(0).standard_normal(2001) * 10.0 ** (np.arange(2001) % 5)).astype(
        dtype
    )
    with jax.enable_x64():
        for size in ("auto", 77, 500):
            total = stream(lambda x: x, out_axes="sum", block_size=size)(x).collect()
            assert total == dtype(math.fsum(x))
        x[5] = np.inf
        assert stream(lambda x: x, out_axes="sum")(x).collect() == np.inf


def test_refuses_transformations_and_bad_options():
    with pytest.raises(TypeError, match="parallelize"):
        jax.jit(stream(jnp.sin))(rows(4))
    for options, error in [
        ({"block_size": 0}, ValueError),
        ({"on_error": "ignore"}, ValueError),
        ({"progress": "yes"}, TypeError),
        ({"checkpoint": True}, TypeError),
        ({"checkpoint": ""}, ValueError),
    ]:
        with pytest.raises(error, match=next(iter(options))):
            stream(**options)


def test_a_slow_block_holds_up_no_other_device():
    last_row_seen, waits = threading.Event(), []

    def visit(value):
        if value == 99:
            last_row_seen.set()
        if value == 0:
            waits.append(last_row_seen.wait(60))

    x = np.arange(100.0, dtype="f4")
    assert_same(stream(Spy(visit), block_size=2, max_devices=2)(x).collect(), x)
    assert waits == [True]


def test_block_sizes_cost_no_compile(caplog):
    run = stream(lambda x: jnp.sin(x) + 7, chunk_size=4)(np.ones(5001, "f4"))
    with caplog.at_level("DEBUG", "jax"):
        sizes = {span.stop - span.start for span, _ in run}
    assert len(sizes) > 3
    assert sum("Finished XLA compilation" in record.message for record in caplog.records) == 1


def test_automatic_blocks_follow_the_measured_time():
    pacer = Pacer(None, chunk=10, most=10**6, threads=2)
    pacer.add([(0, 10**7)])
    for rate in (10_000, 400):
        for _ in range(8):
            start, stop = pacer.take()
            pacer.record(stop - start, (stop - start) / rate)
        assert 0.1 < (stop - start) / rate < 4


class Reader:
    """Has just a shape, a dtype and slicing."""

    def __init__(self, data):
        self._data, self.shape, self.dtype, self.reads = data, data.shape, data.dtype, []

    def __getitem__(self, index):
        self.reads.append(index)
        return self._data[index]


def test_inputs_are_read_in_pieces(tmp_path):
    data = np.arange(3000.0).reshape(1000, 3).astype(">f8")
    data.tofile(tmp_path / "raw")
    reader = Reader(data)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        sources = np.memmap(tmp_path / "raw", ">f8", "r", shape=data.shape), reader
        for source in (*sources, file.create_dataset("x", data=data)):
            result = stream(lambda x: x.sum(1), block_size=64)(source).collect()
            assert_same(result, data.sum(1).astype("f4"))
    assert max(index.stop - index.start for index in reader.reads) == 64


def test_a_paused_loop_reads_no_further():
    reader = Reader(np.ones(1000, "f4"))
    blocks = iter(stream(jnp.sin, block_size=10, max_devices=1)(reader))
    next(blocks)
    next(blocks)
    blocks.close()
    assert len(reader.reads) <= 6


@pytest.mark.parametrize("stop", ["break", "interrupt"])
def test_stopping_keeps_what_has_finished(stop, monkeypatch):
    spy, x = Spy(), np.arange(200.0, dtype="f4")
    run = stream(spy, block_size=4, max_devices=1)(x)
    if stop == "break":
        for _ in run:
            break
    else:
        with monkeypatch.context() as patch:
            patch.setattr(Pacer, "record", interrupt_once())
            with pytest.raises(KeyboardInterrupt):
                run.collect()
    assert not worker_threads()
    assert 4 <= len(spy.seen) < 200
    assert_same(run.collect(), x)
    assert sorted(spy.seen) == x.tolist()


def interrupt_once():
    errors = [KeyboardInterrupt()]

    def record(*_):
        if errors:
            raise errors.pop()

    return record


def failing(*bad):
    def visit(value):
        if value in bad:
            raise ArithmeticError(f"cannot do {value:.0f}")

    return Spy(visit)


def test_raise_names_the_first_failing_row():
    with pytest.raises(
        RuntimeError, match=r"^row 37 failed: ArithmeticError: cannot do 37\n"
    ) as caught:
        stream(failing(37, 38, 90))(np.arange(100.0)).collect()
    assert "cannot do 37" in str(caught.value.__cause__)
    assert not worker_threads()


@pytest.mark.parametrize("bad", [(0, 37, 38, 99), tuple(range(99))], ids=["few", "all but one"])
def test_skip_loses_only_the_failing_rows(bad):
    spy = failing(*bad)

    def func(x):
        y = spy(x)
        return y, y.astype(int), y.astype(jnp.bfloat16), y, y

    x = np.arange(100.0, dtype="f4")
    run = stream(func, out_axes=(0, 0, 0, "sum", "mean"), on_error="skip")(x)
    with pytest.warns(UserWarning, match=f"{len(bad)} of 100 rows failed") as caught:
        result = run.collect()
    assert [warning.filename for warning in caught] == [__file__]
    assert run.failures == {row: f"ArithmeticError: cannot do {row}" for row in bad}
    good = ~np.isin(x, bad)
    holed = np.where(good, x, np.nan)
    expected = (
        holed,
        (x * good).astype("i4"),
        holed.astype(jnp.bfloat16),
        x[good].sum(),
        x[good].mean(),
    )
    assert_same(result, expected)


def test_hopeless_runs_fail_fast():
    spy = failing(*range(5000))
    with pytest.raises(RuntimeError, match="every row"):
        stream(spy, on_error="skip", max_devices=1)(np.arange(5000.0)).collect()
    assert len(set(spy.seen)) < 100
    with pytest.raises(TypeError, match="reshape"):
        stream(lambda x: x.reshape(-1, 3, 7919), on_error="skip")(rows(10))


@pytest.mark.slow
def test_skips_solves_that_exceed_max_steps_quietly(caplog, capfd):
    @stream(on_error="skip", max_devices=2)
    @jax.vmap
    def solve(end):
        term = diffrax.ODETerm(lambda t, y, _: -y)
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, end, 0.1, 1.0, max_steps=32).ys[0]

    ends = jnp.ones(50).at[13].set(100)
    run = solve(ends)
    with pytest.warns(UserWarning, match="1 of 50"):
        assert_same(run.collect(), jnp.exp(-ends).at[13].set(jnp.nan), 1e-4)
    assert "max_steps" in run.failures[13]
    assert len(run.failures[13]) < 150
    assert not caplog.records
    assert "Traceback" not in capfd.readouterr().err


def test_progress(capsys, tmp_path, monkeypatch):
    x, threads = rows(101), threading.active_count()
    stream(jnp.sin)(x).collect()
    assert capsys.readouterr().err == ""  # not a terminal
    func = stream(jnp.sin, progress=True, checkpoint=tmp_path, block_size=50)
    func(x).collect()
    assert " 101/101 " in capsys.readouterr().err
    min(tmp_path.glob("*.npz")).unlink()
    func(x).collect()
    assert " 51/101 " in capsys.readouterr().err.split("\r")[1]
    assert threading.active_count() == threads
    monkeypatch.setitem(sys.modules, "tqdm", None)
    with pytest.raises(ImportError, match="pip install tqdm"):
        stream(progress=True)


def test_a_reused_buffer(monkeypatch):
    buffer, runs = np.empty(50, "f4"), []
    for value in (1, 2, 3):
        buffer[:] = value
        runs.append(stream(jnp.multiply, in_axes=(0, None))(buffer, buffer[:1]))
    assert [run.collect()[0] for run in runs] == [1, 4, 9]
    monkeypatch.setattr(_inputs, "_MOST_COPIED_BYTES", 0)
    monkeypatch.setattr(_inputs, "_SEGMENT_BYTES", 28)
    run = stream(jnp.negative, block_size=9)(buffer := X.copy())
    assert_same(stream(jnp.negative, block_size=9)(buffer).collect(), -X)
    buffer[60] = 0
    with pytest.raises(ValueError, match="has changed since the call, in rows 56 to 62"):
        run.collect()


def test_the_mean_of_large_integers():
    with jax.enable_x64():
        assert stream(lambda x: x, out_axes="mean")(np.full(8, 2**62)).collect() == 2.0**62


@pytest.mark.parametrize("engine", ["xla", "simd"])
def test_debug_nans_around_collect(engine):
    run = stream(jnp.log, engine=engine)(50 - X)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="row 51"):
        run.collect()


def test_one_file_is_read_by_one_thread_at_a_time():
    class File:
        shape, dtype, position = X.shape, X.dtype, 0

        def __getitem__(self, rows):
            self.position = rows.start
            time.sleep(0.002)
            return X[self.position :][: rows.stop - rows.start]

    assert_same(stream(jnp.negative, block_size=3)(File()).collect(), -X)
