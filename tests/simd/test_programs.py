"""The engines agree with XLA on random programs. `--programs` sets how many."""

import importlib
import itertools
from unittest import mock

import numpy as np
import pytest
from helpers import needs, run_child, seeds
from on_engine import RefusedError, StandInError, call_on_engine, sharing_code
from programs import check, checking, random_program, script, shrink
from programs.program import EXACT, LAW, ROUNDED, Block, Input, Program, Step, Value, input_data
from systems import needs_posix

import parajax
from parajax._compiler._llvm import _builder, _target, _tasks
from parajax._compiler._runtime import _ffi, _kernel


@pytest.fixture
def one_program(monkeypatch):
    """For a test that checks one program several times: XLA computes its results once."""
    compute, copies = checking._references, []

    def references(*program):
        copies[:] = itertools.tee(copies[0] if copies else compute(*program))
        return copies[1]

    monkeypatch.setattr(checking, "_references", references)


def test_random_programs(program_seed, engines, one_program):
    program = random_program(program_seed)
    for engine in engines:
        failure = check(program, engine)
        command = f"tools/fuzz.py --engine {engine} --seeds {program_seed}:{program_seed + 1}"
        assert failure is None, f"{failure}. `{command}` shrinks it:\n{script(program, engine)}"


@pytest.mark.parametrize("seed", seeds(range(3000, 3030), quick=3))
def test_random_programs_that_share_all_code(seed, engines, one_program):
    with sharing_code():
        for engine in engines:
            assert check(random_program(seed), engine) is None


@needs_posix("sched_yield")
@pytest.mark.parametrize("seed", seeds(range(2000, 2020), quick=3))
def test_a_kernel_goes_on_after_each_poll(seed, engines, one_program, monkeypatch):
    """Every loop polls and finds its word set, and what it then calls lets it go on."""
    monkeypatch.setattr(_builder, "_MOST_BETWEEN_POLLS", 0)
    monkeypatch.setattr(_builder, "POLL", "or i32 1, 0")
    monkeypatch.setattr(_tasks, "ATTEND", "sched_yield")
    for engine in engines:
        assert check(random_program(seed), engine) is None


@pytest.fixture
def emulator(monkeypatch):
    """Undoes what `imitate` changes."""
    needs("unicorn")
    for owner, name in [(_target, "host"), (_kernel, "Library"), (_ffi, "Library")]:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    return importlib.import_module("emulator")


@pytest.mark.parametrize("seed", seeds(range(1000, 1006), quick=1))
def test_random_programs_for_other_processors(seed, engines, emulator, one_program):
    for engine in engines:
        with mock.patch.object(emulator, "_run", wraps=emulator._run) as emulated:
            assert check(random_program(seed), engine, processors=["sse4.2", "aarch64"]) is None
        assert emulated.called


def test_a_fault_on_one_processor_is_found(emulator, spoil):
    spoil(lambda x: x + _target.host().is_arm)
    failure = check(chain("{0} * 3"), "row", processors=["sse4.2", "aarch64"])
    assert failure.detail.startswith("on aarch64")


def chain(*templates, kind=EXACT):
    """A program that applies each template to the result of the one before."""
    values = [Value(f"v{i}", (9,), "float32", kind) for i in range(len(templates) + 1)]
    steps = [Step((values[i + 1],), text, (values[i],)) for i, text in enumerate(templates)]
    inputs = (Input(values[0], "mapped", input_data(values[0], seed=0)),)
    return Program(inputs, Block((), tuple(steps), (values[-1],)), rows=8)


@pytest.fixture
def spoil(monkeypatch):
    """Applies a function to the engine's results."""

    def install(change):
        def call(*args):
            return [change(x).astype(x.dtype) for x in call_on_engine(*args)]

        monkeypatch.setattr(checking, "call_on_engine", call)

    return install


def test_an_exact_result_may_not_differ_in_its_last_place(spoil):
    spoil(lambda x: np.nextafter(x, 100))
    assert check(chain("{0} * 3"), "simd").kind == "wrong"


@pytest.mark.parametrize(("factor", "explained"), [(1, False), (1e4, True)])
def test_only_rounding_excuses_a_difference(spoil, factor, explained):
    spoil(lambda x: x + 1e-3)
    program = chain(f"{{0}} * {factor}", "lax.sin({0})", kind=ROUNDED)
    assert (check(program, "simd") is None) == explained


def test_xla_does_not_excuse_a_broken_law():
    program = chain("-{0}")
    law = Value("v2", (), "bool", LAW)
    steps = (*program.body.steps, Step((law,), "{0}.max() > 9", program.body.results))
    assert check(program._replace(body=Block((), steps, (law,))), "simd").kind == LAW


def test_bits_may_not_depend_on_the_batch_size(spoil):
    spoil(lambda x: np.nextafter(x, 100) if len(x) == 3 else x)
    program = chain("lax.sin({0})", kind=ROUNDED)._replace(other_rows=3)
    assert check(program, "simd").kind == "batch size"


def test_a_call_that_xla_computes_does_not_count():
    x = np.ones((8, 4), np.float32)
    with pytest.raises(StandInError):
        call_on_engine(parajax.vmap(lambda row: row + 1, engine="xla"), [x], "simd")
    with pytest.raises(RefusedError, match="float8"):
        call_on_engine(
            parajax.vmap(lambda row: row.astype("float8_e5m2"), engine="simd"), [x], "simd"
        )


def has_pad(program):
    return any(step.template.startswith("lax.pad") for step in program.body.steps)


def test_shrinking_leaves_only_the_step_that_fails():
    programs = [x for x in map(random_program, range(300)) if has_pad(x)]
    largest = sorted(programs, key=lambda x: len(list(x.body.walk())))[-3:]
    for program in largest:
        small = shrink(program, has_pad)
        assert len(list(program.body.walk())) > 10
        assert (len(small.body.steps), small.rows) == (1, 1)
        assert check(small, "simd") is None


def test_shrinking_reaches_into_blocks():
    def has_inner_product(program):
        inner = [x for step in program.body.steps for block in step.blocks for x in block.walk()]
        return any(step.template.startswith("lax.mul") for step in inner)

    programs = filter(has_inner_product, map(random_program, range(100)))
    program = max(programs, key=lambda x: len(list(x.body.walk())))
    small = shrink(program, has_inner_product, most_tries=1000)
    assert has_inner_product(small)
    assert len(list(small.body.walk())) <= 6 < 20 < len(list(program.body.walk()))
    assert check(small, "simd") is None


def test_a_script_stands_alone():
    text = script(chain("{0} * 3", "-{0}")._replace(other_rows=3), "simd")
    done = run_child(text + "print(np.array_equal(actual[0], -3 * V0))", devices=0)
    assert done.stdout.strip() == "True"
