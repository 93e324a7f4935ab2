"""The manual's code runs, its links lead somewhere, and the notebooks keep to the rules."""

import doctest
import inspect
import os
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import nbclient
import nbformat
import numpy as np
import pytest
from matplotlib import pyplot

import evojax_lab as el

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {path: path.read_text("utf-8") for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
SCRIPTS = {
    path.stem: "\n".join(blocks)
    for path, text in sorted(PAGES.items())
    if (blocks := re.findall(r"```python\n(.*?)```", text, re.DOTALL))
}
each_notebook = pytest.mark.parametrize(
    "path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem
)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Keep an example's files and figures from outlasting it."""
    monkeypatch.chdir(tmp_path)
    yield
    pyplot.close("all")


@pytest.mark.slow
@pytest.mark.parametrize("page", SCRIPTS)
@pytest.mark.filterwarnings("ignore:use_all_cores")
def test_the_manuals_code_runs_and_its_assertions_hold(page, scratch):
    exec(SCRIPTS[page], {"__name__": "__main__"})


def test_links_lead_to_files_and_headings():
    for path, text in PAGES.items():
        for file, heading in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", text):
            target = (path.parent / file).resolve() if file else path
            assert target.exists(), (path.name, file)
            titles = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles]
            assert not heading or heading in anchors, (path.name, heading)


MODULES = el, el.operators, el.functions, el.plot, el.experiments, el.testing, el.integrations
PUBLIC = {
    f"{module.__name__.rpartition('.')[2]}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC)
@pytest.mark.filterwarnings("ignore:use_all_cores")
def test_the_example_in_help_runs(name, scratch):
    names, runner = {"el": el, "jax": jax, "jnp": jnp, "np": np}, doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(PUBLIC[name], name, globs=names):
        assert not runner.run(test).failed


def test_help_has_an_example_and_names_every_argument():
    lacking = []
    for name, x in PUBLIC.items():
        text = inspect.getdoc(x) or ""
        arguments = [x for x in inspect.signature(x).parameters if x[0] != "_"]
        wanted = [">>>", *(x for x in arguments if x not in ("args", "kwargs", "parent", "name"))]
        lacking += [(name, x) for x in wanted if not re.search(rf"(?<!\w){x}(?!\w)", text)]
    assert lacking == []


def test_the_contracts_have_no_private_hook():
    for kind in el.Problem, el.Strategy, el.Scorer, el.Environment:
        assert [x for x in vars(kind) if re.match("_[a-z]", x)] == ["_abc_impl"]


def test_the_api_page_has_every_public_name():
    listed = set(re.findall(r"`(\w+)", PAGES[ROOT / "docs" / "api.md"]))
    assert {name for module in MODULES for name in module.__all__} <= listed


def test_help_loads_no_jax():
    code = "from evojax_lab.cli import app; app(['--help'])"
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", code], capture_output=True, text=True, check=True
    )
    loaded = set(re.findall(r"\| +([\w.]+)$", shown.stderr, re.MULTILINE))
    assert "recipes" in shown.stdout and "typer" in loaded and "jax" not in loaded


def shown(notebook):
    return [x.get("data", {}) for cell in notebook.cells for x in cell.get("outputs", [])]


@each_notebook
def test_a_notebook_is_small_shows_its_figures_and_keeps_to_the_public_api(path):
    notebook = nbformat.read(path, as_version=4)
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    assert os.path.getsize(path) < 300_000
    assert not re.search(r"\._[a-z]|evojax_lab\.", code)
    if path.stem != "quickstart":
        assert any(kind.startswith("image/") for data in shown(notebook) for kind in data)


@each_notebook
@pytest.mark.notebooks
def test_a_notebook_runs(path):
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, timeout=600).execute()
    kinds = {kind for data in shown(notebook) for kind in data}
    assert kinds & {"image/png", "image/jpeg"}
    if path.stem == "quickstart":
        assert sum("evals/s" in data.get("text/html", "") for data in shown(notebook)) == 1
        assert "image/gif" in kinds
