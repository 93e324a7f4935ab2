import re
import sys

import evojax_lab as el
from tests.helpers import Landscape


def run(**options):
    return el.evolve(el.GA(pop_size=21), Landscape(), generations=30, **options)


def test_stays_out_of_pipes(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    run()
    assert tuple(capsys.readouterr()) == ("", "")


def test_shows_in_a_terminal_unless_turned_off(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    run(show_progress=False)
    assert capsys.readouterr().err == ""
    history = run().history
    out, err = capsys.readouterr()
    text = re.sub(r"\x1b\[[\d;?]*\w", "", err)
    numbers = f"best {history['best'][-1]:.4g} mean {history['mean'][-1]:.4g}"
    assert re.search(rf"gen 30/30 .* {numbers} [\d,]+ evals/s 0:00:00 left", text)
    assert out == ""
