import pathlib
import re

import nbclient
import nbformat
import pytest
from matplotlib import pyplot

ROOT = pathlib.Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page",
    [
        *("running", "strategies", "problems", "networks", "host", "choosing"),
        *("novelty", "archives", "objectives", "neat", "checkpoints", "sweeps", "devices"),
    ],
)
def test_the_manuals_code_runs_and_its_assertions_hold(page, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(lambda: pyplot.close("all"))
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text("utf-8"), re.DOTALL
    )
    assert blocks
    exec("\n".join(blocks), {"__name__": "__main__"})


def test_the_notebook_runs_with_a_progress_bar_and_pictures():
    notebook = nbformat.read(ROOT / "notebooks" / "quickstart.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=300).execute()
    shown = [x.get("data", {}) for cell in notebook.cells for x in cell.get("outputs", [])]
    assert sum("evals/s" in data.get("text/html", "") for data in shown) == 1
    assert {"image/png", "image/gif"} <= {kind for data in shown for kind in data}
