import collections
import random

import helpers
import jax
import pytest
from processors import PROCESSORS, imitate

from parajax._simd import _reuse

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)

ENGINES = ("simd", "row")


def pytest_addoption(parser):
    parser.addoption("--processor", choices=PROCESSORS, help="make code for this processor")
    parser.addoption("--engine", choices=ENGINES, help="run the compiler's tests on this one alone")
    parser.addoption("--programs", type=int, default=120, help="random programs for each engine")
    parser.addoption("--kills", type=int, default=2, help="sweeps to kill three times at random")
    parser.addoption("--cases", type=int, help="run only so many cases of each test on each engine")
    parser.addoption("--draw", default="", help="the seed from which --cases draws them")


def pytest_configure(config):
    imitate(config.getoption("--processor"))


def pytest_generate_tests(metafunc):
    if "each_engine" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("--engine")
        metafunc.parametrize("each_engine", [chosen] if chosen else ENGINES, indirect=True)
    for argument, option in (("program_seed", "--programs"), ("kill_seed", "--kills")):
        if argument in metafunc.fixturenames:
            metafunc.parametrize(argument, range(metafunc.config.getoption(option)))


@pytest.hookimpl(trylast=True)  # after -k
def pytest_collection_modifyitems(config, items):
    if (most := config.getoption("--cases")) is None:
        return
    tests, draw = collections.defaultdict(list), random.Random(config.getoption("--draw"))
    for item in items:
        engine = item.callspec.params.get("each_engine") if hasattr(item, "callspec") else None
        tests[item.path, item.originalname, engine].append(item)
    kept = {item for cases in tests.values() for item in draw.sample(cases, min(most, len(cases)))}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


@pytest.fixture(autouse=True)
def _no_code_from_other_tests():
    """Tests count compiles, and change the compiler."""
    _reuse.recent.cache_clear()


@pytest.fixture
def each_engine(request, monkeypatch):
    """Runs a test that uses `on_simd` or `check_simd` once on each of the compiler's engines."""
    monkeypatch.setattr(helpers, "ENGINE", request.param)
    return request.param
