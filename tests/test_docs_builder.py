"""The build of the manual runs a page as CONTRIBUTING.md says. No page here imports JAX."""

import json

import pytest

from docs.builder import api, notebooks, pages, site
from docs.builder.runs import PageFailed, Run


def example(code):
    return f"```python\n{code}\n```\n"


def check(code):
    return f"<!-- check\n{code}\n-->\n"


@pytest.fixture
def run_of(tmp_path):
    def make(*parts):
        page = tmp_path / "page.md"
        page.write_text("\n".join(parts), "utf-8")
        return Run(page, tmp_path / "kept")

    return make


def test_outputs_stand_beneath_their_blocks_and_checks_are_hidden(run_of):
    parts = [
        example("x = 6"),
        check("assert x == 6\nprint('secret')"),
        "```py\nraise SystemExit\n```\n",
        example("print('answer:', 7 * x)"),
        "The end.",
    ]
    run = run_of(*parts)
    run.execute("product")
    shown = pages.with_outputs(run.page.read_text(), run.outputs())
    assert "assert" not in shown and "secret" not in shown
    assert shown.count(".output") == 1
    assert shown.index("7 * x") < shown.index("answer: 42") < shown.index("The end.")


def test_open_figures_and_written_pictures_are_kept(run_of):
    run = run_of(
        example("from matplotlib import pyplot\npyplot.figure()\npyplot.figure()"),
        example("import os\nopen('a.gif', 'w').close()\nos.chdir('..')"),
        "![An agent](a.gif)",
    )
    run.execute("product")
    figures = ["page-0-00.png", "page-0-01.png"]
    assert [output.figures for output in run.outputs()] == [figures, []]
    assert sorted(path.name for path in run.pictures()) == ["a.gif", *figures]


@pytest.mark.parametrize(
    ("part", "reason"),
    [
        (check("assert x == 2"), "has failed"),
        (example("import warnings\nwarnings.warn('slow', RuntimeWarning)"), "has failed"),
        (example("raise SystemExit"), "before its last block"),
        ("![An agent](a.gif)", "does not write that"),
    ],
)
def test_a_page_that_fails_keeps_no_outputs(run_of, part, reason):
    run = run_of(example("x = 1"), part)
    with pytest.raises(PageFailed, match=reason):
        run.execute("product")
    assert not run.is_current("product")


def test_a_traceback_names_the_line_of_the_page(run_of, capfd):
    with pytest.raises(PageFailed):
        run_of("# Title\n", example("x = 0\n1 / x")).execute("product")
    assert 'page.md", line 5' in capfd.readouterr().err


def test_a_page_is_run_again_for_new_code_or_a_new_product_but_not_for_new_prose(run_of):
    code = example("print(1)")
    run_of(code).execute("product")
    assert run_of("New prose.", code).is_current("product")
    assert not run_of(code).is_current("new product")
    assert not run_of(code, "![A new picture](a.gif)").is_current("product")
    edited = run_of(code, check("assert True"))
    assert not edited.is_current("product")
    assert edited.outputs() == []


def test_workers_do_not_run_the_page(run_of):
    code = """
import concurrent.futures, multiprocessing
print("once")
context = multiprocessing.get_context("spawn")
with concurrent.futures.ProcessPoolExecutor(1, mp_context=context) as pool:
    print(pool.submit(abs, -3).result())"""
    run = run_of(example(code))
    run.execute("product")
    assert run.outputs()[0].text == "once\n3\n"


@pytest.mark.parametrize(
    ("page", "written", "in_site"),
    [
        ("index.md", "../notebooks/quickstart.ipynb", "notebooks/quickstart.md"),
        ("reference/files.md", "../../CHANGELOG.md", "../CHANGELOG.md"),
        ("notebooks/quickstart.md", "../docs/index.md#install", "../index.md#install"),
        ("CONTRIBUTING.md", "docs/index.md", "index.md"),
        ("index.md", "drawn.gif", "drawn.gif"),
    ],
)
def test_links_of_the_repository_work_in_the_site(page, written, in_site):
    assert site.with_site_links(f"[text]({written})", page) == f"[text]({in_site})"


def test_references_are_listed_in_the_order_of_their_guides():
    sections = {"Guides": ["z.md", "a.md"], "Reference": ["reference/*"]}
    names = ["a.md", "reference/a.md", "reference/other.md", "reference/z.md", "z.md"]
    references = ["reference/z.md", "reference/a.md", "reference/other.md"]
    assert site.navigation(sections, names)[1] == {"Reference": references}


def test_a_notebook_shows_its_stored_outputs(tmp_path):
    outputs = [
        {"output_type": "stream", "text": ["one\n"]},
        {"output_type": "stream", "text": ["two\n"]},
        {"output_type": "display_data", "data": {"image/png": "QUJD\n", "text/plain": ["<Fig>"]}},
    ]
    cells = [{"cell_type": "code", "source": ["draw()"], "outputs": outputs}]
    path = tmp_path / "book.ipynb"
    path.write_text(json.dumps({"cells": cells}))
    page = notebooks.to_markdown(path)
    assert page.index("draw()") < page.index("one\ntwo") < page.index("image/png;base64,QUJD")
    assert "<Fig>" not in page


def test_each_section_of_the_api_becomes_a_page():
    made = api.pages("## First steps\n| `evolve(strategy)` | Returns a `Result` |")
    assert "[`evolve(strategy)`][evojax_lab.evolve]" in made["api.md"]
    assert "::: evojax_lab.evolve" in made["api/first-steps.md"]
    assert "Result" not in made["api/first-steps.md"]
