import gc
import inspect
import os
from pathlib import Path

import helpers
import jax
import machine
import pytest
from processors import PROCESSORS, imitate

from parajax._base import _cpu
from parajax._call import _recompiles
from parajax._compiler import _driver

ENGINES = ("simd", "row")
COMPILER_TESTS = Path(__file__).parent / "simd"


def pytest_addoption(parser):
    parser.addoption(
        "--devices",
        type=int,
        choices=(1, 4),
        help="run only the tests that are meant for so many: 1 for tests/simd, and 4 for the rest",
    )
    parser.addoption(
        "--optimize-xla", action="store_true", help="let XLA compile as it does for users"
    )
    parser.addoption("--processor", choices=PROCESSORS, help="make code for this processor")
    parser.addoption("--engine", choices=ENGINES, help="run the compiler's tests on this one alone")
    parser.addoption("--programs", type=int, default=120, help="random programs for each engine")
    parser.addoption("--kills", type=int, default=2, help="sweeps to kill three times at random")


def devices_for(path):
    return 1 if path.resolve().is_relative_to(COMPILER_TESTS.resolve()) else 4


def pytest_configure(config):
    """A process has one number of devices. In a mixed run, the compiler's tests get four too."""
    paths = [config.invocation_params.dir / x.partition("::")[0] for x in config.args]
    jax.config.update("jax_platforms", "cpu")
    if (config.getoption("--devices") or max(map(devices_for, paths), default=4)) == 4:
        jax.config.update("jax_num_cpu_devices", 4)
    if not config.getoption("--optimize-xla"):
        jax.config.update("jax_disable_most_optimizations", True)
        os.environ["XLA_FLAGS"] = f"{helpers.QUICK_XLA} {os.environ.get('XLA_FLAGS', '')}"
    imitate(config.getoption("--processor"))
    machine.fix_estimates()
    gc.set_threshold(1_000_000)


def is_for_other_devices(path, config):
    return config.getoption("--devices") not in (None, devices_for(path))


def pytest_ignore_collect(collection_path, config):
    return (collection_path.is_file() and is_for_other_devices(collection_path, config)) or None


def chosen_engines(config):
    return [x for x in ENGINES if config.getoption("--engine") in (None, x)]


def pytest_generate_tests(metafunc):
    if "program_seed" in metafunc.fixturenames:
        programs = range(metafunc.config.getoption("--programs"))
        metafunc.parametrize("program_seed", helpers.seeds(programs, quick=10))
    if "kill_seed" in metafunc.fixturenames:
        metafunc.parametrize("kill_seed", range(metafunc.config.getoption("--kills")))
    if "each_engine" in metafunc.fixturenames:
        metafunc.parametrize("each_engine", chosen_engines(metafunc.config), indirect=True)


def case_of(item):
    """The test and its parameters, but for the engine."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    others = [(name, id(x)) for name, x in parameters.items() if name != "each_engine"]
    return item.parent.nodeid, getattr(item, "originalname", item.name), *others


def pytest_collection_modifyitems(config, items):
    """A case runs on one engine right after the other, so that they can share a reference."""
    cases = {}
    for item in items:
        if not is_for_other_devices(item.path, config):  # it may have been named
            cases.setdefault(case_of(item), []).append(item)
    items[:] = [item for case in cases.values() for item in case]


def pytest_runtest_setup():
    """JAX's caches come to hold millions of objects. So each is visited by one collection alone."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _same_start(request, monkeypatch):
    """Tests count compiles and threads, and change the compiler."""
    helpers.forget_programs()
    _recompiles._histories.cache_clear()
    _recompiles._warned_lines.clear()
    monkeypatch.setattr(_cpu, "usable_cores", lambda: machine.CORES)
    knows_its_engine = "each_engine" in inspect.signature(request.function).parameters
    helpers.shared.begin(request.node if knows_its_engine else case_of(request.node))


@pytest.fixture
def optimized_xla():
    """For a test of XLA's own rounding, which depends on how its loops are vectorized."""
    name = "jax_disable_most_optimizations"
    before = jax.config.read(name)
    jax.config.update(name, False)
    yield
    jax.config.update(name, before)


@pytest.fixture
def fixed_lanes(monkeypatch):
    """The SIMD engine takes as many lanes as on the fixed machine, however wide this one is."""
    monkeypatch.setattr(_driver, "Widths", machine.widths)


@pytest.fixture
def engines(pytestconfig):
    return chosen_engines(pytestconfig)


@pytest.fixture
def each_engine(request, monkeypatch):
    """Runs a test that uses `on_simd` or `check_simd` once on each of the compiler's engines."""
    monkeypatch.setattr(helpers, "ENGINE", request.param)
    return request.param
