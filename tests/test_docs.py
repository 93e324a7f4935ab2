"""The manual and the notebooks keep to their rules. `make docs` runs the code of the pages."""

import ast
import collections
import doctest
import inspect
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import nbclient
import nbformat
import numpy as np
import pytest
import yaml
from matplotlib import pyplot

import evojax_lab as el
from docs.builder import BUILDER, DOCS, ROOT, api, notebooks, pages, site

PAGES = {path: path.read_text("utf-8") for path in [*ROOT.glob("*.md"), *DOCS.rglob("*.md")]}
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
PAGE_WIDTH = 76
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Keep an example's files and figures from outlasting it."""
    monkeypatch.chdir(tmp_path)
    yield
    pyplot.close("all")


def code_lines(*languages):
    """Return each line of code that a reader sees, after the name of its page."""
    return [
        (str(path.relative_to(ROOT)), line)
        for path, text in PAGES.items()
        for language, code in FENCED.findall(text)
        if language in languages
        for line in code.splitlines()
    ]


def test_code_fits_the_page():
    lines = code_lines("python", "py", "sh")
    assert [(page, line) for page, line in lines if len(line) > PAGE_WIDTH] == []


def test_no_reader_sees_an_assert():
    lines = code_lines("python", "py")
    assert [(page, line) for page, line in lines if re.match(r" *assert\b", line)] == []


def test_the_build_runs_every_example_and_check():
    for path, text in PAGES.items():
        written = re.findall(r"^ *(?:```python|<!-- *check)", text, re.MULTILINE)
        is_run = path.is_relative_to(DOCS) or path.name == "README.md"
        assert len(written) == (len(pages.blocks(text)) if is_run else 0), path


def drawn_pictures(path):
    """Return the pictures that a page shows, and that its own code names."""
    code = "".join(block.code for block in pages.blocks(PAGES.get(path, "")))
    return {name for name in pages.pictures(PAGES.get(path, "")) if name in code}


def anchors(markdown):
    titles = re.findall(r"^#+ (.*)", FENCED.sub("", markdown), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_links_lead_to_files_and_headings():
    texts = PAGES | {path: notebooks.to_markdown(path) for path in NOTEBOOKS}
    broken = []
    for path, text in texts.items():
        prose = FENCED.sub("", pages.BLOCK.sub("", text))
        for file, heading in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose):
            target = (path.parent / file).resolve() if file else path
            if not target.exists() and file not in drawn_pictures(path):
                broken.append(f"{path.relative_to(ROOT)}: {file}")
            elif heading and heading not in anchors(texts.get(target, "")):
                broken.append(f"{path.relative_to(ROOT)}: {file}#{heading}")
    assert not broken, "\n".join(broken)


def test_no_two_pages_draw_a_picture_of_one_name():
    names = collections.Counter(name for path in PAGES for name in drawn_pictures(path))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_navigation_has_every_page_once():
    names = site.finished_pages(runs={})
    sections = yaml.safe_load((BUILDER / "site.yml").read_text("utf-8"))["nav"]
    navigation = site.navigation(sections, names)
    listed = [name for section in navigation for group in section.values() for name in group]
    assert sorted(listed) == sorted(names)


def test_the_gallery_has_every_recipe():
    gallery = site.finished_pages(runs={})["gallery.md"]
    for name, summary in el.experiments.summaries().items():
        assert f"`evojax-lab run {name}` | {summary}" in gallery


def text_of(node):
    """Return a string of the source, with "…" for each part that is filled in; or else None."""
    if isinstance(node, ast.JoinedStr):
        return "".join(text_of(part) or "…" for part in node.values)
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    return None


def is_quoted(heading, message):
    return all(part.strip() in message for part in heading.split("…"))


# How many times a file warns with a text that is made elsewhere, which the test cannot follow.
# Before you raise a count, give the new warning its entry in docs/troubleshooting.md.
INDIRECT_WARNINGS = {
    "accel/mapping.py": 1,
    "core/errors.py": 1,
    "engine/optimizer/optimizer.py": 1,
    "engine/runs/callback.py": 1,
    "engine/runs/reporting.py": 3,
    "engine/sweep.py": 1,
    "problems/host/calls.py": 1,
}
# These headings join two strings of the source.
JOINED_HEADINGS = {"The scores are flat", "The scores are stuck", "The scores are stuck in noise"}


def test_troubleshooting_has_every_warning_and_quotes_only_real_messages():
    strings = []
    warnings = []
    indirect = collections.Counter()
    package = ROOT / "evojax_lab"
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if text := text_of(node):
                strings.append(text)
            if isinstance(node, ast.Call) and re.search(r"\bwarn$", ast.unparse(node.func)):
                if message := text_of(node.args[0]):
                    warnings.append(message)
                else:
                    indirect[path.relative_to(package).as_posix()] += 1
    archive = el.GridArchive(shape=(4,), lower=0, upper=1)
    for strategy in el.NEAT(), el.MAPElites(archive=archive):
        warnings += strategy.traits().warnings.values()

    headings = set(re.findall(r"^### (.*)", PAGES[DOCS / "troubleshooting.md"], re.MULTILINE))
    missing = [text for text in warnings if not any(is_quoted(x, text) for x in headings)]
    stale = {x for x in headings if not any(is_quoted(x, text) for text in strings)}
    assert missing == []
    assert indirect == INDIRECT_WARNINGS
    assert stale == JOINED_HEADINGS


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


def test_the_api_page_has_exactly_the_public_names():
    _, sections = api.read_index(PAGES[DOCS / "api.md"])
    assert {name for names in sections.values() for name in names} == api.public_names()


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
