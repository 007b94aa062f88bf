"""Every example in the README, the docs and the docstrings runs, and the reference is complete."""

import importlib.util
import inspect
import re
import runpy
import textwrap
from pathlib import Path

import jax
import pytest
from helpers import needs, run_child

import parajax
from parajax._tune._config import read_config

ROOT = Path(__file__).parent.parent


def blocks(text, language="python"):
    found = re.findall(rf"^ *```{language}\n(.*?)^ *```$", text, re.DOTALL | re.MULTILINE)
    return [textwrap.dedent(block) for block in found]


WRITER = runpy.run_path(str(ROOT / "tools" / "write_docs.py"))
PAGES = {
    path.name: path.read_text("utf-8")
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if path not in WRITER["PAGES"]  # their code is a copy, whose original runs
}
PAGES.update({name: inspect.getdoc(getattr(parajax, name)) for name in parajax.__all__})


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.setenv("XLA_FLAGS", "")  # so that what `use_cpu_devices` adds is undone


@pytest.mark.parametrize("page", WRITER["PAGES"], ids=lambda path: path.name)
def test_copied_text_is_up_to_date(page):
    assert page.read_text("utf-8") == WRITER["updated"](page), "Run tools/write_docs.py."


@pytest.mark.parametrize("name", parajax.__all__)
def test_the_reference_explains_each_parameter(name):
    page, exported = (ROOT / "docs" / "api.md").read_text("utf-8"), getattr(parajax, name)
    entry = page.partition(f"<!-- from parajax.{name} -->")[2].partition("<!-- end -->")[0]
    assert entry
    if inspect.isfunction(exported):
        explained = re.findall(r"^\| `(\w+)` \|", entry, re.MULTILINE)
        assert explained == list(inspect.signature(exported).parameters)


def test_the_reference_lists_each_environment_variable():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    read = set(re.findall(r'"(PARAJAX_\w*[A-Z])"', source))
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert set(re.findall(r"^\| `(PARAJAX_\w+)` \|", page, re.MULTILINE)) == read


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:1 of 3 rows failed")
@pytest.mark.parametrize("name", sorted(name for name in PAGES if blocks(PAGES[name])))
def test_page(name):
    namespace = {"__name__": "example"}
    for block in (x for x in blocks(PAGES[name]) if "import pymc" not in x):
        if library := re.search(r"^(?:from|import) (flax|numpyro)", block, re.MULTILINE):
            needs(library[1])
        exec(compile(block, name, "exec"), namespace)


@pytest.mark.slow
def test_the_pymc_recipe():
    """In a process of its own, since PyMC turns on float64."""
    if importlib.util.find_spec("pymc") is None:
        pytest.skip("it needs the extra `pymc`")
    (recipe,) = (x for x in blocks(PAGES["recipes.md"]) if "import pymc" in x)
    spy = "from unittest import mock\nfrom parajax._compiler import Kernel\n"
    spy += "ran = mock.patch.object(Kernel, 'compile', autospec=True, side_effect=Kernel.compile)\n"
    run_child(f"{spy}ran = ran.start()\n{recipe}\nassert ran.called", devices=None)


def test_the_slurm_recipe(monkeypatch):
    (script,), calls = blocks(PAGES["several-machines.md"]), []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    with pytest.raises(SystemExit, match="srun"):
        exec(script, {})
    monkeypatch.setenv("SLURM_STEP_NODELIST", "node[1-4]")
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "3")
    exec(script, {})
    assert calls == [{"local_device_ids": [0, 1, 2]}]


def test_the_example_config(tmp_path):
    (tmp_path / "model.py").touch()
    (tmp_path / "config.json").write_text(blocks(PAGES["tuning.md"], "json")[0])
    assert read_config(tmp_path / "config.json").cpu_devices == [1, 2]


def run_script(name):
    """In a new process, where the order of imports and set-up matters."""
    path = str(ROOT / "examples" / f"{name}.py")
    code = f"""
        import runpy
        from unittest import mock
        from parajax._compiler import Kernel

        parajax._base._cpu.usable_cores = lambda: machine.CORES
        with mock.patch.object(Kernel, "run", autospec=True, side_effect=Kernel.run) as engine:
            runpy.run_path({path!r})
        assert engine.called
    """
    return run_child(code, devices=None).stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ode_sweep", "curve_fits", "mcmc_chains"])
def test_script(name, tmp_path):
    run_script(name)
    assert (tmp_path / f"{name}.png").stat().st_size > 10_000


@pytest.mark.slow
def test_demo():
    assert "speed-up" in run_script("demo")
